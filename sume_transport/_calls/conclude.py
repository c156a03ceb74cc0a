"""Saying what a call came to, to its caller and to its trace."""

from .._errors import explain
from .._errors.kinds import APIError, JobFailed, SumeError
from .._log import logger
from .._settings import RaiseOn
from .._sume.replies import JobView, Lost, Reply, Result
from .call import Call
from .outcome import CallInfo, Outcome


def conclude(
    call: Call,
    result: Result,
    job: JobView | None,
    key: str | None = None,
    note: str = "",
    named: bool = False,
) -> Outcome:
    """`note` is added to the error, if there is one. `named`: the submit is an operation's."""
    route, trace = call.target.route, call.trace
    job_id = job.id if job else route.job_id
    known = call.process.jobs.get(job_id) if job_id else None
    record = known.record if known else None
    if record and not key:
        key = record.key
    if trace.recording:
        trace.describe(job_id=job_id, idempotency_key=key, attempts=call.attempts)
        trace.link(record.trace if record and not route.paid else None)

    if isinstance(result, Lost):
        if note:
            result.error.add_note(note)
        may_double = call.unsure and not route.repeatable
        trace.fail(result.error, "poll_first" if may_double else "retry_later")
        return Outcome(result)

    info = CallInfo(key, result.request_id, job_id, call.attempts, result.replayed, result.usd)
    if trace.recording:
        status, replayed = job and job.status, info.replayed or None
        trace.describe(request_id=info.request_id, job_status=status, replayed=replayed)
    failure = _failure(call, job, result) if job and job.failed else None
    if result.ok and not failure:
        return Outcome(result, info, job)

    error = None
    if not result.ok:
        now = call.clock.now()
        error = explain.api_error(result, now, route, key=key, named=named, unsure=call.unsure)
        if note:
            error.add_note(note)
    if failure:
        trace.fail(failure)
    elif error and result.status >= 400 and result.code != "job_not_completed":
        trace.fail(error)
    raises = _to_raise(call.settings.raise_on, result, failure, error)
    return Outcome(result, info, job, failure, error, raises)


def _failure(call: Call, job: JobView, reply: Reply) -> JobFailed | None:
    if not call.target.route.shows_failure:
        return None
    if call.watch and not job.error:
        return None  # wait reads the job next, and that call reports it
    ids = {"request_id": reply.request_id, **call.process.ids_of(job.id)}
    failure = explain.job_failed(job, ids)
    known = call.process.jobs.get(job.id or "")
    if known and not known.counted:
        known.counted = True
        call.trace.count_failure(job)
        settings = call.settings
        if settings.unchanged_script and settings.raise_on == "never" and not call.watch:
            logger.error("%s", failure)  # for nothing else will tell of it
    return failure


def _to_raise(
    raise_on: RaiseOn, reply: Reply, failure: JobFailed | None, error: APIError | None
) -> SumeError | None:
    if raise_on == "never":
        return None
    if failure:
        return failure
    if reply.not_sent and not reply.named_job_id:  # we gave up waiting, and Sume has said nothing
        return error
    return error if raise_on == "any" and reply.status >= 400 else None
