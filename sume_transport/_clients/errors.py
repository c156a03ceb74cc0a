"""Errors, on their way between us and a client library.

- Our `APIError` is raised as a subclass that is also the library's own, so that a program's
  handlers go on working.
- A library's error keeps its type, but loses the keys and links in its text and in its pickle.
- A fault of the connection is told from one of the application's, since only the first is retried.
"""

import ssl
import traceback
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

from .._errors import APIError, SumeError
from .._redaction.text import redact

E = TypeVar("E", bound=BaseException)

_PICKLED_HEADERS = ("content-type", "retry-after", "x-sume-request-id")
_NETWORK_PACKAGES = frozenset(
    "aiohttp h11 h2 hpack httpcore httpcore2 hyperframe socksio urllib3".split()
)
_STREAM_ERRORS = ("BrokenResourceError", "ClosedResourceError", "EndOfStream")  # anyio's and trio's
_SOCKET_MODULES = ("socket", "ssl", "http.client")
_CONNECTING_MODULES = ("http.client", "urllib3.connection")


class Errors(NamedTuple):
    """What a library raises for each kind of trouble."""

    # First, so that unpickling imports the library before our module for it. The other way around,
    # `install` would answer the library's import while our module was still half made.
    request: type
    base: type[Exception]
    status: type[Exception]
    timeout: type[Exception]
    damaged: type[Exception]
    unreachable: type[Exception]
    bad_header: type[Exception]
    # What the library would raise for this fault of the connection, or None for any other error.
    transient: Callable[[Exception], Exception | None]
    harmless: Callable[[object], object]  # any attribute of an error, as a pickle may hold it

    def with_response(self, error: E, response: Any) -> E:
        """A copy of our error that holds the response. An `APIError` is also the library's own."""
        is_status = isinstance(error, APIError)
        kind = _joined(type(error), self.status) if is_status else type(error)
        copy: Any = kind(*error.args, **{**vars(error), "response": response})
        if is_status:
            copy.request = response.request
        return _pickling_safely(copy, self)  # type: ignore[no-any-return]

    def as_unreachable(self, error: SumeError) -> SumeError:
        """A copy of our error that a handler of the library's connection errors will catch."""
        copy: SumeError = _joined(type(error), self.unreachable)(*error.args, **vars(error))
        vars(copy)["reason"] = str(error)  # where urllib's keeps its text
        return _pickling_safely(copy, self)

    def scrub(self, error: E) -> E:
        """Take secrets out of an error's text, its causes and its pickle, keeping its type."""
        for each in _related(error):
            each.args = tuple(
                part if isinstance(part, BaseException) else redact(part) for part in each.args
            )
        return _pickling_safely(error, self)

    def bad_credential(self, header: str) -> Exception:
        error = self.bad_header(
            f"The {header} header was not sent: its key is empty, or has a line break, a stray"
            " space or a character that is not ASCII. If you read the key from a file, strip() it."
        )
        return self.scrub(error)

    def quoted_credential(self, header: str) -> Exception:
        error = self.bad_header(
            f"The {header} header was not sent: its key is still in quotes. Take them off where the"
            " key is set. Some readers of .env files keep them, as `docker run --env-file` does."
        )
        return self.scrub(error)


def is_connection_fault(error: BaseException) -> bool:
    """For an error that a library let through as the socket, TLS or HTTP/2 layer raised it."""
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
    return any(map(failed_to_connect, _wrapped_by(error)))


def _frames(error: BaseException) -> Iterator[tuple[str, str]]:
    for frame, _line in traceback.walk_tb(error.__traceback__):
        yield frame.f_globals.get("__name__", ""), frame.f_code.co_name


def harmless_headers(headers: Mapping[str, str]) -> dict[str, str]:
    return {name: redact(headers[name]) for name in _PICKLED_HEADERS if name in headers}


def _wrapped_by(error: BaseException) -> list[BaseException]:
    """The errors that requests, urllib3 and urllib keep inside their own."""
    parts = (*error.args, vars(error).get("reason"))
    return [part for part in parts if isinstance(part, BaseException)]


def _related(error: BaseException) -> Iterator[BaseException]:
    pending, seen = [error], set()
    while pending:
        each = pending.pop()
        if id(each) not in seen:
            seen.add(id(each))
            yield each
            pending += filter(None, (each.__cause__, each.__context__, *_wrapped_by(each)))


def _joined(ours: Any, theirs: Any = None) -> Any:
    """Returns a class that is both."""
    if theirs is None or issubclass(ours, theirs):
        return ours
    return _subclass(ours, theirs)


@cache
def _subclass(ours: type, theirs: type) -> type:
    names = {"__module__": ours.__module__, "_kinds": (ours, theirs)}
    return type(ours.__name__, (ours, theirs), names)


def _pickling_safely(error: E, errors: Errors) -> E:
    # pickle asks the instance first. httpx attaches the request, headers and all, after we raise.
    vars(error)["__reduce_ex__"] = partial(_reduce, error, errors)
    return error


def _reduce(error: BaseException, errors: Errors, _protocol: int = 0) -> tuple[Any, ...]:
    state = {
        name: errors.harmless(fact) for name, fact in vars(error).items() if name != "__reduce_ex__"
    }
    kinds = vars(type(error)).get("_kinds", (type(error),))
    # An error inside it goes as text, for urllib3's own pickle holds the URL.
    args = tuple(str(part) if isinstance(part, BaseException) else part for part in error.args)
    return _revive, (kinds, redact(args), errors), state


def _revive(kinds: tuple[type, ...], args: tuple[Any, ...], errors: Errors) -> Any:
    kind = _joined(*kinds)
    error = kind.__new__(kind, *args)
    error.args = args
    return _pickling_safely(error, errors)
