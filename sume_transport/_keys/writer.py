"""One process's work on one journal: in order, and never dropped because the journal was away."""

import math
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from .._errors.kinds import JournalError
from .._flow.clock import Clock
from .._flow.steps import Flow, Work
from .._log import logger
from .._redaction.text import printable

T = TypeVar("T")

MOST_OWED = 10_000  # chores; past this the oldest go, and their keys stay as they were
REST = 10.0  # seconds after a failure in which no call but a submit waits on the journal
FIRST_RETURN = 0.5  # seconds until chores are tried again unasked; doubles up to REST


class Clerk:
    """To owe a chore never blocks, so a cancelled call can. Any later call may carry it out."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._owed: deque[Callable[[], object]] = deque(maxlen=MOST_OWED)
        self._problem: str | None = None
        self._failed_at = -math.inf
        self._coming_back = False

    def owe(self, chore: Callable[[], object]) -> None:
        self._owed.append(chore)

    def flush(self, unwinding: BaseException | None = None) -> Flow[None]:
        """Catch up now if the journal is well. Its trouble never reaches this caller."""
        resting = self._problem and self._clock.monotonic() < self._failed_at + REST
        if self._owed and not resting and not isinstance(unwinding, GeneratorExit):
            yield Work(self.catch_up)

    def catch_up(self) -> None:
        if self._owed:
            with suppress(JournalError):
                self.do(lambda: None)

    def do(self, task: Callable[[], T]) -> T:
        """Carry out what is owed, and then the task."""
        asked_at = self._clock.monotonic()
        with self._lock:
            if self._problem and self._failed_at > asked_at:  # spares each waiter its own timeout
                raise JournalError(self._problem)
            try:
                while self._owed:
                    self._owed[0]()
                    self._owed.popleft()
                result = task()
            except JournalError as error:
                self._note_failure(str(error))
                raise
            except Exception as error:
                problem = f"The journal failed ({printable(repr(error))}). Check journal=."
                self._note_failure(problem)
                raise JournalError(problem) from error
            self._problem = None
            return result

    def _note_failure(self, problem: str) -> None:
        if not self._problem and self._owed:
            logger.warning("%s Keys catch up if it is back before this process ends.", problem)
        self._problem, self._failed_at = problem, self._clock.monotonic()
        if not self._coming_back:  # even with nothing owed: the failing call is about to owe
            self._coming_back = True
            self._clock.call_later(FIRST_RETURN, partial(self._come_back, FIRST_RETURN))

    def _come_back(self, waited: float) -> None:
        """An idle process must not keep a key from others for longer than the outage."""
        self.catch_up()
        with self._lock:
            self._coming_back = bool(self._owed and self._problem)
            if self._coming_back:
                pause = min(waited * 2, REST)
                self._clock.call_later(pause, partial(self._come_back, pause))
