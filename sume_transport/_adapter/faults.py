"""Telling a connection's faults from an application's own, and when a request cannot have left.

A client library maps most faults to errors of its own, but some come through as the socket, TLS or
HTTP/2 layer raised them.
"""

import ssl
import traceback
from collections.abc import Iterator

from .errors import wrapped_by

_NETWORK_PACKAGES = frozenset(
    "aiohttp h11 h2 hpack httpcore httpcore2 hyperframe socksio urllib3".split()
)
_STREAM_ERRORS = ("BrokenResourceError", "ClosedResourceError", "EndOfStream")  # anyio's and trio's
_SOCKET_MODULES = ("socket", "ssl", "http.client")
_CONNECTING_MODULES = ("http.client", "urllib3.connection")


def is_connection_fault(error: BaseException) -> bool:
    """For an error that is not the client library's own."""
    if isinstance(error, ConnectionError | ssl.SSLError):
        return True
    kind = type(error)
    package = kind.__module__.partition(".")[0]
    if package in _NETWORK_PACKAGES:
        return not isinstance(error, ValueError)  # such as a bad URL
    if package in ("anyio", "trio"):
        return kind.__name__ in _STREAM_ERRORS
    # An alarm's TimeoutError, or a file's OSError, differs only in where it was raised.
    modules = [module for module, _function in _frames(error)]
    return isinstance(error, OSError) and bool(modules) and modules[-1] in _SOCKET_MODULES


def failed_to_connect(error: BaseException) -> bool:
    """Whether http.client, or urllib3 on top of it, failed before it had a connection to write to.

    The class does not say. urllib has one for connecting and for writing, and urllib3 calls a
    proxy's dropped reply "unable to connect to proxy".
    """
    for module, function in _frames(error):
        if function == "connect" and module in _CONNECTING_MODULES:
            return True
    return any(map(failed_to_connect, wrapped_by(error)))


def _frames(error: BaseException) -> Iterator[tuple[str, str]]:
    for frame, _line in traceback.walk_tb(error.__traceback__):
        yield frame.f_globals.get("__name__", ""), frame.f_code.co_name
