"""A call that buys a job: claim a key, offer it, and leave the journal telling the truth."""

import socket
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import NamedTuple
from uuid import UUID

from .._errors import explain
from .._flow.steps import Flow, Pause, ReadBody, Result, Work
from .._keys import identity
from .._keys.identity import Body, Fingerprint, Submission
from .._keys.lifecycle import Ticket, state_after
from .._log import logger
from .._redaction.text import printable
from .._sume import synthetic_replies
from .._sume.replies import Job, Reply
from ..journals import Record, State
from .call import Call, Outcome, job_in
from .process import KnownJob
from .recover import Offer, Spent

OPERATION_LIFETIME = 30 * 24 * 3600.0  # seconds, as are the next two
FIRST_LOOK = 0.02  # at an operation that another call is sending; doubles
SLOWEST_LOOK = 1.0
QUICK_BODY = 64 * 1024  # bytes; a larger body is digested off the event loop


class _TurnedAway(NamedTuple):
    ticket: Ticket
    fingerprint: Fingerprint
    source: object


# The last submit in this context, if it got a 401 or 403: an auth flow may send it again.
_turned_away: ContextVar[_TurnedAway | None] = ContextVar("sume_transport.auth", default=None)


def submit(call: Call) -> Flow[Outcome]:
    target, settings = call.target, call.settings
    name = None if settings.fresh else identity.current_name.get()
    callers_key = target.callers_key if settings.caller_keys == "keep" else None
    if callers_key and name:
        call.process.warn_once(explain.KEY_IN_OPERATION)
        name = None
    body: Body = yield ReadBody()
    examine = partial(identity.examine, body)
    content, webhook = examine() if len(body.content) <= QUICK_BODY else (yield Work(examine))
    request = identity.digest(target.root, target.path, target.query, content)
    what = Submission(
        Fingerprint(target.credential, request), name, callers_key, body.whole, webhook
    )
    call.resendable = body.whole
    return (yield from _Submit(call, what).run())


class _Submit:
    def __init__(self, call: Call, what: Submission) -> None:
        self._call = call
        self._keys = call.keys
        self._what = what
        self._ticket = self._new_ticket(self._earlier_ticket())

    def run(self) -> Flow[Outcome]:
        call, clerk = self._call, self._keys.clerk
        job: Job | None = None
        try:
            result = yield from self._get_answer()
            job = job_in(result)  # kept if the next line is interrupted
            job = yield from call.with_reason(job)
            note = self._settle(result, job)
            yield from clerk.flush()
        except BaseException as error:
            self._leave_open(job)
            yield from clerk.flush(error)
            raise
        key = self._ticket.claimed.key if self._ticket.claimed else None
        return call.conclude(result, job, key, note, named=self._what.name is not None)

    def _get_answer(self) -> Flow[Result]:
        call, renewed = self._call, False
        while record := (yield from self._claim()):
            result = yield from Offer(call, self._what, self._ticket, renewed=renewed).make()
            if not isinstance(result, Spent):
                return result
            call.trace.spent(record.key)
            self._keys.clerk.owe(partial(self._keys.retire, self._ticket))
            self._ticket, call.unsure, renewed = self._new_ticket(None), False, True
            if call.attempts and (call.left <= 0 or not call.resendable):
                return result.answer  # the next call gets the new key
        return synthetic_replies.gave_up("idempotency_conflict", explain.OPERATION_IN_USE)

    # Which key

    def _earlier_ticket(self) -> Ticket | None:
        """The ticket of the call that this one continues, for an auth flow or for `run`."""
        call, fingerprint = self._call, self._what.fingerprint
        if away := _turned_away.get():
            _turned_away.set(None)
            refreshed = away.fingerprint.credential != fingerprint.credential
            resent = refreshed or away.source == call.target.source
            if resent and away.fingerprint.request == fingerprint.request:
                return away.ticket
        return call.watch.ticket if call.watch else None

    def _new_ticket(self, earlier: Ticket | None) -> Ticket:
        call, what, target, now = self._call, self._what, self._call.target, self._call.clock.now()
        key = str(UUID(int=call.process.random.getrandbits(128), version=4))
        if earlier and earlier.claimed and not earlier.stored:
            key = earlier.claimed.key
        draft = Record(
            id=key,
            key=key,
            state="sending",
            fingerprint=str(what.fingerprint),
            origin=target.root,
            route=printable(target.path),
            machine=socket.gethostname(),
            created=now,
            updated=now,
            expires=now + call.settings.recovery_window,
            trace=call.trace.reference,
        )
        if what.callers_key:
            record_id = identity.digest(what.callers_key, draft.fingerprint)
            return Ticket("callers", replace(draft, id=record_id, key=what.callers_key))
        carried = earlier.stored if earlier else None
        if what.name is None:
            return Ticket("fresh" if call.settings.fresh else "random", draft, carried)
        record_id = identity.operation_id(what.name, target.root, target.path)
        draft = replace(
            draft,
            id=record_id,
            key=identity.operation_key(record_id, 0),
            operation=printable("/".join(what.name.parts)),
            expires=max(draft.expires, now + OPERATION_LIFETIME),
        )
        return Ticket("named", draft, carried)

    def _claim(self) -> Flow[Record | None]:
        """None if another call has our operation to itself for as long as we can wait."""
        call, ticket, pause = self._call, self._ticket, FIRST_LOOK
        claim = Work(partial(self._keys.clerk.do, partial(self._keys.claim, ticket)))
        record: Record | None = yield claim
        if record is None:
            with call.trace.waiting("operation_in_use"):
                while record is None and pause < call.left:
                    yield Pause(pause, on_others=True)
                    record, pause = (yield claim), min(pause * 2, SLOWEST_LOOK)
        if record is None:
            return None
        call.trace.describe(idempotency_key=record.key, operation=record.operation)
        if ticket.rival:
            call.process.warn_once(explain.THROWAWAY_KEYS)
        if ticket.took_over and (previous := ticket.previous):
            call.trace.took_over(record.key, previous.state, previous.trace)
            news = explain.takeover(record.key, previous.state, record.job_id, record.operation)
            logger.warning("%s", news)
        return record

    # What the journal is told

    def _settle(self, result: Result, job: Job | None) -> str:
        """Gives a note for the error, if the caller is left with no answer."""
        call, keys, ticket = self._call, self._keys, self._ticket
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
            _turned_away.set(_TurnedAway(ticket, self._what.fingerprint, call.target.source))
        says_it_all = reply and (reply.conflict or reply.out_of_funds or reply.not_sent)
        may_exist = call.unsure or (ticket.inherited and not says_it_all)
        if reply and not may_exist:
            return ""
        honours_key = call.target.route.repeatable
        return explain.lost_submit(ticket.claimed.key, may_exist=may_exist, honours_key=honours_key)

    def _state_if_refused(self, reply: Reply | None) -> State:
        if reply and reply.not_sent:
            return "unused"
        if reply is None or reply.status >= 500 or self._call.verdict.retry:
            return "unanswered"
        return "refused" if reply.out_of_funds else "unused"

    def _accept(self, claimed: Record, reply: Reply, job: Job | None) -> None:
        call, keys, ticket = self._call, self._keys, self._ticket
        ticket.note_job(job.id if job else None, self._what.fingerprint)
        state = self._state_with(job)
        keys.clerk.owe(partial(keys.settle, ticket, state, request_id=reply.request_id))
        if call.watch:
            call.watch.ticket = ticket
        if job and job.id:
            known = call.process.jobs.ensure(job.id, KnownJob)
            known.record = replace(claimed, job_id=job.id, request_id=reply.request_id)
            known.pacer, known.reported = call.pacer, "accepted"
            known.poll_at = call.clock.monotonic() + (reply.poll_after or 0)

    def _state_with(self, job: Job | None) -> State:
        if self._call.watch:
            return "waiting"
        if job is None or not self._call.settings.resume:
            return "closed"
        if job.ended:
            return state_after(job)
        webhook = self._what.names_webhook or job.raw.get("communication_mode") == "webhook"
        if webhook:
            return "handed_off"
        # A rerun takes the wait over with the key, or a second early death would lose the job.
        earlier = self._ticket.previous
        awaited = earlier and earlier.job_id == job.id and earlier.state in ("waiting", "abandoned")
        return "waiting" if awaited else "accepted"

    def _leave_open(self, job: Job | None) -> None:
        """The caller gets no answer, so the key stays open, even if we had one for it."""
        keys, ticket = self._keys, self._ticket
        ticket.ended = True
        if job:
            ticket.note_job(job.id, self._what.fingerprint)
        if job or self._call.attempts:
            keys.clerk.owe(partial(keys.settle, ticket, "unanswered"))
        else:
            keys.clerk.owe(partial(keys.give_back, ticket, "unused"))
