"""The two ways to reach the sandbox: as an httpx transport, and as HTTP/1.1 on 127.0.0.1.

Both hand each request to `Backend.begin`, and then deliver its reply as a network would: late, cut
short or not at all, if a fault says so. On a socket, one port serves the API and the media, and
another the storage.
"""

import functools
import socket
import threading
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from types import ModuleType
from typing import Any, Protocol
from urllib.parse import urlsplit

import anyio

from ._http import CHUNK_BYTES, Exchange, Intake, is_upload

_HOST = "127.0.0.1"


class Backend(Protocol):
    """What a server needs of `Sandbox`, which it cannot import, since that imports this file."""

    def begin(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str],
        body: bytes | Intake = b"",
        *,
        hosts_media: bool = False,
        storage: str | None = None,
    ) -> Exchange: ...

    def real_wait(self, seconds: float) -> float: ...


# In process


def transport(sandbox: Backend, library: ModuleType) -> Any:
    return _derive(_Transport, library.BaseTransport, library.AsyncBaseTransport)(sandbox, library)


@functools.cache
def _derive(ours: type, *theirs: type) -> type:
    """httpx and its forks share no base classes, and each checks for its own."""
    return type(f"Sandbox{ours.__name__.lstrip('_')}", (ours, *theirs), {})


class _Transport:
    def __init__(self, sandbox: Backend, library: ModuleType) -> None:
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
            exchange.request.status = exchange.request.retry_after = None  # it got no reply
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


# On a socket


@contextmanager
def serve(sandbox: Backend, port: int) -> Iterator[str]:
    with _listen(sandbox, 0) as storage, _listen(sandbox, port, storage) as api:
        yield api


@contextmanager
def _listen(sandbox: Backend, port: int, storage: str | None = None) -> Iterator[str]:
    with _Server(sandbox, port, storage) as server:
        accepting = threading.Thread(target=server.accept, name="sume-sandbox", daemon=True)
        accepting.start()
        try:
            yield server.url
        finally:
            server.stopping.set()
            # A last connection wakes the thread at once, where serve_forever() would poll.
            socket.create_connection((_HOST, server.port)).close()
            accepting.join()
            for connection in server.connections.copy():
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)


class _Server(ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 4096

    def __init__(self, sandbox: Backend, port: int, storage: str | None) -> None:
        super().__init__((_HOST, port), _Handler)
        self.sandbox = sandbox
        self.storage = storage
        self.port = self.server_address[1]
        self.url = f"http://{_HOST}:{self.port}"
        self.stopping = threading.Event()
        self.connections: set[socket.socket] = set()

    def accept(self) -> None:
        while not self.stopping.is_set():
            self.handle_request()

    def process_request(self, request: Any, client_address: Any) -> None:
        self.connections.add(request)
        super().process_request(request, client_address)

    def close_request(self, request: Any) -> None:
        self.connections.discard(request)
        super().close_request(request)


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with suppress(ConnectionError):  # clients under test are killed at any moment
            super().handle()

    def log_message(self, format: str, *args: Any) -> None:
        """Say nothing: a request line may hold a signed URL."""

    def _respond(self) -> None:
        sandbox, target = self.server.sandbox, urlsplit(self.path)
        url = f"{self.server.url}{target.path}?{target.query}"
        headers = {name.lower(): value for name, value in self.headers.items()}
        upload = is_upload(self.command, target.path)
        try:
            body = Intake.of(headers, self._body()) if upload else b"".join(self._body())
        except ValueError:
            self.send_error(400, "Malformed body framing")
            return
        exchange = sandbox.begin(
            self.command, url, headers, body, hosts_media=True, storage=self.server.storage
        )
        wait = min(sandbox.real_wait(exchange.delay), threading.TIMEOUT_MAX)
        if self.server.stopping.wait(wait) or exchange.breaks in ("connect", "before_reply"):
            exchange.request.status = exchange.request.retry_after = None  # it got no reply
            self.close_connection = True
            return
        self.send_response_only(exchange.status)
        for name, value in exchange.headers.items():
            self.send_header(name, value)
        self.end_headers()
        for chunk in exchange.chunks():
            self.wfile.write(chunk)
        if exchange.breaks:
            self.close_connection = True

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_OPTIONS = _respond

    def _body(self) -> Iterator[bytes]:
        if self.headers.get("transfer-encoding", "").lower() != "chunked":
            yield from self._read(int(self.headers.get("content-length", 0)))
            return
        while size := int(self.rfile.readline().partition(b";")[0], 16):
            yield from self._read(size)
            self.rfile.readline()
        while self.rfile.readline().strip():  # trailers
            pass

    def _read(self, size: int) -> Iterator[bytes]:
        while size > 0:
            if not (chunk := self.rfile.read(min(size, CHUNK_BYTES))):
                raise ConnectionError("The client left in mid-request.")
            size -= len(chunk)
            yield chunk
