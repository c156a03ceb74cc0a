"""A call that buys a job: claim a key, get its answer, and leave the journal telling the truth.

1. Read the request, and choose the kind of `Claim` that it makes.
2. Have the journal grant the claim, and so a key.
3. Let `recover` find the key's answer: by reading its job, or else by sending it.
4. Work out what that answer means for the key, and report it.

Whatever ends the call, be it an answer, an exception or a cancellation, one event says what became
of the key. If the caller is interrupted after that, a second says that it never heard.
"""

import threading
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, nullcontext
from contextvars import ContextVar
from decimal import Decimal
from functools import partial
from typing import Any, NamedTuple
from uuid import UUID

from .. import _errors
from .._about import logger
from .._errors import BudgetExceeded, JournalError
from .._io import ASYNC, BLOCKING, Wakeup
from .._keys import identity, lifecycle, names, runs, takes
from .._keys.claims import (
    CallersKeyClaim,
    Claim,
    Claimant,
    NamedClaim,
    OperationClaim,
    StepClaim,
    TakeClaim,
    UnnamedClaim,
    bound_key,
    next_key,
)
from .._keys.identity import (
    UNKNOWN_SENDERS,
    Files,
    Fingerprint,
    Submission,
    generation_of,
    stem_of,
)
from .._keys.ledger import as_delivered
from .._keys.lifecycle import Cause, Event
from .._keys.names import Operation, Step
from .._keys.runs import Run
from .._keys.writer import Query, Transaction
from .._process import KnownJob
from .._redaction.text import printable
from .._sume import replies
from .._sume.replies import JobView, Reply, Result
from .._sume.routes import KEY_HEADER, SDK_USER_AGENT, model_of
from ..journals._store import JobRecord, KeyRecord
from . import budget, inputs
from .call import Call, Outcome, conclude, job_in, report_submit
from .listing import search_list
from .read import delivery_of, free_place
from .recover import Reclaim, Recovery, Spent

MOST_KEYS = 20  # that one call tries, as it passes the failures and other accounts of a name
SPARE_LEAP = 10**6  # generations, at the least, from a key that got a 402 to its spare
RUNS_COUNT = ""  # beside the counts of steps, which go by their entries' ids
LONGEST_TURN = 60.0  # seconds for which a task waits for an earlier one to ask for its number
QUICK_BODY = 64 * 1024  # bytes; a larger body is worked on off the event loop


class Naming(NamedTuple):
    """The blocks that a submit is inside. The first that it has outranks the rest."""

    operation: Operation | None
    step: Step | None
    run: Run | None

    @property
    def name(self) -> str | None:
        if self.operation:
            return "/".join(self.operation.parts)
        return self.step.name if self.step else None

    @property
    def counted_in(self) -> str | None:
        """Names the count that its submit draws a number from, if there is one."""
        if self.operation:
            return None
        if self.step:
            return self.step.block.id if self.step.block else None
        return RUNS_COUNT if self.run else None


async def submit(call: Call) -> Outcome:
    settings = call.settings
    operation = names.current_operation(settings.operation)
    run = runs.for_submit(has_operation=operation is not None)
    step = names.current_step(settings.step, run.name if run else None)
    naming = Naming(None, None, None) if settings.fresh else Naming(operation, step, run)
    if call.trace.recording:  # now, since a submit may fail before it has a key
        call.trace.describe(operation=naming.name)

    count = naming.counted_in if call.io is ASYNC else None
    model, is_dry = None, run and run.terms.dry
    try:
        async with nullcontext() if count is None else _in_order_of_calls(call, count):
            submission = await _read_submission(call, naming)
            model = model_of(call.target.path, submission.fields)
            claim = await _claim_for(call, submission, naming, run)
        call.resendable = submission.whole
        outcome = await _Submit(call, claim, run, model).make()
    except BaseException as error:
        if not is_dry:
            report_submit(call, model, error)
        raise
    if not is_dry:
        report_submit(call, model, outcome)
    return outcome


class _Submit:
    """Steps 2 to 4, for a submit that has been read."""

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
                _expect_new_credential(call, claim)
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
                if isinstance(claim, NamedClaim) and result.is_another_accounts:
                    self._ledger.release(claim)
                    claim.for_another_account(result.own_key)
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
        """Sume may repeat a key's 402 even after a top-up, so try a spare key once.

        Every machine derives the same key from a name, but a spare is random. So the name goes back
        to its key if the spare is refused too. And an operation first looks in Sume's list, for a
        job that another machine has bought with a spare.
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
                generation = generation_of(str(job.key), stem)
                await self._replace_key(generation, fingerprint=UNKNOWN_SENDERS)
                return Recovery(call, claim, self._run, is_first=False, job_id=job.id)
        self._has_tried_a_spare = True
        if not claim.is_named:
            return await self._try_next_key()
        # A name's generations only ever rise, so those up to the refused one are all spent.
        spare = refused.generation + SPARE_LEAP + call.process.random.getrandbits(40)
        await self._replace_key(spare)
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
        news = _errors.takeover(key.key, state, key.job_id, key.name)
        if key.source in ("take", "step"):
            logger.info("%s", news)  # that is what they are for
        elif key.source == "random" and call.process.first_time(_errors.TRY_REPLAY):
            logger.warning("%s %s", news, _errors.TRY_REPLAY)
        else:
            logger.warning("%s", news)

    def _warn_of(self, passed_over: KeyRecord) -> None:
        process = self._call.process
        if (
            passed_over.job_id
            and passed_over.label == lifecycle.labels(passed_over.fingerprint).left
        ):
            if process.first_time("left job"):
                logger.warning("%s", _errors.bought_beside(passed_over.job_id))
        elif self._claim.sends_callers_key:
            process.warn_once(_errors.THROWAWAY_KEYS)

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
        return _errors.lost_submit(claim.key.key, may_exist=may_exist, honours_key=honours_key)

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
                inputs.note_links_given(call, claim.submission.files, job.id)
        elif job is None and is_new and reply.is_result:  # which is never seen again
            call.trace.metrics.job_ended(self._model, JobView(None, "completed"))
            if hold:
                call.trace.count_cost(hold, self._model, key.name)
        if job is None and key.source in ("take", "step"):
            call.process.warn_once(_errors.RESULT_WITH_NO_JOB)
        await ledger.flush()
        if bought and bought.result and job and not (job.ended or call.watch):
            await _catch_up_with_webhook(call, bought.result.record)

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


async def _catch_up_with_webhook(call: Call, record: JobRecord) -> None:
    """For a submit that has its job: act on a delivery that got here first."""
    job = as_delivered(record)
    if job is None:
        return
    free_place(call.process, job)
    call.ledger.report_job(record.job, Cause(delivery_of(job), call.process.new_id()))
    call.ledger.job_seen(job)
    await call.ledger.flush()
    if job.failed:
        call.trace.fail(_errors.job_failed(job, call.process.ids_of(job.id)))


def _in_use() -> Reply:
    return replies.gave_up("idempotency_conflict", _errors.OPERATION_IN_USE)


# Reading a submit: what it asks for, and so which claim it makes on a key


# The claim of the last submit in this context, and its senders, if it got a 401 or 403.
_unauthorized: ContextVar[tuple[Claim, list[object]] | None] = ContextVar(
    "sume_transport.auth", default=None
)


class _Lines(dict[tuple[int, str], deque[Wakeup]]):
    """The tasks that have yet to ask for a number, by their event loop's thread and their count."""


@asynccontextmanager
async def _in_order_of_calls(call: Call, count: str) -> AsyncIterator[None]:
    """Let an event loop's tasks draw from one count in the order of their calls.

    One may take longer than the next to hash its body, or to ask an input for its ETag.
    """
    lines, place, turn = call.process.instance_of(_Lines), (threading.get_ident(), count), Wakeup()
    line = lines.setdefault(place, deque())
    line.append(turn)
    try:
        yield
        if line[0] is not turn:
            await call.io.sleep(min(LONGEST_TURN, call.deadline.left), turn)
    finally:
        line.remove(turn)
        if line:
            line[0].set()  # it wakes at our next await, and by then our claim is queued
        else:
            del lines[place]


async def _read_submission(call: Call, naming: Naming) -> Submission:
    target = call.target
    body = await call.connection.read_body()
    # A small body is quicker to work on here than to hand to a thread.
    work = (BLOCKING if len(body.content) <= QUICK_BODY else call.io).in_thread
    content, fields, inline = await work(lambda: identity.canonical(body))
    links = await work(lambda: identity.links_in(content))
    files = await inputs.uploaded_files(call, links, naming.run) if links else Files({})

    def digest_of(content: bytes, inline: Sequence[memoryview] = ()) -> str:
        hashed = identity.body_digest(identity.with_hashes(content, files.hashes), inline)
        return identity.digest(target.root, target.path, target.query, hashed)

    request = literal_request = await work(lambda: digest_of(content, inline))
    elsewhere = set(identity.input_links(fields)).difference(files.hashes)
    signed = {link: bare for link in elsewhere if (bare := identity.unsigned(link)) != link}
    stand_ins = {}
    if naming.operation:
        stand_ins = signed
    elif naming.run and elsewhere:
        stand_ins = await inputs.versions(call, elsewhere, naming.run)
    if stand_ins:
        stood_in = partial(identity.with_stand_ins, fields, stand_ins)
        request = await work(lambda: digest_of(identity.canonical_json(stood_in())))
    fingerprint = Fingerprint(target.credential, request)
    return Submission(fingerprint, literal_request, fields, files, tuple(signed), body.whole)


async def _claim_for(call: Call, submission: Submission, naming: Naming, run: Run | None) -> Claim:
    """`run` is the one that the submit is in, even if `fresh` keeps it from being named by it."""
    settings, key = call.settings, call.target.headers.get(KEY_HEADER) or None
    earlier = _continued(call, submission)
    caller = earlier.caller if earlier else call.watch.caller if call.watch else None
    claimant = Claimant(
        submission,
        call.target.path,
        _draft(call, submission, caller or call.process.new_id()),
        resumes=settings.resume and not settings.fresh,
        dry=bool(run and run.terms.dry),
        thread=takes.this_thread(),
        continues=earlier,
    )
    if key and not await _gives_way(call, key, submission, naming):
        is_uuid = identity.is_random_uuid(key) and not settings.caller_keys
        if (naming.operation or naming.step) and not is_uuid:
            call.process.warn_once(_errors.KEY_UNDER_A_NAME)
        as_sent = submission._replace(fingerprint=submission.literal_fingerprint)
        draft = claimant.draft.replace(fingerprint=str(as_sent.fingerprint))
        claimant = claimant._replace(submission=as_sent, draft=draft)
        return CallersKeyClaim(claimant, key, is_uuid=is_uuid)
    if settings.fresh:
        return UnnamedClaim(claimant, fresh=True)
    claimant = claimant._replace(replaced_key=key)
    if naming.operation:
        return OperationClaim(claimant, naming.operation)
    if naming.step:
        name, block = naming.step
        count = call.process.instance_of(takes.StepCounts).of(block) if block else None
        return StepClaim(claimant, name, count, run)
    return TakeClaim(claimant, run) if run else UnnamedClaim(claimant)


async def _gives_way(call: Call, key: str, submission: Submission, naming: Naming) -> bool:
    """Whether a caller's key is replaced with one of ours."""
    if call.settings.caller_keys:
        return call.settings.caller_keys == "replace"
    if call.target.headers.get("user-agent", "").startswith(SDK_USER_AGENT):
        return True  # that SDK gives its user no say in the key
    if not identity.is_random_uuid(key):
        # "video-<uuid>" may be new each time, and "order-<uuid>" may not.
        if (any(naming) or call.settings.resume) and identity.RANDOM_UUID.search(key.lower()):
            call.process.warn_once(_errors.UUID_IN_KEY)
        return False
    if not any(naming):
        return False
    own_id = identity.callers_key_id(key, submission.literal_fingerprint)
    alias_id = identity.replaced_key_id(key, submission.literal_fingerprint)

    def has_a_job(tx: Transaction) -> bool:
        keys = (tx.get(own_id, KeyRecord), bound_key(tx, alias_id))
        return any(it and not it.name and it.state not in ("unused", "refused") for it in keys)

    return not await call.ledger.ask(has_a_job, Query([own_id, alias_id]))


def _draft(call: Call, submission: Submission, caller: str) -> KeyRecord:
    key = str(UUID(int=call.process.random.getrandbits(128), version=4))
    return KeyRecord.new(
        key,
        call.clock.now(),
        call.settings.recovery_window,
        key=key,
        source="random",
        state="unused",
        caller=caller,
        fingerprint=str(submission.fingerprint),
        origin=call.target.root,
        route=printable(call.target.path),
        machine=call.process.machine,
        trace=call.trace.reference,
    )


def _expect_new_credential(call: Call, claim: Claim) -> None:
    """If the same sender repeats the request next, it keeps its key whatever its credential."""
    claim.claimant = claim.claimant._replace(continues=None)  # or each 401 would keep all before it
    _unauthorized.set((claim, list(call.target.senders())))


def _continued(call: Call, submission: Submission) -> Claim | None:
    """A new token carries on from the call that got the 401, and `run` from its last submit."""
    if unauthorized := _unauthorized.get():
        _unauthorized.set(None)
        claim, senders = unauthorized
        same_sender = any(sender in senders for sender in call.target.senders())
        if same_sender and claim.submission.literal_request == submission.literal_request:
            if call.watch:  # or the resubmit of `run` would not know this key for its own
                call.watch.caller = claim.caller
            return claim
    return call.watch.claim if call.watch else None
