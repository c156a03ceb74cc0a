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


def not_sent(code: str, message: str, *, retry_after: float = 0, **details: Any) -> Reply:
    """The refusal that Sume would give, for a request that never left."""
    status = {"idempotency_conflict": 409, "job_unreadable": 502}.get(code, 429)
    headers = {"retry-after": str(math.ceil(retry_after))} if retry_after > 0 else {}
    error = {"code": code, "message": message, "details": {"not_sent": True, **details}}
    return Reply(_SUBMIT, status, headers, {"error": error}, not_sent=True)
