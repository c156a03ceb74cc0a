"""For requests and urllib, which send bytes, files or iterables, and give a reply as a file."""

import io
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain
from typing import Any

from .._calls.call import Target
from .admission import Changes
from .bodies import Hashing, rewinder
from .wire import Wire

CHUNK = 64 * 1024  # bytes
PROTOCOLS = {10: "1.0", 11: "1.1", 20: "2"}  # by http.client's numbers


class FileWire(Wire):
    """The body is kept here, since neither library can send a used-up one again."""

    def __init__(
        self,
        request: Any,
        body: Any,
        target: Target,
        changes: Changes,
        extensions: Mapping[str, Any],
    ) -> None:
        self._content = _as_bytes(body)
        super().__init__(request, target, changes, rewinder(self._content), extensions)

    def _request_chunks(self) -> Iterator[bytes]:
        content = self._content
        if content is None or isinstance(content, bytes):
            return iter([content or b""])
        return map(_as_bytes, _read(content) if hasattr(content, "read") else content)

    def _replace_body(self, content: bytes, rest: Any) -> bool:
        if self._content is None or isinstance(self._content, bytes):
            return True
        self._content = content if rest is None else chain([content], rest)
        return rest is None

    def _content_to_send(self) -> Any:
        if not self._is_upload or self._content is None:
            return self._content
        if isinstance(self._content, bytes):
            self._upload = Hashing(self._content)
            return self._content
        self._upload = Hashing(self._request_chunks())
        return self._upload


class Remainder(io.RawIOBase):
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


def as_file(held: bytes, rest: Iterator[bytes] | None, close: Callable[[], object]) -> Any:
    return io.BufferedReader(io.BytesIO(held) if rest is None else Remainder(held, rest, close))


def changed(headers: Iterable[tuple[str, Any]], changes: Changes) -> dict[str, Any]:
    kept = {name: value for name, value in headers if name.lower() not in changes}
    return kept | {name: value for name, value in changes.items() if value is not None}


def _read(file: Any) -> Iterator[Any]:
    read = partial(file.read, CHUNK)
    while chunk := read():
        yield chunk


def _as_bytes(content: Any) -> Any:
    if isinstance(content, str):
        return content.encode()
    return bytes(content) if isinstance(content, bytearray | memoryview) else content
