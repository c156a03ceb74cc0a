"""What a flow asks of its driver, and what it gets back.

A flow is a generator that holds decisions and does no I/O. It yields a step, and is sent the step's
result or thrown its exception. So each decision is written once, for threads and for event loops,
and for every client library.
"""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from .._sume.replies import Reply
from .._sume.routes import Route

T = TypeVar("T")


class Lost(NamedTuple):
    """An attempt that ended in a passing network error."""

    error: Exception
    sent: bool  # False if it cannot have reached the server


class Received(Reply):
    """A reply that came over the wire."""

    protocol: str | None = None  # such as "1.1"
    too_large = False  # or for another reason not inspected, so it is not safe to read whole


Result = Reply | Lost


class Wakeup:
    """Cuts a pause short, from any thread. The driver sets `callback` before it sleeps."""

    __slots__ = ("callback", "is_set")

    def __init__(self) -> None:
        self.is_set = False
        self.callback: Callable[[], object] | None = None

    def set(self) -> None:
        if self.is_set:
            return
        self.is_set = True
        callback = self.callback
        if callback:
            callback()


@dataclass(slots=True)
class Send:
    """Send the caller's request, or a read of our own with its credential. Gives a Result."""

    route: Route
    key: str | None = None
    internal_read: str | None = None  # the path and query to GET, in place of the request
    headers: dict[str, str] | None = None
    time_limit: float | None = None


class ReadBody:
    """Take in the request's body, so that it can be sent again. Gives a Body."""


class HashLink(NamedTuple):
    """GET a link with no credential. Gives its SHA-256, or None if it fails or is too big."""

    link: str
    most_bytes: int


class Pause(NamedTuple):
    seconds: float
    wakeup: Wakeup | None = None
    on_others: bool = False  # waits for another thread or task, so a test's clock must not skip it


class Work(NamedTuple):
    """Run something slow, off the event loop. Gives its result."""

    task: Callable[[], Any]


class Ask(NamedTuple):
    """Make a whole call through the client: GET `path`, or else the submit. Gives an Outcome."""

    path: str | None
    max_wait: float


class Notify(NamedTuple):
    """Tell the caller the job's new status."""

    status: str


Step = Send | ReadBody | HashLink | Pause | Work | Ask | Notify
Flow = Generator[Step, Any, T]
