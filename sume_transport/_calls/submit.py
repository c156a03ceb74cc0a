"""A call that buys a job: claim a key, get its answer, and leave the journal telling the truth.

Whatever ends the call, be it an answer, an exception or a cancellation, one event says what became
of the key. If the caller is interrupted after that, a second says that it never heard.
"""

from typing import Any

from .._errors import explain
from .._errors.kinds import JournalError
from .._keys import lifecycle
from .._keys.entries import Claim, Entry
from .._keys.lifecycle import Event
from .._keys.writer import Writer
from .._log import logger
from .._sume import synthetic_replies
from .._sume.replies import JobView, Reply, Result
from ..journals import Record
from . import cost, deliveries, replay
from .call import Call, job_in
from .claims import Claims
from .conclude import conclude
from .outcome import Outcome, delivery_of
from .process import KnownJob
from .recover import Recovery, Spent
from .submission import read_submission


async def submit(call: Call) -> Outcome:
    run = replay.current_run()
    if run and run.ended:
        raise explain.run_has_ended(run.name)
    what = await read_submission(call, replaying=run is not None)
    call.resendable = what.whole
    return await _Submit(call, Claims(call, what, run), run).run()


class _Submit:
    def __init__(self, call: Call, claims: Claims, run: replay.Run | None) -> None:
        self._call = call
        self._claims = claims
        self._run = run  # which counts this submit's cost, even if it does not name it
        self._learned: dict[str, Any] = {}  # of the key's job

    async def run(self) -> Outcome:
        call, claims = self._call, self._claims
        try:
            result = await self._get_answer()
            job = await call.with_reason(job_in(result))
            note = await self._settle(result, job)
            key = claims.key.record.key if claims.key and claims.key.record else None
            return conclude(call, result, job, key, note, named=claims.what.name is not None)
        except BaseException as error:
            # The caller gets no answer, so the key stays open even if we had one for it.
            sent = call.attempts or "job_id" in self._learned
            reports = self._report(Event.NO_ANSWER if sent else Event.REFUSED)
            # A cancellation or Ctrl-C waits for nothing.
            if isinstance(error, Exception) and not isinstance(error, JournalError):
                await call.patience.see_through(reports)
            raise

    async def _get_answer(self) -> Result:
        call, claims, renewed = self._call, self._claims, False
        while await claims.acquire():
            claim = claims.key
            assert claim and claim.record
            self._announce(claim)
            new_take = claims.take is not None and claims.take.previous is None
            recovery = Recovery(call, claims.what, claim, renewed=renewed, new_take=new_take)
            self._learned = recovery.learned
            result = await recovery.send_or_recover()
            if not isinstance(result, Spent):
                return result
            call.trace.spent(claim.record.key)
            spent = claims.report(claim, Event.SPENT, {})
            claims.key, self._learned, call.unsure, renewed = None, {}, False, True
            await call.patience.see_through([spent])
            if call.attempts and not (call.patience.left and call.resendable):
                return result.answer  # the next call gets the new key
        return synthetic_replies.gave_up("idempotency_conflict", explain.OPERATION_IN_USE)

    def _announce(self, claim: Claim) -> None:
        call, record, previous = self._call, claim.record, claim.previous
        assert record
        call.trace.describe(idempotency_key=record.key, operation=record.operation)
        if claim.passed_over and previous is None and not call.settings.fresh:
            self._warn_of(claim.passed_over)
        if previous is None or previous.revision.startswith(claim.caller):
            return
        if claim.by_name and claim.previous_state not in lifecycle.OPEN + lifecycle.LEFT:
            return
        call.trace.took_over(record.key, previous.state, previous.trace)
        news = explain.takeover(record.key, claim.previous_state, record.job_id, record.operation)
        if self._claims.run:
            logger.info("%s", news)  # that is what a replay is for
        elif not claim.by_name and call.process.first_time(explain.TRY_REPLAY):
            logger.warning("%s %s", news, explain.TRY_REPLAY)
        else:
            logger.warning("%s", news)

    def _warn_of(self, passed_over: Record) -> None:
        process, labels = self._call.process, lifecycle.labels(passed_over.fingerprint)
        if passed_over.job_id and passed_over.label == labels.left:
            if process.first_time("left job"):
                logger.warning("%s", explain.bought_beside(passed_over.job_id))
        elif self._claims.what.callers_key:
            process.warn_once(explain.THROWAWAY_KEYS)

    def _report(self, event: Event) -> list[tuple[Writer, Entry]]:
        reports: list[tuple[Writer, Entry]] = []
        for claim in self._claims.held:
            resumed = event is Event.NO_ANSWER and _is_resumed(claim)
            each = Event.NOT_RESUMED if resumed else event
            reports.append(self._claims.report(claim, each, dict(self._learned)))
        return reports

    async def _settle(self, result: Result, job: JobView | None) -> str:
        """Gives a note for the error, if the caller is left with no answer."""
        call, claim = self._call, self._claims.key
        reply = result if isinstance(result, Reply) else None
        if claim is None or claim.record is None:
            await call.patience.see_through(self._report(Event.REFUSED))
            return ""
        if reply and (job or (reply.ok and reply.legible)):
            await cost.note_purchase(call, claim, reply, job)
            await call.patience.see_through(self._accept(claim, reply, job))
            if job and job.id and not (job.ended or call.watch) and self._has_webhook(job):
                await deliveries.catch_up(call, job.id)
            return ""
        await call.patience.see_through(self._report(self._event_without_job(reply)))
        if reply and reply.status in (401, 403) and not reply.out_of_funds:
            self._claims.expect_new_credential()
        says_it_all = reply and (reply.conflict or reply.out_of_funds or reply.not_sent)
        may_exist = call.unsure or (lifecycle.was_sent(claim.previous_state) and not says_it_all)
        if reply and not may_exist:
            return ""
        honours_key = call.target.route.repeatable
        return explain.lost_submit(claim.record.key, may_exist=may_exist, honours_key=honours_key)

    def _event_without_job(self, reply: Reply | None) -> Event:
        if self._call.unsure or "job_id" in self._learned:
            return Event.NO_ANSWER
        if reply and reply.not_sent:
            return Event.REFUSED
        if reply is None or reply.status >= 500 or self._call.verdict.retry:
            return Event.DEFERRED
        return Event.OUT_OF_FUNDS if reply.out_of_funds else Event.REFUSED

    # The submit is accepted

    def _has_webhook(self, job: JobView) -> bool:
        return self._claims.what.names_webhook or job.raw.get("communication_mode") == "webhook"

    def _accept(
        self, claim: Claim, reply: Reply, job: JobView | None
    ) -> list[tuple[Writer, Entry]]:
        call, claims, what = self._call, self._claims, self._claims.what
        job_id = job.id if job else None
        if what.name:
            what.name.served[call.target.path] = what.fingerprint.request
        if call.watch:
            call.watch.job_id, call.watch.record_id = job_id, claims.record_id
            call.watch.claims = claims.held
            call.watch.id_given = _is_resumed(claims.take or claim)
        # A job that was only read back keeps the id of the request that made it.
        read_back = claim.record if not call.attempts else None
        request_id = (read_back and read_back.request_id) or reply.request_id
        facts = {**self._learned, "job_id": job_id, "request_id": request_id}
        reports: list[tuple[Writer, Entry]] = []
        for each in claims.held:
            reports.append(claims.report(each, self._event_with_job(job), facts))
        if job and job.id:
            self._remember(claim, reply, job.id, job, request_id)
        if claims.run and job is None:
            call.process.warn_once(explain.RESULT_WITH_NO_JOB)
        if self._run:
            reports.append(self._tally(self._run, claim, reply, job))
        return reports

    def _event_with_job(self, job: JobView | None) -> Event:
        watch = self._call.watch
        if watch:
            return Event.ACCEPTED if watch.id_given else Event.POLLING
        if job is None:
            return Event.ENDED
        if job.ended:
            return delivery_of(job)
        return Event.HANDED_OFF if self._has_webhook(job) else Event.ACCEPTED

    def _remember(
        self, claim: Claim, reply: Reply, job_id: str, job: JobView, request_id: str | None
    ) -> None:
        call = self._call
        known = call.process.jobs.ensure(job_id, KnownJob)
        known.record = claim.record
        known.submit_request_id = request_id
        known.pacer = call.pacer
        known.reported = None if job.ended else Event.READ
        known.poll_at = call.clock.monotonic() + (reply.poll_after or 0)

    def _tally(
        self, run: replay.Run, claim: Claim, reply: Reply, job: JobView | None
    ) -> tuple[Writer, Entry]:
        assert claim.record
        first_sent = claim.record.created if claim.previous or self._call.unsure else 0
        group = "replayed" if reply.replayed and first_sent < run.began else "bought"
        if job and job.refunded:
            group = "refunded"
        note = run.tally(job.id if job and job.id else claim.record.id, group, reply.usd)
        return run.writer, run.writer.enqueue(note)


def _is_resumed(claim: Claim) -> bool:
    """Whether it is for a job whose id an earlier caller has had."""
    return bool(claim.record and claim.record.state == "resuming")
