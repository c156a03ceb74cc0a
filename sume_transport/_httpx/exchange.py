"""From an httpx request to a `Wire`, and from the call's `Outcome` to an httpx response."""

import sys
import weakref
from functools import partial
from types import FrameType
from typing import Any

from .._adapter import admission
from .._adapter.admission import Seen
from .._adapter.bodies import spelled_out
from .._calls.guard import Guard
from .._calls.outcome import Outcome
from .._errors.kinds import SumeError
from .._flow.steps import Lost, Received
from .._sume.replies import Reply
from .errors import errors_of, library_of
from .wire import HANDLED, Wire, with_changes

REDIRECTED = "sume.redirected"  # a request extension


def admit(guard: Guard, inner: Any, request: Any) -> Wire | Any:
    """A wire for a call that is ours. For any other, the request to pass on."""
    extensions, url = request.extensions, request.url
    if HANDLED in extensions:
        return request
    origin, redirected = f"{url.scheme}://{url.netloc.decode('ascii')}", REDIRECTED in extensions
    method, headers = request.method, request.headers.raw
    if not (redirected or admission.may_be_ours(guard, method, origin, lambda: url.path, headers)):
        return request
    seen = Seen(method, origin, url.path, url.query, headers, redirected)
    place = admission.locate(guard, seen)
    if place is None:
        return (
            with_changes(request, admission.changes_elsewhere(guard, seen))
            if redirected
            else request
        )
    library = library_of(request)
    senders = partial(_senders, request)
    target, changes = admission.describe(guard, seen, place, errors_of(library), senders)
    return Wire(library, inner, request, target, changes)


def deliver(outcome: Outcome, request: Any) -> Any:
    reply = outcome.result
    if isinstance(reply, Lost):
        raise reply.error
    response = reply.response = reply.response or _response_for(reply, library_of(request))
    response.request = request
    response.extensions["sume"] = outcome.info
    if reply.status >= 300 and response.has_redirect_location:
        request.extensions[REDIRECTED] = True  # httpx hands these on to the next request
    if outcome.error:
        response.raise_for_status = partial(_raise, outcome.error, response)
    if outcome.raises:
        if not (isinstance(reply, Received) and reply.too_large):
            response.read()
        _raise(outcome.raises, response)
    return response


def _senders(request: Any) -> list[object]:
    """The `send` that an auth flow runs in, and the client too if the credential is its own.

    A transport is told of neither, so they are read off the stack. That happens only round a 401.
    """
    library = library_of(request)
    frame: FrameType | None = sys._getframe()
    while frame:
        client = frame.f_locals.get("self") if frame.f_code.co_name == "send" else None
        if isinstance(client, library.Client | library.AsyncClient):
            first = frame.f_locals.get("request", request)
            return admission.senders(client, client.headers, request.headers, request, first)
        frame = frame.f_back
    return [weakref.ref(request)]


def _response_for(reply: Reply, library: Any) -> Any:
    _reason, headers, content = spelled_out(reply)
    return library.Response(reply.status, headers=headers, stream=library.ByteStream(content))


def _raise(error: SumeError, response: Any) -> None:
    raise errors_of(library_of(response)).with_response(error, response)
