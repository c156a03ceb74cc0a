"""The steps that touch a request or a response, for any client library.

`Wire` decides what each attempt sends, how much of the reply is read, and what an error means. An
adapter's subclass supplies the abstract methods, which only translate.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from .._calls import process
from .._calls.call import Target, Watch
from .._calls.guard import Guard
from .._calls.outcome import Outcome
from .._errors.kinds import JournalError
from .._flow.drivers import drive
from .._flow.steps import Flow, HashLink, Lost, Received, Result, Send, Step
from .._keys.identity import Body
from .._sume.routes import DIRECT_UPLOAD, KEY_HEADER, is_read
from .._sume.values import parse_json
from . import bodies
from .admission import Changes
from .bodies import Damaged, Hashing, Held, LimitedHash, Rewind
from .deadlines import Overdue, abandoned_after
from .errors import Errors

T = TypeVar("T")

WATCH = "sume.watch"  # a request's extension, under `wait` and `run`
BODY_HEADERS = ("content-length", "content-type", "content-encoding", "transfer-encoding")
NO_CACHE = {"cache-control": "no-cache, no-store"}  # a stored status would never change

_WITHOUT_BODY: Changes = dict.fromkeys((*BODY_HEADERS, KEY_HEADER))


@dataclass(slots=True, eq=False, repr=False)
class Incoming:
    """A response whose body is still to be read."""

    response: Any
    status: int
    headers: dict[str, str]  # with names in lower case
    protocol: str | None  # such as "1.1"
    chunks: Any  # of the body, as it was sent
    close: Callable[[], Any]
    decoded: bool = False  # by a mock or a cache, which has read it already


class Wire(ABC):
    """One request of Sume's, and the means to send it."""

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
        self.target = target if rewind or target.route.paid else replace(target, resendable=False)
        self.unread: Incoming | None = None  # handed on while it is still open
        self._changes = changes
        self._rewind = None if target.route.paid else rewind  # a submit's body is held
        self._extensions = extensions
        self._watch: Watch | None = extensions.get(WATCH)
        self._is_upload = target.route.name == "upload" or target.path == DIRECT_UPLOAD
        self._upload: Hashing | None = None  # the body of the last attempt, if it is one

    # What an adapter supplies

    @abstractmethod
    def _request_chunks(self) -> Iterator[bytes]:
        """The request's body."""

    @abstractmethod
    def _replace_body(self, content: bytes, rest: Any) -> bool:
        """Send this from now on, then `rest` unless it is None. False if that works only once."""

    @abstractmethod
    def _copy(self, step: Send, url: str | None, changes: Changes) -> Any:
        """The request for one attempt. With a `url`, it is a GET of that with no body.

        Our key must never stay on the caller's own, which may be sent again or redirected.
        """

    @abstractmethod
    def _bare_get(self, link: str) -> Any:
        """A request with none of the caller's headers."""

    @abstractmethod
    def _send(self, request: Any) -> Incoming:
        """Send it once, and follow no redirect."""

    @abstractmethod
    def _hand_on(self, incoming: Incoming, content: bytes, rest: Any) -> Any:
        """The caller's response, whose body is `content`, then `rest` unless that is None."""

    @abstractmethod
    def _passing(self, error: Exception) -> Exception | None:
        """What the library would raise for this fault of the connection. None for any other."""

    @abstractmethod
    def _never_left(self, error: Exception) -> bool:
        """True only with proof."""

    def _is_on_network(self) -> bool:
        """Whether an attempt blocks on a socket, and not in code of the application's."""
        return False

    # A whole call

    def serve(self, guard: Guard) -> Flow[Outcome]:
        flow = guard.serve(self.target, self._extensions.get("sume"), self._watch)
        return self._for_unchanged_script(flow) if guard.settings.unchanged_script else flow

    def call(self, guard: Guard, deliver: Callable[[Outcome, Any], T]) -> T:
        """Serve the request on this thread, and give what `deliver` makes of the outcome."""
        try:
            outcome = drive(self.serve(guard), process.current().clock, self.perform)
            return deliver(outcome, self.request)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self.unread:
            incoming, self.unread = self.unread, None
            incoming.close()

    def _for_unchanged_script(self, flow: Flow[Outcome]) -> Flow[Outcome]:
        """It knows none of our errors, but may well handle a request that could not be sent."""
        try:
            return (yield from flow)
        except JournalError as error:
            process.current().warn_once(str(error))
            raise self.errors.as_unreachable(error) from None

    # Its steps

    def perform(self, step: Step) -> object:
        if isinstance(step, Send):
            try:
                if step.time_limit and self._may_abandon(step):
                    return abandoned_after(step.time_limit, partial(self._attempt, step))
                return self._attempt(step)
            except Exception as error:
                return self._lost(error)
        if isinstance(step, HashLink):
            return self._hash(step)
        chunks = self._request_chunks()
        return self._body(Held().fill(chunks), chunks)

    def _may_abandon(self, step: Send) -> bool:
        """Never a submit, which might yet leave after its caller has been told that it is over."""
        return self._is_on_network() and bool(step.internal_read or is_read(self.target.method))

    def _attempt(self, step: Send) -> Result:
        deadline = time.monotonic() + step.time_limit if step.time_limit else None
        incoming, held = self._send(self._outgoing(step)), None
        try:
            if bodies.is_inspected(step.route, incoming.status, incoming.headers):
                held = Held(deadline).fill(incoming.chunks)
        except BaseException:
            incoming.close()
            raise
        if self._is_finished_with(step, held):
            incoming.close()
        return self._reply(step, incoming, held)

    def _outgoing(self, step: Send) -> Any:
        changes: Changes = {**self._changes, **step.headers} if step.headers else self._changes
        if step.internal_read:
            url = self.target.root + step.internal_read
            if self.target.query:  # a gateway may want it
                url += ("&" if "?" in url else "?") + self.target.query.decode("latin-1")
            return self._copy(step, url, {**changes, **_WITHOUT_BODY})
        if self._rewind:
            self._rewind()
        return self._copy(step, None, {**changes, KEY_HEADER: step.key} if step.key else changes)

    def _body(self, held: Held, chunks: Any) -> Body:
        headers = {name.lower(): value for name, value in self._request_headers()}
        content, content_type = held.content, str(headers.get("content-type", ""))
        if self._replace_body(content, None if held.whole else chunks):
            body = Body(content, content_type)
        else:
            length = str(headers.get("content-length", "")).encode()
            body = Body(length + content[: bodies.MOST_HELD], content_type, whole=False)
        if self._watch:
            self._watch.body = body
        return body

    def _request_headers(self) -> Any:
        return self.request.headers.items()

    def _is_finished_with(self, step: Send, held: Held | None) -> bool:
        """Nobody reads the rest of a reply that is to us, or to `wait` or `run`."""
        return bool((held and held.whole) or step.internal_read or self._watch)

    def _reply(self, step: Send, incoming: Incoming, held: Held | None) -> Received:
        raw, content, rest = held.content if held else b"", None, None
        whole = held is not None and held.whole
        if whole:
            coding = "" if incoming.decoded else incoming.headers.get("content-encoding", "")
            content = bodies.inspectable(raw, coding)
        if not (whole or self._is_finished_with(step, held)):
            self.unread, rest = incoming, incoming.chunks
        elif content is None and self._watch:
            raw = b""  # the client would go on to decode all of it, for nobody
        reply = Received(
            step.route,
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

    def _lost(self, error: Exception) -> Lost:
        """Raises an error that is not a passing fault."""
        if isinstance(error, Overdue):
            fault = self.errors.timeout("Sume's reply did not come in the time that was left.")
        elif isinstance(error, Damaged):
            fault = self.errors.damaged("The reply is not in the coding that its header names.")
        elif passing := self._passing(error):
            fault = passing
        else:
            raise self.errors.scrub(error) if isinstance(error, self.errors.base) else error
        sent = not self._never_left(error)
        return Lost(self.errors.scrub(fault), sent)

    def _hash(self, step: HashLink) -> str | None:
        hashed = LimitedHash(step.most_bytes)
        try:
            incoming = self._send(self._bare_get(step.link))
            try:
                if incoming.status == 200 and all(map(hashed.add, incoming.chunks)):
                    return hashed.sha256.hexdigest()
            finally:
                incoming.close()
        except Exception as error:
            self._forgive_link(error)
        return None

    def _forgive_link(self, error: Exception) -> None:
        if not isinstance(error, ValueError):  # the link is no URL
            self._lost(error)
