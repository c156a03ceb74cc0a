"""What the calls of one process share, and the deadline by which each of them waits.

A forked child starts afresh. Tests and the simulation put a `Process` of their own in its place.
"""

import os
import socket
from dataclasses import dataclass
from random import Random, SystemRandom
from typing import Any, TypeVar

from ._about import logger
from ._io import IO, Clock, Wakeup
from ._recent import Expiring, Recent
from ._retries.pacing import Pacer
from .journals._store import KeyRecord, Store

T = TypeVar("T")


@dataclass(slots=True)
class KnownJob:
    """What this process remembers of a job, so that a poll need not ask the journal."""

    key: KeyRecord | None = None
    submit_request_id: str | None = None
    pacer: Pacer | None = None  # set if we submitted it
    poll_at: float = 0.0  # when its submit's reply asked for the first poll
    looked_up: bool = False  # the journal has been asked for its key
    reported: object = None  # the end that its key's record need not be told of again
    recorded: object = None  # likewise, the status and cost that its own record has
    failure_counted: bool = False
    has_lone_holder: bool = False  # a request with `step=` has it, and so has no number to tell


class Process:
    def __init__(
        self, clock: Clock | None = None, random: Random | None = None, journal: Store | None = None
    ) -> None:
        self.clock = clock or Clock()
        self.random = random or SystemRandom()  # a seeded application must not repeat its keys
        self.journal = journal  # if set, stands in for every client's own
        self.machine = socket.gethostname()
        self.jobs: Recent[str, KnownJob] = Recent(10_000)
        # The upload URLs that Sume has issued to this process, and the journal that knows of each.
        self.upload_urls: Expiring[str, Store] = Expiring(self.clock.monotonic)
        self.unfetchable_links: Expiring[str, bool] = Expiring(self.clock.monotonic)
        self.announced_waits: Expiring[str, bool] = Expiring(self.clock.monotonic)  # by reason
        self._pacers: Recent[tuple[str, str], Pacer] = Recent(1024)
        self._warned: Recent[str, None] = Recent(256)
        self._instances: dict[type, Any] = {}

    def pacer(self, origin: str, credential: str) -> Pacer:
        return self._pacers.ensure((origin, credential), Pacer, self.clock)

    def instance_of(self, kind: type[T]) -> T:
        """Returns this process's one object of a class, for the modules above this one."""
        if kind not in self._instances:
            self._instances.setdefault(kind, kind())
        instance: T = self._instances[kind]
        return instance

    def new_id(self) -> str:
        """A short random name, such as the one by which the journal tells a call from others."""
        return f"{self.random.getrandbits(48):012x}"

    def ids_of(self, job_id: str | None, request_id: str | None = None) -> dict[str, str | None]:
        """The ids for an error about this job. With no request of its own, it has the submit's."""
        known = self.jobs.get(job_id or "")
        if not (known and known.key):
            return {"job_id": job_id, "request_id": request_id}
        submit_request_id = known.submit_request_id or known.key.request_id
        return {
            "job_id": job_id,
            "request_id": request_id or submit_request_id,
            "idempotency_key": known.key.key,
            "submit_request_id": submit_request_id,
            "operation": known.key.name,
        }

    def warn_once(self, message: str) -> None:
        if self.first_time(message):
            logger.warning("%s", message)

    def first_time(self, topic: str) -> bool:
        said = topic in self._warned
        self._warned.add(topic)
        return not said


_current = Process()


def current() -> Process:
    return _current


def replace_current(process: Process) -> Process:
    global _current
    previous, _current = _current, process
    return previous


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        after_in_child=lambda: replace_current(Process(_current.clock, None, _current.journal))
    )


# Deadlines


LONG_WAIT = 5.0  # seconds; a call that waits for longer says so
LAST_CHANCE = 1.0  # seconds for a step that is needed even though time has run out
QUIET_SECONDS = 600.0  # without a long wait for some reason, after which it is announced again


class Deadline:
    """Every wait that a call makes goes through this, which announces the long ones."""

    __slots__ = ("_clock", "_seconds", "_waited", "at", "io", "process")

    def __init__(self, seconds: float, process: Process, io: IO) -> None:
        self.io = io
        self._seconds = seconds
        self.process = process
        self._clock = process.clock
        self._waited: dict[str, float] = {}  # seconds spent on others in vain, by reason
        self.at = self._clock.monotonic() + seconds

    @property
    def left(self) -> float:
        return max(0.0, self.at - self._clock.monotonic())

    def restart(self) -> None:
        self.at = self._clock.monotonic() + self._seconds

    async def sleep(
        self, seconds: float, reason: str | None = None, wakeup: Wakeup | None = None
    ) -> None:
        """Wait for a time that is known. With a `reason`, a long one is announced."""
        if reason and seconds > LONG_WAIT:
            self._announce(f"Waiting up to {seconds:.0f} s", reason)
        await self.io.sleep(self._clock.real_wait(seconds), wakeup)

    async def wait_for_others(self, seconds: float, reason: str, wakeup: Wakeup) -> None:
        """Wait for another thread or task, in real time, which a test's clock must not skip.

        Such waits are mostly short, so they are announced only once they have proved long.
        """
        waited = self._waited.get(reason, 0.0)
        quiet = max(0, LONG_WAIT - waited)
        await self.io.sleep(min(seconds, quiet), wakeup)
        if quiet < seconds and not wakeup.is_set:
            self._announce(f"Waiting up to {self.left:.0f} s more", reason)
            await self.io.sleep(seconds - quiet, wakeup)
        if not wakeup.is_set:
            self._waited[reason] = waited + seconds

    def _announce(self, wait: str, reason: str) -> None:
        """Once for each reason, however many calls are held up by it."""
        announced = self.process.announced_waits
        is_news = reason not in announced
        announced.put(reason, True, QUIET_SECONDS)
        if is_news:
            logger.warning("%s before this call to Sume goes on. Reason: %s.", wait, reason)
