"""Our errors as a client library's, and that library's errors without their secrets."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

from .._errors.kinds import APIError, SumeError
from .._redaction.text import redact

E = TypeVar("E", bound=BaseException)
Harmless = Callable[[object], object]

_PICKLED_HEADERS = ("content-type", "retry-after", "x-sume-request-id")


class Errors(NamedTuple):
    """What a library raises for each kind of trouble."""

    base: type[Exception]
    status: type[Exception]
    timeout: type[Exception]
    damaged: type[Exception]
    unreachable: type[Exception]
    bad_header: type[Exception]
    harmless: Harmless  # gives any attribute of an error as a pickle may hold it

    def with_response(self, error: E, response: Any) -> E:
        """A copy of our error that holds the response. An `APIError` is also the library's own."""
        is_status = isinstance(error, APIError)
        kind = _joined(type(error), self.status) if is_status else type(error)
        copy: Any = kind(*error.args, **{**vars(error), "response": response})
        if is_status:
            copy.request = response.request
        return _pickling_safely(copy, self.harmless)  # type: ignore[no-any-return]

    def as_unreachable(self, error: SumeError) -> SumeError:
        """A copy of our error that a handler of the library's connection errors will catch."""
        copy: SumeError = _joined(type(error), self.unreachable)(*error.args, **vars(error))
        vars(copy)["reason"] = str(error)  # where urllib's keeps its text
        return _pickling_safely(copy, self.harmless)

    def scrub(self, error: E) -> E:
        """Take secrets out of an error's text, its causes and its pickle, keeping its type."""
        for each in _related(error):
            each.args = tuple(
                part if isinstance(part, BaseException) else redact(part) for part in each.args
            )
        return _pickling_safely(error, self.harmless)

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


def harmless_headers(headers: Mapping[str, str]) -> dict[str, str]:
    return {name: redact(headers[name]) for name in _PICKLED_HEADERS if name in headers}


def wrapped_by(error: BaseException) -> list[BaseException]:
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
            pending += filter(None, (each.__cause__, each.__context__, *wrapped_by(each)))


def _joined(ours: Any, theirs: Any = None) -> Any:
    if theirs is None or issubclass(ours, theirs):
        return ours
    return _subclass(ours, theirs)


@cache
def _subclass(ours: type, theirs: type) -> type:
    names = {"__module__": ours.__module__, "_kinds": (ours, theirs)}
    return type(ours.__name__, (ours, theirs), names)


def _pickling_safely(error: E, harmless: Harmless) -> E:
    # pickle asks the instance first. httpx attaches the request, headers and all, after we raise.
    vars(error)["__reduce_ex__"] = partial(_reduce, error, harmless)
    return error


def _reduce(error: BaseException, harmless: Harmless, _protocol: int = 0) -> tuple[Any, ...]:
    state = {name: harmless(fact) for name, fact in vars(error).items() if name != "__reduce_ex__"}
    kinds = vars(type(error)).get("_kinds", (type(error),))
    # An error inside it goes as text, for urllib3's own pickle holds the URL.
    args = tuple(str(part) if isinstance(part, BaseException) else part for part in error.args)
    return _revive, (kinds, redact(args), harmless), state


def _revive(kinds: tuple[type, ...], args: tuple[Any, ...], harmless: Harmless) -> Any:
    kind = _joined(*kinds)
    error = kind.__new__(kind, *args)
    error.args = args
    return _pickling_safely(error, harmless)
