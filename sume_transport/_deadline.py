"""Every wait that a call makes: bounded by its deadline, and announced if it is long."""

from ._io import IO, Wakeup
from ._log import logger
from ._process import Process

LONG_WAIT = 5.0  # seconds; a call that waits for longer says so
LAST_CHANCE = 1.0  # seconds for a step that is needed even though time has run out
QUIET_SECONDS = 600.0  # without a long wait for some reason, after which it is announced again


class Deadline:
    __slots__ = ("_clock", "_process", "_seconds", "_waited", "at", "io")

    def __init__(self, seconds: float, process: Process, io: IO) -> None:
        self.io = io
        self._seconds = seconds
        self._process = process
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
        announced = self._process.announced_waits
        is_news = reason not in announced
        announced.put(reason, True, QUIET_SECONDS)
        if is_news:
            logger.warning("%s before this call to Sume goes on. Reason: %s.", wait, reason)
