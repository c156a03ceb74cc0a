"""The sandbox's webhooks: what each says, when it is due, and the threads that send them.

The `Outbox` does no I/O, and is used under the sandbox's lock. While the sandbox is being served,
`delivering` gives each delivery that is due a thread, which posts it outside the lock.
"""

import heapq
import hmac
import http.client
import ipaddress
import itertools
import json
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import httpx

from . import _http
from ._api import webhook_event
from ._http import Answer
from ._state import Job, Knobs

_MOST_ATTEMPTS = 10
_ANSWER_SECONDS = 10
_MOST_AT_ONCE = 16
# We poll for what is due, since a test's own clock can jump ahead without waking anybody.
_POLL_SECONDS = 0.02


# What is due


class Webhook(NamedTuple):
    """A signed delivery, as its receiver gets it."""

    body: bytes
    headers: dict[str, str]


@dataclass(frozen=True, slots=True)
class Delivery:
    """One attempt to deliver a webhook. `status` is the receiver's, or None if it gave none."""

    job: Job = field(repr=False)
    url: str = field(repr=False)
    address: tuple[str, int] | None = field(repr=False)
    body: bytes = field(repr=False)
    attempt: int = 1
    status: int | None = None

    @property
    def job_id(self) -> str:
        return self.job.id

    @property
    def dialled(self) -> bool:
        return self.address is not None

    @property
    def received(self) -> bool:
        return self.status is not None and 200 <= self.status < 300


class Outbox:
    """The deliveries that are waiting for their time, and the attempts that are over."""

    def __init__(self, knobs: Knobs) -> None:
        self.attempts: list[Delivery] = []
        self._knobs = knobs
        self._agenda: list[tuple[float, int, Delivery]] = []  # a heap
        self._order = itertools.count()

    def announce(self, job: Job, now: float) -> None:
        """Tell of a job's end, if its submit asked for that."""
        if job.webhook_url is None:
            return
        delivery = Delivery(job, job.webhook_url, _loopback_address(job.webhook_url), body_of(job))
        if delivery.dialled:
            heapq.heappush(self._agenda, (now, next(self._order), delivery))
        else:
            self._record(delivery, now)

    def redeliver(self, job: Job | None, now: float) -> Answer:
        if job is None:
            return _http.error("not_found")
        if job.webhook_url is None:
            return _http.invalid("webhook_url", "This job was submitted with none.")
        if not job.ended:
            return _http.error("job_not_completed")
        self.announce(job, now)
        return _http.ok({"job_id": job.id})

    def take(self, now: float) -> Delivery | None:
        """The next delivery that is due. Whoever takes it calls `settle`."""
        if not self._agenda or self._agenda[0][0] > now:
            return None
        return heapq.heappop(self._agenda)[-1]

    def settle(self, delivery: Delivery, status: int | None, now: float) -> None:
        made = replace(delivery, status=status)
        self._record(made, now)
        if not made.received and made.attempt < _MOST_ATTEMPTS:
            due = now + self._knobs.redelivery_seconds * 2 ** (made.attempt - 1)
            again = replace(delivery, attempt=made.attempt + 1)
            heapq.heappush(self._agenda, (due, next(self._order), again))

    def _record(self, delivery: Delivery, now: float) -> None:
        self.attempts.append(delivery)
        delivery.job.deliveries += (now,)


def body_of(job: Job) -> bytes:
    return json.dumps(webhook_event(job)).encode()


def sign(body: bytes, knobs: Knobs, time_of_day: float) -> Webhook:
    timestamp = str(int(time_of_day))
    signed = f"{timestamp}.".encode() + body
    live = knobs.webhook_secret
    secrets = [live] if isinstance(live, str) else live
    digests = [hmac.digest(secret.encode(), signed, "sha256") for secret in secrets]
    headers = {
        "content-type": "application/json",
        "x-sume-webhook-timestamp": timestamp,
        "x-sume-webhook-signature": ",".join(f"sume-v1={digest.hex()}" for digest in digests),
    }
    return Webhook(body, headers)


def _loopback_address(url: str) -> tuple[str, int] | None:
    """Where to dial, if this is plain HTTP to this machine. No name is ever looked up."""
    try:
        parts = httpx.URL(url)
        address = ipaddress.ip_address("127.0.0.1" if parts.host == "localhost" else parts.host)
    except (httpx.InvalidURL, ValueError):
        return None
    port = 80 if parts.port is None else parts.port
    if parts.scheme == "http" and address.is_loopback and 0 < port < 65536:
        return str(address), port
    return None


# Sending it


@contextmanager
def delivering(
    next_due: Callable[[], Delivery | None], deliver: Callable[[Delivery], None]
) -> Iterator[None]:
    stopping = threading.Event()
    places = threading.Semaphore(_MOST_AT_ONCE)

    def dispatch() -> None:
        while not stopping.is_set():
            if not places.acquire(timeout=_POLL_SECONDS):
                continue
            if delivery := next_due():
                _start(deliver_and_release, delivery)
            else:
                places.release()
                stopping.wait(_POLL_SECONDS)

    def deliver_and_release(delivery: Delivery) -> None:
        try:
            deliver(delivery)
        finally:
            places.release()

    dispatcher = _start(dispatch)
    try:
        yield
    finally:
        stopping.set()
        dispatcher.join()


def _start(task: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=task, args=arguments, name="sume-webhooks", daemon=True)
    thread.start()
    return thread


def post(delivery: Delivery, webhook: Webhook) -> int | None:
    """Returns the receiver's status, or None if it gave none."""
    assert delivery.address  # or it would never have been due
    # http.client knows of no proxy and follows no redirect, so only this address is dialled.
    connection = http.client.HTTPConnection(*delivery.address, timeout=_ANSWER_SECONDS)
    url = httpx.URL(delivery.url)
    headers = webhook.headers | {"host": url.netloc.decode()}
    try:
        with closing(connection):
            connection.request("POST", url.raw_path.decode(), webhook.body, headers)
            with connection.getresponse() as response:
                return response.status
    except (OSError, http.client.HTTPException):
        return None
