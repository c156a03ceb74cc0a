"""The sandbox as an httpx transport: it streams, times out and breaks like a network's."""

from __future__ import annotations

import functools
import time
from collections.abc import AsyncIterator, Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any

import anyio

from ._content import Intake
from ._traffic import is_upload

if TYPE_CHECKING:
    from ._sandbox import Sandbox
    from ._traffic import Exchange


def transport(sandbox: Sandbox, library: ModuleType) -> Any:
    return _derive(_Transport, library.BaseTransport, library.AsyncBaseTransport)(sandbox, library)


@functools.cache
def _derive(ours: type, *theirs: type) -> type:
    """httpx and its forks share no base classes, and each checks for its own."""
    return type(f"Sandbox{ours.__name__.lstrip('_')}", (ours, *theirs), {})


class _Transport:
    def __init__(self, sandbox: Sandbox, library: ModuleType) -> None:
        self._sandbox = sandbox
        self._library = library

    # Both iterate over the stream: request.read() would make a one-shot body replayable.

    def handle_request(self, request: Any) -> Any:
        if is_upload(request.method, request.url.path):
            exchange = self._begin(request, Intake.of(request.headers, request.stream))
        else:
            exchange = self._begin(request, b"".join(request.stream))
        if wait := self._wait(request, exchange):
            time.sleep(wait)
        return self._deliver(request, exchange)

    async def handle_async_request(self, request: Any) -> Any:
        if is_upload(request.method, request.url.path):
            intake = Intake(request.headers)
            async for part in request.stream:
                intake.write(part)
            exchange = self._begin(request, intake)
        else:
            exchange = self._begin(request, b"".join([part async for part in request.stream]))
        await anyio.sleep(self._wait(request, exchange))
        return self._deliver(request, exchange)

    def _begin(self, request: Any, body: bytes | Intake) -> Exchange:
        return self._sandbox.begin(request.method, str(request.url), request.headers, body)

    def _wait(self, request: Any, exchange: Exchange) -> float:
        return self._sandbox.real_wait(min(exchange.delay, _read_timeout(request)))

    def _deliver(self, request: Any, exchange: Exchange) -> Any:
        library = self._library
        if exchange.delay > _read_timeout(request):
            exchange.request.status = exchange.request.retry_after = None
            raise library.ReadTimeout("The sandbox did not reply in time.")
        if exchange.breaks == "connect":
            raise library.ConnectError("The sandbox refused the connection.")
        if exchange.breaks == "before_reply":
            raise library.RemoteProtocolError("The sandbox disconnected without a reply.")
        stream = _derive(_Stream, library.SyncByteStream, library.AsyncByteStream)
        return library.Response(
            exchange.status,
            headers=exchange.headers,
            stream=stream(exchange, library),
            extensions={"http_version": b"HTTP/1.1"},
        )


class _Stream:
    def __init__(self, exchange: Exchange, library: ModuleType) -> None:
        self._exchange = exchange
        self._library = library

    def __iter__(self) -> Iterator[bytes]:
        yield from self._exchange.chunks()
        if self._exchange.breaks == "mid_body":
            raise self._library.RemoteProtocolError("The sandbox disconnected in mid-reply.")

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for chunk in self:
            yield chunk


def _read_timeout(request: Any) -> float:
    seconds = request.extensions.get("timeout", {}).get("read")
    return float("inf" if seconds is None else seconds)
