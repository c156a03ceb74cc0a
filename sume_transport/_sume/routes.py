"""Which URLs are Sume's, which of its routes cost money, and which are safe to send twice."""

import os
import re
from collections.abc import Container, Iterable, Mapping
from contextvars import ContextVar
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import unquote, urlencode, urlsplit

from .._redaction.text import printable

API_ORIGINS = ("https://api.sume.com", "https://api.open.sume.com", "https://api.dev.sume.com")
MEDIA_ORIGIN = "https://media.sume.com"
MEDIA_PATHS = ("/artifacts/artf_", "/assets/asset_")
CREDENTIAL_HEADERS = ("authorization", "x-api-key")
KEY_HEADER = "idempotency-key"
SDK_USER_AGENT = "sume-client-py/"
ESTIMATE = "/v1/open/estimate"
IMAGES = "/v1/images"
DIRECT_UPLOAD = "/v1/files/upload"
FILE_TICKET = "/v1/files/generate-upload-url"
UPLOAD_TICKETS = (FILE_TICKET, "/v1/assets/upload-url")

# Nothing that would change the meaning of a URL, a header or a log line.
ID = re.compile(r"[\w-][\w.:-]{0,199}", re.ASCII)

_HONOURS_KEY = re.compile(r"/v1/((image|video)-router/generate|sume/remix.*|models/.+/runs)")
_FREE_AND_REPEATABLE = re.compile(
    r"/v1/(open/estimate|files/generate-upload-url|assets/upload-url|assets/[^/]+/complete"
    r"|generation/admission-preview)"
)
_FREE = re.compile(
    r"/v1/(files/upload|assets|workspaces/select|webhooks(/.*)?|jobs/[^/]+/webhook/redeliver)"
)
_MODEL_RUNS = re.compile(r"/v1/models/(.+)/runs")
_JOB = re.compile(r"/v1/jobs/([^/]+)(?:/(status|result|events|cancel))?")


class Route:
    __slots__ = ("changes", "job_id", "name", "paid", "repeatable", "shows_failure", "transfer")

    def __init__(self, name: str, repeatable: bool, job_id: str | None = None) -> None:
        self.name = name
        self.repeatable = repeatable  # may be sent again after an attempt of unknown outcome
        self.job_id = job_id
        self.paid = name == "submit"
        self.transfer = name in ("download", "upload")
        self.shows_failure = name in ("submit", "job", "status", "result")
        self.changes = name in ("job", "status", "result", "events", "list")  # so is never cached


def api_route(method: str, path: str, submit_paths: Iterable[str] = ()) -> Route | None:
    """The route of a request to an API origin, or None outside /v1."""
    path = tidy(path)
    if not path.startswith("/v1/"):
        return None
    job = _JOB.fullmatch(path)
    job_id = job[1] if job and ID.fullmatch(job[1]) else None
    if method == "GET" and job and job[2] != "cancel":
        return Route(job[2] or "job", True, job_id)
    if method == "GET" and path == "/v1/jobs":
        return Route("list", True)
    if is_read(method):
        return Route("read", True)
    if method != "POST" or _FREE.fullmatch(path):
        return Route("write", False)
    if job and job[2] == "cancel":
        return Route("cancel", True, job_id)
    if _FREE_AND_REPEATABLE.fullmatch(path):
        return Route("write", True)
    # Sume has hundreds of routes, so any other POST is taken to cost money.
    honours_key = _HONOURS_KEY.fullmatch(path) or any(fnmatchcase(path, p) for p in submit_paths)
    return Route("submit", bool(honours_key))


def model_of(path: str, fields: Mapping[str, object]) -> str | None:
    """The model that a submit names, in its path or its body."""
    in_path = _MODEL_RUNS.fullmatch(path)
    model = in_path[1] if in_path else fields.get("model")
    return model if isinstance(model, str) and model else None


def list_page(cursor: str | None) -> str:
    """The path and query of one page of the account's jobs, as long as Sume allows."""
    after = {"starting_after": cursor} if cursor else {}
    return "/v1/jobs?" + urlencode({"limit": 100, **after}, errors="replace")


def tidy(path: str) -> str:
    """Without doubled or trailing slashes, which servers ignore."""
    return "/" + "/".join(filter(None, path.split("/")))


def transfer_route(method: str) -> Route:
    return Route("download", True) if is_read(method) else Route("upload", method == "PUT")


def is_presigned(query: bytes) -> bool:
    return b"x-amz-signature=" in query.lower()


def is_read(method: str) -> bool:
    return method in ("GET", "HEAD", "OPTIONS")


# Origins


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
        roots += [(origin, "") for origin in API_ORIGINS]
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
        return origin in self._prefixes or origin in (MEDIA_ORIGIN, transferring_to.get())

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
            if inner.startswith(MEDIA_PATHS):
                return transfer_place(method, origin)
        if origin in (MEDIA_ORIGIN, transferring_to.get()):
            return transfer_place(method, origin)
        if not is_read(method) and origin + path in upload_urls:
            return transfer_place(method, origin)
        return None


def transfer_place(method: str, origin: str) -> Place:
    return Place(origin, origin, "", transfer_route(method))


def split_url(url: str) -> tuple[str, str]:
    """A URL's origin and decoded path. Raises ValueError unless it is an HTTP URL."""
    parts = urlsplit(url)
    if parts.scheme not in _DEFAULT_PORTS or not parts.hostname:
        raise ValueError("not an HTTP URL")
    host = parts.hostname.encode("idna").decode()
    host = f"[{host}]" if ":" in host else host
    port = "" if parts.port in (None, _DEFAULT_PORTS[parts.scheme]) else f":{parts.port}"
    return f"{parts.scheme}://{host}{port}", unquote(parts.path)


def origin_of(link: str) -> str | None:
    """None unless it is an HTTP URL."""
    try:
        return split_url(link)[0]
    except ValueError:
        return None


@lru_cache(1024)  # a job is polled many times
def _in_api(
    method: str, origin: str, prefix: str, path: str, submit_paths: tuple[str, ...]
) -> Place | None:
    route = api_route(method, path, submit_paths)
    return Place(origin, origin + prefix, tidy(path), route) if route else None


def _root(setting: str, text: str) -> tuple[str, str]:
    """The origin, and the path that a gateway may put before /v1."""
    try:
        origin, path = split_url(text.strip("'\""))
    except ValueError:
        shown = printable(text.rpartition("@")[2], 80)
        problem = f"{setting} must be a URL such as https://api.sume.com, not {shown!r}"
        raise ValueError(problem) from None
    if origin in API_ORIGINS:  # which is no gateway, so it may be a whole route's URL
        path = path.partition("/v1/")[0]
    return origin, path.rstrip("/").removesuffix("/v1").rstrip("/")
