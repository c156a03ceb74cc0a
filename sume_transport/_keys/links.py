"""Finding the links in a body, and the notes that say what each one holds.

    link-<digest of the link>        an `Upload`: the id of its content's note, and its source
    asset-<digest of the asset id>   the same, until Sume has given the asset a link
    content-<digest of a URL>        the SHA-256 of the bytes that were last stored there

A link points to its content because the two are learned apart, perhaps by two processes.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import quote, unquote_to_bytes

from .identity import digest

# It ends where prose or markup may begin. A link with more to it is known by this much, and the
# rest of it stays in the body as text.
_LINK = re.compile(rb"https?://[\w.~:/%@=-]+(?:\?[\w.~:/%@=&+-]+)?(?<![.:])")
_ESCAPED = re.compile(rb"https?%3A%2F%2F[\w.~%-]+")  # in a form: a link, and what follows it
_TEMPORARY_NAME = re.compile(r"(.*[/\\])?tmp[a-z0-9_]{8}(\.\w+)?")  # as `tempfile` makes them


class Upload(NamedTuple):
    content_note: str
    source: str  # a digest of the file's name

    def __str__(self) -> str:
        return f"{self.content_note} {self.source}"

    @classmethod
    def parse(cls, text: str) -> "Upload":
        content_note, _, source = text.partition(" ")
        return cls(content_note, source)


def source(filename: str) -> str:
    """What tells one copy of a file from another. A name that is new each time does not."""
    return digest("" if _TEMPORARY_NAME.fullmatch(filename) else filename)


def find(content: bytes) -> dict[str, str]:
    """The links in a body, by the id of each one's note."""
    texts = [content, *map(unquote_to_bytes, _ESCAPED.findall(content))]
    links = {link.decode() for text in texts for link in _LINK.findall(text)}
    return {link_note(link): link for link in links}


def with_hashes(content: bytes, hashes: Mapping[str, str]) -> bytes:
    """The body, with each link whose bytes are known standing for their hash."""

    def stand_in(link: re.Match[bytes]) -> bytes:
        sha256 = hashes.get(link[0].decode())
        return b"\0" + sha256.encode() if sha256 else link[0]

    def stand_in_escaped(escaped: re.Match[bytes]) -> bytes:
        text = _LINK.sub(stand_in, unquote_to_bytes(escaped[0]))
        return quote(text, safe="\0").encode()

    return _LINK.sub(stand_in, _ESCAPED.sub(stand_in_escaped, content)) if hashes else content


def link_note(link: str) -> str:
    as_found = _LINK.match(link.encode(errors="replace"))
    return "link-" + digest(as_found[0] if as_found else link)


def asset_note(asset_id: str) -> str:
    return "asset-" + digest(asset_id)


def content_note(url: str) -> str:
    return "content-" + digest(url)
