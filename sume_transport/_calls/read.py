"""Any call that buys nothing, and what it tells the journal about jobs."""

from .._keys.entries import Report
from .._keys.lifecycle import Cause, Event
from .._keys.writer import Writer
from .._sume.replies import JobView, Reply
from . import cost, replay, uploads
from .call import Call, job_in
from .conclude import conclude
from .outcome import Outcome, delivery_of
from .process import KnownJob, Process


async def read(call: Call) -> Outcome:
    job_id = call.target.route.job_id
    return await (_read_job(call, job_id) if job_id else _read_other(call))


async def _read_job(call: Call, job_id: str) -> Outcome:
    known = call.process.jobs.ensure(job_id, KnownJob)
    result = await call.send()
    job = job_in(result)
    if job and not job.ended and known.reported is Event.READ:
        return conclude(call, result, job)  # as most polls do: there is no news in it
    job = await call.with_reason(job)
    await _take_note(call, job_id, known, job)
    return conclude(call, result, job)


async def _read_other(call: Call) -> Outcome:
    source = await uploads.source_of(call)
    result = await call.send()
    if isinstance(result, Reply):
        if result.ok:
            await uploads.take_note(call, result, source)
        await _take_note_of_list(call, result.listed_jobs)
    return conclude(call, result, None)


async def _take_note_of_list(call: Call, jobs: list[JobView]) -> None:
    """A list shows everyone's jobs, and to see one there is to look after it only if it is ours."""
    caller = call.process.new_caller()
    reports = []
    for job in jobs:
        saw(call.process, job)
        cost.count(call.writer, call.trace, job)
        cause = Cause(_event_for(job), caller)
        reports += tell_of_job(call.writer, cause, job.id, only_if_ours=True)
    await call.patience.see_through(reports)


async def _take_note(call: Call, job_id: str, known: KnownJob, job: JobView | None) -> None:
    if job:
        saw(call.process, job)
    if call.watch:  # wait and run report when they end
        if job and job.status == "completed":
            await _count_for_wait(call, job)
        return
    event = _event_for(job)
    if event is not known.reported:
        cause = Cause(event, call.process.new_caller())  # lets the writer run, so do it first
        cost.count(call.writer, call.trace, job)
        await _report(call, job_id, known, cause)


async def _count_for_wait(call: Call, job: JobView) -> None:
    if call.target.route.name == "status" and not job.tells_its_end:
        return  # wait reads the job next, and that shows what was captured
    counted = cost.count(call.writer, call.trace, job)
    if counted and call.trace.recording:  # only a span has to stay open for it
        await call.patience.see_through([(call.writer, counted)])


def _event_for(job: JobView | None) -> Event:
    return delivery_of(job) if job and job.ended else Event.READ


def saw(process: Process, job: JobView) -> None:
    """A job that has ended frees a place in the line."""
    if not (job.id and job.ended):
        return
    known = process.jobs.get(job.id)
    if known and known.pacer:
        known.pacer.job_ended(job.id)
    run = replay.current_run() if job.refunded else None
    if run and not run.ended:
        run.writer.enqueue(run.tally(job.id, "refunded"))


async def _report(call: Call, job_id: str, known: KnownJob, cause: Cause) -> None:
    known.reported = None
    try:
        reports = tell_of_job(call.writer, cause, job_id)
        await call.patience.see_through(reports)
    except BaseException:
        if cause.event is Event.ENDED:  # which the caller will now never hear of
            tell_of_job(call.writer, Cause(Event.UNHEARD, cause.caller), job_id)
        raise
    known.record = reports[0][1].record or known.record
    known.reported = cause.event


def tell_of_job(
    writer: Writer, cause: Cause, job_id: str | None, *, only_if_ours: bool = False
) -> list[tuple[Writer, Report]]:
    """Enqueue an event for the job's key and, inside `replay`, for its take."""
    return [
        (each, each.enqueue(Report(cause, job_id=job_id, only_if_ours=only_if_ours)))
        for each in replay.writers(writer)
    ]
