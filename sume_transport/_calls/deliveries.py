"""What a webhook's delivery tells the journal and the trace.

A delivery can come before the submit's own reply, when the journal does not yet know the job's key.
Both write to the job's record, so whichever is second finds the other there, and settles the key.

So a job with no key is not always a sign of the wrong journal. A key is written before it is sent,
which gives the rule: if no submit is waiting for its answer, the job is unknown. If one is, the
delivery may only be early, and a later delivery looks at that job again.
"""

from contextlib import suppress
from dataclasses import replace
from decimal import Decimal

from .._deadline import Deadline
from .._errors import explain
from .._errors.kinds import JournalError
from .._io import IO, Wakeup, start_thread
from .._job import Job, finished
from .._keys import jobs, lifecycle
from .._keys.jobs import JobNews
from .._keys.ledger import Ledger
from .._keys.lifecycle import Cause
from .._keys.writer import Writer
from .._log import logger
from .._process import KnownJob, Process
from .._sume.replies import JobView
from .._telemetry import Telemetry, Trace
from .._telemetry.metrics import Metrics, WebhookOutcome
from ..journals._records import JobRecord
from .call import Call
from .read import delivery_of, free_place

SECOND_LOOK = 600.0  # seconds that an early delivery's submit gets; the default `max_wait`


class _Early(dict[tuple[Writer, str], float]):
    """For each journal and job of an early delivery, when to look at it again."""


async def receive(
    job: JobView, process: Process, writer: Writer, telemetry: Telemetry, max_wait: float, io: IO
) -> Job:
    """Act on a delivery that says how a job ended. Journal trouble never reaches the caller."""
    assert job.id
    deadline = Deadline(max_wait, process, io)
    known = process.jobs.ensure(job.id, KnownJob)
    free_place(process, job)
    cause = Cause(delivery_of(job), process.new_id())
    # The journal comes first, since the delivery's span is to join the trace that the key names.
    ledger = Ledger(writer, process, deadline, telemetry.untraced(process.clock.monotonic))
    delivered, report = ledger.job_delivered(job), ledger.report_job(job.id, cause)
    await ledger.flush()
    news = delivered.result
    was_settled = report.result and report.result.state in lifecycle.RUNNING
    if news and news.record.key is not None and not (was_settled or news.redelivered):
        report = ledger.report_job(job.id, cause)  # its submit has been written meanwhile
        await ledger.flush()
    known.key = report.result or known.key
    await _Counter(ledger, process, deadline, telemetry.metrics).count(job.id, news)
    parent = known.key.trace if known.key else None
    with telemetry.start("webhook", process.clock.monotonic, parent=parent) as trace:
        _show_cost(trace, news)
        if news is None and trace.recording:  # the journal is behind, and writes news in order
            ledger.tell(lambda _: None, then=lambda _: _show_cost(trace, delivered.result))
        ids, redelivered = _ids(process, job), bool(news and news.redelivered)
        ids["operation"] = ids.get("operation") or (news.record.name if news else None)
        trace.describe(**ids, job_status=job.status, redelivered=redelivered or None)
        if job.failed and not redelivered:
            trace.fail(explain.job_failed(job, ids))
            if not known.failure_counted:
                trace.metrics.failure_seen(job)
        known.failure_counted |= job.failed
    hold = news.record.hold if news and job.status == "completed" else None
    return replace(finished(job, replayed=False, hold=Decimal(hold) if hold else None), _ids=ids)


async def catch_up(call: Call, record: JobRecord) -> None:
    """For a submit that has its job: act on a delivery that got here first."""
    job = jobs.as_delivered(record)
    if job is None:
        return
    free_place(call.process, job)
    call.ledger.report_job(record.job, Cause(delivery_of(job), call.process.new_id()))
    call.ledger.job_seen(job)
    await call.ledger.flush()
    if job.failed:
        call.trace.fail(explain.job_failed(job, _ids(call.process, job)))


class _Counter:
    """Counts a delivery, and warns of the first job that turns out not to be the journal's."""

    def __init__(
        self, ledger: Ledger, process: Process, deadline: Deadline, metrics: Metrics
    ) -> None:
        self._deadline = deadline
        self._ledger = ledger
        self._process = process
        self._metrics = metrics
        self._early = process.instance_of(_Early)

    async def count(self, job_id: str, news: JobNews | None) -> None:
        writer, now = self._ledger.writer, self._process.clock.monotonic()
        outcome = await self._outcome(job_id, news)
        self._add(job_id, outcome)
        if outcome == "early":
            self._early[writer, job_id] = now + SECOND_LOOK
        for (its_writer, earlier), due in self._early.copy().items():
            if its_writer is writer and due <= now and self._early.pop((writer, earlier), 0):
                self._look_again(earlier)
        await self._ledger.flush()

    async def _outcome(self, job_id: str, news: JobNews | None) -> WebhookOutcome:
        if news and news.redelivered:
            return "redelivered"
        if news is None or news.record.key:  # with no news, the journal is unavailable
            return "accepted"
        is_quiet = await self._no_submit_awaits_its_answer()
        with suppress(JournalError):  # the job is read last, since its submit may end meanwhile
            if await self._ledger.ask(lambda tx: jobs.is_ours(tx, job_id)):
                return "accepted"
            if is_quiet:
                return "unknown_job"
        return "early"

    async def _no_submit_awaits_its_answer(self) -> bool:
        """False if the journal does not say in time.

        The list may be long, so it has a thread of its own: on the writer's it would hold up
        submits, and on the caller's it could make the webhook's answer late.
        """
        quiet, done = Wakeup(), Wakeup()

        def look() -> None:
            with suppress(Exception):  # a store of the user's own may raise anything
                states = {key.state for key in self._ledger.writer.store.unfinished()}
                if states.isdisjoint({"sending", "unanswered"}):
                    quiet.set()
            done.set()

        if start_thread(look, "sume-transport-webhook"):
            await self._deadline.wait_for_others(self._deadline.left, "journal", done)
        return quiet.is_set

    def _look_again(self, job_id: str) -> None:
        def then(is_ours: bool) -> None:
            if not is_ours:
                self._add(job_id, "unknown_job")

        self._ledger.tell(lambda tx: jobs.is_ours(tx, job_id), then=then)

    def _add(self, job_id: str, outcome: WebhookOutcome) -> None:
        self._metrics.webhook_read(outcome)
        if outcome == "unknown_job" and self._process.first_time("unknown job"):
            logger.warning("%s", explain.unknown_job(job_id))


def _show_cost(trace: Trace, news: JobNews | None) -> None:
    if news and news.newly_paid and (usd := jobs.usd_of(news.record)):
        trace.show_cost(usd, news.record.name)


def _ids(process: Process, job: JobView) -> dict[str, str | None]:
    """A delivery has no request id, so the one to give Sume's support is the submit's."""
    ids = process.ids_of(job.id)
    return {**ids, "request_id": ids.get("submit_request_id")}
