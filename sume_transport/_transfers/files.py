"""The file that an upload reads, and the file that a download writes.

A download is written whole or not at all. Its bytes go to a hidden draft beside the file, which is
renamed once it is complete. A process that is killed leaves its draft behind. So a draft's name
comes from its file's and its writer holds a lock on it: the next download of that file finds the
draft unlocked, and removes it.
"""

import errno
import hashlib
import io
import itertools
import os
import shutil
import stat
import sys
import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from .._clients.bodies import TRANSFER_CHUNK
from .._errors.kinds import SumeError
from .._io import ASYNC
from .._keys.identity import digest
from .._redaction.text import printable
from .content_types import HEAD_BYTES, content_type_of

MOST_UPLOADED = 2 * 1024**3  # bytes; Sume's limit


class Source:
    """The bytes of an upload, as a file that can be read again for each attempt."""

    def __init__(self, file: BinaryIO, name: str, path: Path | None = None) -> None:
        self.path = path
        self._file = file
        self._name = name
        self.size = file.seek(0, os.SEEK_END)
        self._version = self._current_version()
        file.seek(0)
        self.detected_type = content_type_of(file.read(HEAD_BYTES), path.suffix if path else "")
        self.content_type = self.detected_type  # unless the caller gives one
        file.seek(0)

    def __len__(self) -> int:
        return self.size

    def __iter__(self) -> Iterator[bytes]:
        return iter(partial(self.read, TRANSFER_CHUNK), b"")

    def read(self, most: int = -1) -> bytes:
        chunk = self._file.read(most)
        # Else the upload would be part of one version and part of another, or the wrong length.
        if self._current_version() != self._version:
            raise SumeError(
                f"{self._name} changed while it was being uploaded. Next step, fix_input: upload"
                " it once nothing is writing to it.",
                action="fix_input",
            )
        return chunk

    def sha256(self) -> str:
        """Reads the whole file, and goes back to its start."""
        hashed = hashlib.sha256()
        while chunk := self.read(TRANSFER_CHUNK):
            hashed.update(chunk)
        self.seek(0)
        return hashed.hexdigest()

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def tell(self) -> int:
        return self._file.tell()

    def close(self) -> None:
        self._file.close()

    def _current_version(self) -> object:
        if isinstance(self._file, io.BytesIO):
            return None
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns


class AsyncSource(Source):
    """A source for an `AsyncClient`, which takes anything iterable for a blocking body."""

    __iter__ = None  # type: ignore[assignment]

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while chunk := await ASYNC.in_thread(partial(self.read, TRANSFER_CHUNK)):
            yield chunk


def open_source(file: object, kind: type[Source]) -> Source:
    """Raises, and names the cause, unless Sume could take the file."""
    if isinstance(file, bytes | bytearray | memoryview):
        _check_size("The content", memoryview(file).nbytes)
        return kind(io.BytesIO(file), "The content")
    if isinstance(file, str) and file.lstrip().lower().startswith(("http://", "https://", "data:")):
        raise ValueError("upload() takes a path or bytes. A link can go in a submit as it is.")
    if not isinstance(file, str | os.PathLike):
        raise TypeError(f"upload() takes a path or bytes, not {type(file).__name__}.")
    path = Path(file).expanduser()
    _require_plain_file(path)
    name = printable(repr(str(path)))
    _check_size(name, path.stat().st_size)
    return kind(path.open("rb"), name, path)


def _require_plain_file(path: Path) -> None:
    """A pipe cannot be read twice, and a device must never be replaced."""
    mode = path.stat().st_mode
    if stat.S_ISDIR(mode):
        raise IsADirectoryError(errno.EISDIR, "Expected a file, not a folder", str(path))
    if not stat.S_ISREG(mode):
        raise OSError(errno.EINVAL, "Expected a file, not a pipe or a device", str(path))


def _check_size(name: str, size: int) -> None:
    if size == 0:
        raise ValueError(f"{name} is empty, so there is nothing to upload.")
    if size > MOST_UPLOADED:
        raise ValueError(f"{name} has {size:,} bytes, and Sume takes {MOST_UPLOADED:,} (2 GiB).")


class Draft:
    """The unfinished file of a download.

    Its methods block. Any thread may `discard` it while another is in one of them.
    """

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
            _require_plain_file(self._destination)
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


def remove_abandoned_draft(destination: Path) -> None:
    """For a download that needs no draft of its own."""
    with suppress(OSError):
        _remove_if_abandoned(_draft_path(destination.resolve(), 0))


def _draft_path(destination: Path, number: int) -> Path:
    stem = digest(destination.name)[:16]  # the name itself may leave no room for more
    return destination.with_name(f".{stem}-{number}.part")


def _create_beside(destination: Path) -> tuple[Path, BinaryIO]:
    numbers = itertools.count()
    while True:
        path = _draft_path(destination, next(numbers))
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
