"""Sume's replies: read into the few facts that we act on, or written in its place.

A server may send anything, so nothing that reads a reply raises.
"""

import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from decimal import Decimal
from email.utils import parsedate_to_datetime
from typing import Any, Literal, NamedTuple

from .routes import ID, IMAGES, Route

# What to do about a failed job


Action = Literal[
    "fix_input",
    "fix_auth",
    "top_up",
    "retry_later",
    "retry_slowly",
    "poll_first",
    "read_events",
    "support",
    "stop",
]

WORTH_A_RETRY: frozenset[Action] = frozenset({"retry_later", "retry_slowly", "poll_first"})

FIXED_ON_THE_ACCOUNT: frozenset[Action] = frozenset({"top_up", "fix_auth"})

TIMEOUTS = ("generation_timeout", "worker_timeout")

BY_CATEGORY: dict[str, Action] = {
    "validation": "fix_input",
    "generation_rejected": "read_events",
    "auth": "fix_auth",
    "quota": "top_up",
    "queue": "retry_later",
    "generation_unavailable": "retry_later",
    "runtime_unavailable": "retry_slowly",
    "generation_timeout": "poll_first",
    "worker_timeout": "poll_first",
    "internal": "support",
}

_BY_NEXT_ACTION: dict[str, Action] = {
    "fix_input": "fix_input",
    "authenticate": "fix_auth",
    "add_funds": "top_up",
    "retry_later": "retry_later",
    "poll_status": "poll_first",
    "inspect_events": "read_events",
    "contact_support": "support",
}


def next_step(error: Mapping[str, Any] | None) -> Action:
    """Turn a job's `error` object into one word that says what to do.

    Args:
        error: As in a job's record, or `Job.error`. An unknown category, or None, gives "support".

    >>> next_step({"category": "quota"})
    'top_up'
    """
    error = error or {}
    if error.get("retryable") is False:
        return "stop"
    usual = BY_CATEGORY.get(_word(error.get("category")), "support")
    asked = _BY_NEXT_ACTION.get(_word(error.get("next_action")), usual)
    # Sume has one word for "retry"; the category says with how much care.
    return usual if asked == "retry_later" and usual in WORTH_A_RETRY else asked


def remedy(error: Mapping[str, Any]) -> Action:
    """What would mend the error, even if it must not be retried as things are."""
    return next_step({**error, "retryable": None})


def _word(value: object) -> str:
    return value if isinstance(value, str) else ""


# Jobs and replies

RATE_LIMITED = ("rate_limited", "rate_limit_exceeded")
QUEUE_FULL = ("queue_full", "concurrency_limit_reached")
BAD_ENDINGS = ("failed", "canceled")
ENDINGS = ("completed", *BAD_ENDINGS)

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
    def key(self) -> str | None:
        """The Idempotency-Key that it was bought with."""
        return as_text(self.raw.get("idempotency_key"))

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
    def charge(self) -> Literal["reserved", "captured", "refunded"]:
        """It is only reserved until Sume says that it is final, and whether anything was kept."""
        usage = self.usage
        if usage.get("final") is not True:
            return "reserved"
        # In credits if need be, for the cents are optional.
        kept = as_amount(usage.get("captured_usd_cents"), usage.get("captured_credits"))
        if usage.get("status") == "refunded" or kept == 0:
            return "refunded"
        return "captured" if kept or usage.get("status") == "captured" else "reserved"

    @property
    def refunded(self) -> bool:
        return self.charge == "refunded"

    @property
    def charged(self) -> bool:
        return self.charge == "captured"

    @property
    def usd(self) -> Decimal | None:
        """What Sume has kept, or while that is not final, what it has reserved."""
        charge = self.charge
        return Decimal("0.00") if charge == "refunded" else self._usd_of(charge)

    @property
    def refunded_usd(self) -> Decimal | None:
        """What Sume gave back for a job that it refunded."""
        return self._usd_of("refunded") or self._usd_of("reserved")

    def _usd_of(self, step: str) -> Decimal | None:
        cents = as_amount(self.usage.get(f"{step}_usd_cents"))
        return None if cents is None else Decimal(f"{cents:.12g}").scaleb(-2)


class Limits(NamedTuple):
    rate_limit: float | None
    rate_remaining: float | None
    rate_reset: float | None
    queue_places: float | None
    queue_remaining: float | None


class Reply:
    """One HTTP response. `body` is its JSON, if it had any; `response` is the client's object."""

    # Only a reply that came over the wire has other values for these.
    protocol: str | None = None  # such as "1.1"
    too_large = False  # or for another reason not inspected, so it is not safe to read whole
    sent_sha256: str | None = None  # of an upload's bytes, if all of them were sent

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
        if _holds_polling_link(self.body) and "completed" not in statuses:
            return False
        return _holds_media(self.body)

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
    def estimate(self) -> Decimal | None:
        usd = self.data.get("usd") if self.ok else None
        return None if as_amount(usd) is None else Decimal(str(usd))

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


# Answers that we give in Sume's place


PLACEHOLDER_ORIGIN = "https://dry-run.invalid"

_SUBMIT = Route("submit", repeatable=True)
_POLL_AFTER = 2  # seconds; the least that Sume asks for


def as_replayed(read: Reply, root: str, path: str) -> Reply:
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


# Single values


_LINKS = ("https://", "http://", "data:")
_POLLING_FIELD = re.compile(r"poll|status|cancel|events", re.IGNORECASE)
_API_LINK = re.compile(r"(https?://[^/]+)?(/api)?/v1/[^.?]*(\?.*)?")  # with no file's extension
_AMOUNT_TYPES = (str, int, float)
_LONGEST_PROSE = 1000


def parse_json(content: bytes) -> Any:
    try:
        return json.loads(content)
    except (ValueError, RecursionError):
        return None


def as_object(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def as_objects(value: object) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def as_text(value: object) -> str | None:
    return value if isinstance(value, str) and value else None


def as_id(*values: object) -> str | None:
    """The first value that is fit to be an id."""
    for value in values:
        if isinstance(value, str) and ID.fullmatch(value):
            return value
    return None


def as_amount(*values: object) -> float | None:
    """The first value that is a finite number from zero up, written as a number or as text."""
    for value in values:
        if isinstance(value, _AMOUNT_TYPES) and not isinstance(value, bool):
            try:
                amount = float(value)
            except (ValueError, OverflowError):
                continue
            if 0 <= amount < math.inf:
                return amount
    return None


def as_time(value: object) -> float | None:
    """Seconds since the epoch, from ISO 8601 text."""
    try:
        moment = datetime.fromisoformat(as_text(value) or "")
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError):
        return None


def _holds_media(value: object) -> bool:
    """Whether it has a link to a file, or text as long as only an encoded file would be."""
    return any(
        (text.startswith(_LINKS) or len(text) > _LONGEST_PROSE) and not _is_polling_link(name, text)
        for name, text in _texts(value)
    )


def _holds_polling_link(value: object) -> bool:
    """Whether it has a link at which to ask how the work is going."""
    return any(_is_polling_link(name, text) for name, text in _texts(value))


def _is_polling_link(name: str, text: str) -> bool:
    named_so = _POLLING_FIELD.search(name) and text.startswith(("https://", "http://", "/"))
    return bool(named_so or _API_LINK.fullmatch(text))


def _texts(value: object) -> Iterator[tuple[str, str]]:
    """Every string at any depth, with the name of the field that holds it."""
    pending: list[tuple[str, object]] = [("", value)]
    while pending:
        name, item = pending.pop()
        if isinstance(item, dict):
            pending += item.items()
        elif isinstance(item, list):
            pending += [(name, each) for each in item]
        elif isinstance(item, str):
            yield name, item


def parse_retry_after(value: str, date: str | None, now: float) -> float | None:
    """Seconds from a Retry-After header. A date counts from the server's own clock if given."""
    if value.isascii() and value.isdigit():
        return min(float(value), 1e18)  # too long to wait is not the same as no hint
    if (seconds := as_amount(value)) is not None:
        return seconds
    if (until := _timestamp(value)) is None:
        return None
    sent = _timestamp(date or "")
    return max(0.0, until - (now if sent is None else sent))


def _timestamp(http_date: str) -> float | None:
    try:
        moment = parsedate_to_datetime(http_date)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError, IndexError):
        words = http_date.split()
        beyond_9999 = "GMT" in words and any(len(w) > 4 and w.isdigit() for w in words)
        return 1e18 if beyond_9999 else None
