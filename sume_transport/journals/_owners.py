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
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        self.me = f"{secrets.randbits(60):015x}"
        _lock(self._descriptor, int(self.me, 16), keep=True)

    def alive(self, owner: str) -> bool:
        if owner == self.me:
            return True
        try:
            _lock(self._descriptor, int(owner, 16), keep=False)
        except (BlockingIOError, PermissionError):
            return True
        return False

    def close(self) -> None:
        os.close(self._descriptor)
