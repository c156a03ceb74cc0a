"""What the sandbox knows: what a test has set, the jobs that were made, and what each has cost.

No timer runs. Each job's changes of status wait on an agenda, and `Ledger.advance` applies those
that are due whenever somebody looks. So a test's clock can jump.
"""

import heapq
import itertools
import math
import re
import uuid
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from decimal import ROUND_CEILING, Decimal
from typing import Any, Literal, NamedTuple
from urllib.parse import unquote

from .._io import Clock
from ._http import Json, Request, fields_of

PRETEND_SECRET = "_".join(("whsec", "sandbox" * 4))
OTHER_API_KEY = "_".join(("sume", "live", "another" * 4))
IMAGES = "/v1/images"

_USUAL_PRICE = 0.99  # USD
_MODEL_IN_PATH = re.compile(r"/v1/models/(.+)/runs")

Price = float | Callable[[dict[str, Any]], float]  # in USD, or a function of the request's input


# What a test sets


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
    status_has_job: bool = True  # /status carries data.job
    replay_status: int = 200
    replay_has_usage: bool = True  # False: a replayed submit gives no price
    refunds: bool = True  # False: a failed or canceled job stays captured
    usage_has_cents: bool = True  # False: a usage_summary has only its *_credits
    list_has_usage: bool = True  # the list's rows carry usage_summary
    list_lag: float = 0.0  # seconds until a new job is listed
    serves_ranges: bool = True  # False: a download ignores Range


@dataclass(eq=False, repr=False, kw_only=True)
class Knobs:
    """The arguments of `Sandbox`. Each is read when it is needed, so a test may change it."""

    job_seconds: float = 0.0  # queued for the first third; math.inf is queued until `finish`
    latency: float = 0.0  # seconds from making a job to replying
    queue_places: int | None = None  # unfinished jobs allowed
    queue_retry_after: float = 30
    rate_limit: int | None = None  # writes a window, for each credential
    rate_window: float = 60.0
    limit_headers: bool = True  # whether replies tell of the rate limit and the queue
    balance_usd: float | None = None  # None is unlimited
    prices: dict[str, Price] = field(default_factory=dict)  # by model; any other costs 0.99
    unpriceable: set[str] = field(default_factory=set)  # models that run, but have no estimate
    # The account of each API key. All the keys that are not here belong to one more account.
    accounts: dict[str, str] = field(default_factory=lambda: {OTHER_API_KEY: "other"})
    inline_images: bool = False  # /v1/images answers with the image, whatever job_seconds is
    poll_after: float = 2
    media_bytes: int = 1024  # the size of an artifact
    webhook_secret: str | Sequence[str] = PRETEND_SECRET  # each live secret signs every delivery
    redelivery_seconds: float = 20  # doubles each time, so ten attempts take about three hours
    readings: Readings = field(default_factory=Readings)
    clock: Clock | None = None  # None follows the library's own


class View(NamedTuple):
    """The origins, time and settings that one reply is written with."""

    api: str
    media: str
    storage: str
    epoch: float  # what to add to a monotonic time to get the time of day
    knobs: Knobs


# Jobs


@dataclass(slots=True)
class Job:
    """An entry in the ledger. Its times are monotonic."""

    id: str
    number: int = field(repr=False)  # its place in the ledger
    key: str | None
    path: str
    account: str = field(repr=False)
    model: str
    usd: Decimal  # its hold, which is also what is captured
    body: Any = field(repr=False)
    artifact_id: str = field(repr=False)
    view: View = field(repr=False)  # its submit's, for its times and the links in its webhook
    created_at: float
    due_at: float
    started_at: float | None = None
    ended_at: float | None = None
    status: str = "queued"
    charge: Literal["reserved", "captured", "refunded"] = "reserved"
    failure: Json | None = None
    recovers_after: float | None = None
    deliveries: tuple[float, ...] = field(default=(), repr=False)  # when its webhook was tried
    mode: Any = field(init=False)
    webhook_url: str | None = field(init=False, repr=False)
    inline: bool = False  # the reply is the result: charged for, with no job to read

    def __post_init__(self) -> None:
        nested = fields_of(self.input.get("communication"))  # as a Format run has them
        url = self.input.get("webhook_url") or nested.get("webhook_url")
        self.webhook_url = url if url and isinstance(url, str) else None
        mode = self.input.get("mode") or nested.get("mode") or ("webhook" if url else None)
        self.mode = mode or "async"

    @property
    def wants_image_inline(self) -> bool:
        """/v1/images answers with the image if it can, unless the submit asks for a job."""
        asked = self.input.get("mode") or fields_of(self.input.get("communication")).get("mode")
        return self.path == IMAGES and asked != "async" and self.mode != "webhook"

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
    def input(self) -> Json:
        return fields_of(self.body)

    @property
    def type(self) -> str:
        return f"{media_kind(self.path)}_generation"

    @property
    def poster_id(self) -> str:
        return f"artf_{self.artifact_id.removeprefix('artf_')[::-1]}"


class Failure(NamedTuple):
    """How a job is to fail: see `Sandbox.fail_next`."""

    error: Json
    at_once: bool = False
    recovers_after: float | None = None


class Ledger:
    """Every job that was made. A job changes status, and money moves, only in here."""

    def __init__(
        self, knobs: Knobs, token: Callable[[], str], on_end: Callable[[Job, float], None]
    ) -> None:
        self.entries: list[Job] = []
        self.jobs: dict[str, Job] = {}  # the entries that can be read
        self.statuses: Counter[str] = Counter()
        self.failures: deque[Failure] = deque()  # for the next jobs
        self.expects_webhooks = False
        self._knobs = knobs
        self._token = token
        self._on_end = on_end
        # A heap of changes: when, a number to break ties, the job, its status before and after.
        self._agenda: list[tuple[float, int, Job, str, str]] = []
        self._order = itertools.count()

    def find(self, job_id: str, account: str) -> Job | None:
        """Another account's job is as good as missing."""
        job = self.jobs.get(job_id)
        return job if job and job.account == account else None

    def add(self, request: Request, view: View, usd: Decimal, failure: Failure | None) -> Job:
        """`failure` is one that the request's own input causes. It comes before scripted ones."""
        now = request.at
        job = Job(
            id=f"job_{uuid.UUID(self._token(), version=4)}",
            number=len(self.entries),
            key=request.key,
            path=request.path,
            account=request.account,
            model=model_of(request),
            usd=usd,
            body=request.parsed(),
            artifact_id=f"artf_{self._token()}",
            view=view,
            created_at=now,
            due_at=now + self._knobs.job_seconds,
        )
        self.entries.append(job)
        self.statuses[job.status] += 1
        self.credit(-float(usd))
        ready_at_once = self._knobs.inline_images or not self._knobs.job_seconds
        job.inline = job.wants_image_inline and ready_at_once and not failure
        if job.inline:
            self.move(job, "completed", now)
            return job
        self.jobs[job.id] = job
        self.expects_webhooks |= job.webhook_url is not None
        if self.failures and not failure:
            failure = self.failures.popleft()
        if failure:
            job.failure, at_once, job.recovers_after = failure
            if at_once:
                self.move(job, "failed", now)
        self._schedule(now + self._knobs.job_seconds / 3, job, "queued", "processing")
        self._schedule(job.due_at, job, "processing", job.outcome)
        return job

    def advance(self, now: float) -> None:
        while self._agenda and self._agenda[0][0] <= now:
            at, _, job, before, after = heapq.heappop(self._agenda)
            if job.status == before:  # else it was canceled or finished early
                self.move(job, after, at)

    def finish(self, job: Job, now: float) -> None:
        if job.status == "queued":
            self.move(job, "processing", now)
        if not job.ended:
            self.move(job, job.outcome, now)

    def move(self, job: Job, status: str, at: float) -> None:
        self.statuses[job.status] -= 1
        self.statuses[status] += 1
        job.status = status
        if status == "processing":
            job.started_at = at
            return
        job.ended_at = at
        if status == "failed" and job.recovers_after is not None:
            self._schedule(at + job.recovers_after, job, "failed", "completed")
        elif status == "completed" or not self._knobs.readings.refunds:
            job.charge = "captured"
        else:
            job.charge = "refunded"
            self.credit(float(job.usd))
        self._on_end(job, at)

    @property
    def charges(self) -> int:
        return sum(not job.refunded for job in self.entries)

    @property
    def spent_usd(self) -> Decimal:
        return sum((job.usd for job in self.entries if job.charge == "captured"), Decimal("0.00"))

    def statement(self) -> Json:
        shown = ("id", "key", "path", "status", "refunded", "input")
        ledger = [{name: getattr(job, name) for name in shown} for job in self.entries]
        return {"ledger": ledger, "charges": self.charges, "spent_usd": str(self.spent_usd)}

    def credit(self, usd: float) -> None:
        if self._knobs.balance_usd is not None:
            self._knobs.balance_usd = round(self._knobs.balance_usd + usd, 6)

    def _schedule(self, at: float, job: Job, before: str, after: str) -> None:
        heapq.heappush(self._agenda, (at, next(self._order), job, before, after))


# Models and prices


def media_kind(name: str) -> str:
    return "image" if "image" in name and "video" not in name else "video"


def model_of(request: Request) -> str:
    """The model that a submit names, in its path or in its body."""
    if in_path := _MODEL_IN_PATH.fullmatch(request.path):
        return unquote(in_path[1])
    if request.path.startswith("/v1/sume/remix"):
        return "sume-remix"
    model = fields_of(request.parsed()).get("model")
    return model if isinstance(model, str) else "sandbox"


def hold_for(request: Request, knobs: Knobs) -> Decimal:
    """What a submit reserves: its estimate, rounded up to the cent."""
    price = price_of(model_of(request), fields_of(request.parsed()), knobs)
    return price.quantize(Decimal("0.01"), ROUND_CEILING)


def price_of(model: str, fields: Json, knobs: Knobs) -> Decimal:
    """To four places. Estimates and holds both come from here, so they cannot disagree."""
    price = knobs.prices.get(model, _USUAL_PRICE)
    if callable(price):
        price = price({name: value for name, value in fields.items() if name != "model"})
    return Decimal(f"{price:.4f}")
