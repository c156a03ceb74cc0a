"""`enable` and `install`, for whichever client library. An adapter is imported when it is used."""

import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar, Unpack

import wrapt

from ._adapter import installed
from ._httpx.errors import library_of
from ._redaction.logs import start_redacting, stop_redacting
from ._settings import Options, Settings

if TYPE_CHECKING:
    from ._calls.guard import Guard

C = TypeVar("C")

_unhooks: set[Callable[[], None]] = set()
_for_unchanged_script: "Guard | None" = None  # what the script's own `uninstall` goes back to


def enable(client: C, **settings: Unpack[Options]) -> C:
    """Make a client's Sume calls safe, in place, and return it.

    It keeps its proxies, mounts, TLS and limits. Enabling it again changes only the settings that
    are given.

    Args:
        client: An httpx or httpx2 `Client` or `AsyncClient`, or a `requests.Session`.
        settings: Such as `journal`, `max_wait` and `raise_on`. See docs/settings.md.

    Raises:
        TypeError: The client is of another kind, or a setting is unknown or has the wrong type.
        ValueError: A setting has a wrong value.
    """
    if _is_httpx_client(client):
        from ._httpx import attach as httpx_adapter

        httpx_adapter.enable(client, settings)
    elif is_session(client):
        from ._requests import attach as requests_adapter

        requests_adapter.enable(client, settings)
    else:
        kind = f"{type(client).__module__}.{type(client).__qualname__}"
        raise TypeError(
            f"enable() takes an httpx Client or AsyncClient, or a requests Session, not {kind}."
            " For urllib, and for functions such as requests.post(), use install()."
        )
    return client


def install(**settings: Unpack[Options]) -> None:
    """Enable every client in the process, made before or after, until `uninstall`.

    That covers httpx, httpx2, requests and urllib. A client with settings of its own keeps them.
    Installing again replaces the settings.

    Args:
        settings: As for `enable`.

    Raises:
        TypeError: A setting is unknown or has the wrong type.
        ValueError: A setting has a wrong value.
    """
    _install(Settings(), settings)


def install_for_unchanged_script(*, resume: bool = False) -> None:
    """`install`, for a script that knows nothing of us, and so can handle none of our errors."""
    global _for_unchanged_script
    settings = Settings(unchanged_script=True, raise_on="never", resume=resume)
    _for_unchanged_script = _install(settings, {})


def uninstall() -> None:
    """Undo `install`. Clients that were enabled one by one stay enabled."""
    global _for_unchanged_script
    with installed.lock:
        if _for_unchanged_script and installed.guard is not _for_unchanged_script:
            installed.guard = _for_unchanged_script
            start_redacting("install")
            return
        installed.guard = _for_unchanged_script = None
        while _unhooks:
            _unhooks.pop()()
        stop_redacting("install")


def is_session(client: object) -> bool:
    # By its base class, since requests-cache puts a subclass in the place of `requests.Session`.
    base = getattr(sys.modules.get("requests.sessions"), "SessionRedirectMixin", None)
    return base is not None and isinstance(client, base)


def _is_httpx_client(client: object) -> bool:
    library = library_of(client)
    return library is not None and isinstance(client, library.Client | library.AsyncClient)


def _install(settings: Settings, options: Mapping[str, Any]) -> "Guard":
    from ._calls.guard import Guard

    with installed.lock:
        guard = installed.guard = Guard(settings, options, "install")
        if not guard.settings.redact_logs:
            stop_redacting("install")
    # Each runs at once if its library has been imported, and otherwise when it is.
    wrapt.register_post_import_hook(_install_in_httpx, "httpx")
    wrapt.register_post_import_hook(_install_in_httpx, "httpx2")
    wrapt.register_post_import_hook(_install_in_requests, "requests")
    wrapt.register_post_import_hook(_install_in_urllib, "urllib.request")
    return guard


def _install_in_httpx(library: Any) -> None:
    from ._httpx import attach

    _hook(lambda: attach.install(library), attach.uninstall)


def _install_in_requests(module: Any) -> None:
    if hasattr(module, "Session"):  # and not an application's module of the same name
        from ._requests.attach import HOOKS

        _hook(HOOKS.install, HOOKS.uninstall)


def _install_in_urllib(_module: Any) -> None:
    from ._urllib.attach import HOOKS

    _hook(HOOKS.install, HOOKS.uninstall)


def _hook(hook: Callable[[], None], unhook: Callable[[], None]) -> None:
    with installed.lock:
        if installed.guard:
            _unhooks.add(unhook)
            hook()
