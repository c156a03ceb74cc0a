"""Replies in Sume's shape, for answers that we give in its place."""

import math
from typing import Any

from .replies import Reply
from .routes import Route

_SUBMIT = Route("submit", repeatable=True)
_POLL_AFTER = 2  # seconds; the least that Sume asks for


def replay(read: Reply, root: str) -> Reply:
    """A read of a job, as the reply to the submit that made it."""
    assert read.job and read.job.id
    job, url = read.job, f"{root}/v1/jobs/{read.job.id}"
    data = {
        "request_id": job.id,
        "job": {**job.raw, "id": job.id, "status": job.status},
        **{f"{name}_url": f"{url}/{name}" for name in ("status", "result", "events", "cancel")},
        "next_poll_after_seconds": None if job.ended else _POLL_AFTER,
        "result_ready": job.status == "completed",
        "terminal": job.ended,
        "idempotency_hit": True,
    }
    headers = {"x-sume-request-id": read.request_id} if read.request_id else {}
    return Reply(_SUBMIT, 200, headers, {"data": data})


def conflict(job_id: str | None) -> Reply:
    message = "This key has a job, made by a request with another body"
    return _refusal(409, "idempotency_conflict", message, {}, job_id=job_id)


def unreadable_job(job_id: str | None) -> Reply:
    message = "This key has a job, and Sume's record of it could not be read"
    return _refusal(502, "job_unreadable", message, {}, job_id=job_id)


def gave_up(code: str, message: str, retry_after: float = 0) -> Reply:
    """For a request whose turn did not come in time."""
    headers = {"retry-after": str(math.ceil(retry_after))} if retry_after > 0 else {}
    return _refusal(409 if code == "idempotency_conflict" else 429, code, message, headers)


def _refusal(
    status: int, code: str, message: str, headers: dict[str, str], **details: Any
) -> Reply:
    error = {"code": code, "message": message, "details": {"not_sent": True, **details}}
    return Reply(_SUBMIT, status, headers, {"error": error}, not_sent=True)
