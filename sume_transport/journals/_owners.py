"""Who is alive on this machine.

A process's name is a random offset. It locks the byte there, and the system drops the lock when the
process ends, however it ends. A pid could be reused, and a forked child would inherit an flock.

The byte is locked in two files, and either lock shows life, since each can be lost for a while:

- The empty `-owners` file can be deleted. It is the only one that version 0.1.0 knows.
- The journal itself lasts as long as its keys, but opening or closing a connection to it drops
  every lock that the process has there. The byte lies far beyond any that SQLite uses.
"""

import os
import re
import secrets
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ._byte_locks import hold, is_held

_NAME = re.compile(r"[0-9a-f]{15}")


class Owners:
    """One for each journal in a process: closing any descriptor of a file drops all its locks."""

    def __init__(self, journal: Path) -> None:
        self._owners_file = _LockFile(Path(f"{journal}-owners"))
        self._journal_file = _LockFile(journal)
        self._name = _new_name()

    def me(self) -> str:
        self._attend_owners_file()
        return self._name

    def living(self, owners: Collection[str]) -> set[str]:
        others = set(owners) - {self._name}  # a probe of our own byte would unlock it
        if others:
            self._attend_owners_file()
        return set(owners) - {owner for owner in others if not self._holds_a_lock(owner)}

    def attend(self) -> None:
        """Take both locks. Call it only once the file is known to be a journal."""
        self._attend_owners_file()
        self._journal_file.hold(self._name)

    def journal_was_replaced(self) -> bool:
        return self._journal_file.close_if_replaced()

    @contextmanager
    def keeping_locks(self) -> Iterator[None]:
        """Stay visibly alive while the block opens or closes a connection."""
        if not self._journal_file.is_open:
            yield
            return
        with suppress(OSError):  # which must not keep a connection from closing
            self._attend_owners_file()
        try:
            yield
        finally:
            self._journal_file.hold(self._name)

    def start_afresh(self) -> None:
        """For a forked child, which has its parent's descriptors but none of its locks."""
        self._owners_file.close()
        self._journal_file.close()
        self._name = _new_name()

    def _attend_owners_file(self) -> None:
        self._owners_file.close_if_replaced()
        if not self._owners_file.is_open:
            self._owners_file.hold(self._name)

    def _holds_a_lock(self, owner: str) -> bool:
        if not _NAME.fullmatch(owner):
            return False
        # A lock may be handed from the first file to the second, or back, between two probes.
        files = (self._owners_file, self._journal_file, self._owners_file)
        return any(file.is_held(owner) for file in files)


class _LockFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor = -1
        self._opened: os.stat_result | None = None

    @property
    def is_open(self) -> bool:
        return self._opened is not None

    def hold(self, name: str) -> None:
        if self.is_open:
            hold(self._descriptor, int(name, 16))
            return
        descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            hold(descriptor, int(name, 16))
            self._descriptor, self._opened = descriptor, os.fstat(descriptor)
        except BaseException:
            os.close(descriptor)
            raise

    def is_held(self, name: str) -> bool:
        return is_held(self._descriptor, int(name, 16))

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
            os.close(self._descriptor)


def _new_name() -> str:
    return f"{secrets.randbits(60):015x}"
