"""Our exceptions.

SumeError
  JobFailed
  JobCanceled                  from wait and run only
  WaitTimeout                  from wait and run only
  JournalError
  APIError                     also the client library's HTTPStatusError
    InsufficientCredits
    RateLimited
    QueueFull
    ProviderCapacityExceeded
    IdempotencyConflict
"""

import importlib
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any, TypeVar

import httpx

from .._redaction.text import printable, redact
from .._sume.advice import Action

E = TypeVar("E", bound=BaseException)

# All that a support ticket may hold. Free text is left out, since it may quote the prompt.
_REPORTED = (
    *("request_id", "submit_request_id", "job_id", "idempotency_key", "status", "status_code"),
    *("code", "category", "stage", "retryable", "retry_after", "next_action", "action", "started"),
)
_PICKLED_HEADERS = ("content-type", "retry-after", "x-sume-request-id")


class SumeError(Exception):
    """The base of all our errors. Each says what happened, gives the ids, and says what to do."""

    request_id: str | None = None
    job_id: str | None = None
    idempotency_key: str | None = None
    action: Action | None = None
    retry_after: float | None = None

    def __init__(self, message: str = "", **facts: Any) -> None:
        Exception.__init__(self, message)
        vars(self).update(facts)

    def report(self) -> str:
        """A support ticket: ids, category and timeline, and no secret, prompt or link."""
        return ticket(type(self).__name__, vars(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return _reduce_without_secrets(self)


class JobFailed(SumeError):
    """An accepted job has failed. Not an httpx error, so a poll loop cannot swallow it."""

    category: str | None = None
    stage: str | None = None
    retryable: bool | None = None
    public_reason: str | None = None
    next_action: str | None = None
    submit_request_id: str | None = None
    operation: str | None = None
    response: Any = None
    events: Sequence[Mapping[str, str]] = ()  # set by wait and run
    started: bool | None = None


class JobCanceled(SumeError):
    """The job that `wait` or `run` was following has been canceled."""


class WaitTimeout(SumeError):
    """`wait` or `run` ran out of time. The job still runs, and still bills."""


class JournalError(SumeError):
    """The journal cannot be used. A submit that raises this has bought nothing."""


class APIError(SumeError, httpx.HTTPStatusError):
    """Sume answered with an HTTP error."""

    status_code: int | None = None
    code: str | None = None
    category: str | None = None


class InsufficientCredits(APIError):
    """The balance, or the key's spend limit, does not cover the job."""


class RateLimited(APIError):
    """Too many requests, for longer than the call could wait."""


class QueueFull(APIError):
    """The account's queue stayed full for longer than the call could wait."""


class ProviderCapacityExceeded(APIError):
    """The model's provider had no capacity at any attempt."""


class IdempotencyConflict(APIError):
    """The key already belongs to a request with another body."""


def ticket(title: str, facts: Mapping[str, Any]) -> str:
    lines = [f"Sume support ticket: {title}"]
    lines += [
        f"{name}: {printable(facts[name])}" for name in _REPORTED if facts.get(name) is not None
    ]
    if events := facts.get("events"):
        lines.append("timeline:")
        lines += [f"  {event['created_at']}  {event['type']}" for event in events]
    return "\n".join(lines)


def library_of(message: object) -> Any:
    """httpx or httpx2: the library that made this client, request or response."""
    kind: type = message.__class__
    return _library_of_class(kind)


def with_response(error: E, response: Any) -> E:
    """A copy of the error that holds the response, and is of that library's kind."""
    kind: type = type(error)
    copy: E = _kind_for(kind, library_of(response).__name__)(
        *error.args, **{**vars(error), "response": response}
    )
    if isinstance(copy, APIError):
        copy.request = response.request
    return copy


def scrub(error: BaseException) -> None:
    """Take secrets out of an httpx error's text, its causes and its pickle, keeping its type."""
    # pickle asks the instance first. httpx attaches the request, headers and all, after we raise.
    vars(error)["__reduce_ex__"] = partial(_reduce_without_secrets, error)
    seen: set[int] = set()
    link: BaseException | None = error
    while link is not None and id(link) not in seen:
        seen.add(id(link))
        link.args = redact(link.args)
        link = link.__cause__ or link.__context__


@cache
def _library_of_class(kind: type) -> Any:
    packages = (base.__module__.partition(".")[0] for base in kind.__mro__)
    name = next((package for package in packages if package in ("httpx", "httpx2")), None)
    return name and importlib.import_module(name)


@cache
def _kind_for(kind: type, library: str) -> Any:
    status_error = importlib.import_module(library).HTTPStatusError
    if not issubclass(kind, APIError) or issubclass(kind, status_error):
        return kind
    return type(kind.__name__, (kind, status_error), {"__module__": kind.__module__, "_base": kind})


def _reduce_without_secrets(error: BaseException, _protocol: int = 0) -> tuple[Any, ...]:
    state = dict(vars(error))
    state.pop("__reduce_ex__", None)
    request, response = state.pop("_request", None), state.pop("response", None)
    state = {name: redact(value) for name, value in state.items()}
    if request is not None:
        state["_request"] = _harmless_request(request)
    if response is not None:
        state["response"] = _harmless_response(response)
    library = "httpx" if response is None else library_of(response).__name__
    kind = getattr(error, "_base", type(error))
    return _revive, (kind, library, redact(error.args)), state


def _revive(kind: type, library: str, args: tuple[Any, ...]) -> Any:
    return Exception.__new__(_kind_for(kind, library), *args)


def _harmless_request(request: Any) -> Any:
    url = request.url.copy_with(userinfo=b"", query=None, path=redact(request.url.path))
    return library_of(request).Request(request.method, url)


def _harmless_response(response: Any) -> Any:
    headers = {
        name: response.headers[name] for name in _PICKLED_HEADERS if name in response.headers
    }
    return library_of(response).Response(
        response.status_code,
        headers=redact(headers),
        content=redact(getattr(response, "_content", b"")),
        request=_harmless_request(response.request),
    )
