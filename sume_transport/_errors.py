"""Our exceptions, and the words of every error and warning.

Each text says what happened, gives the ids, and says what to do next.

SumeError
  JobFailed
  JobCanceled                  from wait and run only
  WaitTimeout                  from wait and run only
  JournalError
  BudgetExceeded               inside replay only
  InvalidWebhook               from read_webhook only
  APIError                     also the client library's HTTPStatusError
    InsufficientCredits
    RateLimited
    QueueFull
    ProviderCapacityExceeded
    IdempotencyConflict
"""

from collections.abc import Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from shlex import quote
from typing import Any

from ._redaction.text import printable, redact
from ._sume.replies import (
    FIXED_ON_THE_ACCOUNT,
    QUEUE_FULL,
    RATE_LIMITED,
    WORTH_A_RETRY,
    Action,
    JobView,
    Reply,
    as_amount,
    as_objects,
    as_text,
    next_step,
    remedy,
)
from ._sume.routes import Route

# All that a support ticket may hold. Free text is left out, since it may quote the prompt.
_REPORTED = (
    *("request_id", "submit_request_id", "job_id", "idempotency_key", "status", "status_code"),
    *("code", "category", "stage", "retryable", "retry_after", "next_action", "action", "started"),
    *("name", "model", "amount", "refund"),
)


class SumeError(Exception):
    """The base of all our errors. Each says what happened, gives the ids, and says what to do."""

    request_id: str | None = None
    job_id: str | None = None
    idempotency_key: str | None = None
    action: Action | None = None
    remedy: Action | None = None  # the action, had `retryable: false` not made it "stop"
    retry_after: float | None = None

    def __init__(self, message: str = "", **facts: Any) -> None:
        Exception.__init__(self, message)
        vars(self).update(facts)
        self.remedy = self.remedy or self.action

    def report(self) -> str:
        """A support ticket: ids, category and timeline, and no secret, prompt or link."""
        return ticket(type(self).__name__, vars(self))

    def __reduce__(self) -> tuple[Any, ...]:
        facts = {name: redact(value) for name, value in vars(self).items()}
        return type(self), redact(self.args), facts


class JobFailed(SumeError):
    """An accepted job has failed. Not an httpx error, so a poll loop cannot swallow it."""

    category: str | None = None
    stage: str | None = None
    retryable: bool | None = None
    public_reason: str | None = None
    next_action: str | None = None
    submit_request_id: str | None = None
    operation: str | None = None
    response: Any = None
    events: Sequence[Mapping[str, str]] = ()  # set by wait and run
    started: bool | None = None


class JobCanceled(SumeError):
    """The job that `wait` or `run` was following has been canceled."""


class WaitTimeout(SumeError):
    """`wait` or `run` ran out of time. The job still runs, and still bills."""


class JournalError(SumeError):
    """The journal cannot be used. A submit that raises this has bought nothing."""


class BudgetExceeded(SumeError):
    """A submit would take its run past `max_usd` or `max_jobs`, or buy in a dry run.

    Nothing was sent.
    """


class InvalidWebhook(SumeError):
    """A webhook delivery that cannot be trusted. Answer it with a 400, and do not act on it."""


class APIError(SumeError):
    """Sume answered with an HTTP error. As raised, it is also your client library's own."""

    status_code: int | None = None
    code: str | None = None
    category: str | None = None
    job_status: str | None = None  # of a job that `cancel` came too late for
    request: Any
    response: Any


class InsufficientCredits(APIError):
    """The balance, or the key's spend limit, does not cover the job."""


class RateLimited(APIError):
    """Too many requests, for longer than the call could wait."""


class QueueFull(APIError):
    """The account's queue stayed full for longer than the call could wait."""


class ProviderCapacityExceeded(APIError):
    """The model's provider had no capacity at any attempt."""


class IdempotencyConflict(APIError):
    """The key already belongs to a request with another body."""


def ticket(title: str, facts: Mapping[str, Any]) -> str:
    lines = [f"Sume support ticket: {title}"]
    lines += [
        f"{name}: {printable(facts[name])}" for name in _REPORTED if facts.get(name) is not None
    ]
    if events := facts.get("events"):
        lines.append("timeline:")
        lines += [f"  {event['created_at']}  {event['type']}" for event in events]
    return "\n".join(lines)


# Jobs and replies


MOST_EVENTS = 200

_ADVICE: dict[Action, str] = {
    "fix_input": "change the input before you submit again",
    "fix_auth": "check the API key and its scopes",
    "top_up": "add funds or raise the key's spend limit, then send the request again",
    "retry_later": "send the same request again later",
    "retry_slowly": "send the same request again, but leave long gaps between tries",
    "poll_first": "read the job again before you resubmit, because it may still finish",
    "read_events": "read the job's events to see where it stopped, then change the input",
    "support": "send error.report() to Sume's support",
    "stop": "do not send the same request again; Sume says that it cannot succeed",
}
_NAMED_FAILURE = ". Until its request changes or you redo() it, this name gets this job back"
_ANOTHER_REQUEST = (
    "the operation {name!r} already has a job, made by another request, and one name is one job. To"
    " buy a job whenever the request changes, use step() in its place. For one more job, use a new"
    " name. To get the earlier job back, pass any_body=True"
)
_CONFLICT = (
    " The key belongs to a request with another body. Read that job, or use a new key: your own,"
    ' or extensions={"sume": {"fresh": True}}.'
)
_CHARGED = (
    "Sume has kept the charge, so the same request gets this job back. To pay for another, send it"
    ' with extensions={"sume": {"fresh": True}}, or redo() its name'
)
_LOOK_FIRST = "wait a moment and send it again, which first looks for the job in Sume's list"
_NO_SUCH_JOB = "check the job id, and that the job was made with this account and on this host"
_STILL_THERE = "read the job again by its id, and do not submit it again: it may be running"
_STALE_LINK = "the link is wrong or has expired, so ask Sume for a new one"

OPERATION_IN_USE = "Another call was still sending this operation when max_wait ran out"
NOTHING_TO_READ = (
    "An earlier submit paid for this request, but Sume has no job to read for it, so it is bought"
    ' again. If this route answers with its result, add mode: "async" to the request.'
)
UNORDERED_TAKES = (
    "Two threads or processes have sent identical requests in this replay. They have no order, so"
    " a rerun may give each the other's job. Put step() around each piece of work."
)
KEY_UNDER_A_NAME = (
    "A submit inside operation() or step() has its own Idempotency-Key, which is sent"
    " unchanged, so the name does not protect it. Leave the header out, or set"
    ' caller_keys="replace".'
)
UUID_IN_KEY = (
    "An Idempotency-Key has a random UUID in it, but is more than that UUID, so it is sent"
    " unchanged. If the UUID is new in each run, each run pays again: send it alone, or no key."
)
TRY_REPLAY = (
    "If this program starts from the top each time, put it inside sume_transport.replay(name) or"
    " under `sume-transport run --replay NAME`, and its finished jobs come back free too."
)
UNSEEN_UPLOAD = (
    "An upload went through a client that is not enabled, and its link could not be fetched and"
    " hashed, so a rerun will pay again for the jobs that use it. Use sume_transport.upload()."
)
RESULT_WITH_NO_JOB = (
    "Sume answered with a result and no job, which replay cannot read back, so a rerun may pay for"
    ' it again. Add mode: "async" to the request.'
)
THROWAWAY_KEYS = (
    "A submit whose earlier key is still open came back under another Idempotency-Key, which may"
    ' buy its job twice. If your code or SDK makes a key for each call, set caller_keys="replace".'
)


def bad_end(job: JobView, ids: Mapping[str, Any]) -> SumeError:
    """The error for a job that has ended, and has not completed."""
    if job.failed:
        return job_failed(job, ids)
    return _job_canceled(ids) if job.status == "canceled" else _unknown_end(job, ids)


def unknown_job(job_id: str) -> str:
    return (
        f"A signed webhook came for job {job_id}, which no submit on this journal has been given,"
        " so its cost is missing from sume.cost and its key stays open. Give read_webhook the"
        " journal of the client that submits. If it has that one, the job was bought elsewhere, or"
        " its submit's reply was lost. This is logged once; sume.webhooks counts the rest."
    )


def job_failed(job: JobView, ids: Mapping[str, Any]) -> JobFailed:
    facts = _facts(job.error, "category", "stage", "public_reason", "next_action", "code")
    facts["retry_after"] = as_amount(job.error.get("retry_after_seconds"))
    facts |= {"action": job.action, **ids}
    facts["remedy"] = remedy(job.error)
    reasons = (facts["public_reason"], _facts(job.error, "message")["message"])
    what = f"Sume job failed with {facts['category'] or 'no category given'}"
    what += f" at stage {facts['stage']}" if facts["stage"] else ""
    news = dict.fromkeys(text for text in reasons if text not in (None, facts["category"]))
    what += "".join(f": {reason}" for reason in news)
    mend, advice, named = remedy(job.error), _ADVICE[job.action], ids.get("operation")
    if job.action == "stop" and mend not in WORTH_A_RETRY:
        advice = f"it cannot succeed as things are, so {_ADVICE[mend]}"
    if job.charged and (named or job.action in WORTH_A_RETRY):
        advice = _CHARGED if job.action in WORTH_A_RETRY else f"{advice}. {_CHARGED}"
    elif named and job.action not in WORTH_A_RETRY and mend not in FIXED_ON_THE_ACCOUNT:
        advice += _NAMED_FAILURE
    return JobFailed(_sentences(what, facts, advice), **facts)


def api_error(
    reply: Reply,
    now: float,
    route: Route,
    key: str | None,
    operation: str | None,
    *,
    outcome_unknown: bool,
) -> APIError:
    kind, action = _classify(reply)
    advice = _NO_SUCH_JOB if reply.not_found and route.job_id else None
    if route.transfer and reply.status in (403, 404):
        action, advice = "fix_input", _STALE_LINK
    elif operation and reply.conflict and reply.named_job_id:
        advice = _ANOTHER_REQUEST.format(name=operation)
    elif route.paid and outcome_unknown and not route.repeatable:
        action, advice = "poll_first", _LOOK_FIRST
    elif route.job_id and route.shows_failure and not (reply.job or advice):  # a refused poll
        action = "poll_first" if action == "fix_input" else action
        advice = f"{_ADVICE[action]}, then {_STILL_THERE}" if action == "fix_auth" else _STILL_THERE
    facts = _facts(reply.error, "code", "category", "stage", "next_action")
    facts |= {
        "status_code": reply.status,
        "request_id": reply.request_id,
        "job_id": reply.job.id if reply.job else reply.named_job_id or route.job_id,
        "idempotency_key": key,
        "retry_after": reply.retry_after(now),
        "action": action,
        "remedy": remedy(reply.error) if action == "stop" else action,
    }
    if reply.not_sent and reply.status == 402:  # the run's cap, which no top-up would lift
        return kind(str(reply.error["message"]), **facts | {"action": "stop", "remedy": "stop"})
    who = "Sume's storage" if route.transfer else "Sume"
    what = f"{who} answered {reply.status} {facts['code'] or ''}".rstrip()
    if reply.not_sent:
        what = f"Not sent ({facts['code']})"
    if message := as_text(reply.error.get("message")):
        what += f": {printable(message)}"
    for field in as_objects(reply.details.get("errors"))[:5]:
        what += f" [{printable(field.get('path'), 60)}: {printable(field.get('message'), 120)}]"
    text = _sentences(what, facts, advice)
    if reply.conflict and facts["job_id"] and not operation:
        text += _CONFLICT
    return kind(text, **facts)


def _job_canceled(ids: Mapping[str, Any]) -> JobCanceled:
    facts = {"action": "stop", **ids}
    advice = "if you still want the result, submit a new job"
    advice += ", after redo() or under a new name" if ids.get("operation") else ""
    return JobCanceled(_sentences("Sume job was canceled", facts, advice), **facts)


def _unknown_end(job: JobView, ids: Mapping[str, Any]) -> SumeError:
    facts = {"action": "read_events", **ids}
    what = f"Sume says that the job has ended, with the unknown status {printable(job.status)!r}"
    advice = "read the job and its events to see whether it has a result"
    return SumeError(_sentences(what, facts, advice), **facts)


def wait_timeout(timeout: float, ids: Mapping[str, Any]) -> WaitTimeout:
    facts = {"action": "poll_first", **ids}
    what = f"Stopped waiting after {timeout:g} s. The job still runs, and still bills"
    advice = "call wait() with this job id, or cancel the job"
    return WaitTimeout(_sentences(what, facts, advice), **facts)


def unreadable_submit(reply: Reply, key: str | None) -> SumeError:
    facts: dict[str, Any] = {"request_id": reply.request_id, "idempotency_key": key}
    facts["action"], advice = "support", None
    what = f"Sume answered {reply.status} with no job that could be read; one may exist"
    if reply.legible:
        what += ". run() and wait() do not know this route's replies"
        facts["action"] = "poll_first"
        advice = (
            "look for the job in your account before you submit again. On this route, use"
            " client.post() and follow its reply yourself"
        )
    return SumeError(_sentences(what, facts, advice), **facts)


def lost_submit(key: str, *, may_exist: bool, honours_key: bool) -> str:
    """The note on a submit's network error."""
    if not may_exist:
        return f"Sume made no job (Idempotency-Key {key}). It is safe to send the request again."
    advice = (
        "Send the same request again: it gets the same key, and so the same job."
        if honours_key
        else f"This route is not known to honour the key, so it was not resent: {_LOOK_FIRST}."
    )
    return f"The job may exist (Idempotency-Key {key}). {advice}"


def takeover(key: str, state: str | None, job_id: str | None, operation: str | None) -> str:
    earlier = {
        "failed": f"whose job failed ({job_id})",
        "abandoned": f"that stopped before its job ended ({job_id})",
        "interrupted": f"that was interrupted while it waited ({job_id})",
    }.get(state if state and job_id else "", "that got no job back")
    submit = f"a submit of {operation!r}" if operation else "an identical submit"
    return f"Taking over Idempotency-Key {printable(key)} from {submit} {earlier}."


def bought_beside(job_id: str) -> str:
    return (
        f"This submit buys a new job, though an identical one was left unfinished ({job_id}). In"
        " a script that waits for each of its jobs, pass resume=True (or --resume to"
        " `sume-transport run`) to get such a job back, or use replay(). Do not set resume in a"
        " server, where one customer's job would go to the next: name each order with operation()."
    )


def retry_or_take(job_id: str | None) -> SumeError:
    facts: dict[str, Any] = {"job_id": job_id, "action": "poll_first"}
    what = (
        "Nothing was sent: the wait for an identical request's job was cut short, so this submit"
        " may be its retry or another take"
    )
    advice = (
        "for a retry, pass resume=True or call wait() with that job's id; for another take, give"
        " each take a name of its own with step()"
    )
    return SumeError(_sentences(what, facts, advice), **facts)


def key_in_doubt(operation: str) -> SumeError:
    facts: dict[str, Any] = {"action": "fix_input"}
    what = (
        f"Nothing was sent: the operation {printable(operation)!r} has been sent with several API"
        " keys, and has no job to show which of its Idempotency-Keys is this account's"
    )
    advice = "use the API key that sent it last. To pay for a new result, redo() it or rename it"
    return SumeError(_sentences(what, facts, advice), **facts)


def another_bodys_job(operation: str, job_id: str | None) -> str:
    return (
        f"Operation {printable(operation)!r} gets {job_id} back by any_body=True, though a"
        " different request may have made it."
    )


def unreachable_input(origin: str) -> str:
    return (
        f"An input on {printable(origin)} could not be asked for its ETag, so its whole address"
        " stands for it. If an earlier run signed it differently, this request is bought again. If"
        " its file has changed, the request gets the old file's job."
    )


def slow_input(origin: str) -> SumeError:
    facts: dict[str, Any] = {"action": "retry_later"}
    what = f"Nothing was sent: time ran out before an input on {printable(origin)} gave its ETag"
    advice = "send it again, with a longer timeout or max_wait, or upload() the file"
    return SumeError(_sentences(what, facts, advice), **facts)


def store_failed(error: Exception) -> str:
    return f"The journal failed ({printable(repr(error))}). Check journal=."


# Runs


def nested_replay(name: str, outer: str) -> RuntimeError:
    return RuntimeError(
        f"replay({printable(name)!r}) is inside replay({printable(outer)!r}), and runs do not nest."
        " Keep the outer one; it covers child processes too."
    )


def run_has_ended(name: str, who: str, advice: str) -> RuntimeError:
    return RuntimeError(
        f"replay({printable(name)!r}) has ended, and this {who} was part of it, so nothing was"
        f" sent: the next run would buy the job again. Inside the block, {advice}. Work that does"
        " not belong to the replay can be named with operation()."
    )


def run_is_lost(folder: str | Path) -> RuntimeError:
    return RuntimeError(
        f"This process was started inside a replay, whose temporary files in {folder} are gone, so"
        " nothing was sent. Either something has cleaned that folder, or the program that began the"
        " replay has exited without waiting for this process."
    )


def unfinished_run(name: str, running: int, unanswered: int) -> str:
    counts = [f"{job_count(running)} still running and billing"] if running else []
    counts += [f"{job_count(unanswered)} unconfirmed, which may bill"] if unanswered else []
    return (
        f"Replay {name!r} ended with {' and '.join(counts)}. Run it again to get them back at no"
        f" charge, or stop those that have not started with: sume-transport cancel {quote(name)}"
    )


def over_max_jobs(most: int) -> BudgetExceeded:
    what = f"This run has bought the {job_count(most)} that max_jobs allows"
    return _over_budget(what, "max_jobs", fits_next_run=most > 0)


def over_max_usd(most: Decimal, spent: Decimal, estimate: Decimal | None) -> BudgetExceeded:
    price = "another job" if estimate is None else f"another of about {estimate:.2f} USD"
    what = f"This run has spent {spent} USD on jobs, and max_usd={most} has no room for {price}"
    fits = most > 0 if estimate is None else estimate <= most
    return _over_budget(what, "max_usd", fits_next_run=fits)


def price_unknown(most: Decimal | None) -> BudgetExceeded:
    facts: dict[str, Any] = {"action": "stop"}
    what = (
        f"Sume gives no estimate for this job, and the price of an earlier one is still unknown, so"
        f" max_usd={most} cannot be kept. Nothing was sent"
    )
    advice = "repeat the submit that had no answer, or run the program again"
    return BudgetExceeded(_sentences(what, facts, advice), **facts)


def stale_upload(*, answered: bool) -> SumeError:
    facts: dict[str, Any] = {"action": "fix_input" if answered else "retry_later"}
    trouble = "no longer serves its file" if answered else "could not be reached to check it"
    what = f"This submit was not sent, for a link that upload() reused {trouble}"
    advice = "upload the file again, or run the program again, and it gets a link that works"
    return SumeError(_sentences(what, facts, advice), **facts)


def dry_submit() -> BudgetExceeded:
    facts: dict[str, Any] = {"action": "stop"}
    what = "This submit would buy a job in a dry run, so nothing was sent"
    advice = "use run(), which returns a placeholder, to see the rest of the plan"
    return BudgetExceeded(_sentences(what, facts, advice), **facts)


def _over_budget(what: str, setting: str, *, fits_next_run: bool) -> BudgetExceeded:
    facts: dict[str, Any] = {"action": "stop"}
    advice = f"raise {setting}"
    if fits_next_run:
        advice = f"run the program again to go on from here, or {advice}"
    return BudgetExceeded(_sentences(f"{what}. Nothing was sent", facts, advice), **facts)


def job_count(count: int) -> str:
    return f"{count:,} job" if count == 1 else f"{count:,} jobs"


# Canceling and redoing


def not_canceled(job: JobView, refusal: Reply) -> APIError:
    facts: dict[str, Any] = {"job_id": job.id, "request_id": refusal.request_id}
    facts |= {"status_code": refusal.status, "code": refusal.code, "job_status": job.status}
    facts["action"] = "poll_first"
    what = {
        "processing": "The job has started, so it cannot be canceled, and it will still bill",
        "completed": "The job has completed, so it cannot be canceled, and it is billed",
    }.get(job.status, f"Sume has not canceled the job, which is {job.status} and may still bill")
    advice = "call wait() with this job id to get the result that you pay for"
    return APIError(_sentences(what, facts, advice), **facts)


def cancel_unconfirmed(job_id: str, request_id: str | None) -> SumeError:
    facts: dict[str, Any] = {"job_id": job_id, "request_id": request_id, "action": "retry_later"}
    what = "Sume's replies do not show whether the job is canceled, so it may still bill"
    return SumeError(_sentences(what, facts, "cancel it again, which is safe"), **facts)


def no_such_name(name: str, nearest: list[str]) -> SumeError:
    text = f"The journal has no name or job {printable(name)!r}."
    others = ", ".join(repr(printable(other)) for other in nearest)
    hint = f" The nearest: {others}." if nearest else ""
    return SumeError(text + hint, action="fix_input")


def file_is_gone(name: str, job_id: str) -> str:
    return (
        f"The file of {name!r} is gone, and every run gets the same job back. To buy it again, run"
        f" `sume-transport redo {job_id}`, or call redo() with that id."
    )


def redo_unnamed(job_id: str) -> SumeError:
    text = (
        f"Job {printable(job_id)} has no name, so there is nothing to drop. Once its id has reached"
        " the program, the same request buys another."
    )
    return SumeError(text, action="fix_input")


def redo_under_way(name: str) -> SumeError:
    text = f"A submit of {name!r} is under way. Let its program finish, or stop it, and redo again."
    return SumeError(text, action="retry_later")


# Set-up


def fleeting_journal(platform: str) -> str:
    return (
        f"On {platform} the default journal is lost with the container, and a restart may then buy"
        " a job twice. Set SUME_TRANSPORT_JOURNAL to a Postgres or Redis URL, or to a path on a"
        " lasting volume."
    )


def unprotected(place: str) -> str:
    return (
        f"A Sume API key was sent to {place}, which is not known as Sume, so protection is off"
        " there. If it is Sume, name it in base_url= or SUME_API_BASE_URL."
    )


def job_history(job: JobView, reply: Reply | None) -> dict[str, Any]:
    """A job's `events`, from a read of them, and whether it ever `started`."""
    fields = ("id", "type", "status", "message", "created_at")
    latest = reply.events[-MOST_EVENTS:] if reply else []
    events = [{name: printable(event.get(name) or "") for name in fields} for event in latest]
    started = bool(job.raw.get("started_at")) or any(e["type"] == "job.started" for e in events)
    return {"events": events, "started": started if events or "started_at" in job.raw else None}


def _classify(reply: Reply) -> tuple[type[APIError], Action]:
    if reply.out_of_funds:
        return InsufficientCredits, "top_up"
    if reply.code in QUEUE_FULL:
        return QueueFull, "retry_later"
    if reply.code in RATE_LIMITED or reply.status == 429:
        return RateLimited, "retry_later"
    if reply.code == "provider_capacity_exceeded":
        return ProviderCapacityExceeded, "retry_later"
    if reply.conflict:  # with no job named, the key's first request is still being served
        return IdempotencyConflict, "fix_input" if reply.named_job_id else "retry_later"
    if reply.code == "job_not_completed":
        return APIError, "poll_first"
    if reply.status in (401, 403):
        return APIError, "fix_auth"
    if reply.status in (400, 404, 413, 422):
        return APIError, "fix_input"
    passing = {"next_action": "retry_later"} if reply.status >= 500 or reply.status == 408 else {}
    return APIError, next_step(passing | {k: v for k, v in reply.error.items() if v != ""})


def _facts(error: Mapping[str, Any], *names: str) -> dict[str, Any]:
    facts: dict[str, Any] = {n: (text := as_text(error.get(n))) and printable(text) for n in names}
    retryable = error.get("retryable")
    return facts | {"retryable": retryable if isinstance(retryable, bool) else None}


def _sentences(what: str, facts: Mapping[str, Any], advice: str | None = None) -> str:
    labels = {"job_id": "job", "request_id": "request", "idempotency_key": "key"}
    ids = ", ".join(f"{label} {printable(facts[n])}" for n, label in labels.items() if facts.get(n))
    advice = advice or _ADVICE[facts["action"]]
    if facts.get("retry_after"):
        advice += f" (not within {facts['retry_after']:g} s)"
    return (
        f"{what.rstrip('.')}{f' ({ids})' if ids else ''}. Next step, {facts['action']}: {advice}."
    )
