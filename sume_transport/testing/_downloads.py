"""The sandbox's media host: artifacts and assets, whole or by range."""

import re

from ._content import Generated, Part
from ._knobs import Knobs
from ._shapes import MEDIA_TYPES, Answer, storage_error
from ._traffic import Request
from ._uploads import Uploads

_ONE_RANGE = re.compile(r"bytes=([0-9]{0,18})-([0-9]{0,18})")


def download(request: Request, uploads: Uploads, knobs: Knobs) -> Answer:
    folder, name = request.path.split("/")[1:3]
    if folder == "artifacts":
        extension = request.path.rpartition(".")[2]
        content_type = MEDIA_TYPES.get(extension, "application/octet-stream")
        artifact = Generated(name, knobs.media_bytes)
        return _serve(request, artifact, content_type, artifact.version, knobs)

    upload = uploads.published(name)
    if upload is None:
        return storage_error(404, "NoSuchKey", "This link has no upload, or has expired.")
    content = uploads.content(name)
    if content is None:
        return storage_error(410, "Gone", "The sandbox keeps only small and recent uploads.")
    return _serve(request, content, upload.content_type, upload.sha256, knobs)


def _serve(
    request: Request, file: bytes | Generated, content_type: str, version: str, knobs: Knobs
) -> Answer:
    size, etag = len(file), f'"{version}"'
    headers = {"content-type": content_type, "etag": etag}
    span = None
    if knobs.readings.serves_ranges:
        headers["accept-ranges"] = "bytes"
        if request.headers.get("if-range", etag) == etag:
            span = _span(request.headers.get("range", ""), size)
    if span is None:
        return Answer(200, Part(file, range(size)), headers)
    if not span:
        return Answer(416, b"", {"content-range": f"bytes */{size}"})
    headers["content-range"] = f"bytes {span[0]}-{span[-1]}/{size}"
    return Answer(206, Part(file, span), headers)


def _span(header: str, size: int) -> range | None:
    """What a Range header asks for. None where a server ignores it: absent, malformed, several."""
    match = _ONE_RANGE.fullmatch(header)
    first, last = match.groups() if match else ("", "")
    if first and last:
        return range(size)[int(first) : int(last) + 1] if int(first) <= int(last) else None
    if first:
        return range(int(first), size)
    if last:
        return range(max(0, size - int(last)), size)
    return None
