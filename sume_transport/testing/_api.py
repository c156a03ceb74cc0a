"""The sandbox's answers on Sume's API: submits, reads of jobs, prices and the rate limit.

A submit goes through Sume's steps in order: a key that is remembered brings back its first answer;
otherwise funds and room in the queue are checked, and a job is made. The last part of this module
writes a job in each of the shapes that Sume gives it.
"""

import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import NamedTuple
from urllib.parse import unquote

from . import _http
from ._http import Answer, Json, Request, fields_of
from ._media import MEDIA_TYPES, Uploads, artifact_checksum
from ._state import IMAGES, Failure, Job, Knobs, Ledger, View, hold_for, media_kind, price_of

_SYNC_SECONDS = 30.0
_AMPLE_QUEUE = 1_000_000
_VALID_KEY = re.compile(r"[ -~]{1,255}")
_KNOWN_TO_DEDUPE = re.compile(r"/v1/((image|video)-router/generate|sume/remix.*|models/.+/runs)")
_OUT_OF_FUNDS = ("insufficient_credits", "insufficient_funds", "api_key_spend_limit_exceeded")

_USUAL_LIMIT = "20"

# What each parameter of the list may be, and how to say so.
_PARAMETERS = {
    "limit": (r"100|[1-9][0-9]?", "a whole number from 1 to 100"),
    "starting_after": (r"cursor_[0-9]{1,12}", "the next_cursor of an earlier page"),
    "status": (r"queued|processing|completed|failed|canceled", "the status of a job"),
    "type": (r"\w+", "the type of a job"),
}

_USUAL_MODELS = ("sandbox-video", "sandbox-image")
_AMPLE_BALANCE = 1_000_000  # USD, shown for a balance with no limit
_READS_PER_WRITE = 40

_CENTS_PER_CREDIT = 1.6
_STATUS_SPELLINGS = {"queued": "IN_QUEUE", "processing": "IN_PROGRESS"}
_NEXT_ACTIONS = {"queued": "poll_status", "processing": "poll_status", "completed": "fetch_result"}

_Slot = tuple[str, str | None, str]  # the account, the scope within it, and the key


# Submits


class _KeyUse(NamedTuple):
    """The request that an Idempotency-Key is remembered for, and its job or its refusal."""

    request: Request
    outcome: Job | Answer
    served_at: float  # when its reply was due; until then, the key is still being served


class Submits:
    """The paid routes. A submit replays its key, is refused, or makes a job."""

    def __init__(self, knobs: Knobs, ledger: Ledger, uploads: Uploads) -> None:
        self._knobs = knobs
        self._ledger = ledger
        self._uploads = uploads
        self._uses: dict[_Slot, _KeyUse] = {}

    def answer(self, request: Request, view: View) -> Answer:
        if request.key is not None and not _VALID_KEY.fullmatch(request.key):
            return _http.invalid("Idempotency-Key", "Expected 1 to 255 printable characters.")
        earlier = self._recall(request)
        if earlier and (answer := self._repeat(request, earlier, view)):
            return answer
        usd = hold_for(request, self._knobs)
        if refusal := self._admit(usd):
            self.remember_refusal(request, refusal)
            return refusal
        job = self._ledger.add(request, view, usd, self._fault_of_input(request))
        self._remember(request, job)
        return self._accepted(job, request.at, view, replayed=False)

    # Keys

    def _recall(self, request: Request) -> _KeyUse | None:
        slot = self._slot(request)
        use = self._uses.get(slot) if slot else None
        lifetime = self._knobs.readings.key_lifetime
        return use if use and request.at - use.request.at < lifetime else None

    def _remember(self, request: Request, outcome: Job | Answer) -> None:
        if slot := self._slot(request):
            self._uses[slot] = _KeyUse(request, outcome, request.at + self._knobs.latency)

    def remember_refusal(self, request: Request, answer: Answer) -> None:
        """Only a refusal for lack of funds is kept with its key, if the readings say so."""
        for_funds = answer.error.get("code") in _OUT_OF_FUNDS
        if for_funds and self._knobs.readings.remembers_402 and not self._recall(request):
            self._remember(request, answer)

    def _slot(self, request: Request) -> _Slot | None:
        """Where this request's key is filed, or None if it is ignored."""
        readings = self._knobs.readings
        honoured = readings.dedupes_all_routes or _KNOWN_TO_DEDUPE.fullmatch(request.path)
        if request.kind != "submit" or request.key is None or not honoured:
            return None
        scopes = {"account": None, "credential": request.credential, "route": request.path}
        return request.account, scopes[readings.key_scope], request.key

    def _repeat(self, request: Request, earlier: _KeyUse, view: View) -> Answer | None:
        """The answer to a key that was seen before, or None if it runs again."""
        readings, first, job = self._knobs.readings, earlier.request, earlier.outcome
        if isinstance(job, Answer):
            return job
        if request.at < earlier.served_at and readings.overlap != "replay":
            return _http.error("idempotency_conflict") if readings.overlap == "conflict" else None
        same_body = request.body == first.body or (
            not readings.compares_bytes and request.meaning() == first.meaning()
        )
        if not same_body or request.path != first.path:
            return _http.error("idempotency_conflict", details={"job_id": job.id})
        if job.status == "failed" and readings.failed_key_reruns:
            return None
        return self._accepted(job, request.at, view, replayed=True)

    # New jobs

    def _fault_of_input(self, request: Request) -> Failure | None:
        if not self._uploads.has_expired_link(request):
            return None
        return Failure(_http.failure("validation") | {"public_reason": "input_media_unreachable"})

    def _admit(self, usd: Decimal) -> Answer | None:
        balance = self._knobs.balance_usd
        if balance is not None and balance < float(usd):
            details = {"required_usd": str(usd), "available_usd": f"{balance:.2f}"}
            return _http.error("insufficient_funds", details=details)
        if not self._queue()["queue_capacity_remaining"]:
            return _http.error("queue_full", self._knobs.queue_retry_after)
        return None

    def _accepted(self, job: Job, now: float, view: View, *, replayed: bool) -> Answer:
        knobs = self._knobs
        held = 0.0  # seconds that a submit in sync mode waits for its job
        if job.mode in ("sync", "subscribe") and not job.ended:
            held = min(job.due_at - now, _SYNC_SECONDS)
            if job.due_at <= now + _SYNC_SECONDS:  # shown as it will be when the reply is due
                job = replace(job, status=job.outcome, started_at=now, ended_at=job.due_at)
        data = _submitted(job, view, replayed=replayed)
        if knobs.limit_headers:
            data["generation_limits"] = self._queue()
        delay = held if replayed else max(held, knobs.latency)
        return Answer(self._status(job, replayed=replayed), {"data": data}, delay=delay)

    def _status(self, job: Job, *, replayed: bool) -> int:
        if job.path == IMAGES and not job.inline:
            return 202  # on this route, 200 means an image and no job
        if replayed:
            return self._knobs.readings.replay_status
        return 200 if job.ended else 202

    def _queue(self) -> Json:
        places = _AMPLE_QUEUE if self._knobs.queue_places is None else self._knobs.queue_places
        queued, processing = self._ledger.statuses["queued"], self._ledger.statuses["processing"]
        return _generation_limits(places, queued, processing)


# Reading a job, canceling it, and the list


def about_job(request: Request, ledger: Ledger, view: View) -> Answer:
    job = ledger.find(request.job_id, request.account)
    if job is None:
        return _http.error("not_found")
    match request.kind, job.status:
        case "status", _:
            return _status_answer(job, view)
        case "result", _:
            return _result_answer(job, view)
        case "events", _:
            return _http.ok(_events(job))
        case "cancel", "processing":
            return _http.error("job_generation_already_started")
        case "cancel", "completed" | "failed":
            return _http.error("job_not_cancelable")
        case "cancel", "queued":
            ledger.move(job, "canceled", request.at)
    return _http.ok({"job": _record(job, view)})


def list_jobs(request: Request, ledger: Ledger, view: View) -> Answer:
    for name, value in request.query.items():
        if name not in _PARAMETERS:
            return _http.invalid(name, "Unknown parameter.")
        pattern, expected = _PARAMETERS[name]
        if not re.fullmatch(pattern, value):
            return _http.invalid(name, f"Expected {expected}.")

    listed = _listed(request, ledger, view.knobs.readings.list_lag)
    jobs = list(itertools.islice(listed, int(request.query.get("limit", _USUAL_LIMIT))))
    rows = [_row(job, view) for job in jobs]
    if next(listed, None) is None:
        return _http.ok({"jobs": rows})
    return _http.ok({"jobs": rows, "next_cursor": f"cursor_{jobs[-1].number}"})


def _listed(request: Request, ledger: Ledger, lag: float) -> Iterator[Job]:
    """The jobs that match, newest first. A cursor is a place in the ledger, so it is cheap."""
    entries, query = ledger.entries, request.query
    end = len(entries)
    if "starting_after" in query:
        end = min(end, int(query["starting_after"].removeprefix("cursor_")))
    for number in reversed(range(end)):
        job = entries[number]
        lagging = lag > 0 and request.at < job.created_at + lag
        if lagging or not ledger.find(job.id, request.account):
            continue
        if all(query[name] == getattr(job, name) for name in query.keys() & {"status", "type"}):
            yield job


# Prices and funds


def estimate(request: Request, knobs: Knobs) -> Answer:
    fields = fields_of(request.parsed())
    model = fields.get("model")
    if not isinstance(model, str):
        return _http.invalid("model", "Expected the id of a model.")
    if model in knobs.unpriceable:
        return _http.error("model_not_found")
    # Sume takes a flat body too, but then overlooks its resolution.
    flat = {name: value for name, value in fields.items() if name != "resolution"}
    usd = price_of(model, fields_of(fields.get("input", flat)), knobs)
    price = {"currency": "USD", "usd": str(usd), "usd_micros": _micros(usd)}
    return _http.ok({"model": model, **price})


def catalog(knobs: Knobs, kind: str | None = None) -> Answer:
    """The models that have a price, or those of one kind."""
    names = dict.fromkeys([*_USUAL_MODELS, *knobs.prices])
    models = [_catalog_entry(name, knobs) for name in names if name not in knobs.unpriceable]
    of_kind = [model for model in models if kind in (None, model["kind"])]
    return _http.ok({"currency": "USD", "models": of_kind})


def model_page(segments: list[str], knobs: Knobs) -> Answer:
    """Any model has one. Its id may hold slashes, so it is all the rest of the path."""
    return _http.ok(_catalog_entry(unquote("/".join(segments)), knobs))


def _catalog_entry(model: str, knobs: Knobs) -> Json:
    entry: Json = {"id": model, "name": model, "kind": media_kind(model)}
    entry["pricing"] = {"currency": "USD"}
    if not callable(knobs.prices.get(model)):  # a function has no price until it has an input
        usd = price_of(model, {}, knobs)
        entry["pricing"] |= {"from_usd": str(usd), "from_usd_micros": _micros(usd)}
    return entry


def balance(knobs: Knobs) -> Answer:
    usd = _AMPLE_BALANCE if knobs.balance_usd is None else knobs.balance_usd
    return _http.ok({"balance": usd, "currency": "USD", "balance_usd_micros": _micros(usd)})


def _micros(usd: Decimal | float) -> int:
    return round(usd * 1_000_000)


# The rate limit


@dataclass(slots=True)
class _Window:
    ends_at: float
    used: int = 0


class RateLimit:
    """Fixed windows for each credential, with reads and writes counted apart."""

    def __init__(self, knobs: Knobs) -> None:
        self._knobs = knobs
        self._windows: dict[tuple[str | None, bool], _Window] = {}

    def count(self, request: Request) -> Answer | None:
        """Returns the refusal, if the request is one too many."""
        if self._knobs.rate_limit is None:
            return None
        window, allowed, seconds_left = self._budget(request, self._knobs.rate_limit)
        if window.used >= allowed:
            scope = "read" if request.reads else "write"
            return _http.error("rate_limited", seconds_left, details={"scope": scope})
        window.used += 1
        return None

    def headers(self, request: Request) -> dict[str, str]:
        if self._knobs.rate_limit is None or not self._knobs.limit_headers:
            return {}
        window, allowed, seconds_left = self._budget(request, self._knobs.rate_limit)
        return {
            "ratelimit-limit": str(allowed),
            "ratelimit-remaining": str(max(0, allowed - window.used)),
            "ratelimit-reset": str(seconds_left),
        }

    def _budget(self, request: Request, limit: int) -> tuple[_Window, int, int]:
        """The request's window, how many requests it allows, and the whole seconds left in it."""
        slot = request.credential, request.reads
        window = self._windows.get(slot)
        if window is None or _whole_seconds(window.ends_at - request.at) <= 0:
            window = self._windows[slot] = _Window(request.at + self._knobs.rate_window)
        allowed = limit * _READS_PER_WRITE if request.reads else limit
        return window, allowed, _whole_seconds(window.ends_at - request.at)


def _whole_seconds(seconds: float) -> int:
    return math.ceil(round(seconds, 6))  # float noise must not add a second


# The shapes of a job


def webhook_event(job: Job) -> Json:
    completed = job.status == "completed"
    return {
        "event": f"job.{job.status}",
        "request_id": job.id,
        "job_id": job.id,
        "status": "OK" if completed else "ERROR",
        "payload": {"artifacts": _result(job, job.view)["artifacts"]} if completed else None,
        "error": _error_of(job),
    }


def _submitted(job: Job, view: View, *, replayed: bool) -> Json:
    common: Json = {"idempotency_hit": replayed}
    if view.knobs.readings.replay_has_usage or not replayed:
        common["usage"] = {"credits": _credits(job), "usd": str(job.usd)}
    if job.inline:
        return common | _result(job, view)
    url = f"{view.api}/v1/jobs/{job.id}"
    return {
        "request_id": job.id,
        "job": _record(job, view) | {"usage_summary": None},
        **{f"{part}_url": f"{url}/{part}" for part in ("status", "result", "events", "cancel")},
        **_progress(job, view),
        **common,
        "sync": None,
    }


def _record(job: Job, view: View) -> Json:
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


def _row(job: Job, view: View) -> Json:
    """A job as the list shows it."""
    shown = _record(job, view)
    if not view.knobs.readings.list_has_usage:
        del shown["usage_summary"]
    return shown


def _status_answer(job: Job, view: View) -> Answer:
    data = {
        "job_id": job.id,
        "sume_status": job.status,
        "status": _STATUS_SPELLINGS.get(job.status, job.status.upper()),
        "queue_position": 1 if job.status == "queued" else None,
        **_progress(job, view),
        **({"job": _record(job, view)} if view.knobs.readings.status_has_job else {}),
    }
    headers = {} if job.ended else {"x-sume-poll-after": str(view.knobs.poll_after)}
    return Answer(200, {"data": data}, headers)


def _result_answer(job: Job, view: View) -> Answer:
    if job.status == "completed":
        return _http.ok({"job_id": job.id, "result": _result(job, view)})
    code = f"job_{job.status}" if job.ended else "job_not_completed"
    return _http.error(code, details={"job_id": job.id, "status": job.status})


def _events(job: Job) -> Json:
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


def _generation_limits(places: int, queued: int, processing: int) -> Json:
    return {
        "accepted_generation_jobs_limit": places,
        "active_generation_jobs": processing,
        "queued_generation_jobs": queued,
        "accepted_generation_jobs": queued + processing,
        "queue_capacity_remaining": max(0, places - queued - processing),
    }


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
    if job.status == "canceled":  # it may have an error too, so a client must check its status
        return _http.failure("internal")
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
        "checksum_sha256": artifact_checksum(artifact_id, view.knobs.media_bytes),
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
    return None if monotonic is None else _http.timestamp(job.view.epoch + monotonic)
