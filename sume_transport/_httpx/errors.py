"""Our errors as httpx's, and httpx's errors without their secrets."""

import importlib
from functools import cache, partial
from typing import Any, TypeVar

from .._errors.kinds import APIError
from .._redaction.text import redact

E = TypeVar("E", bound=BaseException)

_PICKLED_HEADERS = ("content-type", "retry-after", "x-sume-request-id")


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
    return _pickling_safely(copy)


def scrub(error: BaseException) -> None:
    """Take secrets out of an httpx error's text, its causes and its pickle, keeping its type."""
    _pickling_safely(error)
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


def _pickling_safely(error: E) -> E:
    # pickle asks the instance first. httpx attaches the request, headers and all, after we raise.
    vars(error)["__reduce_ex__"] = partial(_reduce_without_secrets, error)
    return error


def _reduce_without_secrets(error: BaseException, _protocol: int = 0) -> tuple[Any, ...]:
    state = dict(vars(error))
    state.pop("__reduce_ex__", None)
    place = "_request" if "_request" in state else "request"
    request, response = state.pop(place, None), state.pop("response", None)
    state = {name: redact(value) for name, value in state.items()}
    if request is not None:
        state[place] = _harmless_request(request)
    if response is not None:
        state["response"] = _harmless_response(response)
    library = "httpx" if response is None else library_of(response).__name__
    kind = getattr(error, "_base", type(error))
    return _revive, (kind, library, redact(error.args)), state


def _revive(kind: type, library: str, args: tuple[Any, ...]) -> Any:
    return _pickling_safely(Exception.__new__(_kind_for(kind, library), *args))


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
