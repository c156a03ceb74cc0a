"""The sandbox's paid routes: a submit replays its key, is refused, or makes a job."""

import re
from dataclasses import replace
from decimal import Decimal

from . import _shapes
from ._key_memory import KeyMemory, KeyUse
from ._knobs import Knobs
from ._ledger import IMAGES, Failure, Job, Ledger
from ._prices import hold_for
from ._shapes import Answer, Json, View
from ._traffic import Request
from ._uploads import Uploads

_SYNC_SECONDS = 30.0
_AMPLE_QUEUE = 1_000_000
_VALID_KEY = re.compile(r"[ -~]{1,255}")


class Submits:
    def __init__(self, knobs: Knobs, ledger: Ledger, keys: KeyMemory, uploads: Uploads) -> None:
        self._knobs = knobs
        self._ledger = ledger
        self._keys = keys
        self._uploads = uploads

    def answer(self, request: Request, view: View, epoch: float) -> Answer:
        if request.key is not None and not _VALID_KEY.fullmatch(request.key):
            return _shapes.invalid("Idempotency-Key", "Expected 1 to 255 printable characters.")
        earlier = self._keys.recall(request)
        if earlier and (answer := self._repeat(request, earlier, view)):
            return answer
        usd = hold_for(request, self._knobs)
        if refusal := self._admit(usd):
            self._keys.remember_refusal(request, refusal)
            return refusal
        job = self._ledger.add(request, view, epoch, usd, self._fault_of_input(request))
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

    def _fault_of_input(self, request: Request) -> Failure | None:
        if not self._uploads.has_expired_link(request):
            return None
        return Failure(_shapes.failure("validation") | {"public_reason": "input_media_unreachable"})

    def _admit(self, usd: Decimal) -> Answer | None:
        balance = self._knobs.balance_usd
        if balance is not None and balance < float(usd):
            details = {"required_usd": str(usd), "available_usd": f"{balance:.2f}"}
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
        return _shapes.generation_limits(places, queued, processing)
