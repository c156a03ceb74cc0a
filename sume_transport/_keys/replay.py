"""`replay`: the block around a whole program, and what it says when it ends."""

import atexit
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from decimal import Decimal
from uuid import UUID

from .. import _process
from .._errors import explain
from .._log import logger
from .._redaction.text import printable
from .._settings import amount, count, flag, name_text
from . import plan, runs, writer
from .progress import open_line
from .runs import Run, Terms
from .spending import Cap, Totals
from .writer import Refusal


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
        run = runs.current()  # in a forked child, another object stands for the same run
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
        if not runs.is_ours(run):
            return
        runs.end(run)
        try:
            writer.catch_up(_process.current())
        finally:  # a second Ctrl-C must not leave the terminal changed, or the jobs unmentioned
            self._count(run)
            if self._close_line:
                self._close_line(self._totals)
            with suppress(Refusal):
                _say_last_words(run, self._totals, finished=finished)
            runs.discard(run)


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
    run = runs.begin(Terms(text, now, cap, dry, shows_progress))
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
        print(plan.describe(run, totals, finished=finished), flush=True)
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
    return explain.unfinished_run(printable(run.name), running, unanswered)
