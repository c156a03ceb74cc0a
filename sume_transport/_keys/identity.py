"""What makes two submits the same: a fingerprint, or a name."""

import hashlib
import json
import re
from contextvars import ContextVar
from typing import NamedTuple
from uuid import UUID

from .._settings import flag
from .._sume.values import as_object, parse_json

_BOUNDARY = re.compile(r'boundary="?([^";\s]+)', re.IGNORECASE)


class Body(NamedTuple):
    content: bytes
    content_type: str = ""
    whole: bool = True  # False: only the start of a stream too long to hold


class Fingerprint(NamedTuple):
    credential: str
    request: str

    def __str__(self) -> str:
        return f"{self.credential}.{self.request}"

    def of_unknown_request(self) -> "Fingerprint":
        """For an operation's job that a conflict has named: we never saw what made it."""
        return self._replace(request="")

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


def examine(body: Body) -> tuple[str, bool]:
    """A digest in which JSON key order and multipart boundaries do not count, and whether the
    body names a webhook.
    """
    content, fields = body.content, {}
    if boundary := _BOUNDARY.search(body.content_type):
        content = content.replace(b"--" + boundary[1].encode(), b"--")
    elif (parsed := parse_json(content)) is not None:
        fields = as_object(parsed)
        try:
            content = json.dumps(parsed, sort_keys=True).encode()
        except RecursionError:
            content = body.content
    webhook = bool(fields.get("webhook_url")) or fields.get("mode") == "webhook"
    return digest(content), webhook


class Name(NamedTuple):
    parts: tuple[str, ...]
    any_body: bool
    outer: "Name | None"


class Submission(NamedTuple):
    """What a submit asks for, once its body has been read."""

    fingerprint: Fingerprint
    name: Name | None
    callers_key: str | None
    whole: bool  # the fingerprint covers all of the body
    names_webhook: bool


current_name: ContextVar[Name | None] = ContextVar("sume_transport.operation", default=None)


class operation:
    """One name, one job: however often the block runs, its submit buys at most one.

    Names nest. With `any_body`, a rerun whose body has changed gets the earlier job back, where it
    would otherwise get an `IdempotencyConflict`.
    """

    def __init__(self, name: str | int | UUID, *, any_body: bool = False) -> None:
        # The text of another object may differ between runs, and with it the key.
        if isinstance(name, bool) or not isinstance(name, str | int | UUID):
            kind = type(name).__name__
            raise TypeError(f"An operation's name must be a str, an int or a UUID, not {kind}.")
        if not str(name).strip():
            raise ValueError("An operation's name must not be empty.")
        self._name = str(name)
        self._any_body = flag("any_body", any_body)

    def __enter__(self) -> None:
        outer = current_name.get()
        parts, any_body = outer[:2] if outer else ((), False)
        current_name.set(Name((*parts, self._name), any_body or self._any_body, outer))

    def __exit__(self, *_: object) -> None:
        name = current_name.get()
        current_name.set(name.outer if name else None)


def operation_id(name: Name, origin: str, path: str) -> str:
    return "op-" + digest(origin, path, *name.parts)


def operation_key(record_id: str, generation: int) -> str:
    """Sume remembers these keys, so this derivation can never change."""
    return f"{record_id}-{generation}"
