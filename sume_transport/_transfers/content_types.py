"""The content type of a file that is to be uploaded."""

import mimetypes
import re

HEAD_BYTES = 16  # enough for any signature below
UNKNOWN = "application/octet-stream"

# These outrank the name: a picture that was saved from a browser often has the wrong ending.
_FORMATS = {
    rb"\x89PNG\r\n": "image/png",
    rb"\xff\xd8\xff": "image/jpeg",
    rb"GIF8[79]a": "image/gif",
    rb"RIFF....WEBP": "image/webp",
    rb"....ftypavi[fs]": "image/avif",
    rb"....ftyphei[cx]": "image/heic",
    rb"RIFF....WAVE": "audio/wav",
    rb"fLaC": "audio/flac",
    rb"....ftypM4A ": "audio/mp4",
    rb"....ftypqt  ": "video/quicktime",
}
# These may hold more than one kind of media, so a name knows better.
_CONTAINERS = {
    rb"....ftyp": "video/mp4",
    rb"\x1a\x45\xdf\xa3": "video/webm",
    rb"OggS": "audio/ogg",
    rb"ID3|\xff[\xf2\xf3\xfa\xfb]": "audio/mpeg",
}


def content_type_of(head: bytes, suffix: str) -> str:
    """`head` is the file's first bytes, and `suffix` the end of its name, such as ".png"."""
    by_name, _encoding = mimetypes.guess_type(f"file{suffix}")
    if by_name == UNKNOWN:
        by_name = None
    return _match(_FORMATS, head) or by_name or _match(_CONTAINERS, head) or UNKNOWN


def _match(signatures: dict[bytes, str], head: bytes) -> str | None:
    for signature, content_type in signatures.items():
        if re.match(signature, head, re.DOTALL):
            return content_type
    return None
