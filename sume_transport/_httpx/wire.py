"""The steps that touch a request or a response, carried out on the wrapped transport."""

import hashlib
from collections.abc import Callable
from contextlib import aclosing, closing, suppress
from typing import Any

from .._calls.call import Target
from .._flow.steps import HashLink, Lost, Send, Step
from .._keys.identity import Body
from .._sume.replies import Reply
from .._sume.routes import DIRECT_UPLOAD, KEY_HEADER
from .._sume.values import parse_json
from .errors import library_of, scrub
from .streams import MOST_HELD, Held, decoded, hashing_type, rest_type

HANDLED = "sume.handled"  # a request extension: a transport further in must leave it alone

SUBMIT_READ_TIMEOUT = 60.0  # seconds; a sync submit holds its reply for up to 30
_DEFAULT_TIMEOUT = {"connect": 5.0, "read": 5.0, "write": 5.0, "pool": 5.0}
_BODY_HEADERS = ("content-length", "content-type", "content-encoding", "transfer-encoding")


class Wire:
    def __init__(
        self, inner: Any, request: Any, target: Target, rewind: Callable[[], object] | None
    ) -> None:
        self.library = library_of(request)
        self.request = request
        self.target = target
        self.unread: Any = None  # a response that is still open
        self._inner = inner
        self._rewind = rewind
        self._upload: Any = None  # the stream of the last attempt, if it is one

    def perform(self, step: Step) -> object:
        if isinstance(step, HashLink):
            return self._hash(step)
        try:
            if not isinstance(step, Send):
                chunks = iter(self.request.stream)
                return self._body(Held().fill(chunks), chunks)
            self.unread = response = self._inner.handle_request(self._outgoing(step))
            chunks = iter(response.stream)
            held = Held().fill(chunks) if self._inspects(step, response) else None
            if step.internal_read or (held and held.whole):
                self.close()
            return self._reply(step, response, held, chunks)
        except self.library.HTTPError as error:
            self.close()
            return self._lost(step, error)

    async def perform_async(self, step: Step) -> object:
        if isinstance(step, HashLink):
            return await self._hash_async(step)
        try:
            if not isinstance(step, Send):
                chunks = aiter(self.request.stream)
                return self._body(await Held().fill_async(chunks), chunks)
            self.unread = response = await self._inner.handle_async_request(self._outgoing(step))
            chunks = aiter(response.stream)
            held = await Held().fill_async(chunks) if self._inspects(step, response) else None
            if step.internal_read or (held and held.whole):
                await self.close_async()
            return self._reply(step, response, held, chunks)
        except self.library.HTTPError as error:
            await self.close_async()
            return self._lost(step, error)

    def close(self) -> None:
        if self.unread:
            response, self.unread = self.unread, None
            response.stream.close()

    async def close_async(self) -> None:
        if self.unread:
            response, self.unread = self.unread, None
            await response.stream.aclose()

    def _hash(self, step: HashLink) -> str | None:
        hashed = _LimitedHash(step.most_bytes)
        with suppress(self.library.HTTPError, self.library.InvalidURL):
            response = self._inner.handle_request(self._bare_get(step.link))
            with closing(response.stream):
                if response.status_code == 200 and all(map(hashed.add, response.stream)):
                    return hashed.sha256.hexdigest()
        return None

    async def _hash_async(self, step: HashLink) -> str | None:
        hashed = _LimitedHash(step.most_bytes)
        with suppress(self.library.HTTPError, self.library.InvalidURL):
            response = await self._inner.handle_async_request(self._bare_get(step.link))
            async with aclosing(response.stream):
                if response.status_code != 200:
                    return None
                async for chunk in response.stream:
                    if not hashed.add(chunk):
                        return None
                return hashed.sha256.hexdigest()
        return None

    def _bare_get(self, link: str) -> Any:
        timeout = self.request.extensions.get("timeout", _DEFAULT_TIMEOUT)
        return self.library.Request("GET", link, extensions={"timeout": timeout, HANDLED: True})

    def _body(self, held: Held, chunks: Any) -> Body:
        """The stream is replaced on the caller's request too, for a redirect or an auth flow."""
        request, content = self.request, held.content
        content_type = request.headers.get("content-type", "")
        if held.whole or isinstance(request.stream, self.library.ByteStream):
            request.stream = self.library.ByteStream(content)
            return Body(content, content_type)
        request.stream = rest_type(self.library)(content, chunks, request.stream)
        length = request.headers.get("content-length", "").encode()
        return Body(length + content[:MOST_HELD], content_type, whole=False)

    def _outgoing(self, step: Send) -> Any:
        """A copy, so that our key never stays on a request that may be sent again or redirected."""
        request = self.request
        extensions = {**request.extensions, HANDLED: True}
        if timeout := _timeout(request.extensions.get("timeout"), step):
            extensions["timeout"] = timeout
        method, url, stream = request.method, request.url, request.stream
        if step.internal_read:
            method, url = "GET", self.target.root + step.internal_read
            stream = self.library.ByteStream(b"")
        elif self._rewind:
            self._rewind()
        content = b"".join(stream) if isinstance(stream, self.library.ByteStream) else None
        if step.route.name == "upload" or self.target.path == DIRECT_UPLOAD:
            self._upload = hashing_type(self.library)(stream)
            if content is None:
                stream = self._upload
            else:  # which a mock may never iterate over
                self._upload.sha256 = hashlib.sha256(content).hexdigest()
        copy = self.library.Request(
            method, url, headers=request.headers, stream=stream, extensions=extensions
        )
        if content is not None:
            copy._content = content  # a quick read(), for a transport that wants .content
        if step.internal_read:
            for name in (*_BODY_HEADERS, KEY_HEADER):
                copy.headers.pop(name, None)
        if step.key:
            copy.headers[KEY_HEADER] = step.key
        if step.headers:
            copy.headers.update(step.headers)
        return copy

    def _inspects(self, step: Send, response: Any) -> bool:
        if response.status_code >= 400:
            return True
        if step.route.name == "read":  # some of Sume's many routes may serve files
            return "json" in response.headers.get("content-type", "")
        return not step.route.transfer

    def _reply(self, step: Send, response: Any, held: Held | None, chunks: Any) -> Reply:
        raw, headers = held.content if held else b"", _as_dict(response.headers)
        content, whole = b"", bool(held and held.whole)
        if whole:
            response.stream = self.library.ByteStream(raw)
            content = getattr(response, "_content", None) or decoded(  # a mock's comes decoded
                self.library, raw, headers.get("content-encoding")
            )
        else:
            response.stream = rest_type(self.library)(raw, chunks, response.stream)
        body = parse_json(content) if content else None
        status = response.status_code
        reply = Reply(step.route, status, headers, body, response=response, streaming=not whole)
        if self._upload:
            reply.sent_sha256 = self._upload.sha256
        return reply

    def _lost(self, step: Step, error: Exception) -> Lost:
        scrub(error)
        library = self.library
        if not (isinstance(step, Send) and isinstance(error, transient_errors(library))):
            raise error
        unsent = (library.ConnectError, library.ConnectTimeout, library.PoolTimeout)
        return Lost(error, sent=not isinstance(error, unsent))


class _LimitedHash:
    def __init__(self, most_bytes: int) -> None:
        self.sha256 = hashlib.sha256()
        self._room = most_bytes

    def add(self, chunk: bytes) -> bool:
        """False once there has been too much."""
        self.sha256.update(chunk)
        self._room -= len(chunk)
        return self._room >= 0


def transient_errors(library: Any) -> tuple[type[Exception], ...]:
    return library.TimeoutException, library.NetworkError, library.RemoteProtocolError


def _as_dict(headers: Any) -> dict[str, str]:
    """httpx searches all its headers at each lookup, and a reply is asked for many."""
    return {name.decode("latin-1"): value.decode("latin-1") for _, name, value in headers._list}


def _timeout(timeout: dict[str, Any] | None, step: Send) -> dict[str, Any] | None:
    if step.route.paid and timeout == _DEFAULT_TIMEOUT:
        timeout = {**_DEFAULT_TIMEOUT, "read": SUBMIT_READ_TIMEOUT}
    if timeout and (limit := step.time_limit):
        return {name: limit if own is None else min(own, limit) for name, own in timeout.items()}
    return timeout
