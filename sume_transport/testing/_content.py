"""Files of any size in bounded memory: those that the sandbox makes up, and those that it gets."""

import functools
import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

_MOST_KEPT_BYTES = 16 << 20  # of one upload
_MOST_HASHED_BYTES = 1 << 20  # a larger artifact has no checksum, which would hold up its job
_PERIOD = 65_521  # a prime, so that a file resumed at the wrong offset comes out wrong


@dataclass(frozen=True, slots=True)
class Generated:
    """An artifact's bytes, which follow from its id and size. It slices as `bytes` does."""

    artifact_id: str
    size: int

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, part: slice) -> bytes:
        start, stop, _ = part.indices(self.size)
        offset = start % _PERIOD
        end = offset + stop - start
        return (_pattern(self) * (end // _PERIOD + 1))[offset:end]

    @property
    def version(self) -> str:
        """Names these bytes, whatever their size, and does not give away the id."""
        return hashlib.sha256(f"{self.artifact_id}:{self.size}".encode()).hexdigest()

    @property
    def sha256(self) -> str | None:
        return _sha256(self) if self.size <= _MOST_HASHED_BYTES else None


@dataclass(frozen=True, slots=True)
class Part:
    """A range of a file, which is read only as it is sent."""

    file: bytes | Generated
    span: range

    def __len__(self) -> int:
        return len(self.span)

    def __getitem__(self, part: slice) -> bytes:
        span = self.span[part]
        return self.file[span.start : span.stop]


class Intake:
    """An upload as it streams in: all of it is hashed, and it is kept only if it is small."""

    def __init__(self, headers: Mapping[str, str]) -> None:
        self._size = 0
        self._hash = hashlib.sha256()
        declared = headers.get("content-length", "")
        too_large = declared.isdecimal() and int(declared) > _MOST_KEPT_BYTES
        self._chunks: list[bytes] | None = None if too_large else []

    @classmethod
    def of(cls, headers: Mapping[str, str], chunks: Iterable[bytes]) -> Self:
        intake = cls(headers)
        for chunk in chunks:
            intake.write(chunk)
        return intake

    def __len__(self) -> int:
        return self._size

    def write(self, chunk: bytes) -> None:
        self._size += len(chunk)
        self._hash.update(chunk)
        if self._size > _MOST_KEPT_BYTES:
            self._chunks = None
        if self._chunks is not None:
            self._chunks.append(bytes(chunk))

    @property
    def sha256(self) -> str:
        return self._hash.hexdigest()

    @property
    def content(self) -> bytes | None:
        return None if self._chunks is None else b"".join(self._chunks)


@functools.lru_cache(32)
def _pattern(file: Generated) -> bytes:
    return hashlib.shake_128(file.version.encode()).digest(min(file.size, _PERIOD))


@functools.lru_cache(1024)  # a job is read many times
def _sha256(file: Generated) -> str:
    return hashlib.sha256(file[:]).hexdigest()
