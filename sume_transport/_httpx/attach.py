"""Putting a guard on clients that already have their transports.

A client asks `_transport_for_url` which of its proxies and mounts serves each request, so an
instance's own version of that method covers them all. Tracers and mocking libraries patch the
classes underneath, and come and go without disturbing it.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, Unpack

import httpx
import wrapt

from .._calls.guard import Guard
from .._redaction.logs import stop_redacting
from .._settings import Options, Settings
from .errors import library_of
from .transports import Guarded

C = TypeVar("C")

_ROUTES, _SENDS = "_transport_for_url", "_send_single_request"

_lock = threading.RLock()
_installed: Guard | None = None
_patches: dict[type, Any] = {}
_attached_by_install: "weakref.WeakSet[Any]" = weakref.WeakSet()


class _Router:
    def __init__(self, client: Any, guard: Guard | None) -> None:
        self.guard = guard  # None: whichever `install` has set
        self._client = client

    def __call__(self, url: Any) -> Any:
        inner = getattr(self._client.__class__, _ROUTES)(self._client, url)
        guard = self.guard or (None if isinstance(inner, Guarded) else _installed)
        return Guarded(inner, guard) if guard else inner


def enable(client: C, **settings: Unpack[Options]) -> C:
    """Make a client's Sume calls safe, in place, and return it.

    The client may be sync or async, from httpx or httpx2, and keeps its proxies, mounts, TLS and
    limits. Enabling it again changes only the settings that are given.
    """
    library = library_of(client)
    if library is None or not isinstance(client, library.Client | library.AsyncClient):
        kind = f"{type(client).__module__}.{type(client).__qualname__}"
        raise TypeError(f"enable() takes an httpx Client or AsyncClient, not {kind}.")
    _check_private_names(client.__class__)
    earlier = [getattr(client, name, None) for name in (_ROUTES, "_transport")]
    guards = [each.guard for each in earlier if isinstance(each, _Router | Guarded) and each.guard]
    guard = Guard(guards[0].settings if guards else Settings(), settings, "transport")
    setattr(client, _ROUTES, _Router(client, guard))
    return client


def install(**settings: Unpack[Options]) -> None:
    """Enable every client in the process, made before or after, until `uninstall`.

    A client with settings of its own keeps them. Installing again replaces the settings.
    """
    global _installed
    with _lock:
        _installed = Guard(Settings(), settings, "install")
        if not _installed.settings.redact_logs:
            stop_redacting("install")
        _patch(httpx)
    wrapt.register_post_import_hook(_patch, "httpx2")


def uninstall() -> None:
    """Undo `install`. Clients that were enabled one by one stay enabled."""
    global _installed
    with _lock:
        _installed = None
        for client in list(_attached_by_install):
            if vars(client)[_ROUTES].guard is None:
                delattr(client, _ROUTES)
        _attached_by_install.clear()
        for kind, patch in list(_patches.items()):
            if vars(kind)[_SENDS] is patch:  # if another has wrapped it since, it stays and is idle
                setattr(kind, _SENDS, _patches.pop(kind).__wrapped__)
        stop_redacting("install")


def guard_of(client: Any, url: Any) -> Guard | None:
    _attach_if_installed(client)
    transport = getattr(client, _ROUTES)(url)
    return transport.guard if isinstance(transport, Guarded) else None


def _patch(library: Any) -> None:
    with _lock:
        for kind in (library.Client, library.AsyncClient):
            if _installed and kind not in _patches:
                _check_private_names(kind)
                _patches[kind] = wrapt.wrap_function_wrapper(kind, _SENDS, _attach_and_send)


def _attach_and_send(send: Callable[..., Any], client: Any, args: Any, kwargs: Any) -> Any:
    _attach_if_installed(client)
    return send(*args, **kwargs)


def _attach_if_installed(client: Any) -> None:
    if _installed and _ROUTES not in vars(client):
        with _lock:
            vars(client).setdefault(_ROUTES, _Router(client, None))
            _attached_by_install.add(client)


def _check_private_names(kind: type) -> None:
    if not (hasattr(kind, _ROUTES) and hasattr(kind, _SENDS)):
        raise RuntimeError(
            f"This version of httpx has no {_ROUTES} or {_SENDS}, so its clients cannot be"
            " enabled. Upgrade sume_transport, or pass transport=SumeTransport() to the client."
        )
