"""Which key a submit asks for, and the claims that it holds while it is sent.

    The submit has                 Its record is
    a name                         the name's, which every call with that name takes in turn
    a key of the caller's, kept    that key's, in the same way
    neither, inside `replay`       named by its take, which is claimed first in the run's journal
    neither                        an identical request's open one, or else a new one

A key of the caller's that we replace still binds: a note ties it to the first record that it got.
"""

from collections.abc import Collection, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple
from uuid import UUID

from .._errors import explain
from .._io import Wakeup
from .._keys import identity, names
from .._keys.entries import Claim, Lookup, Note, Report, Series
from .._keys.identity import Fingerprint, Name, Submission
from .._keys.lifecycle import Cause, Event
from .._keys.writer import Writer
from .._redaction.text import printable
from ..journals import Record
from ..journals._protocol import changed
from .call import Call
from .habits import Habits, series_of
from .replay import Run

FIRST_LOOK = 0.02  # seconds until the next look at a name that another call is sending; doubles
SLOWEST_LOOK = 1.0


class Unauthorized(NamedTuple):
    caller: str
    record_id: str | None
    request: str
    senders: Collection[object]


# The last submit in this context, if it got a 401 or 403.
_unauthorized: ContextVar[Unauthorized | None] = ContextVar("sume_transport.auth", default=None)


class Claims:
    """A submit's claim on its key and, inside `replay`, on its take."""

    def __init__(self, call: Call, what: Submission, run: Run | None) -> None:
        self.what = what
        self.key: Claim | None = None
        self.take: Claim | None = None
        self.run = None if what.name or what.callers_key or call.settings.fresh else run
        self._call = call
        self._caller, self._continues = _continued(call, what)
        self._bound_to: str | None = None  # the record that a replaced key stands for
        self._usual_takes: Iterator[int] = iter(())

    async def acquire(self) -> bool:
        """False if another call has our name to itself for as long as we can wait."""
        if self.what.callers_key:
            self._note_first_use(self.what.callers_key)
            await self._follow_binding(self.what.callers_key)
        if not self.run:
            return await self._claim_bound(self._call.writer)
        if not (self.take or (await self._claim_take(self.run))):
            return False
        return await self._claim(self._call.writer)

    def report(self, claim: Claim, event: Event, facts: dict[str, Any]) -> tuple[Writer, Report]:
        """Enqueue an event for one of the claims."""
        writer = self._call.writer
        if self.run and claim is self.take:
            writer = self.run.writer
            facts = {"job_id": facts["job_id"]} if "job_id" in facts else {}
            if event in (Event.REFUSED, Event.OUT_OF_FUNDS):
                event = Event.DEFERRED  # a refused number is free again
        return writer, writer.enqueue(Report(Cause(event, self._caller, facts), claim=claim))

    @property
    def held(self) -> list[Claim]:
        return [claim for claim in (self.key, self.take) if claim]

    @property
    def record_id(self) -> str | None:
        """What a call that carries this one on asks for."""
        first = self.take or self.key
        return first.record.id if first and first.record else None

    def expect_new_credential(self) -> None:
        """If the same sender repeats the request next, it keeps its key whatever its credential."""
        request, senders = self.what.fingerprint.request, self._call.target.senders()
        _unauthorized.set(Unauthorized(self._caller, self.record_id, request, senders))

    async def _claim_take(self, run: Run) -> bool:
        """The take gives the submit its name."""
        request, source = self.what.fingerprint.request, self.what.source
        series = series_of(run.name, request)
        habits = (await self._habits(run, series)) if source else Habits({})
        self._usual_takes = habits.numbers_for(source)
        if not (await self._claim_bound(run.writer)):
            return False
        assert self.take and self.take.record
        number = self.take.record.key
        if source:
            holder = habits.note_for(int(number), source)
            self._call.writer.enqueue(Note(series + number, holder, names.LIFETIME))
        name = Name((run.name, request, number), False, {}, from_replay=True)
        self.what = self.what._replace(name=name)
        return True

    async def _habits(self, run: Run, series: str) -> Habits:
        """Each process reads them once in a run, and its submits share them."""
        call = self._call
        habits = call.process.habits.get((run, series))
        if habits:
            return habits
        notes = await call.patience.ask(call.writer, Series(series))
        return call.process.habits.ensure((run, series), Habits, notes.values)

    async def _claim_bound(self, writer: Writer) -> bool:
        """Claim a record, and trade it for the one that the caller's key already stands for."""
        claimed = await self._claim(writer)
        claim, key = self.take or self.key, self.what.replaced_key
        if self.what.may_resume:
            key = key or self.what.callers_key
        if not (key and claim and claim.record) or self._bound_to:
            return claimed
        note_id = identity.replaced_key_note(key, self.what.fingerprint)
        note = Note(note_id, claim.record.id, self._call.settings.recovery_window, first_wins=True)
        await self._call.patience.commit(writer, note)
        self._bound_to = note.standing
        if self._bound_to == claim.record.id:
            return True
        self.report(claim, Event.REFUSED, {})
        return await self._claim(writer)

    async def _claim(self, writer: Writer) -> bool:
        call, patience, pause = self._call, self._call.patience, FIRST_LOOK
        if writer is call.writer:
            claim = self.key = self._new_key_claim()
        else:
            claim = self.take = self._new_take_claim()
        await patience.ask(writer, claim)
        self._continues = None
        if claim.record is None and claim.numbered and claim.passed_over:
            raise explain.retry_or_take(claim.passed_over.job_id)
        if claim.record is None:
            with call.trace.waiting("operation_in_use"):
                while claim.record is None and pause < patience.left:
                    await patience.wait_for_others("operation_in_use", pause, Wakeup())
                    pause = min(pause * 2, SLOWEST_LOOK)
                    claim.done = Wakeup()
                    await patience.ask(writer, claim)
        return claim.record is not None

    def _new_key_claim(self) -> Claim:
        call, what = self._call, self.what
        lifetime = call.settings.recovery_window
        if what.name:
            record_id = names.record_id(what.name, call.target.root, call.target.path)
            key, lifetime = identity.numbered_key(record_id, 0), max(lifetime, names.LIFETIME)
            draft = self._draft(record_id, key, what.fingerprint, lifetime, what.name.shown)
            return Claim(self._caller, draft, by_name=True, takes_over=False)
        if what.callers_key:
            record_id = identity.callers_record_id(what.callers_key, what.fingerprint)
            draft = self._draft(record_id, what.callers_key, what.fingerprint, lifetime)
            if self._bound_to:
                return self._unnamed(changed(draft, id=self._bound_to))
            resumes = what.may_resume
            return Claim(self._caller, draft, by_name=True, takes_over=resumes, resumes=resumes)
        key = str(UUID(int=call.process.random.getrandbits(128), version=4))
        claim = self._unnamed(self._draft(self._bound_to or key, key, what.fingerprint, lifetime))
        claim.takes_over &= not call.settings.fresh
        return claim

    def _new_take_claim(self) -> Claim:
        # Its files stand for its sender, so a take that one copy left open goes to no other.
        by_files = self.what.fingerprint._replace(credential=self.what.source)
        claim = self._unnamed(self._draft(self._bound_to or "", "", by_files, names.LIFETIME))
        claim.numbered = not self._bound_to
        claim.usual_numbers = self._usual_takes
        return claim

    def _unnamed(self, draft: Record) -> Claim:
        if self._bound_to:
            return Claim(self._caller, draft, by_name=True, takes_over=False)
        return Claim(self._caller, draft, continues=self._continues, resumes=self.what.may_resume)

    def _draft(
        self,
        record_id: str,
        key: str,
        fingerprint: Fingerprint,
        lifetime: float,
        operation: str | None = None,
    ) -> Record:
        target, now = self._call.target, self._call.clock.now()
        return Record(
            id=record_id,
            key=key,
            state="unused",
            fingerprint=str(fingerprint),
            origin=target.root,
            route=printable(target.path),
            machine=self._call.process.machine,
            created=now,
            updated=now,
            expires=now + lifetime,
            operation=operation and printable(operation),
            trace=self._call.trace.reference,
        )

    async def _follow_binding(self, callers_key: str) -> None:
        """A UUID that has taken another key's job stands for that job from then on."""
        if identity.is_random_uuid(callers_key):
            note_id = identity.replaced_key_note(callers_key, self.what.fingerprint)
            lookup = await self._call.patience.ask(self._call.writer, Lookup([note_id]))
            self._bound_to = next((note.key for note in lookup.notes.values()), None)

    def _note_first_use(self, callers_key: str) -> None:
        fingerprint, lifetime = self.what.fingerprint, self._call.settings.recovery_window
        note_id = identity.first_use_note(callers_key, fingerprint)
        self._call.writer.enqueue(Note(note_id, fingerprint.request, lifetime, first_wins=True))


def _continued(call: Call, what: Submission) -> tuple[str, str | None]:
    """This call's name as a caller, and the record that it carries on from, if any.

    A token's refresh carries on from the call that got the 401, and `run` from its last submit.
    """
    refused = _unauthorized.get()
    if refused:
        _unauthorized.set(None)
        same_sender = any(sender in refused.senders for sender in call.target.senders())
        if same_sender and refused.request == what.fingerprint.request:
            if call.watch:  # or the resubmit of `run` would not know this key for its own
                call.watch.caller = refused.caller
            return refused.caller, refused.record_id
    if call.watch:
        return call.watch.caller, call.watch.record_id
    return call.process.new_caller(), None
