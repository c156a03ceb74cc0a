"""requests. Only a program that has imported it imports this module.

We hook three methods of a session. `request` takes `extensions=`, as httpx's does. `send` silences
other tracers and caches. `get_adapter` puts the guard where httpx has its transport: under auth,
cookies, hooks and redirects, and over the adapter, with its proxies, pools and TLS.
"""

import io
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from functools import partial
from http import HTTPStatus
from typing import Any

import requests
import urllib3
import wrapt
from requests import exceptions
from requests.adapters import HTTPAdapter

from .._calls.call import Outcome, Send, Target
from .._io import BLOCKING, run_blocking
from .._redaction.text import redact
from .._settings import Settings
from .._sume.replies import Lost, Reply
from . import admission, hooks
from .admission import Changes, Guard, RequestInfo
from .bodies import CHUNK, TRANSFER_CHUNK, as_file
from .client import CONNECT_TIMEOUT, STALL_TIMEOUT, SUBMITTED, Client, Submitted, params_of
from .errors import Errors, failed_to_connect, harmless_headers, is_connection_fault
from .hooks import Hooks, own_guard
from .wire import NO_CACHE, PROTOCOLS, WATCH, FileWire, Incoming, changed, raise_with, shorter

Method = Callable[..., Any]

# Seconds that a request of our own waits for its next byte. requests has no timeout by default, and
# Sume holds the reply to a sync submit for up to 30.
SILENCE = 60.0

_REDIRECTED = "sume.redirected"  # kept in a request's hooks, which a redirect's copy of it shares
_SEND_OPTIONS = ("stream", "timeout", "verify", "cert", "proxies")  # in the order of `send`

# What the outer hooks know, and the adapter is not told: the call's `extensions=`, and the request
# that it began with, before any redirect or auth hook.
_extensions: ContextVar[Mapping[str, Any] | None] = ContextVar("sume_transport.ext", default=None)
_first_request: ContextVar[Any] = ContextVar("sume_transport.request", default=None)


# Errors

_TRANSIENT = (
    exceptions.ConnectionError,
    exceptions.Timeout,
    exceptions.ChunkedEncodingError,
    exceptions.ContentDecodingError,
)
# As `Response.iter_content` maps them, for we read the body in its place.
_WHILE_READING: dict[type[Exception], type[Exception]] = {
    urllib3.exceptions.ProtocolError: exceptions.ChunkedEncodingError,
    urllib3.exceptions.ReadTimeoutError: exceptions.ConnectionError,
    urllib3.exceptions.SSLError: exceptions.SSLError,
}


def _transient(error: Exception) -> Exception | None:
    if type(error).__name__ == "NoMockAddress":  # how requests-mock hands a request on
        return None
    if isinstance(error, requests.RequestException):
        return error if isinstance(error, _TRANSIENT) else None
    for theirs, kind in _WHILE_READING.items():
        if isinstance(error, theirs):
            return kind(error)
    return error if is_connection_fault(error) else None


def _harmless(fact: Any) -> Any:
    if isinstance(fact, requests.PreparedRequest):
        url = urllib3.util.parse_url(fact.url or "")._replace(auth=None, query=None)
        request = requests.PreparedRequest()
        request.method, request.url = fact.method, redact(str(url))
        request.prepare_headers({})
        return request
    if isinstance(fact, requests.Response):
        response = requests.Response()
        response.status_code, response.request = fact.status_code, _harmless(fact.request)
        response.url = response.request.url or ""
        response.headers.update(harmless_headers(fact.headers))
        response._content = redact(fact._content or b"")  # `content` would read what is unread
        return response
    return redact(fact)


ERRORS = Errors(
    request=requests.PreparedRequest,
    base=requests.RequestException,
    status=requests.HTTPError,
    timeout=exceptions.ReadTimeout,
    damaged=exceptions.ContentDecodingError,
    unreachable=exceptions.ConnectionError,
    bad_header=exceptions.InvalidHeader,
    transient=_transient,
    harmless=_harmless,
)


# Putting a guard on a session


def enable(session: Any, options: Mapping[str, Any]) -> None:
    earlier = own_guard(session)
    HOOKS.enable(session, Guard(earlier.settings if earlier else Settings(), options, "transport"))
    # requests copies and pickles only the attributes that it knows, which would drop the guard.
    vars(session)["__reduce_ex__"] = partial(_reduce, session)


def _reduce(session: Any, _protocol: int = 0) -> tuple[Any, ...]:
    guard = own_guard(session)
    assert guard
    return (
        _revive,
        (HOOKS.plain_class(session), guard.settings.as_options()),
        session.__getstate__(),
    )


def _revive(kind: type, options: Mapping[str, Any]) -> Any:
    session: Any = object.__new__(kind)
    enable(session, options)
    return session


def _request(
    _guard: Guard, _session: Any, request: Method, *args: Any, extensions: Any = None, **kwargs: Any
) -> Any:
    token = _extensions.set(extensions)
    try:
        return request(*args, **kwargs)
    except requests.exceptions.InvalidHeader as error:
        if "sume_live_" not in str(error):
            raise
        ERRORS.scrub(error)  # it shows the key
        raise ERRORS.bad_credential("authorization or x-api-key") from None
    finally:
        _extensions.reset(token)


def _send(guard: Guard, _session: Any, send: Method, request: Any, **options: Any) -> Any:
    info = _info(guard, request) if isinstance(request, requests.PreparedRequest) else None
    place = info and admission.locate(guard, info)
    if not (info and (place or info.redirected)):
        return send(request, **options)
    if place and (place.route.changes or WATCH in (_extensions.get() or ())):
        request.headers.update(NO_CACHE)  # requests-cache answers in `send`, above the adapter
    token = _first_request.set(_first_request.get() or request)
    try:
        with guard.telemetry.alone(private=not place or place.route.transfer):
            return send(request, **options)
    finally:
        _first_request.reset(token)


def _get_adapter(guard: Guard, session: Any, get_adapter: Method, url: str) -> Any:
    adapter = get_adapter(url)
    # By the URL as well, since a subclass may reach `send` by way of super().
    if _first_request.get() or guard.origins.knows(admission.origin_of(url)):
        return _Guarded(adapter, guard, session)
    return adapter


# Not `requests.Session`, which requests-cache replaces for as long as it is installed.
_SESSION = requests.sessions.SessionRedirectMixin.__subclasses__()[0]
HOOKS = Hooks(_SESSION, {"request": _request, "send": _send, "get_adapter": _get_adapter})


class _Guarded(wrapt.ObjectProxy):  # type: ignore[misc,type-arg,unused-ignore]
    """An adapter behind a guard. All but `send` is the adapter's own."""

    def __init__(self, adapter: Any, guard: Guard, session: Any) -> None:
        super().__init__(adapter)
        self._self_guard = guard
        self._self_session = session

    def send(self, request: Any, *args: Any, **options: Any) -> Any:
        adapter, guard, session = self.__wrapped__, self._self_guard, self._self_session
        info = _info(guard, request)
        place = info and admission.locate(guard, info)
        if not (info and place):
            changes = admission.changes_elsewhere(guard, info)
            outgoing = _with_changes(request, changes) if changes else request
            return adapter.send(outgoing, *args, **options)

        options |= zip(_SEND_OPTIONS, args, strict=False)
        extensions, first = _extensions.get() or {}, _first_request.get() or request
        senders = partial(
            admission.senders, session, session.headers, request.headers, request, first
        )
        target, changes = admission.describe(guard, info, place, ERRORS, senders)
        wire = RequestsWire(adapter, request, options, target, changes, extensions)
        response = run_blocking(wire.serve(guard))
        response.connection = self  # through which an auth hook sends again
        if place.route.paid:
            for_polls = {**options, "stream": False, "extensions": extensions}
            response.extensions[SUBMITTED] = Submitted(session, for_polls)
        return response


def _info(guard: Guard, request: Any) -> RequestInfo | None:
    headers, redirected = request.headers, _REDIRECTED in request.hooks
    # lower_items() is the quick way, but a program may have put a plain dict there.
    pairs = list(getattr(headers, "lower_items", headers.items)())
    return admission.info_of(guard, request.method, request.url, pairs, redirected=redirected)


# Sending one request


class RequestsWire(FileWire):
    errors = ERRORS

    def __init__(
        self,
        adapter: Any,
        request: Any,
        options: dict[str, Any],
        target: Target,
        changes: Changes,
        extensions: Mapping[str, Any],
    ) -> None:
        """`options` are the arguments of the adapter's `send`."""
        super().__init__(request, request.body, target, changes, extensions)
        self._adapter = _without_retries(adapter)
        self._options = {**options, "stream": True}

    def _replace_body(self, content: bytes, rest: Any) -> bool:
        again = super()._replace_body(content, rest)
        body = self.request.body
        if again and isinstance(body, Iterator) and not hasattr(body, "tell"):
            _set_body(self.request, content)  # for a redirect or a hook; requests rewinds a file
        return again

    def _copy(self, send: Send, url: str | None, changes: Changes) -> Any:
        """Returns a request and its timeout, which requests keeps apart."""
        copy = _with_changes(self.request, changes)
        if url:
            copy.method, copy.url, copy.body = send.internal_method, url, send.internal_json
        else:
            _set_body(copy, self._content_to_send())
        return copy, _timeout(self._options.get("timeout"), send.time_limit)

    def _bare_get(self, link: str, headers: Mapping[str, str], timeout: float | None) -> Any:
        request = requests.Request("GET", link, headers).prepare()
        return request, timeout or self._options.get("timeout") or SILENCE

    async def _send(self, request: Any) -> Incoming:
        prepared, timeout = request
        adapter = self._adapter
        if prepared.headers.get("cache-control") == NO_CACHE["cache-control"]:
            adapter = _without_hishel(adapter)
        response = adapter.send(prepared, **{**self._options, "timeout": timeout})
        raw, decoded = response.raw, response._content is not False
        headers = {name.lower(): value for name, value in response.headers.items()}
        protocol = PROTOCOLS.get(getattr(raw, "version", 0))
        chunks = iter([response.content or b""]) if decoded else _chunks(raw)
        close = partial(_close, raw)
        return Incoming(response, response.status_code, headers, protocol, chunks, close, decoded)

    def _hand_on(self, incoming: Incoming, content: bytes, rest: Any) -> Any:
        response = incoming.response
        if not incoming.decoded and (content or rest is None):
            file = as_file(content, rest, incoming.close)
            response.raw = _raw_response(response, file, response.raw)
        return response

    def _is_on_network(self) -> bool:
        return isinstance(self._adapter, HTTPAdapter)

    def _new_response(self, status: HTTPStatus, headers: dict[str, str], content: bytes) -> Any:
        response = requests.Response()
        response.status_code, response.reason = status.value, status.phrase
        response.encoding = "utf-8"
        response.headers.update(headers)
        response.raw = _raw_response(response, io.BytesIO(content))
        return response

    def _annotate(self, reply: Reply, outcome: Outcome) -> None:
        request, response = self.request, reply.response
        response.request, response.url = request, request.url
        response.extensions = {"sume": outcome.info}
        if response.is_redirect:
            request.hooks = {**request.hooks, _REDIRECTED: []}
        if outcome.error and reply.status >= 400:  # `ok` and truth ask this method too
            response.raise_for_status = partial(raise_with, ERRORS, outcome.error, response)

    def _lost(self, error: Exception) -> Lost:
        if isinstance(error, requests.RequestException):
            error.request = self.request  # and not our copy, with its key
        return super()._lost(error)

    def _never_left(self, error: Exception) -> bool:
        # A `send` of the application's own may have tried more than once.
        return type(self._adapter).send is HTTPAdapter.send and failed_to_connect(error)


def _with_changes(request: Any, changes: Changes) -> Any:
    copy = request.copy()
    copy.headers = requests.structures.CaseInsensitiveDict(changed(copy.headers.items(), changes))
    return copy


def _raw_response(response: Any, file: Any, earlier: Any = None) -> urllib3.HTTPResponse:
    """What a response reads its body from."""
    return urllib3.HTTPResponse(
        file,
        getattr(earlier, "headers", response.headers),
        response.status_code,
        version=getattr(earlier, "version", 11),
        reason=response.reason,
        preload_content=False,
        decode_content=False,
        enforce_content_length=False,
        original_response=getattr(earlier, "_original_response", None),  # has the cookies
    )


def _set_body(request: Any, body: Any) -> None:
    request.body = body
    # Older versions of requests cannot send bytes in chunks.
    if isinstance(body, bytes) and request.headers.pop("transfer-encoding", None):
        request.headers["Content-Length"] = str(len(body))


def _without_retries(adapter: Any) -> Any:
    """The adapter, or a twin on the same pools. Its retries know neither keys nor routes."""
    retries = getattr(adapter, "max_retries", None)
    if not isinstance(retries, urllib3.Retry):
        return adapter
    if retries.total == 0 and not retries.status_forcelist:
        return adapter
    twin = object.__new__(type(adapter))
    vars(twin).update(vars(adapter), max_retries=urllib3.Retry(0, read=False))
    return twin


def _without_hishel(adapter: Any) -> Any:
    """The adapter, or a plain twin on the same pools. hishel ignores Cache-Control by default."""
    if not getattr(adapter.send, "__module__", "").startswith("hishel."):
        return adapter
    twin = object.__new__(HTTPAdapter)
    vars(twin).update(vars(adapter))
    return twin


def _chunks(raw: Any) -> Iterator[bytes]:
    """Each as soon as it comes, where this version of urllib3 can do that."""
    if not isinstance(raw, urllib3.HTTPResponse):  # a mock's
        return iter(partial(raw.read, CHUNK), b"") if raw else iter(())
    if hasattr(raw, "read1"):
        return iter(lambda: raw.read1(CHUNK, decode_content=False) or b"", b"")
    raw.enforce_content_length = True
    return raw.stream(CHUNK, decode_content=False)


def _close(raw: Any) -> None:
    """A connection whose reply was read to its end is back in the pool already."""
    if raw is not None:
        raw.close()
    if hasattr(raw, "release_conn"):
        raw.release_conn()


def _timeout(timeout: Any, limit: float | None) -> Any:
    if limit is None:
        return timeout
    if isinstance(timeout, tuple):
        return tuple(shorter(phase, limit) for phase in timeout)
    return shorter(timeout, limit)


# Making whole calls


class RequestsClient(Client):
    io = BLOCKING
    errors = ERRORS
    response_type = requests.Response
    content_option = "data"
    _chunks: Iterator[bytes]  # of the open response

    def _guard(self, url: str) -> Guard | None:
        return own_guard(self.own) or hooks.installed

    def whole_url(self, url: Any) -> str:
        """A session has no base URL, so a path goes under the one in our settings."""
        if "://" in str(url):
            return str(url)
        return f"{self.guard('').origins.default_root}/{str(url).lstrip('/')}"

    def for_submit(self, url: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return self.whole_url(url), {"timeout": SILENCE, **options}

    def for_poll(self, submit_url: Any, options: dict[str, Any]) -> dict[str, Any]:
        options = {**options, "timeout": options.get("timeout") or SILENCE}
        if submit_url:  # requests adds `params` to a URL's own query
            submit = requests.Request("POST", submit_url, params=options.get("params"))
            options["params"] = params_of(submit.prepare().url)
        return options

    async def post_json(self, url: str, json: Mapping[str, object]) -> Any:
        return self.own.post(url, json=json, timeout=(CONNECT_TIMEOUT, STALL_TIMEOUT))

    async def open(
        self, method: str, url: str, headers: Mapping[str, str], body: Any, *, as_caller: bool
    ) -> Any:
        # urllib3 sends a request's body under the timeout for connecting.
        timeout = (STALL_TIMEOUT if body else CONNECT_TIMEOUT, STALL_TIMEOUT)
        options = {"timeout": timeout, "allow_redirects": False}
        try:
            if as_caller:
                response = self.own.request(method, url, headers=headers, stream=True, **options)
            else:
                response = self._send_bare(method, url, headers, body, options)
        except requests.HTTPError as error:
            if error.response is None:
                raise
            response = error.response
        self._open_response.callback(response.close)
        self._chunks = response.iter_content(TRANSFER_CHUNK)
        return response

    async def read(self) -> bytes | Lost | None:
        try:
            return next(self._chunks, None)
        except requests.RequestException as error:
            return Lost(error, sent=True)

    def _send_bare(
        self, method: str, url: str, headers: Mapping[str, str], body: Any, options: dict[str, Any]
    ) -> Any:
        session = self.own
        headers = {"user-agent": session.headers.get("user-agent") or "", **headers}
        request = requests.Request(method, url, headers, data=body, hooks=session.hooks)
        # Proxies and certificates, as session.request() would find them.
        environment = session.merge_environment_settings(url, {}, True, None, None)
        return session.send(request.prepare(), **options, **environment)
