"""An upload: ask Sume for a ticket, and send the bytes where the ticket says.

Inside `replay`, the answer may be the link that the file already has. See `_calls/inputs.py`.
"""

import hashlib
import io
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from .._calls.call import served_as
from .._calls.inputs import Offer, offered, uploading
from .._clients.bodies import TRANSFER_CHUNK
from .._clients.client import Client, api_root
from .._errors import SumeError
from .._io import ASYNC
from .._keys import runs
from .._keys.identity import digest
from .._redaction.text import printable
from .._sume.replies import PLACEHOLDER_ORIGIN, as_object, as_text, parse_json
from .._sume.routes import FILE_TICKET, origin_of
from . import (
    HEAD_BYTES,
    content_type_of,
    extension_of,
    is_link,
    open_link,
    require_plain_file,
    start_trace,
)
from .download import (
    Wanted,
    fetch_to,
)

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


async def send_file(client: Client, file: object, content_type: str | None) -> str:
    """Returns the link that a submit is to name."""
    root = api_root(client.guard(client.base_url), client.base_url)
    run = runs.current()
    path = Path(file).expanduser() if isinstance(file, str | os.PathLike) else None
    skipped = run.skipped_download(path) if run and path else None
    if skipped and origin_of(skipped) == PLACEHOLDER_ORIGIN:
        return skipped  # its bytes would be new, and so would any job that is made from it
    kind = AsyncSource if client.io is ASYNC else Source
    try:
        with start_trace(client) as trace, trace.as_parent():
            if run and path and skipped:  # the file may be missing, or hold another job's result
                file = await fetch_to(client, trace, Wanted(skipped), run.stand_in_for(path))
                await client.close()
            with closing(await client.io.in_thread(partial(open_source, file, kind))) as source:
                source.path = path
                source.content_type = content_type or source.content_type
                offer = await _offer(client, source, run) if run else None
                ticket = await _ask_for_ticket(client, root, source, offer)
                if offer and offer.link:
                    return offer.link
                link, response = await _send(client, ticket, source)
                # A ticket lasts 15 minutes, which a slow attempt can use up.
                if response.status_code == 403:
                    await client.close()
                    source.seek(0)
                    ticket = await _ask_for_ticket(client, root, source, None)
                    link, response = await _send(client, ticket, source)
            if not 200 <= response.status_code < 300:
                response.raise_for_status()
                raise _no_link(f"Sume's storage answered the upload with {response.status_code}")
            return link
    finally:
        await client.close()


async def _offer(client: Client, source: Source, run: runs.Run) -> Offer:
    sha256 = await client.io.in_thread(source.sha256)
    return Offer(run, sha256, served_as(source.content_type, str(source.size)))


async def _ask_for_ticket(
    client: Client, root: str, source: Source, offer: Offer | None
) -> dict[str, Any]:
    description = {"content_type": source.content_type, "size_bytes": source.size}
    if source.path:
        # It says which copy of a file this is, and tells Sume nothing of the path.
        suffix = extension_of(source.content_type) or extension_of(source.detected_type) or ""
        description["filename"] = digest(str(source.path)) + suffix
    name_token = uploading.set(_with_folder(source.path) if source.path else None)
    offer_token = offered.set(offer)
    try:
        ticket = await client.post_json(root + FILE_TICKET, description)
    finally:
        offered.reset(offer_token)
        uploading.reset(name_token)
    ticket.raise_for_status()
    return as_object(as_object(parse_json(ticket.content)).get("data"))


async def _send(client: Client, ticket: dict[str, Any], source: Source) -> tuple[str, Any]:
    """Use a ticket. Returns the file's link, and the response of the storage."""
    link, url = as_text(ticket.get("public_url")), as_text(ticket.get("upload_url")) or ""
    if not (link and is_link(url)):
        raise _no_link("Sume's answer did not say where to upload the file")
    signed = as_object(ticket.get("upload_headers")) or {"content-type": source.content_type}
    headers = {name.lower(): str(value) for name, value in signed.items()}
    headers["content-length"] = str(source.size)
    method = as_text(ticket.get("upload_method")) or "PUT"
    return link, await open_link(client, method, url, headers, source)


def _with_folder(path: Path) -> str:
    """A bare name could be that of a file in any folder, and this one is known to be here."""
    return str(path) if len(path.parts) > 1 else f"{os.curdir}{os.sep}{path}"


def _no_link(what: str) -> SumeError:
    advice = "upload it again, which costs nothing"
    return SumeError(f"{what}. Next step, retry_later: {advice}.", action="retry_later")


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
    require_plain_file(path)
    name = printable(repr(str(path)))
    _check_size(name, path.stat().st_size)
    return kind(path.open("rb"), name, path)


def _check_size(name: str, size: int) -> None:
    if size == 0:
        raise ValueError(f"{name} is empty, so there is nothing to upload.")
    if size > MOST_UPLOADED:
        raise ValueError(f"{name} has {size:,} bytes, and Sume takes {MOST_UPLOADED:,} (2 GiB).")
