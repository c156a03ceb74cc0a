"""A model of Sume that keeps a ledger of what it charged. It never blocks and does no I/O.

It shares no route table or parser with the library, so that a mistake there shows up here.
"""

import heapq
import itertools
import json
import math
import random
import re
import threading
import uuid
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import KW_ONLY, dataclass, field, replace
from types import ModuleType
from typing import Any, ClassVar, Literal, NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

import httpx

from .._rules import process
from .._rules.clock import Clock
from . import _in_process, _loopback, _shapes
from ._shapes import PRICE_USD, Answer, Json, View
from .faults import Break, Fault

_API = "https://api.sume.com"
_MEDIA = "https://media.sume.com"
_STORAGE = "https://sandbox.r2.cloudflarestorage.com"

_SYNC_SECONDS = 30.0
_READS_PER_WRITE = 40
_AMPLE_QUEUE = 1_000_000
_CHUNK_BYTES = 64 * 1024

# Matched against "METHOD /path"; the first match decides.
_KINDS = {
    "job": r"GET /v1/jobs/[^/]+",
    "status": r"GET /v1/jobs/[^/]+/status",
    "result": r"GET /v1/jobs/[^/]+/result",
    "events": r"GET /v1/jobs/[^/]+/events",
    "list": r"GET /v1/jobs",
    "cancel": r"POST /v1/jobs/[^/]+/cancel",
    "upload": r"PUT /(?!v1/).*|POST /v1/files/upload",
    "download": r"(GET|HEAD) /(artifacts/artf_|assets/asset_).+",
    "other": r"POST /v1/(open/estimate|files/generate-upload-url|assets/(upload-url|[^/]+/complete)"
    r"|generation/admission-preview|webhooks(/.*)?|jobs/[^/]+/webhook/redeliver)",
    "submit": r"POST /v1/.+",
}
_KIND = re.compile("|".join(f"(?P<{kind}>{pattern})" for kind, pattern in _KINDS.items()))
_KNOWN_TO_DEDUPE = re.compile(r"/v1/((image|video)-router/generate|sume/remix.*|models/.+/runs)")
_OUT_OF_FUNDS = ("insufficient_credits", "insufficient_funds", "api_key_spend_limit_exceeded")
_VALID_KEY = re.compile(r"[ -~]{1,255}")


@dataclass(frozen=True)
class Readings:
    """What Sume does not document. Each default is the likeliest reading."""

    failed_key_reruns: bool = False  # a failed job's key runs a new job, not a replay
    remembers_402: bool = True  # a key keeps its 402, or its spend-limit 403
    compares_bytes: bool = False  # bodies conflict by their bytes, not by their parsed content
    dedupes_all_routes: bool = True  # False: only the routes known to honour the key do
    overlap: Literal["replay", "conflict", "duplicate"] = "replay"  # a key still being served
    key_lifetime: float = math.inf  # seconds
    key_scope: Literal["account", "credential", "route"] = "account"
    status_has_job: bool = False  # /status carries data.job
    replay_status: int = 200
    refunds: bool = True  # False: a failed or canceled job stays captured


@dataclass(slots=True)
class Request:
    """A request that the sandbox saw, and how it was answered."""

    method: str
    path: str
    query: dict[str, str] = field(repr=False)
    headers: dict[str, str] = field(repr=False)
    body: bytes = field(repr=False)  # empty for an upload
    size: int
    at: float
    kind: str
    status: int | None = None
    retry_after: float | None = None

    @property
    def key(self) -> str | None:
        return self.headers.get("idempotency-key")

    @property
    def for_api(self) -> bool:
        return self.path.startswith("/v1/")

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


@dataclass(slots=True)
class Job:
    """An entry in the ledger. Its times are monotonic; adding `epoch` gives the time of day."""

    id: str
    key: str | None
    path: str
    body: Any = field(repr=False)
    artifact_id: str = field(repr=False)
    epoch: float = field(repr=False)
    created_at: float
    due_at: float
    started_at: float | None = None
    ended_at: float | None = None
    status: str = "queued"
    charge: Literal["reserved", "captured", "refunded"] = "reserved"
    failure: Json | None = None
    recovers_after: float | None = None

    @property
    def refunded(self) -> bool:
        return self.charge == "refunded"

    @property
    def ended(self) -> bool:
        return self.ended_at is not None

    @property
    def outcome(self) -> str:
        return "failed" if self.failure else "completed"

    @property
    def inline(self) -> bool:
        """The reply is the result: this is charged for, but there is no job to read."""
        return self.path == "/v1/images"

    @property
    def input(self) -> Json:
        return _fields(self.body)

    @property
    def mode(self) -> Any:
        return self.input.get("mode", "webhook" if self.input.get("webhook_url") else "async")


@dataclass(frozen=True, slots=True)
class Exchange:
    """A reply that is due in `delay` seconds, unless the connection `breaks`."""

    request: Request
    status: int
    headers: dict[str, str]
    content: bytes | int = field(repr=False)  # a number stands for so many zero bytes
    delay: float = 0.0
    breaks: Break | None = None

    @property
    def body(self) -> bytes:
        return b"".join(self.chunks())

    def chunks(self) -> Iterator[bytes]:
        """As much of the body as arrives, in constant memory."""
        content = b"" if self.request.method == "HEAD" else self.content
        size = _size(content) // 2 if self.breaks == "mid_body" else _size(content)
        for start in range(0, size, _CHUNK_BYTES):
            stop = min(size, start + _CHUNK_BYTES)
            yield bytes(stop - start) if isinstance(content, int) else content[start:stop]


class _KeyUse(NamedTuple):
    request: Request
    outcome: Job | Answer
    served_at: float


class _Failure(NamedTuple):
    error: Json
    at_once: bool
    recovers_after: float | None


@dataclass(slots=True)
class _Window:
    ends_at: float
    used: int = 0


@dataclass(eq=False, repr=False)
class Sandbox:
    """A local Sume. Every argument is also an attribute, which a test may change at any time.

    >>> sandbox = Sandbox()
    >>> sandbox.client().post("/v1/video-router/generate", json={"prompt": "a fox"}).status_code
    202
    >>> sandbox.charges
    1
    """

    API_KEY: ClassVar[str] = "_".join(("sume", "live", "sandbox" * 4))

    _: KW_ONLY
    job_seconds: float = 0.0  # queued for the first third; math.inf is queued until `finish`
    latency: float = 0.0  # seconds from making a job to replying
    queue_places: int | None = None  # unfinished jobs allowed
    queue_retry_after: float = 30
    rate_limit: int | None = None  # writes a window, for each credential
    rate_window: float = 60.0
    limit_headers: bool = True  # whether replies tell of the rate limit and the queue
    balance_usd: float | None = None  # None is unlimited
    poll_after: float = 2
    media_bytes: int = 1024  # the size of a download
    readings: Readings = field(default_factory=Readings)
    clock: Clock | None = None  # None follows the library's own

    def __post_init__(self) -> None:
        self.requests: list[Request] = []
        self._lock = threading.Lock()
        self._random = random.Random(0)
        self._ledger: list[Job] = []
        self._jobs: dict[str, Job] = {}
        self._listed: list[Job] = []
        self._statuses: Counter[str] = Counter()
        self._agenda: list[tuple[float, int, Job, str, str]] = []  # a heap of status changes
        self._order = itertools.count()
        self._keys: dict[tuple[str | None, str], _KeyUse] = {}
        self._windows: dict[tuple[str | None, bool], _Window] = {}
        self._failures: deque[_Failure] = deque()
        self._scripts: dict[str, deque[Fault]] = {on: deque() for on in (*_KINDS, "read", "any")}
        self._outage: Fault | None = None

    # What happened

    @property
    def ledger(self) -> list[Job]:
        """Every job made, oldest first."""
        with self._present():
            return list(self._ledger)

    @property
    def charges(self) -> int:
        """How many jobs were made and not refunded."""
        return sum(not job.refunded for job in self.ledger)

    @property
    def submits(self) -> list[Request]:
        return [request for request in self.requests if request.kind == "submit"]

    # What happens next

    def play(self, *faults: Fault, on: str = "submit") -> None:
        """Give one fault each to the next requests of a kind, or of "read" or "any"."""
        if on not in self._scripts:
            raise ValueError(f"on must be one of {', '.join(self._scripts)}, not {on!r}")
        self._scripts[on].extend(faults)

    def outage(self, fault: Fault | None) -> None:
        """Give every request this fault, until `outage(None)`."""
        self._outage = fault

    def fail_next(
        self,
        category: str,
        /,
        *,
        at_once: bool = False,
        recovers_after: float | None = None,
        **error_fields: Any,
    ) -> None:
        """Make the next new job fail: `at_once`, it never starts and its submit shows the failure.

        With `recovers_after` its charge stays open, and it is completed so many seconds later.
        """
        error = _shapes.failure(category) | error_fields
        self._failures.append(_Failure(error, at_once, recovers_after))

    def finish(self, job_id: str | None = None) -> None:
        """End one unfinished job now, or all of them."""
        with self._present() as now:
            for job in self._ledger if job_id is None else [self._jobs[job_id]]:
                if not job.ended:
                    if job.status == "queued":
                        self._move(job, "processing", now)
                    self._move(job, job.outcome, now)

    def top_up(self, usd: float) -> None:
        with self._present():
            self._credit(usd)

    # Ways in

    def transport(self, library: ModuleType = httpx) -> Any:
        """An in-process transport for the sync and async clients of httpx, or of a fork of it."""
        return _in_process.transport(self, library)

    def client(self, **kwargs: Any) -> httpx.Client:
        """A plain httpx client that reaches the sandbox in process."""
        return httpx.Client(**self._client_arguments(kwargs))

    def async_client(self, **kwargs: Any) -> httpx.AsyncClient:
        return httpx.AsyncClient(**self._client_arguments(kwargs))

    def serve(self, port: int = 0) -> AbstractContextManager[str]:
        """Listen on 127.0.0.1 for the length of a `with` block, which gets the URL."""
        return _loopback.serve(self, port)

    def begin(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str],
        body: bytes | int = b"",
        *,
        hosts_media: bool = False,
    ) -> Exchange:
        """Carry out a request now, and return the reply for the caller to deliver when it is due.

        An upload's size may stand in for its body. With `hosts_media`, links stay on this origin.
        """
        parts = urlsplit(url)
        origin = f"{parts.scheme}://{parts.netloc}"
        media, storage = (origin, origin) if hosts_media else (_MEDIA, _STORAGE)
        view = View(origin, media, storage, self.poll_after, self.media_bytes)
        kind = _kind(method, parts.path)
        query = dict(parse_qsl(parts.query))
        headers = {name.lower(): value for name, value in headers.items()}
        kept = b"" if kind == "upload" or isinstance(body, int) else body
        with self._present() as now:
            request = Request(method, parts.path, query, headers, kept, _size(body), now, kind)
            if (method, parts.path) == ("GET", "/sandbox/ledger"):
                return self._exchange(request, self._statement(), Fault())
            self.requests.append(request)
            fault = self._outage or self._scripted(request)
            answer = self._answer(request, view) if fault.carried_out else Answer(0, b"")
            if fault.answer:
                answer = replace(fault.answer, delay=answer.delay)
                self._remember_refusal(request, answer)
            return self._exchange(request, answer, fault)

    def is_upload(self, method: str, url: str) -> bool:
        """Whether `begin` needs only the size of this request's body."""
        return _kind(method, urlsplit(url).path) == "upload"

    def real_wait(self, seconds: float) -> float:
        """How long to block for `seconds` to pass on the sandbox's clock."""
        return self._clock.real_wait(seconds) if seconds else 0.0

    def _client_arguments(self, given: dict[str, Any]) -> dict[str, Any]:
        headers = httpx.Headers(given.get("headers"))
        if "x-api-key" not in headers:
            headers.setdefault("authorization", f"Bearer {self.API_KEY}")
        return {"transport": self.transport(), "base_url": _API, **given, "headers": headers}

    # Requests

    def _scripted(self, request: Request) -> Fault:
        api_read = request.reads and request.for_api
        for on in (request.kind, "read" if api_read else "any", "any"):
            if self._scripts[on]:
                return self._scripts[on].popleft()
        return Fault()

    def _answer(self, request: Request, view: View) -> Answer:
        if not request.for_api:
            return self._transfer(request)
        if request.credential is None:
            return _shapes.error("unauthorized")
        if refusal := self._count_against_rate_limit(request):
            return refusal
        match request.kind:
            case "submit":
                return self._submit(request, view)
            case "list":
                return self._list(request, view)
            case "other" | "upload":
                return self._free(request, view)
        job = self._jobs.get(request.path.split("/")[3])
        return self._about(job, request, view) if job else _shapes.error("job_not_found")

    def _exchange(self, request: Request, answer: Answer, fault: Fault) -> Exchange:
        content, headers = answer.body, answer.headers
        if isinstance(content, dict):
            request_id = f"req_{self._token()}"
            if answer.error:
                content = {"error": {"request_id": request_id} | answer.error}
            content = json.dumps(content).encode()
            ours = {"content-type": "application/json", "x-sume-request-id": request_id}
            headers = ours | self._rate_headers(request) | headers
        # Even an empty body has to promise a byte, if it is to be cut short.
        length = max(_size(content), int(fault.breaks == "mid_body"))
        headers = {"content-length": str(length)} | headers
        if fault.breaks in (None, "mid_body"):
            request.status = answer.status
            request.retry_after = _number(headers.get("retry-after"))
        delay = max(answer.delay, fault.delay)
        return Exchange(request, answer.status, headers, content, delay, fault.breaks)

    def _transfer(self, request: Request) -> Answer:
        if request.kind == "download":
            return Answer(200, self.media_bytes, {"content-type": "application/octet-stream"})
        if request.kind != "upload":
            return _shapes.error("not_found")
        if "X-Amz-Signature" not in request.query:
            return Answer(403, b"<Error><Code>AccessDenied</Code></Error>")
        return Answer(200, b"")

    def _free(self, request: Request, view: View) -> Answer:
        fields = _fields(request.parsed())
        content_type = fields.get("content_type", "application/octet-stream")
        match request.method, request.path.split("/")[2:]:
            case "GET", ["open", "catalog", *name] if name:
                model = unquote("/".join(name))
                return _shapes.ok({"id": model, "kind": _shapes.media_kind(model)})
            case "POST", ["open", "estimate"]:
                return _shapes.ok(_shapes.estimate(fields.get("model")))
            case "POST", ["files", _]:
                return _shapes.ok(_shapes.file_upload(self._token(), content_type, view))
            case "POST", ["assets", "upload-url"]:
                return _shapes.ok(_shapes.asset_upload(self._token(), content_type, view))
            case "POST", [name, *_] if name:
                return _shapes.ok({})
        return _shapes.error("not_found")

    def _list(self, request: Request, view: View) -> Answer:
        limit = request.query.get("limit", "20")
        if not re.fullmatch(r"[0-9]{1,9}", limit):
            return _shapes.invalid("limit", "Expected a whole number.")
        latest = itertools.islice(reversed(self._listed), int(limit))
        return _shapes.ok({"jobs": [_shapes.record(job, view) for job in latest]})

    def _about(self, job: Job, request: Request, view: View) -> Answer:
        match request.kind, job.status:
            case "status", _:
                return _shapes.status(job, view, with_job=self.readings.status_has_job)
            case "result", _:
                return _shapes.result(job, view)
            case "events", _:
                return _shapes.ok(_shapes.events(job))
            case "cancel", "processing":
                return _shapes.error("job_generation_already_started")
            case "cancel", "completed" | "failed":
                return _shapes.error("job_not_cancelable")
            case "cancel", "queued":
                self._move(job, "canceled", request.at)
        return _shapes.ok({"job": _shapes.record(job, view)})

    def _statement(self) -> Answer:
        shown = ("id", "key", "path", "status", "refunded")
        ledger = [{name: getattr(job, name) for name in shown} for job in self._ledger]
        charges = sum(not job.refunded for job in self._ledger)
        return Answer(200, {"ledger": ledger, "charges": charges})

    # Submits

    def _submit(self, request: Request, view: View) -> Answer:
        if request.key is not None and not _VALID_KEY.fullmatch(request.key):
            return _shapes.invalid("Idempotency-Key", "Expected 1 to 255 printable characters.")
        earlier = self._recall(request)
        if earlier and (answer := self._repeat(request, earlier, view)):
            return answer
        if refusal := self._admit():
            self._remember_refusal(request, refusal)
            return refusal
        job = self._create(request)
        self._remember(request, job)
        return self._accepted(job, request.at, view, replayed=False)

    def _repeat(self, request: Request, earlier: _KeyUse, view: View) -> Answer | None:
        """The answer to a key that was seen before, or None if it runs again."""
        readings, first, job = self.readings, earlier.request, earlier.outcome
        if isinstance(job, Answer):
            return job
        if request.at < earlier.served_at and readings.overlap != "replay":
            return _shapes.error("idempotency_conflict") if readings.overlap == "conflict" else None
        same_body = request.body == first.body or (
            not readings.compares_bytes and request.meaning() == first.meaning()
        )
        if not same_body or request.path != first.path:
            return _shapes.error("idempotency_conflict", details={"job_id": job.id})
        if job.status == "failed" and readings.failed_key_reruns:
            return None
        return self._accepted(job, request.at, view, replayed=True)

    def _admit(self) -> Answer | None:
        if self.balance_usd is not None and self.balance_usd < PRICE_USD:
            details = {"required_usd": f"{PRICE_USD}", "available_usd": f"{self.balance_usd:.2f}"}
            return _shapes.error("insufficient_credits", details=details)
        if not self._queue()["queue_capacity_remaining"]:
            return _shapes.error("queue_full", self.queue_retry_after)
        return None

    def _accepted(self, job: Job, now: float, view: View, *, replayed: bool) -> Answer:
        held = 0.0
        if job.mode in ("sync", "subscribe") and not job.ended:
            held = min(job.due_at - now, _SYNC_SECONDS)
            if job.due_at <= now + _SYNC_SECONDS:  # shown as it will be when the reply is due
                job = replace(job, status=job.outcome, started_at=now, ended_at=job.due_at)
        data = _shapes.submitted(job, view, replayed=replayed)
        if self.limit_headers:
            data["generation_limits"] = self._queue()
        if replayed:
            return Answer(self.readings.replay_status, {"data": data}, delay=held)
        return Answer(200 if job.ended else 202, {"data": data}, delay=max(held, self.latency))

    def _queue(self) -> Json:
        places = _AMPLE_QUEUE if self.queue_places is None else self.queue_places
        queued, processing = self._statuses["queued"], self._statuses["processing"]
        return _shapes.generation_limits(places, queued, processing)

    # Idempotency keys

    def _slot(self, request: Request) -> tuple[str | None, str] | None:
        """Where this request's key is filed, or None if it is ignored."""
        honoured = self.readings.dedupes_all_routes or _KNOWN_TO_DEDUPE.fullmatch(request.path)
        if request.kind != "submit" or request.key is None or not honoured:
            return None
        scopes = {"account": None, "credential": request.credential, "route": request.path}
        return scopes[self.readings.key_scope], request.key

    def _recall(self, request: Request) -> _KeyUse | None:
        slot = self._slot(request)
        use = self._keys.get(slot) if slot else None
        return use if use and request.at - use.request.at < self.readings.key_lifetime else None

    def _remember(self, request: Request, outcome: Job | Answer) -> None:
        if slot := self._slot(request):
            self._keys[slot] = _KeyUse(request, outcome, request.at + self.latency)

    def _remember_refusal(self, request: Request, answer: Answer) -> None:
        for_funds = answer.error.get("code") in _OUT_OF_FUNDS
        if for_funds and self.readings.remembers_402 and not self._recall(request):
            self._remember(request, answer)

    # Rate limits

    def _budget(self, request: Request, limit: int) -> tuple[_Window, int, int]:
        """The request's window, how many requests it allows, and the whole seconds left in it."""
        slot = request.credential, request.reads
        window = self._windows.get(slot)
        if window is None or _whole_seconds(window.ends_at - request.at) <= 0:
            window = self._windows[slot] = _Window(request.at + self.rate_window)
        allowed = limit * _READS_PER_WRITE if request.reads else limit
        return window, allowed, _whole_seconds(window.ends_at - request.at)

    def _count_against_rate_limit(self, request: Request) -> Answer | None:
        if self.rate_limit is None:
            return None
        window, allowed, seconds_left = self._budget(request, self.rate_limit)
        if window.used >= allowed:
            scope = "read" if request.reads else "write"
            return _shapes.error("rate_limited", seconds_left, details={"scope": scope})
        window.used += 1
        return None

    def _rate_headers(self, request: Request) -> dict[str, str]:
        if self.rate_limit is None or not self.limit_headers:
            return {}
        window, allowed, seconds_left = self._budget(request, self.rate_limit)
        return {
            "ratelimit-limit": str(allowed),
            "ratelimit-remaining": str(max(0, allowed - window.used)),
            "ratelimit-reset": str(seconds_left),
        }

    # Jobs, money and time

    def _create(self, request: Request) -> Job:
        now = request.at
        job = Job(
            id=f"job_{uuid.UUID(self._token(), version=4)}",
            key=request.key,
            path=request.path,
            body=request.parsed(),
            artifact_id=f"artf_{self._token()}",
            epoch=self._clock.now() - now,
            created_at=now,
            due_at=now + self.job_seconds,
        )
        self._ledger.append(job)
        self._statuses[job.status] += 1
        self._credit(-PRICE_USD)
        if job.inline:
            self._move(job, "completed", now)
            return job
        self._jobs[job.id] = job
        self._listed.append(job)
        if self._failures:
            job.failure, at_once, job.recovers_after = self._failures.popleft()
            if at_once:
                self._move(job, "failed", now)
        self._schedule(now + self.job_seconds / 3, job, "queued", "processing")
        self._schedule(job.due_at, job, "processing", job.outcome)
        return job

    def _schedule(self, at: float, job: Job, before: str, after: str) -> None:
        heapq.heappush(self._agenda, (at, next(self._order), job, before, after))

    def _move(self, job: Job, status: str, at: float) -> None:
        self._statuses[job.status] -= 1
        self._statuses[status] += 1
        job.status = status
        if status == "processing":
            job.started_at = at
            return
        job.ended_at = at
        if status == "failed" and job.recovers_after is not None:
            self._schedule(at + job.recovers_after, job, "failed", "completed")
        elif status == "completed" or not self.readings.refunds:
            job.charge = "captured"
        else:
            job.charge = "refunded"
            self._credit(PRICE_USD)

    def _credit(self, usd: float) -> None:
        if self.balance_usd is not None:
            self.balance_usd = round(self.balance_usd + usd, 6)

    @contextmanager
    def _present(self) -> Iterator[float]:
        """Take the lock, bring every job up to date, and give the time."""
        with self._lock:
            now = self._clock.monotonic()
            while self._agenda and self._agenda[0][0] <= now:
                at, _, job, before, after = heapq.heappop(self._agenda)
                if job.status == before:  # else it was canceled or finished early
                    self._move(job, after, at)
            yield now

    @property
    def _clock(self) -> Clock:
        return self.clock or process.current().clock

    def _token(self) -> str:
        return self._random.randbytes(16).hex()


def _kind(method: str, path: str) -> str:
    match = _KIND.fullmatch(f"{method} {path}")
    return (match and match.lastgroup) or "other"


def _fields(body: object) -> Json:
    return body if isinstance(body, dict) else {}


def _size(content: bytes | int) -> int:
    return content if isinstance(content, int) else len(content)


def _number(text: str | None) -> float | None:
    try:
        return None if text is None else float(text)
    except ValueError:
        return None


def _whole_seconds(seconds: float) -> int:
    return math.ceil(round(seconds, 6))  # float noise must not add a second
