"""What makes two submits the same: a fingerprint, or a name."""

import hashlib
import json
import re
from typing import Any, NamedTuple

from .._sume.values import as_object, parse_json

RANDOM_UUID = re.compile(r"[\da-f]{8}-?[\da-f]{4}-?4[\da-f]{3}-?[89ab][\da-f]{3}-?[\da-f]{12}")
_BOUNDARY = re.compile(r'boundary="?([^";\s]+)', re.IGNORECASE)


class Body(NamedTuple):
    content: bytes
    content_type: str = ""
    whole: bool = True  # False: only the start of a stream too long to hold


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


def digest(*parts: str | bytes) -> str:
    hashed = hashlib.sha256()
    for part in parts:
        data = part.encode(errors="surrogatepass") if isinstance(part, str) else part
        hashed.update(len(data).to_bytes(8))
        hashed.update(data)
    return hashed.hexdigest()[:32]


def canonical(body: Body) -> tuple[bytes, bool]:
    """The body less its JSON key order or multipart boundary, and whether it names a webhook."""
    boundary = _BOUNDARY.search(body.content_type)
    if boundary:
        return body.content.replace(b"--" + boundary[1].encode(), b"--"), False
    parsed = parse_json(body.content)
    fields = as_object(parsed)
    webhook = _names_webhook(fields) or _names_webhook(as_object(fields.get("communication")))
    try:
        content = body.content if parsed is None else json.dumps(parsed, sort_keys=True).encode()
    except RecursionError:
        content = body.content
    return content, webhook


def _names_webhook(fields: dict[str, Any]) -> bool:
    return bool(fields.get("webhook_url")) or fields.get("mode") == "webhook"


class Name(NamedTuple):
    parts: tuple[str, ...]
    any_body: bool
    served: dict[str, str]  # for each route, the request that got its job in this entry of a block
    from_replay: bool = False  # its parts are the replay's name, the request and the take

    @property
    def shown(self) -> str:
        if self.from_replay:
            return f"{self.parts[0]}/take {int(self.parts[2]) + 1}"
        return "/".join(self.parts)


class Submission(NamedTuple):
    """What a submit asks for, once its body has been read."""

    fingerprint: Fingerprint
    name: Name | None
    callers_key: str | None  # which is sent as it is
    replaced_key: str | None  # the caller's, which is not
    may_resume: bool  # it may have a job that an identical submit left
    whole: bool  # the fingerprint covers all of the body
    names_webhook: bool
    uploads: tuple[str, ...]  # the links that stand for their content in the fingerprint
    source: str  # tells those uploads from other copies of their files; empty with no uploads


def is_random_uuid(key: str) -> bool:
    return bool(RANDOM_UUID.fullmatch(key.lower()))


def callers_record_id(callers_key: str, fingerprint: Fingerprint) -> str:
    return digest(callers_key, str(fingerprint))


def numbered_key(record_id: str, generation: int) -> str:
    """Sume remembers these keys, so this derivation can never change."""
    return f"{record_id}-{generation}"


def replaced_key_note(callers_key: str, fingerprint: Fingerprint) -> str:
    """The id of the note that says which record a caller's key stands for."""
    return "replaced-" + digest(callers_key, str(fingerprint))


def first_use_note(callers_key: str, fingerprint: Fingerprint) -> str:
    """The id of the note that says which request a caller's key first came with."""
    return "key-" + digest(callers_key, fingerprint.credential)
