"""One process's only user of one journal: a queue, and a thread that commits it in batches.

Enqueueing never blocks and takes no lock, so it is safe during cancellation and inside a signal
handler, and an exception that a handler raises can never land in the journal.

News is committed before any question that was asked after it, so a retry always finds the key that
its first try left open. While the journal is away, questions fail and news is kept, without limit.
"""

import sys
import threading
from collections import deque
from typing import TypeVar

from .._errors.kinds import JournalError
from .._io import IN_SUBINTERPRETER, Bell, Clock, start_thread
from .._log import logger
from .._redaction.text import printable
from ..journals._protocol import BatchJournal
from .batch import Author, Batch
from .entries import Entry, Lookup, News, Question

E = TypeVar("E", bound=Entry)

BATCH_SIZE = 256  # entries; small enough that the first caller of a crowd soon has its answer
IDLE_SECONDS = 1.0  # after which the thread ends
FIRST_RETRY = 0.5  # seconds until a journal that failed is tried again unasked; doubles
SLOWEST_RETRY = 10.0
MOST_RACES = 1000  # that one entry may lose; only a damaged record would never let it win

_SHUTTING_DOWN = (
    "Python is shutting down and can no longer write the journal, so nothing was sent. Make this"
    " call before the program ends, or from an atexit function, and not from __del__."
)
_SUBINTERPRETER = (
    "The journal cannot be used from a subinterpreter, so nothing was sent. Make this call from"
    " the main interpreter, or use threads or processes in place of subinterpreters."
)


class Writer:
    def __init__(self, store: BatchJournal, clock: Clock, author: Author) -> None:
        self.problem: str | None = None  # why the last batch failed, if it did
        self._store = store
        self._clock = clock
        self._author = author
        self._inbox: deque[Entry] = deque()
        self._bell: Bell | None = None  # wakes the thread while it is idle
        self._turn = threading.Lock()  # held by whichever thread is serving the queue
        self._news: deque[Entry] = deque()
        self._questions: deque[Entry] = deque()

    def enqueue(self, entry: E) -> E:
        if problem := _why_no_journal():
            self.problem = entry.problem = problem
            entry.done.set()
            return entry
        self._inbox.append(entry)
        if not self._turn.locked():
            self._start()
        elif bell := self._bell:
            bell.ring()
        return entry

    @property
    def behind(self) -> bool:
        """Whether anything that was enqueued may still be uncommitted."""
        return self._turn.locked() or bool(self._news or self._inbox)

    def commit_gathered(self) -> None:
        """Commit what has been enqueued, until none is left or the journal fails."""
        try:
            while self._gather():
                while self._news:
                    self._commit(self._news)
                if self._questions:
                    self._commit(self._questions)
        except JournalError as error:
            self._fail(str(error))
        except Exception as error:  # a store of the user's own may raise anything
            self._fail(f"The journal failed ({printable(repr(error))}). Check journal=.")

    def _start(self) -> None:
        """Two callers may both start a thread. The one that does not get the turn ends at once."""
        if not start_thread(self._serve, "sume-transport-writer"):
            self._serve(inline=True)

    def _serve(self, *, inline: bool = False) -> None:
        # The inbox is checked again after the turn is given up, so no entry is left unseen.
        while self._inbox and self._turn.acquire(blocking=False):
            try:
                self.commit_gathered()
                if not inline:
                    self._linger()
            finally:
                self._turn.release()

    def _linger(self) -> None:
        """Serve new entries until idle, and keep trying a journal that is away."""
        retry_after = FIRST_RETRY
        while self._await_entry(retry_after if self._news else IDLE_SECONDS) or self._news:
            self.commit_gathered()
            retry_after = min(retry_after * 2, SLOWEST_RETRY) if self._news else FIRST_RETRY

    def _await_entry(self, seconds: float) -> bool:
        self._bell = Bell()  # before the look at the inbox, so that no entry slips between
        if not self._inbox:
            self._bell.wait(seconds)
        self._bell = None
        return bool(self._inbox)

    def _gather(self) -> bool:
        while self._inbox:
            self._sort(self._inbox.popleft())
        return bool(self._news or self._questions)

    def _sort(self, entry: Entry) -> None:
        (self._news if isinstance(entry, News) else self._questions).append(entry)

    def _commit(self, queue: deque[Entry]) -> None:
        taken = [queue.popleft() for _ in range(min(len(queue), BATCH_SIZE))]
        entries = [entry for entry in taken if _needs_the_journal(entry)]
        losers: list[Entry] = []
        if entries:
            try:
                losers = Batch(self._store, self._author, self._clock.now()).commit(entries)
            except BaseException:
                queue.extendleft(reversed(taken))
                raise
            self.problem = None
        again = dict.fromkeys(filter(_may_race_again, losers))
        queue.extendleft(reversed(again))
        for entry in taken:
            if entry not in again:
                entry.done.set()

    def _fail(self, problem: str) -> None:
        """Everyone who is waiting hears of it, which spares each a timeout of its own."""
        self._gather()
        first_failure = self.problem is None
        self.problem = problem
        if first_failure and self._news:
            logger.warning("%s Keys catch up if it is back before this process ends.", problem)
        while self._questions:
            question = self._questions.popleft()
            question.problem = problem
            question.done.set()
        for news in self._news:
            if not news.done.is_set:
                news.problem = problem
                news.done.set()


def _why_no_journal() -> str | None:
    if sys.is_finalizing():  # our thread has been stopped, and may hold the journal's lock
        return _SHUTTING_DOWN
    if IN_SUBINTERPRETER:  # file locks belong to a process, so interpreters would drop each other's
        return _SUBINTERPRETER
    return None


def _may_race_again(entry: Entry) -> bool:
    entry.races_lost += 1
    if entry.races_lost >= MOST_RACES:
        entry.problem = "The journal would not let this request's record be replaced."
    return entry.races_lost < MOST_RACES


def _needs_the_journal(entry: Entry) -> bool:
    if isinstance(entry, Lookup) and not entry.note_ids:
        return False  # it only waits for the news ahead of it
    return not (isinstance(entry, Question) and entry.withdrawn)
