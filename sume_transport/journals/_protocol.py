"""The record of a key, and what a store must do to hold it."""

import json
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Literal, NamedTuple, Protocol, get_args, get_type_hints, runtime_checkable

from .._errors.kinds import JournalError

FORMAT = 1  # of a stored record and of each store's layout; raise it with a migration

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


class CorruptRecord(JournalError, ValueError):
    """One record cannot be parsed. The rest of the journal may be sound."""


@dataclass(frozen=True, kw_only=True)
class Record:
    """One key. It holds no body, credential or link."""

    id: str
    key: str
    state: State
    fingerprint: str
    origin: str
    route: str
    machine: str
    created: float  # seconds since the epoch, as are the next two
    updated: float
    expires: float
    revision: str = ""  # new at every write
    label: str | None = None  # what `orphan` finds it by; None if it cannot be taken over
    owner: str | None = None  # the process that looks after it
    job_id: str | None = None
    request_id: str | None = None
    operation: str | None = None
    generation: int = 0
    trace: str | None = None

    def to_json(self) -> str:
        """The record as one line of ASCII, for a store to keep."""
        return json.dumps(vars(self))

    @classmethod
    def from_json(cls, text: str | bytes) -> "Record":
        """The record that `to_json` gave this text for. Raises `CorruptRecord` for other text."""
        try:
            record = cls(**json.loads(text))
            _check_fields(record)
        except (ValueError, TypeError, OverflowError, RecursionError) as error:
            raise CorruptRecord(f"A record in the journal is corrupt ({error}).") from error
        return record


def changed(record: Record, **fields: Any) -> Record:
    """As `dataclasses.replace`, in a tenth of the time. A batch makes thousands of these."""
    copy = object.__new__(Record)
    vars(copy).update(vars(record), **fields)
    return copy


def _json_type(annotation: Any) -> Any:
    return {State: str, float: (int, float)}.get(annotation, annotation)


_FIELDS = {name: _json_type(annotation) for name, annotation in get_type_hints(Record).items()}
_STATES = frozenset(get_args(State))
_values = attrgetter(*_FIELDS)


def _check_fields(record: Record) -> None:
    if not all(map(isinstance, _values(record), _FIELDS.values())):
        raise TypeError("a field has the wrong type")
    if record.state not in _STATES:
        raise ValueError("its state is unknown")
    if not math.isfinite(record.created + record.updated) or math.isnan(record.expires):
        raise ValueError("a time is not a number")


@runtime_checkable
class Journal(Protocol):
    """A store for records. Calls may block, and come from any thread.

    A store may drop a record once `expires` has passed, and should, to stay small.
    """

    def owner(self) -> str:
        """This process's name, which `alive` confirms to everyone until the process is gone."""

    def alive(self, owner: str) -> bool: ...

    def swap(self, old: Record | None, new: Record | None) -> bool:
        """Atomically put `new` in place of `old`, unless the stored revision is no longer old's.

        None stands for no record. A new record whose state is "sending" must be on disk on return.
        """

    def get(self, record_id: str) -> Record | None: ...

    def find(self, job_id: str) -> Record | None: ...

    def orphan(self, label: str) -> Record | None:
        """A record with this label whose owner is None or gone: the oldest of that owner's."""

    def records(self) -> Iterable[Record]: ...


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
    by_job: dict[str, list[Record]]  # every sound record of the job
    orphans: dict[Orphans, list[Record]]


Swap = tuple[Record | None, Record | None]  # the old record, and the new


@runtime_checkable
class BatchJournal(Protocol):
    """A store that serves many records in one transaction or round trip."""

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


Store = Journal | BatchJournal
