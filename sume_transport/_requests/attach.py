"""Putting a guard on a session, in three of its methods.

`request` takes `extensions=`, as httpx's does. `send` silences other tracers. `get_adapter` puts
the guard where httpx has its transport: under auth, cookies, hooks and redirects, and over the
adapter, with its proxies, pools and TLS.
"""

import io
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import partial
from typing import Any

import requests
import wrapt

from .._adapter import admission, installed
from .._adapter.admission import Seen
from .._adapter.bodies import spelled_out
from .._adapter.hooks import Hooks, own_guard
from .._adapter.submitted import SUBMITTED, Submitted
from .._adapter.wire import NO_CACHE, WATCH
from .._calls.guard import Guard
from .._calls.outcome import Outcome
from .._errors.kinds import SumeError
from .._flow.steps import Lost
from .._settings import Settings
from .._sume.replies import Reply
from .errors import ERRORS
from .wire import Wire, raw_response, with_changes

Method = Callable[..., Any]

_REDIRECTED = "sume.redirected"  # kept in a request's hooks, which a redirect's copy of it shares
_SEND_OPTIONS = ("stream", "timeout", "verify", "cert", "proxies")  # in the order of `send`

_extensions: ContextVar[Mapping[str, Any] | None] = ContextVar("sume_transport.ext", default=None)
_first_request: ContextVar[Any] = ContextVar("sume_transport.request", default=None)


def enable(session: Any, options: Mapping[str, Any]) -> None:
    earlier = own_guard(session)
    HOOKS.enable(session, Guard(earlier.settings if earlier else Settings(), options, "transport"))
    # requests copies and pickles only the attributes that it knows, which would drop the guard.
    vars(session)["__reduce_ex__"] = partial(_reduce, session)


def guard_of(session: Any) -> Guard | None:
    return own_guard(session) or installed.guard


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
    seen = _see(guard, request) if isinstance(request, requests.PreparedRequest) else None
    place = seen and admission.locate(guard, seen)
    if not (seen and (place or seen.redirected)):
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
        seen = _see(guard, request)
        place = seen and admission.locate(guard, seen)
        if not (seen and place):
            changes = admission.changes_elsewhere(guard, seen)
            outgoing = with_changes(request, changes) if changes else request
            return adapter.send(outgoing, *args, **options)

        options |= zip(_SEND_OPTIONS, args, strict=False)
        extensions, first = _extensions.get() or {}, _first_request.get() or request
        senders = partial(
            admission.senders, session, session.headers, request.headers, request, first
        )
        target, changes = admission.describe(guard, seen, place, ERRORS, senders)
        response = Wire(adapter, request, options, target, changes, extensions).call(
            guard, _deliver
        )
        response.connection = self  # through which an auth hook sends again
        if place.route.paid:
            for_polls = {**options, "stream": False, "extensions": extensions}
            response.extensions[SUBMITTED] = Submitted(session, for_polls)
        return response


def _see(guard: Guard, request: Any) -> Seen | None:
    headers, redirected = request.headers, _REDIRECTED in request.hooks
    # lower_items() is the quick way, but a program may have put a plain dict there.
    pairs = list(getattr(headers, "lower_items", headers.items)())
    return admission.see(guard, request.method, request.url, pairs, redirected=redirected)


def _deliver(outcome: Outcome, request: Any) -> Any:
    reply = outcome.result
    if isinstance(reply, Lost):
        raise reply.error
    if reply.response is None:
        reply.response = _response_for(reply)
    response = reply.response
    response.request, response.url = request, request.url
    response.extensions = {"sume": outcome.info}
    if response.is_redirect:
        request.hooks = {**request.hooks, _REDIRECTED: []}
    if outcome.error and reply.status >= 400:  # `ok` and truth ask this method too
        response.raise_for_status = partial(_raise, outcome.error, response)
    if outcome.raises:
        _raise(outcome.raises, response)
    return response


def _response_for(reply: Reply) -> requests.Response:
    response = requests.Response()
    response.reason, headers, content = spelled_out(reply)
    response.status_code, response.encoding = reply.status, "utf-8"
    response.headers.update(headers)
    response.raw = raw_response(response, io.BytesIO(content))
    return response


def _raise(error: SumeError, response: Any) -> None:
    raise ERRORS.with_response(error, response)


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
