"""No fault in the application's OpenTelemetry SDK may fail a call to Sume."""

import signal
import traceback
from typing import Any

from .._log import logger
from .._redaction.text import printable

_failed_methods: set[str] = set()


class Shield:
    """Stands in for an object of the application's SDK, so that its faults never fail a call.

    When a method raises, the API's no-op object of the same kind answers in its place.
    """

    def __init__(self, real: Any, no_op: Any) -> None:
        self.real = real
        self._no_op = no_op

    def __getattr__(self, name: str) -> Any:
        def method(*args: Any, **kwargs: Any) -> Any:
            try:
                return getattr(self.real, name)(*args, **kwargs)
            except Exception as error:
                absorb(name, error)
                return getattr(self._no_op, name)(*args, **kwargs)

        setattr(self, name, method)  # so that the next use is an ordinary attribute
        return method


def absorb(method: str, error: Exception) -> None:
    """Warn once of an SDK's error. A signal handler's, such as a task's time limit, is raised."""
    handlers = {getattr(signal.getsignal(each), "__code__", None) for each in signal.Signals}
    if any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__)):
        raise error
    if method not in _failed_methods:
        _failed_methods.add(method)
        logger.warning(
            "OpenTelemetry's %s() raised %s. Calls to Sume go on, but some spans or metrics will"
            " be missing.",
            method,
            printable(repr(error)),
        )
