"""A lock for state that a forked child inherits."""

import os
import threading
from collections.abc import Callable
from weakref import WeakSet


class ForkLock:
    """A reentrant lock that every fork takes, so that no child finds it stuck or the state torn.

    Both callbacks run with the lock held. Never make or take one of these while holding another.
    """

    def __init__(
        self,
        *,
        before_fork: Callable[[], None] = lambda: None,
        in_child: Callable[[], None] = lambda: None,
    ) -> None:
        self._lock = threading.RLock()
        self._before_fork = before_fork
        self._in_child = in_child
        with _registry_lock:
            _registry.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()


_registry_lock = threading.RLock()
_registry: WeakSet[ForkLock] = WeakSet()
_held: list[ForkLock] = []


def _take_all() -> None:
    _registry_lock.acquire()
    for lock in list(_registry):
        lock._lock.acquire()
        _held.append(lock)
        lock._before_fork()


def _release_all() -> None:
    while _held:
        _held.pop()._lock.release()
    _registry_lock.release()


def _start_child() -> None:
    try:
        for lock in _held:
            lock._in_child()
    finally:
        _release_all()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_take_all, after_in_parent=_release_all, after_in_child=_start_child)
