"""The life of a key: every transition, as one table.

A key is written to the journal before it is sent, so that whoever repeats the request can send the
same key, or read its job. But people also send one prompt four times because they want four jobs.
So a job goes to one caller, once. An identical submit may take a key over only until the job's id
has reached the program; after that it needs the key's name, or `resume=True`.

                     the program does not have the id  │  the program has the id
                                                       │
    (claimed) ───► sending ────────────────────────────┼──► accepted ───────► closed
                    │ ▲  │ `run` polls the job         │     │   ▲   the end is seen
         no answer  │ │  └───► waiting ────────────────┼─────┤   │
                    ▼ │           │ cancelled          │     ▼   │
                 unanswered   interrupted              │ abandoned ─► resuming
                                                       │
                 any identical submit may claim these  │  only with `resume=True`

The one way back across the line is Sume's own advice: after a failure that is worth a retry, the
key is `failed`, and the next identical submit takes it. A dying process writes nothing, so
`state_of` reads its death into the records that it owned.

Everything here is pure. Calls report events, and the table says which state follows. An event that
matches no row changes nothing, so it is safe to report one late, or twice. The numbers of takes
follow the same table, which is why a number is free again exactly when a key would be.
"""

from collections.abc import Callable, Mapping
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

from ..journals._store import FINISHED, KeyRecord, State

IN_A_CALL: tuple[State, ...] = ("sending", "resuming")
OPEN: tuple[State, ...] = ("unanswered", "interrupted", "failed")  # to any identical submit
LEFT: tuple[State, ...] = ("abandoned",)  # and open only to one with `resume=True`
HELD: tuple[State, ...] = ("waiting", "accepted", "handed_off")
RUNNING = OPEN + LEFT + HELD  # as far as the journal knows, so the job's end is news
IDLE = RUNNING + FINISHED
ANY = IN_A_CALL + IDLE

# The states that have an owner, and what becomes of each if that process dies.
AFTER_DEATH: dict[State, State] = {
    "sending": "unanswered",
    "waiting": "interrupted",
    "accepted": "abandoned",
    "resuming": "abandoned",
}


class Event(Enum):
    # What happens to a submit
    CLAIMED = auto()
    RESENDING = auto()  # the key has no job any more, or has been replaced, and is about to be sent
    ACCEPTED = auto()  # and the caller is given the job's id
    POLLING = auto()  # accepted, and `run` keeps the id to itself until the job ends
    HANDED_OFF = auto()  # accepted, and the job reports to a webhook
    NO_ANSWER = auto()  # a job may exist, and the caller does not have it
    REFUSED = auto()  # for good, or nothing was sent
    DEFERRED = auto()  # refused, with the advice to send the same key later
    OUT_OF_FUNDS = auto()
    INTERRUPTED = auto()  # `run` was cancelled, so its caller hears nothing of the job
    # What happens to its job
    WAIT_STARTED = auto()
    WAIT_CUT_SHORT = auto()  # and the caller has the job's id
    FAILED = auto()  # in a way worth a retry, and the caller is told
    ENDED = auto()  # the caller is told of any other end
    UNHEARD = auto()  # the read that showed either end was interrupted
    # What people do
    FORGOTTEN = auto()
    REDONE = auto()


class Subject(Protocol):
    """What has a life: a key, or the number of a take."""

    @property
    def state(self) -> State: ...
    @property
    def owner(self) -> str | None: ...
    @property
    def caller(self) -> str: ...
    @property
    def job_id(self) -> str | None: ...


class Owners(NamedTuple):
    """The processes that own records."""

    me: str
    is_alive: Callable[[str], bool] = lambda _: False

    def are_gone(self, owner: str | None) -> bool:
        return owner is None or (owner != self.me and not self.is_alive(owner))


class Cause(NamedTuple):
    """An event, and who it happened to."""

    event: Event
    caller: str  # names one call
    by_name: bool = False  # the caller asked for this very key
    resumes: bool = False  # it has `resume=True`
    took_back: bool = False  # what it claimed was a job whose id an earlier caller has had


def _anyone(subject: Subject, cause: Cause, owners: Owners) -> bool:
    return True


def _by_name(subject: Subject, cause: Cause, owners: Owners) -> bool:
    return cause.by_name


def _named_job(subject: Subject, cause: Cause, owners: Owners) -> bool:
    return cause.by_name and subject.job_id is not None


def _resumes(subject: Subject, cause: Cause, owners: Owners) -> bool:
    return cause.resumes


def _its_caller(subject: Subject, cause: Cause, owners: Owners) -> bool:
    return subject.caller == cause.caller


def _took_back(subject: Subject, cause: Cause, owners: Owners) -> bool:
    return cause.took_back and subject.caller == cause.caller


def _no_other_owner(subject: Subject, cause: Cause, owners: Owners) -> bool:
    return subject.owner == owners.me or owners.are_gone(subject.owner)


class Row(NamedTuple):
    event: Event
    states: tuple[State, ...]
    condition: Callable[[Subject, Cause, Owners], bool]
    to: State
    undoes_claim: bool = False  # a key that had been used before goes back to what it was instead


_NOT_YET_FAILED = tuple(state for state in RUNNING if state != "failed")
_AFTER_RUN: tuple[State, ...] = ("waiting", "accepted", "abandoned", "closed")

# The first row that matches applies.
# fmt: off
TABLE = (
    #   event                 from                          only if          to
    Row(Event.CLAIMED,        OPEN,                         _anyone,         "sending"),
    Row(Event.CLAIMED,        IDLE,                         _its_caller,     "sending"),
    Row(Event.CLAIMED,        LEFT,                         _resumes,        "resuming"),
    Row(Event.CLAIMED,        IDLE,                         _named_job,      "resuming"),
    Row(Event.CLAIMED,        IDLE,                         _by_name,        "sending"),
    Row(Event.RESENDING,      IN_A_CALL,                    _its_caller,     "sending"),

    Row(Event.ACCEPTED,       IN_A_CALL,                    _its_caller,     "accepted"),
    Row(Event.POLLING,        ("sending",),                 _its_caller,     "waiting"),
    Row(Event.POLLING,        ("resuming",),                _its_caller,     "accepted"),
    Row(Event.HANDED_OFF,     IN_A_CALL,                    _its_caller,     "handed_off"),
    Row(Event.FAILED,         IN_A_CALL,                    _its_caller,     "failed"),
    Row(Event.ENDED,          IN_A_CALL,                    _its_caller,     "closed"),
    Row(Event.OUT_OF_FUNDS,   IN_A_CALL,                    _its_caller,     "refused",    True),

    # A call can be interrupted after its outcome is written, and before its caller hears of it.
    Row(Event.REFUSED,        ANY,                          _its_caller,     "unused",     True),
    Row(Event.DEFERRED,       ANY,                          _its_caller,     "unanswered", True),
    Row(Event.NO_ANSWER,      ANY,                          _took_back,      "abandoned",  True),
    Row(Event.NO_ANSWER,      ANY,                          _its_caller,     "unanswered"),
    Row(Event.INTERRUPTED,    _AFTER_RUN,                   _took_back,      "abandoned"),
    Row(Event.INTERRUPTED,    _AFTER_RUN,                   _its_caller,     "interrupted"),
    Row(Event.WAIT_CUT_SHORT, ("closed",),                  _its_caller,     "abandoned"),
    Row(Event.UNHEARD,        ("closed", "failed"),         _its_caller,     "accepted"),

    Row(Event.WAIT_STARTED,   RUNNING,                      _anyone,         "accepted"),
    Row(Event.WAIT_CUT_SHORT, RUNNING,                      _no_other_owner, "abandoned"),
    Row(Event.FAILED,         _NOT_YET_FAILED,              _anyone,         "failed"),
    Row(Event.ENDED,          RUNNING,                      _anyone,         "closed"),

    Row(Event.FORGOTTEN,      ANY,                          _anyone,         "closed"),
    Row(Event.REDONE,         IDLE,                         _anyone,         "unused"),
)
# fmt: on

_ROWS = {event: [row for row in TABLE if row.event is event] for event in Event}


def state_of(subject: Subject, owners: Owners) -> State:
    """The stored state, unless its owner has died."""
    if subject.state in AFTER_DEATH and owners.are_gone(subject.owner):
        return AFTER_DEATH[subject.state]
    return subject.state


def row_for(subject: Subject, cause: Cause, owners: Owners) -> Row | None:
    """The line of the table that says what follows, or None if the event changes nothing."""
    state = state_of(subject, owners)
    for row in _ROWS[cause.event]:
        if state in row.states and row.condition(subject, cause, owners):
            return row
    return None


def moved(
    key: KeyRecord, to: State, caller: str, me: str, now: float, facts: Mapping[str, Any]
) -> KeyRecord:
    """The key in its new state. `facts` are new values for its other fields."""
    lifetime = key.expires - key.updated
    after = key.replace(
        **{"expires": now + lifetime, **facts},
        state=to,
        caller=caller,
        owner=me if to in AFTER_DEATH else None,
        updated=now,
    )
    earlier_jobs = key.earlier_jobs
    if key.job_id not in (None, after.job_id, *earlier_jobs):
        earlier_jobs = (*earlier_jobs, str(key.job_id))
    return after.replace(label=_label(after), earlier_jobs=earlier_jobs)


class Labels(NamedTuple):
    """What the keys of one request are indexed under, so that an identical submit finds them."""

    open: str
    failed: str
    left: str  # for `resume=True` alone, as is any key that is a caller's UUID
    keyed: str  # a caller's other keys, which no other submit may have


def labels(fingerprint: str) -> Labels:
    return Labels(
        fingerprint, f"{fingerprint}.failed", f"{fingerprint}.left", f"{fingerprint}.keyed"
    )


def _label(key: KeyRecord) -> str | None:
    # A key is labelled as it would be if its owner died, since nobody will write it then.
    state = AFTER_DEATH.get(key.state, key.state)
    if key.name or state not in OPEN + LEFT:
        return None
    if key.state == "resuming" and key.label is None:  # a finished job that is being read again
        return None
    label = labels(key.fingerprint)
    if key.source == "callers_key":
        return label.keyed
    if key.source == "callers_uuid" or state in LEFT:
        return label.left
    return label.failed if state == "failed" else label.open
