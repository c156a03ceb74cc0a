"""Who is alive on this machine.

Each process locks one random byte of an empty file, and the system drops the lock when the process
ends, however it ends. A pid could be reused, and a forked child would inherit an flock.
"""

import os
import secrets
import sys
from pathlib import Path

if sys.platform == "win32":
    import msvcrt

    def _lock(descriptor: int, offset: int, *, keep: bool) -> None:
        os.lseek(descriptor, offset, os.SEEK_SET)
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        if not keep:
            msvcrt.locking(descriptor, msvcrt.LK_UNLCK, 1)

else:
    import fcntl

    def _lock(descriptor: int, offset: int, *, keep: bool) -> None:
        # A probe takes a shared lock, so that two probes do not take each other for the owner.
        mode = fcntl.LOCK_EX if keep else fcntl.LOCK_SH
        fcntl.lockf(descriptor, mode | fcntl.LOCK_NB, 1, offset)
        if not keep:
            fcntl.lockf(descriptor, fcntl.LOCK_UN, 1, offset)


class Owners:
    """One for each file in a process: closing any descriptor of a file drops all its locks."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor: int | None = None
        self._name = _new_name()

    def me(self) -> str:
        self._attend()
        return self._name

    def alive(self, owner: str) -> bool:
        if owner == self._name:
            return True
        descriptor = self._attend()
        try:
            _lock(descriptor, int(owner, 16), keep=False)
        except (BlockingIOError, PermissionError):
            return True
        return False

    def start_afresh(self) -> None:
        """For a forked child, which has its parent's descriptor but none of its locks."""
        self._close()
        self._name = _new_name()

    def _attend(self) -> int:
        """Hold our lock in the file that others will open, even if ours has been deleted."""
        if self._descriptor is None or not still_there(self._path, os.fstat(self._descriptor)):
            self._close()
            self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
            try:
                _lock(self._descriptor, int(self._name, 16), keep=True)
            except BaseException:
                self._close()
                raise
        return self._descriptor

    def _close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)


def still_there(path: Path, opened: os.stat_result) -> bool:
    """Whether the path still leads to the file that was opened."""
    try:
        return os.path.samestat(path.stat(), opened)
    except FileNotFoundError:
        return False


def _new_name() -> str:
    return f"{secrets.randbits(60):015x}"
