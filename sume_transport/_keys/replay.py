"""`replay`: the block around a whole program, and what it says when it ends."""

import atexit
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from decimal import Decimal
from uuid import UUID

from .. import _process
from .._errors import explain
from .._log import logger
from .._redaction.text import printable
from .._settings import amount, count, flag, name_text
from . import runs, writer
from .progress import ProgressLine, wants_progress
from .runs import Run, Terms
from .spending import Cap, Purchase, Totals
from .writer import Refusal


class Replay:
    """What a run has come to, so far or in the end."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._totals = Totals()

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
        if runs.is_ours(self._run):
            self._count()
        return self._totals

    def _count(self) -> None:
        with suppress(Refusal):  # its files are gone, and each submit has said so
            self._totals = self._run.spending.totals()

    def _end(self, progress: ProgressLine | None, *, finished: bool) -> None:
        run = self._run
        if not runs.is_ours(run):
            return
        runs.end(run)
        try:
            writer.catch_up(_process.current())
            if progress:
                progress.close()
            self._count()
            with suppress(Refusal):
                _say_last_words(run, self._totals, finished=finished)
        finally:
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
        progress: Whether to show a live line. By default it shows on a terminal or in a notebook.

    Returns:
        An object with `bought`, `replayed` and `usd`.

    Raises:
        RuntimeError: A run is already under way. Work that submits after the block raises too.
    """
    cap = Cap(
        None if max_usd is None else amount("max_usd", max_usd),
        None if max_jobs is None else count("max_jobs", max_jobs, least=0),
    )
    shows_progress = wants_progress(None if progress is None else flag("progress", progress))
    text, now = name_text("A replay's name", name), _process.current().clock.now()
    run = runs.begin(Terms(text, now, cap, flag("dry_run", dry_run), shows_progress))
    handle, finished = Replay(run), False
    line = ProgressLine(run) if shows_progress else None

    def end() -> None:
        handle._end(line, finished=finished)

    atexit.register(end)  # a block that is never left must end while Python still can
    try:
        yield handle
        finished = True
    except SystemExit as exiting:
        finished = not exiting.code
        raise
    finally:
        atexit.unregister(end)
        end()


def _say_last_words(run: Run, totals: Totals, *, finished: bool) -> None:
    name = printable(run.name)
    if run.terms.dry:
        plan = _plan(name, run.spending.purchases(), totals, run.terms.cap, finished=finished)
        print(plan, file=sys.stdout, flush=True)
        return
    logger.info(
        "Replay %r: %s replayed (%s USD, paid earlier), %s bought (%s USD).",
        *(name, totals.replayed, totals.replayed_usd, totals.bought, totals.usd),
    )
    running = totals.statuses["running"]
    unanswered = totals.statuses["unanswered"] + totals.statuses["waiting"]
    if running or unanswered:
        logger.warning("%s", explain.unfinished_run(name, running, unanswered))


def _plan(name: str, purchases: list[Purchase], totals: Totals, cap: Cap, *, finished: bool) -> str:
    planned = sorted((each for each in purchases if each.bought), key=lambda it: it.name or "")
    lines = [
        f"Dry run of {name!r}: nothing was bought.",
        f"Keeps {explain.jobs(totals.replayed)} ({totals.replayed_usd} USD, paid earlier).",
        f"Would buy {explain.jobs(totals.bought)}, for about {totals.usd} USD"
        + (":" if planned else "."),
    ]
    width = max((len(each.name or "") for each in planned), default=0)
    for each in planned:
        price = "no estimate" if each.usd is None else f"{each.usd} USD"
        lines.append(f"  {each.reason:8} {each.name or '':{width}}  {price}")
    if unpriced := sum(each.usd is None for each in planned):
        lines.append(f"That leaves out {explain.jobs(unpriced)} that Sume gave no estimate for.")
    if cap.usd is not None and totals.usd > cap.usd:
        lines.append(f"That is more than max_usd={cap.usd}, so a real run would stop early.")
    if cap.jobs is not None and totals.bought > cap.jobs:
        lines.append(f"That is more than max_jobs={cap.jobs}, so a real run would stop early.")
    if not finished:
        lines.append("The program stopped early, so a real run may buy more.")
    return "\n".join(lines)
