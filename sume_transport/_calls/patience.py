"""Every wait that a call makes: bounded by its deadline, and announced if it is long."""

from collections.abc import Iterable
from typing import TypeVar

from .._errors.kinds import JournalError
from .._io import IO, Clock, Wakeup
from .._keys.entries import Entry, News, Question
from .._keys.writer import Writer
from .._log import logger
from .._telemetry import Trace

Q = TypeVar("Q", bound=Question)

LONG_WAIT = 5.0  # seconds; a call that waits for longer says so
LAST_CHANCE = 1.0  # seconds for a step that is needed even though time has run out

_TOO_SLOW = (
    "The journal did not answer within max_wait, so nothing was sent. Check that its disk or server"
    " is up, and that no stopped process holds its lock."
)


class Patience:
    __slots__ = ("_announced", "_clock", "_io", "_waited", "deadline")

    def __init__(self, seconds: float, clock: Clock, io: IO) -> None:
        self._io = io
        self.deadline = clock.monotonic() + seconds
        self._clock = clock
        self._waited = 0.0  # on others
        self._announced = False

    @property
    def left(self) -> float:
        return max(0.0, self.deadline - self._clock.monotonic())

    async def sleep(self, reason: str, seconds: float, wakeup: Wakeup | None = None) -> None:
        """Wait for a time that is known."""
        if seconds > LONG_WAIT:
            self._announce(f"Waiting {seconds:.0f} s", reason)
        await self._io.sleep(self._clock.real_wait(seconds), wakeup)

    async def traced_sleep(self, trace: Trace, reason: str, seconds: float) -> None:
        with trace.waiting(reason):
            await self.sleep(reason, seconds)

    async def wait_for_others(self, reason: str, seconds: float, wakeup: Wakeup) -> None:
        """Such a wait is mostly short, so it is announced only once it has proved long."""
        began = self._clock.monotonic()
        await self._wait(reason, seconds, wakeup, quiet=max(0, LONG_WAIT - self._waited))
        self._waited += self._clock.monotonic() - began

    async def ask(self, writer: Writer, question: Q) -> Q:
        """Have the journal answer, or raise JournalError."""
        try:
            await self.commit(writer, question)
        except BaseException:
            question.withdrawn = True
            raise
        return question

    async def commit(self, writer: Writer, entry: Entry) -> None:
        """Have the journal take the entry, or raise JournalError."""
        writer.enqueue(entry)
        await self._wait_for_journal(entry)
        if entry.problem or not entry.done.is_set:
            raise JournalError(entry.problem or _TOO_SLOW)

    async def tell(self, writer: Writer, news: News) -> None:
        """Have the journal take the news. Its trouble never reaches this caller."""
        await self.see_through([(writer, writer.enqueue(news))])

    async def see_through(self, enqueued: Iterable[tuple[Writer, Entry]]) -> None:
        """Wait for news that is already enqueued, unless its journal is known to be away."""
        for writer, news in enqueued:
            if not writer.problem:
                await self._wait_for_journal(news)

    async def _wait_for_journal(self, entry: Entry) -> None:
        await self._wait("journal", max(self.left, LAST_CHANCE), entry.done, quiet=LONG_WAIT)

    async def _wait(self, reason: str, seconds: float, wakeup: Wakeup, *, quiet: float) -> None:
        await self._io.sleep(min(seconds, quiet), wakeup)
        if quiet < seconds and not wakeup.is_set:
            self._announce(f"Waiting up to {self.left:.0f} s more", reason)
            await self._io.sleep(seconds - quiet, wakeup)

    def _announce(self, wait: str, reason: str) -> None:
        if not self._announced:
            self._announced = True
            logger.warning("%s before this call to Sume goes on. Reason: %s.", wait, reason)
