"""`replay`: the nth identical submit of a run gets the job that the nth got in earlier runs.

Each such submit is an operation, named by the replay's name, the request and n. All that is new
here is the count. It belongs to the run, which may span processes that share no journal, so a run
has a scratch journal of its own. In it, each number is a *take*: an unnamed record that hears the
same events as the submit's key. So a number is free again exactly when a key would be, by the same
table, and the program's own retry is the same take.

Children learn of the run from the environment.
"""

import atexit
import json
import os
import shutil
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from decimal import Decimal
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple
from uuid import UUID

from .._errors.kinds import JournalError
from .._keys import names
from .._keys.entries import Listing, Note
from .._keys.writer import Writer
from .._log import logger
from .._redaction.text import printable
from .._settings import name_text
from ..journals._open import close_journal, open_journal
from . import process

VARIABLE = "SUME_TRANSPORT_RUN"

_TALLY = "tally-"
_ended: "set[Run]" = set()


class Run(NamedTuple):
    name: str
    began: float
    folder: str

    @property
    def ended(self) -> bool:
        return not Path(self.folder, "running").exists()

    @property
    def journal_path(self) -> Path:
        return Path(self.folder, "takes.sqlite3")

    @property
    def writer(self) -> Writer:
        return process.current().writer_of(open_journal(self.journal_path))

    def tally(self, job: str, group: str, usd: Decimal | None = None) -> Note:
        """The note that puts a job in the run's last log line. Only a refund changes its group."""
        value = f"{group} {usd or 0}"
        return Note(_TALLY + job, value, names.LIFETIME, first_wins=group != "refunded")


@contextmanager
def replay(name: str | int | UUID) -> Iterator[None]:
    """Make the rerun of a program that starts from the top free.

    The nth identical submit of a run gets the job that the nth got in earlier runs of this name,
    finished or not. A request that is new or changed is bought. For new takes, use a new name.

    Do not use it in a program that skips its own finished takes, or for a server's requests: the
    block covers every thread and task, and every child process that is started inside it.

    Args:
        name: Unique among all who share the Sume account or the journal.

    Raises:
        RuntimeError: A run is already under way. A child that submits after the block raises too.
    """
    text = name_text("A replay's name", name)
    outer = current_run()
    if outer and not outer.ended:
        raise RuntimeError(
            f"replay({printable(text)!r}) is inside replay({printable(outer.name)!r}), and runs do"
            " not nest. Keep the outer one; it covers child processes too."
        )
    run = Run(text, process.current().clock.now(), tempfile.mkdtemp(prefix="sume-replay-"))
    owner = os.getpid()
    end = partial(_end, run, owner)
    atexit.register(end)  # a block that is never left must end while Python still can
    try:
        Path(run.folder, "running").touch()
        _publish(json.dumps(run))
        yield
    finally:
        atexit.unregister(end)
        end()


def current_run() -> Run | None:
    """The run that this process is in, or was started in."""
    # A fork server hands on the environment that it began with, but the parent's own `_config`.
    config = _multiprocessing_config() if "multiprocessing.process" in sys.modules else {}
    published = config.get(VARIABLE, os.environ.get(VARIABLE))
    return _parse(published) if published else None


def writers(main: Writer) -> list[Writer]:
    """Every journal that must hear what happens to a job."""
    run = current_run()
    return [main, run.writer] if run and not run.ended else [main]


@lru_cache(1)
def _parse(published: str) -> Run:
    return Run(*json.loads(published))


def _multiprocessing_config() -> dict[str, Any]:
    from multiprocessing.process import current_process

    return vars(current_process())["_config"]  # type: ignore[no-any-return]


def _publish(run: str) -> None:
    _multiprocessing_config()[VARIABLE] = run
    if run:
        os.environ[VARIABLE] = run
    else:
        os.environ.pop(VARIABLE, None)


def _end(run: Run, owner: int) -> None:
    if os.getpid() != owner or run in _ended:  # a forked child may leave by the same door
        return
    _ended.add(run)
    _publish("")
    try:
        Path(run.folder, "running").unlink(missing_ok=True)
        with suppress(JournalError):
            logger.info("Replay %r: %s.", printable(run.name), _summary(run))
    finally:
        process.current().drop_writer(open_journal(run.journal_path))
        close_journal(run.journal_path)
        shutil.rmtree(run.folder, ignore_errors=True)


def _summary(run: Run) -> str:
    listing = Listing()
    process.current().commit(run.writer, listing)
    costs = defaultdict(list)
    for record, _ in listing.records:
        if record.id.startswith(_TALLY):
            group, usd = record.key.split()
            costs[group].append(Decimal(usd))
    replayed, bought = costs["replayed"], costs["bought"]
    return (
        f"{len(replayed)} replayed ({sum(replayed):.2f} USD, paid earlier),"
        f" {len(bought)} bought ({sum(bought):.2f} USD)"
    )
