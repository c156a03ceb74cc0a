"""The sandbox's files, of any size and in bounded memory: uploads, artifacts and downloads.

There are three ways to upload, and a presigned store is behind the first two:

    Ticket   POST /v1/files/generate-upload-url, then PUT
    Asset    POST /v1/assets/upload-url, PUT, then POST /v1/assets/{id}/complete
    Direct   POST /v1/files/upload
"""

import functools
import hashlib
import mimetypes
import re
from collections import OrderedDict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from urllib.parse import urlencode

from . import _http
from ._http import Answer, Generated, Intake, Json, Request, fields_of, storage_error
from ._state import Knobs, View

MEDIA_TYPES = {"mp4": "video/mp4", "png": "image/png", "jpg": "image/jpeg"}

_MOST_BYTES = 2 << 30
_MOST_KEPT_IN_ALL = 128 << 20  # bytes; the oldest uploads make room
_SIGNED_SECONDS = 900
_ASSET_ID = re.compile(rb"asset_[0-9a-f]{32}")
_CONTENT_TYPE = re.compile(r"[\w.+-]+/[\w.+-]+( *;[ -~]*)?", re.ASCII)
_MOST_HASHED_BYTES = 1 << 20  # a larger artifact has no checksum, which would hold up its job
_ONE_RANGE = re.compile(r"bytes=([0-9]{0,18})-([0-9]{0,18})")


# Uploads


@dataclass(frozen=True, slots=True)
class Upload:
    """An upload that succeeded. `url` is the link for a submit."""

    url: str = field(repr=False)
    content_type: str
    size: int
    sha256: str


@dataclass(slots=True)
class _Asset:
    id: str
    url: str
    content_type: str
    size: int
    expires_at: float
    signed_path: str
    signed_query: dict[str, str]
    awaits_complete: bool = False
    upload: Upload | None = None


class Uploads:
    """Every upload that has been begun, and the content of the small and recent ones."""

    def __init__(self, token: Callable[[], str]) -> None:
        self.succeeded: list[Upload] = []
        self._token = token
        self._assets: dict[str, _Asset] = {}
        self._kept: OrderedDict[str, bytes] = OrderedDict()
        self._kept_bytes = 0
        self._expired: set[str] = set()  # asset ids

    # The API

    def presign(self, request: Request, view: View, *, as_asset: bool) -> Answer:
        fields = fields_of(request.parsed())
        content_type, size = fields.get("content_type", ""), fields.get("size_bytes", 0)
        if refusal := _invalid(content_type, size):
            return refusal
        asset = self._new_asset(content_type, size, request.at, view)
        asset.awaits_complete = as_asset
        put: Json = {
            "url": f"{view.storage}{asset.signed_path}?{urlencode(asset.signed_query)}",
            "method": "PUT",
            "headers": {"Content-Type": content_type},
        }
        expiry = {"expires_at": _http.timestamp(view.epoch + asset.expires_at)}
        if as_asset:
            pending = {"id": asset.id, "status": "pending", "url": None}
            return Answer(201, {"data": {"asset": pending, "upload": put | expiry}})
        ticket = {f"upload_{name}": value for name, value in put.items()}
        return Answer(201, {"data": _file(asset) | ticket | expiry})

    def complete(self, asset_id: str, request: Request) -> Answer:
        asset = self._assets.get(asset_id)
        if asset is None:
            return _http.error("not_found")
        if asset.upload is None:
            return _http.error("asset_not_uploaded")
        if fields_of(request.parsed()).get("size_bytes") != asset.size:
            return _http.invalid("size_bytes", f"Expected {asset.size}, as was uploaded.")
        asset.awaits_complete = False
        return _http.ok({"asset": {"id": asset.id, "status": "ready", "url": asset.url}})

    def direct(self, request: Request, intake: Intake, view: View) -> Answer:
        content_type = request.headers.get("content-type", "")
        if refusal := _invalid(content_type, request.size):
            return refusal
        asset = self._new_asset(content_type, request.size, request.at, view)
        self._store(asset, intake)
        return _http.ok(_file(asset))

    # The store

    def put(self, request: Request, intake: Intake) -> Answer:
        if request.headers.keys() & {"authorization", "x-api-key"}:
            return storage_error(400, "InvalidArgument", "A presigned URL takes no credential.")
        asset = self._assets.get(request.path.removeprefix("/uploads/").partition("/")[0])
        if not asset or (request.path, request.query) != (asset.signed_path, asset.signed_query):
            return storage_error(403, "SignatureDoesNotMatch", "This URL was not signed.")
        if request.at > asset.expires_at:
            return storage_error(403, "ExpiredRequest", "This URL has expired.")
        if "content-length" not in request.headers:
            return storage_error(411, "MissingContentLength", "Send a Content-Length.")
        if request.size != asset.size:
            return storage_error(403, "SignatureDoesNotMatch", "Another size was signed.")
        if request.headers.get("content-type") != asset.content_type:
            return storage_error(403, "SignatureDoesNotMatch", "Another Content-Type was signed.")
        self._store(asset, intake)
        return Answer(200, b"")

    def published(self, asset_id: str) -> Upload | None:
        asset = self._assets.get(asset_id)
        if asset is None or asset.awaits_complete or asset_id in self._expired:
            return None
        return asset.upload

    def expire(self, links: Collection[str]) -> None:
        """These links, or with none, every link that has been uploaded to."""
        uploaded = {asset.url: asset.id for asset in self._assets.values() if asset.upload}
        self._expired.update([uploaded[link] for link in links or uploaded])

    def has_expired_link(self, request: Request) -> bool:
        """It looks for the asset's id, which is the same however the body encodes the link."""
        return any(found.decode() in self._expired for found in _ASSET_ID.findall(request.body))

    def content(self, asset_id: str) -> bytes | None:
        return self._kept.get(asset_id)

    def _new_asset(self, content_type: str, size: int, now: float, view: View) -> _Asset:
        asset_id = f"asset_{self._token()}"
        extension = mimetypes.guess_extension(content_type.partition(";")[0]) or ".bin"
        place = f"{asset_id}/source{extension}"
        asset = self._assets[asset_id] = _Asset(
            id=asset_id,
            url=f"{view.media}/assets/{place}",
            content_type=content_type,
            size=size,
            expires_at=now + _SIGNED_SECONDS,
            signed_path=f"/uploads/{place}",
            signed_query={
                "X-Amz-Algorithm": "AWS4-HMAC-SHA256",
                "X-Amz-Expires": str(_SIGNED_SECONDS),
                "X-Amz-Signature": self._token() + self._token(),
            },
        )
        return asset

    def _store(self, asset: _Asset, intake: Intake) -> None:
        asset.upload = Upload(asset.url, asset.content_type, asset.size, intake.sha256)
        self.succeeded.append(asset.upload)
        content = intake.content
        if content is None:
            return
        self._kept_bytes += len(content) - len(self._kept.pop(asset.id, b""))
        self._kept[asset.id] = content
        while self._kept_bytes > _MOST_KEPT_IN_ALL:
            _, oldest = self._kept.popitem(last=False)
            self._kept_bytes -= len(oldest)


def _file(asset: _Asset) -> Json:
    return {"asset_id": asset.id, "public_url": asset.url, "content_type": asset.content_type}


def _invalid(content_type: object, size: object) -> Answer | None:
    if not isinstance(content_type, str) or not _CONTENT_TYPE.fullmatch(content_type):
        return _http.invalid("content_type", "Expected a content type, such as image/png.")
    if type(size) is not int or not 1 <= size <= _MOST_BYTES:
        return _http.invalid("size_bytes", "Expected a size from 1 byte to 2 GiB.")
    return None


# Artifacts


def _artifact_file(artifact_id: str, size: int) -> Generated:
    # The seed is also the file's ETag, so it must not give away the id.
    seed = hashlib.sha256(f"{artifact_id}:{size}".encode()).hexdigest()
    return Generated(seed, size, range(size))


@functools.lru_cache(1024)  # a job is read many times
def artifact_checksum(artifact_id: str, size: int) -> str | None:
    if size > _MOST_HASHED_BYTES:
        return None
    return hashlib.sha256(bytes(_artifact_file(artifact_id, size))).hexdigest()


# Downloads


def download(request: Request, uploads: Uploads, knobs: Knobs) -> Answer:
    folder, name = request.path.split("/")[1:3]
    if folder == "artifacts":
        extension = request.path.rpartition(".")[2]
        content_type = MEDIA_TYPES.get(extension, "application/octet-stream")
        artifact = _artifact_file(name, knobs.media_bytes)
        return _serve(request, artifact, content_type, artifact.seed, knobs)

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
        return Answer(200, file, headers)
    if not span:
        return Answer(416, b"", {"content-range": f"bytes */{size}"})
    headers["content-range"] = f"bytes {span[0]}-{span[-1]}/{size}"
    return Answer(206, file[span.start : span.stop], headers)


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
