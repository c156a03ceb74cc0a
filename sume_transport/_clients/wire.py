"""Sending one request of Sume's, on any client library.

`_calls` decides whether to send, and with which key. A `Wire` does the sending: it builds each
attempt, reads as much of the reply as is safe, and tells a transient fault from any other error.
At the end it turns the call's `Outcome` into what the caller's library would have returned or
raised. A library's subclass supplies the abstract methods, which only translate.
"""

import hashlib
import json
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from http import HTTPStatus
from itertools import chain
from typing import Any, NoReturn, TypeVar

from .. import _process
from .._calls.call import Outcome, Send, Target, Watch, served_as
from .._errors import JournalError, SumeError
from .._io import ASYNC, BLOCKING, IO, Overdue, abandon_after, cancel_after, run_blocking
from .._keys.identity import Body
from .._sume import routes
from .._sume.replies import Lost, Reply, Result, parse_json
from .._sume.routes import CREDENTIAL_HEADERS, DIRECT_UPLOAD, KEY_HEADER, is_read
from . import bodies
from .admission import Changes, Guard
from .bodies import Chunks, Damaged, Hashing, Held, Rewind
from .errors import Errors

T = TypeVar("T")

WATCH = "sume.watch"  # a request's extension, under `wait` and `run`
BODY_HEADERS = ("content-length", "content-type", "content-encoding", "transfer-encoding")
NO_CACHE = {"cache-control": "no-cache, no-store"}  # a stored status would never change
PROTOCOLS = {10: "1.0", 11: "1.1", 20: "2"}  # by http.client's numbers

_WITHOUT_BODY: Changes = dict.fromkeys((*BODY_HEADERS, KEY_HEADER))
_FIRST_BYTE = {"range": "bytes=0-0", **NO_CACHE}  # a link that is signed for GET refuses HEAD


@dataclass(slots=True, eq=False, repr=False)
class Incoming:
    """A response whose body is still to be read."""

    response: Any  # the library's own
    status: int
    headers: dict[str, str]  # with names in lower case
    protocol: str | None  # such as "1.1"
    chunks: Chunks  # of the body, as it was sent
    close: Callable[[], Any]  # to be awaited, on an event loop
    decoded: bool = False  # by a mock or a cache, which has read it already


class Wire(ABC):
    """One request of Sume's, and the means to send it. It is the `Connection` of `_calls`."""

    io: IO = BLOCKING
    errors: Errors

    def __init__(
        self,
        request: Any,
        target: Target,
        changes: Changes,
        rewind: Rewind | None,
        extensions: Mapping[str, Any],
    ) -> None:
        """`rewind` is None for a body that can be read only once."""
        self.request = request
        # A submit's body is held in memory by `read_body`, so it needs no rewinding.
        self.target = target if rewind or target.route.paid else replace(target, resendable=False)
        self._rewind = None if target.route.paid else rewind
        self._changes = changes
        self._extensions = extensions
        self._watch: Watch | None = extensions.get(WATCH)
        self._is_upload = target.route.name == "upload" or target.path == DIRECT_UPLOAD
        self._upload: Hashing | None = None  # the body of the last attempt, if it is an upload
        self._unread: Incoming | None = None  # a response that is handed on while still open

    async def serve(self, guard: Guard) -> Any:
        """Make the whole call, and return the library's response."""
        try:
            outcome = await guard.serve(self, self._extensions.get("sume"), self._watch)
            return self._deliver(outcome)
        except BaseException as error:
            if self._unread:
                await self._close(self._unread)
            if isinstance(error, JournalError) and guard.settings.unchanged_script:
                # It knows none of our errors, but may well handle a request that was not sent.
                _process.current().warn_once(str(error))
                raise self.errors.as_unreachable(error) from None
            raise

    # What `_calls` asks for

    async def send(self, send: Send) -> Result:
        """Make one attempt. A transient fault is returned as `Lost`, and any other is raised."""
        try:
            if not send.time_limit:
                return await self._attempt(send)
            reads = bool(send.internal_read) or is_read(self.target.method)
            return await self._within(send.time_limit, partial(self._attempt, send), reads=reads)
        except Exception as error:
            return self._lost(error)

    async def read_body(self) -> Body:
        """Take in the request's body, so that it can be identified and sent again."""
        chunks, held = self._request_chunks(), Held()
        whole = await bodies.feed(chunks, held.add)
        content, content_type = held.content, self.target.headers.get("content-type", "")
        if self._replace_body(content, None if whole else chunks):
            body = Body(content, content_type)
        else:  # a stream that is too long to hold is known by its length and its start
            length = self.target.headers.get("content-length", "").encode()
            body = Body(length + content[: bodies.MOST_HELD], content_type, whole=False)
        if self._watch:
            self._watch.body = body
        return body

    async def hash_link(self, link: str, most_bytes: int) -> str | None:
        """Returns the SHA-256 of a link's file, or None if it is too large or cannot be had."""
        sha256, room = hashlib.sha256(), most_bytes

        def add(chunk: bytes) -> bool:
            nonlocal room
            sha256.update(chunk)
            room -= len(chunk)
            return room >= 0

        try:
            incoming = await self._get_link(link, NO_CACHE, None)
            try:
                if incoming.status == 200 and await bodies.feed(incoming.chunks, add):
                    return sha256.hexdigest()
            finally:
                await self._close(incoming)
        except Exception as error:
            self._forgive_link(error)
        return None

    async def etag_of(self, link: str, seconds: float) -> str | None:
        """Returns the strong ETag of a link's file, "" if it has none, or None after a fault."""
        return await self._peek(link, seconds, lambda headers: bodies.strong_etag(headers) or "")

    async def served_by(self, link: str, seconds: float) -> str | None:
        """Returns the type and size of a link's file, "" if it has none, or None after a fault."""

        def describe(headers: Mapping[str, str]) -> str:
            total = headers.get("content-range", "").partition("/")[2]
            size = total or headers.get("content-length", "")
            return served_as(headers.get("content-type", ""), size)

        return await self._peek(link, seconds, describe)

    async def _peek(
        self, link: str, seconds: float, describe: Callable[[Mapping[str, str]], str]
    ) -> str | None:
        async def ask() -> str | None:
            incoming = await self._get_link(link, _FIRST_BYTE, seconds)
            try:
                if incoming.headers.get("content-length") == "1":  # to keep the connection open
                    await bodies.feed(incoming.chunks, Held().add)
            finally:
                await self._close(incoming)
            if incoming.status in (200, 206):
                return describe(incoming.headers)
            return None if incoming.status >= 500 or incoming.status in (408, 429) else ""

        try:
            return await self._within(seconds, ask, reads=True)
        except Exception as error:
            self._forgive_link(error)
        return None

    # One attempt

    async def _within(
        self, seconds: float, attempt: Callable[[], Coroutine[Any, Any, T]], *, reads: bool
    ) -> T:
        """Raises `Overdue` when the time is up, even if a reply is still dripping in."""
        if self.io is ASYNC:
            return await cancel_after(seconds, attempt)
        # A submit is never abandoned: it might yet leave after its caller has been told otherwise.
        if reads and self._is_on_network():
            return abandon_after(seconds, lambda: run_blocking(attempt()))
        return await attempt()

    async def _attempt(self, send: Send) -> Reply:
        held = Held(time.monotonic() + send.time_limit if send.time_limit else None)
        incoming = await self._send(self._outgoing(send))
        whole = False
        try:
            if bodies.is_inspected(send.route, incoming.status, incoming.headers):
                whole = await bodies.feed(incoming.chunks, held.add)
        except BaseException:
            await self._close(incoming)
            raise

        # Only the caller would read the rest of a reply. We do not, and nor do `wait` and `run`.
        rest = None
        if whole or send.internal_read or self._watch:
            await self._close(incoming)
        else:
            self._unread, rest = incoming, incoming.chunks
        return self._reply(send, incoming, held.content, rest, whole=whole)

    def _outgoing(self, send: Send) -> Any:
        changes: Changes = {**self._changes, **send.headers} if send.headers else self._changes
        if send.internal_read:
            url = self.target.root + send.internal_read
            if self.target.query:  # a gateway may want it
                url += ("&" if "?" in url else "?") + self.target.query.decode("latin-1")
            changes = {**changes, **_WITHOUT_BODY, **NO_CACHE}
            if send.internal_json:
                length = str(len(send.internal_json))
                changes |= {"content-type": "application/json", "content-length": length}
                changes |= dict.fromkeys(CREDENTIAL_HEADERS)
            return self._copy(send, url, changes)
        if self._rewind:
            self._rewind()
        return self._copy(send, None, {**changes, KEY_HEADER: send.key} if send.key else changes)

    def _reply(
        self, send: Send, incoming: Incoming, raw: bytes, rest: Chunks | None, *, whole: bool
    ) -> Reply:
        content = None
        if whole:
            coding = "" if incoming.decoded else incoming.headers.get("content-encoding", "")
            content = bodies.inspectable(raw, coding)
        if content is None and self._watch:
            raw = b""  # the client would go on to decode all of it, for nobody
        reply = Reply(
            send.route,
            incoming.status,
            incoming.headers,
            parse_json(content) if content else None,
            response=self._hand_on(incoming, raw, rest),
            streaming=not whole,
        )
        reply.protocol, reply.too_large = incoming.protocol, content is None
        if self._upload:
            reply.sent_sha256 = self._upload.sha256
        return reply

    async def _get_link(
        self, link: str, headers: Mapping[str, str], timeout: float | None
    ) -> Incoming:
        routes.split_url(link)  # raises ValueError for a scheme such as file:
        return await self._send(self._bare_get(link, headers, timeout))

    async def _close(self, incoming: Incoming) -> None:
        closing = incoming.close()
        if self.io is ASYNC:
            await closing

    # How it ended

    def _lost(self, error: Exception) -> Lost:
        """Describe a transient fault. Any other error is raised."""
        if isinstance(error, Overdue):
            fault = self.errors.timeout("Sume's reply did not come in the time that was left.")
        elif isinstance(error, Damaged):
            fault = self.errors.damaged("The reply is not in the coding that its header names.")
        elif transient := self.errors.transient(error):
            fault = transient
        else:
            raise self.errors.scrub(error) if isinstance(error, self.errors.base) else error
        sent = not self._never_left(error)
        return Lost(self.errors.scrub(fault), sent)

    def _forgive_link(self, error: Exception) -> None:
        """A link that is no URL, or cannot be reached, fails no call. Any other error is raised."""
        if not isinstance(error, ValueError):
            self._lost(error)

    def _deliver(self, outcome: Outcome) -> Any:
        reply = outcome.result
        if isinstance(reply, Lost):
            raise reply.error
        if reply.response is None:  # we answer in Sume's place
            content = json.dumps(reply.body).encode()
            headers = {"content-type": "application/json", "content-length": str(len(content))}
            headers.update(reply.headers)
            reply.response = self._new_response(HTTPStatus(reply.status), headers, content)
        self._annotate(reply, outcome)
        if outcome.raises:
            self._raise(outcome.raises, reply.response)
        return reply.response

    def _raise(self, error: SumeError, response: Any) -> NoReturn:
        raise_with(self.errors, error, response)

    # What a library's subclass supplies

    @abstractmethod
    def _request_chunks(self) -> Chunks:
        """Returns the request's body."""

    @abstractmethod
    def _replace_body(self, content: bytes, rest: Any) -> bool:
        """Send this from now on, then `rest` unless it is None. False if that works only once."""

    @abstractmethod
    def _copy(self, send: Send, url: str | None, changes: Changes) -> Any:
        """Returns the request for one attempt. With a `url`, it is our own request to that.

        Our key must never stay on the caller's own request, which may be sent again or redirected.
        """

    @abstractmethod
    def _bare_get(self, link: str, headers: Mapping[str, str], timeout: float | None) -> Any:
        """Returns a GET with only these headers. With no `timeout`, it has the caller's."""

    @abstractmethod
    async def _send(self, request: Any) -> Incoming:
        """Send it once, and follow no redirect."""

    @abstractmethod
    def _never_left(self, error: Exception) -> bool:
        """Whether the error proves that the request cannot have reached a server."""

    @abstractmethod
    def _hand_on(self, incoming: Incoming, content: bytes, rest: Any) -> Any:
        """Returns the caller's response, whose body is `content`, then `rest` unless it is None."""

    @abstractmethod
    def _new_response(self, status: HTTPStatus, headers: dict[str, str], content: bytes) -> Any:
        """Returns a response that came from no server."""

    @abstractmethod
    def _annotate(self, reply: Reply, outcome: Outcome) -> None:
        """Give the reply's response the caller's request, our `CallInfo` and our error."""

    def _is_on_network(self) -> bool:
        """Whether an attempt blocks on a socket, and not in code that may care for its thread."""
        return False


class FileWire(Wire):
    """For requests and urllib, whose bodies are bytes, files or iterables.

    The body is kept here, since neither library can send a used-up one again.
    """

    def __init__(
        self,
        request: Any,
        body: Any,
        target: Target,
        changes: Changes,
        extensions: Mapping[str, Any],
    ) -> None:
        self._content = _as_bytes(body)
        super().__init__(request, target, changes, bodies.rewinder(self._content), extensions)

    def _request_chunks(self) -> Iterator[bytes]:
        content = self._content
        if content is None or isinstance(content, bytes):
            return iter([content or b""])
        return map(_as_bytes, _read(content) if hasattr(content, "read") else content)

    def _replace_body(self, content: bytes, rest: Any) -> bool:
        if self._content is None or isinstance(self._content, bytes):
            return True
        self._content = content if rest is None else chain([content], rest)
        return rest is None

    def _content_to_send(self) -> Any:
        if not self._is_upload or self._content is None:
            return self._content
        if isinstance(self._content, bytes):
            self._upload = Hashing(self._content)
            return self._content
        self._upload = Hashing(self._request_chunks())
        return self._upload


def raise_with(errors: Errors, error: SumeError, response: Any) -> NoReturn:
    """Raise our error with its response. It also stands in for a response's `raise_for_status`."""
    raise errors.with_response(error, response)


def changed(headers: Iterable[tuple[str, Any]], changes: Changes) -> dict[str, Any]:
    kept = {name: value for name, value in headers if name.lower() not in changes}
    return kept | {name: value for name, value in changes.items() if value is not None}


def shorter(timeout: object, limit: float) -> float:
    """Returns a caller's timeout for one phase of a request, cut to the time that is left."""
    return min(timeout, limit) if isinstance(timeout, int | float) else limit


def _read(file: Any) -> Iterator[Any]:
    while chunk := file.read(bodies.CHUNK):
        yield chunk


def _as_bytes(content: Any) -> Any:
    if isinstance(content, str):
        return content.encode()
    return bytes(content) if isinstance(content, bytearray | memoryview) else content
