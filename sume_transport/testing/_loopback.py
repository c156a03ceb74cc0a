"""The sandbox as HTTP/1.1 on 127.0.0.1: one port for the API and media, and one for storage."""

from __future__ import annotations

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from ._content import Intake
from ._traffic import is_upload

if TYPE_CHECKING:
    from ._sandbox import Sandbox

_HOST = "127.0.0.1"
_CHUNK_BYTES = 64 * 1024


@contextmanager
def serve(sandbox: Sandbox, port: int) -> Iterator[str]:
    with _listen(sandbox, 0) as storage, _listen(sandbox, port, storage) as api:
        yield api


@contextmanager
def _listen(sandbox: Sandbox, port: int, storage: str | None = None) -> Iterator[str]:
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

    def __init__(self, sandbox: Sandbox, port: int, storage: str | None) -> None:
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
            exchange.request.status = exchange.request.retry_after = None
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
            if not (chunk := self.rfile.read(min(size, _CHUNK_BYTES))):
                raise ConnectionError("The client left in mid-request.")
            size -= len(chunk)
            yield chunk
