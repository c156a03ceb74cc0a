"""What a flow asks of its driver, and what it gets back."""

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


Result = Reply | Lost


class Bell:
    """Cuts a pause short, from any thread. The driver sets `wake` before it sleeps."""

    __slots__ = ("rung", "wake")

    def __init__(self) -> None:
        self.rung = False
        self.wake: Callable[[], object] | None = None

    def ring(self) -> None:
        if not self.rung:
            self.rung = True
            if wake := self.wake:
                wake()


@dataclass(slots=True)
class Send:
    """Send the caller's request, or read the job that `route` names. Gives a Result."""

    route: Route
    key: str | None = None
    aside: bool = False  # a read of our own
    headers: dict[str, str] | None = None
    time_limit: float | None = None


class ReadBody:
    """Take in the request's body, so that it can be sent again. Gives a Body."""


class Pause(NamedTuple):
    seconds: float
    bell: Bell | None = None
    on_others: bool = False  # waits for other calls, so a test's clock must not skip it


class Work(NamedTuple):
    """Run something that blocks, to its end and off the event loop. Gives its result."""

    task: Callable[[], Any]


class Ask(NamedTuple):
    """Make a whole call through the client: GET `path`, or else the submit. Gives an Outcome."""

    path: str | None
    max_wait: float


class Notify(NamedTuple):
    """Tell the caller the job's new status."""

    status: str


Step = Send | ReadBody | Pause | Work | Ask | Notify
Flow = Generator[Step, Any, T]
