"""Our exceptions.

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
from typing import Any

from .._redaction.text import printable, redact
from .._sume.advice import Action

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
