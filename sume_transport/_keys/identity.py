"""What makes two submits the same, and the ids that are derived from that.

Sume remembers the keys that are made from these digests, and journals hold them. So no derivation
here can ever change without a migration.
"""

import hashlib
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import quote, unquote_to_bytes

from .._sume.replies import as_object, parse_json

RANDOM_UUID = re.compile(r"[\da-f]{8}-?[\da-f]{4}-?4[\da-f]{3}-?[89ab][\da-f]{3}-?[\da-f]{12}")
_BOUNDARY = re.compile(r'boundary="?([^";\s]+)', re.IGNORECASE)
_SORTED = json.JSONEncoder(sort_keys=True)  # which `json.dumps` would make anew at each call


class Body(NamedTuple):
    content: bytes
    content_type: str = ""
    whole: bool = True  # False: only the start of a stream too long to hold


class Canonical(NamedTuple):
    """A body as it is hashed. Each inline file is left where it lies, and `text` has a gap."""

    text: bytes
    fields: dict[str, Any]  # the whole body, if it is a JSON object
    files: Sequence[memoryview] = ()


class Fingerprint(NamedTuple):
    """Two digests: of who sends a request, and of what it asks for."""

    credential: str
    request: str

    def __str__(self) -> str:
        return f"{self.credential}.{self.request}"

    def __or__(self, other: "Fingerprint") -> "Fingerprint":
        """For a name's key that both have sent unanswered: either may have made its job."""
        credential = self.credential if self.credential == other.credential else ""
        requests = {*self.request.split("+"), *other.request.split("+")} - {""}
        return Fingerprint(credential, "+".join(sorted(requests)))

    @classmethod
    def parse(cls, text: str) -> "Fingerprint":
        credential, _, request = text.partition(".")
        return cls(credential, request)


# For a name's key that anyone may have sent, with any request.
UNKNOWN_SENDERS = str(Fingerprint(credential="", request="unknown"))


class Files(NamedTuple):
    """The uploads that a request names. They tell one copy of a photo from another."""

    hashes: dict[str, str]  # the SHA-256 of the bytes behind each link
    names: tuple[str, ...] = ()  # of the files that were uploaded, where we know them
    digest: str = ""  # of those names; empty with no uploads
    reused: tuple[tuple[str, str], ...] = ()  # each link of an earlier run, and what it must serve


class Submission(NamedTuple):
    """What a submit asks for, once its body has been read."""

    fingerprint: Fingerprint
    # The request's digest with each input's whole address in it. It differs from the one in the
    # fingerprint where a signature has been left out or an ETag put in.
    literal_request: str
    fields: dict[str, Any]  # the body, if it is a JSON object
    files: Files
    signed_links: tuple[str, ...]
    whole: bool  # the fingerprint covers all of the body

    @property
    def literal_fingerprint(self) -> Fingerprint:
        """By which a caller's key is found, since that is the same inside a name and outside."""
        return Fingerprint(self.fingerprint.credential, self.literal_request)

    @property
    def names_webhook(self) -> bool:
        places = (self.fields, as_object(self.fields.get("communication")))
        return any(each.get("webhook_url") or each.get("mode") == "webhook" for each in places)


def digest(*parts: str | bytes) -> str:
    framed = b""
    for part in parts:
        data = part.encode(errors="surrogatepass") if isinstance(part, str) else part
        framed += len(data).to_bytes(8) + data
    return hashlib.sha256(framed).hexdigest()[:32]


def body_digest(text: bytes, files: Sequence[memoryview] = ()) -> str:
    """The `digest` that a canonical text would have with its inline files put back."""
    pieces = _filled(text, files)
    hashed = hashlib.sha256(sum(map(len, pieces)).to_bytes(8))
    for piece in pieces:
        hashed.update(piece)
    return hashed.hexdigest()[:32]


def canonical(body: Body) -> Canonical:
    """Returns the body less its JSON key order or multipart boundary."""
    boundary = _BOUNDARY.search(body.content_type)
    if boundary:
        return Canonical(body.content.replace(b"--" + boundary[1].encode(), b"--"), {})
    if around_media := _canonical_around_files(body.content):
        return Canonical(*around_media)
    parsed = parse_json(body.content)
    try:
        content = body.content if parsed is None else canonical_json(parsed)
    except RecursionError:
        return Canonical(body.content, {})
    return Canonical(content, as_object(parsed))


def canonical_json(value: object) -> bytes:
    return _SORTED.encode(value).encode()


def is_random_uuid(key: str) -> bool:
    return bool(RANDOM_UUID.fullmatch(key.lower()))


def numbered_key(stem: str, generation: int) -> str:
    return f"{stem}-{generation}"


def stem_of(key: str) -> str:
    return key.rpartition("-")[0]


def generation_of(key: str, stem: str) -> int:
    """Which of a name's keys this is. It is -1 for a key that is not one of them."""
    number = key.removeprefix(f"{stem}-")
    is_number = number != key and number.isascii() and number.isdigit() and len(number) < 18
    return int(number) if is_number else -1


# The ids of records


def operation_id(origin: str, path: str, parts: tuple[str, ...]) -> str:
    return "op-" + digest(origin, path, *parts)


@lru_cache(256)  # a claim asks for each several times
def take_id(origin: str, path: str, replay: str, request: str, number: int) -> str:
    return "rp-" + digest(origin, path, replay, request, str(number))


@lru_cache(256)
def step_id(origin: str, path: str, step: str, request: str, number: int) -> str:
    return "st-" + digest(origin, path, step, request, str(number))


def callers_key_id(key: str, fingerprint: Fingerprint) -> str:
    return digest(key, str(fingerprint))


def replaced_key_id(key: str, fingerprint: Fingerprint) -> str:
    """Of the alias that leads from a caller's key to the key that was sent in its place."""
    return "replaced-" + digest(key, str(fingerprint))


def first_request_id(key: str, fingerprint: Fingerprint) -> str:
    """Of the alias that says which request a caller's key first came with."""
    return "key-" + digest(key, fingerprint.credential)


def job_record_id(job_id: str) -> str:
    """The prefix is format 1's, so that a record in a user's store is upgraded where it lies."""
    return f"hold-{job_id}"


# Links
#
# A link is a poor name for an input. Sume gives each upload a new one, and a presigned link is new
# each time that it is signed. So a request is known by what its links hold: an upload by the hash
# of its bytes, and an input that lives elsewhere by its address without the signature.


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


def links_in(content: bytes) -> dict[str, str]:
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


def asset_record_id(asset: str) -> str:
    """An asset has a record under its id until Sume has given it a link."""
    return "asset-" + digest(asset)


def content_id(url: str) -> str:
    """Of the record that has the hash of the bytes that were last stored at this URL."""
    return "content-" + digest(url)


def is_link(value: object) -> bool:
    """Whether the value is a link and nothing more, as an input is and a prompt is not."""
    return isinstance(value, str) and bool(_WHOLE_LINK.fullmatch(value))


def input_links(value: object) -> Iterator[str]:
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


def with_stand_ins(value: Any, stand_ins: Mapping[str, str]) -> Any:
    """A copy of a JSON body in which each of these inputs has given way to its stand-in."""
    if isinstance(value, dict):
        return {name: with_stand_ins(each, stand_ins) for name, each in value.items()}
    if isinstance(value, list):
        return [with_stand_ins(each, stand_ins) for each in value]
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


# Inline files, such as a `data:` URI of several megabytes
#
# A request is known by its body as `json.dumps` writes it with sorted keys. To parse a photo, write
# it again and search it for links takes several times as long as to hash it. But a string that
# needs no escapes is written just as it was read, so it is cut out first, and hashed in place.
#
# NaN stands in for each, since the parser lets us say what NaN means. That also proves the cuts
# right, with no need to tokenize the body: if every NaN is ours and each is read as a value, then
# each cut was a whole string. Any body for which that fails is read the plain way.


LONG_STRING = 64 * 1024  # bytes, from which a string is worth cutting out

_GAP = b"\1"  # which `json.dumps` never writes
_SCHEME = b"data:"
# What `json.dumps` never escapes, less the two signs of which any link has one.
_PLAIN = bytes(range(0x20, 0x7F)).translate(None, b'"\\:%')


def _canonical_around_files(
    content: bytes,
) -> tuple[bytes, dict[str, Any], list[memoryview]] | None:
    """Returns the text with a gap for each file, the fields, and the files in the gaps' order."""
    around, files, last = [], [], 0
    for start, end in _long_strings(content):
        if _is_plain(content, start, end):
            around.append(content[last : start - 1])
            files.append(memoryview(content)[start:end])
            last = end + 1
    if not files:
        return None
    around.append(content[last:])
    if any(b"NaN" in text or b"Infinity" in text for text in around):
        return None
    skeleton = b"NaN".join(around)
    try:
        text, in_order = _written(_parsed(skeleton, files))
        return text, as_object(_parsed(skeleton, [str(file, "ascii") for file in files])), in_order
    except (ValueError, IndexError, RecursionError):  # in UTF-16, a NaN may not be ours
        return None


def _filled(text: bytes, files: Sequence[memoryview]) -> list[bytes | memoryview]:
    """The pieces of the whole body, in order."""
    first, *rest = text.split(_GAP, len(files))
    return [first, *(piece for pair in zip(files, rest, strict=True) for piece in pair)]


def _long_strings(content: bytes) -> Iterator[tuple[int, int]]:
    """The long spans between two quotes. It steps over the short ones without reading them."""
    quote = content.find(b'"')
    while quote >= 0 and (end := content.find(b'"', quote + LONG_STRING)) >= 0:
        start = content.rfind(b'"', quote, end) + 1
        if end - start >= LONG_STRING:
            yield start, end
        quote = end


def _is_plain(content: bytes, start: int, end: int) -> bool:
    """It looks at a slice at a time, since a copy of the whole would cost more than the look."""
    start += len(_SCHEME) if content.startswith(_SCHEME, start) else 0
    slices = (content[at : min(at + LONG_STRING, end)] for at in range(start, end, LONG_STRING))
    return not any(each.translate(None, _PLAIN) for each in slices)


def _parsed(skeleton: bytes, values: Sequence[object]) -> object:
    unread = list(reversed(values))
    parsed = json.loads(skeleton, parse_constant=lambda _: unread.pop())
    if unread:
        raise ValueError("what was cut out was not a value")
    return parsed


def _written(parsed: object) -> tuple[bytes, list[memoryview]]:
    files: list[memoryview] = []

    def as_nan(file: memoryview) -> float:
        files.append(file)
        return math.nan

    text = json.dumps(parsed, sort_keys=True, default=as_nan).encode()
    if text.count(b"NaN") != len(files):
        raise ValueError("a string spells NaN with escapes")
    return text.replace(b"NaN", b'"%b"' % _GAP), files
