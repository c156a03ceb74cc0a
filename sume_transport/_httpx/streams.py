"""httpx's streams: sending one again, and passing on the rest of one."""

from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from .._adapter import bodies
from .errors import errors_of

SOURCE = "_stream"  # of an iterator's stream; httpx has no public name for it


def rewinder(library: Any, request: Any) -> bodies.Rewind | None:
    """How to make a request's stream yield the same bytes again, or None if it cannot."""
    stream = request.stream
    if isinstance(stream, library.ByteStream):
        return bodies.nothing_to_rewind
    if fields := getattr(stream, "fields", None):  # multipart, which rewinds its own files
        files = (getattr(field, "file", b"") for field in fields)
        again = all(isinstance(file, str | bytes) or bodies.is_seekable(file) for file in files)
        return bodies.nothing_to_rewind if again else None
    source = getattr(stream, SOURCE, None)
    rewind_source = None if source is None else bodies.rewinder(source)
    if rewind_source is None:
        return None

    def rewind() -> None:
        rewind_source()
        request.stream = type(stream)(source)  # the old one knows that it has been read

    return rewind


@cache
def hashing_type(library: Any) -> type[bodies.Hashing]:
    return type("Hashing", (bodies.Hashing, library.SyncByteStream, library.AsyncByteStream), {})


@contextmanager
def _scrubbing(library: Any) -> Iterator[None]:
    try:
        yield
    except library.HTTPError as error:
        errors_of(library).scrub(error)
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
