"""An upload's source, in the shapes that client libraries stream and that our transport rewinds."""

import os
from collections.abc import AsyncIterator, Iterator
from functools import partial

from .._flow import event_loops
from .files import Source

CHUNK_BYTES = 256 * 1024


class _File:
    def __init__(self, source: Source) -> None:
        self._source = source

    def __len__(self) -> int:
        return self._source.size

    def read(self, most: int = -1) -> bytes:
        return self._source.read(most)

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._source.seek(offset, whence)

    def tell(self) -> int:
        return self._source.tell()


class Body(_File):
    def __iter__(self) -> Iterator[bytes]:
        return iter(partial(self.read, CHUNK_BYTES), b"")


class AsyncBody(_File):
    """It has no `__iter__`, for httpx would then take it for a blocking body."""

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while chunk := await event_loops.in_thread(partial(self.read, CHUNK_BYTES)):
            yield chunk
