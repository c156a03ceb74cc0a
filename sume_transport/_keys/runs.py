"""A run of a `replay`, and how each thread, task and child process finds the one that it is in.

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
from contextlib import suppress
from contextvars import ContextVar
from decimal import Decimal
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakSet

from .. import _process
from .._errors import explain
from .progress import join_line
from .scratch import Scratch
from .spending import Cap, Spending
from .takes import Count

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

    It is true in such a thread. A pool replaces its workers from a thread of its own, even after
    the run has ended, so each new worker inherits whether the thread that started it was one.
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
        raise explain.nested_replay(terms.name, outer.name)
    first = _beginning.setdefault("terms", terms)  # which only one of two threads can do
    if first is not terms:
        raise explain.nested_replay(terms.name, first.name)
    try:
        return _begin(terms)
    finally:
        _beginning.clear()


def _begin(terms: Terms) -> Run:
    global _own
    if _own:
        raise explain.nested_replay(terms.name, _own.name)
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


def is_ours(run: Run) -> bool:
    """False once it has ended, and in a forked child, which may leave the block as well."""
    return run is _own


def end(run: Run) -> None:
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


def discard(run: Run) -> None:
    advice = "wait for its work"
    run.scratch.explain_loss = partial(explain.run_has_ended, run.name, "submit", advice)
    run.scratch.close()
    shutil.rmtree(str(run.folder), ignore_errors=True)


def _refuse_if_left_behind(notice: _Notice | None) -> None:
    if began_in := _began_in.get():
        raise explain.run_has_ended(began_in.name, "task", "await its tasks")
    if members := _process.current().instance_of(_Members):
        raise explain.run_has_ended(members.run_name, "thread", "shut its pool down")
    if notice and _was_part_of(notice):
        raise explain.run_has_ended(notice.name, "worker", "wait for its work")
    if notice and VARIABLE in os.environ and not _is_worker_of_a_run():
        raise explain.run_has_ended(notice.name, "process", "wait for it")
    if notice is None and (_parents or VARIABLE in os.environ):
        raise explain.run_is_lost(tempfile.gettempdir())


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
            return _parents.get(text) or _read(text)
    # A parent takes its notice down at exit, before it waits for its children.
    return next((notice for notice in list(_parents.values()) if notice.run is None), None)


def _read(text: bytes) -> _Notice:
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
