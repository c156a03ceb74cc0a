"""Any call that buys nothing, and what it tells the journal about jobs."""

from contextlib import suppress

from .._flow.steps import Flow
from .._keys.entries import Report
from .._keys.lifecycle import Cause, Event
from .._sume.replies import Job, Reply
from .call import Call, job_in
from .conclude import conclude
from .origins import split
from .outcome import Outcome, delivery_of
from .process import KnownJob


def read(call: Call) -> Flow[Outcome]:
    job_id = call.target.route.job_id
    return _read_job(call, job_id) if job_id else _read_other(call)


def _read_job(call: Call, job_id: str) -> Flow[Outcome]:
    known = call.process.jobs.ensure(job_id, KnownJob)
    gives_result = call.target.route.name in ("job", "result")
    if gives_result and not call.watch and known.reported in (None, Event.COMPLETED):
        # A poll loop that has seen "completed" is waiting until it has the result.
        yield from _report(
            call, job_id, known, Cause(Event.RESULT_ASKED, call.process.new_caller())
        )
    result = yield from call.send()
    job = job_in(result)
    if job and not job.ended and known.reported is Event.READ and call.process.waiting:
        return conclude(call, result, job)  # as most polls do: there is no news in it
    job = yield from call.with_reason(job)
    yield from _take_note(call, job_id, known, job, has_result=gives_result)
    return conclude(call, result, job)


def _read_other(call: Call) -> Flow[Outcome]:
    result = yield from call.send()
    if isinstance(result, Reply):
        with suppress(ValueError):
            call.process.upload_urls.add("".join(split(result.upload_url or "")))
        yield from _take_note_of_list(call, result.listed_jobs)
    return conclude(call, result, None)


def _take_note_of_list(call: Call, jobs: list[Job]) -> Flow[None]:
    """A list shows everyone's jobs, and to see one there is to look after it only if it is ours."""
    caller = call.process.new_caller()
    reports = []
    for job in jobs:
        _free_its_place(call, job)
        cause = Cause(_event_for(job, has_result=False), caller)
        reports.append(call.writer.enqueue(Report(cause, job_id=job.id, only_if_ours=True)))
    yield from call.patience.see_through((call.writer, report) for report in reports[-1:])
    for report in reports:
        if report.job_id and report.record and report.cause.event is Event.READ:
            yield from _count_read(call, report.job_id)


def _take_note(
    call: Call, job_id: str, known: KnownJob, job: Job | None, *, has_result: bool
) -> Flow[None]:
    if job:
        _free_its_place(call, job)
    if call.watch:  # wait and run report when they end
        return
    event = _event_for(job, has_result=has_result)
    if event is not known.reported:
        yield from _report(call, job_id, known, Cause(event, call.process.new_caller()))
    if event is Event.READ and call.target.route.name != "cancel":
        yield from _count_read(call, job_id)


def _event_for(job: Job | None, *, has_result: bool) -> Event:
    if job is None or not job.ended:
        return Event.READ  # a read that failed counts too: the caller is still waiting
    if job.status == "completed" and not has_result:
        return Event.COMPLETED
    return delivery_of(job)


def _free_its_place(call: Call, job: Job) -> None:
    known = call.process.jobs.get(job.id) if job.id and job.ended else None
    if job.id and known and known.pacer:
        known.pacer.job_ended(job.id)


def _report(call: Call, job_id: str, known: KnownJob, cause: Cause) -> Flow[None]:
    report = Report(cause, job_id=job_id)
    known.reported = None
    try:
        yield from call.patience.tell(call.writer, report)
    except BaseException:
        if cause.event is Event.ENDED:  # which the caller will now never hear of
            call.writer.enqueue(Report(Cause(Event.UNHEARD, cause.caller), job_id=job_id))
        raise
    known.record = report.record or known.record
    if not report.held_elsewhere:  # else its owner may die, and our next read adopt it
        known.reported = cause.event


def _count_read(call: Call, job_id: str) -> Flow[None]:
    """A process that reads one unfinished job twice is waiting for its jobs."""
    process = call.process
    if process.waiting:
        return
    if process.read_once.get(job_id):
        yield from call.patience.see_through(process.begin_waiting())
    else:
        process.read_once.put(job_id, True, call.settings.recovery_window)
