"""What a transfer's flow asks of the caller's client, and what it gets back."""

from collections.abc import Callable, Generator, Mapping
from typing import Any, NamedTuple, TypeVar

from .._calls import origins
from .._flow.steps import Pause, Work
from .._settings import Settings
from .._telemetry import Trace
from .files import Source

T = TypeVar("T")

# Seconds, for a client that has no timeout of its own choosing.
CONNECT_TIMEOUT = 5.0
STALL_TIMEOUT = 60.0


class Context(NamedTuple):
    root: str  # the client's API: its origin, and any path that comes before /v1
    settings: Settings
    trace: Trace


class Answer(NamedTuple):
    """A response whose body has not been read. The next request closes it."""

    status: int
    headers: Mapping[str, str]  # in any case
    raise_for_status: Callable[[], object]


class Post(NamedTuple):
    """Call the API as the caller would. Gives the reply's bytes, and raises for a refusal."""

    url: str
    json: Mapping[str, object]


class Open(NamedTuple):
    """Send a request, and follow no redirect. Gives an Answer.

    Unless `as_caller`, it has none of the client's auth, headers, cookies or query.
    """

    method: str
    url: str
    headers: Mapping[str, str]
    body: Source | None = None
    as_caller: bool = False


class Read:
    """Gives the next decoded bytes of the open response, None at its end, or Lost if it is cut."""


class Close:
    """Give up the open response's connection."""


Transfer = Generator[Post | Open | Read | Close | Work | Pause, Any, T]


def origin_of(link: str) -> str | None:
    """None unless it is an HTTP URL."""
    try:
        return origins.split(link)[0] if link.isprintable() else None
    except ValueError:
        return None
