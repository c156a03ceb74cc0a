"""Who is alive among the processes that share a journal.

A record names the process that owns it, and another process may take the record over once that one
is dead. A dying process writes nothing, so something else has to show that it has gone: a lock on a
file, or a connection to a server. The system drops either as the process ends, however it ends. A
lease would have to be waited out, and a quick rerun would pay again meanwhile.

    LocalOwners   for the processes of one machine, by locks on a file
    Presence      for those that share a Redis or a Postgres, by a connection each
    ForkLock      by which both make a forked child a new owner
"""

import math
import os
import re
import secrets
import sys
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple, Protocol
from weakref import WeakSet

from .._errors import JournalError

# A *grace* is how long an owner must stay absent from a server before we believe that it is dead.
GRACE_SECONDS = 0.25  # enough for a living owner whose connection dropped to connect again
RESTART_SECONDS = 3  # the grace after a server starts; Redis counts whole seconds, so two at least
VERDICT_SECONDS = 5.0  # an owner that was found dead this recently gets no second grace
POLL_SECONDS = 0.02

APPEAR_SECONDS = 2.0  # for this process to show itself on a server for the first time
MOST_WATCHED = 500  # other owners that are watched during one owner's grace
PING_SECONDS = 1.0  # well within a restart's grace, since a reboot closes no connection
MAX_RECONNECT_SECONDS = 0.1  # between tries to connect; well within the shortest grace

_NAME = re.compile(r"[0-9a-f]{15}")  # as `_new_name` makes them


# Forks


class ForkLock:
    """A reentrant lock that is held during every fork.

    Otherwise a child could inherit it locked by a thread that the child does not have, with the
    state that it guards half changed.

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


# On one machine
#
# A process's name is a random offset in a file, and it locks the byte there. A pid would not do,
# since it can be reused, nor would an flock, since a forked child inherits it.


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
        """Give up the name. A forked child calls this too, since it inherits no locks."""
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
        self._path = os.fspath(path)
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
        # A worker that outlives many runs would otherwise leak a descriptor for each.
        self._close = weakref.finalize(self, os.close, descriptor)
        self._close.atexit = False

    def is_held(self, name: str) -> bool:
        return _is_held(self._descriptor, int(name, 16))

    def close_if_replaced(self) -> bool:
        """Close the file if it has been deleted or replaced. Returns whether it had been."""
        if self._opened is None:
            return False
        try:  # with no layer between, since each batch asks several times
            is_same = os.path.samestat(os.stat(self._path), self._opened)  # noqa: PTH116
        except FileNotFoundError:
            is_same = False
        if not is_same:
            self.close()
        return not is_same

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


# On a server, be it Redis or Postgres
#
# Each process keeps one connection open, on which it shows its name: by a subscription in Redis,
# and by an advisory lock in Postgres.
#
# A living process loses its connection too, when the network fails or the server restarts. So a
# thread, the keeper, connects again at once, and others believe an absence only after a grace in
# which a living owner would have come back.


class Absence(NamedTuple):
    """Those of some owners that the server does not see at this moment."""

    owners: set[str]
    grace: float  # seconds to watch them for; more than GRACE_SECONDS while the server is new


class Beacon(Protocol):
    """The connection on which a process shows its name. Only the keeper uses it."""

    failures: tuple[type[Exception], ...]  # what its methods raise when the server is unavailable

    def connect(self) -> None: ...

    def show(self) -> None:
        """Return once the server shows our name to everyone."""

    def watch(self, seconds: float) -> bool:
        """Wait that long, or until the connection breaks, and ping. False means reconnect."""

    def disconnect(self) -> None: ...

    def leave_to_parent(self) -> None:
        """In a forked child, close the copy of the socket and tell the server nothing.

        An open copy would keep a dead parent looking alive.
        """


class Presence(ABC):
    """Shows this process on a server, and judges the others. A subclass does the asking."""

    def __init__(self) -> None:
        self.name = secrets.token_hex(8)  # `me` returns it once the server shows it
        self._keeper: _Keeper | None = None
        self._found_dead: dict[str, float] = {}  # when each was last seen absent
        self._lock = ForkLock(in_child=self._start_afresh)

    @abstractmethod
    def _absence(self, owners: Collection[str]) -> Absence:
        """Ask the server. Raises `JournalError`."""

    @abstractmethod
    def _some_owners(self, limit: int) -> Collection[str]:
        """The names of about that many owners of records, alive or not."""

    @abstractmethod
    def _new_beacon(self, name: str) -> Beacon:
        """A beacon that is not yet connected."""

    @abstractmethod
    def _cannot_appear(self, problem: str) -> JournalError:
        """The error for a server that answers, but on which our beacon keeps failing."""

    def _absence_again(self, owners: Collection[str]) -> Absence:
        """As `_absence`, during a grace, in which the owners may have moved to a new primary."""
        return self._absence(owners)

    def me(self) -> str:
        """This process's name, once everyone can see that it is alive."""
        if self._keeper and self._keeper.confirmed:
            return self.name
        deadline = time.monotonic() + APPEAR_SECONDS
        while self._absence([self.name]).owners:
            keeper = self._keeper or self._start_keeper()
            if time.monotonic() > deadline:
                raise self._cannot_appear(keeper.problem)
            time.sleep(POLL_SECONDS)
        return self.name

    def living(self, owners: Collection[str]) -> set[str]:
        if set(owners) <= {self.name}:
            return set(owners)
        absence = self._absence(owners)
        self._note_the_present(set(owners) - absence.owners)
        return set(owners) - self.confirm_dead(absence)

    def confirm_dead(self, absence: Absence) -> set[str]:
        """Those of the absent owners that stay away for a grace, or were just found dead."""
        recent = time.monotonic() - VERDICT_SECONDS
        self._found_dead = {owner: at for owner, at in self._found_dead.items() if at > recent}
        dead = absence.owners - {self.name}
        # After a restart or a failover everyone is absent, so earlier verdicts do not count.
        server_is_new = absence.grace > GRACE_SECONDS
        unconfirmed = dead if server_is_new else dead - self._found_dead.keys()
        if unconfirmed:
            dead = self._watch(dead) - {self.name}
        self._found_dead |= dict.fromkeys(dead, time.monotonic())
        return dead & absence.owners

    def close(self) -> None:
        keeper, self._keeper = self._keeper, None
        if keeper:
            keeper.end()

    def _watch(self, suspects: set[str]) -> set[str]:
        """Returns the owners that stay away for one grace, or none once every suspect is back.

        Other owners are watched too. Processes often die together and are then asked about one at a
        time, which would cost a grace for each.
        """
        watched = suspects.union(self._some_owners(MOST_WATCHED))
        absent, grace = self._absence(watched)
        start = time.monotonic()
        waited, least_grace = 0.0, self._grace_after_outage()
        while absent & suspects and waited < max(grace, least_grace):
            time.sleep(POLL_SECONDS)
            waited = time.monotonic() - start
            absent, grace = self._absence_again(absent)
        self._note_the_present(watched - absent)
        return absent if absent & suspects else set()

    def _grace_after_outage(self) -> float:
        """Seconds of grace that are left since this process last failed to connect.

        If a pooler or a proxy was down, it kept the others out too, and the server cannot tell us.
        """
        keeper = self._keeper
        return keeper.shut_out_at + RESTART_SECONDS - time.monotonic() if keeper else 0.0

    def _note_the_present(self, owners: set[str]) -> None:
        """An owner that has come back gets a new grace when it is next absent."""
        for owner in owners:
            self._found_dead.pop(owner, None)

    def _start_keeper(self) -> "_Keeper":
        with self._lock:
            if not self._keeper:
                self._keeper = _Keeper(self._new_beacon(self.name), self._lock)
            return self._keeper

    def _start_afresh(self) -> None:
        if self._keeper:
            self._keeper.beacon.leave_to_parent()
        self._keeper = None
        self.name = secrets.token_hex(8)


class _Keeper:
    """A daemon thread that keeps a beacon up, through cut connections, restarts and failovers."""

    def __init__(self, beacon: Beacon, no_fork: ForkLock) -> None:
        self.beacon = beacon
        self.confirmed = False  # the server shows our name, as far as we know
        self.problem = "no reply"  # why it last failed
        self.shut_out_at = -math.inf  # when it last failed to connect
        self._no_fork = no_fork
        self._ended = threading.Event()
        threading.Thread(target=self._keep, name="sume-transport-presence", daemon=True).start()

    def end(self) -> None:
        self._ended.set()

    def _keep(self) -> None:
        pause = 0.0
        while not self._ended.wait(pause):
            try:
                self._show_and_watch()
            except self.beacon.failures as error:
                self.problem = str(error)
                if not self.confirmed:
                    self.shut_out_at = time.monotonic()
            # Reconnect at once after losing a good connection, and back off after a failed try.
            backoff = min(2 * pause or POLL_SECONDS, MAX_RECONNECT_SECONDS)
            pause = 0.0 if self.confirmed else backoff
            self.confirmed = False
            self.beacon.disconnect()

    def _show_and_watch(self) -> None:
        with self._no_fork:  # a child forked now could not close its copy of the socket
            self.beacon.connect()
        self.beacon.show()
        self.confirmed = True
        while not self._ended.is_set() and self.beacon.watch(PING_SECONDS):
            pass
