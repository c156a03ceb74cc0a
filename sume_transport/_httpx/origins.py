"""Which URLs are Sume's."""

import os
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import httpx

from .._recent import Recent
from .._redaction.text import printable
from .._sume import routes
from .._sume.routes import Route


class Place(NamedTuple):
    origin: str
    root: str
    path: str
    route: Route


class Origins:
    def __init__(self, base_urls: Iterable[str], submit_paths: Iterable[str]) -> None:
        roots = [_root("base_url", url) for url in base_urls]
        if not roots and (url := os.environ.get("SUME_API_BASE_URL", "").strip()):
            roots = [_root("SUME_API_BASE_URL", url)]
        roots += [(origin, "") for origin in routes.API_ORIGINS]
        self.default_root = "".join(roots[0])
        self._prefixes = dict(reversed(roots))
        self._submit_paths = tuple(submit_paths)

    def root_of(self, url: Any) -> str | None:
        origin = origin_of(url)
        return origin + self._prefixes[origin] if origin in self._prefixes else None

    def locate(self, method: str, url: Any, upload_urls: Recent[str, None]) -> Place | None:
        """None for traffic that is not ours to touch."""
        origin = origin_of(url)
        prefix = self._prefixes.get(origin)
        if prefix is None and origin != routes.MEDIA_ORIGIN and routes.is_read(method):
            return None
        path = url.path
        if prefix is not None and path.startswith(prefix):
            path = path.removeprefix(prefix)
            if place := _in_api(method, origin, prefix, path, self._submit_paths):
                return place
        media = origin == routes.MEDIA_ORIGIN or (
            prefix is not None and path.startswith(routes.MEDIA_PATHS)
        )
        if media or (upload_urls and str(url).partition("?")[0] in upload_urls):
            return transfer(method, url)
        return None


@lru_cache(1024)  # a job is polled many times
def _in_api(
    method: str, origin: str, prefix: str, path: str, submit_paths: tuple[str, ...]
) -> Place | None:
    route = routes.api_route(method, path, submit_paths)
    return Place(origin, origin + prefix, routes.tidy(path), route) if route else None


def transfer(method: str, url: Any) -> Place:
    return Place(origin_of(url), origin_of(url), "", routes.transfer_route(method))


def origin_of(url: Any) -> str:
    return f"{url.scheme}://{url.netloc.decode('ascii')}"


def _root(setting: str, text: str) -> tuple[str, str]:
    """The origin, and the path that a gateway may put before /v1."""
    try:
        url = httpx.URL(str(httpx.URL(text.strip("'\""))))  # twice, for HTTPS://host:443
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host:
        shown = printable(text.rpartition("@")[2], 80)
        raise ValueError(f"{setting} must be a URL such as https://api.sume.com, not {shown!r}")
    return origin_of(url), f"{url.path.rstrip('/')}/".partition("/v1/")[0].rstrip("/")
