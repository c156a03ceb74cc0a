"""Saying what a call came to, to its caller and to its trace."""

from .._errors import explain
from .._errors.kinds import APIError, JobFailed, SumeError
from .._log import logger
from .._settings import RaiseOn
from .._sume.advice import Action
from .._sume.replies import JobView, Lost, Reply, Result
from .._sume.values import as_text
from .._telemetry.metrics import SubmitOutcome
from ..journals._records import KeyRecord
from .call import Call, CallInfo, Outcome


def conclude(
    call: Call, result: Result, job: JobView | None, key: KeyRecord | None = None, note: str = ""
) -> Outcome:
    """`key` is a submit's own. `note` is added to the error, if there is one."""
    route, trace = call.target.route, call.trace
    job_id = job.id if job else route.job_id
    if key is None and job_id and (known := call.process.jobs.get(job_id)):
        key = known.key
    key_text = key.key if key else None
    if trace.recording:
        trace.describe(job_id=job_id, idempotency_key=key_text, attempts=call.attempts)
        trace.describe(operation=key and key.name)
        trace.link(key.trace if key and not route.paid else None)
    if isinstance(result, Lost):
        if note:
            result.error.add_note(note)
        may_double = call.outcome_unknown and not route.repeatable
        trace.fail(result.error, "poll_first" if may_double else "retry_later")
        return Outcome(result)

    info = CallInfo(key_text, result.request_id, job_id, call.attempts, result.replayed, result.usd)
    if trace.recording:
        status, replayed = job and job.status, info.replayed or None
        trace.describe(request_id=info.request_id, job_status=status, replayed=replayed)
    failure = _failure(call, job, result) if job and job.failed else None
    if result.ok and not failure:
        return Outcome(result, info, job)

    error = None
    if not result.ok:
        operation = key.name if key and route.paid and key.source == "operation" else None
        error = explain.api_error(
            result,
            call.clock.now(),
            route,
            key_text,
            operation,
            outcome_unknown=call.outcome_unknown,
        )
        if note:
            error.add_note(note)
    if failure:
        trace.fail(failure)
    elif error and result.status >= 400 and result.code != "job_not_completed":
        trace.fail(error)
    raises = _to_raise(call.settings.raise_on, result, failure, error)
    return Outcome(result, info, job, failure, error, raises)


def report_submit(call: Call, model: str | None, ending: Outcome | BaseException) -> None:
    """`model` is the one that the request names."""
    job = ending.job if isinstance(ending, Outcome) else None
    call.trace.describe_generation(model, job)
    if call.trace.metrics.are_collected:
        model = (job and as_text(job.raw.get("model"))) or model  # as the job's record has it
        call.trace.metrics.submit_ended(model, *_came_to(call, ending))


def _came_to(call: Call, ending: Outcome | BaseException) -> tuple[SubmitOutcome, Action | None]:
    """The next step is only that of Sume's own refusal, so a run's cap is no empty balance."""
    no_job: SubmitOutcome = "unanswered" if call.outcome_unknown else "refused"
    if isinstance(ending, BaseException):
        return no_job if isinstance(ending, SumeError) else "unanswered", None
    reply = ending.result
    if isinstance(reply, Lost):
        return "unanswered", None
    if reply.job or (reply.ok and reply.legible):
        # A replay of this call's own lost attempt is still this call's purchase.
        return "replayed" if reply.replayed and not call.outcome_unknown else "bought", None
    return no_job, ending.error.action if ending.error and not reply.not_sent else None


def _failure(call: Call, job: JobView, reply: Reply) -> JobFailed | None:
    if not call.target.route.shows_failure:
        return None
    if call.watch and not job.error:
        return None  # wait reads the job next, and that call reports it
    ids = {"request_id": reply.request_id, **call.process.ids_of(job.id)}
    failure = explain.job_failed(job, ids)
    known = call.process.jobs.get(job.id or "")
    if known and not known.failure_counted:
        known.failure_counted = True
        call.trace.metrics.failure_seen(job)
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
    # We gave up waiting, and Sume has said nothing.
    if reply.not_sent and reply.status < 500 and not reply.named_job_id:
        return error
    return error if raise_on == "any" and reply.status >= 400 else None
