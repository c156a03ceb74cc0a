"""Any call that buys nothing, and what it tells the journal about jobs.

A read that does not see a job end changes nothing, so most polls never touch the journal.
"""

from .._keys.lifecycle import Cause, Event
from .._process import KnownJob, Process
from .._sume.replies import WORTH_A_RETRY, JobView, Reply
from . import inputs
from .call import Call, Outcome, conclude, job_in


async def read(call: Call) -> Outcome:
    job_id = call.target.route.job_id
    if job_id is None:
        return await _read_other(call)
    known = call.process.jobs.ensure(job_id, KnownJob)
    if known.key and call.trace.recording:  # now, in case the poll is cut short
        call.trace.describe(operation=known.key.name)
    result = await call.send()
    job = job_in(result)
    if job and job.ended:
        job = await call.with_reason(job) or job
        await _report_end(call, job_id, job, known)
    elif not (known.looked_up or call.watch):  # for the ids that its spans and errors give
        known.key, known.looked_up = await call.ledger.key_of(job_id) or known.key, True
    return conclude(call, result, job)


async def _report_end(call: Call, job_id: str, job: JobView, known: KnownJob) -> None:
    ledger, event = call.ledger, delivery_of(job)
    if call.watch:  # `wait` and `run` report the key's end themselves, once they believe it
        if call.target.route.name == "status" and not job.tells_its_end:
            free_place(call.process, job)
            return  # the job is read next, and that shows what it cost
        note_end(call, job)
        if call.trace.recording:  # only a span has to stay open for its cost
            await ledger.flush()
        return
    cause = Cause(event, call.process.new_id())
    note_end(call, job)
    if known.reported is event:
        ledger.report_to_open_steps(job_id, cause)
        await ledger.flush()
        return
    try:
        report = ledger.report_job(job_id, cause)
        await ledger.flush()
    except BaseException:
        ledger.report_job(job_id, cause._replace(event=Event.UNHEARD))
        raise
    known.key, known.looked_up, known.reported = report.result or known.key, True, event


async def _read_other(call: Call) -> Outcome:
    file = await inputs.file_of(call)
    if file and (earlier := await inputs.instead_of_ticket(call, file.digest)):
        return conclude(call, earlier, None)
    result = await call.send()
    if isinstance(result, Reply) and result.ok:
        await inputs.note_upload(call, result, file)
        await _report_listed(call, result.listed_jobs)
    return conclude(call, result, None)


async def _report_listed(call: Call, jobs: list[JobView]) -> None:
    """A list shows everyone's jobs. Only the program that owns one can be said to see it end."""
    ended = [job for job in jobs if job.ended]
    if not ended:
        return
    caller = call.process.new_id()
    for job in ended:
        note_end(call, job)
        call.ledger.report_own_job(str(job.id), Cause(delivery_of(job), caller))
    await call.ledger.flush()


def note_end(call: Call, job: JobView) -> None:
    """Give the job's record its status, cost and times, unless this process has done so already."""
    free_place(call.process, job)
    known = call.process.jobs.get(str(job.id))
    facts = (job.status, job.charge, job.usd, job.raw.get("completed_at"))
    if known is None or known.recorded != facts:
        call.ledger.job_seen(job)
    if known:
        known.recorded = facts


def free_place(process: Process, job: JobView) -> None:
    """A job that has ended frees a place in the line."""
    known = process.jobs.get(str(job.id))
    if known and known.pacer:
        known.pacer.job_ended(str(job.id))


def delivery_of(job: JobView) -> Event:
    """What it means to show a caller this job, which has ended."""
    if job.failed and (job.action in WORTH_A_RETRY or not job.error):
        return Event.FAILED  # with no reason given, a retry may be worth it
    return Event.ENDED
