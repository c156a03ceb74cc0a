"""What the sandbox's replies look like."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, NamedTuple

from ._content import Generated, Part

if TYPE_CHECKING:
    from ._knobs import Knobs
    from ._ledger import Job

Json = dict[str, Any]

_CENTS_PER_CREDIT = 1.6
MEDIA_TYPES = {"mp4": "video/mp4", "png": "image/png", "jpg": "image/jpeg"}

# code: status, retryable, category, next_action
ERRORS = {
    "invalid_request": (400, False, "validation", "fix_input"),
    "media_unreadable": (400, False, "validation", "fix_input"),
    "concurrency_limit_reached": (400, True, "queue", "retry_later"),
    "unauthorized": (401, False, "auth", "authenticate"),
    "insufficient_credits": (402, False, "quota", "add_funds"),
    "insufficient_funds": (402, False, "quota", "add_funds"),
    "insufficient_scope": (403, False, "auth", "authenticate"),
    "api_key_spend_limit_exceeded": (403, False, "quota", "add_funds"),
    "not_found": (404, False, "validation", "fix_input"),
    "job_not_found": (404, False, "validation", "fix_input"),
    "model_not_found": (404, False, "validation", "fix_input"),
    "idempotency_conflict": (409, False, "validation", "fix_input"),
    "job_not_completed": (409, True, "queue", "poll_status"),
    "asset_not_uploaded": (409, False, "validation", "fix_input"),  # our name: Sume's is unknown
    "job_failed": (409, False, "provider", "inspect_events"),
    "job_canceled": (409, False, "validation", "inspect_events"),
    "job_generation_already_started": (409, False, "validation", "poll_status"),
    "job_not_cancelable": (409, False, "validation", "poll_status"),
    "rate_limited": (429, True, "rate_limit", "retry_later"),
    "rate_limit_exceeded": (429, True, "rate_limit", "retry_later"),
    "queue_full": (429, True, "queue", "retry_later"),
    "internal_error": (500, True, "internal", "retry_later"),
    "provider_submission_failed": (502, True, "provider", "retry_later"),
    "provider_capacity_exceeded": (503, True, "generation_unavailable", "retry_later"),
    "database_busy": (503, True, "runtime_unavailable", "retry_later"),
    "deploy_draining": (503, True, "runtime_unavailable", "retry_later"),
    "overloaded": (503, True, "runtime_unavailable", "retry_later"),
    "provider_not_configured": (503, False, "internal", "contact_support"),
}

# category: retryable, next_action. Only the input's own faults are marked as not retryable.
_FAILURES = {
    "validation": (False, "fix_input"),
    "generation_rejected": (False, "inspect_events"),
    "auth": (None, "authenticate"),
    "quota": (None, "add_funds"),
    "queue": (True, "retry_later"),
    "generation_unavailable": (True, "retry_later"),
    "runtime_unavailable": (True, "retry_later"),
    "generation_timeout": (True, "poll_status"),
    "worker_timeout": (True, "poll_status"),
    "internal": (None, "contact_support"),
}

_STATUS_SPELLINGS = {"queued": "IN_QUEUE", "processing": "IN_PROGRESS"}
_NEXT_ACTIONS = {"queued": "poll_status", "processing": "poll_status", "completed": "fetch_result"}


@dataclass(frozen=True, slots=True)
class Answer:
    """A reply before it is encoded."""

    status: int
    body: Json | bytes | Part
    headers: dict[str, str] = field(default_factory=dict)
    delay: float = 0.0

    @property
    def error(self) -> Json:
        return self.body.get("error", {}) if isinstance(self.body, dict) else {}


class View(NamedTuple):
    """The origins and settings that one reply is written with."""

    api: str
    media: str
    storage: str
    knobs: Knobs


def ok(data: Json) -> Answer:
    return Answer(200, {"data": data})


def error(code: str, retry_after: float | None = None, **fields: Any) -> Answer:
    status, retryable, category, next_action = ERRORS[code]
    body = failure(category) | {
        "code": code,
        "message": f"The sandbox refused the request: {code.replace('_', ' ')}.",
        "stage": "admission",
        "retryable": retryable,
        "retry_after_seconds": retry_after,
        "public_reason": code,
        "next_action": next_action,
    }
    headers = {} if retry_after is None else {"retry-after": str(retry_after)}
    return Answer(status, {"error": body | fields}, headers)


def invalid(path: str, message: str) -> Answer:
    return error("invalid_request", details={"errors": [{"path": path, "message": message}]})


def storage_error(status: int, code: str, message: str) -> Answer:
    body = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
    return Answer(status, body.encode(), {"content-type": "application/xml"})


def failure(category: str) -> Json:
    retryable, next_action = _FAILURES.get(category, (None, None))
    return {
        "category": category,
        "stage": "generation",
        "retryable": retryable,
        "retry_after_seconds": None,
        "public_reason": category,
        "next_action": next_action,
    }


def submitted(job: Job, view: View, *, replayed: bool) -> Json:
    common: Json = {"idempotency_hit": replayed}
    if view.knobs.readings.replay_has_usage or not replayed:
        common["usage"] = {"credits": _credits(job), "usd": str(job.usd)}
    if job.inline:
        return common | _result(job, view)
    url = f"{view.api}/v1/jobs/{job.id}"
    return {
        "request_id": job.id,
        "job": record(job, view) | {"usage_summary": None},
        **{f"{part}_url": f"{url}/{part}" for part in ("status", "result", "events", "cancel")},
        **_progress(job, view),
        **common,
        "sync": None,
    }


def record(job: Job, view: View) -> Json:
    return {
        "id": job.id,
        "type": job.type,
        "status": job.status,
        "model": job.model,
        "idempotency_key": job.key,
        "communication_mode": job.mode,
        "created_at": _time(job, job.created_at),
        "updated_at": _updated_at(job),
        "started_at": _time(job, job.started_at),
        "completed_at": None if job.status == "canceled" else _time(job, job.ended_at),
        "canceled_at": _time(job, job.ended_at) if job.status == "canceled" else None,
        "auth_source": "api_key",
        "result": _result(job, view) if job.status == "completed" else None,
        "error": _error_of(job),
        "usage_summary": _usage_summary(job, view),
        "webhook_delivery": None,
        "input": job.input,
    }


def row(job: Job, view: View) -> Json:
    """A job as the list shows it."""
    shown = record(job, view)
    if not view.knobs.readings.list_has_usage:
        del shown["usage_summary"]
    return shown


def status(job: Job, view: View) -> Answer:
    data = {
        "job_id": job.id,
        "sume_status": job.status,
        "status": _STATUS_SPELLINGS.get(job.status, job.status.upper()),
        "queue_position": 1 if job.status == "queued" else None,
        **_progress(job, view),
        **({"job": record(job, view)} if view.knobs.readings.status_has_job else {}),
    }
    headers = {} if job.ended else {"x-sume-poll-after": str(view.knobs.poll_after)}
    return Answer(200, {"data": data}, headers)


def result(job: Job, view: View) -> Answer:
    if job.status == "completed":
        return ok({"job_id": job.id, "result": _result(job, view)})
    code = f"job_{job.status}" if job.ended else "job_not_completed"
    return error(code, details={"job_id": job.id, "status": job.status})


def events(job: Job) -> Json:
    steps = [
        ("job.created", "queued", job.created_at),
        ("job.queued", "queued", job.created_at),
        ("job.started", "processing", job.started_at),
        ("generation.submitted", "processing", job.started_at),
        (f"job.{job.status}", job.status, job.ended_at),
        *(("webhook.delivery", job.status, at) for at in job.deliveries),
    ]
    timeline = [
        {"id": f"evt_{n}", "type": name, "status": state, "message": name, "created_at": time}
        for n, (name, state, at) in enumerate(steps)
        if (time := _time(job, at))
    ]
    return {"job_id": job.id, "events": timeline}


def webhook(job: Job) -> Json:
    completed = job.status == "completed"
    return {
        "event": f"job.{job.status}",
        "request_id": job.id,
        "job_id": job.id,
        "status": "OK" if completed else "ERROR",
        "payload": {"artifacts": _result(job, job.view)["artifacts"]} if completed else None,
        "error": _error_of(job),
    }


def generation_limits(places: int, queued: int, processing: int) -> Json:
    return {
        "accepted_generation_jobs_limit": places,
        "active_generation_jobs": processing,
        "queued_generation_jobs": queued,
        "accepted_generation_jobs": queued + processing,
        "queue_capacity_remaining": max(0, places - queued - processing),
    }


def media_kind(name: str) -> str:
    return "image" if "image" in name and "video" not in name else "video"


def timestamp(seconds: float) -> str:
    moment = datetime.fromtimestamp(seconds, UTC)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _progress(job: Job, view: View) -> Json:
    poll_after = None if job.ended else view.knobs.poll_after
    return {
        "cancelable": job.status == "queued",
        "next_action": _NEXT_ACTIONS.get(job.status),
        "next_poll_after_seconds": poll_after,
        "recommended_poll_interval_seconds": poll_after,
        "retry_after_seconds": None,
        "result_ready": job.status == "completed",
        "terminal": job.ended,
    }


def _error_of(job: Job) -> Json | None:
    if job.status == "canceled":  # it may carry an error, which misleads whoever skips the status
        return failure("internal")
    return job.failure if job.status == "failed" else None


def _result(job: Job, view: View) -> Json:
    if media_kind(job.path) == "image":
        return {"artifacts": [_artifact(job.artifact_id, "image.png", view)]}
    video = _artifact(job.artifact_id, "video.mp4", view)
    poster = _artifact(job.poster_id, "poster-00.jpg", view) | {"stage": "poster"}
    return {"artifacts": [video, poster], "poster_url": poster["url"]}


def _artifact(artifact_id: str, filename: str, view: View) -> Json:
    content_type = MEDIA_TYPES[filename.partition(".")[2]]
    return {
        "id": artifact_id,
        "type": content_type.partition("/")[0],
        "url": f"{view.media}/artifacts/{artifact_id}/{filename}",
        "content_type": content_type,
        "public_artifact_id": artifact_id,
        "visibility": "public_by_link",
        "size_bytes": view.knobs.media_bytes,
        "checksum_sha256": Generated(artifact_id, view.knobs.media_bytes).sha256,
        **dict.fromkeys(("width", "height", "duration_ms")),
    }


def _usage_summary(job: Job, view: View) -> Json:
    summary: Json = {
        "status": job.charge,
        "final": job.charge != "reserved",
        "updated_at": _updated_at(job),
    }
    for step in ("reserved", "captured", "refunded", "released"):
        taken = step in ("reserved", job.charge) or (step == "released" and job.refunded)
        summary[f"{step}_credits"] = _credits(job) * taken
        if view.knobs.readings.usage_has_cents:
            summary[f"{step}_usd_cents"] = _cents(job) * taken
    return summary


def _cents(job: Job) -> int:
    return int(job.usd * 100)


def _credits(job: Job) -> int:
    return math.ceil(_cents(job) / _CENTS_PER_CREDIT)


def _updated_at(job: Job) -> str | None:
    return _time(job, job.ended_at or job.started_at or job.created_at)


def _time(job: Job, monotonic: float | None) -> str | None:
    return None if monotonic is None else timestamp(job.epoch + monotonic)
