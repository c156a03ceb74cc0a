"""Keeping an attempt to the time that `wait` or `run` has left."""

import contextvars
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from .._flow.threads import Bell, start_thread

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
    endings: list[tuple[Any, BaseException | None]] = []
    ended = Bell()

    def work() -> None:
        try:
            endings.append((read(), None))
        except BaseException as error:
            endings.append((None, error))
        ended.ring()

    if not start_thread(partial(contextvars.copy_context().run, work), "sume-poll"):
        return read()
    if not ended.wait(seconds):
        raise Overdue
    [(result, error)] = endings
    if error:
        raise error
    return result  # type: ignore[no-any-return]
