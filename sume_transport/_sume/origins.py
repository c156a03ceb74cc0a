"""Which URLs are Sume's."""

import os
from collections.abc import Container, Iterable
from contextvars import ContextVar
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from .._redaction.text import printable
from .._sume import routes
from .._sume.routes import Route

_DEFAULT_PORTS = {"http": 80, "https": 443}

# The origin of the link that `upload` or `download` is using, which may be any store's or CDN's.
transferring_to: ContextVar[str | None] = ContextVar("sume_transport.transfer", default=None)


class Place(NamedTuple):
    origin: str
    root: str  # the origin, and any path that a gateway puts before /v1
    path: str
    route: Route


class Origins:
    """An origin is written `scheme://host[:port]`, in lower case and with no default port."""

    def __init__(self, base_urls: Iterable[str], submit_paths: Iterable[str]) -> None:
        roots = [_root("base_url", url) for url in base_urls]
        from_environment = os.environ.get("SUME_API_BASE_URL", "").strip()
        if from_environment and not roots:
            roots = [_root("SUME_API_BASE_URL", from_environment)]
        roots += [(origin, "") for origin in routes.API_ORIGINS]
        self.default_root = "".join(roots[0])
        self._prefixes: dict[str, list[str]] = {}
        for origin, prefix in sorted(roots, key=lambda root: -len(root[1])):  # the longest first
            self._prefixes.setdefault(origin, []).append(prefix)
        self._submit_paths = tuple(submit_paths)

    def root_of(self, origin: str, path: str = "") -> str | None:
        """Of an origin's roots, the longest that the path is under, or else the longest of all."""
        if origin not in self._prefixes:
            return None
        prefixes = self._prefixes[origin]
        above = (prefix for prefix in prefixes if f"{path}/".startswith(f"{prefix}/"))
        return origin + next(above, prefixes[0])

    def knows(self, origin: str) -> bool:
        """Whether a read of this origin can be Sume's."""
        return origin in self._prefixes or origin in (routes.MEDIA_ORIGIN, transferring_to.get())

    def locate(
        self, method: str, origin: str, path: str, upload_urls: Container[str] = ()
    ) -> Place | None:
        """None for traffic that is not ours to touch. `path` has its escapes decoded."""
        for prefix in self._prefixes.get(origin, ()):
            if not path.startswith(prefix):
                continue
            inner = path.removeprefix(prefix)
            place = _in_api(method, origin, prefix, inner, self._submit_paths)
            if place:
                return place
            if inner.startswith(routes.MEDIA_PATHS):
                return transfer(method, origin)
        if origin in (routes.MEDIA_ORIGIN, transferring_to.get()):
            return transfer(method, origin)
        if not routes.is_read(method) and origin + path in upload_urls:
            return transfer(method, origin)
        return None


def transfer(method: str, origin: str) -> Place:
    return Place(origin, origin, "", routes.transfer_route(method))


def split(url: str) -> tuple[str, str]:
    """A URL's origin and decoded path. Raises ValueError unless it is an HTTP URL."""
    parts = urlsplit(url)
    if parts.scheme not in _DEFAULT_PORTS or not parts.hostname:
        raise ValueError("not an HTTP URL")
    host = parts.hostname.encode("idna").decode()
    host = f"[{host}]" if ":" in host else host
    port = "" if parts.port in (None, _DEFAULT_PORTS[parts.scheme]) else f":{parts.port}"
    return f"{parts.scheme}://{host}{port}", unquote(parts.path)


@lru_cache(1024)  # a job is polled many times
def _in_api(
    method: str, origin: str, prefix: str, path: str, submit_paths: tuple[str, ...]
) -> Place | None:
    route = routes.api_route(method, path, submit_paths)
    return Place(origin, origin + prefix, routes.tidy(path), route) if route else None


def _root(setting: str, text: str) -> tuple[str, str]:
    """The origin, and the path that a gateway may put before /v1."""
    try:
        origin, path = split(text.strip("'\""))
    except ValueError:
        shown = printable(text.rpartition("@")[2], 80)
        problem = f"{setting} must be a URL such as https://api.sume.com, not {shown!r}"
        raise ValueError(problem) from None
    if origin in routes.API_ORIGINS:  # which is no gateway, so it may be a whole route's URL
        path = path.partition("/v1/")[0]
    return origin, path.rstrip("/").removesuffix("/v1").rstrip("/")
