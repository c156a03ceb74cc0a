"""A call that buys a job: claim a key, get its answer, and leave the journal telling the truth.

    identify    reads the request, and chooses its claim
    ledger      has the journal grant the claim, and so a key
    recover     finds the key's answer: by reading its job, or else by sending it
    here        works out what that answer means for the key, and reports it

Whatever ends the call, be it an answer, an exception or a cancellation, one event says what became
of the key. If the caller is interrupted after that, a second says that it never heard.
"""

import threading
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from decimal import Decimal
from typing import Any

from .._errors import explain
from .._errors.kinds import BudgetExceeded, JournalError
from .._io import ASYNC, Wakeup, stagger
from .._keys import lifecycle, names, runs
from .._keys.claims import Claim, NamedClaim, OperationClaim, StepClaim, next_key
from .._keys.identity import UNKNOWN_SENDERS, generation_of, stem_of
from .._keys.lifecycle import Event
from .._keys.runs import Run
from .._log import logger
from .._process import KnownJob
from .._sume import synthetic_replies
from .._sume.replies import JobView, Reply, Result
from .._sume.routes import model_of
from ..journals._records import KeyRecord
from . import budget, deliveries, identify, reuse
from .call import Call, Outcome, job_in
from .conclude import conclude, report_submit
from .read import delivery_of
from .recover import Reclaim, Recovery, Spent, search_list

MOST_KEYS = 20  # that one call tries, as it passes the failures and other accounts of a name
LONGEST_TURN = 60.0  # seconds for which a task waits for an earlier one to ask for its number


async def submit(call: Call) -> Outcome:
    operation = names.current_operation(call.settings.operation)
    run = runs.for_submit(has_operation=operation is not None)
    naming = identify.naming_of(call, operation, run)
    if call.trace.recording:  # now, since a submit may fail before it has a key
        call.trace.describe(operation=_name_in(naming))
    model, is_dry = None, run and run.terms.dry
    try:
        async with _in_order_of_calls(call, naming.counted_in):
            submission = await identify.read_submission(call, naming)
            model = model_of(call.target.path, submission.fields)
            claim = await identify.claim_for(call, submission, naming, run)
        call.resendable = submission.whole
        outcome = await _Submit(call, claim, run, model).make()
    except BaseException as error:
        if not is_dry:
            report_submit(call, model, error)
        raise
    if not is_dry:
        report_submit(call, model, outcome)
    return outcome


def _name_in(naming: identify.Naming) -> str | None:
    if naming.operation:
        return "/".join(naming.operation.parts)
    return naming.step.name if naming.step else None


class _Lines(dict[tuple[int, str], deque[Wakeup]]):
    """The tasks that have yet to ask for a number, by their event loop's thread and their count."""


@asynccontextmanager
async def _in_order_of_calls(call: Call, count: str | None) -> AsyncIterator[None]:
    """Let an event loop's tasks draw from one count in the order of their calls.

    One may take longer than the next to hash its body, or to ask an input for its ETag.
    """
    if call.io is ASYNC and count is None:
        await stagger()
    if call.io is not ASYNC or count is None:
        yield
        return
    lines, place, turn = call.process.instance_of(_Lines), (threading.get_ident(), count), Wakeup()
    line = lines.setdefault(place, deque())
    line.append(turn)
    try:
        await stagger()
        yield
        if line[0] is not turn:
            await call.io.sleep(min(LONGEST_TURN, call.deadline.left), turn)
    finally:
        line.remove(turn)
        if line:
            line[0].set()  # that task cannot run until this one has asked, and so waits
        else:
            del lines[place]


class _Submit:
    def __init__(self, call: Call, claim: Claim, run: Run | None, model: str | None) -> None:
        self._call = call
        self._ledger = call.ledger
        self._claim = claim
        self._run = run  # which counts this submit's cost, even if it does not name it
        self._model = model
        self._learned: dict[str, Any] = {}  # of the key's job
        self._has_tried_a_spare = False

    async def make(self) -> Outcome:
        call, claim = self._call, self._claim
        try:
            result = await self._get_answer()
            job = await call.with_reason(job_in(result))
            reply = result if isinstance(result, Reply) else None
            if claim.key and reply and (job or (reply.ok and reply.legible)):
                await self._accept(claim.key, reply, job)
                return conclude(call, result, job, claim.key)
            self._report_no_job(self._event_without_job(reply))
            await self._ledger.flush()
            if reply and reply.status in (401, 403) and not reply.out_of_funds:
                identify.expect_new_credential(call, claim)
            return conclude(call, result, job, claim.key, self._note_on(reply))
        except BaseException as error:
            # The caller gets no answer, so the key stays open even if we had one for it.
            event = Event.NO_ANSWER if call.attempts or self._learned else Event.REFUSED
            if claim.claimant.dry and isinstance(error, BudgetExceeded):
                event = Event.ENDED  # its number is used, as it would have been
            self._report_no_job(event, has_job=bool(self._learned))
            claim.submission.fields.clear()  # the report is kept for as long as the journal is down
            # A cancellation or Ctrl-C waits for nothing.
            if isinstance(error, Exception) and not isinstance(error, JournalError):
                await self._ledger.flush()
            raise

    # Getting an answer

    async def _get_answer(self) -> Result:
        call, claim = self._call, self._claim
        if not await self._take_claim():
            return _in_use()
        recovery = Recovery(call, claim, self._run, is_first=True)
        for keys_left in reversed(range(MOST_KEYS)):
            self._learned = recovery.learned
            result = await recovery.answer()
            if isinstance(result, Reclaim):
                claim.must_write = True
                if isinstance(claim, NamedClaim) and result is Reclaim.FOR_ANOTHER_ACCOUNT:
                    self._ledger.release(claim)
                    claim.for_another_account()
                if not await self._take_claim():
                    break
                recovery = Recovery(call, claim, self._run, is_first=True)
                continue
            if not isinstance(result, Spent):
                return result
            is_402 = isinstance(result.answer, Reply) and result.answer.out_of_funds
            if (is_402 and self._has_tried_a_spare) or not keys_left:
                return result.answer
            next_recovery = await (self._pass_402() if is_402 else self._try_next_key())
            if next_recovery is None:
                return result.answer
            recovery = next_recovery
        return _in_use()

    async def _take_claim(self) -> bool:
        if not await self._ledger.claim(self._claim):
            return False
        self._announce()
        return True

    async def _try_next_key(self) -> Recovery | None:
        """Move on from a spent key. Returns None if it is for the next call to send the new one."""
        call, claim = self._call, self._claim
        assert claim.key
        await self._replace_key(claim.key.generation + 1)
        if call.attempts and not (call.resendable and call.deadline.left):
            return None
        return Recovery(call, claim, self._run, is_first=False)

    async def _replace_key(self, generation: int, **facts: Any) -> None:
        call, claim = self._call, self._claim
        assert claim.key
        call.trace.spent(claim.key.key)
        call.outcome_unknown, self._learned = False, {}
        if self._run:
            budget.void(call, self._run, claim.key.key)
        await self._ledger.resend(claim, next_key(claim.key, generation) | facts)
        claim.previous = claim.previous_state = None

    async def _pass_402(self) -> Recovery | None:
        """Sume may remember a 402 with its key after a top-up, so try a spare key once.

        A name's key must stay the one that any machine derives, unless Sume has shown that it is
        dead by accepting the spare. Only then can another machine meet a 402 while the name has a
        job, so it looks for that job in the list before it tries a spare of its own.
        """
        call, claim = self._call, self._claim
        refused = claim.key
        assert refused
        stem = stem_of(refused.key)
        if isinstance(claim, OperationClaim):
            job = await search_list(
                call, lambda key: generation_of(key, stem) > refused.generation, since=0
            )
            if job is False:
                return None
            if isinstance(job, JobView) and job.id:
                generation = generation_of(job.raw["idempotency_key"], stem)
                await self._replace_key(generation, fingerprint=UNKNOWN_SENDERS)
                return Recovery(call, claim, self._run, is_first=False, job_id=job.id)
        self._has_tried_a_spare = True
        if not claim.is_named:
            return await self._try_next_key()
        # A name's generations only ever rise, so those up to the refused one are all spent.
        leap = 10**6 + call.process.random.getrandbits(40)
        await self._replace_key(refused.generation + leap)
        if call.attempts and not call.resendable:
            return None
        # If the spare buys nothing either, the record goes back to this.
        claim.previous = refused.replace(state="refused", owner=None)
        claim.previous_state = "refused"
        return Recovery(call, claim, self._run, is_first=False)

    def _announce(self) -> None:
        """Tell the trace and the log whose key this is."""
        call, claim = self._call, self._claim
        key, previous, state = claim.key, claim.previous, claim.previous_state
        assert key
        call.trace.describe(idempotency_key=key.key, operation=key.name)
        if previous is None and claim.passed_over:
            self._warn_of(claim.passed_over)
        if previous is None or previous.caller == claim.caller:
            return
        if state not in lifecycle.OPEN + lifecycle.LEFT:
            return
        call.trace.took_over(key.key, previous.state, previous.trace)
        news = explain.takeover(key.key, state, key.job_id, key.name)
        if key.source in ("take", "step"):
            logger.info("%s", news)  # that is what they are for
        elif key.source == "random" and call.process.first_time(explain.TRY_REPLAY):
            logger.warning("%s %s", news, explain.TRY_REPLAY)
        else:
            logger.warning("%s", news)

    def _warn_of(self, passed_over: KeyRecord) -> None:
        process = self._call.process
        if (
            passed_over.job_id
            and passed_over.label == lifecycle.labels(passed_over.fingerprint).left
        ):
            if process.first_time("left job"):
                logger.warning("%s", explain.bought_beside(passed_over.job_id))
        elif self._claim.sends_callers_key:
            process.warn_once(explain.THROWAWAY_KEYS)

    # The caller gets no job

    def _event_without_job(self, reply: Reply | None) -> Event:
        if self._call.outcome_unknown or self._learned:
            return Event.NO_ANSWER
        if reply and reply.not_sent:
            return Event.REFUSED
        if reply is None or reply.status >= 500 or self._call.verdict.retry:
            return Event.DEFERRED
        return Event.OUT_OF_FUNDS if reply.out_of_funds else Event.REFUSED

    def _report_no_job(self, event: Event, *, has_job: bool = False) -> None:
        self._ledger.report(self._claim, event, self._learned)
        if self._run and self._claim.key:
            budget.release(self._call, self._run, self._claim.key.key, has_job=has_job)

    def _note_on(self, reply: Reply | None) -> str:
        """What the error is to say of the key, if the answer leaves any doubt."""
        call, claim = self._call, self._claim
        says_it_all = reply and (reply.conflict or reply.out_of_funds or reply.not_sent)
        may_exist = call.outcome_unknown or (claim.inherited and not says_it_all)
        if claim.key is None or (reply and not may_exist):
            return ""
        honours_key = call.target.route.repeatable
        return explain.lost_submit(claim.key.key, may_exist=may_exist, honours_key=honours_key)

    # The caller gets its job

    async def _accept(self, key: KeyRecord, reply: Reply, job: JobView | None) -> None:
        call, claim, ledger = self._call, self._claim, self._ledger
        # A replay is new to the journal if it answers a request of ours that had no answer.
        is_new = not reply.replayed or call.outcome_unknown or claim.previous_state == "unanswered"
        hold = await self._hold(reply, job, is_new)
        # A job that was only read back keeps the id of the request that made it.
        request_id = (None if call.attempts else key.request_id) or reply.request_id
        self._remember(key, reply, job, request_id)

        facts = {**self._learned, "job_id": job and job.id, "request_id": request_id}
        ledger.report(claim, self._event_with_job(job), facts)
        if self._run:
            budget.record_job(call, self._run, claim, reply, job, hold)
        bought = None
        is_on_record = claim.only_reads and job is not None and job.status == "completed"
        if job and job.id and not (is_on_record or claim.claimant.dry):
            bought = ledger.job_bought(key, job, hold, self._model, new=is_new)
            if self._run and (is_new or job.failed):
                reuse.note_job(call, claim.submission.files, job.id)
        elif job is None and is_new and reply.is_result:  # which is never seen again
            call.trace.metrics.job_ended(self._model, JobView(None, "completed"))
            if hold:
                call.trace.count_cost(hold, self._model, key.name)
        if job is None and key.source in ("take", "step"):
            call.process.warn_once(explain.RESULT_WITH_NO_JOB)
        await ledger.flush()
        if bought and bought.result and job and not (job.ended or call.watch):
            await deliveries.catch_up(call, bought.result.record)

    async def _hold(self, reply: Reply, job: JobView | None, is_new: bool) -> Decimal | None:
        """The job's price. A replay need not give it, and a cap cannot do without it."""
        hold = job.usd if job and reply.usd is None else reply.usd
        is_needed = (reply.replayed and is_new) or (self._run and self._run.terms.cap.usd)
        if hold is None and is_needed and job and job.id and not self._claim.claimant.dry:
            read = job_in(await self._call.read_job(job.id))
            return read.usd if read else None
        return hold

    def _event_with_job(self, job: JobView | None) -> Event:
        if self._call.watch:
            return Event.POLLING
        if job is None:
            return Event.ENDED
        if job.ended:
            return delivery_of(job)
        by_sume = job.raw.get("communication_mode") == "webhook"
        return (
            Event.HANDED_OFF if by_sume or self._claim.submission.names_webhook else Event.ACCEPTED
        )

    def _remember(
        self, key: KeyRecord, reply: Reply, job: JobView | None, request_id: str | None
    ) -> None:
        call, claim = self._call, self._claim
        if isinstance(claim, OperationClaim):
            claim.operation.served[call.target.path] = claim.submission.fingerprint.request
        if call.watch:
            call.watch.job_id, call.watch.claim = job.id if job else None, claim
        if job and job.id:
            known = call.process.jobs.ensure(job.id, KnownJob)
            known.key, known.looked_up, known.reported, known.recorded = key, True, None, None
            known.submit_request_id = request_id
            known.pacer = call.pacer
            known.has_lone_holder |= isinstance(claim, StepClaim) and claim.count is None
            known.poll_at = call.clock.monotonic() + (reply.poll_after or 0)


def _in_use() -> Reply:
    return synthetic_replies.gave_up("idempotency_conflict", explain.OPERATION_IN_USE)
