"""The sandbox's paid routes: a submit replays its key, is refused, or makes a job."""

import re
from dataclasses import replace

from . import _shapes
from ._key_memory import KeyMemory, KeyUse
from ._knobs import Knobs
from ._ledger import Job, Ledger
from ._shapes import PRICE_USD, Answer, Json, View
from ._traffic import Request

_SYNC_SECONDS = 30.0
_AMPLE_QUEUE = 1_000_000
_VALID_KEY = re.compile(r"[ -~]{1,255}")


class Submits:
    def __init__(self, knobs: Knobs, ledger: Ledger, keys: KeyMemory) -> None:
        self._knobs = knobs
        self._ledger = ledger
        self._keys = keys

    def answer(self, request: Request, view: View, epoch: float) -> Answer:
        if request.key is not None and not _VALID_KEY.fullmatch(request.key):
            return _shapes.invalid("Idempotency-Key", "Expected 1 to 255 printable characters.")
        earlier = self._keys.recall(request)
        if earlier and (answer := self._repeat(request, earlier, view)):
            return answer
        if refusal := self._admit():
            self._keys.remember_refusal(request, refusal)
            return refusal
        job = self._ledger.add(request, view, epoch)
        self._keys.remember(request, job)
        return self._accepted(job, request.at, view, replayed=False)

    def _repeat(self, request: Request, earlier: KeyUse, view: View) -> Answer | None:
        """The answer to a key that was seen before, or None if it runs again."""
        readings, first, job = self._knobs.readings, earlier.request, earlier.outcome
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
        balance = self._knobs.balance_usd
        if balance is not None and balance < PRICE_USD:
            details = {"required_usd": f"{PRICE_USD}", "available_usd": f"{balance:.2f}"}
            return _shapes.error("insufficient_funds", details=details)
        if not self._queue()["queue_capacity_remaining"]:
            return _shapes.error("queue_full", self._knobs.queue_retry_after)
        return None

    def _accepted(self, job: Job, now: float, view: View, *, replayed: bool) -> Answer:
        knobs = self._knobs
        held = 0.0
        if job.mode in ("sync", "subscribe") and not job.ended:
            held = min(job.due_at - now, _SYNC_SECONDS)
            if job.due_at <= now + _SYNC_SECONDS:  # shown as it will be when the reply is due
                job = replace(job, status=job.outcome, started_at=now, ended_at=job.due_at)
        data = _shapes.submitted(job, view, replayed=replayed)
        if knobs.limit_headers:
            data["generation_limits"] = self._queue()
        if replayed:
            return Answer(knobs.readings.replay_status, {"data": data}, delay=held)
        return Answer(200 if job.ended else 202, {"data": data}, delay=max(held, knobs.latency))

    def _queue(self) -> Json:
        places = _AMPLE_QUEUE if self._knobs.queue_places is None else self._knobs.queue_places
        queued, processing = self._ledger.statuses["queued"], self._ledger.statuses["processing"]
        return _shapes.generation_limits(places, queued, processing)
