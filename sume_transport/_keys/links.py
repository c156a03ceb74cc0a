"""Finding the links in a body, and the notes that say what each one holds.

    link-<digest of the link>        an `Upload`: the id of its content's note, and its source
    asset-<digest of the asset id>   the same, until Sume has given the asset a link
    content-<digest of a URL>        the SHA-256 of the bytes that were last stored there

A link points to its content because the two are learned apart, perhaps by two processes.
"""

import json
import re
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import unquote_plus

from .identity import digest

# As JSON, a multipart field or prose writes one, and as a form does.
_LINK = re.compile(
    rb"""https?://(?:[^\s"'<>\\]|\\u[0-9a-f]{4})++|https?%3A%2F%2F[^\s&+"]++""",
)
_PUNCTUATION = b".,;:!?)]}"  # that ends a sentence, and not a link


class Upload(NamedTuple):
    content_note: str
    source: str  # a digest of the request that began it, which has the file's name if any has

    def __str__(self) -> str:
        return f"{self.content_note} {self.source}"

    @classmethod
    def parse(cls, text: str) -> "Upload":
        content_note, _, source = text.partition(" ")
        return cls(content_note, source)


def find(content: bytes) -> dict[str, str]:
    """The links in a body, by the id of each one's note."""
    links = {_read(written.rstrip(_PUNCTUATION)) for written in set(_LINK.findall(content))}
    return {link_note(link): link for link in links}


def with_hashes(content: bytes, hashes: Mapping[str, str]) -> bytes:
    """The body, with each link whose bytes are known standing for their hash."""

    def stand_in(match: re.Match[bytes]) -> bytes:
        written = match[0].rstrip(_PUNCTUATION)
        sha256 = hashes.get(_read(written))
        return b"\0%b%b" % (sha256.encode(), match[0][len(written) :]) if sha256 else match[0]

    return _LINK.sub(stand_in, content) if hashes else content


def link_note(link: str) -> str:
    return "link-" + digest(link)


def asset_note(asset_id: str) -> str:
    return "asset-" + digest(asset_id)


def content_note(url: str) -> str:
    return "content-" + digest(url)


def _read(written: bytes) -> str:
    text = written.decode(errors="replace")
    if "://" not in text:
        return unquote_plus(text)
    return json.loads(f'"{text}"', strict=False) if "\\" in text else text
