"""The life of a key: every transition, as one table.

A key is written to the journal before it is sent, so that whoever repeats the request can send the
same key, or read its job. But people also send one prompt four times because they want four jobs.
So a job goes to one caller, once: an identical submit may take a key over only until the job's id
has reached the program. After that it takes the key's name, or `resume=True`.

A dying process writes nothing, so `state_of` reads its death into its records.

`advance` is pure. The flows in `_calls` report events and never name a state, and `batch` applies
those events to a journal. An event that matches no row changes nothing, so it is safe to report one
late, or twice.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from ..journals import Record, State
from ..journals._protocol import changed
from .identity import Fingerprint, is_random_uuid, numbered_key

IN_A_CALL: tuple[State, ...] = ("sending", "resuming")
OPEN: tuple[State, ...] = ("unanswered", "interrupted", "failed")  # to any identical submit
LEFT: tuple[State, ...] = ("abandoned",)  # and open only to one with `resume=True`
HELD: tuple[State, ...] = ("waiting", "accepted", "handed_off")
DONE: tuple[State, ...] = ("closed", "refused", "unused")
FOLLOWED = OPEN + LEFT + HELD  # the news of its job's end would settle it
IDLE = FOLLOWED + DONE
ANY = IN_A_CALL + IDLE

_AFTER_DEATH: dict[State, State] = {
    "sending": "unanswered",
    "waiting": "interrupted",
    "accepted": "abandoned",
    "resuming": "abandoned",
}


class Event(Enum):
    # A submit
    CLAIMED = auto()
    RESENDING = auto()  # the key's job is gone or refunded, and the key is about to go again
    ACCEPTED = auto()  # and the caller is given the job's id
    POLLING = auto()  # accepted, and `run` keeps the id until the job ends
    HANDED_OFF = auto()  # accepted, and the job reports to a webhook
    NO_ANSWER = auto()  # a job may exist, and the caller does not have it
    NOT_RESUMED = auto()  # the same, for a job whose id an earlier caller has had
    REFUSED = auto()  # for good, or nothing was sent
    DEFERRED = auto()  # refused, with the advice to send the same key later
    OUT_OF_FUNDS = auto()
    SPENT = auto()  # the key has cost nothing, and can never bring back anything better
    # Its job
    READ = auto()  # and not seen to end, which changes nothing
    WAIT_STARTED = auto()
    WAIT_CUT_SHORT = auto()  # and the program has the job's id
    INTERRUPTED = auto()  # `run` was cancelled, and the program does not have the id
    FAILED = auto()  # in a way worth a retry, and the caller is told
    ENDED = auto()  # the caller is told of any other end
    UNHEARD = auto()  # the read that showed that end was interrupted
    # Whoever looks at the journal
    FORGOTTEN = auto()


class Owners(NamedTuple):
    """What is known of the processes that own records."""

    me: str
    living: Collection[str]


@dataclass(slots=True)
class Cause:
    """An event, who it happened to, and what was learned with it."""

    event: Event
    caller: str  # names one call, and starts every revision that is written for it
    facts: Mapping[str, Any] = field(default_factory=dict)  # new values for the record's fields
    before_claim: Record | None = None
    knows_name: bool = False  # the caller asked for this very record
    resumes: bool = False


def _anyone(record: Record, cause: Cause, owners: Owners) -> bool:
    return True


def _by_name(record: Record, cause: Cause, owners: Owners) -> bool:
    return cause.knows_name


def _resumes(record: Record, cause: Cause, owners: Owners) -> bool:
    return cause.resumes


def _last_writer(record: Record, cause: Cause, owners: Owners) -> bool:
    return record.revision.startswith(cause.caller)


def _no_other_owner(record: Record, cause: Cause, owners: Owners) -> bool:
    return record.owner == owners.me or record.owner not in owners.living


class Row(NamedTuple):
    event: Event
    stages: tuple[State, ...]
    condition: Callable[[Record, Cause, Owners], bool]
    to: State
    undoes_claim: bool = False  # a key that was taken over goes back to what it was instead


# fmt: off
TABLE = (
    #   event                 from                        only if          to
    Row(Event.CLAIMED,        OPEN,                       _anyone,         "sending"),
    Row(Event.CLAIMED,        IDLE,                       _last_writer,    "sending"),
    Row(Event.CLAIMED,        LEFT,                       _resumes,        "resuming"),
    Row(Event.CLAIMED,        LEFT + HELD,                _by_name,        "resuming"),
    Row(Event.CLAIMED,        DONE,                       _by_name,        "sending"),
    Row(Event.RESENDING,      IN_A_CALL,                  _last_writer,    "sending"),
    Row(Event.ACCEPTED,       IN_A_CALL,                  _last_writer,    "accepted"),
    Row(Event.POLLING,        IN_A_CALL,                  _last_writer,    "waiting"),
    Row(Event.HANDED_OFF,     IN_A_CALL,                  _last_writer,    "handed_off"),
    Row(Event.FAILED,         IN_A_CALL,                  _last_writer,    "failed"),
    Row(Event.ENDED,          IN_A_CALL,                  _last_writer,    "closed"),
    Row(Event.SPENT,          IN_A_CALL,                  _last_writer,    "unused"),
    Row(Event.OUT_OF_FUNDS,   IN_A_CALL,                  _last_writer,    "refused",    True),

    # A call can be interrupted after its outcome is written, and before its caller hears of it.
    Row(Event.REFUSED,        ANY,                        _last_writer,    "unused",     True),
    Row(Event.DEFERRED,       ANY,                        _last_writer,    "unanswered", True),
    Row(Event.NO_ANSWER,      ANY,                        _last_writer,    "unanswered"),
    Row(Event.NOT_RESUMED,    ANY,                        _last_writer,    "abandoned"),
    Row(Event.INTERRUPTED,    ("waiting", "closed"),      _last_writer,    "interrupted"),
    Row(Event.WAIT_CUT_SHORT, ("closed",),                _last_writer,    "abandoned"),
    Row(Event.UNHEARD,        ("closed",),                _last_writer,    "accepted"),

    Row(Event.WAIT_STARTED,   FOLLOWED,                   _anyone,         "accepted"),
    Row(Event.WAIT_CUT_SHORT, FOLLOWED,                   _no_other_owner, "abandoned"),
    Row(Event.FAILED,         FOLLOWED,                   _anyone,         "failed"),
    Row(Event.ENDED,          FOLLOWED,                   _anyone,         "closed"),

    Row(Event.FORGOTTEN,      ANY,                        _anyone,         "closed"),
)
# fmt: on

_ROWS = {event: [row for row in TABLE if row.event is event] for event in Event}


def state_of(record: Record, owners: Owners) -> State:
    """The record's state, once its owner's fate is taken into account."""
    if record.owner in owners.living:
        return record.state
    return _AFTER_DEATH.get(record.state, record.state)


def advance(record: Record, cause: Cause, owners: Owners, now: float) -> Record | None:
    """What the event makes of the record, or None if it changes nothing."""
    state = state_of(record, owners)
    for row in _ROWS[cause.event]:
        if state in row.stages and row.condition(record, cause, owners):
            break
    else:
        return None
    if row.undoes_claim and cause.before_claim:
        return cause.before_claim
    facts = cause.facts
    if cause.event is Event.CLAIMED:
        facts = _facts_to_keep(record, facts)
    elif cause.event is Event.SPENT:
        facts = _next_key(record)
    return _moved(record, row.to, facts, owners, now)


def begin(draft: Record, owners: Owners, now: float) -> Record:
    """The record of a key that is claimed for the first time."""
    return _moved(draft, "sending", {}, owners, now)


class Labels(NamedTuple):
    """Where an identical submit looks for the keys of a request."""

    open: str
    failed: str
    left: str
    keyed: str  # a caller's own keys, which no other submit may have


def labels(fingerprint: str) -> Labels:
    return Labels(fingerprint, *(f"{fingerprint}.{word}" for word in Labels._fields[1:]))


def was_unanswered(state: State | None) -> bool:
    """Whether the key may have a job that the journal has not heard of."""
    return state == "unanswered"


def was_sent(state: State | None) -> bool:
    """Whether Sume may hold something under the key."""
    return state not in (None, "unused")


def _moved(
    record: Record, to: State, facts: Mapping[str, Any], owners: Owners, now: float
) -> Record:
    fields = {
        **facts,
        "state": to,
        "owner": owners.me if to in _AFTER_DEATH else None,
        "label": _label(record, to, facts),
        "updated": now,
    }
    fields.setdefault("expires", now + (record.expires - record.updated))
    return changed(record, **fields)


def _label(record: Record, state: State, facts: Mapping[str, Any]) -> str | None:
    """It goes by what the record would be if its owner died, since nobody will write it then."""
    state = _AFTER_DEATH.get(state, state)
    if record.operation or state not in OPEN + LEFT:
        return None
    label = labels(facts.get("fingerprint", record.fingerprint))
    if not (record.key.startswith(record.id) or record.key.isdigit()):  # the caller's own
        return label.left if is_random_uuid(record.key) else label.keyed
    if state == "failed":
        return label.failed
    return label.left if state in LEFT else label.open


def _facts_to_keep(record: Record, claimed: Mapping[str, Any]) -> Mapping[str, Any]:
    """A claim brings the facts of its own request. Those of the key's past outrank them."""
    if record.state == "unused":
        return claimed
    kept: dict[str, Any] = {"created": record.created}
    if record.operation and record.job_id:  # the job belongs to the request that made it
        kept |= {"fingerprint": record.fingerprint, "trace": record.trace}
    elif record.operation:
        either = Fingerprint.parse(record.fingerprint) | Fingerprint.parse(claimed["fingerprint"])
        kept["fingerprint"] = str(either)
    return {**claimed, **kept}


def _next_key(record: Record) -> Mapping[str, Any]:
    generation = record.generation + 1
    key = numbered_key(record.id, generation)
    return {"key": key, "generation": generation, "job_id": None, "request_id": None}
