"""The links in a request's body, and what each one stands for.

A link is a poor name for an input. Sume gives each upload a new one, and a presigned link is new
each time that it is signed. So a request is known by what its links hold: an upload by the hash of
its bytes, and an input that lives elsewhere by its address without the signature.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote, unquote_to_bytes

from .identity import digest

# It ends where prose or markup may begin. A link with more to it is known by this much, and the
# rest of it stays in the body as text.
_LINK = re.compile(rb"https?://[\w.~:/%@=-]+(?:\?[\w.~:/%@=&+-]+)?(?<![.:])")
_ESCAPED = re.compile(rb"https?%3A%2F%2F[\w.~%-]+")  # in a form: a link, and what follows it
_WHOLE_LINK = re.compile(r"https?://\S+")
# Fields that hold no input, even when their value is a link and nothing more.
_NOT_AN_INPUT = re.compile("webhook|callback|^(negative_)?prompt$|^metadata$", re.IGNORECASE)

_V4_FIELDS = "algorithm credential date expires signedheaders signature security-token"

# For each scheme of signing: the parameters that show that it is in use, and all that it adds.
_SIGNATURES = [
    (set(marks.split()), set(added.split()))
    for marks, added in (
        *(
            (f"{prefix}signature", " ".join(prefix + name for name in _V4_FIELDS.split()))
            for prefix in ("x-amz-", "x-goog-", "x-tos-")  # S3 and R2, Google, TOS
        ),
        ("awsaccesskeyid signature", "awsaccesskeyid signature expires x-amz-security-token"),
        ("googleaccessid signature", "googleaccessid signature expires"),
        ("key-pair-id signature", "key-pair-id signature expires policy hash-algorithm"),
        ("ossaccesskeyid signature", "ossaccesskeyid signature expires security-token"),
        (
            "x-oss-signature",
            "x-oss-signature x-oss-signature-version x-oss-credential x-oss-date x-oss-expires"
            " x-oss-additional-headers x-oss-security-token",
        ),
        (  # Azure
            "sv sig",
            "sv sig ss srt sp se st spr sip sr si sdd ses skoid sktid skt ske sks skv saoid suoid"
            " scid",
        ),
    )
]


# Uploads


def find(content: bytes) -> dict[str, str]:
    """The links anywhere in a body, by the id that an upload's record would have."""
    texts = [content, *map(unquote_to_bytes, _ESCAPED.findall(content))]
    links = {link.decode() for text in texts for link in _LINK.findall(text)}
    return {link_id(link): link for link in links}


def with_hashes(content: bytes, hashes: Mapping[str, str]) -> bytes:
    """The body, with each link whose bytes are known standing for their hash."""

    def stand_in(link: re.Match[bytes]) -> bytes:
        sha256 = hashes.get(link[0].decode())
        return b"\0" + sha256.encode() if sha256 else link[0]

    def stand_in_escaped(escaped: re.Match[bytes]) -> bytes:
        text = _LINK.sub(stand_in, unquote_to_bytes(escaped[0]))
        return quote(text, safe="\0").encode()

    return _LINK.sub(stand_in, _ESCAPED.sub(stand_in_escaped, content)) if hashes else content


def link_id(link: str) -> str:
    as_found = _LINK.match(link.encode(errors="replace"))
    return "link-" + digest(as_found[0] if as_found else link)


def asset_id(asset: str) -> str:
    """An asset has a record under its id until Sume has given it a link."""
    return "asset-" + digest(asset)


def content_id(url: str) -> str:
    """Of the record that has the hash of the bytes that were last stored at this URL."""
    return "content-" + digest(url)


# Inputs that live elsewhere


def is_link(value: object) -> bool:
    """Whether the value is a link and nothing more, as an input is and a prompt is not."""
    return isinstance(value, str) and bool(_WHOLE_LINK.fullmatch(value))


def inputs(value: object) -> Iterator[str]:
    """The links that a JSON body gives as inputs, at any depth. A webhook's address is not one."""
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, dict):
            pending += (each for name, each in item.items() if not _NOT_AN_INPUT.search(name))
        elif isinstance(item, list):
            pending += item
        elif isinstance(item, str) and is_link(item):
            yield item


def replaced(value: Any, stand_ins: Mapping[str, str]) -> Any:
    """A copy of a JSON body in which each of these inputs has given way to its stand-in."""
    if isinstance(value, dict):
        return {name: replaced(each, stand_ins) for name, each in value.items()}
    if isinstance(value, list):
        return [replaced(each, stand_ins) for each in value]
    return stand_ins.get(value, value) if isinstance(value, str) else value


def unsigned(link: str) -> str:
    """The link without what a known scheme of signing has added to it.

    The rest of the query stays, since a token may be all that names the file.
    """
    sent, hash_mark, fragment = link.partition("#")
    address, _, query = sent.partition("?")
    parameters = [(each.partition("=")[0].lower(), each) for each in query.split("&")]
    names = {name for name, _ in parameters}
    signature = {name for marks, added in _SIGNATURES if marks <= names for name in added}
    if not signature:
        return link
    rest = "&".join(each for name, each in parameters if name not in signature)
    return address + (f"?{rest}" if rest else "") + hash_mark + fragment
