"""A model of Sume that keeps a ledger of what it charged. It never blocks and does no I/O.

It shares no route table or parser with the library, so that a mistake there shows up here.
"""

import itertools
import json
import random
import re
import threading
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any, ClassVar
from urllib.parse import parse_qsl, unquote, urlsplit

import httpx

from .._calls import process
from .._flow.clock import Clock
from . import _in_process, _loopback, _shapes
from ._key_memory import KeyMemory, KeyUse
from ._knobs import Knobs
from ._ledger import Failure, Job, Ledger
from ._rate_limit import RateLimit
from ._shapes import PRICE_USD, Answer, Json, View
from ._traffic import KINDS, Exchange, Request, fields_of, kind_of, size_of
from .faults import Fault

_API = "https://api.sume.com"
_MEDIA = "https://media.sume.com"
_STORAGE = "https://sandbox.r2.cloudflarestorage.com"

_SYNC_SECONDS = 30.0
_AMPLE_QUEUE = 1_000_000
_VALID_KEY = re.compile(r"[ -~]{1,255}")


@dataclass(eq=False, repr=False)
class Sandbox(Knobs):
    """A local Sume. Every argument is also an attribute, which a test may change at any time.

    >>> sandbox = Sandbox()
    >>> sandbox.client().post("/v1/video-router/generate", json={"prompt": "a fox"}).status_code
    202
    >>> sandbox.charges
    1
    """

    API_KEY: ClassVar[str] = "_".join(("sume", "live", "sandbox" * 4))

    def __post_init__(self) -> None:
        self.requests: list[Request] = []
        self._lock = threading.Lock()
        self._random = random.Random(0)
        self._ledger = Ledger(self, self._token)
        self._keys = KeyMemory(self)
        self._rate_limit = RateLimit(self)
        self._scripts: dict[str, deque[Fault]] = {on: deque() for on in (*KINDS, "read", "any")}
        self._outage: Fault | None = None

    # What happened

    @property
    def ledger(self) -> list[Job]:
        """Every job made, oldest first."""
        with self._present():
            return list(self._ledger.entries)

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
        self._ledger.failures.append(Failure(error, at_once, recovers_after))

    def finish(self, job_id: str | None = None) -> None:
        """End one unfinished job now, or all of them."""
        with self._present() as now:
            for job in self._ledger.entries if job_id is None else [self._ledger.jobs[job_id]]:
                self._ledger.finish(job, now)

    def top_up(self, usd: float) -> None:
        with self._present():
            self._ledger.credit(usd)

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
        kind = kind_of(method, parts.path)
        query = dict(parse_qsl(parts.query))
        headers = {name.lower(): value for name, value in headers.items()}
        kept = b"" if kind == "upload" or isinstance(body, int) else body
        with self._present() as now:
            request = Request(method, parts.path, query, headers, kept, size_of(body), now, kind)
            if (method, parts.path) == ("GET", "/sandbox/ledger"):
                return self._exchange(request, self._statement(), Fault())
            self.requests.append(request)
            fault = self._outage or self._scripted(request)
            answer = self._answer(request, view) if fault.carried_out else Answer(0, b"")
            if fault.answer:
                answer = replace(fault.answer, delay=answer.delay)
                self._keys.remember_refusal(request, answer)
            return self._exchange(request, answer, fault)

    def is_upload(self, method: str, url: str) -> bool:
        """Whether `begin` needs only the size of this request's body."""
        return kind_of(method, urlsplit(url).path) == "upload"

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
        if refusal := self._rate_limit.count(request):
            return refusal
        match request.kind:
            case "submit":
                return self._submit(request, view)
            case "list":
                return self._list(request, view)
            case "other" | "upload":
                return self._free(request, view)
        job = self._ledger.jobs.get(request.path.split("/")[3])
        return self._about(job, request, view) if job else _shapes.error("job_not_found")

    def _exchange(self, request: Request, answer: Answer, fault: Fault) -> Exchange:
        content, headers = answer.body, answer.headers
        if isinstance(content, dict):
            request_id = f"req_{self._token()}"
            if answer.error:
                content = {"error": {"request_id": request_id} | answer.error}
            content = json.dumps(content).encode()
            ours = {"content-type": "application/json", "x-sume-request-id": request_id}
            headers = ours | self._rate_limit.headers(request) | headers
        # Even an empty body has to promise a byte, if it is to be cut short.
        length = max(size_of(content), int(fault.breaks == "mid_body"))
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
        fields = fields_of(request.parsed())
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
        latest = itertools.islice(reversed(self._ledger.jobs.values()), int(limit))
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
                self._ledger.move(job, "canceled", request.at)
        return _shapes.ok({"job": _shapes.record(job, view)})

    def _statement(self) -> Answer:
        shown = ("id", "key", "path", "status", "refunded")
        ledger = [{name: getattr(job, name) for name in shown} for job in self._ledger.entries]
        charges = sum(not job.refunded for job in self._ledger.entries)
        return Answer(200, {"ledger": ledger, "charges": charges})

    # Submits

    def _submit(self, request: Request, view: View) -> Answer:
        if request.key is not None and not _VALID_KEY.fullmatch(request.key):
            return _shapes.invalid("Idempotency-Key", "Expected 1 to 255 printable characters.")
        earlier = self._keys.recall(request)
        if earlier and (answer := self._repeat(request, earlier, view)):
            return answer
        if refusal := self._admit():
            self._keys.remember_refusal(request, refusal)
            return refusal
        job = self._ledger.add(request, epoch=self._clock.now() - request.at)
        self._keys.remember(request, job)
        return self._accepted(job, request.at, view, replayed=False)

    def _repeat(self, request: Request, earlier: KeyUse, view: View) -> Answer | None:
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
        queued, processing = self._ledger.statuses["queued"], self._ledger.statuses["processing"]
        return _shapes.generation_limits(places, queued, processing)

    # Time and chance

    @contextmanager
    def _present(self) -> Iterator[float]:
        """Take the lock, bring every job up to date, and give the time."""
        with self._lock:
            now = self._clock.monotonic()
            self._ledger.advance(now)
            yield now

    @property
    def _clock(self) -> Clock:
        return self.clock or process.current().clock

    def _token(self) -> str:
        return self._random.randbytes(16).hex()


def _number(text: str | None) -> float | None:
    try:
        return None if text is None else float(text)
    except ValueError:
        return None
