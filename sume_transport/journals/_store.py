"""What a journal holds, and what a store must do to hold one.

There are four kinds of record, in format 2. None holds a body, a credential or a link.

    key      an Idempotency-Key, the request that it is for, and who may have its job
    job      a job that a key has bought: its status and its cost
    upload   what an upload's link holds
    alias    another id for a key, or for an upload

A store needs only the fields of `Record`. A user's store follows `Journal` or `BatchJournal`, and
ours are each a `RowJournal`. The rest of the package sees only a `ListingJournal`.
"""

import json
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import MISSING, asdict, dataclass, field, fields
from functools import lru_cache
from operator import attrgetter
from typing import (
    Any,
    ClassVar,
    Literal,
    NamedTuple,
    Protocol,
    Self,
    get_args,
    get_origin,
    runtime_checkable,
)

from .._about import logger
from .._errors import JournalError
from .._redaction.text import printable

FORMAT = 2  # of a stored record and of each store's layout; raise it with a migration

State = Literal[
    # The program has not been given a job's id.
    "sending",  # its call is under way
    "waiting",  # `run` is polling its job
    "unanswered",  # its call ended with no answer
    "interrupted",  # its `run` was cancelled
    # The program has the job's id.
    "accepted",  # and its process is to follow the job
    "resuming",  # and a later call is taking the job back
    "abandoned",  # and the wait for the job was cut short
    "handed_off",  # and the job reports to a webhook
    "failed",  # and the job has failed in a way that is worth a retry
    # Nothing is left to do.
    "closed",  # the program has heard how the job ended
    "refused",  # for lack of funds, an answer that Sume may keep with the key
    "unused",  # Sume holds nothing under the key
]
FINISHED: tuple[State, ...] = ("closed", "refused", "unused")

# Where a key comes from: drawn at random, sent by the caller, or derived from a name.
KeySource = Literal["random", "callers_uuid", "callers_key", "operation", "step", "take"]


class CorruptRecord(JournalError, ValueError):
    """One record cannot be parsed. The rest of the journal may be sound."""


@dataclass(frozen=True, kw_only=True)
class Record:
    """One row of a journal. A store keeps its `to_json()`, and finds it by these fields."""

    kind: ClassVar[str]

    id: str
    created: float  # seconds since the epoch, as are the next two
    updated: float
    expires: float
    revision: str = ""  # new at every write
    name: str | None = None  # of the operation, step or take that a key or a job belongs to
    # Only a key has other values for these.
    state: State = "closed"
    label: str | None = None  # what an identical submit finds it by; None if none may have it
    owner: str | None = None  # the process that is using it
    job_id: str | None = None

    @property
    def unfinished(self) -> bool:
        """Whether it is a key that `pending` lists."""
        return self.state not in FINISHED

    # A batch makes thousands of records, so these two go around the dataclass's slow constructor.
    # A field that is not given stays out of the instance and its JSON, and reads as its default.

    @classmethod
    def new(cls, record_id: str, now: float, lifetime: float, **facts: Any) -> Self:
        record = object.__new__(cls)
        vars(record).update(id=record_id, created=now, updated=now, expires=now + lifetime, **facts)
        return record

    def replace(self, **changes: Any) -> Self:
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), **changes)
        return copy

    def to_json(self) -> str:
        """The record as one line of ASCII, for a store to keep."""
        return json.dumps({"kind": self.kind, **vars(self)})

    @staticmethod
    def from_json(text: str | bytes) -> "Record":
        """The record that `to_json` returned this text for, in this version or an earlier one.

        Raises:
            CorruptRecord: The text is anything else.
        """
        try:
            return _from_fields(json.loads(text))
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
            raise CorruptRecord(f"A record in the journal is corrupt ({error}).") from error


@dataclass(frozen=True, kw_only=True)
class KeyRecord(Record):
    """An Idempotency-Key. It is written before it is sent."""

    kind = "key"

    key: str
    source: KeySource
    fingerprint: str  # digests of the credential and the request
    origin: str
    route: str
    machine: str
    caller: str = ""  # the call that changed it last
    # The id of the alias of the caller's key that it was last sent in place of, or "" for none.
    stands_for: str | None = None
    request_id: str | None = None
    trace: str | None = None
    generation: int = 0  # how often the key has been replaced by a new one
    earlier_jobs: tuple[str, ...] = ()  # the jobs that it had before `job_id`
    contested: tuple[str, ...] = ()  # each key that had no job yet when another credential came
    inputs: str | None = None  # the request, as known by its inputs' ETags, that a number is for
    # Only a take has these, and a step its `files`.
    take: int | None = None  # counted from 0
    files: tuple[str, ...] = ()  # the names of the files that it was made from
    files_digest: str = ""  # of those names; a take from format 1 has this alone
    former_files_digest: str = ""  # the same, for the files that it had before these
    adopted_by: str | None = None  # the id of the step's alias, which alone finds it now


@dataclass(frozen=True, kw_only=True)
class JobRecord(Record):
    """A job. It has no `key` while only a webhook has told of it."""

    kind = "job"

    job: str  # Sume's id. Not `job_id`, by which a store is to find the job's key
    key: str | None = None
    model: str | None = None
    status: str | None = None  # as it was last seen
    hold: str | None = None  # USD, as text: the price that its submit was told
    cost: str | None = None  # USD, as text: what Sume kept, which is 0 after a refund
    files: tuple[str, ...] = ()
    counted: bool = False  # its cost is in the metrics
    timed: bool = False  # so is its duration, which a webhook or a bare status does not show
    dropped: bool = False  # by `redo`
    saved: str | None = None  # a digest of what `download` saved, if Sume gave no checksum
    endings: tuple[str, ...] = ()  # the final statuses that it has been seen with
    deliveries: tuple[str, ...] = ()  # the statuses that webhooks have brought, in order
    error: dict[str, Any] | None = field(default=None, hash=False)  # as a webhook brought it


@dataclass(frozen=True, kw_only=True)
class UploadRecord(Record):
    """What an upload holds. A link and its bytes are learned apart, perhaps by two processes.

    So the record of a link or an asset has `content_id`, and the record with that id has `sha256`.
    """

    kind = "upload"

    content_id: str | None = None
    file: str | None = None  # the name of the file that was uploaded
    file_digest: str = ""  # of that name; an upload from format 1 has this alone
    sha256: str | None = None
    jobs: tuple[str, ...] = ()  # that were given the link inside `replay`
    reused_as: str | None = None  # its type and size, once `upload` has returned the link again


@dataclass(frozen=True, kw_only=True)
class AliasRecord(Record):
    """Leads from a caller's key or a step to its key's record, or from a file to its link's."""

    kind = "alias"

    target: str


@dataclass(frozen=True, kw_only=True)
class Format1Record(Record):
    """A record as versions 0.1 and 0.2 wrote it. Only `_migrate` reads one."""

    key: str
    fingerprint: str
    origin: str
    route: str
    machine: str
    request_id: str | None = None
    operation: str | None = None
    generation: int = 0
    trace: str | None = None

    def to_json(self) -> str:
        return json.dumps({name: value for name, value in asdict(self).items() if name != "name"})


_KINDS: dict[str | None, type[Record]] = {
    **{kind.kind: kind for kind in (KeyRecord, JobRecord, UploadRecord, AliasRecord)},
    None: Format1Record,
}
_STATES = frozenset(get_args(State))


def _from_fields(stored: Any) -> Record:
    if not isinstance(stored, dict):
        raise TypeError("it is not an object")
    kind_name = stored.pop("kind", None)
    for name in _check_shape(kind_name, tuple(stored), tuple(map(type, stored.values()))):
        stored[name] = tuple(map(str, stored[name]))
    record = object.__new__(_KINDS[kind_name])
    vars(record).update(stored)
    if record.state not in _STATES:
        raise ValueError("its state is unknown")
    if not math.isfinite(record.created + record.updated) or math.isnan(record.expires):
        raise ValueError("a time is not a number")
    return record


@lru_cache(1024)  # a journal has many records, and few shapes
def _check_shape(kind: str | None, names: tuple[str, ...], types: tuple[type, ...]) -> list[str]:
    """Raises unless these fields, of these JSON types, make a record. Returns its arrays' names."""
    declared = fields(_KINDS[kind])
    if any(each.default is MISSING and each.name not in names for each in declared):
        raise TypeError("a field is missing")
    hints = {each.name: each.type for each in declared}
    given = dict(zip(names, types, strict=True))
    if not all(issubclass(given[name], _json_types(hints[name])) for name in names):
        raise TypeError("a field has the wrong type")
    return [name for name in names if given[name] is list]


def _json_types(hint: Any) -> tuple[type, ...]:
    if get_origin(hint) is Literal:
        return (str,)
    if get_origin(hint) is tuple:
        return (list,)
    if hint is float:
        return (int, float)
    return tuple(get_origin(each) or each for each in get_args(hint) or [hint])


# Stores

NO_OWNER = "-"  # stands for None in an index, and sorts before every owner's name
PURGE_LIMIT = 1000  # expired records dropped at a time, which is more than are added meanwhile
END_OF_TIME = 1e12  # seconds; stands for infinity, which JSON lacks
_UNESCAPED = json.JSONEncoder(ensure_ascii=False, check_circular=False)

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
    return seconds if abs(seconds) < END_OF_TIME else math.copysign(END_OF_TIME, seconds)


def dump(batch: object) -> str:
    """A batch for a store, with no escaped surrogates, which Lua and SQL both mishandle."""
    return _UNESCAPED.encode(batch).encode(errors="replace").decode()


def load(document: bytes) -> Any:
    """Parse a store's reply. Bytes that are not UTF-8 spoil only the row that has them."""
    return json.loads(document.decode(errors="replace"))


def _widened(question: Orphans, spare: int) -> Orphans:
    label, limit, since, now = question
    return Orphans(label, limit + spare, finite(since), finite(now))
