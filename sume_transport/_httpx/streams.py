"""Bodies: holding them up to a limit, sending them again, and passing on the rest."""

import hashlib
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from .errors import scrub

MOST_HELD = 32 * 1024 * 1024  # bytes of a request or a reply, before and after decompression
_DECODE_SLICE = 1024  # small, so that a compression bomb is noticed before it has gone off


class Held:
    """The start of a stream."""

    def __init__(self) -> None:
        self._chunks: list[bytes] = []
        self._size = 0
        self.whole = True

    @property
    def content(self) -> bytes:
        return b"".join(self._chunks)

    def fill(self, chunks: Iterator[bytes]) -> "Held":
        for chunk in chunks:
            if not self._add(chunk):
                break
        return self

    async def fill_async(self, chunks: AsyncIterator[bytes]) -> "Held":
        async for chunk in chunks:
            if not self._add(chunk):
                break
        return self

    def _add(self, chunk: bytes) -> bool:
        self._chunks.append(chunk)
        self._size += len(chunk)
        self.whole = self._size <= MOST_HELD
        return self.whole


def decoded(library: Any, raw: bytes, encoding: str | None) -> bytes:
    """A copy for us to inspect, or nothing. The caller's response is decoded by httpx as ever."""
    if not encoding:
        return raw
    slices = (raw[at : at + _DECODE_SLICE] for at in range(0, len(raw), _DECODE_SLICE))
    copy = library.Response(200, headers={"content-encoding": encoding}, content=slices)
    try:
        held = Held().fill(copy.iter_bytes())
    except library.DecodingError:
        return b""
    return held.content if held.whole else b""


def rewinder(library: Any, stream: Any) -> Callable[[], object] | None:
    """How to make a request's stream yield the same bytes again, or None if it cannot."""
    source = getattr(stream, "_stream", None)
    if isinstance(stream, library.ByteStream) or isinstance(source, list | tuple):
        return lambda: None
    if fields := getattr(stream, "fields", None):  # multipart, which rewinds its own files
        files = (getattr(field, "file", b"") for field in fields)
        again = all(isinstance(file, str | bytes) or _seekable(file) for file in files)
        return (lambda: None) if again else None
    if source is None or not _seekable(source):
        return None
    start = source.tell()

    def rewind() -> None:
        source.seek(start)
        stream._is_stream_consumed = False

    return rewind


def _seekable(file: Any) -> bool:
    return hasattr(file, "read") and hasattr(file, "seekable") and file.seekable() is True


class _Hashing:
    """An upload's stream, hashed as it goes by. `sha256` is set once all of it has."""

    def __init__(self, source: Any) -> None:
        self.sha256: str | None = None
        self._source = source

    def __iter__(self) -> Iterator[bytes]:
        hashed = hashlib.sha256()
        for chunk in self._source:
            hashed.update(chunk)
            yield chunk
        self.sha256 = hashed.hexdigest()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        hashed = hashlib.sha256()
        async for chunk in self._source:
            hashed.update(chunk)
            yield chunk
        self.sha256 = hashed.hexdigest()


@cache
def hashing_type(library: Any) -> type[_Hashing]:
    return type("Hashing", (_Hashing, library.SyncByteStream, library.AsyncByteStream), {})


@contextmanager
def _scrubbing(library: Any) -> Iterator[None]:
    try:
        yield
    except library.HTTPError as error:
        scrub(error)
        raise


class _Rest:
    """What was held, and then the remainder of its stream. It can be read once."""

    library: Any

    def __init__(self, held: bytes, chunks: Any, source: Any) -> None:
        self._parts = [(held, chunks)]
        self._source = source

    def __iter__(self) -> Iterator[bytes]:
        held, chunks = self._take()
        with _scrubbing(self.library):
            if held:
                yield held
            yield from chunks

    async def __aiter__(self) -> AsyncIterator[bytes]:
        held, chunks = self._take()
        with _scrubbing(self.library):
            if held:
                yield held
            async for chunk in chunks:
                yield chunk

    def close(self) -> None:
        self._source.close()

    async def aclose(self) -> None:
        await self._source.aclose()

    def _take(self) -> tuple[bytes, Any]:
        if not self._parts:
            raise self.library.StreamConsumed
        return self._parts.pop()


@cache
def rest_type(library: Any) -> type[_Rest]:
    bases = (_Rest, library.SyncByteStream, library.AsyncByteStream)
    return type("Rest", bases, {"library": library})
