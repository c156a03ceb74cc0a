"""Any call that buys nothing, and what it tells us about jobs."""

from .._flow.steps import Flow
from .._keys.lifecycle import Keys, state_after
from .._sume.replies import Job, Reply
from .call import Call, Outcome, job_in
from .process import KnownJob


def read(call: Call) -> Flow[Outcome]:
    job_id = call.target.route.job_id
    return _read_job(call, job_id) if job_id else _read_other(call)


def _read_job(call: Call, job_id: str) -> Flow[Outcome]:
    keys, known = call.keys, call.process.jobs.ensure(job_id, KnownJob)
    gives_result = call.target.route.name in ("job", "result")
    if gives_result and known.unheard:  # a poll loop has seen the end, and now asks for the result
        _reopen(keys, known)
        yield from keys.clerk.flush()
    result = yield from call.send()
    job = job_in(result)
    if job and not job.ended and known.needs_no_news:  # as most polls do
        return call.conclude(result, job, key=None)
    job = yield from call.with_reason(job)
    try:
        yield from _note(call, job_id, known, job)
        yield from keys.clerk.flush()
    except BaseException as error:
        _reopen(keys, known)
        yield from keys.clerk.flush(error)
        raise
    if gives_result or not (job and job.status == "completed"):
        known.unheard = None
    return call.conclude(result, job, key=None)


def _read_other(call: Call) -> Flow[Outcome]:
    result = yield from call.send()
    if isinstance(result, Reply):
        if url := result.upload_url:
            call.process.upload_urls.add(url.partition("?")[0])
        for job in result.listed_jobs:
            # A list shows everyone's jobs, and to see one there is not to look after it.
            if job.id and (known := call.process.jobs.get(job.id)) and known.pacer:
                yield from _note(call, job.id, known, job)
                yield from call.keys.clerk.flush()
    return call.conclude(result, None, key=None)


def _note(call: Call, job_id: str, known: KnownJob, job: Job | None) -> Flow[None]:
    """A read that failed counts too: the caller is still waiting."""
    keys = call.keys
    ended = job is not None and job.ended
    news = state_after(job) if job and ended else "accepted"
    if ended and known.pacer:
        known.pacer.job_ended(job_id)
    if call.watch:  # wait and run settle the key when they end
        return

    def report() -> None:
        record = keys.read(job_id, job)
        known.record = record or known.record
        known.held_elsewhere = record is not None and keys.held_elsewhere(record)
        if news == "closed" and record and record.state == "waiting":
            known.unheard = record

    if news != known.reported or known.held_elsewhere:
        known.reported = news
        keys.clerk.owe(report)
    if not ended and call.target.route.name != "cancel":
        known.unfinished_reads += 1
        if known.unfinished_reads == 2:
            yield from call.process.begin_waiting()


def _reopen(keys: Keys, known: KnownJob) -> None:
    def reopen() -> None:
        if record := known.unheard:  # read late, since the chore that sets it may still be owed
            keys.reopen(record)
            known.unheard = None

    known.reported = "accepted"
    keys.clerk.owe(reopen)
