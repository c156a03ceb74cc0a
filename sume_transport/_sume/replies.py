"""Sume's replies, read into the few facts that we act on."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any, NamedTuple

from .advice import Action, next_step
from .routes import Route
from .values import (
    as_amount,
    as_id,
    as_object,
    as_objects,
    as_text,
    as_time,
    holds_media,
    holds_polling_link,
    parse_retry_after,
)

RATE_LIMITED = ("rate_limited", "rate_limit_exceeded")
QUEUE_FULL = ("queue_full", "concurrency_limit_reached")
ENDINGS = ("completed", "failed", "canceled")

_WORDS_FOR_DONE = {"completed", "succeeded", "success", "done", "ok"}
_MAIN_KINDS = ("video", "audio", "image")
_STATUS_SPELLINGS = {"in_queue": "queued", "in_progress": "processing", "cancelled": "canceled"}


@dataclass(slots=True)
class JobView:
    """A job as one reply shows it. `id` is None for a result that came with no job."""

    id: str | None
    status: str
    raw: dict[str, Any] = field(default_factory=dict, repr=False)  # holds the prompt and links
    terminal: bool = field(default=False, repr=False)  # Sume has said that it will not change

    @property
    def artifacts(self) -> list[dict[str, Any]]:
        """The main one first, and the rest in Sume's order."""
        result = self.raw.get("result") or self.raw.get("payload") or self.raw
        listed = as_objects(as_object(result).get("artifacts"))
        if not listed:
            return []
        main = min(listed, key=_rank_as_main)
        return [main, *(artifact for artifact in listed if artifact is not main)]

    @property
    def ended(self) -> bool:
        if self.status in ("queued", "processing"):
            return False
        return self.terminal or self.status in ENDINGS

    def known_to_have_ended(self) -> "JobView":
        """For a job's record, which has no `terminal` of its own."""
        return replace(self, terminal=True)

    @property
    def created(self) -> float | None:
        return as_time(self.raw.get("created_at"))

    @property
    def failed(self) -> bool:
        return self.status == "failed"

    @property
    def tells_its_end(self) -> bool:
        """False where a reply gave the final status alone, with no result or reason."""
        return bool(self.raw.get("result") or self.error) or self.status == "canceled"

    @property
    def error(self) -> dict[str, Any]:
        return as_object(self.raw.get("error"))

    @property
    def action(self) -> Action:
        return next_step(self.error)

    @property
    def usage(self) -> dict[str, Any]:
        return as_object(self.raw.get("usage_summary"))

    @property
    def refunded(self) -> bool:
        """The charge is final, and nothing was kept."""
        nothing_kept = self.usage.get("status") == "refunded" or self._captured == 0
        return self.usage.get("final") is True and nothing_kept

    @property
    def charged(self) -> bool:
        """The charge is final, and something was kept."""
        kept = self.usage.get("status") == "captured" or bool(self._captured)
        return self.usage.get("final") is True and kept and not self.refunded

    @property
    def usd(self) -> Decimal | None:
        """What Sume has kept, or while that is not final, what it has reserved."""
        if self.refunded:
            return Decimal("0.00")
        return self._usd_of("captured" if self.charged else "reserved")

    @property
    def refunded_usd(self) -> Decimal | None:
        """What Sume gave back for a job that it refunded."""
        return self._usd_of("refunded") or self._usd_of("reserved")

    def _usd_of(self, step: str) -> Decimal | None:
        cents = as_amount(self.usage.get(f"{step}_usd_cents"))
        return None if cents is None else Decimal(f"{cents:.12g}").scaleb(-2)

    @property
    def _captured(self) -> float | None:
        """In credits if need be, for the cents are optional."""
        return as_amount(self.usage.get("captured_usd_cents"), self.usage.get("captured_credits"))


class Limits(NamedTuple):
    rate_limit: float | None
    rate_remaining: float | None
    rate_reset: float | None
    queue_places: float | None
    queue_remaining: float | None


class Reply:
    """One HTTP response. `body` is its JSON, if it had any; `response` is the client's object."""

    def __init__(
        self,
        route: Route,
        status: int,
        headers: Mapping[str, str],
        body: Any,
        *,
        response: Any = None,
        streaming: bool = False,
        not_sent: bool = False,
    ) -> None:
        self.status = status
        self.ok = 200 <= status < 300
        self.headers = headers
        self.body = body
        self.response = response
        self.streaming = streaming  # handed on unread: a transfer, or too large to inspect
        self.not_sent = not_sent  # our own refusal, in Sume's shape
        self.sent_sha256: str | None = None  # of an upload's bytes, if all of them were sent
        self.data = as_object(as_object(body).get("data"))
        self.error = {} if self.ok else as_object(as_object(body).get("error"))
        self.job = self._job_in_success(route) if self.ok else self._job_in_error(route)

    @property
    def legible(self) -> bool:
        """Sume's own answer, and not a blank or a gateway's page."""
        media = self.headers.get("content-type", "").startswith(("image/", "video/", "audio/"))
        if isinstance(self.body, dict):
            return not self.body.get("error") and isinstance(self.body.get("data", {}), dict | list)
        return media or self.streaming

    @property
    def is_result(self) -> bool:
        """Some routes answer with the finished media, as a link or inline, and no job.

        We do not know the shape of every route's reply, so any sign of unfinished work decides.
        """
        if not self.legible or (self.status == 202 and not self.replayed):
            return False
        levels = (as_object(self.body), self.data)
        if any("job" in level or level.get("terminal") is False for level in levels):
            return False
        statuses = {word.lower() for level in levels if (word := as_text(level.get("status")))}
        if not statuses <= _WORDS_FOR_DONE:
            return False
        # Beside a polling link, the media may only be the request's own input, echoed.
        if holds_polling_link(self.body) and "completed" not in statuses:
            return False
        return holds_media(self.body)

    @property
    def code(self) -> str | None:
        return as_text(self.error.get("code"))

    @property
    def details(self) -> dict[str, Any]:
        return as_object(self.error.get("details"))

    @property
    def request_id(self) -> str | None:
        # Not data.request_id: despite its name, that is the job id.
        return as_id(self.error.get("request_id"), self.headers.get("x-sume-request-id"))

    @property
    def replayed(self) -> bool:
        return self.data.get("idempotency_hit") is True

    @property
    def out_of_funds(self) -> bool:
        return self.status == 402 or self.code == "api_key_spend_limit_exceeded"

    @property
    def conflict(self) -> bool:
        return self.code == "idempotency_conflict"

    @property
    def not_found(self) -> bool:
        return self.status == 404 and self.code in ("not_found", "job_not_found")

    @property
    def named_job_id(self) -> str | None:
        return as_id(self.details.get("job_id"))

    @property
    def usd(self) -> Decimal | None:
        usd = as_object(self.data.get("usage")).get("usd")
        return None if usd is None or as_amount(usd) is None else Decimal(str(usd))

    @property
    def poll_after(self) -> float | None:
        return as_amount(
            self.data.get("next_poll_after_seconds"), self.headers.get("x-sume-poll-after")
        )

    @property
    def upload_url(self) -> str | None:
        return as_text(self.data.get("upload_url") or as_object(self.data.get("upload")).get("url"))

    @property
    def uploaded_link(self) -> str | None:
        """The link that a submit is to name, from a step of an upload."""
        return as_text(self.data.get("public_url") or as_object(self.data.get("asset")).get("url"))

    @property
    def asset_id(self) -> str | None:
        return as_text(as_object(self.data.get("asset")).get("id") or self.data.get("asset_id"))

    @property
    def events(self) -> list[dict[str, Any]]:
        return as_objects(self.data.get("events"))

    @property
    def listed_jobs(self) -> list[JobView]:
        return list(filter(None, map(_job, as_objects(self.data.get("jobs")))))

    @property
    def next_cursor(self) -> str | None:
        return as_text(self.data.get("next_cursor"))

    @property
    def limits(self) -> Limits:
        queue = as_object(self.data.get("generation_limits"))
        return Limits(
            as_amount(self.headers.get("ratelimit-limit")),
            as_amount(self.headers.get("ratelimit-remaining")),
            as_amount(self.headers.get("ratelimit-reset")),
            as_amount(queue.get("accepted_generation_jobs_limit")),
            as_amount(queue.get("queue_capacity_remaining")),
        )

    def retry_after(self, now: float) -> float | None:
        header = self.headers.get("retry-after", "")
        return as_amount(
            parse_retry_after(header, self.headers.get("date"), now),
            self.error.get("retry_after_seconds"),
            self.details.get("retry_after_seconds"),
        )

    def _job_in_success(self, route: Route) -> JobView | None:
        data = self.data
        raw = as_object(data.get("job"))
        status = data.get("sume_status") or data.get("status")
        terminal = data.get("terminal") is True
        if route.paid:
            alias = as_text(data.get("request_id")) or ""
            job_id = data.get("job_id") or (alias if alias.startswith("job_") else None)
            return _job(raw, job_id, status or "queued", terminal)
        if route.name == "result" and data:
            return _job(raw or data, route.job_id, "completed")
        if route.name == "events":
            types = (as_text(event.get("type")) or "" for event in reversed(self.events))
            status = next((t.removeprefix("job.") for t in types if t.startswith("job.")), None)
        return _job(raw, route.job_id, status, terminal) if route.job_id else None

    def _job_in_error(self, route: Route) -> JobView | None:
        raw = as_object(self.details.get("job"))
        if route.paid:
            # A refusal for funds or capacity may carry a "failed" job that never ran.
            refusal = self.out_of_funds or self.conflict or self.status == 429
            job = None if refusal or self.code in QUEUE_FULL else _job(raw)
            if job is None or not job.failed:
                return None
            return job if job.error else JobView(job.id, job.status, {**raw, "error": self.error})
        if self.code in ("job_failed", "job_canceled"):
            return _job(raw, route.job_id, self.code.removeprefix("job_"))
        if self.code == "job_not_completed":
            return _job(raw, route.job_id, self.details.get("status") or "processing")
        return None


class Received(Reply):
    """A reply that came over the wire."""

    protocol: str | None = None  # such as "1.1"
    too_large = False  # or for another reason not inspected, so it is not safe to read whole


class Lost(NamedTuple):
    """An attempt that ended in a transient network error."""

    error: Exception
    sent: bool  # False if it cannot have reached the server


Result = Reply | Lost


def _rank_as_main(artifact: dict[str, Any]) -> tuple[bool, int]:
    """Lowest is best. As in Sume's own clients, position counts for nothing until there is a tie.

    A by-product such as a poster has a `stage`. Among the rest a video leads, and sound comes
    before an image, which is then its cover.
    """
    content_type = as_text(artifact.get("content_type")) or ""
    kind = artifact.get("type") or content_type.partition("/")[0]
    rank = _MAIN_KINDS.index(kind) if kind in _MAIN_KINDS else len(_MAIN_KINDS)
    return bool(artifact.get("stage")), rank


def job_in_webhook(event: dict[str, Any]) -> JobView:
    """Its status is "unknown" unless the event says how a job ended."""
    job_id = as_id(event.get("job_id"))
    kind, _, word = (as_text(event.get("event")) or "").partition(".")
    status = _STATUS_SPELLINGS.get(word, word)
    is_ending = job_id and kind == "job" and status in ENDINGS
    return JobView(job_id, status if is_ending else "unknown", event)


def _job(
    raw: dict[str, Any], job_id: object = None, status: object = None, terminal: bool = False
) -> JobView | None:
    known_id = as_id(raw.get("id"), job_id)
    word = as_id(raw.get("status"), status, "unknown" if terminal else None)
    if known_id is None or word is None:
        return None
    word = word.lower()
    return JobView(known_id, _STATUS_SPELLINGS.get(word, word), raw, terminal)
