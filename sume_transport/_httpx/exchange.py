"""From an httpx request to a `Target`, and from the call's `Outcome` to an httpx response."""

import json
import sys
import weakref
from functools import partial
from types import FrameType
from typing import Any

from .._calls import origins, process
from .._calls.call import Target
from .._calls.guard import SUME_KEY_PREFIXES, Guard, UnsendableCredential, credential_digest
from .._calls.outcome import Outcome
from .._errors.kinds import APIError
from .._flow.steps import Flow, Lost
from .._sume.replies import Reply
from .._sume.routes import CREDENTIAL_HEADERS, KEY_HEADER, is_presigned, is_read
from .errors import library_of, scrub, with_response
from .streams import rewinder
from .wire import HANDLED, Wire

WATCH = "sume.watch"  # request extensions, both
REDIRECTED = "sume.redirected"

_CREDENTIAL_NAMES = tuple(name.encode() for name in CREDENTIAL_HEADERS)


def admit(guard: Guard, inner: Any, request: Any) -> Wire | Any:
    """A wire for a call that is ours. For any other, the request to pass on."""
    if HANDLED in request.extensions:
        return request
    url, method = request.url, request.method
    origin = origin_of(url)
    place = guard.origins.locate(method, origin, url.path, process.current().upload_urls)
    if REDIRECTED in request.extensions and guard.origins.root_of(origin) is None:
        request = _without_credentials(request)
        if place is None and is_read(method):
            place = origins.transfer(method, origin)
    if place is None and _has_sume_key(request):
        if is_presigned(url.query):  # issued to another process, or long ago
            place = origins.transfer(method, origin)
        else:
            guard.warn_of_unprotected(origin, url.path)
    if place is None:
        return request
    if place.route.transfer and guard.origins.root_of(origin) is None:
        request = _without_credentials(request)  # httpx sends a client's headers to every host
    target = Target(method, *place, _credential(request))
    if place.route.paid:
        target = target._replace(
            query=url.query,
            callers_key=request.headers.get(KEY_HEADER) or None,
            senders=partial(_senders, request),
            user_agent=request.headers.get("user-agent", ""),
        )
        return Wire(inner, request, target, None)
    rewind = rewinder(library_of(request), request.stream)
    if rewind is None or place.route.transfer:
        target = target._replace(resendable=rewind is not None, upload_url=origin + url.path)
    return Wire(inner, request, target, rewind)


def serve(guard: Guard, wire: Wire) -> Flow[Outcome]:
    extensions = wire.request.extensions
    return guard.serve(wire.target, extensions.get("sume"), extensions.get(WATCH))


def deliver(outcome: Outcome, request: Any) -> Any:
    reply = outcome.result
    if isinstance(reply, Lost):
        raise reply.error
    response = reply.response = reply.response or _response_for(reply, library_of(request))
    response.request = request
    response.extensions["sume"] = outcome.info
    if response.has_redirect_location:
        request.extensions[REDIRECTED] = True  # httpx hands these on to the next request
    if outcome.error:
        response.raise_for_status = partial(_raise, outcome.error, response)
    if outcome.raises is None:
        return response
    if not reply.streaming:
        response.read()
    raise with_response(outcome.raises, response)


def origin_of(url: Any) -> str:
    return f"{url.scheme}://{url.netloc.decode('ascii')}"


def _has_sume_key(request: Any) -> bool:
    # This runs on every request to every host, so it spares itself .raw's copy and any()'s frame.
    for _name, _lowered, value in request.headers._list:
        if value.startswith(SUME_KEY_PREFIXES):
            return True
    return False


def _credential(request: Any) -> str:
    digests = ""
    try:
        for _name, name, value in request.headers._list:
            if name in _CREDENTIAL_NAMES:
                digests += credential_digest(name, value)
    except UnsendableCredential as problem:
        error = library_of(request).LocalProtocolError(str(problem))
        scrub(error)
        raise error from None
    return digests


def _senders(request: Any) -> list[object]:
    """The `send` that an auth flow runs in, and the client too if the credential is its own.

    A transport is told of neither, so they are read off the stack. That happens only round a 401.
    """
    library = library_of(request)
    frame: FrameType | None = sys._getframe()
    while frame:
        client = frame.f_locals.get("self") if frame.f_code.co_name == "send" else None
        if isinstance(client, library.Client | library.AsyncClient):
            senders = [request, frame.f_locals.get("request", request)]
            if all(request.headers.get(n) == client.headers.get(n) for n in CREDENTIAL_HEADERS):
                senders.append(client)
            return list(map(weakref.ref, senders))
        frame = frame.f_back
    return [weakref.ref(request)]


def _without_credentials(request: Any) -> Any:
    private = (*CREDENTIAL_HEADERS, KEY_HEADER)
    headers = [pair for pair in request.headers.raw if pair[0].decode().lower() not in private]
    copy = object.__new__(type(request))
    vars(copy).update(vars(request))  # copy.copy() would drop its stream and extensions
    copy.headers = library_of(request).Headers(headers)
    return copy


def _response_for(reply: Reply, library: Any) -> Any:
    content = json.dumps(reply.body).encode()
    headers = {"content-type": "application/json", "content-length": str(len(content))}
    stream = library.ByteStream(content)
    return library.Response(reply.status, headers={**headers, **reply.headers}, stream=stream)


def _raise(error: APIError, response: Any) -> None:
    raise with_response(error, response)
