"""Where a client library meets the rules: whether a request is ours, and under which settings.

Every request to every host comes by here, so the work is in steps, with the cheapest first:
`may_be_ours` takes a glance, `locate` finds the route, and `describe` makes the `Target` and says
which headers must not leave as they are. The client's `Guard` then serves the call.
"""

import re
import weakref
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import unquote

from .. import _errors, _process
from .._calls.call import Call, Connection, Outcome, Target, Watch
from .._calls.read import read
from .._calls.submit import submit
from .._io import ASYNC, stagger
from .._keys.identity import digest
from .._redaction.hooks import start_redacting
from .._redaction.text import learn_credential, printable
from .._settings import Settings
from .._sume import routes
from .._sume.routes import CREDENTIAL_HEADERS, KEY_HEADER, Origins, Place, is_presigned, is_read
from .._telemetry import telemetry_for
from ..journals._open import disk_will_not_last, open_journal
from .bodies import readable_codings
from .errors import Errors

Headers = list[tuple[bytes, bytes]]
Pairs = Collection[tuple[Any, Any]]  # headers, as text or as bytes
Changes = dict[str, str | None]  # by a header's name: its new value, or None to leave it out

_KEY_PREFIXES_AS_TEXT = ("sume_live_", "Bearer sume_live_", "bearer sume_live_")
_KEY_PREFIXES = tuple(prefix.encode() for prefix in _KEY_PREFIXES_AS_TEXT)
# Several times quicker than urlsplit, and every request to every host meets it.
_URL = re.compile(r"(?P<origin>\w+://[^/?#]*)(?P<path>[^?#]*)\??(?P<query>[^#]*)")
_HEADER_VALUE = re.compile(rb"[!-~]([ -~]*[!-~])?")
_QUOTED = re.compile(rb"""(bearer +)?(["'`]|\xe2\x80[\x98\x9c])""", re.I)  # curly ones too
_ANONYMOUS: Changes = dict.fromkeys((*CREDENTIAL_HEADERS, KEY_HEADER))


class Guard:
    """The settings of a client, and what is built from them."""

    def __init__(self, settings: Settings, options: Mapping[str, Any], owner: str) -> None:
        self.settings = settings = settings.updated(options)
        self.origins = Origins(settings.base_url, settings.submit_paths)
        self.journal = open_journal(settings.journal)
        self.telemetry = telemetry_for(settings.tracer_provider, settings.meter_provider)
        self._fleeting_disk = None if settings.journal else disk_will_not_last()
        if settings.redact_logs:
            start_redacting(owner)

    async def serve(
        self, connection: Connection, overrides: object, watch: Watch | None
    ) -> Outcome:
        """One whole call. `overrides` are the settings that were given for this request alone."""
        here, route = _process.current(), connection.target.route
        if route.paid and connection.io is ASYNC:
            await stagger()
        settings = self.settings.for_request(overrides)
        if self._fleeting_disk and route.paid and here.journal is None:
            here.warn_once(_errors.fleeting_journal(self._fleeting_disk))
        is_part = watch is not None or route.transfer
        now = here.clock.monotonic
        with self.telemetry.start(route.name, now, for_caller=not watch, is_part=is_part) as trace:
            call = Call(connection, settings, self.origins, self.journal, here, trace, watch)
            outcome = await (submit(call) if route.paid else read(call))
        if watch:
            watch.outcome = outcome
        return outcome

    def warn_of_unprotected(self, origin: str, path: str) -> None:
        """For a request that has a Sume key, and that `origins` does not know."""
        prefix, under_v1, _ = path.rpartition("/v1/")
        if under_v1:
            _process.current().warn_once(_errors.unprotected(origin + printable(prefix)))
        elif self.origins.root_of(origin) is None:
            _process.current().warn_once(_errors.unprotected(origin))


@dataclass(slots=True, eq=False, repr=False)
class RequestInfo:
    """What we need to know of a request, whichever library it belongs to."""

    method: str
    origin: str
    path: str  # with its escapes decoded
    query: bytes
    headers: Headers
    redirected: bool  # it follows a redirect that Sume began


def may_be_ours(
    guard: Guard, method: str, origin: str, path: Callable[[], str], headers: Pairs
) -> bool:
    """A first look, which spares other hosts' traffic the cost of `locate`."""
    if guard.origins.knows(origin):
        return True
    for _name, value in headers:
        if isinstance(value, bytes):
            if value.startswith(_KEY_PREFIXES):
                return True
        elif str(value).startswith(_KEY_PREFIXES_AS_TEXT):
            return True
    return not is_read(method) and origin + path() in _process.current().upload_urls


def info_of(
    guard: Guard, method: str, url: str, headers: Pairs, *, redirected: bool
) -> RequestInfo | None:
    """For a library that keeps these as text. None for a request that is plainly not ours."""
    parts = _URL.match(url)
    if parts is None:  # such as data:
        return None
    origin = _origin(parts["origin"])
    if not (
        redirected or may_be_ours(guard, method, origin, lambda: unquote(parts["path"]), headers)
    ):
        return None
    raw = [(_as_bytes(name), _as_bytes(value)) for name, value in headers]
    return RequestInfo(
        method, origin, unquote(parts["path"]), _as_bytes(parts["query"]), raw, redirected
    )


def origin_of(url: str) -> str:
    parts = _URL.match(url)
    return _origin(parts["origin"]) if parts else ""


@lru_cache(256)
def _origin(scheme_and_host: str) -> str:
    """Empty unless it is an HTTP URL's. The library will refuse a bad one in its own words."""
    try:
        return routes.split_url(scheme_and_host)[0]
    except ValueError:
        return ""


def locate(guard: Guard, info: RequestInfo) -> Place | None:
    """None for traffic that is not ours to touch."""
    method, origin = info.method, info.origin
    place = guard.origins.locate(method, origin, info.path, _process.current().upload_urls)
    if place or not origin:
        return place
    if info.redirected and guard.origins.root_of(origin) is None:
        return routes.transfer_place(method, origin) if is_read(method) else None
    for _name, value in info.headers:
        if value.startswith(_KEY_PREFIXES):
            if is_presigned(info.query):  # issued to another process, or long ago
                return routes.transfer_place(method, origin)
            guard.warn_of_unprotected(origin, info.path)
    return None


def changes_elsewhere(guard: Guard, info: RequestInfo | None) -> Changes:
    """For a request that is not ours. Libraries let some credentials follow a redirect."""
    away = info and info.redirected and guard.origins.root_of(info.origin) is None
    return _ANONYMOUS if away else {}


def describe(
    guard: Guard,
    info: RequestInfo,
    place: Place,
    errors: Errors,
    senders: Callable[[], Collection[object]],
) -> tuple[Target, Changes]:
    """A request that is ours, as the rules need it, and the changes that each attempt makes."""
    if place.route.transfer and guard.origins.root_of(info.origin) is None:
        # A client sends its own headers to every host.
        return Target(info.method, *place, "", upload_url=info.origin + info.path), _ANONYMOUS

    credentials, named, changes = _read_headers(tuple(info.headers))
    credential = ""
    for name, value in credentials:
        read = _read_credential(value)
        learn_credential(read.secret)  # so that logs hide it from now on
        if read.is_quoted:
            raise errors.quoted_credential(name)
        if not read.fits_a_header:
            raise errors.bad_credential(name)
        credential += read.digest
    if place.route.transfer:
        return Target(info.method, *place, credential, upload_url=info.origin + info.path), {}
    return Target(info.method, *place, credential, info.query, named, senders), changes


@lru_cache(16)  # a job is polled many times
def _read_headers(
    headers: tuple[tuple[bytes, bytes], ...],
) -> tuple[list[tuple[str, bytes]], dict[str, str], Changes]:
    """Returns the credentials, the other headers by name, and the changes that they call for."""
    credentials, named = [], {}
    for raw_name, value in headers:
        name = raw_name.decode("latin-1").lower()
        if name in CREDENTIAL_HEADERS:
            credentials.append((name, value))
        else:
            named[name] = value.decode(errors="replace")
    codings = readable_codings(named.get("accept-encoding", ""))
    return credentials, named, {"accept-encoding": codings} if codings else {}


class _Credential(NamedTuple):
    secret: str
    digest: str  # identifies the caller, and is the same in either header
    is_quoted: bool
    fits_a_header: bool


@lru_cache(64)
def _read_credential(value: bytes) -> _Credential:
    secret = value.decode("latin-1").strip().rpartition(" ")[2]
    is_quoted, fits_a_header = bool(_QUOTED.match(value)), bool(_HEADER_VALUE.fullmatch(value))
    return _Credential(secret, digest(secret), is_quoted, fits_a_header)


def senders(
    client: object, own: Mapping[str, Any], sent: Mapping[str, Any], *requests: object
) -> list[object]:
    """For `Target.senders`: the requests, and the client if the credential is in its `own` headers.

    A client that is given a credential with each request may be serving several accounts.
    """
    its_own = all(sent.get(name) == own.get(name) for name in CREDENTIAL_HEADERS)
    return list(map(weakref.ref, (*requests, client) if its_own else requests))


def _as_bytes(value: object) -> bytes:
    return value if isinstance(value, bytes) else str(value).encode(errors="replace")
