"""httpx's errors."""

import importlib
from contextlib import suppress
from functools import cache
from typing import Any

from .._adapter.errors import Errors, harmless_headers
from .._adapter.faults import is_connection_fault
from .._redaction.text import redact

# How h2 says that a connection closed or filled up under a request.
_HTTP2_RACES = ("in state", "Max outbound streams")


def library_of(message: object) -> Any:
    """httpx or httpx2: the library that made this client, request or response."""
    kind: type = message.__class__
    return _library_of_class(kind)


@cache
def errors_of(library: Any) -> Errors:
    return Errors(
        base=library.HTTPError,
        status=library.HTTPStatusError,
        timeout=library.ReadTimeout,
        damaged=library.DecodingError,
        unreachable=library.ConnectError,
        bad_header=library.LocalProtocolError,
        harmless=_harmless,
    )


def is_passing(library: Any, error: Exception) -> bool:
    if isinstance(error, library.LocalProtocolError):
        return any(words in str(error) for words in _HTTP2_RACES)  # or else a bad request
    if isinstance(error, library.RequestError):
        return not isinstance(error, library.UnsupportedProtocol | library.TooManyRedirects)
    return is_connection_fault(error)


@cache
def _library_of_class(kind: type) -> Any:
    packages = (base.__module__.partition(".")[0] for base in kind.__mro__)
    name = next((package for package in packages if package in ("httpx", "httpx2")), None)
    return name and importlib.import_module(name)


def _harmless(fact: Any) -> Any:
    library = library_of(fact)
    if library and isinstance(fact, library.Request):
        url = fact.url.copy_with(userinfo=b"", query=None, path=redact(fact.url.path))
        return library.Request(fact.method, url)
    if library and isinstance(fact, library.Response):
        content = b""
        with suppress(library.ResponseNotRead):
            content = redact(fact.content)
        headers, request = harmless_headers(fact.headers), _harmless(fact.request)
        return library.Response(fact.status_code, headers=headers, content=content, request=request)
    return redact(fact)
