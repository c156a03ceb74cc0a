"""What a transport does with one request, the same for sync and async."""

import json
import re
import weakref
from collections.abc import Mapping
from functools import lru_cache, partial
from typing import Any

from .._calls import process
from .._calls.call import Call, Outcome, Target, Watch
from .._calls.read import read
from .._calls.submit import submit
from .._errors.kinds import APIError, library_of, scrub, with_response
from .._flow.steps import Flow, Lost
from .._keys.identity import digest
from .._redaction.logs import start_redacting
from .._redaction.text import learn_credential, printable
from .._settings import Settings
from .._sume.replies import Reply
from .._sume.routes import CREDENTIAL_HEADERS, KEY_HEADER, is_read
from .._telemetry import Telemetry
from ..journals._open import disk_will_not_last, open_journal
from . import origins
from .streams import rewinder
from .wire import HANDLED, Wire

WATCH = "sume.watch"  # request extensions, both
REDIRECTED = "sume.redirected"

_CREDENTIAL_NAMES = tuple(name.encode() for name in CREDENTIAL_HEADERS)
_SUME_KEYS = (b"sume_live_", b"Bearer sume_live_", b"bearer sume_live_")
_HEADER_VALUE = re.compile(rb"[!-~]([ -~]*[!-~])?")


class Guard:
    """The settings of a transport, and what is built from them."""

    def __init__(self, settings: Settings, options: Mapping[str, Any], owner: str) -> None:
        self.settings = settings = settings.updated(options)
        self.origins = origins.Origins(settings.base_url, settings.submit_paths)
        self.journal = open_journal(settings.journal)
        self.telemetry = Telemetry(settings.tracer_provider, settings.meter_provider)
        self._fleeting_disk = None if settings.journal else disk_will_not_last()
        if settings.redact_logs:
            start_redacting(owner)

    def admit(self, inner: Any, request: Any) -> Wire | Any:
        """A wire for a call that is ours. For any other, the request to pass on."""
        if HANDLED in request.extensions:
            return request
        url, method = request.url, request.method
        place = self.origins.locate(method, url, process.current().upload_urls)
        if REDIRECTED in request.extensions and self.origins.root_of(url) is None:
            request = _without_credentials(request)
            place = place or (origins.transfer(method, url) if is_read(method) else None)
        if place is None:
            if _has_sume_key(request):
                self._warn_of_unprotected(url)
            return request
        rewind = None if place.route.paid else rewinder(library_of(request), request.stream)
        target = Target(method, *place, _credential(request), resendable=rewind is not None)
        if place.route.paid:
            key = request.headers.get(KEY_HEADER) or None
            target = target._replace(query=url.query, callers_key=key, source=weakref.ref(request))
        return Wire(inner, request, target, rewind)

    def serve(self, wire: Wire) -> Flow[Any]:
        request, target, here = wire.request, wire.target, process.current()
        settings = self.settings.for_request(request.extensions.get("sume"))
        watch: Watch | None = request.extensions.get(WATCH)
        if self._fleeting_disk and target.route.paid and here.journal is None:
            here.warn_once(
                f"On {self._fleeting_disk} the default journal is lost with the container, and a"
                " restart may then buy a job twice. Set SUME_TRANSPORT_JOURNAL to a Redis URL or"
                " a path on a lasting volume, or name each job with operation()."
            )
        name = target.route.name
        with self.telemetry.start(name, here.clock.monotonic, for_caller=watch is None) as trace:
            call = Call(target, settings, here, here.keys(self.journal), trace, watch)
            outcome = yield from (submit(call) if target.route.paid else read(call))
        if watch:
            watch.outcome = outcome
        return _deliver(outcome, request, settings)

    def _warn_of_unprotected(self, url: Any) -> None:
        prefix, under_v1, _ = url.path.partition("/v1/")
        if under_v1 or self.origins.root_of(url) is None:
            place = origins.origin_of(url) + (printable(prefix) if under_v1 else "")
            process.current().warn_once(
                f"A Sume API key was sent to {place}, which is not known as Sume, so protection is"
                " off there. If it is Sume, name it in base_url= or SUME_API_BASE_URL."
            )


def _has_sume_key(request: Any) -> bool:
    # This runs on every request to every host, so it spares itself .raw's copy and any()'s frame.
    for _name, _lowered, value in request.headers._list:  # noqa: SIM110
        if value.startswith(_SUME_KEYS):
            return True
    return False


def _credential(request: Any) -> str:
    """A digest of whatever identifies the caller, the same in either header."""
    digests = ""
    for _name, name, value in request.headers._list:
        if name in _CREDENTIAL_NAMES:
            secret, hashed, sendable = _read_credential(value)
            learn_credential(secret)
            if not sendable:
                error = library_of(request).LocalProtocolError(
                    f"The {name.decode()} header was not sent: its key is empty, or has a line"
                    " break, a stray space or a character that is not ASCII. If you read the key"
                    " from a file, strip() it."
                )
                scrub(error)
                raise error
            digests += hashed
    return digests


@lru_cache(64)
def _read_credential(header: bytes) -> tuple[str, str, bool]:
    secret = header.decode("latin-1").strip().rpartition(" ")[2]
    return secret, digest(secret), bool(_HEADER_VALUE.fullmatch(header))


def _without_credentials(request: Any) -> Any:
    private = (*CREDENTIAL_HEADERS, KEY_HEADER)
    headers = [pair for pair in request.headers.raw if pair[0].decode().lower() not in private]
    return library_of(request).Request(
        request.method,
        request.url,
        headers=headers,
        stream=request.stream,
        extensions=request.extensions,
    )


def _deliver(outcome: Outcome, request: Any, settings: Settings) -> Any:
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
    gave_up_waiting = reply.not_sent and not reply.named_job_id  # Sume has said nothing at all
    raises_error = gave_up_waiting or (settings.raise_on == "any" and reply.status >= 400)
    error = outcome.failure or (outcome.error if raises_error else None)
    if error is None or settings.raise_on == "never":
        return response
    if not reply.streaming:
        response.read()
    raise with_response(error, response)


def _response_for(reply: Reply, library: Any) -> Any:
    content = json.dumps(reply.body).encode()
    headers = {"content-type": "application/json", "content-length": str(len(content))}
    stream = library.ByteStream(content)
    return library.Response(reply.status, headers={**headers, **reply.headers}, stream=stream)


def _raise(error: APIError, response: Any) -> None:
    raise with_response(error, response)
