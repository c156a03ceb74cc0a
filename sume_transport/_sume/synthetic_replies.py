"""Replies in Sume's shape, for answers that we give in its place."""

import math
from decimal import Decimal
from typing import Any

from .replies import JobView, Reply
from .routes import IMAGES, Route

PLACEHOLDER_ORIGIN = "https://dry-run.invalid"

_SUBMIT = Route("submit", repeatable=True)
_POLL_AFTER = 2  # seconds; the least that Sume asks for


def replay(read: Reply, root: str, path: str) -> Reply:
    """A read of a job, as the reply to the submit that made it, which was sent to `path`."""
    assert read.job and read.job.id
    job, url = read.job, f"{root}/v1/jobs/{read.job.id}"
    poll_after = None if job.ended else _POLL_AFTER
    data: dict[str, Any] = {
        "request_id": job.id,
        "job": {**job.raw, "id": job.id, "status": job.status},
        **{f"{name}_url": f"{url}/{name}" for name in ("status", "result", "events", "cancel")},
        "cancelable": job.status == "queued",
        "next_action": _next_action(job),
        "next_poll_after_seconds": poll_after,
        "recommended_poll_interval_seconds": poll_after,
        "retry_after_seconds": job.error.get("retry_after_seconds"),
        "result_ready": job.status == "completed",
        "terminal": job.ended,
        "idempotency_hit": True,
        "sync": None,
    }
    credits, cents = job.usage.get("reserved_credits"), job.usage.get("reserved_usd_cents")
    if isinstance(cents, int):
        data["usage"] = {"credits": credits, "usd": str(Decimal(cents).scaleb(-2))}
    headers = {"x-sume-request-id": read.request_id} if read.request_id else {}
    # Callers go by the status: 202 says "poll". On /v1/images, 200 says "an image, and no job".
    status = 200 if job.ended and path != IMAGES else 202
    return Reply(_SUBMIT, status, headers, {"data": data})


def placeholder(job_id: str, path: str, usd: Decimal | None) -> Reply:
    """For a job that a dry run would buy. Its link is new to the journal, and leads nowhere."""
    kind, name = ("image", "image.png") if "image" in path else ("video", "video.mp4")
    artifact = {"type": kind, "url": f"{PLACEHOLDER_ORIGIN}/{job_id}/{name}"}
    job = {"id": job_id, "status": "completed", "result": {"artifacts": [artifact]}}
    usage = {} if usd is None else {"usage": {"usd": str(usd)}}
    return Reply(_SUBMIT, 200, {}, {"data": {"job": job, "terminal": True, **usage}})


def placeholder_id(digest: str) -> str:
    return f"dry_run_{digest}"


def over_budget(message: str) -> Reply:
    reply = _refusal(402, "budget_exceeded", message, {})
    reply.error["retryable"] = False
    return reply


def conflict(job_id: str | None) -> Reply:
    message = "This key has a job, made by a request with another body"
    return _refusal(409, "idempotency_conflict", message, {}, job_id=job_id)


def unreadable_job() -> Reply:
    """It does not name the job, which stays open to the next identical submit."""
    message = "This key has a job, and Sume's record of it could not be read"
    return _refusal(502, "job_unreadable", message, {})


def gave_up(code: str, message: str, retry_after: float = 0) -> Reply:
    """For a request whose turn did not come in time."""
    headers = {"retry-after": str(math.ceil(retry_after))} if retry_after > 0 else {}
    return _refusal(409 if code == "idempotency_conflict" else 429, code, message, headers)


def _next_action(job: JobView) -> object:
    if job.status == "completed":
        return "fetch_result"
    return job.error.get("next_action") if job.ended else "poll_status"


def _refusal(
    status: int, code: str, message: str, headers: dict[str, str], **details: Any
) -> Reply:
    error = {"code": code, "message": message, "details": {"not_sent": True, **details}}
    return Reply(_SUBMIT, status, headers, {"error": error}, not_sent=True)
