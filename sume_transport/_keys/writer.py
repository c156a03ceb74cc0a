"""One process's only user of one journal: a queue, and a thread that commits it in batches.

An entry in the queue is a plain function of a `Transaction`. The writer reads what a batch of them
will need, runs them in order against that copy, and writes all their changes at once. No lock is
held in between: each write names the revision that it replaces, and an entry that loses a race with
another process is run again. So a crowd of submits shares one read, and one sync of the disk.

Callers only enqueue, which never blocks and takes no lock. That is why a cancellation or a signal
can interrupt them anywhere, and why neither can land in the middle of a write.

A claim also changes a run's scratch database. That is not undone if the batch then fails or loses
a race, so it has to be safe to run twice.
"""

import atexit
import itertools
import sys
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from typing import Any, Generic, NamedTuple, TypeVar

from .. import _errors, _process
from .._about import logger
from .._errors import JournalError
from .._io import BLOCKING, IN_SUBINTERPRETER, Bell, Wakeup, run_blocking, start_thread
from ..journals._open import adapted, close_all
from ..journals._store import CorruptRecord, KeyRecord, ListingJournal, Orphans, Record, Store
from .lifecycle import Owners

T = TypeVar("T")
R = TypeVar("R", bound=Record)

BATCH_SIZE = 256  # entries; small enough that the first caller of a crowd soon has its answer
IDLE_SECONDS = 1.0  # after which the thread ends
FIRST_RETRY = 0.5  # seconds until a journal that failed is tried again unasked; doubles
SLOWEST_RETRY = 10.0
MOST_RACES = 1000  # that one entry may lose; only a damaged record would never let it win
LAST_WRITES = 10.0  # seconds that an exit waits for a journal

_SHUTTING_DOWN = (
    "Python is shutting down and can no longer write the journal, so nothing was sent. Make this"
    " call before the program ends, or from an atexit function, and not from __del__."
)
_SUBINTERPRETER = (
    "The journal cannot be used from a subinterpreter, so nothing was sent. Make this call from"
    " the main interpreter, or use threads or processes in place of subinterpreters."
)


class Query(NamedTuple):
    """What an entry expects to read. It may read other records too, each by a trip of its own."""

    ids: Collection[str] = ()
    job_ids: Collection[str] = ()
    labels: Collection[tuple[str, float]] = ()  # each with the seconds that it may have been idle
    # Records that it will replace, as it believes them to be, or None for one that it will add.
    # They need no read, since the swap finds out if they are otherwise.
    expected: Collection[tuple[str, Record | None]] = ()

    def doubted(self) -> "Query":
        ids = [*self.ids, *(record_id for record_id, _ in self.expected)]
        return self._replace(ids=ids, expected=())


class Transaction:
    """The journal as one batch sees it: what has been read, and the changes that are to be made."""

    def __init__(self, store: ListingJournal, now: float, new_revision: Callable[[], str]) -> None:
        self.now = now
        self.used: set[str] = set()  # the ids that the current entry has read or written
        self._store = store
        self._new_revision = new_revision
        self._stored: dict[str, Record | CorruptRecord | None] = {}
        self._unchecked: set[str] = set()  # the ids of those that were expected, and not read
        self._changed: dict[str, Record] = {}
        self._ids_by_job: dict[str, list[str]] = {}
        self._orphans: dict[tuple[str, float], list[Record]] = {}
        self._me: str | None = None
        self._alive: dict[str, bool] = {}

    @property
    def owners(self) -> Owners:
        # It is not kept, since a cycle would hold a whole batch's records until a collection.
        self._me = self._me or self._store.owner()
        return Owners(self._me, self.is_alive)

    def is_alive(self, owner: str) -> bool:
        """Asks about the owners of all that has been read, since others will be wanted next."""
        if owner not in self._alive:
            records = (record for record in self._stored.values() if isinstance(record, Record))
            owners = {owner, *(record.owner for record in records if record.owner)}
            owners -= {self.owners.me, *self._alive}
            living = self._store.living(owners)
            self._alive |= {each: each in living for each in owners}
        return self._alive[owner]

    def read(self, *queries: Query) -> None:
        """Fetch, in one trip, whatever these ask for that has not been read yet."""
        ids: set[str] = set()
        jobs: set[str] = set()
        wanted: dict[tuple[str, float], int] = {}
        for query in queries:
            ids.update(query.ids)
            jobs.update(query.job_ids)
            for label in query.labels:  # each entry that asks may take one of its orphans
                wanted[label] = wanted.get(label, 0) + 1
        ids, jobs = ids.difference(self._stored), jobs.difference(self._ids_by_job)
        if not (ids or jobs or wanted):
            return
        questions = {
            (label, window): Orphans(label, count, self.now - window, self.now)
            for (label, window), count in wanted.items()
        }
        found = self._store.look_up(ids, jobs, questions.values())
        self._stored |= {record_id: found.by_id.get(record_id) for record_id in ids}
        for record in itertools.chain(*found.by_job.values(), *found.orphans.values()):
            self._stored.setdefault(record.id, record)
        for job_id in jobs:
            records = (*found.by_job.get(job_id, ()), *self._changed.values())
            self._ids_by_job[job_id] = [record.id for record in records if record.job_id == job_id]
        for label, question in questions.items():
            self._orphans[label] = found.orphans.get(question, [])

    def expect(self, query: Query) -> None:
        for record_id, record in query.expected:
            if record_id not in self._stored:
                self._stored[record_id] = record
                self._unchecked.add(record_id)

    def get(self, record_id: str, kind: type[R]) -> R | None:
        """The record as the batch has left it so far. None if it is corrupt or of another kind."""
        stored = self._use(record_id)
        record = self._changed.get(record_id) or stored
        if not isinstance(record, kind):
            return None
        # A key that has outlived its time can still save a charge.
        return record if record.expires > self.now or isinstance(record, KeyRecord) else None

    def has_any(self, ids: Collection[str]) -> bool:
        """Whether a record of any kind has one of these ids. They are read in one trip."""
        self.read(Query(ids))
        return any(self._use(each) or each in self._changed for each in ids)

    def _use(self, record_id: str) -> Record | CorruptRecord | None:
        self.used.add(record_id)
        if record_id not in self._stored:
            self.read(Query([record_id]))
        return self._stored[record_id]

    def corruption(self, record_id: str) -> CorruptRecord | None:
        stored = self._stored.get(record_id)
        return stored if isinstance(stored, CorruptRecord) else None

    def keys_of(self, job_id: str) -> list[KeyRecord]:
        if job_id not in self._ids_by_job:
            self.read(Query(job_ids=[job_id]))
        keys = [self.get(each, KeyRecord) for each in dict.fromkeys(self._ids_by_job[job_id])]
        return [key for key in keys if key and key.job_id == job_id]

    def orphans(self, label: str, window: float) -> Iterable[KeyRecord]:
        """The keys with no living owner that the entry's query asked for, less any now taken."""
        for record in self._orphans.get((label, window), ()):
            if isinstance(record, KeyRecord) and record.id not in self._changed:
                yield record

    def put(self, record: R) -> R:
        stored = self._use(record.id)  # a swap needs the revision that it replaces
        record = record.replace(revision=self._new_revision())
        if not isinstance(stored, CorruptRecord):
            self._changed[record.id] = record
        if record.job_id and record.job_id in self._ids_by_job:
            self._ids_by_job[record.job_id].append(record.id)
        return record

    def write(self) -> set[str]:
        """Returns the ids of the records that were, or may have been, other than we took them."""
        swaps = []
        for record in self._changed.values():
            stored = self._stored[record.id]
            swaps.append((stored if isinstance(stored, Record) else None, record))
        results = self._store.swap_all(swaps) if swaps else []
        lost = {record.id for (_, record), won in zip(swaps, results, strict=True) if not won}
        return lost | (self._unchecked - self._changed.keys())

    def unsaved(self) -> "Transaction":
        """A view of the same journal whose changes are never written, for a dry run."""
        view = Transaction(self._store, self.now, self._new_revision)
        view._stored, view._orphans = self._stored, self._orphans
        return view


class Refusal(Exception):
    """Raised by an entry in order to fail by itself. Any other exception fails the whole batch."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class Entry(Generic[T]):
    """A function for the writer to run. It may be run more than once, and the last run counts.

    A `Write` records something that has happened, so it is kept for as long as the journal is
    unavailable. A `Read` asks for an answer, a claim on a key included, and fails instead.
    """

    __slots__ = (
        "apply",
        "done",
        "error",
        "on_commit",
        "on_failure",
        "query",
        "races",
        "result",
        "withdrawn",
    )

    def __init__(
        self,
        apply: Callable[[Transaction], T],
        query: Query,
        on_commit: Callable[[T], object] | None = None,
    ) -> None:
        self.apply = apply
        self.query = query
        self.on_commit = on_commit  # called on the writer's thread, even if nobody is waiting
        self.on_failure: Callable[[], object] | None = None  # likewise, if the journal fails it
        self.done = Wakeup()
        self.result: T | None = None  # set once it is committed
        self.error: Exception | None = None
        self.withdrawn = False
        self.races = 0


class Write(Entry[T]):
    __slots__ = ()


class Read(Entry[T]):
    __slots__ = ()


class ScratchWrite(Entry[T]):
    """It changes only a scratch database, so it runs at once, even if the journal is unavailable.

    Otherwise a run could give one of its takes to a second caller after an outage.
    """

    __slots__ = ()


class Writer:
    """Writes go ahead of reads, so a retry always finds the key that its first try left open."""

    def __init__(self, store: Store, process: _process.Process) -> None:
        self.journal = store
        self.store = adapted(store)
        self.problem: str | None = None  # why the last batch failed, if it did
        self._clock = process.clock
        self._name = process.new_id()
        self._revisions = itertools.count()
        self._inbox: deque[Entry[Any]] = deque()
        self._bell: Bell | None = None  # wakes the thread while it is idle
        self._turn = threading.Lock()  # held by whichever thread is serving the queue
        self._writes: deque[Entry[Any]] = deque()
        self._reads: deque[Entry[Any]] = deque()

    def enqueue(self, entry: Entry[T]) -> Entry[T]:
        if problem := _why_no_journal():
            self.problem = problem
            _abandon(entry, problem)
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
        return self._turn.locked() or bool(self._writes or self._inbox)

    def catch_up(self) -> None:
        """Block until what cancelled calls and an outage have left behind is written."""
        if self.behind:
            last = self.enqueue(Read(lambda _: None, Query()))
            run_blocking(BLOCKING.sleep(LAST_WRITES, last.done))

    def commit_gathered(self) -> None:
        """Commit what has been enqueued, until none is left or the journal fails."""
        try:
            while self._gather():
                while self._writes:
                    self._commit(self._writes)
                if self._reads:
                    self._commit(self._reads)
        except JournalError as error:
            self._fail(str(error))
        except Exception as error:  # a store of the user's own may raise anything
            self._fail(_errors.store_failed(error))

    # The thread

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
        """Serve new entries until idle, and keep trying a journal that is unavailable."""
        retry_after = FIRST_RETRY
        while self._await_entry(retry_after if self._writes else IDLE_SECONDS) or self._writes:
            self.commit_gathered()
            retry_after = min(retry_after * 2, SLOWEST_RETRY) if self._writes else FIRST_RETRY

    def _await_entry(self, seconds: float) -> bool:
        self._bell = Bell()  # before the look at the inbox, so that no entry slips between
        if not self._inbox:
            self._bell.wait(seconds)
        self._bell = None
        return bool(self._inbox)

    def _gather(self) -> bool:
        while self._inbox:
            entry = self._inbox.popleft()
            if isinstance(entry, ScratchWrite):
                self._write_scratch(entry)
            else:
                (self._writes if isinstance(entry, Write) else self._reads).append(entry)
        return bool(self._writes or self._reads)

    def _write_scratch(self, entry: ScratchWrite[Any]) -> None:
        try:
            with suppress(Refusal):  # the run's files are gone, and its next submit says so
                entry.apply(Transaction(self.store, self._clock.now(), self._new_revision))
        finally:
            entry.done.set()

    # One batch

    def _commit(self, queue: deque[Entry[Any]]) -> None:
        taken = [queue.popleft() for _ in range(min(len(queue), BATCH_SIZE))]
        entries = [entry for entry in taken if not entry.withdrawn]
        try:
            results = self._run(entries)
        except BaseException:
            queue.extendleft(reversed(entries))
            raise
        self.problem = None
        losers = []
        for entry in entries:
            if entry in results:
                _finish(entry, results[entry])
            elif entry.races < MOST_RACES:
                entry.races += 1
                entry.query = entry.query.doubted()
                losers.append(entry)
            else:
                _abandon(entry, "The journal would not let this request's record be replaced.")
        queue.extendleft(reversed(losers))

    def _run(self, entries: Sequence[Entry[Any]]) -> dict[Entry[Any], object]:
        """Returns the result of each entry that lost no race."""
        transaction = Transaction(self.store, self._clock.now(), self._new_revision)
        transaction.read(*(entry.query for entry in entries))
        for entry in entries:
            transaction.expect(entry.query)
        outcomes = []
        for entry in entries:
            used = transaction.used = set()
            entry.error = None
            try:
                outcomes.append((entry, entry.apply(transaction), used))
            except Refusal as refusal:
                entry.error = refusal.error
                outcomes.append((entry, None, used))
        lost = transaction.write()
        return {entry: result for entry, result, used in outcomes if lost.isdisjoint(used)}

    def _new_revision(self) -> str:
        return f"{self._name}{next(self._revisions):04x}"

    def _fail(self, problem: str) -> None:
        """Everyone who is waiting hears of it, which spares each a timeout of its own."""
        self._gather()
        if self.problem is None and self._writes:
            logger.warning("%s Keys catch up if it is back before this process ends.", problem)
        self.problem = problem
        while self._reads:
            _abandon(self._reads.popleft(), problem)
        for write in self._writes:
            if not write.done.is_set:
                _abandon(write, problem)


def _why_no_journal() -> str | None:
    if sys.is_finalizing():  # our thread has been stopped, and may hold the journal's lock
        return _SHUTTING_DOWN
    if IN_SUBINTERPRETER:  # file locks belong to a process, so interpreters would drop each other's
        return _SUBINTERPRETER
    return None


def _finish(entry: Entry[T], result: T) -> None:
    entry.result = result
    if entry.on_commit and not entry.error:
        entry.on_commit(result)
    entry.done.set()


def _abandon(entry: Entry[Any], problem: str) -> None:
    entry.error = JournalError(problem)
    if entry.on_failure:
        entry.on_failure()
    entry.done.set()


class Writers:
    """The writers of one process, one for each journal."""

    def __init__(self) -> None:
        self.make: Callable[[Store, _process.Process], Writer] = Writer
        self._by_store: dict[int, Writer] = {}  # by the store's id, which its writer keeps alive

    def of(self, journal: Store, process: _process.Process) -> Writer:
        writer = self._by_store.get(id(journal))
        return writer or self._by_store.setdefault(id(journal), self.make(journal, process))

    def catch_up(self) -> None:
        for writer in list(self._by_store.values()):
            writer.catch_up()


def writer_for(journal: Store, process: _process.Process) -> Writer:
    """The writer that serves a client with this journal."""
    store = journal if process.journal is None else process.journal
    return process.instance_of(Writers).of(store, process)


def catch_up(process: _process.Process) -> None:
    process.instance_of(Writers).catch_up()


@atexit.register
def _at_exit() -> None:
    catch_up(_process.current())
    close_all()
