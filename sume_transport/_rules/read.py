"""Any call that buys nothing, and what it tells us about jobs."""

from .._sume.replies import Job, Reply
from .call import Call, Outcome
from .keys import state_after
from .process import KnownJob
from .steps import Flow


def read(call: Call) -> Flow[Outcome]:
    route, process = call.target.route, call.process
    result = yield from call.send()
    job = yield from call.with_reason(result)
    if route.job_id:
        yield from _note(call, route.job_id, job)
    elif isinstance(result, Reply):
        if url := result.upload_url:
            process.upload_urls.add(url.partition("?")[0])
        for listed in result.listed_jobs:
            # A list shows everyone's jobs, and to see one there is not to look after it.
            if listed.id and (known := process.jobs.get(listed.id)) and known.pacer:
                yield from _note(call, listed.id, listed)
    yield from call.keys.clerk.flush()
    return call.conclude(result, job, key=None)


def _note(call: Call, job_id: str, job: Job | None) -> Flow[None]:
    """A read that failed counts too: the caller is still waiting."""
    keys, known = call.keys, call.process.jobs.ensure(job_id, KnownJob)
    news = state_after(job) if job and job.ended else "accepted"
    if news != "accepted" and known.pacer:
        known.pacer.job_ended(job_id)
    if call.watch:  # wait and run settle the key when they end
        return

    def report() -> None:
        record = keys.read(job_id, job)
        known.record = record or known.record
        known.held_elsewhere = record is not None and keys.held_elsewhere(record)

    if news != known.reported or known.held_elsewhere:
        known.reported = news
        keys.clerk.owe(report)
    if news == "accepted" and call.target.route.name != "cancel":
        known.unfinished_reads += 1
        if known.unfinished_reads == 2:
            yield from call.process.begin_waiting()
