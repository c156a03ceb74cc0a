"""Putting a guard on clients that already have their transports.

A client asks `_transport_for_url` which of its proxies and mounts serves each request, so an
instance's own version of that method covers them all. Tracers and mocking libraries patch the
classes underneath, and come and go without disturbing it.
"""

import weakref
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import wrapt

from .._adapter import installed
from .._calls.guard import Guard
from .._settings import Settings
from .errors import library_of
from .guarded import Guarded
from .streams import SOURCE

# With SOURCE, these are all the private names of httpx that we use.
_ROUTES, _SENDS, _TRANSPORT = "_transport_for_url", "_send_single_request", "_transport"

_patches: dict[type, Any] = {}
_attached_by_install: "weakref.WeakSet[Any]" = weakref.WeakSet()


class _Router:
    def __init__(self, client: Any, guard: Guard | None) -> None:
        self.guard = guard  # None: whichever `install` has set
        self._client = client

    def __call__(self, url: Any) -> Any:
        inner = getattr(self._client.__class__, _ROUTES)(self._client, url)
        guard = self.guard or (None if isinstance(inner, Guarded) else installed.guard)
        return Guarded(inner, guard, self._client) if guard else inner


def enable(client: Any, options: Mapping[str, Any]) -> None:
    _require(client.__class__, _ROUTES, _SENDS)
    _require(client, _TRANSPORT)
    _check_streams(library_of(client))
    earlier = [getattr(client, name) for name in (_ROUTES, _TRANSPORT)]
    guards = [each.guard for each in earlier if isinstance(each, _Router | Guarded) and each.guard]
    guard = Guard(guards[0].settings if guards else Settings(), options, "transport")
    setattr(client, _ROUTES, _Router(client, guard))


def install(library: Any) -> None:
    for kind in (library.Client, library.AsyncClient):
        if kind not in _patches:
            _require(kind, _ROUTES, _SENDS)
            _check_streams(library)
            _patches[kind] = wrapt.wrap_function_wrapper(kind, _SENDS, _attach_and_send)


def uninstall() -> None:
    for client in list(_attached_by_install):
        if vars(client)[_ROUTES].guard is None:
            delattr(client, _ROUTES)
    _attached_by_install.clear()
    for kind, patch in list(_patches.items()):
        if vars(kind)[_SENDS] is patch:  # if another has wrapped it since, it stays and is idle
            setattr(kind, _SENDS, _patches.pop(kind).__wrapped__)


def guard_of(client: Any, url: Any) -> Guard | None:
    _attach_if_installed(client)
    transport = getattr(client, _ROUTES)(url)
    return transport.guard if isinstance(transport, Guarded) else None


def _attach_and_send(send: Callable[..., Any], client: Any, args: Any, kwargs: Any) -> Any:
    _attach_if_installed(client)
    return send(*args, **kwargs)


def _attach_if_installed(client: Any) -> None:
    if installed.guard and _ROUTES not in vars(client):
        with installed.lock:
            vars(client).setdefault(_ROUTES, _Router(client, None))
            _attached_by_install.add(client)


@cache
def _check_streams(library: Any) -> None:
    url = "https://api.sume.com"
    _require(library.Request("PUT", url, content=[b""]).stream, SOURCE)
    multipart = library.Request("POST", url, files={"file": b""}).stream
    _require(multipart, "fields")
    _require(multipart.fields[0], "file")


def _require(owner: object, *names: str) -> None:
    for name in names:
        if not hasattr(owner, name):
            raise RuntimeError(
                f"This version of httpx has no {name}, so its clients cannot be enabled. Upgrade"
                " sume_transport, or pass transport=SumeTransport(inner) to the client."
            )
