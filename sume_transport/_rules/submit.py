"""A call that buys a job: claim a key, send it, and leave the journal telling the truth."""

import socket
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import NamedTuple
from uuid import UUID

from .._report import explain
from .._report.logs import logger
from .._report.redaction import printable
from .._sume import stand_ins
from .._sume.advice import WORTH_A_RETRY
from .._sume.replies import Job, Reply
from ..journals import Record, State
from . import identity
from .call import Call, Outcome, job_in
from .identity import Body, Content, Fingerprint
from .keys import Ticket, state_after
from .process import KnownJob
from .steps import Flow, Lost, Pause, ReadBody, Result, Work

OPERATION_LIFETIME = 30 * 24 * 3600.0  # seconds, as are the next three
SURE_KEY_LIFETIME = 3600.0  # how long we count on Sume to remember a key
SECOND_LOOK = 2.0  # between two reads of a job that has timed out
OPERATION_POLL = 0.05
QUICK_BODY = 64 * 1024  # bytes; a larger body is digested off the event loop


class _TurnedAway(NamedTuple):
    ticket: Ticket
    fingerprint: Fingerprint
    source: object


# The last submit in this context, if it got a 401 or 403: an auth flow may send it again.
_turned_away: ContextVar[_TurnedAway | None] = ContextVar("sume_transport.auth", default=None)


def submit(call: Call) -> Flow[Outcome]:
    body: Body = yield ReadBody()
    examine = partial(identity.examine, body)
    content = examine() if len(body.content) <= QUICK_BODY else (yield Work(examine))
    call.resendable = body.whole
    return (yield from _Submit(call, content).run())


class _Submit:
    def __init__(self, call: Call, content: Content) -> None:
        target = call.target
        self.call = call
        self.content = content
        request = identity.digest(target.root, target.path, target.query, content.digest)
        self.fingerprint = Fingerprint(target.credential, request)
        self.name = None if call.settings.fresh else identity.current_name.get()
        self.callers_key = target.callers_key if call.settings.caller_keys == "keep" else None
        if self.callers_key and self.name:
            call.process.warn_once(explain.KEY_IN_OPERATION)
            self.name = None
        self.renewed = False
        self.ticket = self._new_ticket(self._earlier_ticket())

    def run(self) -> Flow[Outcome]:
        call, keys = self.call, self.call.keys
        job: Job | None = None
        try:
            while (result := (yield from self._claim_and_offer())) is None:
                call.trace.spent(self._key or "")
                keys.clerk.owe(partial(keys.retire, self.ticket))
                self.ticket, self.renewed, call.unsure = self._new_ticket(None), True, False
            job = job_in(result)  # kept if the next line is interrupted
            job = yield from call.with_reason(result)
            note = self._settle(result, job)
            yield from call.keys.clerk.flush()
        except BaseException as error:
            self._interrupted(job)
            if not isinstance(error, GeneratorExit):
                yield from call.keys.clerk.flush()
            raise
        return call.conclude(result, job, self._key, note, named=self.name is not None)

    @property
    def _key(self) -> str | None:
        return self.ticket.claimed.key if self.ticket.claimed else None

    # Which key

    def _earlier_ticket(self) -> Ticket | None:
        """The ticket of the call that this one continues, for `run` or for an auth flow."""
        if away := _turned_away.get():
            _turned_away.set(None)
            resent = away.source == self.call.target.source or away.fingerprint != self.fingerprint
            if resent and away.fingerprint.request == self.fingerprint.request:
                return away.ticket
        return self.call.watch.ticket if self.call.watch else None

    def _new_ticket(self, earlier: Ticket | None) -> Ticket:
        call, target, now = self.call, self.call.target, self.call.clock.now()
        key = str(UUID(int=call.process.random.getrandbits(128), version=4))
        if earlier and earlier.claimed and not earlier.stored:
            key = earlier.claimed.key
        draft = Record(
            id=key,
            key=key,
            state="sending",
            fingerprint=str(self.fingerprint),
            origin=target.root,
            route=printable(target.path),
            machine=socket.gethostname(),
            created=now,
            updated=now,
            expires=now + call.settings.recovery_window,
            trace=call.trace.reference,
        )
        if self.callers_key:
            record_id = identity.digest(self.callers_key, draft.fingerprint)
            return Ticket("callers", replace(draft, id=record_id, key=self.callers_key))
        carried = earlier.stored if earlier else None
        if self.name is None:
            return Ticket("fresh" if call.settings.fresh else "random", draft, carried)
        record_id = identity.operation_id(self.name, target.root, target.path)
        draft = replace(
            draft,
            id=record_id,
            key=identity.operation_key(record_id, 0),
            operation=printable("/".join(self.name.parts)),
            expires=max(draft.expires, now + OPERATION_LIFETIME),
        )
        return Ticket("named", draft, carried)

    def _claim_and_offer(self) -> Flow[Result | None]:
        call, ticket = self.call, self.ticket
        claim = Work(partial(call.keys.clerk.do, partial(call.keys.claim, ticket)))
        if (record := (yield claim)) is None:
            with call.trace.waiting("operation_in_use"):
                while record is None and call.left > 0:
                    yield Pause(min(OPERATION_POLL, call.left), on_others=True)
                    record = yield claim
        if record is None:
            return stand_ins.not_sent("idempotency_conflict", explain.OPERATION_IN_USE)
        call.trace.describe(idempotency_key=record.key, operation=record.operation)
        if ticket.rival:
            call.process.warn_once(explain.THROWAWAY_KEYS)
        if ticket.took_over and (previous := ticket.previous):
            call.trace.took_over(record.key, previous.state, previous.trace)
            logger.warning("%s", explain.takeover(record.key, previous.state, record.job_id))
        return (yield from self._offer(record))

    # What the key brings back

    def _offer(self, record: Record) -> Flow[Result | None]:
        """Send the key. None if it proves to be spent."""
        call, inherited = self.call, self.ticket.inherited
        if record.job_id and not self.callers_key and not self._sume_will_replay(record):
            read = yield from self._read(record.job_id)
            if not _missing(read):
                return (yield from self._meet(read, changed=not self._same_request()))
        result = yield from call.send(
            record.key,
            key_used=inherited or self.ticket.kind in ("named", "callers"),
            needs_place=record.job_id is None or self._retries_a_failure(),
        )
        if isinstance(result, Lost) or self.callers_key:
            return result
        if result.out_of_funds and inherited and not call.unsure:
            if record.job_id and not _missing(read := (yield from self._read(record.job_id))):
                return (yield from self._meet(read, changed=not self._same_request()))
            return None if self._may_renew() else result
        if result.conflict and result.named_job_id and (self.name or inherited or call.unsure):
            read = yield from self._read(result.named_job_id)
            changed = not self._same_request()
            if job_in(read) or not (_missing(read) or changed):
                return (yield from self._meet(read, changed=changed, conflict=result))
        job = result.job
        earlier = job and (result.replayed or job.id == record.job_id)
        if job and job.id and job.failed and earlier and self._may_renew():
            read = yield from call.read_job(job.id)
            if job_in(read):
                return (yield from self._meet(read, changed=False))
        return result

    def _meet(
        self, read: Result, *, changed: bool, conflict: Reply | None = None
    ) -> Flow[Result | None]:
        """Answer from a fresh read of the key's job, unless that shows the key to be spent."""
        call, job = self.call, job_in(read)
        if job and job.id and self._spent_by(job, changed) and job.action == "poll_first":
            yield from call.pause("confirm_failure", max(0, min(SECOND_LOOK, call.left)))
            read = yield from self._read(job.id)
            job = job_in(read)
        if isinstance(read, Lost) or read.status >= 400:
            return read
        if job is None:
            return stand_ins.not_sent("job_unreadable", "This key has a job that could not be read")
        if self._spent_by(job, changed):
            return None
        if changed and not (self.name and self.name.any_body):
            message = "This key has a job, made by a request with another body"
            return conflict or stand_ins.not_sent("idempotency_conflict", message, job_id=job.id)
        return stand_ins.replay(read, call.target.root)

    def _read(self, job_id: str) -> Flow[Result]:
        return self.call.read_job(job_id, attempts=self.call.settings.max_attempts)

    def _sume_will_replay(self, record: Record) -> bool:
        """If not, a key that is sent again might buy a second job, so its job is read instead."""
        return (
            self.call.target.route.repeatable
            and self.call.clock.now() < record.created + SURE_KEY_LIFETIME
            and Fingerprint.parse(record.fingerprint).credential == self.fingerprint.credential
        )

    def _same_request(self) -> bool:
        """Whether the key's job, if it has one, was made by this very request."""
        previous = self.ticket.previous
        if self.name is None:
            return self.content.whole
        if previous is None or not (previous.job_id or previous.state in ("sending", "unanswered")):
            return False
        request = Fingerprint.parse(previous.fingerprint).request
        return self.content.whole and request == self.fingerprint.request

    def _retries_a_failure(self) -> bool:
        return self.ticket.previous is not None and self.ticket.previous.state == "failed"

    def _may_renew(self) -> bool:
        if not (self.content.whole or self.call.attempts == 0):
            return False  # the body is gone
        if self.name is None:
            return self.ticket.inherited
        # With no record of it here, an operation's key may still be from an earlier call.
        return not self.renewed and (self.ticket.inherited or not self.call.unsure)

    def _spent_by(self, job: Job, changed: bool) -> bool:
        worth_it = job.action in WORTH_A_RETRY or (changed and self.name is not None)
        return job.failed and job.refunded and worth_it and self._may_renew()

    # What the journal is told

    def _settle(self, result: Result, job: Job | None) -> str:
        """Gives a note for the error, if the caller is left with no answer."""
        call, keys, ticket = self.call, self.call.keys, self.ticket
        reply = result if isinstance(result, Reply) else None
        if ticket.claimed is None:
            return ""
        if reply and (job or (reply.ok and reply.legible)):
            self._accept(ticket.claimed, reply, job)
            return ""
        if call.unsure:
            keys.clerk.owe(partial(keys.settle, ticket, "unanswered"))
        else:
            keys.clerk.owe(partial(keys.give_back, ticket, self._state_if_refused(reply)))
        if reply and reply.status in (401, 403) and not reply.out_of_funds:
            _turned_away.set(_TurnedAway(ticket, self.fingerprint, call.target.source))
        may_exist = call.unsure or (ticket.inherited and not (reply and reply.conflict))
        if reply and (not may_exist or (reply.out_of_funds and not call.unsure)):
            return ""
        honours_key = call.target.route.repeatable
        return explain.lost_submit(ticket.claimed.key, may_exist=may_exist, honours_key=honours_key)

    def _state_if_refused(self, reply: Reply | None) -> State:
        if self.call.attempts == 0:
            return "unused"
        if reply is None or reply.status >= 500 or self.call.verdict.retry:
            return "unanswered"
        return "refused" if reply.out_of_funds else "unused"

    def _accept(self, claimed: Record, reply: Reply, job: Job | None) -> None:
        call, job_id = self.call, job and job.id
        facts = {"job_id": job_id, "request_id": reply.request_id}
        if job_id != claimed.job_id and not reply.replayed:
            facts["fingerprint"] = str(self.fingerprint)
        call.keys.clerk.owe(partial(call.keys.settle, self.ticket, self._state_with(job), **facts))
        if call.watch:
            call.watch.ticket = self.ticket
        if job and job.id:
            known = call.process.jobs.ensure(job.id, KnownJob)
            known.record = replace(claimed, job_id=job.id, request_id=reply.request_id)
            known.pacer, known.reported = call.pacer, "accepted"
            known.poll_at = call.clock.monotonic() + (reply.poll_after or 0)

    def _state_with(self, job: Job | None) -> State:
        if job and self.call.watch:
            return "waiting"
        if job is None or not self.call.settings.resume:
            return "closed"
        if job.ended:
            return state_after(job)
        webhook = self.content.names_webhook or job.raw.get("communication_mode") == "webhook"
        return "handed_off" if webhook else "accepted"

    def _interrupted(self, job: Job | None) -> None:
        """The caller gets no answer, so the key stays open, even if we had one for it."""
        call, keys, ticket = self.call, self.call.keys, self.ticket
        ticket.ended = True
        if job:
            keys.clerk.owe(partial(keys.settle, ticket, "unanswered", job_id=job.id))
        elif call.attempts:
            keys.clerk.owe(partial(keys.settle, ticket, "unanswered"))
        else:
            keys.clerk.owe(partial(keys.give_back, ticket, "unused"))


def _missing(read: Result) -> bool:
    return isinstance(read, Reply) and read.status == 404
