"""urllib, which only `install` reaches.

We hook two methods of every opener. `open` silences other tracers, and gives an `HTTPError` our ids
and next step. `_open` is where httpx has its transport: under auth, cookies and redirects, and over
the proxies and TLS. urllib has no public name for that place.
"""

import copy
import io
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from functools import partial
from http import HTTPStatus
from http.client import HTTPException, HTTPMessage, HTTPResponse, IncompleteRead, InvalidURL
from types import SimpleNamespace
from typing import Any, NoReturn
from urllib.error import HTTPError, URLError
from urllib.request import OpenerDirector, Request

from .._calls.call import Outcome, Send, Target
from .._errors import APIError, SumeError
from .._io import run_blocking
from .._redaction.text import redact
from .._sume.replies import Reply
from . import admission
from .admission import Changes, Guard, RequestInfo
from .bodies import CHUNK, as_file
from .errors import Errors, failed_to_connect, harmless_headers, is_connection_fault
from .hooks import Hooks
from .wire import PROTOCOLS, FileWire, Incoming, changed

Method = Callable[..., Any]

_HANDLED = "sume_handled"  # an attribute of our copies, which a proxy's handler may open afresh
_ERROR = "sume.error"  # a response's extension, for `open` to raise

# The request that a call began with, before any redirect or auth handler.
_first_request: ContextVar[Any] = ContextVar("sume_transport.request", default=None)


# Errors


def _transient(error: Exception) -> Exception | None:
    if isinstance(error, URLError):
        transient = isinstance(error.reason, Exception) and _transient(error.reason) is not None
    elif isinstance(error, HTTPException):
        transient = not isinstance(error, InvalidURL)
    else:
        transient = is_connection_fault(error)
    return error if transient else None


def _with_response(error: SumeError, response: Any) -> SumeError:
    """An `APIError` is also an `HTTPError`, whose `code` is the status and which can be read."""
    copy: Any = ERRORS.with_response(error, response)
    if isinstance(error, APIError):
        text = f"{response.reason}. {error}"
        HTTPError.__init__(copy, response.url, response.status, text, response.headers, response)
    return copy  # type: ignore[no-any-return]


def _as_message(headers: dict[str, str]) -> HTTPMessage:
    message = HTTPMessage()
    for name, value in headers.items():
        message[name] = value
    return message


def _harmless(fact: Any) -> Any:
    if isinstance(fact, Request):
        return Request(redact(fact.full_url.partition("?")[0]), method=fact.get_method())
    if isinstance(fact, HTTPMessage):
        return _as_message(harmless_headers(fact))  # type: ignore[arg-type]
    if hasattr(fact, "close") or callable(fact):  # the response, and what an HTTPError took of it
        return io.BytesIO()
    return redact(fact)


ERRORS = Errors(
    request=Request,
    base=URLError,
    status=HTTPError,
    timeout=TimeoutError,
    damaged=URLError,
    unreachable=URLError,
    bad_header=ValueError,
    transient=_transient,
    harmless=_harmless,
)


# Putting a guard on every opener


def _open(
    guard: Guard, _opener: Any, open_: Method, fullurl: Any, *args: Any, **kwargs: Any
) -> Any:
    request = Request(fullurl) if isinstance(fullurl, str) else fullurl
    info = _info(guard, request)
    place = info and admission.locate(guard, info)
    if not place:
        return open_(request, *args, **kwargs)
    token = _first_request.set(_first_request.get() or request)
    try:
        with guard.telemetry.alone(private=place.route.transfer):
            return open_(request, *args, **kwargs)
    except HTTPError as refusal:
        response = refusal.fp
        error = getattr(response, "extensions", {}).get(_ERROR)
        if error is None or isinstance(refusal, SumeError):
            raise
        # As our context, urllib's own error lives on. It closes the response when it is collected.
        raise _with_response(error, response) from None
    finally:
        _first_request.reset(token)


def _open_once(guard: Guard, opener: Any, open_once: Method, request: Any, data: Any = None) -> Any:
    info = _info(guard, request)
    place = info and admission.locate(guard, info)
    if not (info and place):
        changes = admission.changes_elsewhere(guard, info)
        return open_once(_with_changes(request, changes) if changes else request, data)
    own, sent = _lowered(opener.addheaders), _lowered(_headers_of(request).items())
    first = _first_request.get() or request
    senders = partial(admission.senders, opener, own, sent, request, first)
    target, changes = admission.describe(guard, info, place, ERRORS, senders)
    return run_blocking(UrllibWire(opener, open_once, request, target, changes).serve(guard))


HOOKS = Hooks(OpenerDirector, {"open": _open, "_open": _open_once})


def _info(guard: Guard, request: Any) -> RequestInfo | None:
    if hasattr(request, _HANDLED):
        return None
    # urllib calls a request unverifiable when it follows a redirect.
    redirected = request.unverifiable and _first_request.get() is not None
    method, headers = request.get_method(), _headers_of(request).items()
    return admission.info_of(guard, method, request.full_url, headers, redirected=redirected)


def _lowered(headers: Any) -> dict[str, Any]:
    return {name.lower(): value for name, value in headers}


# Sending one request


class UrllibWire(FileWire):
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
        self._headers = _headers_of(request)

    def _replace_body(self, content: bytes, rest: Any) -> bool:
        again = super()._replace_body(content, rest)
        if again and self.request.data is not None:
            self.request.data = content  # for an auth handler
        return again

    def _copy(self, send: Send, url: str | None, changes: Changes) -> Any:
        request = copy.copy(self.request)
        if url:
            request = Request(url, send.internal_json)
            request.timeout = self.request.timeout
        else:
            request.headers, request.unredirected_hdrs = {}, {}
            request.data = self._content_to_send()
        return _ready(request, changed(self._headers.items(), changes))

    def _bare_get(self, link: str, headers: Mapping[str, str], timeout: float | None) -> Any:
        request = Request(link)
        request.timeout = timeout or self.request.timeout
        return _ready(request, headers)

    async def _send(self, request: Any) -> Incoming:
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
        response = _response_of(file, incoming.status, earlier.msg, earlier.headers)
        response.version = getattr(earlier, "version", 11)
        response.length = len(content) if rest is None else None
        return response

    def _new_response(self, status: HTTPStatus, headers: dict[str, str], content: bytes) -> Any:
        return _response_of(io.BytesIO(content), status.value, status.phrase, _as_message(headers))

    def _annotate(self, reply: Reply, outcome: Outcome) -> None:
        response = reply.response
        response.request, response.url = self.request, self.request.full_url
        response.extensions = {"sume": outcome.info, _ERROR: outcome.error}

    def _raise(self, error: SumeError, response: Any) -> NoReturn:
        raise _with_response(error, response)

    def _never_left(self, error: Exception) -> bool:
        # A handler of the application's own may have tried more than once.
        handlers = self._opener.handle_open.get(self.request.type, ())
        stock = all(type(handler).__module__ == "urllib.request" for handler in handlers)
        return stock and failed_to_connect(error)


def _headers_of(request: Request) -> dict[str, Any]:
    return {**request.headers, **request.unredirected_hdrs}  # the latter win, as they are sent


def _with_changes(request: Request, changes: Changes) -> Request:
    return _ready(copy.copy(request), changed(_headers_of(request).items(), changes))


def _response_of(file: Any, status: int, reason: str, headers: Any) -> Any:
    """The same class as urllib gives, over a body that is already unframed."""
    socket: Any = SimpleNamespace(makefile=lambda _mode: file)
    response: Any = HTTPResponse(socket)
    response.status = response.code = status
    response.reason = response.msg = reason
    response.headers, response.version = headers, 11
    response.chunked, response.length, response.will_close = False, None, True
    response.flush = lambda: None  # closing flushes the file, which the collector may have closed
    return response


def _ready(request: Request, headers: Mapping[str, Any]) -> Request:
    request.headers, request.unredirected_hdrs = {}, {}
    for name, value in headers.items():
        request.add_header(name, value)
    setattr(request, _HANDLED, True)
    return request


def _chunks(response: Any) -> Iterator[bytes]:
    while chunk := response.read(CHUNK):
        yield chunk
    if missing := getattr(response, "length", None):  # only a read of the whole would say so
        raise IncompleteRead(b"", missing)
