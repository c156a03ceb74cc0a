"""The life of a key: every transition, as one table.

A key is written to the journal before it is sent, so that whoever repeats the request can send the
same key, or read its job. The hard part is to know who is repeating it: people also send one prompt
four times because they want four jobs. So a key is handed to another call only while nobody is
looking after it, or when that call has the key's name.

              claimed              accepted               its end is delivered
    (nothing) ───────► SENDING ─────────────────► HELD ─────────────────────────► DONE
                       ▲     │                    │  ▲
               claimed │     │ no answer          │  │ a wait starts, or the job
                       │     ▼                    │  │ of a dead owner is read
                        OPEN ◄────────────────────┘  │
                          │   the wait is cut short, │
                          │   or the job fails in a  │
                          │   way worth a retry      │
                          └──────────────────────────┘

A dying process writes nothing, so `state_of` reads its death into its records. What it was sending
is open. What it held is open only if it was waiting for jobs; otherwise it had handed them off.
Waiting is one fact about an owner, and is kept beside the records as a note.

`advance` is pure. The flows in `_calls` report events and never name a state, and `batch` applies
those events to a journal. An event that matches no row changes nothing, so it is safe to report one
late, or twice.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Literal, NamedTuple, cast

from ..journals import Record, State
from .identity import Fingerprint, numbered_key

# The journal's format has no word for three of them. Each borrows another state's word, and is told
# from that state by whether it has an owner.
Stage = State | Literal["result_due", "passed_on", "crashed"]
_STORED_AS: dict[Stage, State] = {
    "result_due": "closed",
    "passed_on": "accepted",
    "crashed": "abandoned",
}

SENDING: tuple[Stage, ...] = ("sending",)
HELD: tuple[Stage, ...] = (
    "accepted",  # by a process that has not been waiting
    "waiting",  # by one that has
    "handed_off",  # by a webhook
    "passed_on",  # by whoever was given the job's id
)
OPEN: tuple[Stage, ...] = (
    "unanswered",  # its caller never got a job
    "abandoned",  # its caller stopped waiting for the job
    "crashed",  # its program raised before it had shown that it waits
    "failed",  # its job is worth a retry
)
DONE: tuple[Stage, ...] = (
    "closed",  # its caller has had the last word
    "result_due",  # its caller has seen "completed", and has not asked for the result
    "refused",  # for lack of funds, an answer that Sume may keep with the key
    "unused",  # Sume holds nothing under it
)
ANY = SENDING + HELD + OPEN + DONE
IDLE = HELD + OPEN + DONE
LEFT: tuple[Stage, ...] = ("abandoned", "crashed")
FOLLOWED: tuple[Stage, ...] = (*HELD, *LEFT, "failed")  # a caller has had the job's id


class Event(Enum):
    # A submit
    CLAIMED = auto()
    RESENDING = auto()  # the key's job is gone or refunded, and the key is about to go again
    ACCEPTED = auto()
    HANDED_OFF = auto()  # accepted, and the job reports to a webhook
    NO_ANSWER = auto()  # a job may exist, and the caller does not have it
    REFUSED = auto()  # for good, or nothing was sent
    DEFERRED = auto()  # refused, with the advice to send the same key later
    OUT_OF_FUNDS = auto()
    SPENT = auto()  # the key has cost nothing, and can never bring back anything better
    # Its job
    READ = auto()  # and not seen to end
    WAIT_STARTED = auto()
    WAIT_CUT_SHORT = auto()
    CRASHED = auto()  # its program ends by an uncaught exception or Ctrl-C
    FAILED = auto()  # in a way worth a retry, and the caller is told
    COMPLETED = auto()  # the caller is told so, but not given the result
    RESULT_ASKED = auto()
    ENDED = auto()  # the caller is given any other end
    UNHEARD = auto()  # the read that showed that end was interrupted
    # Whoever looks at the journal
    OWNER_GONE = auto()
    FORGOTTEN = auto()


class Owners(NamedTuple):
    """What is known of the processes that own records."""

    me: str
    living: Collection[str]
    waiting: Collection[str]


@dataclass(slots=True)
class Cause:
    """An event, who it happened to, and what was learned with it."""

    event: Event
    caller: str  # names one call, and starts every revision that is written for it
    facts: Mapping[str, Any] = field(default_factory=dict)  # new values for the record's fields
    before_claim: Record | None = None
    knows_name: bool = False  # the caller asked for this very record
    lost_polls: Collection[str] = ()  # jobs whose poll raised a network error for the caller


def _anyone(record: Record, cause: Cause, owners: Owners) -> bool:
    return True


def _by_name(record: Record, cause: Cause, owners: Owners) -> bool:
    return cause.knows_name


def _last_writer(record: Record, cause: Cause, owners: Owners) -> bool:
    return record.revision.startswith(cause.caller)


def _its_owner(record: Record, cause: Cause, owners: Owners) -> bool:
    return record.owner == owners.me


def _lost_its_poll(record: Record, cause: Cause, owners: Owners) -> bool:
    return record.owner == owners.me and record.job_id in cause.lost_polls


def _owner_is_dead(record: Record, cause: Cause, owners: Owners) -> bool:
    return record.owner is not None and record.owner not in owners.living


def _no_other_owner(record: Record, cause: Cause, owners: Owners) -> bool:
    return record.owner == owners.me or record.owner not in owners.living


def _not_waited_for(record: Record, cause: Cause, owners: Owners) -> bool:
    return state_of(record, owners) != "waiting"


class Row(NamedTuple):
    event: Event
    stages: tuple[Stage, ...]
    condition: Callable[[Record, Cause, Owners], bool]
    to: Stage
    undoes_claim: bool = False  # a key that was taken over goes back to what it was instead


# fmt: off
TABLE = (
    #   event                 from                        only if          to
    Row(Event.CLAIMED,        OPEN,                       _anyone,         "sending"),
    Row(Event.CLAIMED,        IDLE,                       _by_name,        "sending"),
    Row(Event.CLAIMED,        IDLE,                       _last_writer,    "sending"),
    Row(Event.CLAIMED,        IDLE,                       _lost_its_poll,  "sending"),

    Row(Event.RESENDING,      SENDING,                    _last_writer,    "sending"),
    Row(Event.ACCEPTED,       SENDING,                    _last_writer,    "accepted"),
    Row(Event.WAIT_STARTED,   SENDING,                    _last_writer,    "waiting"),
    Row(Event.HANDED_OFF,     SENDING,                    _last_writer,    "handed_off"),
    Row(Event.FAILED,         SENDING,                    _last_writer,    "failed"),
    Row(Event.COMPLETED,      SENDING,                    _last_writer,    "result_due"),
    Row(Event.ENDED,          SENDING,                    _last_writer,    "closed"),
    Row(Event.SPENT,          SENDING,                    _last_writer,    "unused"),
    Row(Event.OUT_OF_FUNDS,   SENDING,                    _last_writer,    "refused",    True),

    # A call can be interrupted after its outcome is written, and before its caller hears of it.
    Row(Event.REFUSED,        ANY,                        _last_writer,    "unused",     True),
    Row(Event.DEFERRED,       ANY,                        _last_writer,    "unanswered", True),
    Row(Event.NO_ANSWER,      ANY,                        _last_writer,    "unanswered"),
    Row(Event.WAIT_CUT_SHORT, ("closed",),                _last_writer,    "abandoned"),
    Row(Event.UNHEARD,        ("closed",),                _last_writer,    "accepted"),

    Row(Event.READ,           LEFT,                       _owner_is_dead,  "accepted"),
    Row(Event.WAIT_STARTED,   FOLLOWED,                   _not_waited_for, "waiting"),
    Row(Event.WAIT_CUT_SHORT, FOLLOWED,                   _no_other_owner, "abandoned"),
    Row(Event.CRASHED,        ("accepted",),              _its_owner,      "crashed"),
    Row(Event.FAILED,         HELD + LEFT,                _anyone,         "failed"),
    Row(Event.COMPLETED,      FOLLOWED,                   _anyone,         "result_due"),
    Row(Event.RESULT_ASKED,   ("result_due",),            _its_owner,      "waiting"),
    Row(Event.ENDED,          (*FOLLOWED, "result_due"),  _anyone,         "closed"),

    Row(Event.OWNER_GONE,     ("passed_on",),             _owner_is_dead,  "passed_on"),
    Row(Event.FORGOTTEN,      ANY,                        _anyone,         "closed"),
)
# fmt: on

_ROWS = {event: [row for row in TABLE if row.event is event] for event in Event}
_OWNED = ("sending", "accepted", "waiting", "result_due", "crashed")


def state_of(record: Record, owners: Owners) -> Stage:
    """The record's state, once its owner's fate is taken into account."""
    state: Stage = record.state
    if state == "closed" and record.owner:
        return "result_due"
    if state == "abandoned" and record.owner:
        return "crashed"
    if state == "accepted" and record.owner in owners.waiting:
        state = "waiting"
    if record.owner in owners.living:
        return state
    if state == "sending":
        return "abandoned" if record.job_id else "unanswered"
    if state == "waiting":
        return "abandoned"
    if state == "accepted":
        return "passed_on"
    return state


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


def labels(fingerprint: str) -> tuple[str, str, str]:
    """Where an identical submit looks for a key: open ones, held ones, and last, failed ones."""
    return fingerprint, f"{fingerprint}.held", f"{fingerprint}.failed"


def is_pending(state: Stage) -> bool:
    """Whether someone on call would want to see it."""
    return state not in DONE and state != "passed_on"


def word_for(state: Stage) -> State:
    """What the journal and `pending` call it."""
    return _STORED_AS.get(state) or cast(State, state)


def is_followed(state: Stage) -> bool:
    """Whether the key has a job, and the news of that job's end would settle it."""
    return state in FOLLOWED


def was_awaited(state: Stage | None) -> bool:
    """A call that takes such a key takes the wait too, or an early death would lose the job."""
    return state in ("waiting", "abandoned")


def was_unanswered(state: Stage | None) -> bool:
    """Whether the key may have a job that the journal has not heard of."""
    return state == "unanswered"


def was_sent(state: Stage | None) -> bool:
    """Whether Sume may hold something under the key."""
    return state not in (None, "unused")


def _moved(
    record: Record, to: Stage, facts: Mapping[str, Any], owners: Owners, now: float
) -> Record:
    if to == "accepted" and owners.me in owners.waiting:
        to = "waiting"  # so the note need only outlast the records that came before it
    fields = {
        **facts,
        "state": word_for(to),
        "owner": owners.me if to in _OWNED else None,
        "label": None if record.operation else _label(record, to, facts),
        "updated": now,
    }
    fields.setdefault("expires", now + (record.expires - record.updated))
    return changed(record, **fields)


def _label(record: Record, state: Stage, facts: Mapping[str, Any]) -> str | None:
    open_label, held_label, failed_label = labels(facts.get("fingerprint", record.fingerprint))
    if state == "accepted":
        return held_label
    if state == "failed":
        return failed_label
    return open_label if state in ("sending", "waiting", "unanswered", *LEFT) else None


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
