"""`replay`: a run, and how each thread, task and child process finds the one that it is in.

A run belongs to the process that began it, and covers all that process's threads and tasks. The
process also writes the run's description to a small file, its *notice*, and other processes read
that at each submit:

    a worker of multiprocessing or joblib    works out where its parent's notice is, so it makes no
                                             difference when the pool was started
    any other child                          is told where by an environment variable

When the run ends, work that is still queued would go on with no names, and buy again what the next
run then buys too. So until the next run begins, such work raises.
"""

import atexit
import hashlib
import json
import os
import shutil
import sys
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from decimal import Decimal
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple
from uuid import UUID
from weakref import WeakSet

from .. import _errors, _process
from .._about import logger
from .._redaction.text import printable
from .._settings import amount, count, flag, name_text
from . import writer
from .progress import join_line, open_line
from .scratch import Scratch
from .spending import Cap, Planned, Spending, Totals
from .takes import Count
from .writer import Refusal

VARIABLE = "SUME_TRANSPORT_RUN"
_FIRST_PROCESS = "sume_transport.first_process"  # its pid, for the workers of its workers


class Terms(NamedTuple):
    """What the program said of its run."""

    name: str
    began: float
    cap: Cap = Cap()
    dry: bool = False
    shows_progress: bool = False


class Run:
    def __init__(self, terms: Terms, folder: Path | None, scratch: Scratch | None = None) -> None:
        self.terms = terms
        self.name = terms.name
        self.folder = folder
        self.scratch = scratch or Scratch(folder)
        self.count = Count(self.scratch)
        self.spending = Spending(self.scratch, terms.cap)

    @property
    def is_limited(self) -> bool:
        return self.terms.dry or self.terms.cap != Cap()

    def skip_download(self, link: str, file: Path) -> None:
        """A dry run would have saved this link to this file."""
        self._mark_of(file).write_bytes(link.encode())

    def skipped_download(self, file: Path) -> str | None:
        """The link whose bytes the file would hold by now, if this were not a dry run."""
        mark = self._mark_of(file) if self.terms.dry else None
        return mark.read_bytes().decode() if mark and mark.exists() else None

    def stand_in_for(self, file: Path) -> Path:
        """Where a dry run may keep those bytes."""
        return self._mark_of(file).with_suffix(f".copy{file.suffix}")

    def _mark_of(self, file: Path) -> Path:
        name = hashlib.sha256(os.fsencode(file.expanduser().resolve())).hexdigest()
        return Path(str(self.folder), name)


class _Members:
    """The threads of this process's latest run: all while it lasts, then those alive at its end.

    `bool(members)` says whether the current thread is one of them. A pool may replace a worker
    after the run has ended, so each new worker inherits that answer from the thread that starts it.
    """

    def __init__(self) -> None:
        self.run_name = ""
        self.was_limited = False
        self.threads: WeakSet[threading.Thread] | None = WeakSet()  # None while the run lasts

    def __bool__(self) -> bool:
        # In a forked worker, this is still the thread that forked it.
        return self.threads is None or threading.current_thread() in self.threads

    def __reduce__(self) -> tuple[type[bool], tuple[bool]]:
        return bool, (bool(self),)  # a spawned worker gets only the answer


class _Notice(NamedTuple):
    run: Run | None  # None once it has ended
    name: str
    children: list[int]  # the workers that were alive at its end
    was_limited: bool


_own: Run | None = None
_beginning: dict[str, Terms] = {}
_forked_from: list[int] = []  # the pids of this process's ancestors by fork, nearest first
_parents: dict[bytes, _Notice] = {}  # the notice that was read last, by its text
# Set inside the block, so a task that began there has it for good.
_began_in: ContextVar[Run | None] = ContextVar("sume_transport.run", default=None)


def current() -> Run | None:
    """The run that is under way, in this process or its parent."""
    if _own:
        return _own
    notice = _parents_notice()
    return notice.run if notice else None


def for_submit(*, has_operation: bool) -> Run | None:
    """The run that a submit is in. Raises if the submit has slipped out of one."""
    if _own:
        return _own
    notice = _parents_notice()
    if notice and notice.run:
        return notice.run
    # An operation is safe from a second charge without its run, but not from a cap or a dry run.
    ended = notice or _process.current().instance_of(_Members)
    if not has_operation or ended.was_limited:
        _refuse_if_left_behind(notice)
    return None


def begin(terms: Terms) -> Run:
    if outer := current():
        raise _errors.nested_replay(terms.name, outer.name)
    first = _beginning.setdefault("terms", terms)  # which only one of two threads can do
    if first is not terms:
        raise _errors.nested_replay(terms.name, first.name)
    try:
        return _begin(terms)
    finally:
        _beginning.clear()


def _begin(terms: Terms) -> Run:
    global _own
    if _own:
        raise _errors.nested_replay(terms.name, _own.name)
    run = Run(terms, Path(tempfile.mkdtemp(prefix="sume-replay-")))
    run.scratch.create()
    cap = [None if terms.cap.usd is None else str(terms.cap.usd), terms.cap.jobs]
    notice = _post({**terms._asdict(), "cap": cap, "folder": str(run.folder)})
    os.environ[VARIABLE] = str(notice)
    members = _process.current().instance_of(_Members)
    members.run_name, members.was_limited, members.threads = run.name, run.is_limited, None
    _inherited_by_workers()[VARIABLE] = members
    _began_in.set(run)
    _own = run
    return run


def _is_ours(run: Run) -> bool:
    """False once it has ended, and in a forked child, which may leave the block as well."""
    return run is _own


def _end(run: Run) -> None:
    """From now on nobody is in the run. Its files can be read until `discard`."""
    global _own
    import multiprocessing

    members = _process.current().instance_of(_Members)
    free = (threading.current_thread(), threading.main_thread())
    members.threads = WeakSet(thread for thread in threading.enumerate() if thread not in free)
    _own = None
    _began_in.set(None)
    os.environ.pop(VARIABLE, None)
    children = [child.pid for child in multiprocessing.active_children()]
    with suppress(OSError):  # children then find no notice, and raise
        _post({"name": run.name, "children": children, "was_limited": run.is_limited})


def _discard(run: Run) -> None:
    advice = "wait for its work"
    run.scratch.explain_loss = partial(_errors.run_has_ended, run.name, "submit", advice)
    run.scratch.close()
    shutil.rmtree(str(run.folder), ignore_errors=True)


def _refuse_if_left_behind(notice: _Notice | None) -> None:
    if began_in := _began_in.get():
        raise _errors.run_has_ended(began_in.name, "task", "await its tasks")
    if members := _process.current().instance_of(_Members):
        raise _errors.run_has_ended(members.run_name, "thread", "shut its pool down")
    if notice and _was_part_of(notice):
        raise _errors.run_has_ended(notice.name, "worker", "wait for its work")
    if notice and VARIABLE in os.environ and not _is_worker_of_a_run():
        raise _errors.run_has_ended(notice.name, "process", "wait for it")
    if notice is None and (_parents or VARIABLE in os.environ):
        raise _errors.run_is_lost(tempfile.gettempdir())


def _was_part_of(ended: _Notice) -> bool:
    """Whether this is a worker that was alive at the run's end, or has replaced one that was."""
    ancestors = _ancestors()
    was_alive = not {os.getpid(), *ancestors}.isdisjoint(ended.children)
    return was_alive or bool(ancestors and _inherited_by_workers().get(VARIABLE))


def _inherited_by_workers() -> dict[str, Any]:
    """What multiprocessing copies into each worker that this process starts, by any method."""
    import multiprocessing

    config: dict[str, Any] = vars(multiprocessing.current_process())["_config"]
    return config


# Notices


def _notice_path(pid: int) -> Path:
    """A pid is used again. The key that multiprocessing gives a parent and its workers is not."""
    import multiprocessing

    family = bytes(multiprocessing.current_process().authkey)
    name = hashlib.sha256(b"%d %b" % (pid, family)).hexdigest()[:32]
    return Path(tempfile.gettempdir(), f"sume-replay-{name}.json")


def _post(facts: dict[str, Any]) -> Path:
    path = _notice_path(os.getpid())
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix="sume-replay-")
    with os.fdopen(descriptor, "w") as file:
        json.dump(facts, file)
    Path(draft).replace(path)
    _take_down_at_exit(path, os.getpid())
    return path


@cache
def _take_down_at_exit(path: Path, pid: int) -> None:
    @atexit.register
    def take_down() -> None:
        if os.getpid() == pid:  # and not in a forked child
            path.unlink(missing_ok=True)


def _ancestors() -> list[int]:
    """The processes whose run a worker of multiprocessing is in, nearest first."""
    module = sys.modules.get("multiprocessing.process")
    parent = module and module.parent_process()
    if not parent:
        return []
    first = _inherited_by_workers().get(_FIRST_PROCESS, parent.pid)
    return list(dict.fromkeys([parent.pid, *_forked_from, first]))


def _is_worker_of_a_run() -> bool:
    """A fork server hands on the environment that it began with, so a worker's proves nothing."""
    return any(_notice_path(pid).exists() for pid in _ancestors())


def _parents_notice() -> _Notice | None:
    for path in (*map(_notice_path, _ancestors()), os.environ.get(VARIABLE)):
        if path is None:
            continue
        with suppress(FileNotFoundError):
            text = Path(path).read_bytes()
            return _parents.get(text) or _read_notice(text)
    # A parent takes its notice down at exit, before it waits for its children.
    return next((notice for notice in list(_parents.values()) if notice.run is None), None)


def _read_notice(text: bytes) -> _Notice:
    facts = json.loads(text)
    run = None
    if folder := facts.pop("folder", None):
        usd, jobs = facts.pop("cap")
        cap = Cap(None if usd is None else Decimal(usd), jobs)
        run = Run(Terms(**facts, cap=cap), Path(folder))
        if run.terms.shows_progress:
            join_line(run.name, run.spending, Path(folder))
    # Two threads must not each open the run's files, since closing one would drop the other's lock.
    notice = _Notice(run, facts["name"], facts.get("children", []), facts.get("was_limited", False))
    notice = _parents.setdefault(text, notice)
    for earlier in [each for each in list(_parents) if each != text]:
        _parents.pop(earlier, None)
    return notice


def _after_fork() -> None:
    """The child finds its parent's run as any other child does."""
    global _own
    _own = None
    _began_in.set(None)
    _beginning.clear()
    _forked_from.insert(0, os.getppid())
    _inherited_by_workers()[_FIRST_PROCESS] = os.getpid()  # a worker then gets its parent's copy


_inherited_by_workers().setdefault(_FIRST_PROCESS, os.getpid())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


# The block, and what it says when it ends


class Replay:
    """What a run has come to, so far or in the end."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._totals = run.spending.totals()
        self._close_line: Callable[[Totals], None] | None = None

    def __repr__(self) -> str:
        totals = self._current_totals()
        facts = f"bought={totals.bought} replayed={totals.replayed} usd={totals.usd}"
        return f"<replay {printable(self._run.name)!r} {facts}>"

    @property
    def bought(self) -> int:
        """The jobs that this run has bought, or in a dry run would buy. Refunds do not count."""
        return self._current_totals().bought

    @property
    def replayed(self) -> int:
        """The jobs that it got back from earlier runs."""
        return self._current_totals().replayed

    @property
    def usd(self) -> Decimal:
        """The price of the jobs in `bought`."""
        return self._current_totals().usd

    def _current_totals(self) -> Totals:
        run = current()  # in a forked child, another object stands for the same run
        if run and run.folder == self._run.folder:
            self._count(run)
        return self._totals

    def _count(self, run: Run) -> None:
        with suppress(Refusal):  # its files are gone, and each submit has said so
            self._totals = run.spending.totals()

    def _show_progress(self) -> None:
        run = self._run
        if run.terms.shows_progress and run.folder:
            self._close_line = open_line(run.name, run.spending, run.folder)

    def _end(self, *, finished: bool) -> None:
        run = self._run
        if not _is_ours(run):
            return
        _end(run)
        try:
            writer.catch_up(_process.current())
        finally:  # a second Ctrl-C must not leave the terminal changed, or the jobs unmentioned
            self._count(run)
            if self._close_line:
                self._close_line(self._totals)
            with suppress(Refusal):
                _say_last_words(run, self._totals, finished=finished)
            _discard(run)


@contextmanager
def replay(
    name: str | int | UUID,
    *,
    max_usd: Decimal | float | str | None = None,
    max_jobs: int | None = None,
    dry_run: bool = False,
    progress: bool | None = None,
) -> Iterator[Replay]:
    """Make the rerun of a program that starts from the top free.

    Each entry of the block is a run. A request that an earlier run of this name made gets its job
    back, finished or not, and one that is new or changed is bought. Put `step` around each piece of
    work; without one, the nth identical request gets the job that the nth got before.

    The block covers every thread, task and child process, so it does not suit a server's requests.

    Args:
        name: Unique among all who share the Sume account or the journal.
        max_usd: The most that this run may spend. Jobs that it gets back are free of it.
        max_jobs: The most jobs that this run may buy.
        dry_run: Buy nothing, and print what would be bought. `run` returns a placeholder for such a
            job, and `download` writes nothing. The program's own side effects still happen.
        progress: False hides the live line that a terminal or a notebook otherwise shows.

    Returns:
        An object with `bought`, `replayed` and `usd`.

    Raises:
        RuntimeError: A run is already under way. Work that submits after the block raises too.
    """
    cap = Cap(
        None if max_usd is None else amount("max_usd", max_usd),
        None if max_jobs is None else count("max_jobs", max_jobs, least=0),
    )
    dry = flag("dry_run", dry_run)
    shows_progress = (progress is None or flag("progress", progress)) and not dry
    text, now = name_text("A replay's name", name), _process.current().clock.now()
    run = begin(Terms(text, now, cap, dry, shows_progress))
    handle, finished = Replay(run), False
    interrupt: KeyboardInterrupt | None = None

    def end() -> None:
        handle._end(finished=finished)

    atexit.register(end)  # a block that is never left must end while Python still can
    try:
        handle._show_progress()
        yield handle
        finished = True
    except SystemExit as exiting:
        finished = not exiting.code
        raise
    except KeyboardInterrupt as error:
        interrupt = error
        raise
    finally:
        atexit.unregister(end)
        end()
        # Its traceback is printed after our warning, and may be long enough to bury it.
        if interrupt and (unfinished := _unfinished(run, handle._totals)):
            interrupt.add_note(unfinished)


def _say_last_words(run: Run, totals: Totals, *, finished: bool) -> None:
    name = printable(run.name)
    if run.terms.dry:
        print(_describe_plan(run, totals, finished=finished), flush=True)
        return
    logger.info(
        "Replay %r: %s replayed (%s USD, paid earlier), %s bought (%s USD).",
        *(name, totals.replayed, totals.replayed_usd, totals.bought, totals.usd),
    )
    if unfinished := _unfinished(run, totals):
        logger.warning("%s", unfinished)


def _unfinished(run: Run, totals: Totals) -> str | None:
    running = totals.statuses["running"]
    unanswered = totals.statuses["unanswered"] + totals.statuses["waiting"]
    if not (running or unanswered):
        return None
    return _errors.unfinished_run(printable(run.name), running, unanswered)


def _describe_plan(run: Run, totals: Totals, *, finished: bool) -> str:
    """`finished`: the program reached the end of the block."""
    planned, cap = run.spending.planned(), run.terms.cap
    lines = [
        f"Dry run of {printable(run.name)!r}: nothing was bought.",
        f"Keeps {_errors.job_count(totals.replayed)} ({totals.replayed_usd} USD, paid earlier).",
    ]
    if planned:
        lines.append(f"Would buy {_errors.job_count(totals.bought)}, for about {totals.usd} USD:")
        lines += _table(planned)
    else:
        lines.append("Would buy nothing.")
    if unpriced := sum(each.usd is None for each in planned):
        lines.append(f"That sum leaves out {_errors.job_count(unpriced)} with no estimate.")
    if cap.usd is not None and totals.usd > cap.usd:
        lines.append(f"A real run would stop at max_usd={cap.usd}.")
    if cap.jobs is not None and totals.bought > cap.jobs:
        lines.append(f"A real run would stop at max_jobs={cap.jobs}.")
    if not finished:
        lines.append("The program stopped early, so a real run may buy more.")
    elif totals.statuses["raised"]:
        lines.append("A submit outside run() raised BudgetExceeded, so a real run may buy more.")
    return "\n".join(lines)


def _table(planned: list[Planned]) -> list[str]:
    """One line for each kind of job, so that three candidates take one."""
    rows = []
    for job, times in Counter(planned).items():
        price = "no estimate" if job.usd is None else f"{job.usd} USD"
        rows.append((job.name, job.reason, job.model, f"{times} x {price}" if times > 1 else price))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in sorted(rows)]
