"""Bodies: holding, inspecting, hashing and rewinding them.

We read a reply before its caller does, so a huge or endless one must not cost more with us than
without. Each step here has a limit, and a body that passes it is handed on uninspected.
"""

import hashlib
import io
import re
import time
import zlib
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from inspect import iscoroutinefunction
from typing import Any

from .._io import Overdue
from .._sume.routes import Route

Chunks = Iterator[bytes] | AsyncIterator[bytes]
Rewind = Callable[[], object]

CHUNK = 64 * 1024  # bytes that are read at a time
TRANSFER_CHUNK = 256 * 1024  # likewise, by `upload` and `download`
MOST_HELD = 32 * 1024 * 1024  # bytes of a request or a reply, before and after decompression
MOST_VALUES = 200_000  # in a reply's JSON; a full page of jobs has a few thousand

# What makes a reply of Sume's large is media in base64, which barely compresses.
_ANY_EXPANSION = 4 * 1024 * 1024  # bytes, up to which a reply may have shrunk by any factor
_MOST_EXPANSION = 20  # times, past that
_MOST_CODINGS = 3
_ZLIB_CODINGS = ("gzip", "x-gzip", "deflate")
_LIVE_TYPES = ("text/event-stream", "application/x-ndjson", "application/jsonl")
_NOT_BEFORE_A_VALUE = bytes(range(256)).translate(None, b",{[")
_STRONG_ETAG = re.compile(r'"[!#-~]*"')


class Damaged(Exception):
    """A body is not in the coding that its header names."""


class Held:
    """The start of a stream. Adding to it raises `Overdue` once `deadline` has passed."""

    __slots__ = ("_chunks", "_deadline", "_size")

    def __init__(self, deadline: float | None = None) -> None:
        self._chunks: list[bytes] = []
        self._size = 0
        self._deadline = deadline

    @property
    def content(self) -> bytes:
        return b"".join(self._chunks)

    def add(self, chunk: bytes) -> bool:
        """Returns False once it holds too much."""
        if self._deadline and time.monotonic() > self._deadline:
            raise Overdue
        self._chunks.append(chunk)
        self._size += len(chunk)
        return self._size <= MOST_HELD


async def feed(chunks: Any, take: Callable[[bytes], bool]) -> bool:
    """Give `take` each chunk, sync or async, until it says False. Returns whether it took all."""
    if not hasattr(chunks, "__anext__"):
        return all(map(take, chunks))
    async for chunk in chunks:
        if not take(chunk):
            return False
    return True


def strong_etag(headers: Mapping[str, str]) -> str | None:
    """Only a strong ETag promises the same bytes. A weak one begins with W/."""
    etag = _STRONG_ETAG.fullmatch(headers.get("etag", ""))
    return etag[0] if etag else None


def is_inspected(route: Route, status: int, headers: Mapping[str, str]) -> bool:
    """Whether a reply is read inside its attempt. Any other is passed on as it comes."""
    if status >= 400:
        return True
    content_type = headers.get("content-type", "").lower()
    if route.transfer or content_type.startswith(_LIVE_TYPES):
        return False
    return route.name != "read" or "json" in content_type  # some of Sume's routes may serve files


def readable_codings(accepted: str) -> str | None:
    """An Accept-Encoding without the codings that we cannot bound, or None if it has none."""
    offers = [offer.strip() for offer in accepted.split(",")]
    kept = [offer for offer in offers if not offer.lower().startswith(("br", "zstd", "*"))]
    return None if kept == offers else ", ".join(kept) or "identity"


def inspectable(raw: bytes, content_encoding: str) -> bytes | None:
    """A decoded copy of a reply, or None if it is larger than any of Sume's. Raises `Damaged`."""
    content = _decoded(raw, content_encoding) if content_encoding and raw else raw
    if content is None or len(content) <= MOST_VALUES:
        return content
    # Parsed, each value takes up to a hundred times the space of its text.
    values = len(content.translate(None, _NOT_BEFORE_A_VALUE))
    return content if values <= MOST_VALUES else None


def _decoded(raw: bytes, content_encoding: str) -> bytes | None:
    most = min(max(_ANY_EXPANSION, _MOST_EXPANSION * len(raw)), MOST_HELD)
    codings = [name.strip() for name in content_encoding.lower().split(",")]
    if len(codings) > _MOST_CODINGS or "br" in codings or "zstd" in codings:
        return None
    content = raw
    for coding in reversed(codings):
        if coding in _ZLIB_CODINGS:  # the libraries ignore a name that they do not know
            content = _inflate(content, coding, most + 1)
        if len(content) > most:
            return None
    return content


def _inflate(packed: bytes, coding: str, most: int) -> bytes:
    # "deflate" comes with zlib's wrapper or without it.
    windows = (zlib.MAX_WBITS, -zlib.MAX_WBITS) if coding == "deflate" else (zlib.MAX_WBITS | 16,)
    for window in windows:
        inflater = zlib.decompressobj(window)
        try:
            content = inflater.decompress(packed, most)
        except zlib.error:
            continue
        if inflater.eof or len(content) == most:
            return content
    raise Damaged


class Hashing:
    """An upload's stream, hashed as it goes by. `sha256` is set once all of it has."""

    def __init__(self, source: Any) -> None:
        self.sha256: str | None = None
        self._source = source
        if isinstance(source, bytes):  # which is sent as it is
            self.sha256 = hashlib.sha256(source).hexdigest()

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


def rewinder(source: Any) -> Rewind | None:
    """How to make a body give the same bytes again, or None if it cannot."""
    if isinstance(source, bytes | list | tuple) or source is None:
        return nothing_to_rewind
    if not is_seekable(source):
        return None
    start = source.tell()
    return lambda: source.seek(start)


def nothing_to_rewind() -> None:
    pass


def is_seekable(file: Any) -> bool:
    if iscoroutinefunction(getattr(file, "seek", None)):  # a rewind awaits nothing
        return False
    return hasattr(file, "read") and hasattr(file, "seekable") and file.seekable() is True


def as_file(held: bytes, rest: Iterator[bytes] | None, close: Callable[[], object]) -> Any:
    """For requests and urllib, which read a reply's body from a file."""
    return io.BufferedReader(io.BytesIO(held) if rest is None else _Remainder(held, rest, close))


class _Remainder(io.RawIOBase):
    """What was held of a reply, and then the rest of it, as a file."""

    def __init__(self, held: bytes, rest: Iterator[bytes], close: Callable[[], object]) -> None:
        self._chunk = memoryview(held)
        self._rest = rest
        self._close = close

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        chunk = self._chunk or memoryview(next(self._rest, b""))
        size = min(len(buffer), len(chunk))
        buffer[:size], self._chunk = chunk[:size], chunk[size:]
        return size

    def close(self) -> None:
        self._close()
        super().close()
