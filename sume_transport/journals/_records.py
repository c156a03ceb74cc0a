"""What a journal holds: four kinds of record, in format 2.

    key      an Idempotency-Key, the request that it is for, and who may have its job
    job      a job that a key has bought: its status and its cost
    upload   what an upload's link holds
    alias    another id for a key, or for an upload

A store needs only the fields of `Record`. None of the kinds holds a body, a credential or a link.
"""

import json
import math
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Literal, Self, get_args, get_origin, get_type_hints

from .._errors.kinds import JournalError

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

    def replace(self, **changes: Any) -> Self:
        """As `dataclasses.replace`, in a tenth of the time. A batch makes thousands of these."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), **changes)
        return copy

    def to_json(self) -> str:
        """The record as one line of ASCII, for a store to keep."""
        given = {name: value for name, value in vars(self).items() if value is not None}
        return json.dumps({"kind": self.kind, **given})

    @staticmethod
    def from_json(text: str | bytes) -> "Record":
        """The record that `to_json` returned this text for, in this version or an earlier one.

        Raises:
            CorruptRecord: The text is anything else.
        """
        try:
            return _parse(json.loads(text))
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
    contested: str | None = None  # the last key that had no answer when another credential came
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
        return json.dumps({name: value for name, value in vars(self).items() if name != "name"})


def _json_types(kind: type[Record]) -> dict[str, Any]:
    """For each field, the types that its value may have in a record."""
    hints = get_type_hints(kind)
    types: dict[str, Any] = {}
    for name in (each.name for each in fields(kind)):
        hint = hints[name]
        if get_origin(hint) is Literal:
            types[name] = (str,)
        elif get_origin(hint) is tuple:
            types[name] = (tuple,)
        elif hint is float:
            types[name] = (int, float)
        else:
            types[name] = tuple(get_origin(each) or each for each in get_args(hint) or [hint])
    return types


_KINDS: dict[str | None, type[Record]] = {
    **{kind.kind: kind for kind in (KeyRecord, JobRecord, UploadRecord, AliasRecord)},
    None: Format1Record,
}
_TYPES = {kind: _json_types(kind) for kind in _KINDS.values()}
_STATES = frozenset(get_args(State))


def _parse(stored: Any) -> Record:
    if not isinstance(stored, dict):
        raise TypeError("it is not an object")
    kind = _KINDS[stored.pop("kind", None)]
    types = _TYPES[kind]
    for name, value in stored.items():
        if isinstance(value, list):
            stored[name] = value = tuple(map(str, value))
        if not isinstance(value, types[name]):
            raise TypeError("a field has the wrong type")
    record = kind(**stored)
    if record.state not in _STATES:
        raise ValueError("its state is unknown")
    if not math.isfinite(record.created + record.updated) or math.isnan(record.expires):
        raise ValueError("a time is not a number")
    return record
