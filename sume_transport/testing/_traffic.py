"""What reaches the sandbox, and what it sends back."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ._content import Part
from ._shapes import Json
from .faults import Break

_CHUNK_BYTES = 64 * 1024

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
_PUBLIC = re.compile(r"POST /v1/open/estimate|GET /v1/open/catalog(/.+)?")
_KIND = re.compile("|".join(f"(?P<{kind}>{pattern})" for kind, pattern in KINDS.items()))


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
        """The body, less what differs between two encodings of the same content."""
        boundary = self.headers.get("content-type", "").partition("boundary=")[2]
        return self.body.replace(boundary.encode(), b"") if boundary else self.parsed()


@dataclass(frozen=True, slots=True)
class Exchange:
    """A reply that is due in `delay` seconds, unless the connection `breaks`."""

    request: Request
    status: int
    headers: dict[str, str]
    content: bytes | Part = field(repr=False)
    delay: float = 0.0
    breaks: Break | None = None

    @property
    def body(self) -> bytes:
        return b"".join(self.chunks())

    def chunks(self) -> Iterator[bytes]:
        """As much of the body as arrives, in constant memory."""
        content = b"" if self.request.method == "HEAD" else self.content
        size = len(content) // 2 if self.breaks == "mid_body" else len(content)
        for start in range(0, size, _CHUNK_BYTES):
            yield content[start : min(size, start + _CHUNK_BYTES)]


def is_upload(method: str, path: str) -> bool:
    """Whether the body may be too large to hold, and goes through an `Intake`."""
    return kind_of(method, path) == "upload"


def kind_of(method: str, path: str) -> str:
    match = _KIND.fullmatch(f"{method} {path}")
    return (match and match.lastgroup) or "other"


def fields_of(body: object) -> Json:
    return body if isinstance(body, dict) else {}
