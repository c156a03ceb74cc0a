"""The file that an upload reads, and the checks on a path that is read or written."""

import errno
import io
import os
import stat
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from .._errors.kinds import SumeError
from .._redaction.text import printable
from .content_types import HEAD_BYTES, content_type_of

FilePath = str | os.PathLike[str]

MOST_UPLOADED = 2 * 1024**3  # bytes; Sume's limit


class Source:
    """The bytes of an upload, as a file that can be read again for each attempt."""

    def __init__(self, file: BinaryIO, name: str, path: Path | None = None) -> None:
        self.lasting_path = _lasting(path) if path else ""
        self._file = file
        self._name = name
        self.size = file.seek(0, os.SEEK_END)
        self._version = self._current_version()
        file.seek(0)
        self.detected_type = content_type_of(file.read(HEAD_BYTES), path.suffix if path else "")
        self.content_type = self.detected_type  # unless the caller gives one
        file.seek(0)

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


def open_source(file: object) -> Source:
    """Raises, and names the cause, unless Sume could take the file."""
    if isinstance(file, bytes | bytearray | memoryview):
        _check_size("The content", memoryview(file).nbytes)
        return Source(io.BytesIO(file), "The content")
    if isinstance(file, str) and file.lstrip().lower().startswith(("http://", "https://", "data:")):
        raise ValueError("upload() takes a path or bytes. A link can go in a submit as it is.")
    if not isinstance(file, str | os.PathLike):
        raise TypeError(f"upload() takes a path or bytes, not {type(file).__name__}.")
    path = Path(file).expanduser()
    require_plain_file(path)
    name = printable(repr(str(path)))
    _check_size(name, path.stat().st_size)
    return Source(path.open("rb"), name, path)


def require_plain_file(path: Path) -> None:
    """A pipe cannot be read twice, and a device must never be replaced."""
    mode = path.stat().st_mode
    if stat.S_ISDIR(mode):
        raise IsADirectoryError(errno.EISDIR, "Expected a file, not a folder", str(path))
    if not stat.S_ISREG(mode):
        raise OSError(errno.EINVAL, "Expected a file, not a pipe or a device", str(path))


def _lasting(path: Path) -> str:
    """The path, less any file or folder that `tempfile` made, whose name is new each time.

    Those are told from the program's own names in the temporary folder by being private.
    """
    with suppress(OSError, ValueError):  # there is no such folder, or the file is not in it
        folder = Path(tempfile.gettempdir())
        first, *rest = path.relative_to(folder).parts
        if os.name == "nt" or not (folder / first).stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO):
            return "/".join(rest)
    return str(path)


def _check_size(name: str, size: int) -> None:
    if size == 0:
        raise ValueError(f"{name} is empty, so there is nothing to upload.")
    if size > MOST_UPLOADED:
        raise ValueError(f"{name} has {size:,} bytes, and Sume takes {MOST_UPLOADED:,} (2 GiB).")
