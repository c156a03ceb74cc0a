"""Whether a delivery is Sume's. No message here shows a secret, a signature or the body."""

import hmac
import os
import re
from collections.abc import Iterable
from typing import Any

from .._errors.kinds import InvalidWebhook
from .._redaction.text import learn_credential

Secrets = str | Iterable[str] | None

VARIABLE = "SUME_WEBHOOK_SECRET"
SIGNATURE = "x-sume-webhook-signature"
TIMESTAMP = "x-sume-webhook-timestamp"
SCHEME = "sume-v1="


def read_secrets(given: Secrets) -> list[str]:
    """The secrets to try, which logs hide from now on."""
    if given is None:
        given = os.environ.get(VARIABLE, "").split(",")
    secrets = []
    for secret in given if isinstance(given, Iterable) and not isinstance(given, str) else [given]:
        if not isinstance(secret, str):
            raise TypeError(f"secret must be a str or a list of them, not {type(given).__name__}.")
        if secret.strip():  # anyone can sign with an empty one
            secrets.append(secret.strip())
            learn_credential(secret.strip())
    if not secrets:
        raise ValueError(
            f"There is no secret to check the webhook with. Set {VARIABLE}, or pass secret=."
        )
    return secrets


def verify(body: bytes, headers: Any, secrets: list[str], tolerance: float, now: float) -> None:
    """Raise InvalidWebhook unless one of the secrets signed this body lately."""
    signed_with, timestamp = _find(headers)
    entries = signed_with.replace(",", " ").split()
    offered = [entry.removeprefix(SCHEME) for entry in entries if entry.startswith(SCHEME)]
    if not offered:
        raise invalid(f"its {SIGNATURE} header has no {SCHEME} entry")
    if not re.fullmatch(r"[0-9]{1,20}", timestamp):
        raise invalid(f"its {TIMESTAMP} header is not a time in seconds")
    if not _is_signed(f"{timestamp}.".encode() + body, offered, secrets):
        raise invalid(
            "its signature does not match. Either the secret is not the one that Sume signs with,"
            " or the body was changed on its way, as by parsing it and encoding it again"
        )
    age = now - int(timestamp)
    if abs(age) > tolerance:
        when = f"{age:.0f} s old" if age > 0 else f"{-age:.0f} s in the future"
        raise invalid(
            f"its timestamp is {when}, and the tolerance is {tolerance:g} s. Either it is being"
            " played back, or this machine's clock is wrong"
        )


def invalid(cause: str) -> InvalidWebhook:
    return InvalidWebhook(f"The webhook was refused: {cause}.", action="stop")


def _is_signed(message: bytes, offered: list[str], secrets: list[str]) -> bool:
    expected = [hmac.digest(secret.encode(), message, "sha256").hex() for secret in secrets]
    candidates = [each.lower() for each in offered if each.isascii()]  # as compare_digest needs
    return any(hmac.compare_digest(ours, theirs) for ours in expected for theirs in candidates)


def _find(headers: Any) -> tuple[str, str]:
    """The two headers, from a mapping, a WSGI environ, or pairs as ASGI has them."""
    found: dict[str, list[str]] = {SIGNATURE: [], TIMESTAMP: []}
    try:
        for name, value in headers.items() if hasattr(headers, "items") else headers:
            usual_name = _text(name).lower().replace("_", "-").removeprefix("http-")
            if usual_name in found and value:
                found[usual_name].append(_text(value).strip())
    except (TypeError, ValueError):
        kind = type(headers).__name__
        raise TypeError(f"headers must be the request's headers, not {kind}.") from None
    for name, values in found.items():
        if not values:
            raise invalid(f"it has no {name} header")
    return ",".join(found[SIGNATURE]), found[TIMESTAMP][0]


def _text(value: object) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)
