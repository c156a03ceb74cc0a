"""What reaches the sandbox, and what it sends back: requests, answers and Sume's error bodies.

The sandbox reads requests here, with no route table or parser of the library's. So a mistake in the
library cannot hide behind the same mistake in the sandbox.
"""

import functools
import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal, Self

Json = dict[str, Any]
Break = Literal["connect", "before_reply", "mid_body"]

CHUNK_BYTES = 64 * 1024
_MOST_KEPT_BYTES = 16 << 20  # of one upload
_PERIOD = 65_521  # bytes; a prime, so that a file resumed at the wrong offset comes out wrong

# Matched against "METHOD /path"; the first match decides.
KINDS = {
    "job": r"GET /v1/jobs/[^/]+",
    "status": r"GET /v1/jobs/[^/]+/status",
    "result": r"GET /v1/jobs/[^/]+/result",
    "events": r"GET /v1/jobs/[^/]+/events",
    "list": r"GET /v1/jobs",
    "cancel": r"POST /v1/jobs/[^/]+/cancel",
    "upload": r"PUT /(?!v1/).*|POST /v1/files/upload",
    "download": r"(GET|HEAD) /(artifacts/artf_|assets/asset_).+",
    "other": r"POST /v1/(open/estimate|generation/admission-preview|workspaces/select"
    r"|files/generate-upload-url|assets(/upload-url|/[^/]+/complete)?"
    r"|webhooks(/.*)?|jobs/[^/]+/webhook/redeliver)",
    "submit": r"POST /v1/.+",
}

_KIND = re.compile("|".join(f"(?P<{kind}>{pattern})" for kind, pattern in KINDS.items()))
_PUBLIC = re.compile(r"POST /v1/open/estimate|GET /v1/open/catalog(/.+)?")

# Sume's refusals. code: status, retryable, category, next_action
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

# How a job can fail. category: retryable, next_action.
# Only the input's own faults are marked as not retryable.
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


# Requests


@dataclass(slots=True)
class Request:
    """A request that the sandbox saw, and how it was answered."""

    method: str
    origin: str
    path: str
    query: dict[str, str] = field(repr=False)
    headers: dict[str, str] = field(repr=False)
    body: bytes = field(repr=False)  # empty for an upload
    size: int
    at: float
    kind: str
    account: str = field(default="", repr=False)  # that its credential belongs to
    status: int | None = None
    retry_after: float | None = None

    @property
    def key(self) -> str | None:
        return self.headers.get("idempotency-key")

    @property
    def job_id(self) -> str:
        """The id in a path under /v1/jobs."""
        return self.path.split("/")[3]

    @property
    def for_api(self) -> bool:
        return self.path.startswith("/v1/")

    @property
    def is_public(self) -> bool:
        """Whether its route needs no credential."""
        return bool(_PUBLIC.fullmatch(f"{self.method} {self.path}"))

    @property
    def reads(self) -> bool:
        return self.method in ("GET", "HEAD")

    @property
    def credential(self) -> str | None:
        """None unless there is exactly one."""
        scheme, _, token = self.headers.get("authorization", "").partition(" ")
        bearer = token.strip() if scheme.lower() == "bearer" else None
        api_key = self.headers.get("x-api-key")
        return None if bearer and api_key else bearer or api_key or None

    def parsed(self) -> Any:
        try:
            return json.loads(self.body)
        except (ValueError, RecursionError):
            return self.body

    def meaning(self) -> Any:
        """The body in a form that is equal for two encodings of the same content."""
        boundary = self.headers.get("content-type", "").partition("boundary=")[2]
        return self.body.replace(boundary.encode(), b"") if boundary else self.parsed()


class Intake:
    """An upload as it streams in: all of it is hashed, and it is kept only if it is small."""

    def __init__(self, headers: Mapping[str, str]) -> None:
        self._size = 0
        self._hash = hashlib.sha256()
        declared = headers.get("content-length", "")
        too_large = declared.isdecimal() and int(declared) > _MOST_KEPT_BYTES
        self._chunks: list[bytes] | None = None if too_large else []

    @classmethod
    def of(cls, headers: Mapping[str, str], chunks: Iterable[bytes]) -> Self:
        intake = cls(headers)
        for chunk in chunks:
            intake.write(chunk)
        return intake

    def __len__(self) -> int:
        return self._size

    def write(self, chunk: bytes) -> None:
        self._size += len(chunk)
        self._hash.update(chunk)
        if self._size > _MOST_KEPT_BYTES:
            self._chunks = None
        if self._chunks is not None:
            self._chunks.append(bytes(chunk))

    @property
    def sha256(self) -> str:
        return self._hash.hexdigest()

    @property
    def content(self) -> bytes | None:
        return None if self._chunks is None else b"".join(self._chunks)


def is_upload(method: str, path: str) -> bool:
    """Whether the body may be too large to hold, and goes through an `Intake`."""
    return kind_of(method, path) == "upload"


def kind_of(method: str, path: str) -> str:
    match = _KIND.fullmatch(f"{method} {path}")
    return (match and match.lastgroup) or "other"


def fields_of(body: object) -> Json:
    return body if isinstance(body, dict) else {}


# Replies


@dataclass(frozen=True, slots=True)
class Generated:
    """A file whose bytes follow from a seed, so that it can have any size and take no memory.

    Like `bytes`, it has a length and can be sliced. Only `bytes(file)` makes its content.
    """

    seed: str
    size: int  # of the whole file
    span: range  # the part of it that this is

    def __len__(self) -> int:
        return len(self.span)

    def __getitem__(self, part: slice) -> "Generated":
        return Generated(self.seed, self.size, self.span[part])

    def __bytes__(self) -> bytes:
        start = self.span.start % _PERIOD
        end = start + len(self)
        return (_pattern(self.seed, self.size) * (end // _PERIOD + 1))[start:end]


@functools.lru_cache(32)
def _pattern(seed: str, size: int) -> bytes:
    return hashlib.shake_128(seed.encode()).digest(min(size, _PERIOD))


@dataclass(frozen=True, slots=True)
class Answer:
    """A reply before it is encoded."""

    status: int
    body: Json | bytes | Generated
    headers: dict[str, str] = field(default_factory=dict)
    delay: float = 0.0

    @property
    def error(self) -> Json:
        return self.body.get("error", {}) if isinstance(self.body, dict) else {}


@dataclass(frozen=True, slots=True)
class Exchange:
    """A reply that is due in `delay` seconds, unless the connection `breaks`."""

    request: Request
    status: int
    headers: dict[str, str]
    content: bytes | Generated = field(repr=False)
    delay: float = 0.0
    breaks: Break | None = None

    @property
    def body(self) -> bytes:
        return b"".join(self.chunks())

    def chunks(self) -> Iterator[bytes]:
        """As much of the body as arrives, in constant memory."""
        content = b"" if self.request.method == "HEAD" else self.content
        size = len(content) // 2 if self.breaks == "mid_body" else len(content)
        for start in range(0, size, CHUNK_BYTES):
            yield bytes(content[start : min(size, start + CHUNK_BYTES)])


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


def timestamp(seconds: float) -> str:
    moment = datetime.fromtimestamp(seconds, UTC)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")
