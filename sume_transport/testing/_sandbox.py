"""`Sandbox`, a model of Sume that keeps a ledger of what it charged, and `isolated`.

`begin` carries out one request, and never blocks or does I/O. One lock guards everything, and
jobs move on only when somebody looks. Each of these modules imports only from those above it:

    _http       requests and replies, read and written with none of the library's code
    _state      what a test has set, and the ledger
    _media      uploads, artifacts and downloads
    _api        submits, reads of jobs, prices and the rate limit
    _webhooks   signing and sending them
    _servers    the httpx transport and the socket, which bring requests to `begin`
"""

import json
import random
import threading
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from decimal import Decimal
from types import ModuleType
from typing import Any, ClassVar
from urllib.parse import parse_qsl, urlsplit

import httpx

from .. import _process
from .._io import Clock
from .._keys.writer import catch_up
from ..journals._open import Where, open_journal
from ..journals._sqlite import MemoryJournal
from . import _api, _http, _servers, _webhooks
from ._api import RateLimit, Submits
from ._http import KINDS, Answer, Exchange, Intake, Request, kind_of
from ._media import Upload, Uploads, download
from ._state import OTHER_API_KEY, Failure, Job, Knobs, Ledger, View
from ._webhooks import Delivery, Outbox, Webhook
from .faults import Fault

_API = "https://api.sume.com"
_MEDIA = "https://media.sume.com"
_STORAGE = "https://sandbox.r2.cloudflarestorage.com"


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
    OTHER_API_KEY: ClassVar[str] = OTHER_API_KEY  # belongs to a second account

    def __post_init__(self) -> None:
        self.requests: list[Request] = []
        self._lock = threading.Lock()
        self._random = random.Random(0)
        self._outbox = Outbox(self)
        self._ledger = Ledger(self, self._token, on_end=self._outbox.announce)
        self._uploads = Uploads(self._token)
        self._submits = Submits(self, self._ledger, self._uploads)
        self._rate_limit = RateLimit(self)
        self._scripts: dict[str, deque[Fault]] = {on: deque() for on in (*KINDS, "read", "any")}
        self._outage: Fault | None = None

    # What happened

    @property
    def ledger(self) -> list[Job]:
        """Every job made, oldest first."""
        with self._lock:
            self._advance()
            return list(self._ledger.entries)

    @property
    def charges(self) -> int:
        """How many jobs were made and not refunded."""
        with self._lock:
            self._advance()
            return self._ledger.charges

    @property
    def spent_usd(self) -> Decimal:
        """What was captured. A job that is still running has only a hold, and adds nothing."""
        with self._lock:
            self._advance()
            return self._ledger.spent_usd

    @property
    def submits(self) -> list[Request]:
        return [request for request in self.requests if request.kind == "submit"]

    @property
    def uploads(self) -> list[Upload]:
        """Every upload that succeeded, with its `url`, `content_type`, `size` and `sha256`."""
        with self._lock:
            return list(self._uploads.succeeded)

    @property
    def deliveries(self) -> list[Delivery]:
        """Every attempt at a webhook that is over, and every webhook that will never be dialled."""
        with self._lock:
            self._advance()
            return list(self._outbox.attempts)

    def webhook(self, job_id: str) -> Webhook:
        """The `body` and `headers` of a job's webhook, signed now. Nothing is sent.

        Raises `KeyError` if there is no such job, and `ValueError` if it has not ended.
        """
        with self._lock:
            self._advance()
            job = self._ledger.jobs[job_id]
            if not job.ended:
                raise ValueError(f"{job_id} has not ended, so it has no webhook. Call finish().")
            return _webhooks.sign(_webhooks.body_of(job), self, self._clock.now())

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
        error = _http.failure(category) | error_fields
        self._ledger.failures.append(Failure(error, at_once, recovers_after))

    def finish(self, job_id: str | None = None) -> None:
        """End one unfinished job now, or all of them."""
        with self._lock:
            now = self._advance()
            for job in self._ledger.entries if job_id is None else [self._ledger.jobs[job_id]]:
                self._ledger.finish(job, now)

    def forget_job(self, job_id: str) -> None:
        """Answer 404 for this job from now on, and leave it out of the list.

        It stays in the ledger, and its key is remembered for `readings.key_lifetime`.
        Raises `KeyError` if there is no such job to read.
        """
        with self._lock:
            self._advance()
            del self._ledger.jobs[job_id]

    def expire_uploads(self, *links: str) -> None:
        """Make these uploads' links answer 404, or with no links, those of all uploads so far.

        A job that is then submitted with one fails with a `validation` error.
        Raises `KeyError` for a link that is not an upload's.
        """
        with self._lock:
            self._uploads.expire(links)

    def top_up(self, usd: float) -> None:
        with self._lock:
            self._advance()
            self._ledger.credit(usd)

    # Ways in

    def transport(self, library: ModuleType = httpx) -> Any:
        """An in-process transport for the sync and async clients of httpx, or of a fork of it."""
        return _servers.transport(self, library)

    def client(self, **kwargs: Any) -> httpx.Client:
        """A plain httpx client that reaches the sandbox in process."""
        return httpx.Client(**self._client_arguments(kwargs))

    def async_client(self, **kwargs: Any) -> httpx.AsyncClient:
        return httpx.AsyncClient(**self._client_arguments(kwargs))

    @contextmanager
    def serve(self, port: int = 0) -> Iterator[str]:
        """Listen on 127.0.0.1 and deliver webhooks during a `with` block, which gets the URL.

        Raises `OSError` if `port` is taken. 0 picks a free one.
        """
        with _servers.serve(self, port) as url, _webhooks.delivering(self._next_due, self._deliver):
            yield url

    def begin(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str],
        body: bytes | Intake = b"",
        *,
        hosts_media: bool = False,
        storage: str | None = None,
    ) -> Exchange:
        """Carry out a request now, and return the reply for the caller to deliver when it is due.

        With `hosts_media`, links stay on this origin. `storage` is another one for upload URLs.
        """
        parts = urlsplit(url)
        origin = f"{parts.scheme}://{parts.netloc}"
        media, usual_storage = (origin, origin) if hosts_media else (_MEDIA, _STORAGE)
        kind = kind_of(method, parts.path)
        query = dict(parse_qsl(parts.query))
        headers = {name.lower(): value for name, value in headers.items()}
        if kind == "upload" and not isinstance(body, Intake):
            body = Intake.of(headers, [body])
        kept = b"" if isinstance(body, Intake) else body
        with self._lock:
            now = self._advance()
            view = View(origin, media, storage or usual_storage, self._clock.now() - now, self)
            request = Request(
                method, origin, parts.path, query, headers, kept, len(body), now, kind
            )
            request.account = self.accounts.get(request.credential or "", "")
            if (method, parts.path) == ("GET", "/sandbox/ledger"):
                return self._exchange(request, Answer(200, self._ledger.statement()), Fault())
            self.requests.append(request)
            fault = self._outage or self._scripted(request)
            answer = self._answer(request, body, view) if fault.carried_out else Answer(0, b"")
            if fault.answer:
                answer = replace(fault.answer, delay=answer.delay)
                self._submits.remember_refusal(request, answer)
            return self._exchange(request, answer, fault)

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
        """The next fault of the narrowest script that covers this request and has one left."""
        api_read = request.reads and request.for_api
        for on in (request.kind, "read" if api_read else "any", "any"):
            if self._scripts[on]:
                return self._scripts[on].popleft()
        return Fault()

    def _answer(self, request: Request, body: bytes | Intake, view: View) -> Answer:
        if not request.for_api:
            return self._transfer(request, body)
        if request.credential is None and not request.is_public:
            return _http.error("unauthorized")
        if refusal := self._rate_limit.count(request):
            return refusal
        if isinstance(body, Intake):
            return self._uploads.direct(request, body, view)
        match request.kind:
            case "submit":
                return self._submits.answer(request, view)
            case "list":
                return _api.list_jobs(request, self._ledger, view)
            case "other":
                return self._free(request, view)
        return _api.about_job(request, self._ledger, view)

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
        length = max(len(content), int(fault.breaks == "mid_body"))
        headers = {"content-length": str(length)} | headers
        if fault.breaks in (None, "mid_body"):
            request.status = answer.status
            request.retry_after = _number(headers.get("retry-after"))
        delay = max(answer.delay, fault.delay)
        return Exchange(request, answer.status, headers, content, delay, fault.breaks)

    def _transfer(self, request: Request, body: bytes | Intake) -> Answer:
        if isinstance(body, Intake):
            return self._uploads.put(request, body)
        if request.kind == "download":
            return download(request, self._uploads, self)
        return _http.error("not_found")

    def _free(self, request: Request, view: View) -> Answer:
        """The routes that cost nothing, other than reads of jobs."""
        match request.method, request.path.split("/")[2:]:
            case "GET", ["open", "catalog"]:
                return _api.catalog(self)
            case "GET", ["image-router" | "video-router" as router, "models"]:
                return _api.catalog(self, router.removesuffix("-router"))
            case "GET", ["open", "catalog", *name]:
                return _api.model_page(name, self)
            case "GET", ["image-router" | "video-router", "models", *name]:
                return _api.model_page(name, self)
            case "GET", ["open", "balance"]:
                return _api.balance(self)
            case "POST", ["open", "estimate"]:
                if self._uploads.has_expired_link(request):
                    return _http.error("media_unreadable")
                return _api.estimate(request, self)
            case "POST", ["files", "generate-upload-url"]:
                return self._uploads.presign(request, view, as_asset=False)
            case "POST", ["assets", "upload-url"]:
                return self._uploads.presign(request, view, as_asset=True)
            case "POST", ["assets", asset_id, "complete"]:
                return self._uploads.complete(asset_id, request)
            case "POST", ["jobs", job_id, "webhook", "redeliver"]:
                job = self._ledger.find(job_id, request.account)
                return self._outbox.redeliver(job, request.at)
            case "POST", [name, *_] if name:
                return _http.ok({})
        return _http.error("not_found")

    # Webhooks

    def _next_due(self) -> Delivery | None:
        if not self._ledger.expects_webhooks:  # most sandboxes need never take the lock for this
            return None
        with self._lock:
            return self._outbox.take(self._advance())

    def _deliver(self, delivery: Delivery) -> None:
        status = _webhooks.post(delivery, _webhooks.sign(delivery.body, self, self._clock.now()))
        with self._lock:
            self._outbox.settle(delivery, status, self._advance())

    # Time and ids

    def _advance(self) -> float:
        """Bring every job up to date, and return the time.

        The caller holds the lock. One context manager could do both, but a signal that landed in
        its generator could leave the lock held for good.
        """
        now = self._clock.monotonic()
        self._ledger.advance(now)
        return now

    @property
    def _clock(self) -> Clock:
        return self.clock or _process.current().clock

    def _token(self) -> str:
        return self._random.randbytes(16).hex()


def _number(text: str | None) -> float | None:
    try:
        return None if text is None else float(text)
    except ValueError:
        return None


# Isolating a test


class SkippingClock(Clock):
    """A clock that never waits: it jumps ahead by that long instead."""

    def __init__(self) -> None:
        self._skipped = 0.0
        self._lock = threading.Lock()

    def now(self) -> float:
        return super().now() + self._skipped

    def monotonic(self) -> float:
        return super().monotonic() + self._skipped

    def real_wait(self, seconds: float) -> float:
        with self._lock:
            self._skipped += seconds
        return 0.0


@contextmanager
def isolated(journal: Where = None) -> Iterator[None]:
    """Within the block, every transport has a new memory journal, fresh pacing, and never sleeps.

    It covers all threads, and clients that were enabled earlier. Give `journal` to use a real one.
    """
    store = MemoryJournal() if journal in (None, "memory") else open_journal(journal)
    inner = _process.Process(SkippingClock(), journal=store)
    outer = _process.replace_current(inner)
    try:
        yield
    finally:
        _process.replace_current(outer)
        catch_up(inner)
