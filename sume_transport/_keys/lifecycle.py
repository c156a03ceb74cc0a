"""The life of a key in the journal: who may take it over, and when it closes.

Its methods call the journal, so flows hand them to the clerk, and a driver runs them.
"""

from collections import deque
from dataclasses import dataclass, replace
from random import Random
from typing import Any, Literal

from .._flow.clock import Clock
from .._sume.advice import WORTH_A_RETRY
from .._sume.replies import Job
from ..journals import Journal, Record, State
from .identity import Fingerprint, operation_key
from .writer import Clerk

MOST_ACCEPTED = 100_000  # keys that become "waiting" when their process does

_OWNED = ("sending", "accepted", "waiting")
_FOR_TAKING = ("sending", "unanswered", "waiting", "abandoned")  # once no living process owns it
_FOLLOWED = ("accepted", "waiting", "abandoned", "failed", "handed_off")  # a read can move these
_CLOSED = ("closed", "refused", "unused")
_LEFT_BY_DEATH: dict[State, State] = {"sending": "unanswered", "waiting": "abandoned"}


@dataclass(slots=True)
class Ticket:
    """One call's hold on a key."""

    kind: Literal["random", "fresh", "callers", "named"]
    draft: Record  # what to write if there is nothing to carry on from
    carried: Record | None = None  # this caller's own record, from the call before
    previous: Record | None = None  # what the claim replaced
    claimed: Record | None = None
    stored: Record | None = None  # what the journal holds now, unless someone has taken it
    in_doubt: tuple[Record | None, ...] = ()  # a write that raised, and may have happened
    rival: Record | None = None  # an open key for this request, which a caller's key passed over
    took_over: bool = False
    found_job: bool = False  # the key has a job that the journal did not know of
    ended: bool = False  # the call wants no more of it

    @property
    def inherited(self) -> bool:
        return self.previous is not None and self.previous.state != "unused"

    def note_job(self, job_id: str | None, maker: Fingerprint) -> None:
        """However the call ends, the journal must hear of the job, for Sume may forget the key."""
        if self.claimed and job_id != self.claimed.job_id:
            self.claimed = replace(self.claimed, job_id=job_id, fingerprint=str(maker))
            self.found_job = True


def state_after(job: Job) -> State:
    """What a job's end makes of its key. With no reason given, a retry may be worth it."""
    retry = job.failed and (not job.error or job.action in WORTH_A_RETRY)
    return "failed" if retry else "closed"


class Keys:
    def __init__(self, journal: Journal, clock: Clock, random: Random, *, waiting: bool) -> None:
        self.clerk = Clerk(clock)
        self._journal = journal
        self._clock = clock
        self._random = random
        self._waiting = waiting
        self._accepted: deque[str] = deque(maxlen=MOST_ACCEPTED)

    def claim(self, ticket: Ticket) -> Record | None:
        """Write the key that the call will send. None while another call has its operation."""
        while not ticket.ended:
            owner = self._journal.owner()
            previous = self._predecessor(ticket)
            if ticket.kind == "named" and previous and self._in_use(previous):
                return None
            ticket.took_over = previous != ticket.carried and self._orphaned(previous)
            record = self._revised(_successor(previous, ticket.draft), "sending", owner)
            # Noted first: a swap that raises may still have happened, and must then be undone.
            ticket.previous, ticket.claimed, ticket.stored = previous, record, record
            if self._journal.swap(previous, record):
                return record
            ticket.previous = ticket.claimed = ticket.stored = None
        return None

    def settle(self, ticket: Ticket, state: State, **facts: Any) -> None:
        if ticket.claimed:
            self._put(ticket, self._moved(replace(ticket.claimed, **facts), state))

    def give_back(self, ticket: Ticket, state: State) -> None:
        """The call has changed nothing at Sume: an inherited key is as it was."""
        if ticket.found_job:
            self.settle(ticket, "abandoned")
        elif ticket.inherited:
            self._put(ticket, ticket.previous)
        else:
            self.settle(ticket, state)

    def retire(self, ticket: Ticket) -> None:
        """The key is spent. An operation goes on to its next generation."""
        assert ticket.claimed
        generation = ticket.claimed.generation + 1
        key = operation_key(ticket.claimed.id, generation)
        self.settle(ticket, "unused", key=key, generation=generation, job_id=None, request_id=None)

    def begin_waiting(self) -> None:
        self._waiting = True
        while self._accepted:
            record = self._journal.get(self._accepted[0])
            if record and record.state == "accepted" and self._mine(record):
                self._journal.swap(record, self._moved(record, "waiting"))
            self._accepted.popleft()

    def read(self, job_id: str, job: Job | None) -> Record | None:
        """Someone has read the job: its end settles the key, and an orphan is now looked after."""
        while (record := self._journal.find(job_id)) and record.state in _FOLLOWED:
            if job and job.ended:
                state = state_after(job)
            elif record.state == "waiting" and not self._alive(record):
                state = "accepted"
            else:
                break
            if state == record.state or self._journal.swap(record, self._moved(record, state)):
                break
        return record

    def reopen(self, record: Record) -> None:
        self._journal.swap(None, self._moved(record, "waiting"))

    def watch(self, job_id: str) -> Record | None:
        """`wait` looks after the job from now on, unless a living process is doing so."""
        while (record := self._journal.find(job_id)) and record.state in _FOLLOWED:
            watched = record.state == "waiting" and self._alive(record)
            if watched or self._journal.swap(record, self._moved(record, "waiting")):
                break
        return record

    def stop_watching(self, job_id: str, state: State, released: list[Ticket]) -> None:
        """`released` gets a ticket that can open the key again, even if the write raises."""
        while (record := self._journal.find(job_id)) and record.state in _FOLLOWED:
            if state == "abandoned" and self.held_elsewhere(record):
                break
            released.append(ticket := Ticket("random", record, claimed=record, stored=record))
            self.settle(ticket, state)
            if ticket.stored is not record:
                break

    def held_elsewhere(self, record: Record) -> bool:
        return not self._mine(record) and self._alive(record)

    def open(self) -> list[Record]:
        """The keys whose story has not ended, each in the state that its owner's fate implies."""
        records = []
        for record in self._journal.records():
            if record.state in _OWNED and not self._alive(record):
                record = replace(record, state=_LEFT_BY_DEATH.get(record.state, "handed_off"))
            if record.state not in (*_CLOSED, "handed_off") and record.expires > self._clock.now():
                records.append(record)
        return sorted(records, key=lambda record: record.created)

    def close(self, records: list[Record]) -> None:
        for record in records:
            while stored := self._journal.get(record.id):
                if self._journal.swap(stored, self._moved(stored, "closed")):
                    break

    def _predecessor(self, ticket: Ticket) -> Record | None:
        draft, carried = ticket.draft, ticket.carried
        if ticket.kind == "callers":
            rival = self._orphan(draft.fingerprint, draft)
            ticket.rival = rival if rival and rival.key != draft.key else None
        if ticket.kind in ("callers", "named"):
            return self._journal.get(draft.id)
        if carried and self._journal.get(carried.id) == carried:
            return carried
        if ticket.kind == "fresh":
            return None
        # A job that may be running comes before one that is known to have failed.
        labels = (_label(draft, "unanswered"), _label(draft, "failed"))
        return next(filter(None, (self._orphan(label, draft) for label in labels if label)), None)

    def _orphan(self, label: str, draft: Record) -> Record | None:
        window = draft.expires - draft.updated
        while record := self._journal.orphan(label):
            if self._clock.now() < min(record.expires, record.updated + window):
                return record
            self._journal.swap(record, None)
        return None

    def _orphaned(self, record: Record | None) -> bool:
        if record is None or record.state not in (*_FOR_TAKING, "failed"):
            return False
        return record.operation is None or not self._alive(record)

    def _in_use(self, record: Record) -> bool:
        return record.state == "sending" and self._alive(record)

    def _alive(self, record: Record) -> bool:
        return record.owner is not None and self._journal.alive(record.owner)

    def _mine(self, record: Record) -> bool:
        return record.owner == self._journal.owner()

    def _put(self, ticket: Ticket, record: Record | None) -> None:
        assert ticket.claimed
        if ticket.in_doubt and (found := self._journal.get(ticket.claimed.id)) in ticket.in_doubt:
            ticket.stored = found
        ticket.in_doubt = (record,)
        if (ticket.stored or record) and self._journal.swap(ticket.stored, record):
            ticket.stored = record
        ticket.in_doubt = ()

    def _moved(self, record: Record, state: State) -> Record | None:
        if state in _CLOSED and record.operation is None:
            return None
        if state == "accepted" and self._waiting:
            state = "waiting"
        elif state == "accepted":
            self._accepted.append(record.id)
        return self._revised(record, state, self._journal.owner() if state in _OWNED else None)

    def _revised(self, record: Record, state: State, owner: str | None) -> Record:
        now = self._clock.now()
        return replace(
            record,
            state=state,
            owner=owner,
            label=_label(record, state),
            updated=now,
            expires=now + (record.expires - record.updated),
            revision=f"{self._random.getrandbits(64):016x}",
        )


def _label(record: Record, state: State) -> str | None:
    if record.operation is not None:  # found by its name, and by nothing else
        return None
    if state == "failed":
        return f"{record.fingerprint}.failed"
    return record.fingerprint if state in _FOR_TAKING else None


def _successor(previous: Record | None, draft: Record) -> Record:
    if previous is None:
        return draft
    draft = replace(draft, id=previous.id, key=previous.key, generation=previous.generation)
    if previous.state == "unused":
        return draft
    draft = replace(draft, created=previous.created, request_id=previous.request_id)
    if previous.job_id is None:
        return draft
    # The job belongs to the body that made it, whatever is sent now.
    return replace(draft, job_id=previous.job_id, fingerprint=previous.fingerprint)
