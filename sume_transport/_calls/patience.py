"""Every wait that a call makes: bounded by its deadline, and announced if it is long."""

from collections.abc import Iterable
from typing import TypeVar

from .._errors.kinds import JournalError
from .._flow.clock import Clock
from .._flow.steps import Flow, Pause, Wakeup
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
    __slots__ = ("_announced", "_clock", "_waited", "deadline")

    def __init__(self, seconds: float, clock: Clock) -> None:
        self.deadline = clock.monotonic() + seconds
        self._clock = clock
        self._waited = 0.0  # on others
        self._announced = False

    @property
    def left(self) -> float:
        return max(0.0, self.deadline - self._clock.monotonic())

    def sleep(self, reason: str, seconds: float, wakeup: Wakeup | None = None) -> Flow[None]:
        """Wait for a time that is known."""
        if seconds > LONG_WAIT:
            self._announce(f"Waiting {seconds:.0f} s", reason)
        yield Pause(seconds, wakeup)

    def traced_sleep(self, trace: Trace, reason: str, seconds: float) -> Flow[None]:
        with trace.waiting(reason):
            yield from self.sleep(reason, seconds)

    def wait_for_others(self, reason: str, seconds: float, wakeup: Wakeup) -> Flow[None]:
        """Such a wait is mostly short, so it is announced only once it has proved long."""
        began = self._clock.monotonic()
        yield from self._wait(reason, seconds, wakeup, quiet=max(0, LONG_WAIT - self._waited))
        self._waited += self._clock.monotonic() - began

    def ask(self, writer: Writer, question: Q) -> Flow[Q]:
        """Have the journal answer, or raise JournalError."""
        try:
            yield from self.commit(writer, question)
        except BaseException:
            question.withdrawn = True
            raise
        return question

    def commit(self, writer: Writer, entry: Entry) -> Flow[None]:
        """Have the journal take the entry, or raise JournalError."""
        writer.enqueue(entry)
        yield from self._wait_for_journal(entry)
        if entry.problem or not entry.done.is_set:
            raise JournalError(entry.problem or _TOO_SLOW)

    def tell(self, writer: Writer, news: News) -> Flow[None]:
        """Have the journal take the news. Its trouble never reaches this caller."""
        return self.see_through([(writer, writer.enqueue(news))])

    def see_through(self, enqueued: Iterable[tuple[Writer, Entry]]) -> Flow[None]:
        """Wait for news that is already enqueued, unless its journal is known to be away."""
        for writer, news in enqueued:
            if not writer.problem:
                yield from self._wait_for_journal(news)

    def _wait_for_journal(self, entry: Entry) -> Flow[None]:
        return self._wait("journal", max(self.left, LAST_CHANCE), entry.done, quiet=LONG_WAIT)

    def _wait(self, reason: str, seconds: float, wakeup: Wakeup, *, quiet: float) -> Flow[None]:
        yield Pause(min(seconds, quiet), wakeup, on_others=True)
        if quiet < seconds and not wakeup.is_set:
            self._announce(f"Waiting up to {self.left:.0f} s more", reason)
            yield Pause(seconds - quiet, wakeup, on_others=True)

    def _announce(self, wait: str, reason: str) -> None:
        if not self._announced:
            self._announced = True
            logger.warning("%s before this call to Sume goes on. Reason: %s.", wait, reason)
