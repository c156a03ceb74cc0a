"""Sends the sandbox's webhooks while it is being served."""

import http.client
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import NamedTuple

import httpx

from ._webhooks import Webhook

_ANSWER_SECONDS = 10
_MOST_AT_ONCE = 16
# The sandbox's clock may be a test's own, which jumps and wakes nobody. So we look.
_LOOK_SECONDS = 0.02


class Parcel(NamedTuple):
    address: tuple[str, int]
    url: str
    webhook: Webhook
    settle: Callable[[int | None], None]  # takes the receiver's status


@contextmanager
def delivering(next_due: Callable[[], Parcel | None]) -> Iterator[None]:
    stopping = threading.Event()
    places = threading.Semaphore(_MOST_AT_ONCE)

    def dispatch() -> None:
        while not stopping.is_set():
            if not places.acquire(timeout=_LOOK_SECONDS):
                continue
            if parcel := next_due():
                _start(deliver, parcel)
            else:
                places.release()
                stopping.wait(_LOOK_SECONDS)

    def deliver(parcel: Parcel) -> None:
        try:
            parcel.settle(_post(parcel))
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


def _post(parcel: Parcel) -> int | None:
    # http.client knows of no proxy and follows no redirect, so only this address is dialled.
    connection = http.client.HTTPConnection(*parcel.address, timeout=_ANSWER_SECONDS)
    url = httpx.URL(parcel.url)
    headers = parcel.webhook.headers | {"host": url.netloc.decode()}
    try:
        with closing(connection):
            connection.request("POST", url.raw_path.decode(), parcel.webhook.body, headers)
            with connection.getresponse() as response:
                return response.status
    except (OSError, http.client.HTTPException):
        return None
