"""A `Wire` over an httpx transport, sync or async."""

from collections.abc import Callable, Iterator
from typing import Any

from .._adapter import wire
from .._adapter.admission import Changes
from .._adapter.bodies import Hashing, Held, LimitedHash, is_inspected
from .._adapter.deadlines import Overdue, shorter
from .._adapter.wire import NO_CACHE, Incoming
from .._calls.call import Target
from .._flow import event_loops
from .._flow.steps import HashLink, Result, Send, Step
from .._sume.routes import is_read
from .errors import errors_of, is_passing, library_of
from .streams import hashing_type, rest_type, rewinder

HANDLED = "sume.handled"  # a request extension: a transport further in must leave it alone

SUBMIT_READ_TIMEOUT = 60.0  # seconds; a sync submit holds its reply for up to 30
_DEFAULT_TIMEOUT = {"connect": 5.0, "read": 5.0, "write": 5.0, "pool": 5.0}
_PROTOCOLS = {b"HTTP/1.0": "1.0", b"HTTP/1.1": "1.1", b"HTTP/2": "2"}
_OWN_PACKAGES = ("httpx", "httpx2")


class Wire(wire.Wire):
    def __init__(
        self, library: Any, inner: Any, request: Any, target: Target, changes: Changes
    ) -> None:
        rewind = rewinder(library, request)
        super().__init__(request, target, changes, rewind, request.extensions)
        self.library = library
        self.errors = errors_of(library)
        self._inner = inner

    async def perform_async(self, step: Step) -> object:
        if isinstance(step, HashLink):
            return await self._hash_async(step)
        if not isinstance(step, Send):
            if isinstance(self.request.stream, self.library.ByteStream):  # nothing to wait for
                return self.perform(step)
            chunks = aiter(self.request.stream)
            return self._body(await Held().fill_async(chunks), chunks)
        try:
            if step.time_limit is None:
                return await self._attempt_async(step)
            with event_loops.cancelled_after(step.time_limit):
                return await self._attempt_async(step)
            raise Overdue
        except Exception as error:
            return self._lost(error)

    async def close_async(self) -> None:
        if self.unread:
            incoming, self.unread = self.unread, None
            await incoming.close()

    async def _attempt_async(self, step: Send) -> Result:
        incoming, held = await self._send_async(self._outgoing(step)), None
        try:
            if is_inspected(step.route, incoming.status, incoming.headers):
                held = await Held().fill_async(incoming.chunks)
        except BaseException:
            await incoming.close()
            raise
        if self._is_finished_with(step, held):
            await incoming.close()
        return self._reply(step, incoming, held)

    async def _hash_async(self, step: HashLink) -> str | None:
        hashed = LimitedHash(step.most_bytes)
        try:
            incoming = await self._send_async(self._bare_get(step.link))
            try:
                if incoming.status != 200:
                    return None
                async for chunk in incoming.chunks:
                    if not hashed.add(chunk):
                        return None
                return hashed.sha256.hexdigest()
            finally:
                await incoming.close()
        except Exception as error:
            self._forgive_link(error)
        return None

    def _send(self, request: Any) -> Incoming:
        response = self._inner.handle_request(request)
        return _incoming(response, iter, response.stream.close)

    async def _send_async(self, request: Any) -> Incoming:
        response = await self._inner.handle_async_request(request)
        return _incoming(response, aiter, response.stream.aclose)

    def _request_chunks(self) -> Iterator[bytes]:
        chunks: Iterator[bytes] = iter(self.request.stream)
        return chunks

    def _replace_body(self, content: bytes, rest: Any) -> bool:
        # On the caller's own request, for a redirect or an auth flow may send it again.
        request, library = self.request, self.library
        if rest is None or isinstance(request.stream, library.ByteStream):
            request.stream = library.ByteStream(content)
            return True
        request.stream = rest_type(library)(content, rest, request.stream)
        return False

    def _copy(self, step: Send, url: str | None, changes: Changes) -> Any:
        as_it_is = not (changes or step.time_limit) and is_read(self.target.method)
        if as_it_is and _package(self._inner) in _OWN_PACKAGES:  # so no guard is further in
            return self.request  # as most polls are, and a copy is their largest cost
        copy, library = with_changes(self.request, changes), self.library
        copy.extensions[HANDLED] = True
        if step.route.paid or step.time_limit:
            copy.extensions["timeout"] = _timeout(copy.extensions.get("timeout") or {}, step)
        if step.route.changes:
            _keep_from_caches(copy)
        if url:
            copy.method, copy.url, copy.stream = "GET", library.URL(url), library.ByteStream(b"")
        if isinstance(copy.stream, library.ByteStream):
            content = copy.read()  # also for a transport that wants .content
            if self._is_upload:
                self._upload = Hashing(content)
        elif self._is_upload:
            self._upload = copy.stream = hashing_type(library)(copy.stream)
        return copy

    def _bare_get(self, link: str) -> Any:
        timeout = self.request.extensions.get("timeout", _DEFAULT_TIMEOUT)
        try:
            get = self.library.Request("GET", link, extensions={"timeout": timeout, HANDLED: True})
        except self.library.InvalidURL as error:
            raise ValueError from error
        _keep_from_caches(get)
        return get

    def _hand_on(self, incoming: Incoming, content: bytes, rest: Any) -> Any:
        response = incoming.response
        if incoming.decoded:
            return response
        if rest is None:
            response.stream = self.library.ByteStream(content)
        else:
            response.stream = rest_type(self.library)(content, rest, response.stream)
        return response

    def _is_on_network(self) -> bool:
        return isinstance(self._inner, self.library.HTTPTransport)

    def _passing(self, error: Exception) -> Exception | None:
        return error if is_passing(self.library, error) else None

    def _never_left(self, error: Exception) -> bool:
        transport = self._inner
        while _package(transport) == "sume_transport" and getattr(transport, "inner", None):
            transport = transport.inner
        library = self.library
        unsent = (library.ConnectError, library.ConnectTimeout, library.PoolTimeout)
        # Only these are known to raise them before anything is sent. The last is the sandbox's.
        known = _package(transport) in (*_OWN_PACKAGES, "sume_transport")
        return known and isinstance(error, (*unsent, library.ProxyError))


def with_changes(request: Any, changes: Changes) -> Any:
    """A copy on the same stream. copy.copy() would drop the stream and the extensions."""
    copy = type(request)(
        request.method,
        request.url,
        headers=request.headers,
        stream=request.stream,
        extensions=request.extensions,
    )
    for name, value in changes.items():
        if value is None:
            copy.headers.pop(name, None)
        else:
            copy.headers[name] = value
    return copy


def _keep_from_caches(request: Any) -> None:
    request.headers.update(NO_CACHE)
    request.extensions["caching"] = {"rfc": True}  # or else hishel ignores that header


def _incoming(response: Any, iterate: Callable[[Any], Any], close: Any) -> Incoming:
    decoded = response.is_stream_consumed
    chunks = iterate(
        library_of(response).ByteStream(response.content) if decoded else response.stream
    )
    headers = _as_text(response.headers)
    protocol = _PROTOCOLS.get(response.extensions.get("http_version"))
    return Incoming(response, response.status_code, headers, protocol, chunks, close, decoded)


def _as_text(headers: Any) -> dict[str, str]:
    """httpx would search all of its own at each lookup, and we make many."""
    return {name.lower().decode("latin-1"): value.decode("latin-1") for name, value in headers.raw}


def _package(transport: object) -> str:
    return type(transport).__module__.partition(".")[0]


def _timeout(timeout: dict[str, Any], step: Send) -> dict[str, Any]:
    if step.route.paid and timeout == _DEFAULT_TIMEOUT:
        timeout = {**_DEFAULT_TIMEOUT, "read": SUBMIT_READ_TIMEOUT}
    if step.time_limit:
        return {phase: shorter(own, step.time_limit) for phase, own in timeout.items()}
    return timeout
