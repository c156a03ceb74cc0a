"""What a webhook's delivery tells the journal and the trace.

A delivery can come before the submit's own reply, when the journal does not yet know the job's key.
Both write to the job's record, so whichever is second finds the other there, and settles the key.
"""

from dataclasses import replace
from decimal import Decimal

from .._deadline import Deadline
from .._errors import explain
from .._io import IO
from .._job import Job, finished
from .._keys import jobs, lifecycle
from .._keys.ledger import Ledger
from .._keys.lifecycle import Cause
from .._keys.writer import Writer
from .._process import KnownJob, Process
from .._sume.replies import JobView
from .._telemetry import Telemetry
from ..journals._records import JobRecord
from .call import Call
from .read import delivery_of, free_place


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
    parent = known.key.trace if known.key else None
    with telemetry.start("webhook", process.clock.monotonic, parent=parent) as trace:
        if news and news.newly_paid and (usd := jobs.usd_of(news.record)):
            trace.show_cost(usd, news.record.name)
        ids, redelivered = _ids(process, job), bool(news and news.redelivered)
        trace.describe(**ids, job_status=job.status, redelivered=redelivered or None)
        if job.failed and not redelivered:
            trace.fail(explain.job_failed(job, ids))
            if not known.failure_counted:
                trace.count_failure(job)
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


def _ids(process: Process, job: JobView) -> dict[str, str | None]:
    """A delivery has no request id, so the one to give Sume's support is the submit's."""
    ids = process.ids_of(job.id)
    return {**ids, "request_id": ids.get("submit_request_id")}
