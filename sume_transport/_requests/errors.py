"""requests' errors."""

from typing import Any

import requests
import urllib3
from requests import exceptions

from .._adapter.errors import Errors, harmless_headers
from .._adapter.faults import is_connection_fault
from .._redaction.text import redact

_PASSING = (
    exceptions.ConnectionError,
    exceptions.Timeout,
    exceptions.ChunkedEncodingError,
    exceptions.ContentDecodingError,
)
# As `Response.iter_content` maps them, for we read the body in its place.
_WHILE_READING: dict[type[Exception], type[Exception]] = {
    urllib3.exceptions.ProtocolError: exceptions.ChunkedEncodingError,
    urllib3.exceptions.ReadTimeoutError: exceptions.ConnectionError,
    urllib3.exceptions.SSLError: exceptions.SSLError,
}


def passing(error: Exception) -> Exception | None:
    """What requests would raise for this fault of the connection. None for any other error."""
    if type(error).__name__ == "NoMockAddress":  # how requests-mock hands a request on
        return None
    if isinstance(error, requests.RequestException):
        return error if isinstance(error, _PASSING) else None
    for theirs, kind in _WHILE_READING.items():
        if isinstance(error, theirs):
            return kind(error)
    return error if is_connection_fault(error) else None


def _harmless(fact: Any) -> Any:
    if isinstance(fact, requests.PreparedRequest):
        url = urllib3.util.parse_url(fact.url or "")._replace(auth=None, query=None)
        request = requests.PreparedRequest()
        request.method, request.url = fact.method, redact(str(url))
        request.prepare_headers({})
        return request
    if isinstance(fact, requests.Response):
        response = requests.Response()
        response.status_code, response.request = fact.status_code, _harmless(fact.request)
        response.url = response.request.url or ""
        response.headers.update(harmless_headers(fact.headers))
        response._content = redact(fact._content or b"")  # `content` would read what is unread
        return response
    return redact(fact)


ERRORS = Errors(
    base=requests.RequestException,
    status=requests.HTTPError,
    timeout=exceptions.ReadTimeout,
    damaged=exceptions.ContentDecodingError,
    unreachable=exceptions.ConnectionError,
    bad_header=exceptions.InvalidHeader,
    harmless=_harmless,
)
