"""Writing a file whole or not at all.

The bytes go to a hidden draft beside the file, which is renamed once it is complete. A process that
is killed leaves its draft behind. So a draft's name comes from its file's and its writer holds a
lock on it: the next download of that file finds the draft unlocked, and removes it.
"""

import hashlib
import itertools
import os
import shutil
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from .._keys.identity import digest
from .content_types import HEAD_BYTES
from .files import require_plain_file


class Draft:
    """Its methods block. Any thread may `discard` it while another is in one of them."""

    _file: BinaryIO

    def __init__(self, destination: Path) -> None:
        self.size = 0
        self.head = b""  # its first bytes, which tell what kind of file it is
        self._destination = destination
        self._hash = hashlib.sha256()
        self._path: Path | None = None
        self._discarded = False
        self._naming = threading.Lock()  # held while the draft gets or loses its name

    @property
    def sha256(self) -> str:
        return self._hash.hexdigest()

    def create(self) -> None:
        with suppress(FileNotFoundError):
            require_plain_file(self._destination)
        self._destination = self._destination.resolve()  # so that a symbolic link stays one
        self._destination.parent.mkdir(parents=True, exist_ok=True)
        with self._naming:
            if self._discarded:
                return
            self._path, self._file = _create_beside(self._destination)
            with suppress(OSError):  # there is no earlier file, or this disk has no modes
                shutil.copymode(self._destination, self._path)

    def append(self, content: bytes | bytearray) -> None:
        self._file.write(content)
        self._hash.update(content)
        self.size += len(content)
        self.head += content[: HEAD_BYTES - len(self.head)]

    def clear(self) -> None:
        self._file.seek(0)
        self._file.truncate()
        self._hash = hashlib.sha256()
        self.size = 0
        self.head = b""

    def publish(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())
        with self._naming:
            if self._path:
                self._close_on_windows()
                self._path.replace(self._destination)
                self._path = None
                self._file.close()

    def discard(self) -> None:
        with self._naming:
            self._discarded = True
            path, self._path = self._path, None
            if path:
                with suppress(OSError), self._file:  # a full disk must not hide the first error
                    self._close_on_windows()
                    path.unlink()

    def _close_on_windows(self) -> None:
        """Windows will not move an open file. Elsewhere, the lock must outlast the name."""
        if sys.platform == "win32":
            self._file.close()


def _create_beside(destination: Path) -> tuple[Path, BinaryIO]:
    stem = digest(destination.name)[:16]  # the name itself may leave no room for more
    numbers = itertools.count()
    while True:
        path = destination.with_name(f".{stem}-{next(numbers)}.part")
        with suppress(OSError):
            _remove_if_abandoned(path)
        try:
            file = path.open("xb")
        except FileExistsError:
            continue
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(destination)) from None
        try:
            _lock(file, path)
        except (BlockingIOError, FileNotFoundError):  # another writer took it for abandoned
            file.close()
            continue
        except OSError:  # this disk has no locks, so no other writer will get one either
            pass
        return path, file


def _remove_if_abandoned(path: Path) -> None:
    if sys.platform == "win32":
        path.unlink()  # which fails while its writer has it open
        return
    with path.open("r+b") as file:
        _lock(file, path)
        path.unlink()


def _lock(file: BinaryIO, path: Path) -> None:
    """Raises BlockingIOError if another has the lock, or FileNotFoundError if the file has gone."""
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    if not os.path.samestat(os.fstat(file.fileno()), path.stat()):
        raise FileNotFoundError(path)
