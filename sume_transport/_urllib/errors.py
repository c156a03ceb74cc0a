"""urllib's errors."""

import io
from http.client import HTTPException, HTTPMessage, InvalidURL
from typing import Any
from urllib.error import HTTPError, URLError
from urllib.request import Request

from .._adapter.errors import Errors, harmless_headers
from .._adapter.faults import is_connection_fault
from .._errors.kinds import APIError, SumeError
from .._redaction.text import redact


def is_passing(error: BaseException) -> bool:
    if isinstance(error, URLError):
        return isinstance(error.reason, BaseException) and is_passing(error.reason)
    if isinstance(error, HTTPException):
        return not isinstance(error, InvalidURL)
    return is_connection_fault(error)


def with_response(error: SumeError, response: Any) -> SumeError:
    """An `APIError` is also an `HTTPError`, whose `code` is the status and which can be read."""
    copy: Any = ERRORS.with_response(error, response)
    if isinstance(error, APIError):
        text = f"{response.reason}. {error}"
        HTTPError.__init__(copy, response.url, response.status, text, response.headers, response)
    return copy  # type: ignore[no-any-return]


def as_message(headers: dict[str, str]) -> HTTPMessage:
    message = HTTPMessage()
    for name, value in headers.items():
        message[name] = value
    return message


def _harmless(fact: Any) -> Any:
    if isinstance(fact, Request):
        return Request(redact(fact.full_url.partition("?")[0]), method=fact.get_method())
    if isinstance(fact, HTTPMessage):
        return as_message(harmless_headers(fact))  # type: ignore[arg-type]
    if hasattr(fact, "close") or callable(fact):  # the response, and what an HTTPError took of it
        return io.BytesIO()
    return redact(fact)


ERRORS = Errors(
    base=URLError,
    status=HTTPError,
    timeout=TimeoutError,
    damaged=URLError,
    unreachable=URLError,
    bad_header=ValueError,
    harmless=_harmless,
)
