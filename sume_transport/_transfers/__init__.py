"""What `upload` and `download` share.

Their requests go through the caller's own client, so its guard retries them, traces them and hashes
what is uploaded.
"""

import errno
import mimetypes
import re
import stat
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .. import _process
from .._clients.client import Client
from .._sume import routes
from .._telemetry import Trace


def start_trace(client: Client) -> Trace:
    """Returns the one span that a whole transfer goes under."""
    telemetry = client.guard(client.base_url).telemetry
    return telemetry.start(f"{client.function}_file", _process.current().clock.monotonic)


async def open_link(
    client: Client,
    method: str,
    link: str,
    headers: Mapping[str, str],
    body: Any = None,
    *,
    as_caller: bool = False,
) -> Any:
    """Close the client's open response, and return the one to this request, with its body unread.

    A link may be any store's or CDN's. So the guard is told that its host is part of a transfer,
    and that it must retry the request and keep the link out of sight.
    """
    await client.close()
    token = routes.transferring_to.set(routes.origin_of(link))
    try:
        return await client.open(method, link, headers, body, as_caller=as_caller)
    finally:
        routes.transferring_to.reset(token)


def is_link(text: str) -> bool:
    """Whether it is an HTTP URL that can be sent as it is."""
    return text.isprintable() and routes.origin_of(text) is not None


def require_plain_file(path: Path) -> None:
    """A pipe cannot be read twice, and a device must never be replaced."""
    mode = path.stat().st_mode
    if stat.S_ISDIR(mode):
        raise IsADirectoryError(errno.EISDIR, "Expected a file, not a folder", str(path))
    if not stat.S_ISREG(mode):
        raise OSError(errno.EINVAL, "Expected a file, not a pipe or a device", str(path))


# What kind of file this is: the type to give an upload, and whether a download is the right kind
#
# The signatures are our own because the libraries for this, filetype and puremagic, miss or misname
# many of the MP4 family's brands, which phones use for pictures and sound as well as for video.


HEAD_BYTES = 512  # enough for any signature below, and to tell text from media
UNKNOWN = "application/octet-stream"
HTML = "text/html"

# An MP4-family file begins with a list of four-letter brands. Any of them may be the one that says
# what it holds, so the most specific come first here.
_BRANDS = {
    rb"avi[fs]": "image/avif",
    rb"hei[cxms]": "image/heic",
    rb"hev[cxms]": "image/heic-sequence",
    rb"mif[12]": "image/heif",
    rb"msf1": "image/heif-sequence",
    rb"crx ": "image/x-canon-cr3",
    rb"M4V.": "video/mp4",  # Apple's videos also list M4A
    rb"[MF]4[ABP] ": "audio/mp4",
    rb"qt  ": "video/quicktime",
}
# These outrank the name: a picture that was saved from a browser often has the wrong ending.
_FORMATS = {
    rb"\x89PNG\r\n": "image/png",
    rb"\xff\xd8\xff": "image/jpeg",
    rb"GIF8[79]a": "image/gif",
    rb"RIFF....WEBP": "image/webp",
    rb"BM....\0\0\0\0": "image/bmp",
    rb"(RIFF|RF64|BW64)....WAVE": "audio/wav",
    rb"FORM....AIF[FC]": "audio/aiff",
    rb"fLaC": "audio/flac",
    rb"RIFF....AVI ": "video/x-msvideo",
}
# These may hold more than one kind of media, so a name knows better.
_CONTAINERS = {
    rb"....ftyp3g2": "video/3gpp2",
    rb"....ftyp3g": "video/3gpp",
    rb"....ftyp": "video/mp4",
    rb"\x1a\x45\xdf\xa3.{,60}matroska": "video/x-matroska",
    rb"\x1a\x45\xdf\xa3": "video/webm",
    rb"OggS.{,60}(\x80theora|fishead)": "video/ogg",
    rb"OggS": "audio/ogg",
    rb"II\*\0|MM\0\*": "image/tiff",
    rb"\xff[\xf0\xf1\xf8\xf9]": "audio/aac",
    rb"ID3|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]": "audio/mpeg",
}
# The types above that `mimetypes` knows on some machines and not on others.
_EXTENSIONS = {
    "audio/aiff": ".aiff",
    "audio/flac": ".flac",
    "audio/mp4": ".m4a",
    "audio/ogg": ".oga",
    "audio/wav": ".wav",
    "image/heic-sequence": ".heics",
    "image/heif-sequence": ".heifs",
    "image/webp": ".webp",
    "image/x-canon-cr3": ".cr3",
    "video/3gpp": ".3gp",
    "video/3gpp2": ".3g2",
    "video/ogg": ".ogv",
    "video/x-matroska": ".mkv",
}

_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x1a\x1c-\x1f]")  # text has none, and media has many
_HTML_START = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype html|html|head|body|meta|script)\b", re.I)
_TEXT_TYPE = re.compile(r"text/.+|.+[/+](json|xml)|.+mpegurl")


def content_type_of(head: bytes, suffix: str) -> str:
    """`head` is the file's first bytes, and `suffix` the end of its name, such as ".png"."""
    certain = _match(_BRANDS, *_brands(head)) or _match(_FORMATS, head)
    return certain or type_by_suffix(suffix) or _match(_CONTAINERS, head) or UNKNOWN


def type_by_suffix(suffix: str) -> str | None:
    content_type, _encoding = mimetypes.guess_type(f"file{suffix}")
    if content_type in (None, UNKNOWN):
        return next((kind for kind, end in _EXTENSIONS.items() if end == suffix.lower()), None)
    return content_type


def extension_of(content_type: str) -> str | None:
    content_type = _essence(content_type)
    return _EXTENSIONS.get(content_type) or mimetypes.guess_extension(content_type)


def stand_in(expected: str, declared: str, head: bytes) -> str | None:
    """Says what a download is, if it is plainly not the file that was asked for.

    Filters, captive portals and gateways answer 200 with a page, a message or a placeholder
    picture. But servers also mislabel good files, so only bytes that are text count as text.

    `expected` is the type that was asked for, and `declared` the reply's. Either may be empty.
    """
    expected, declared = _essence(expected), _essence(declared)
    is_text = not _CONTROL_BYTE.search(head)
    is_page = _HTML_START.match(head) or declared in (HTML, "application/xhtml+xml")
    if is_text and is_page and "html" not in expected:
        return "a web page"
    if not expected.startswith(("image/", "video/", "audio/")) or _TEXT_TYPE.fullmatch(expected):
        return None
    if not head:
        return "an empty reply"
    if is_text and _TEXT_TYPE.fullmatch(declared):
        return "a text message"
    if declared.startswith("image/") and not expected.startswith("image/"):
        return "a picture"
    return None


def _essence(content_type: str) -> str:
    """Without parameters, such as a charset."""
    return content_type.partition(";")[0].strip().lower()


def _brands(head: bytes) -> list[bytes]:
    if head[4:8] != b"ftyp":
        return []
    box = head[: int.from_bytes(head[:4])]
    compatible = [box[start : start + 4] for start in range(16, len(box), 4)]
    return [head[8:12], *compatible]


def _match(signatures: dict[bytes, str], *candidates: bytes) -> str | None:
    for signature, content_type in signatures.items():
        if any(re.match(signature, candidate, re.DOTALL) for candidate in candidates):
            return content_type
    return None
