"""One call's way to the journal. Each method is one question, or one piece of news.

A question is awaited, and raises `JournalError` if the journal cannot answer it. News is only
enqueued, which is safe even during a cancellation, and `flush` waits for it. Trouble with news
never reaches the caller, who may be holding a job that has been paid for.
"""

import math
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from decimal import Decimal
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

from .. import _errors
from .._errors import JournalError
from .._io import Wakeup
from .._process import LAST_CHANCE, Deadline
from .._sume.replies import BAD_ENDINGS, ENDINGS, JobView, as_text, as_time
from .._telemetry import JournalCause, Trace
from ..journals._store import JobRecord, KeyRecord, Record, Store, UploadRecord
from . import lifecycle, names, runs, takes
from .claims import Claim, renew
from .identity import job_record_id
from .lifecycle import Cause, Event
from .names import DAY, REPLAY_LIFETIME
from .runs import Run
from .scratch import Scratch
from .writer import Entry, Query, Read, Refusal, ScratchWrite, Transaction, Write, writer_for

T = TypeVar("T")
R = TypeVar("R", bound=Record)
Apply = Callable[[Transaction], T]

FIRST_LOOK = 0.02  # seconds until the next look at something that another call is using; doubles
SLOWEST_LOOK = 1.0
LONGEST_QUESTION = 35.0  # seconds for which a run's calls leave a question to the one that asks it

_NOTHING = Query()
_TOO_SLOW = (
    "The journal did not answer within max_wait, so nothing was sent. Check that its disk or server"
    " is up, and that no stopped process holds its lock."
)


class JobNews(NamedTuple):
    """What a write to a job's record has changed."""

    record: JobRecord
    newly_ended: bool = False  # nobody on this journal had seen it end so
    newly_paid: bool = False  # likewise, its cost is now to be counted
    newly_timed: bool = False  # and its duration
    redelivered: bool = False


class Ledger:
    __slots__ = ("_deadline", "_has_failed", "_process", "_trace", "_unflushed", "writer")

    def __init__(self, journal: Store, deadline: Deadline, trace: Trace) -> None:
        self.writer = writer_for(journal, deadline.process)
        self._process = deadline.process
        self._deadline = deadline
        self._trace = trace
        self._has_failed = False
        self._unflushed: list[Entry[Any]] = []

    # Asking and telling

    async def ask(self, apply: Apply[T], query: Query = _NOTHING) -> T:
        entry = Read(apply, query)
        try:
            return await self._commit(entry)
        except BaseException:
            entry.withdrawn = True
            raise

    async def ask_until(
        self, apply: Apply[T], query: Query, reason: str, longest: float = math.inf
    ) -> T:
        """Ask again for as long as the answer is False or None, and there is time."""
        if answer := await self.ask(apply, query):
            return answer
        pause = FIRST_LOOK
        with self._trace.waiting(reason):
            while not answer and pause < min(self._deadline.left, longest):
                longest -= pause
                await self._deadline.wait_for_others(pause, reason, Wakeup())
                answer = await self.ask(apply, query)
                pause = min(pause * 2, SLOWEST_LOOK)
        return answer

    async def peek(self, apply: Apply[T], query: Query = _NOTHING) -> T | None:
        """A question that the call can do without. Returns None if the journal is in trouble."""
        with suppress(JournalError):
            return await self.ask(apply, query)
        return None

    async def ask_once(
        self, scratch: Scratch, subject: str, reason: str, ask: Callable[[], Awaitable[str]]
    ) -> str:
        """Have one of a run's calls `ask` a server, while the rest wait. Its answer is for all."""
        caller = self._process.new_id()
        try:
            turn = await self.ask_until(
                lambda _: scratch.turn(subject, caller), _NOTHING, reason, LONGEST_QUESTION
            )
            if turn and turn.text is not None:
                return turn.text
            answer = await ask()
            if turn is None and not answer:  # whoever has the turn may yet get one
                return answer
            return await self.ask(lambda _: scratch.settle(subject, answer))
        except BaseException:
            self.tell_scratch(partial(scratch.give_up_turn, subject, caller))
            raise

    def tell(
        self, apply: Apply[T], query: Query = _NOTHING, then: Callable[[T], object] | None = None
    ) -> Entry[T]:
        """`then` is called once the news is committed, even if this call is over by then."""
        entry = self._enqueue(Write(apply, query, then))
        self._unflushed.append(entry)
        return entry

    def tell_scratch(self, change: Callable[[], object]) -> None:
        """News for a run's or a step's own database, and not for the journal."""
        self._unflushed.append(self.writer.enqueue(ScratchWrite(lambda _: change(), _NOTHING)))

    async def flush(self) -> None:
        """Wait for the news that has been told, unless the journal is known to be unavailable."""
        entries, self._unflushed = self._unflushed, []
        for entry in reversed(entries):  # the last is mostly the last to be done
            if not self.writer.problem:
                await self._wait_for(entry)

    async def _commit(self, entry: Entry[T]) -> T:
        await self._wait_for(self._enqueue(entry))
        if isinstance(entry.error, JournalError):
            self._count_trouble("damaged")  # unless `on_failure` has already given the cause
        if entry.error or not entry.done.is_set:
            raise entry.error or JournalError(_TOO_SLOW)
        return cast(T, entry.result)

    async def _wait_for(self, entry: Entry[Any]) -> None:
        if not entry.done.is_set:
            seconds = max(self._deadline.left, LAST_CHANCE)
            await self._deadline.wait_for_others(seconds, "journal", entry.done)
        if not entry.done.is_set:
            self._count_trouble("timeout")

    def _enqueue(self, entry: Entry[T]) -> Entry[T]:
        entry.on_failure = self._count_trouble
        return self.writer.enqueue(entry)

    def _count_trouble(self, cause: JournalCause = "unavailable") -> None:
        """Once for a call, however many of its entries meet it."""
        if not self._has_failed:
            self._has_failed = True
            self._trace.metrics.journal_failed(cause)

    async def look_up(self, record_id: str, kind: type[R]) -> R | None:
        return await self.ask(lambda tx: tx.get(record_id, kind), Query([record_id]))

    # A submit's key

    async def claim(self, claim: Claim) -> bool:
        """Returns False if another call has the key to itself for as long as we can wait."""
        return await self.ask_until(
            _unless_dry(claim, claim.take), claim.query(), "operation_in_use"
        )

    async def resend(self, claim: Claim, facts: dict[str, Any]) -> None:
        """The key must not be sent again until the journal knows that it has no job."""
        resend = _unless_dry(claim, partial(claim.resend, facts=facts))
        await self._commit(Write(resend, _query_for(claim)))

    def release(self, claim: Claim) -> None:
        """Give a key back before another is claimed. That claim may fail, and this must not."""
        self.tell(_unless_dry(claim, claim.release), _query_for(claim))

    def report(self, claim: Claim, event: Event, facts: dict[str, Any] | None = None) -> None:
        facts = dict(facts or {})
        if claim.count:
            self.tell_scratch(partial(claim.report_number, event, facts.get("job_id")))
        if not claim.only_reads:
            report = partial(claim.report, event=event, facts=facts)
            self.tell(_unless_dry(claim, report), _query_for(claim))

    # A job

    def report_job(self, job_id: str, cause: Cause) -> Entry[KeyRecord | None]:
        """Apply an event to the job's numbers and key. The result is the key, as it was found."""
        run = runs.current()
        if to_numbers := self._numbers_report(job_id, cause, run):
            self.tell_scratch(to_numbers)
        return self.tell(partial(_report_to_keys, job_id, cause, run), Query(job_ids=[job_id]))

    def report_to_open_steps(self, job_id: str, cause: Cause) -> None:
        """For an end that has been reported before, but perhaps not in this caller's entry.

        No other entry is told, since one that shares the job may still be waiting for it.
        """
        if entries := [block.id for block in names.open_steps()]:
            scratch = self._process.instance_of(takes.StepCounts).scratch
            self.tell_scratch(
                lambda: takes.report_job(scratch, job_id, cause, entries, or_any=False)
            )

    def report_own_job(self, job_id: str, cause: Cause) -> None:
        """As `report_job`, but only if this process owns the job's key."""
        run = runs.current()
        to_numbers = self._numbers_report(job_id, cause, run)

        def apply(tx: Transaction) -> None:
            if any(key.owner == tx.owners.me for key in tx.keys_of(job_id)):
                if to_numbers:
                    to_numbers()
                _report_to_keys(job_id, cause, run, tx)

        self.tell(apply, Query(job_ids=[job_id]))

    def _numbers_report(
        self, job_id: str, cause: Cause, run: Run | None
    ) -> Callable[[], None] | None:
        """The open steps are read now, since the writer's thread cannot see the caller's."""
        counts = self._process.instance_of(takes.StepCounts)
        if not (run or counts.in_use):
            return None
        entries = [block.id for block in names.open_steps()]
        known = self._process.jobs.get(job_id)
        or_any = not (known and known.has_lone_holder)

        def report() -> None:
            if counts.in_use:
                takes.report_job(counts.scratch, job_id, cause, entries, or_any=or_any)
            with suppress(Refusal):  # the run's files are gone, and its next submit says so
                if run:
                    takes.report_job(run.scratch, job_id, cause)

        return report

    async def key_of(self, job_id: str) -> KeyRecord | None:
        """For a poll, which must not wait for a journal that is known to be unavailable."""
        found = self._enqueue(Read(lambda tx: tx.keys_of(job_id), Query(job_ids=[job_id])))
        if not self.writer.problem:
            await self._wait_for(found)
        return found.result[0] if found.result else None

    def job_bought(
        self, key: KeyRecord, job: JobView, hold: Decimal | None, model: str | None, *, new: bool
    ) -> Entry[JobNews | None]:
        query = Query(expected=[(job_record_id(str(job.id)), None)]) if new else None
        return self._tell_of(
            job, lambda tx: record_bought(tx, key, job, hold, model, new=new), query
        )

    def job_seen(self, job: JobView) -> Entry[JobNews | None]:
        return self._tell_of(job, lambda tx: record_seen(tx, job))

    def job_delivered(self, job: JobView) -> Entry[JobNews | None]:
        return self._tell_of(job, lambda tx: record_delivered(tx, job))

    def _tell_of(
        self, job: JobView, apply: Apply[JobNews | None], query: Query | None = None
    ) -> Entry[JobNews | None]:
        run = runs.current() if job.ended else None
        if run:
            self.tell_scratch(partial(run.spending.update, job))
        query = query or Query([job_record_id(str(job.id))])
        return self.tell(apply, query, partial(self._count, job))

    def _count(self, job: JobView, news: JobNews | None) -> None:
        if news is None:
            return
        record, metrics = news.record, self._trace.metrics
        if news.newly_paid and (usd := usd_of(record)):
            self._trace.count_cost(usd, record.model, record.name)
        if not metrics.are_collected:
            return
        if news.newly_ended:  # by this reply, or by a webhook that has overtaken it
            metrics.job_ended(record.model, job if job.ended else as_delivered(record) or job)
        if news.newly_timed:
            metrics.job_took(record.model, phases_of(job))

    # Uploads

    def note_upload(self, record_id: str, **facts: Any) -> None:
        def apply(tx: Transaction) -> None:
            tx.put(UploadRecord.new(record_id, tx.now, REPLAY_LIFETIME, **facts))

        self.tell(apply, Query([record_id]))

    def copy_upload(self, from_id: str, to_id: str) -> None:
        def apply(tx: Transaction) -> None:
            if upload := tx.get(from_id, UploadRecord):
                now, expires = tx.now, tx.now + REPLAY_LIFETIME
                tx.put(upload.replace(id=to_id, created=now, updated=now, expires=expires))

        self.tell(apply, Query([from_id, to_id]))

    async def uploads(self, ids: Collection[str]) -> list[tuple[UploadRecord, str | None]]:
        """Returns each of these links that is an upload's, with the hash of its bytes if known."""

        def apply(tx: Transaction) -> list[tuple[UploadRecord, str | None]]:
            uploads = list(filter(None, (tx.get(each, UploadRecord) for each in ids)))
            tx.read(Query([str(upload.content_id) for upload in uploads]))
            contents = [tx.get(str(upload.content_id), UploadRecord) for upload in uploads]
            renew(tx, [*uploads, *filter(None, contents)])
            return [
                (up, it.sha256 if it else None) for up, it in zip(uploads, contents, strict=True)
            ]

        return await self.ask(apply, Query(ids))


def _report_to_keys(
    job_id: str, cause: Cause, run: Run | None, tx: Transaction
) -> KeyRecord | None:
    keys = tx.keys_of(job_id)
    for key in () if run and run.terms.dry else keys:
        if row := lifecycle.row_for(key, cause, tx.owners):
            tx.put(lifecycle.moved(key, row.to, cause.caller, tx.owners.me, tx.now, {}))
    return keys[-1] if keys else None


def _unless_dry(claim: Claim, apply: Apply[T]) -> Apply[T]:
    """A dry run reads the keys, and counts its takes, but changes no key."""
    return (lambda tx: apply(tx.unsaved())) if claim.claimant.dry else apply


def _query_for(claim: Claim) -> Query:
    """Nobody else is likely to have changed a key while it is claimed."""
    if claim.key is None or claim.only_reads or claim.claimant.dry:
        return _NOTHING
    return Query(expected=[(claim.key.id, claim.key)])


# A job's record: whose it is, how it ended, and what it cost
#
# A job has a record of its own, because one key has several jobs over its generations, and because
# a webhook can come before the submit's reply. Whichever of those two is second finds the other's
# news in the record. It also makes each count happen once, in whichever process sees the job end
# first.
#
# These functions run on the writer's thread.


JOB_LIFETIME = 7 * DAY  # at the least; a named job lasts as long as its name
STRANGERS_LIFETIME = DAY  # of a job that only a webhook has told of; Sume repeats one for 3 hours
LONGEST_MODEL = 100  # characters

# Free text is left out of the journal, since it may quote the prompt.
_KEPT_OF_AN_ERROR = ("category", "stage", "code", "retryable", "next_action")
_TIMES = ("created_at", "started_at", "completed_at")


def record_bought(
    tx: Transaction,
    key: KeyRecord,
    job: JobView,
    hold: Decimal | None,
    model: str | None,
    *,
    new: bool,
) -> JobNews:
    """A submit has been given this job. Unless it is `new`, it was counted where it was bought."""
    assert job.id
    stored = tx.get(job_record_id(job.id), JobRecord)
    record = stored or _blank_job(tx, job.id)
    if record.key is None:
        created = min(record.created, job.created or record.created)
        endings = () if new else (job.status,)
        timed = job.ended and not new
        record = record.replace(created=created, counted=not new, endings=endings, timed=timed)
    model = record.model or as_text(job.raw.get("model")) or model
    record = record.replace(
        key=key.key,
        name=key.name,
        files=key.files,
        model=model and model[:LONGEST_MODEL],
        hold=record.hold or _text(hold),
    )
    expires = max(tx.now + JOB_LIFETIME, key.expires)
    for job_id in key.earlier_jobs:
        if earlier := tx.get(job_record_id(job_id), JobRecord):
            _save(tx, earlier, _lasting(earlier.replace(name=key.name), expires))
    is_stale = bool(record.deliveries) and not job.ended  # a webhook has overtaken this reply
    record = record if is_stale else _as_seen(record, job)
    return _settle(tx, stored, _lasting(record, expires), job)


def record_seen(tx: Transaction, job: JobView) -> JobNews | None:
    """A read has shown how the job ended. Returns None for a job that is not this journal's."""
    stored = tx.get(job_record_id(str(job.id)), JobRecord)
    return _settle(tx, stored, _as_seen(stored, job), job) if stored else None


def record_delivered(tx: Transaction, job: JobView) -> JobNews:
    """A webhook has said how the job ended."""
    assert job.id
    stored = tx.get(job_record_id(job.id), JobRecord)
    if stored and job.status in stored.deliveries:
        return JobNews(stored, redelivered=True)
    record = _as_seen(stored or _blank_job(tx, job.id), job)
    failure = _errors.job_failed(job, {})
    error = {name: getattr(failure, name) for name in _KEPT_OF_AN_ERROR} if job.error else None
    record = record.replace(deliveries=(*record.deliveries, job.status), error=error)
    return _settle(tx, stored, record, job)


def is_our_job(tx: Transaction, job_id: str) -> bool:
    """Whether a submit on this journal has been given the job."""
    record = tx.get(job_record_id(job_id), JobRecord)
    return bool((record and record.key) or tx.keys_of(job_id))


def as_delivered(record: JobRecord) -> JobView | None:
    """The job as its last webhook showed it, if one has come."""
    if not record.deliveries:
        return None
    return JobView(record.job, record.deliveries[-1], {"error": record.error})


def usd_of(record: JobRecord) -> Decimal | None:
    """What the job has cost. One that did not complete is refunded, unless Sume kept the charge."""
    if record.cost is not None:
        return Decimal(record.cost)
    if record.status in BAD_ENDINGS:
        return Decimal("0.00")
    return None if record.hold is None else Decimal(record.hold)


def phases_of(job: JobView) -> dict[str, float]:
    """The seconds for which a job was queued and running. Empty unless this reply shows both."""
    if not job.ended:
        return {}
    created, started, ended = (as_time(job.raw.get(name)) for name in _TIMES)
    if not (created and started and ended):
        return {}
    return {"queued": max(started - created, 0), "running": max(ended - started, 0)}


def _blank_job(tx: Transaction, job_id: str) -> JobRecord:
    return JobRecord.new(job_record_id(job_id), tx.now, STRANGERS_LIFETIME, job=job_id)


def _as_seen(record: JobRecord, job: JobView) -> JobRecord:
    cost = record.cost if job.status == record.status else None
    if job.charge != "reserved":
        cost = _text(job.usd) or cost or record.hold
    hold = record.hold or _text(job.refunded_usd if job.refunded else job.usd)
    return record.replace(status=job.status, cost=cost, hold=hold)


def _settle(tx: Transaction, stored: JobRecord | None, record: JobRecord, job: JobView) -> JobNews:
    has_key, status = record.key is not None, record.status
    newly_ended = has_key and status in ENDINGS and status not in record.endings
    newly_paid = has_key and status == "completed" and not record.counted
    newly_timed = has_key and not record.timed and bool(phases_of(job))
    record = record.replace(
        endings=(*record.endings, status) if newly_ended else record.endings,
        counted=record.counted or newly_paid,
        timed=record.timed or newly_timed,
    )
    _save(tx, stored, record)
    return JobNews(record, newly_ended, newly_paid, newly_timed)


def _lasting(record: JobRecord, expires: float) -> JobRecord:
    """With a day to spare, so that a rerun need not write every job's record again."""
    return record if record.expires >= expires else record.replace(expires=expires + DAY)


def _save(tx: Transaction, stored: JobRecord | None, record: JobRecord) -> None:
    if record != stored:
        tx.put(record.replace(updated=tx.now))


def _text(usd: Decimal | None) -> str | None:
    return None if usd is None else str(usd)
