"""What the calls of one process share. A forked child starts afresh."""

import atexit
import os
from dataclasses import dataclass
from random import Random, SystemRandom

from .._flow.clock import Clock
from .._flow.steps import Flow
from .._keys.lifecycle import Keys
from .._log import logger
from .._recent import Recent
from .._retries.pacing import Pacer
from ..journals import Journal, Record, State


@dataclass(slots=True)
class KnownJob:
    """What this process remembers of a job, so that a poll need not ask the journal."""

    record: Record | None = None
    pacer: Pacer | None = None  # set if we submitted it
    poll_at: float = 0.0  # when its submit's reply asked for the first poll
    unfinished_reads: int = 0
    reported: State | None = None  # what the journal last heard of it from us
    held_elsewhere: bool = False  # by another living process, which may yet die
    unheard: Record | None = None  # closed, though the caller who was waiting has no result yet
    counted: bool = False  # its failure is in the metrics

    @property
    def needs_no_news(self) -> bool:
        """One more read of it, unfinished, would change nothing."""
        waiting = self.unfinished_reads >= 2 and self.reported == "accepted"
        return waiting and not (self.held_elsewhere or self.unheard)


class Process:
    def __init__(
        self,
        clock: Clock | None = None,
        random: Random | None = None,
        journal: Journal | None = None,
    ) -> None:
        self.clock = clock or Clock()
        self.random = random or SystemRandom()  # a seeded application must not repeat its keys
        self.journal = journal  # if set, stands in for every transport's own
        self.jobs: Recent[str, KnownJob] = Recent(10_000)
        self.upload_urls: Recent[str, None] = Recent(10_000)
        self._pacers: Recent[tuple[str, str], Pacer] = Recent(1024)
        self._keys: Recent[int, Keys] = Recent(256)
        self._warned: Recent[str, None] = Recent(256)
        self._waiting = False

    def pacer(self, origin: str, credential: str) -> Pacer:
        return self._pacers.ensure((origin, credential), Pacer, self.clock)

    def keys(self, journal: Journal) -> Keys:
        store = journal if self.journal is None else self.journal
        return self._keys.ensure(id(store), self._new_keys, store)

    def _new_keys(self, store: Journal) -> Keys:
        return Keys(store, self.clock, self.random, waiting=self._waiting)

    def ids_of(self, job_id: str | None) -> dict[str, str | None]:
        """The ids that an error about this job can give."""
        known = self.jobs.get(job_id or "")
        if not (known and known.record):
            return {"job_id": job_id}
        return {
            "job_id": job_id,
            "idempotency_key": known.record.key,
            "submit_request_id": known.record.request_id,
            "operation": known.record.operation,
        }

    def begin_waiting(self) -> Flow[None]:
        if not self._waiting:
            self._waiting = True
            for keys in self._keys.values():
                keys.clerk.owe(keys.begin_waiting)
            for keys in self._keys.values():
                yield from keys.clerk.flush()

    def catch_up(self) -> None:
        for keys in self._keys.values():
            keys.clerk.catch_up()

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning("%s", message)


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
