"""Keeping an attempt to the time that `wait` or `run` has left."""

import contextvars
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


class Overdue(Exception):
    """An attempt has used up its time."""


def shorter(timeout: object, limit: float) -> float:
    """A caller's timeout for one phase of a request, cut to the time that is left."""
    return min(timeout, limit) if isinstance(timeout, int | float) else limit


def abandoned_after(seconds: float, read: Callable[[], T]) -> T:
    """A socket's timeout starts afresh at each byte, so only another thread can keep to a deadline.

    The read that is left behind changes nothing, and ends at its next chunk or timeout.
    """
    ending: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()

    def work() -> None:
        try:
            ending.put((read(), None))
        except BaseException as error:
            ending.put((None, error))

    context = contextvars.copy_context()
    try:
        threading.Thread(target=context.run, args=[work], name="sume-poll", daemon=True).start()
    except RuntimeError:  # at exit, or where there are no threads
        return read()
    with suppress(Empty):
        result, error = ending.get(timeout=min(seconds, threading.TIMEOUT_MAX))
        if error:
            raise error
        return result  # type: ignore[no-any-return]
    raise Overdue
