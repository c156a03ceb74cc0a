"""What a store must do to hold a journal, and what all stores share.

A user's store follows `Journal` or `BatchJournal`. Ours are each a `RowJournal`. The rest of the
package sees only a `ListingJournal`, which `adapted` makes of any of them.
"""

import json
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from functools import cache
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple, Protocol, runtime_checkable

from .._log import logger
from .._redaction.text import printable
from ._migrate import former_labels, upgrade, upgrade_all
from ._records import CorruptRecord, Format1Record, Record

NO_OWNER = "-"  # stands for None in an index, and sorts before every owner's name
PURGE_LIMIT = 1000  # expired records dropped at a time, which is more than are added meanwhile
NO_LIMIT = 1_000_000  # for a question to a user's store, which takes only a number
END_OF_TIME = 1e12  # seconds; stands for infinity, which JSON lacks

Swap = tuple[Record | None, Record]  # the record that was read, if there was one, and the new one
Row = Sequence[str]  # a record's id, its revision, and its JSON


class Orphans(NamedTuple):
    """Asks for the records with a label whose owner is None or gone.

    The answer has the `limit` oldest of each such owner. It leaves out, and does not count, those
    that are corrupt, were last updated before `since`, or have expired by `now`.
    """

    label: str
    limit: int
    since: float
    now: float

    def admits(self, record: Record) -> bool:
        """Whether the record belongs in the answer, if its owner is gone and there is room."""
        recent = record.updated >= self.since and record.expires > self.now
        return recent and record.label == self.label


class Found(NamedTuple):
    """The answers to a `look_up`. A question with no answer has no entry."""

    by_id: dict[str, Record | CorruptRecord]
    by_job: dict[str, list[Record]]  # every sound record with that `job_id`
    orphans: dict[Orphans, list[Record]]


@runtime_checkable
class Journal(Protocol):
    """A store for records. Calls may block, and come from several threads at once.

    A store may drop a record once `expires` has passed, and should, to stay small. It may also have
    either of these methods, each of which saves a scan of `records()`:

        named(name)    the records whose `name` is this one, or starts with it and a slash
        unfinished()   the records whose `unfinished` is true
    """

    def owner(self) -> str:
        """This process's name, which `alive` confirms to everyone until the process is gone."""

    def alive(self, owner: str) -> bool: ...

    def swap(self, old: Record | None, new: Record) -> bool:
        """Atomically put `new` in place of `old`, unless the stored revision is no longer old's.

        If `old` is None, there must be no record with new's id. A new record whose state is
        "sending" must be on disk on return.
        """

    def get(self, record_id: str) -> Record | None: ...

    def find(self, job_id: str) -> Record | None: ...

    def orphan(self, label: str) -> Record | None:
        """A record with this label whose owner is None or gone: the oldest of that owner's."""

    def records(self) -> Iterable[Record]: ...


@runtime_checkable
class BatchJournal(Protocol):
    """A store that serves many records in one transaction or round trip.

    It may have the two optional methods of `Journal`.
    """

    def owner(self) -> str:
        """As `Journal.owner`."""

    def living(self, owners: Collection[str]) -> set[str]:
        """Those of the owners that are alive."""

    def look_up(
        self, ids: Collection[str], job_ids: Collection[str], orphans: Collection[Orphans]
    ) -> Found: ...

    def swap_all(self, swaps: Sequence[Swap]) -> list[bool]:
        """`Journal.swap` for each. No two name one record, and each wins or loses by itself."""

    def records(self) -> Iterable[Record]:
        """Every record that is not corrupt."""


class ListingJournal(BatchJournal, Protocol):
    """A `BatchJournal` with both optional methods. Any thread may list, even beside a write."""

    def named(self, name: str) -> Iterable[Record]: ...

    def unfinished(self) -> Iterable[Record]: ...

    def names(self) -> set[str]:
        """Every name in use, as a hint: one may have expired, or be cut short."""


Store = Journal | BatchJournal


def adapted(store: Store) -> ListingJournal:
    """The store itself if it is one of ours, or else a wrapper that adds what it lacks."""
    return store if isinstance(store, RowJournal | UsersStore) else UsersStore(store)


def is_named(record: Record, name: str) -> bool:
    """Whether the record belongs to this name, or to a step or take beneath it."""
    return record.name is not None and f"{record.name}/".startswith(f"{name}/")


def oldest_of_each_owner(records: Iterable[Record], limit: int) -> list[Record]:
    oldest = []
    counts: Counter[str | None] = Counter()
    for record in sorted(records, key=attrgetter("created")):
        counts[record.owner] += 1
        if counts[record.owner] <= limit:
            oldest.append(record)
    return oldest


# A user's own store


class UsersStore:
    """A store of either protocol, with a scan in place of each listing method that it lacks."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._batches = _Upgrading(store if isinstance(store, BatchJournal) else _OneAtATime(store))

    def __repr__(self) -> str:
        return repr(self._store)

    def owner(self) -> str:
        return self._batches.owner()

    def living(self, owners: Collection[str]) -> set[str]:
        return self._batches.living(owners)

    def look_up(
        self, ids: Collection[str], job_ids: Collection[str], orphans: Collection[Orphans]
    ) -> Found:
        return self._batches.look_up(ids, job_ids, orphans)

    def swap_all(self, swaps: Sequence[Swap]) -> list[bool]:
        return self._batches.swap_all(swaps)

    def records(self) -> list[Record]:
        return self._batches.records()

    def named(self, name: str) -> list[Record]:
        return [record for record in self._listed("named", name) if is_named(record, name)]

    def unfinished(self) -> list[Record]:
        return [record for record in self._listed("unfinished") if record.unfinished]

    def names(self) -> set[str]:
        return {record.name for record in self.records() if record.name}

    def _listed(self, optional_method: str, *arguments: str) -> Iterable[Record]:
        listing = getattr(self._store, optional_method, None)
        return self._batches.upgraded(listing(*arguments)) if callable(listing) else self.records()


class _Upgrading:
    """Serves a user's store in format 2, by upgrading each old record as it is read.

    We cannot migrate such a store, so an old record stays in it until it is replaced or expires.
    """

    def __init__(self, store: BatchJournal) -> None:
        self._store = store
        self._as_stored: dict[str, Format1Record] = {}  # the old records that have been looked up

    def owner(self) -> str:
        return self._store.owner()

    def living(self, owners: Collection[str]) -> set[str]:
        return self._store.living(owners)

    def look_up(
        self, ids: Collection[str], job_ids: Collection[str], orphans: Collection[Orphans]
    ) -> Found:
        asked = {question: _under_every_label(question) for question in orphans}
        found = self._store.look_up(ids, job_ids, set(chain(*asked.values())))
        by_id = {
            record_id: self._upgraded(stored) if isinstance(stored, Record) else stored
            for record_id, stored in found.by_id.items()
        }
        candidates = {each: self._candidates(each, old) for each, old in found.orphans.items()}
        answers = {
            question: _answer(question, chain(*(candidates.get(each, ()) for each in variants)))
            for question, variants in asked.items()
        }
        return found._replace(
            by_id={record_id: record for record_id, record in by_id.items() if record},
            by_job={job_id: self.upgraded(keys) for job_id, keys in found.by_job.items()},
            orphans={question: records for question, records in answers.items() if records},
        )

    def swap_all(self, swaps: Sequence[Swap]) -> list[bool]:
        """The store gets back the very record that it gave, whose label it may have indexed."""
        return self._store.swap_all([(old and self._original(old), new) for old, new in swaps])

    def records(self) -> list[Record]:
        stored = {record.id: record for record in self._store.records()}
        # A job that is made from a webhook's note alone has no row here that a swap could replace.
        return [record for record in upgrade_all(stored.values()) if record.id in stored]

    def upgraded(self, records: Iterable[Record]) -> list[Record]:
        """Returns some records of this store in format 2."""
        return list(filter(None, map(self._upgraded, records)))

    def _upgraded(self, record: Record) -> Record | None:
        if not isinstance(record, Format1Record):
            return record
        self._as_stored[record.id] = record
        return upgrade(record, self._get, self._find)

    def _original(self, record: Record) -> Record:
        stored = self._as_stored.pop(record.id, record)
        return stored if stored.revision == record.revision else record

    def _candidates(self, question: Orphans, records: list[Record]) -> list[Record]:
        """An old key may upgrade to another label, and must not hide the keys behind it."""
        if any(isinstance(record, Format1Record) for record in records):
            unlimited = question._replace(limit=NO_LIMIT)
            records = self._store.look_up((), (), [unlimited]).orphans.get(unlimited, [])
        return self.upgraded(records)

    def _get(self, record_id: str) -> Record | None:
        stored = self._store.look_up([record_id], (), ()).by_id.get(record_id)
        return stored if isinstance(stored, Record) else None

    def _find(self, job_id: str) -> Record | None:
        return next(iter(self._store.look_up((), [job_id], ()).by_job.get(job_id, ())), None)


def _under_every_label(question: Orphans) -> list[Orphans]:
    return [question, *(question._replace(label=label) for label in former_labels(question.label))]


def _answer(question: Orphans, candidates: Iterable[Record]) -> list[Record]:
    """Returns the oldest of each owner, among those that have the label now."""
    admitted = {record.id: record for record in candidates if question.admits(record)}
    return oldest_of_each_owner(admitted.values(), question.limit)


class _OneAtATime:
    """Serves batches from a `Journal`. A `swap_all` that raises may have made any of its swaps."""

    def __init__(self, store: Journal) -> None:
        self._store = store

    def owner(self) -> str:
        return self._store.owner()

    def living(self, owners: Collection[str]) -> set[str]:
        return {owner for owner in set(owners) if self._store.alive(owner)}

    def look_up(
        self, ids: Collection[str], job_ids: Collection[str], orphans: Collection[Orphans]
    ) -> Found:
        scan = cache(self.records)  # once at most, however many questions need it
        by_id = {record_id: self._get(record_id) for record_id in ids}
        by_job = {job_id: self._find(job_id) for job_id in job_ids}
        answers = {question: self._orphans(question, scan) for question in orphans}
        return Found(
            {record_id: record for record_id, record in by_id.items() if record},
            {job_id: [record] for job_id, record in by_job.items() if record},
            {question: records for question, records in answers.items() if records},
        )

    def swap_all(self, swaps: Sequence[Swap]) -> list[bool]:
        return [self._swap(old, new) for old, new in swaps]

    def records(self) -> list[Record]:
        return list(self._store.records())

    def _get(self, record_id: str) -> Record | CorruptRecord | None:
        try:
            return self._store.get(record_id)
        except CorruptRecord as error:
            return error

    def _find(self, job_id: str) -> Record | None:
        try:
            return self._store.find(job_id)
        except CorruptRecord:
            return None

    def _swap(self, old: Record | None, new: Record) -> bool:
        try:
            return bool(self._store.swap(old, new))
        except CorruptRecord:  # what is stored is not `old`
            return False

    def _orphans(self, question: Orphans, scan: Callable[[], Iterable[Record]]) -> list[Record]:
        first: list[Record] = []
        with suppress(CorruptRecord):  # the scan may get past it
            record = self._store.orphan(question.label)
            if record is None:
                return []
            if question.admits(record):
                first = [record]
        if len(first) == question.limit:
            return first
        try:
            candidates = list(filter(question.admits, scan()))
        except CorruptRecord:  # the store can show no more than that one
            return first
        living = self.living({record.owner for record in candidates if record.owner})
        orphans = (record for record in candidates if record.owner not in living)
        return oldest_of_each_owner(orphans, question.limit)


# Our stores


class Rows(NamedTuple):
    """The answers to a `look_up`, not yet parsed."""

    by_id: Iterable[Row]
    by_job: Iterable[Row]
    orphans: Iterable[tuple[int, Row]]  # each with the position of its question


class RowJournal(ABC):
    """A store that keeps records as rows of text, any of which may be damaged.

    A batch goes to the store as one JSON document and comes back as one, so that its cost in
    statements, round trips and releases of the GIL does not grow with its size.
    """

    def __init__(self, place: str) -> None:
        self._place = place  # follows "the journal" in messages
        self._reported: set[str] = set()  # the ids of corrupt records

    @abstractmethod
    def owner(self) -> str: ...

    @abstractmethod
    def living(self, owners: Collection[str]) -> set[str]: ...

    @abstractmethod
    def swap_all(self, swaps: Sequence[Swap]) -> list[bool]: ...

    @abstractmethod
    def close(self) -> None:
        """Let go of the store. Other processes then take this one for dead."""

    def at_exit(self) -> None:  # noqa: B027 (most stores have nothing to do)
        """Called after the process's last writes. It raises nothing, and the store stays usable."""

    def create_nothing(self) -> None:  # noqa: B027 (only a database has tables to make)
        """Makes a missing table an error, or a mistyped place would look like an empty one."""

    @abstractmethod
    def _fetch(self, ids: list[str], job_ids: list[str], orphans: list[Orphans]) -> Rows: ...

    # Each listing reads a page at a time, so that writes get their turns, and has no row twice.

    @abstractmethod
    def _fetch_all(self) -> Iterable[Row]: ...

    def _fetch_named(self, name: str) -> Iterable[Row]:
        """The rows that belong to the name, and perhaps others."""
        return self._fetch_all()

    def _fetch_unfinished(self) -> Iterable[Row]:
        """The rows of unfinished keys, and perhaps others."""
        return self._fetch_all()

    def look_up(
        self, ids: Collection[str], job_ids: Collection[str], orphans: Collection[Orphans]
    ) -> Found:
        questions = list(set(orphans))
        spare = 0  # rows to ask for beyond each limit, since those that we reject do not count
        while True:
            widened = [_widened(question, spare) for question in questions]
            rows = self._fetch(list(ids), list(set(job_ids)), widened)
            answers, rejected = self._answers(questions, rows.orphans)
            if rejected <= spare:
                break
            spare = 2 * rejected
        by_id = {row[0]: self._parse(row) for row in rows.by_id}
        by_job: dict[str, list[Record]] = {}
        for record in self._sound(rows.by_job):
            if record.job_id and record.job_id in job_ids:
                by_job.setdefault(record.job_id, []).append(record)
        return Found(by_id, by_job, answers)

    def records(self) -> list[Record]:
        return self._sound(self._fetch_all())

    def named(self, name: str) -> list[Record]:
        return [record for record in self._sound(self._fetch_named(name)) if is_named(record, name)]

    def unfinished(self) -> list[Record]:
        return [record for record in self._sound(self._fetch_unfinished()) if record.unfinished]

    def names(self) -> set[str]:
        return {record.name for record in self.records() if record.name}

    def _answers(
        self, questions: list[Orphans], rows: Iterable[tuple[int, Row]]
    ) -> tuple[dict[Orphans, list[Record]], int]:
        """The orphans for each question, and how many rows were of no use."""
        admitted: dict[Orphans, list[Record]] = {}
        rejected = 0
        for position, row in rows:
            question, record = questions[position], self._parse(row)
            if isinstance(record, Record) and question.admits(record):
                admitted.setdefault(question, []).append(record)
            else:
                rejected += 1
        for question, records in admitted.items():
            admitted[question] = oldest_of_each_owner(records, question.limit)
        return admitted, rejected

    def _sound(self, rows: Iterable[Row]) -> list[Record]:
        return [record for record in map(self._parse, rows) if isinstance(record, Record)]

    def _parse(self, row: Row) -> Record | CorruptRecord:
        try:
            return parse(row)
        except CorruptRecord as error:
            return self._corrupt(row[0], str(error.__cause__ or error))

    def _corrupt(self, record_id: str, reason: str) -> CorruptRecord:
        problem = (
            f"The record {printable(record_id)} in the journal {self._place} is corrupt"
            f" ({printable(reason)}). Other records are not affected. Delete that one, or let it"
            " expire."
        )
        if record_id not in self._reported:
            self._reported.add(record_id)
            logger.warning("%s", problem)
        return CorruptRecord(problem)


def parse(row: Row) -> Record:
    """Raises `CorruptRecord` for a damaged row."""
    record_id, revision, text = row
    if not text.isascii():  # as `to_json` writes it
        raise CorruptRecord("it has stray bytes")
    record = Record.from_json(text)
    if (record.id, record.revision) != (record_id, revision):  # no swap of it could ever win
        raise CorruptRecord("it is stored under another id or revision")
    return record


def finite(seconds: float) -> float:
    return max(-END_OF_TIME, min(seconds, END_OF_TIME))


def dump(batch: object) -> str:
    """A batch for a store, with no escaped surrogates, which Lua and SQL both mishandle."""
    return json.dumps(batch, ensure_ascii=False).encode(errors="replace").decode()


def load(document: bytes) -> Any:
    """Parse a store's reply. Bytes that are not UTF-8 spoil only the row that has them."""
    return json.loads(document.decode(errors="replace"))


def _widened(question: Orphans, spare: int) -> Orphans:
    label, limit, since, now = question
    return Orphans(label, limit + spare, finite(since), finite(now))
