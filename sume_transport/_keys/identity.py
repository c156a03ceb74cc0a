"""What makes two submits the same, and the ids that are derived from that.

Sume remembers the keys that are made from these digests, and journals hold them. So no derivation
here can ever change without a migration.
"""

import hashlib
import json
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from .._sume.values import as_object, parse_json
from . import media

RANDOM_UUID = re.compile(r"[\da-f]{8}-?[\da-f]{4}-?4[\da-f]{3}-?[89ab][\da-f]{3}-?[\da-f]{12}")
_BOUNDARY = re.compile(r'boundary="?([^";\s]+)', re.IGNORECASE)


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
    def names_webhook(self) -> bool:
        places = (self.fields, as_object(self.fields.get("communication")))
        return any(each.get("webhook_url") or each.get("mode") == "webhook" for each in places)


def digest(*parts: str | bytes) -> str:
    hashed = hashlib.sha256()
    for part in parts:
        data = part.encode(errors="surrogatepass") if isinstance(part, str) else part
        hashed.update(len(data).to_bytes(8))
        hashed.update(data)
    return hashed.hexdigest()[:32]


def body_digest(text: bytes, files: Sequence[memoryview] = ()) -> str:
    """The `digest` that a canonical text would have with its inline files put back."""
    pieces = media.filled(text, files)
    hashed = hashlib.sha256(sum(map(len, pieces)).to_bytes(8))
    for piece in pieces:
        hashed.update(piece)
    return hashed.hexdigest()[:32]


def canonical(body: Body) -> Canonical:
    """Returns the body less its JSON key order or multipart boundary."""
    boundary = _BOUNDARY.search(body.content_type)
    if boundary:
        return Canonical(body.content.replace(b"--" + boundary[1].encode(), b"--"), {})
    if around_media := media.canonical(body.content):
        return Canonical(*around_media)
    parsed = parse_json(body.content)
    try:
        content = body.content if parsed is None else canonical_json(parsed)
    except RecursionError:
        return Canonical(body.content, {})
    return Canonical(content, as_object(parsed))


def canonical_json(value: object) -> bytes:
    return json.dumps(value, sort_keys=True).encode()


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
