"""What a webhook's delivery tells the journal and the trace.

A delivery can come before the submit's own reply, when the journal does not yet know the job. So
each side first writes what it knows, and only then looks for the other's news:

    the delivery    notes the ending, then looks for the job's record
    the submit      gives the record its job, then looks for the note

Whichever is second finds the first, and settles the key. The note also tells a repeated delivery
from the first.
"""

import json
from dataclasses import replace

from .._errors import explain
from .._io import IO
from .._job import Job, finished
from .._keys import lifecycle
from .._keys.entries import Lookup, Note
from .._keys.lifecycle import Cause
from .._keys.writer import Writer
from .._sume.replies import ENDINGS, JobView
from .._sume.values import as_object, parse_json
from .._telemetry import Telemetry
from ..journals import Record
from . import cost
from .call import Call
from .outcome import delivery_of
from .patience import Patience
from .process import KnownJob, Process
from .read import saw, tell_of_job

LIFETIME = 24 * 3600.0  # seconds; Sume delivers again for about three hours

# Free text is left out of the journal, since it may quote the prompt.
_NOTED = ("category", "stage", "code", "retryable", "next_action")


async def receive(
    job: JobView, process: Process, writer: Writer, telemetry: Telemetry, max_wait: float, io: IO
) -> Job:
    """Act on a delivery that says how a job ended. Journal trouble never reaches the caller."""
    assert job.id
    patience = Patience(max_wait, process.clock, io)
    saw(process, job)
    cause = Cause(delivery_of(job), process.new_caller())
    ending = writer.enqueue(_ending(job))
    record = await _settle(job.id, cause, writer, patience)
    if not (record and record.state in lifecycle.FOLLOWED):
        record = await _settle(job.id, cause, writer, patience)  # now that the note is in
    known = process.jobs.ensure(job.id, KnownJob)
    known.record = record = record or known.record
    ids = _ids(process, job)
    repeated = ending.done.is_set and not (ending.problem or ending.written)

    parent = record.trace if record else None
    with telemetry.start("webhook", process.clock.monotonic, parent=parent) as trace:
        trace.describe(**ids, job_status=job.status, redelivered=repeated or None)
        if job.failed and not repeated:
            trace.fail(explain.job_failed(job, ids))
            if not known.counted:
                trace.count_failure(job)
        known.counted |= job.failed
        counted = cost.count(writer, trace, job)
        if counted:
            await patience.see_through([(writer, counted)])
    hold = cost.hold_in(counted) if counted else None
    return replace(finished(job, replayed=False, hold=hold), _ids=ids)


async def catch_up(call: Call, job_id: str) -> None:
    """For a submit that has its job: act on a delivery that got here first."""
    if call.writer.problem:
        return
    lookup = call.writer.enqueue(Lookup([_note_id(job_id, status) for status in ENDINGS]))
    await call.patience.see_through([(call.writer, lookup)])
    if not lookup.notes:
        return
    latest = max(lookup.notes.values(), key=lambda note: note.created)
    noted = as_object(parse_json(latest.key.encode()))
    job = JobView(job_id, noted["status"], noted)
    saw(call.process, job)
    cause = Cause(delivery_of(job), call.process.new_caller())
    cost.count(call.writer, call.trace, job)
    await _settle(job_id, cause, call.writer, call.patience)
    if job.failed:
        call.trace.fail(explain.job_failed(job, _ids(call.process, job)))


async def _settle(job_id: str, cause: Cause, writer: Writer, patience: Patience) -> Record | None:
    """Gives the job's record, as it was found."""
    reports = tell_of_job(writer, cause, job_id)
    await patience.see_through(reports)
    return reports[0][1].record


def _ending(job: JobView) -> Note:
    assert job.id
    failure = explain.job_failed(job, {})
    error = {name: getattr(failure, name) for name in _NOTED} if job.failed and job.error else {}
    value = json.dumps({"status": job.status, "error": error})
    return Note(_note_id(job.id, job.status), value, LIFETIME, first_wins=True)


def _note_id(job_id: str, status: str) -> str:
    """One for each status, since a job that has timed out may yet complete."""
    return f"delivered-{status}-{job_id}"


def _ids(process: Process, job: JobView) -> dict[str, str | None]:
    """A delivery has no request id, so the one to give Sume's support is the submit's."""
    ids = process.ids_of(job.id)
    return {**ids, "request_id": ids.get("submit_request_id")}
