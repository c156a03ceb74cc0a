"""What the calls of one process share. A forked child starts afresh."""

import atexit
import os
import socket
from dataclasses import dataclass
from random import Random, SystemRandom

from .._io import BLOCKING, Clock, run_blocking
from .._keys.batch import Author
from .._keys.entries import Entry, Lookup
from .._keys.lifecycle import Event
from .._keys.writer import Writer
from .._log import logger
from .._recent import Expiring, Recent
from .._retries.pacing import Pacer
from ..journals import Record
from ..journals._protocol import Store
from ..journals._unbatched import batched
from .habits import Habits
from .patience import Patience

LAST_WRITES = 10.0  # seconds that an exit waits for a journal
LONGEST_COMMIT = 600.0  # seconds that anything but a call does


@dataclass(slots=True)
class KnownJob:
    """What this process remembers of a job, so that a poll need not ask the journal."""

    record: Record | None = None
    submit_request_id: str | None = None
    pacer: Pacer | None = None  # set if we submitted it
    poll_at: float = 0.0  # when its submit's reply asked for the first poll
    reported: Event | None = None  # what the journal need not be told again
    counted: bool = False  # its failure is in the metrics


class Process:
    writer_type = Writer

    def __init__(
        self, clock: Clock | None = None, random: Random | None = None, journal: Store | None = None
    ) -> None:
        self.clock = clock or Clock()
        self.random = random or SystemRandom()  # a seeded application must not repeat its keys
        self.journal = journal  # if set, stands in for every transport's own
        self.machine = socket.gethostname()
        self.jobs: Recent[str, KnownJob] = Recent(10_000)
        self.upload_urls: Expiring[str, Writer] = Expiring(self.clock.monotonic)
        self.unfetchable: Expiring[str, bool] = Expiring(self.clock.monotonic)  # links
        self.habits: Recent[object, Habits] = Recent(1024)  # by run and request
        self._pacers: Recent[tuple[str, str], Pacer] = Recent(1024)
        self._writers: dict[int, Writer] = {}  # by the id of the store, which each keeps alive
        self._warned: Recent[str, None] = Recent(256)

    def pacer(self, origin: str, credential: str) -> Pacer:
        return self._pacers.ensure((origin, credential), Pacer, self.clock)

    def writer(self, journal: Store) -> Writer:
        """The writer of a client's journal."""
        return self.writer_of(journal if self.journal is None else self.journal)

    def writer_of(self, store: Store) -> Writer:
        writer = self._writers.get(id(store))
        if writer is None:
            author = Author(self.new_caller())
            writer = self.writer_type(batched(store), self.clock, author)
            writer = self._writers.setdefault(id(store), writer)
        return writer

    def drop_writer(self, store: Store) -> None:
        self._writers.pop(id(store), None)

    def commit(self, writer: Writer, entry: Entry) -> None:
        """Block until the journal has taken the entry, or raise JournalError."""
        run_blocking(Patience(LONGEST_COMMIT, self.clock, BLOCKING).commit(writer, entry))

    def new_caller(self) -> str:
        """A name by which the journal can tell one call's writes from any other's."""
        return f"{self.random.getrandbits(48):012x}"

    def ids_of(self, job_id: str | None) -> dict[str, str | None]:
        """The ids that an error about this job can give."""
        known = self.jobs.get(job_id or "")
        if not (known and known.record):
            return {"job_id": job_id}
        return {
            "job_id": job_id,
            "idempotency_key": known.record.key,
            "submit_request_id": known.submit_request_id or known.record.request_id,
            "operation": known.record.operation,
        }

    def catch_up(self) -> None:
        """Wait for what cancelled calls and an outage have left unwritten."""
        run_blocking(self._catch_up())

    async def _catch_up(self) -> None:
        for writer in list(self._writers.values()):
            if writer.behind:
                await BLOCKING.sleep(LAST_WRITES, writer.enqueue(Lookup()).done)

    def warn_once(self, message: str) -> None:
        if self.first_time(message):
            logger.warning("%s", message)

    def first_time(self, message: str) -> bool:
        said = message in self._warned
        self._warned.add(message)
        return not said


_current = Process()


def current() -> Process:
    return _current


def replace_current(process: Process) -> Process:
    global _current
    previous, _current = _current, process
    return previous


atexit.register(lambda: _current.catch_up())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        after_in_child=lambda: replace_current(Process(_current.clock, None, _current.journal))
    )
