"""Locks on one machine: one that is safe across a fork, and those that show who is alive.

A process's name is a random offset in a file. It locks the byte there, and the system drops the
lock when the process ends, however it ends. A pid would not do, since it can be reused, nor would
an flock, since a forked child inherits it.
"""

import os
import re
import secrets
import sys
import threading
import weakref
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from weakref import WeakSet

_NAME = re.compile(r"[0-9a-f]{15}")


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


class LocalOwners:
    """Who is alive among the processes that use a lock file, which is made if need be.

    Keep one of these for each file in a process, and do not open the file otherwise: closing any
    descriptor of a file drops all the process's locks on it. Methods may raise `OSError`.
    """

    def __init__(self, path: Path, *, before_fork: Callable[[], None] = lambda: None) -> None:
        self._file = LockFile(path)
        self._name = _new_name()
        self.lock = ForkLock(before_fork=before_fork, in_child=self.close)

    def me(self) -> str:
        """This process's name, which is alive to everyone from now until the process ends."""
        with self.lock:
            self._show_name()
            return self._name

    def living(self, names: Collection[str]) -> set[str]:
        with self.lock:
            others = set(names) - {self._name}  # a probe of our own byte would unlock it
            if others:
                self._show_name()
            dead = {name for name in others if not (_NAME.fullmatch(name) and self._is_shown(name))}
            return set(names) - dead

    def close(self) -> None:
        """Give up the name. So does a forked child, which has none of its parent's locks."""
        with self.lock:
            self._file.close()
            self._name = _new_name()

    def _show_name(self) -> None:
        self._file.close_if_replaced()
        if not self._file.is_open:
            self._file.hold(self._name)

    def _is_shown(self, name: str) -> bool:
        return self._file.is_held(name)


class LockFile:
    """A file in which each owner locks the byte that its name stands for."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor = -1
        self._opened: os.stat_result | None = None

    @property
    def is_open(self) -> bool:
        return self._opened is not None

    def hold(self, name: str) -> None:
        if self.is_open:
            _hold(self._descriptor, int(name, 16))
            return
        descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            _hold(descriptor, int(name, 16))
            self._descriptor, self._opened = descriptor, os.fstat(descriptor)
        except BaseException:
            os.close(descriptor)
            raise
        self._close = weakref.finalize(self, os.close, descriptor)  # a worker outlives many runs
        self._close.atexit = False

    def is_held(self, name: str) -> bool:
        return _is_held(self._descriptor, int(name, 16))

    def close_if_replaced(self) -> bool:
        """Let go of a file that its path no longer leads to, and say whether we did."""
        if self._opened is None:
            return False
        with suppress(FileNotFoundError):
            if os.path.samestat(self._path.stat(), self._opened):
                return False
        self.close()
        return True

    def close(self) -> None:
        if self.is_open:
            self._opened = None
            self._close()


def _new_name() -> str:
    return f"{secrets.randbits(60):015x}"


# `_hold` takes an exclusive lock on one byte, and keeps it. `_is_held` tries for a shared one, so
# that two probes do not take each other for the holder.
if sys.platform == "win32":
    import ctypes
    import msvcrt
    from ctypes import wintypes

    # msvcrt.locking has no shared lock.
    _kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
    _FAIL_IMMEDIATELY, _EXCLUSIVE = 1, 2
    _ERROR_LOCK_VIOLATION = 33

    class _Overlapped(ctypes.Structure):
        _fields_ = (
            ("internal", ctypes.c_void_p * 2),
            ("offset", ctypes.c_uint64),
            ("event", wintypes.HANDLE),
        )

    def _try_lock(descriptor: int, offset: int, flags: int) -> bool:
        handle = wintypes.HANDLE(msvcrt.get_osfhandle(descriptor))
        place = ctypes.byref(_Overlapped(offset=offset))
        if _kernel32.LockFileEx(handle, flags | _FAIL_IMMEDIATELY, 0, 1, 0, place):
            return True
        if ctypes.get_last_error() != _ERROR_LOCK_VIOLATION:
            raise ctypes.WinError(ctypes.get_last_error())
        return False

    def _hold(descriptor: int, offset: int) -> None:
        _try_lock(descriptor, offset, _EXCLUSIVE)  # refused if we hold it already

    def _is_held(descriptor: int, offset: int) -> bool:
        if not _try_lock(descriptor, offset, 0):
            return True
        handle = wintypes.HANDLE(msvcrt.get_osfhandle(descriptor))
        _kernel32.UnlockFileEx(handle, 0, 1, 0, ctypes.byref(_Overlapped(offset=offset)))
        return False

else:
    import fcntl

    def _hold(descriptor: int, offset: int) -> None:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, offset)

    def _is_held(descriptor: int, offset: int) -> bool:
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, offset)
        except (BlockingIOError, PermissionError):
            return True
        fcntl.lockf(descriptor, fcntl.LOCK_UN, 1, offset)
        return False
