"""httpx and httpx2, sync and async.

A client asks `_transport_for_url` which of its proxies and mounts serves each request. We give the
instance its own version of that method, which puts a guard in front of whichever it is. Tracers and
mocking libraries patch the classes underneath, and come and go without disturbing us.

This module must not import httpx, because `install` answers that import by importing this module.
`library` is httpx or httpx2, whichever the client or request in hand belongs to.
"""

import weakref
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, partial
from http import HTTPStatus
from typing import Any

import wrapt

from .._calls.call import Outcome, Send, Target
from .._io import ASYNC, BLOCKING, IO, run_blocking
from .._redaction.text import redact
from .._settings import Settings
from .._sume.replies import Lost, Reply
from .._sume.routes import is_read
from . import admission, bodies, hooks, httpx_of
from .admission import Changes, Guard, RequestInfo
from .bodies import Chunks, Hashing
from .client import CONNECT_TIMEOUT, STALL_TIMEOUT, SUBMITTED, Client, Submitted, params_of
from .errors import Errors, harmless_headers, is_connection_fault
from .wire import NO_CACHE, Incoming, Wire, raise_with, shorter

SUBMIT_READ_TIMEOUT = 60.0  # seconds; Sume holds the reply to a sync submit for up to 30

# All the private names of httpx that we use. `enable` and `install` check that they are there.
_ROUTES, _SENDS, _TRANSPORT = "_transport_for_url", "_send_single_request", "_transport"
_SOURCE = "_stream"  # the iterator or file inside a request's stream

# Extensions of a request.
_HANDLED = "sume.handled"  # it is our copy, so a guard further in must leave it alone
_REDIRECTED = "sume.redirected"  # it follows a redirect that Sume began
_OBEY_NO_CACHE = {"caching": {"rfc": True}}  # or else hishel ignores Cache-Control

_DEFAULT_TIMEOUT = {"connect": 5.0, "read": 5.0, "write": 5.0, "pool": 5.0}
_PROTOCOLS = {b"HTTP/1.0": "1.0", b"HTTP/1.1": "1.1", b"HTTP/2": "2"}
_OWN_PACKAGES = ("httpx", "httpx2")
_HTTP2_RACES = ("in state", "Max outbound streams")  # h2's words for a closed or full connection

_patches: dict[type, Any] = {}  # what `install` has put on each class of client
_attached_by_install: "weakref.WeakSet[Any]" = weakref.WeakSet()
# The last submit in this context that got a 401 or 403, and that an auth flow may send again.
_refused: "ContextVar[weakref.ref[Any] | None]" = ContextVar("sume_transport.refused", default=None)


# Putting a guard on a client


def enable(client: Any, options: Mapping[str, Any]) -> None:
    _require(client.__class__, _ROUTES, _SENDS)
    _require(client, _TRANSPORT)
    _check_streams(httpx_of(client))
    earlier = [getattr(client, name) for name in (_ROUTES, _TRANSPORT)]
    guards = [each.guard for each in earlier if isinstance(each, _Router | Guarded) and each.guard]
    guard = Guard(guards[0].settings if guards else Settings(), options, "transport")
    setattr(client, _ROUTES, _Router(client, guard))


def install(library: Any) -> None:
    """Have each client, made before or after, get a router when it first sends."""
    for kind in (library.Client, library.AsyncClient):
        if kind not in _patches:
            _require(kind, _ROUTES, _SENDS)
            _check_streams(library)
            _patches[kind] = wrapt.wrap_function_wrapper(kind, _SENDS, _attach_and_send)


def uninstall() -> None:
    for client in list(_attached_by_install):
        if vars(client)[_ROUTES].guard is None:
            delattr(client, _ROUTES)
    _attached_by_install.clear()
    for kind, patch in list(_patches.items()):
        if vars(kind)[_SENDS] is patch:  # if another has wrapped it since, it stays and is idle
            setattr(kind, _SENDS, _patches.pop(kind).__wrapped__)


def _attach_and_send(send: Callable[..., Any], client: Any, args: Any, kwargs: Any) -> Any:
    _attach_if_installed(client)
    return send(*args, **kwargs)


def _attach_if_installed(client: Any) -> None:
    if hooks.installed and _ROUTES not in vars(client):
        with hooks.lock:
            vars(client).setdefault(_ROUTES, _Router(client, None))
            _attached_by_install.add(client)


@cache
def _check_streams(library: Any) -> None:
    url = "https://api.sume.com"
    _require(library.Request("PUT", url, content=[b""]).stream, _SOURCE)
    multipart = library.Request("POST", url, files={"file": b""}).stream
    _require(multipart, "fields")
    _require(multipart.fields[0], "file")


def _require(owner: object, *names: str) -> None:
    for name in names:
        if not hasattr(owner, name):
            raise RuntimeError(
                f"This version of httpx has no {name}, so its clients cannot be enabled. Upgrade"
                " sume_transport, or pass transport=SumeTransport(inner) to the client."
            )


class _Router:
    """An enabled client's own `_transport_for_url`."""

    def __init__(self, client: Any, guard: Guard | None) -> None:
        self.guard = guard  # None for whichever `install` has set
        self._client = client

    def __call__(self, url: Any) -> Any:
        inner = getattr(self._client.__class__, _ROUTES)(self._client, url)
        guard = self.guard or (None if isinstance(inner, Guarded) else hooks.installed)
        return Guarded(inner, guard, self._client) if guard else inner


class Guarded:
    """Any transport behind a guard. It is cheap to make, and owns nothing."""

    def __init__(self, inner: Any, guard: Guard, client: Any = None) -> None:
        self.inner = inner
        self.guard = guard
        self._client = client  # None in a `SumeTransport`, which is not told of its client

    def handle_request(self, request: Any) -> Any:
        inner = self.inner or self._default_inner(request, "Client")
        admitted = self._admit(inner, request, BLOCKING)
        if type(admitted) is not HttpxWire:
            return inner.handle_request(admitted)
        return run_blocking(admitted.serve(self.guard))

    async def handle_async_request(self, request: Any) -> Any:
        inner = self.inner or self._default_inner(request, "AsyncClient")
        admitted = self._admit(inner, request, ASYNC)
        if type(admitted) is not HttpxWire:
            return await inner.handle_async_request(admitted)
        return await admitted.serve(self.guard)

    def _admit(self, inner: Any, request: Any, io: IO) -> Any:
        """Returns a wire for a request that is ours. For any other, the request to pass on."""
        guard, extensions, url = self.guard, request.extensions, request.url
        if _HANDLED in extensions:
            return request
        method, headers, redirected = request.method, request.headers.raw, _REDIRECTED in extensions
        origin = f"{url.scheme}://{url.netloc.decode('ascii')}"
        if not (
            redirected or admission.may_be_ours(guard, method, origin, lambda: url.path, headers)
        ):
            return request
        info = RequestInfo(method, origin, url.path, url.query, headers, redirected)
        place = admission.locate(guard, info)
        if place is None:
            changes = admission.changes_elsewhere(guard, info)
            return _with_changes(request, changes) if changes else request
        library = httpx_of(request)
        senders = partial(self._senders, request)
        target, changes = admission.describe(guard, info, place, _errors_of(library), senders)
        return HttpxWire(library, io, inner, self._client, request, target, changes)

    def _senders(self, request: Any) -> list[object]:
        requests = _same_send(request)
        client = self._client
        if client is None:
            return list(map(weakref.ref, requests))
        return admission.senders(client, client.headers, request.headers, *requests)

    def _default_inner(self, request: Any, client_class: str) -> Any:
        return self.inner


def _same_send(request: Any) -> list[Any]:
    """Returns the request, and the refused one that an auth flow has made it from, if any.

    Each request that the program gives to `send` gets a timeout dict of its own. One that an auth
    flow builds in its place has none, or has that same dict if the flow copied the extensions.
    """
    reference = _refused.get()
    refused = reference() if reference else None
    if refused is None:
        return [request]
    timeout = refused.extensions.get("timeout")
    return (
        [request, refused] if request.extensions.get("timeout", timeout) is timeout else [request]
    )


# Sending one request


class HttpxWire(Wire):
    def __init__(
        self,
        library: Any,
        io: IO,
        inner: Any,
        client: Any,
        request: Any,
        target: Target,
        changes: Changes,
    ) -> None:
        super().__init__(request, target, changes, _rewinder(library, request), request.extensions)
        self.io = io
        self.errors = _errors_of(library)
        self._library = library
        self._inner = inner
        self._client = client

    def _request_chunks(self) -> Chunks:
        stream = self.request.stream
        in_memory = isinstance(stream, self._library.ByteStream)
        chunks: Chunks = aiter(stream) if self.io is ASYNC and not in_memory else iter(stream)
        return chunks

    def _replace_body(self, content: bytes, rest: Any) -> bool:
        # On the caller's own request, since a redirect or an auth flow may send it again.
        request, library = self.request, self._library
        if rest is None or isinstance(request.stream, library.ByteStream):
            request.stream = library.ByteStream(content)
            return True
        request.stream = _as_stream(_Rest, library)(library, content, rest, request.stream)
        return False

    def _copy(self, send: Send, url: str | None, changes: Changes) -> Any:
        # Most polls go as they are, since a copy would be their largest cost. httpx's own
        # transports have no cache or guard further in, which would need to be told.
        unchanged = not (changes or send.time_limit) and is_read(self.target.method)
        if unchanged and _package(self._inner) in _OWN_PACKAGES:
            return self.request
        changes = {**changes, **NO_CACHE} if send.route.changes else changes
        copy, library = _with_changes(self.request, changes), self._library
        copy.extensions[_HANDLED] = True
        if send.route.paid or send.time_limit:
            copy.extensions["timeout"] = _timeout(copy.extensions.get("timeout") or {}, send)
        if send.route.changes:
            copy.extensions.update(_OBEY_NO_CACHE)
        if url:
            copy.method, copy.url = send.internal_method, library.URL(url)
            copy.stream = library.ByteStream(send.internal_json or b"")
        if isinstance(copy.stream, library.ByteStream):
            content = copy.read()  # also for a transport that wants .content
            if self._is_upload:
                self._upload = Hashing(content)
        elif self._is_upload:
            self._upload = copy.stream = _as_stream(Hashing, library)(copy.stream)
        return copy

    def _bare_get(self, link: str, headers: Mapping[str, str], timeout: float | None) -> Any:
        callers = self.request.extensions.get("timeout", _DEFAULT_TIMEOUT)
        phases = dict.fromkeys(_DEFAULT_TIMEOUT, timeout) if timeout else callers
        extensions = {"timeout": phases, _HANDLED: True, **_OBEY_NO_CACHE}
        try:
            return self._library.Request("GET", link, headers=headers, extensions=extensions)
        except self._library.InvalidURL as error:
            raise ValueError from error

    async def _send(self, request: Any) -> Incoming:
        iterate: Callable[[Any], Any]
        if self.io is ASYNC:
            response = await self._inner.handle_async_request(request)
            iterate, close = aiter, response.stream.aclose
        else:
            response = self._inner.handle_request(request)
            iterate, close = iter, response.stream.close
        decoded = response.is_stream_consumed
        chunks = iterate(self._library.ByteStream(response.content) if decoded else response.stream)
        # A plain dict, since httpx would search all of its headers at each of our many lookups.
        headers = {
            name.lower().decode("latin-1"): value.decode("latin-1")
            for name, value in response.headers.raw
        }
        protocol = _PROTOCOLS.get(response.extensions.get("http_version"))
        return Incoming(response, response.status_code, headers, protocol, chunks, close, decoded)

    def _is_on_network(self) -> bool:
        return isinstance(self._inner, self._library.HTTPTransport)

    def _never_left(self, error: Exception) -> bool:
        transport, library = self._inner, self._library
        while _package(transport) == "sume_transport" and getattr(transport, "inner", None):
            transport = transport.inner
        unsent = (library.ConnectError, library.ConnectTimeout, library.PoolTimeout)
        # Only these are known to raise them before anything is sent. The last is the sandbox's.
        known = _package(transport) in (*_OWN_PACKAGES, "sume_transport")
        return known and isinstance(error, (*unsent, library.ProxyError))

    def _hand_on(self, incoming: Incoming, content: bytes, rest: Any) -> Any:
        response, library = incoming.response, self._library
        if incoming.decoded:
            return response
        if rest is None:
            response.stream = library.ByteStream(content)
        else:
            response.stream = _as_stream(_Rest, library)(library, content, rest, response.stream)
        return response

    def _new_response(self, status: HTTPStatus, headers: dict[str, str], content: bytes) -> Any:
        stream = self._library.ByteStream(content)
        return self._library.Response(status.value, headers=headers, stream=stream)

    def _annotate(self, reply: Reply, outcome: Outcome) -> None:
        request, response = self.request, reply.response
        response.request = request
        response.extensions["sume"] = outcome.info
        if self.target.route.paid:
            if self._client:
                response.extensions[SUBMITTED] = Submitted(self._client, {})
            if reply.status in (401, 403) and "timeout" in request.extensions:
                _refused.set(weakref.ref(request))
        if reply.status >= 300 and response.has_redirect_location:
            request.extensions[_REDIRECTED] = True  # httpx hands these on to the next request
        if outcome.error:
            response.raise_for_status = partial(raise_with, self.errors, outcome.error, response)
        if outcome.raises and not reply.too_large:
            response.read()  # the client will not get the chance to


def _with_changes(request: Any, changes: Changes) -> Any:
    """Returns a copy on the same stream. copy.copy() would drop the stream and the extensions."""
    copy = type(request)(
        request.method,
        request.url,
        headers=request.headers,
        stream=request.stream,
        extensions=request.extensions,
    )
    for name, value in changes.items():
        if value is not None:
            copy.headers[name] = value
        elif name in copy.headers:
            del copy.headers[name]
    return copy


def _package(transport: object) -> str:
    return type(transport).__module__.partition(".")[0]


def _timeout(timeout: dict[str, Any], send: Send) -> dict[str, Any]:
    if send.route.paid and timeout == _DEFAULT_TIMEOUT:
        timeout = {**_DEFAULT_TIMEOUT, "read": SUBMIT_READ_TIMEOUT}
    if send.time_limit:
        return {phase: shorter(own, send.time_limit) for phase, own in timeout.items()}
    return timeout


# Streams


def _rewinder(library: Any, request: Any) -> bodies.Rewind | None:
    """How to make a request's stream yield the same bytes again, or None if it cannot."""
    stream = request.stream
    if isinstance(stream, library.ByteStream):
        return bodies.nothing_to_rewind
    if fields := getattr(stream, "fields", None):  # multipart, which rewinds its own files
        files = (getattr(field, "file", b"") for field in fields)
        again = all(isinstance(file, str | bytes) or bodies.is_seekable(file) for file in files)
        return bodies.nothing_to_rewind if again else None
    source = getattr(stream, _SOURCE, None)
    rewind_source = None if source is None else bodies.rewinder(source)
    if rewind_source is None:
        return None

    def rewind() -> None:
        rewind_source()
        request.stream = type(stream)(source)  # the old one knows that it has been read

    return rewind


@cache
def _as_stream(kind: type, library: Any) -> Any:
    """Returns a subclass that passes the library's checks for a sync or an async stream."""
    return type(kind.__name__, (kind, library.SyncByteStream, library.AsyncByteStream), {})


class _Rest:
    """What was held, and then the remainder of its stream. It can be read once."""

    def __init__(self, library: Any, held: bytes, chunks: Any, source: Any) -> None:
        self._library = library
        self._parts = [(held, chunks)]
        self._source = source

    def __iter__(self) -> Iterator[bytes]:
        with self._reading() as (held, chunks):
            if held:
                yield held
            yield from chunks

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with self._reading() as (held, chunks):
            if held:
                yield held
            async for chunk in chunks:
                yield chunk

    def close(self) -> None:
        self._source.close()

    async def aclose(self) -> None:
        await self._source.aclose()

    @contextmanager
    def _reading(self) -> Iterator[tuple[bytes, Any]]:
        if not self._parts:
            raise self._library.StreamConsumed
        try:
            yield self._parts.pop()
        except self._library.HTTPError as error:
            _errors_of(self._library).scrub(error)
            raise


# Making whole calls


class HttpxClient(Client):
    content_option = "content"
    _chunks: Any  # of the open response

    def __init__(self, own: Any, function: str, io: IO) -> None:
        super().__init__(own, function)
        self._library = httpx_of(own)
        self.io = io
        self.errors = _errors_of(self._library)
        self.response_type = self._library.Response
        self.base_url = str(own.base_url)

    def _guard(self, url: str) -> Guard | None:
        _attach_if_installed(self.own)
        transport = getattr(self.own, _ROUTES)(self._library.URL(url))
        return transport.guard if isinstance(transport, Guarded) else None

    def whole_url(self, url: Any) -> str:
        whole = self.own.build_request("POST", url).url
        return str(whole) if whole.host else ""

    def for_submit(self, url: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return url, options

    def for_poll(self, submit_url: Any, options: dict[str, Any]) -> dict[str, Any]:
        if submit_url and not options.get("params"):  # which would replace the URL's own query
            return {**options, "params": params_of(submit_url) or None}
        return options

    def options_in(self, request: Any) -> dict[str, Any]:
        extensions = dict(request.extensions)
        timeout = self._library.Timeout(None, **extensions.pop("timeout", {}))
        return {"extensions": extensions, "timeout": timeout}

    async def post_json(self, url: str, json: Mapping[str, object]) -> Any:
        return await self.call("post", url, json=json)

    async def open(
        self, method: str, url: str, headers: Mapping[str, str], body: Any, *, as_caller: bool
    ) -> Any:
        try:
            if as_caller:
                response = await self._open_as_caller(method, url, headers)
            else:
                response = await self._open_bare(method, url, headers, body)
        except self._library.HTTPStatusError as error:
            return error.response
        if self.io is ASYNC:
            self._chunks = response.aiter_bytes()
            self._open_response.push_async_callback(self._chunks.aclose)
        else:
            self._chunks = response.iter_bytes()
        return response

    async def read(self) -> bytes | Lost | None:
        try:
            chunk: bytes | None = (
                await anext(self._chunks, None) if self.io is ASYNC else next(self._chunks, None)
            )
        except self._library.RequestError as error:
            return Lost(error, sent=True)
        return chunk

    async def _open_as_caller(self, method: str, url: str, headers: Mapping[str, str]) -> Any:
        # Through `stream` and not `send`, since Authlib's clients add their token there.
        stream = self.own.stream(
            method,
            url,
            headers=headers,
            timeout=self._transfer_timeout(),
            follow_redirects=False,
            extensions=_OBEY_NO_CACHE,
        )
        if self.io is ASYNC:
            return await self._open_response.enter_async_context(stream)
        return self._open_response.enter_context(stream)

    async def _open_bare(self, method: str, url: str, headers: Mapping[str, str], body: Any) -> Any:
        request = self._library.Request(
            method,
            url,
            headers={"user-agent": self.own.headers.get("user-agent", ""), **headers},
            content=body,
            extensions={"timeout": self._transfer_timeout().as_dict(), **_OBEY_NO_CACHE},
        )
        response = self.own.send(request, stream=True, auth=None, follow_redirects=False)
        if self.io is ASYNC:
            response = await response
            self._open_response.push_async_callback(response.aclose)
        else:
            self._open_response.callback(response.close)
        return response

    def _transfer_timeout(self) -> Any:
        if self.own.timeout == self._library.Timeout(5.0):  # the default, too short for a store
            return self._library.Timeout(STALL_TIMEOUT, connect=CONNECT_TIMEOUT)
        return self.own.timeout


# Errors


@cache
def _errors_of(library: Any) -> Errors:
    return Errors(
        request=library.Request,
        base=library.HTTPError,
        status=library.HTTPStatusError,
        timeout=library.ReadTimeout,
        damaged=library.DecodingError,
        unreachable=library.ConnectError,
        bad_header=library.LocalProtocolError,
        transient=_transient,
        harmless=_harmless,
    )


def _transient(error: Exception) -> Exception | None:
    library = httpx_of(error)
    if library and isinstance(error, library.LocalProtocolError):
        transient = any(words in str(error) for words in _HTTP2_RACES)  # or else a bad request
    elif library and isinstance(error, library.RequestError):
        transient = not isinstance(error, library.UnsupportedProtocol | library.TooManyRedirects)
    else:
        transient = is_connection_fault(error)
    return error if transient else None


def _harmless(fact: Any) -> Any:
    library = httpx_of(fact)
    if library and isinstance(fact, library.Request):
        url = fact.url.copy_with(userinfo=b"", query=None, path=redact(fact.url.path))
        return library.Request(fact.method, url)
    if library and isinstance(fact, library.Response):
        content = b""
        with suppress(library.ResponseNotRead):
            content = redact(fact.content)
        headers, request = harmless_headers(fact.headers), _harmless(fact.request)
        return library.Response(fact.status_code, headers=headers, content=content, request=request)
    return redact(fact)
