"""A call that buys a job: claim a key, get its answer, and leave the journal telling the truth.

Whatever ends the call, be it an answer, an exception or a cancellation, exactly one event says what
became of the key. If the caller is interrupted after that, a second says that it never heard.
"""

from functools import partial
from typing import Any

from .._errors import explain
from .._errors.kinds import JournalError
from .._flow.steps import Flow, ReadBody, Result, Wakeup, Work
from .._keys import identity, lifecycle, names
from .._keys.entries import Claim, Report
from .._keys.identity import Body, Fingerprint, Submission
from .._keys.lifecycle import Cause, Event
from .._log import logger
from .._sume import synthetic_replies
from .._sume.replies import Job, Reply
from . import claims
from .call import Call, job_in
from .conclude import conclude
from .outcome import Outcome, delivery_of
from .process import KnownJob
from .recover import Recovery, Spent

FIRST_LOOK = 0.02  # seconds until the next look at a name that another call is sending; doubles
SLOWEST_LOOK = 1.0
QUICK_BODY = 64 * 1024  # bytes; a larger body is digested off the event loop


def submit(call: Call) -> Flow[Outcome]:
    what = yield from _read_submission(call)
    call.resendable = what.whole
    return (yield from _Submit(call, what).run())


def _read_submission(call: Call) -> Flow[Submission]:
    target, settings = call.target, call.settings
    name = None if settings.fresh else names.current_name.get()
    callers_key = target.callers_key if settings.caller_keys == "keep" else None
    if callers_key and name:
        call.process.warn_once(explain.KEY_IN_OPERATION)
        name = None
    body: Body = yield ReadBody()
    examine = partial(identity.examine, body)
    content, webhook = examine() if len(body.content) <= QUICK_BODY else (yield Work(examine))
    request = identity.digest(target.root, target.path, target.query, content)
    fingerprint = Fingerprint(target.credential, request)
    return Submission(fingerprint, name, callers_key, body.whole, webhook)


class _Submit:
    def __init__(self, call: Call, what: Submission) -> None:
        self._call = call
        self._what = what
        self._claim = claims.first_claim(call, what)
        self._learned: dict[str, Any] = {}

    def run(self) -> Flow[Outcome]:
        call = self._call
        try:
            result = yield from self._get_answer()
            job = yield from call.with_reason(job_in(result))
            note = yield from self._settle(result, job)
            key = self._claim.record.key if self._claim.record else None
            return conclude(call, result, job, key, note, named=self._what.name is not None)
        except BaseException as error:
            report = self._report(self._event_if_interrupted())
            if isinstance(error, Exception) and not isinstance(error, JournalError):
                yield from call.patience.tell(call.writer, report)
            else:  # a cancellation or Ctrl-C waits for nothing
                call.writer.enqueue(report)
            raise

    def _get_answer(self) -> Flow[Result]:
        call, renewed = self._call, False
        while (yield from self._claim_a_key()):
            recovery = Recovery(call, self._what, self._claim, renewed=renewed)
            self._learned = recovery.learned
            result = yield from recovery.send_or_recover()
            if not isinstance(result, Spent):
                return result
            assert self._claim.record
            call.trace.spent(self._claim.record.key)
            yield from call.patience.tell(call.writer, self._report(Event.SPENT))
            self._claim = claims.new_claim(call, self._what, self._claim.caller)
            self._learned, call.unsure, renewed = {}, False, True
            if call.attempts and not (call.patience.left and call.resendable):
                return result.answer  # the next call gets the new key
        return synthetic_replies.gave_up("idempotency_conflict", explain.OPERATION_IN_USE)

    def _claim_a_key(self) -> Flow[bool]:
        """False if another call has our name to itself for as long as we can wait."""
        call, patience, pause = self._call, self._call.patience, FIRST_LOOK
        yield from patience.ask(call.writer, self._claim)
        if self._claim.record is None:
            with call.trace.waiting("operation_in_use"):
                while self._claim.record is None and pause < patience.left:
                    yield from patience.wait_for_others("operation_in_use", pause, Wakeup())
                    pause = min(pause * 2, SLOWEST_LOOK)
                    self._claim.done = Wakeup()
                    yield from patience.ask(call.writer, self._claim)
        self._announce(self._claim)
        return self._claim.record is not None

    def _announce(self, claim: Claim) -> None:
        call, record, previous, state = (
            self._call,
            claim.record,
            claim.previous,
            claim.previous_state,
        )
        if record is None:
            return
        call.trace.describe(idempotency_key=record.key, operation=record.operation)
        if claim.passed_over and self._what.callers_key and previous is None:
            call.process.warn_once(explain.THROWAWAY_KEYS)
        if previous and state in lifecycle.OPEN and not previous.revision.startswith(claim.caller):
            call.trace.took_over(record.key, previous.state, previous.trace)
            news = explain.takeover(record.key, previous.state, record.job_id, record.operation)
            logger.warning("%s", news)

    # What the journal is told

    def _report(self, event: Event) -> Report:
        return Report(Cause(event, self._claim.caller, dict(self._learned)), claim=self._claim)

    def _settle(self, result: Result, job: Job | None) -> Flow[str]:
        """Gives a note for the error, if the caller is left with no answer."""
        call, record = self._call, self._claim.record
        reply = result if isinstance(result, Reply) else None
        if record is None:
            return ""
        if reply and (job or (reply.ok and reply.legible)):
            yield from self._accept(reply, job)
            return ""
        yield from call.patience.tell(call.writer, self._report(self._event_without_job(reply)))
        if reply and reply.status in (401, 403) and not reply.out_of_funds:
            claims.expect_new_credential(call, self._what, self._claim)
        says_it_all = reply and (reply.conflict or reply.out_of_funds or reply.not_sent)
        inherited = lifecycle.was_sent(self._claim.previous_state)
        may_exist = call.unsure or (inherited and not says_it_all)
        if reply and not may_exist:
            return ""
        honours_key = call.target.route.repeatable
        return explain.lost_submit(record.key, may_exist=may_exist, honours_key=honours_key)

    def _accept(self, reply: Reply, job: Job | None) -> Flow[None]:
        call, claim = self._call, self._claim
        self._learned["request_id"] = reply.request_id
        if call.watch:
            call.watch.claim, call.watch.job_id = claim, job.id if job else None
        report = self._report(self._event_with_job(job))
        if job and job.id:
            known = call.process.jobs.ensure(job.id, KnownJob)
            known.record = claim.record
            known.submit_request_id = reply.request_id
            known.pacer = call.pacer
            known.reported = None if job.ended else Event.READ
            known.poll_at = call.clock.monotonic() + (reply.poll_after or 0)
        yield from call.patience.tell(call.writer, report)

    def _event_with_job(self, job: Job | None) -> Event:
        if self._call.watch:
            return Event.WAIT_STARTED
        if job is None or not self._call.settings.resume:
            return Event.ENDED
        if job.status == "completed" and self._resumes_wait(job.id):
            return Event.COMPLETED  # its poll loop is likely to go on, and ask for the result
        if job.ended:
            return delivery_of(job)
        if self._what.names_webhook or job.raw.get("communication_mode") == "webhook":
            return Event.HANDED_OFF
        return Event.WAIT_STARTED if self._resumes_wait(job.id) else Event.ACCEPTED

    def _resumes_wait(self, job_id: str | None) -> bool:
        previous = self._claim.previous
        same_job = previous is not None and previous.job_id == job_id
        return same_job and lifecycle.was_awaited(self._claim.previous_state)

    def _event_without_job(self, reply: Reply | None) -> Event:
        if self._call.unsure or "job_id" in self._learned:
            return Event.NO_ANSWER
        if reply and reply.not_sent:
            return Event.REFUSED
        if reply is None or reply.status >= 500 or self._call.verdict.retry:
            return Event.DEFERRED
        return Event.OUT_OF_FUNDS if reply.out_of_funds else Event.REFUSED

    def _event_if_interrupted(self) -> Event:
        """The caller gets no answer, so the key stays open even if we had one for it."""
        if self._call.attempts or "job_id" in self._learned:
            return Event.NO_ANSWER
        return Event.REFUSED
