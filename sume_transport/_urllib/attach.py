"""Putting the installed guard on every opener, in two of its methods.

`open` silences other tracers, and gives an `HTTPError` our ids and next step. `_open` is where
httpx has its transport: under auth, cookies and redirects, and over the proxies and TLS. urllib has
no public name for that place.
"""

import io
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any
from urllib.error import HTTPError
from urllib.request import OpenerDirector, Request

from .._adapter import admission
from .._adapter.admission import Seen
from .._adapter.bodies import spelled_out
from .._adapter.hooks import Hooks
from .._calls.guard import Guard
from .._calls.outcome import Outcome
from .._errors.kinds import SumeError
from .._flow.steps import Lost
from .errors import ERRORS, as_message, with_response
from .wire import HANDLED, Wire, headers_of, response_of, with_changes

Method = Callable[..., Any]

_ERROR = "sume.error"  # a response's extension

_first_request: ContextVar[Any] = ContextVar("sume_transport.request", default=None)


def _open(
    guard: Guard, _opener: Any, open_: Method, fullurl: Any, *args: Any, **kwargs: Any
) -> Any:
    request = Request(fullurl) if isinstance(fullurl, str) else fullurl
    seen = _see(guard, request)
    place = seen and admission.locate(guard, seen)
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
        raise with_response(error, response) from None
    finally:
        _first_request.reset(token)


def _open_once(guard: Guard, opener: Any, open_once: Method, request: Any, data: Any = None) -> Any:
    seen = _see(guard, request)
    place = seen and admission.locate(guard, seen)
    if not (seen and place):
        changes = admission.changes_elsewhere(guard, seen)
        return open_once(with_changes(request, changes) if changes else request, data)
    own, sent = _lowered(opener.addheaders), _lowered(headers_of(request).items())
    first = _first_request.get() or request
    senders = partial(admission.senders, opener, own, sent, request, first)
    target, changes = admission.describe(guard, seen, place, ERRORS, senders)
    return Wire(opener, open_once, request, target, changes).call(guard, _deliver)


HOOKS = Hooks(OpenerDirector, {"open": _open, "_open": _open_once})


def _see(guard: Guard, request: Any) -> Seen | None:
    if hasattr(request, HANDLED):
        return None
    # urllib calls a request unverifiable when it follows a redirect.
    redirected = request.unverifiable and _first_request.get() is not None
    method, headers = request.get_method(), headers_of(request).items()
    return admission.see(guard, method, request.full_url, headers, redirected=redirected)


def _deliver(outcome: Outcome, request: Any) -> Any:
    reply = outcome.result
    if isinstance(reply, Lost):
        raise reply.error
    response = reply.response
    if response is None:
        reason, headers, content = spelled_out(reply)
        response = response_of(io.BytesIO(content), reply.status, reason, as_message(headers))
    response.request, response.url = request, request.full_url
    response.extensions = {"sume": outcome.info, _ERROR: outcome.error}
    if outcome.raises:
        raise with_response(outcome.raises, response)
    return response


def _lowered(headers: Any) -> dict[str, Any]:
    return {name.lower(): value for name, value in headers}
