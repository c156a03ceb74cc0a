"""A `Wire` over an opener's handlers."""

import copy
from collections.abc import Callable, Iterator
from http.client import HTTPResponse, IncompleteRead
from types import SimpleNamespace
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request

from .._adapter.admission import Changes
from .._adapter.faults import failed_to_connect
from .._adapter.files import CHUNK, PROTOCOLS, FileWire, as_file, changed
from .._adapter.wire import Incoming
from .._calls.call import Target
from .._flow.steps import Send
from .errors import ERRORS, is_passing

HANDLED = "sume_handled"  # an attribute of our copies, which a proxy's handler may open afresh


class Wire(FileWire):
    errors = ERRORS

    def __init__(
        self,
        opener: Any,
        open_once: Callable[[Request], Any],
        request: Request,
        target: Target,
        changes: Changes,
    ) -> None:
        super().__init__(request, request.data, target, changes, getattr(request, "extensions", {}))
        self._opener = opener
        self._open_once = open_once
        self._headers = headers_of(request)

    def _request_headers(self) -> Any:
        return self._headers.items()

    def _replace_body(self, content: bytes, rest: Any) -> bool:
        again = super()._replace_body(content, rest)
        if again and self.request.data is not None:
            self.request.data = content  # for an auth handler
        return again

    def _copy(self, step: Send, url: str | None, changes: Changes) -> Any:
        request = copy.copy(self.request)
        if url:
            request = Request(url)
            request.timeout = self.request.timeout
        else:
            request.headers, request.unredirected_hdrs = {}, {}
            request.data = self._content_to_send()
        return _ready(request, changed(self._headers.items(), changes))

    def _bare_get(self, link: str) -> Any:
        request = Request(link)
        if request.type not in ("http", "https"):
            raise ValueError("not an HTTP URL")
        request.timeout = self.request.timeout
        return _ready(request, {})

    def _send(self, request: Any) -> Incoming:
        try:
            response = self._open_once(request)
        except HTTPError as refusal:  # a proxy's handler went through the whole opener
            response = refusal.fp
        headers = {name.lower(): value for name, value in response.headers.items()}
        protocol = PROTOCOLS.get(getattr(response, "version", 0))
        return Incoming(
            response, response.code, headers, protocol, _chunks(response), response.close
        )

    def _hand_on(self, incoming: Incoming, content: bytes, rest: Any) -> Any:
        earlier = incoming.response
        if rest is not None and not content:
            return earlier
        file = as_file(content, rest, incoming.close)
        response = response_of(file, incoming.status, earlier.msg, earlier.headers)
        response.version = getattr(earlier, "version", 11)
        response.length = len(content) if rest is None else None
        return response

    def _passing(self, error: Exception) -> Exception | None:
        return error if is_passing(error) else None

    def _never_left(self, error: Exception) -> bool:
        # A handler of the application's own may have tried more than once.
        handlers = self._opener.handle_open.get(self.request.type, ())
        stock = all(type(handler).__module__ == "urllib.request" for handler in handlers)
        return stock and failed_to_connect(error)


def headers_of(request: Request) -> dict[str, Any]:
    return {**request.headers, **request.unredirected_hdrs}  # the latter win, as they are sent


def with_changes(request: Request, changes: Changes) -> Request:
    return _ready(copy.copy(request), changed(headers_of(request).items(), changes))


def response_of(file: Any, status: int, reason: str, headers: Any) -> Any:
    """The same class as urllib gives, over a body that is already unframed."""
    socket: Any = SimpleNamespace(makefile=lambda _mode: file)
    response: Any = HTTPResponse(socket)
    response.status = response.code = status
    response.reason = response.msg = reason
    response.headers, response.version = headers, 11
    response.chunked, response.length, response.will_close = False, None, True
    response.flush = lambda: None  # closing flushes the file, which the collector may have closed
    return response


def _ready(request: Request, headers: dict[str, Any]) -> Request:
    request.headers, request.unredirected_hdrs = {}, {}
    for name, value in headers.items():
        request.add_header(name, value)
    setattr(request, HANDLED, True)
    return request


def _chunks(response: Any) -> Iterator[bytes]:
    while chunk := response.read(CHUNK):
        yield chunk
    if missing := getattr(response, "length", None):  # only a read of the whole would say so
        raise IncompleteRead(b"", missing)
