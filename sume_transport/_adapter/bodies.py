"""Bodies: holding, inspecting and hashing them, each within a limit."""

import hashlib
import json
import time
import zlib
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from http import HTTPStatus
from inspect import iscoroutinefunction
from typing import Any

from .._sume.replies import Reply
from .._sume.routes import Route
from .deadlines import Overdue

MOST_HELD = 32 * 1024 * 1024  # bytes of a request or a reply, before and after decompression
MOST_VALUES = 200_000  # in a reply's JSON; a full page of jobs has a few thousand

# What makes a reply of Sume's large is media in base64, which barely compresses.
_ANY_EXPANSION = 4 * 1024 * 1024  # bytes, up to which a reply may have shrunk by any factor
_MOST_EXPANSION = 20  # times, past that
_MOST_CODINGS = 3
_ZLIB_CODINGS = ("gzip", "x-gzip", "deflate")
_LIVE_TYPES = ("text/event-stream", "application/x-ndjson", "application/jsonl")


class Damaged(Exception):
    """A body is not in the coding that its header names."""


class Held:
    """The start of a stream. Filling it raises `Overdue` once `deadline` has passed."""

    __slots__ = ("_chunks", "_deadline", "_size", "whole")

    def __init__(self, deadline: float | None = None) -> None:
        self._chunks: list[bytes] = []
        self._size = 0
        self._deadline = deadline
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
        if self._deadline and time.monotonic() > self._deadline:
            raise Overdue
        self._chunks.append(chunk)
        self._size += len(chunk)
        self.whole = self._size <= MOST_HELD
        return self.whole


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
    values = content.count(b",") + content.count(b"{") + content.count(b"[")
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


def spelled_out(reply: Reply) -> tuple[str, dict[str, str], bytes]:
    """The reason, headers and content of a reply that we give in Sume's place."""
    content = json.dumps(reply.body).encode()
    headers = {"content-type": "application/json", "content-length": str(len(content))}
    return HTTPStatus(reply.status).phrase, {**headers, **reply.headers}, content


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


class LimitedHash:
    def __init__(self, most_bytes: int) -> None:
        self.sha256 = hashlib.sha256()
        self._room = most_bytes

    def add(self, chunk: bytes) -> bool:
        """False once there has been too much."""
        self.sha256.update(chunk)
        self._room -= len(chunk)
        return self._room >= 0


Rewind = Callable[[], object]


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
