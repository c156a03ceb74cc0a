"""What a test can set on the sandbox."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from .._io import Clock

PRETEND_SECRET = "_".join(("whsec", "sandbox" * 4))
OTHER_API_KEY = "_".join(("sume", "live", "another" * 4))

Price = float | Callable[[dict[str, Any]], float]  # in USD, or a function of the request's input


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
