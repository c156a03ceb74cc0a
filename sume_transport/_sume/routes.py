"""Which of Sume's routes cost money, and which are safe to send twice."""

import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from urllib.parse import urlencode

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
