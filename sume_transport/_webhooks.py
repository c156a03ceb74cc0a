"""`read_webhook`: from the bytes that Sume posts to a `Job`.

No message here shows a secret, a signature or the body.
"""

import hmac
import os
import re
from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import Any, Unpack

from . import _process
from ._clients import hooks
from ._errors.kinds import InvalidWebhook
from ._io import ASYNC, BLOCKING, IO, run_blocking
from ._job import Job
from ._redaction.logs import start_redacting
from ._redaction.text import learn_credential
from ._settings import Options, Settings, seconds
from ._sume.replies import job_in_webhook
from ._sume.values import parse_json
from ._telemetry import telemetry_for
from ._telemetry.metrics import Refusal
from .journals._open import open_journal

Secrets = str | Iterable[str] | None

VARIABLE = "SUME_WEBHOOK_SECRET"
SIGNATURE = "x-sume-webhook-signature"
TIMESTAMP = "x-sume-webhook-timestamp"
SCHEME = "sume-v1="
QUOTES = "\"'\u2018\u2019\u201c\u201d"  # which `docker run --env-file`, for one, leaves in a value
MAX_WAIT = 3.0  # seconds for the journal, since Sume wants its answer within ten


class _Refused(Exception):
    def __init__(self, outcome: Refusal, cause: str) -> None:
        self.outcome = outcome
        self.cause = cause


def read_webhook(
    body: bytes,
    headers: Any,
    *,
    secret: Secrets = None,
    tolerance: float | timedelta = 300,
    **settings: Unpack[Options],
) -> Job:
    """Check a webhook's signature, and return its job, however that ended.

    It settles the job's key, counts its cost, and records a span in the submit's trace. A second
    delivery returns the same job and changes nothing. An event of another kind than a job's end
    has the status "unknown".

    Args:
        body: The request's raw bytes.
        headers: The request's headers, from any framework.
        secret: The signing secret, or a list of them. The default is `SUME_WEBHOOK_SECRET`, in
            which commas separate several.
        tolerance: The seconds by which the delivery's timestamp may differ from our clock.
        settings: As for `enable`. The defaults are those of `install`, if it is in force. The
            `journal` must be that of the client that submits.

    Raises:
        InvalidWebhook: The signature is missing or wrong, the timestamp is too far off, or the body
            is not JSON.
        TypeError: The body is not bytes.
        ValueError: There is no secret.
    """
    return run_blocking(_read(BLOCKING, body, headers, secret, tolerance, settings))


async def read_webhook_async(
    body: bytes,
    headers: Any,
    *,
    secret: Secrets = None,
    tolerance: float | timedelta = 300,
    **settings: Unpack[Options],
) -> Job:
    """`read_webhook` for asyncio and trio. It does not block the event loop on the journal."""
    return await _read(ASYNC, body, headers, secret, tolerance, settings)


async def _read(
    io: IO,
    body: object,
    headers: Any,
    secret: Secrets,
    tolerance: object,
    options: Mapping[str, Any],
) -> Job:
    from ._calls import deliveries
    from ._keys.writer import writer_for

    here, guard = _process.current(), hooks.installed
    settings = (guard.settings if guard else Settings()).updated(options)
    if settings.redact_logs:
        start_redacting("transport")
    secrets = _read_secrets(secret)
    content = _as_bytes(body)
    telemetry = telemetry_for(settings.tracer_provider, settings.meter_provider)
    try:
        _verify(content, headers, secrets, seconds("tolerance", tolerance), here.clock.now())
        event = parse_json(content)
        if not isinstance(event, dict):
            raise _Refused("bad_body", "its signature is right, but its body is not a JSON object")
    except _Refused as refused:
        telemetry.metrics.webhook_read(refused.outcome)
        raise InvalidWebhook(f"The webhook was refused: {refused.cause}.", action="stop") from None
    job = job_in_webhook(event)
    if not job.ended:
        telemetry.metrics.webhook_read("ignored")
        return Job(job.id, job.status, event)
    writer = writer_for(open_journal(settings.journal), here)
    max_wait = min(settings.max_wait, MAX_WAIT)
    return await deliveries.receive(job, here, writer, telemetry, max_wait, io)


def _as_bytes(body: object) -> bytes:
    if not isinstance(body, bytes | bytearray | memoryview):
        raise TypeError(
            f"body must be the request's raw bytes, which are what Sume signed, not"
            f" {type(body).__name__}. Pass `await request.body()` in FastAPI, `request.get_data()`"
            " in Flask or `request.body` in Django. If you have only its text, encode() that."
        )
    return bytes(body)


def _read_secrets(given: Secrets) -> list[str]:
    """The secrets to try, which logs hide from now on."""
    if given is None:
        given = os.environ.get(VARIABLE, "").split(",")
    secrets: list[str] = []
    for secret in given if isinstance(given, Iterable) and not isinstance(given, str) else [given]:
        if not isinstance(secret, str):
            raise TypeError(f"secret must be a str or a list of them, not {type(given).__name__}.")
        unquoted = secret.strip().strip(QUOTES).strip()
        if unquoted:  # anyone can sign with an empty one
            secrets += {unquoted, secret.strip()}  # in case the quote is really part of it
            learn_credential(unquoted)
    if not secrets:
        raise ValueError(
            f"There is no secret to check the webhook with. Set {VARIABLE}, or pass secret=."
        )
    return secrets


def _verify(body: bytes, headers: Any, secrets: list[str], tolerance: float, now: float) -> None:
    """Raise unless one of the secrets signed this body lately."""
    signed_with, timestamp = _signature_headers(headers)
    entries = signed_with.replace(",", " ").split()
    offered = [entry.removeprefix(SCHEME) for entry in entries if entry.startswith(SCHEME)]
    if not offered:
        raise _Refused("unsigned", f"its {SIGNATURE} header has no {SCHEME} entry")
    if not re.fullmatch(r"[0-9]{1,20}", timestamp):
        raise _Refused("bad_timestamp", f"its {TIMESTAMP} header is not a time in seconds")
    if not _is_signed(f"{timestamp}.".encode() + body, offered, secrets):
        raise _Refused(
            "bad_signature",
            "its signature does not match. Either the secret is not the one that Sume signs with,"
            " or the body was changed on its way, as by parsing it and encoding it again",
        )
    age = now - int(timestamp)
    if abs(age) > tolerance:
        when = f"{age:.0f} s old" if age > 0 else f"{-age:.0f} s in the future"
        raise _Refused(
            "bad_timestamp",
            f"its timestamp is {when}, and the tolerance is {tolerance:g} s. Either it is being"
            " played back, or this machine's clock is wrong",
        )


def _is_signed(message: bytes, offered: list[str], secrets: list[str]) -> bool:
    expected = [hmac.digest(secret.encode(), message, "sha256").hex() for secret in secrets]
    candidates = [each.lower() for each in offered if each.isascii()]  # as compare_digest needs
    return any(hmac.compare_digest(ours, theirs) for ours in expected for theirs in candidates)


def _signature_headers(headers: Any) -> tuple[str, str]:
    """The two headers, from a mapping, a WSGI environ, ASGI's pairs, or Lambda's lists."""
    found: dict[str, list[str]] = {SIGNATURE: [], TIMESTAMP: []}
    try:
        for name, value in headers.items() if hasattr(headers, "items") else headers:
            usual_name = _text(name).lower().replace("_", "-").removeprefix("http-")
            if usual_name in found and value:
                values = value if isinstance(value, list | tuple) else [value]
                found[usual_name] += (_text(each).strip() for each in values)
    except (TypeError, ValueError):
        kind = type(headers).__name__
        raise TypeError(f"headers must be the request's headers, not {kind}.") from None
    for name, values in found.items():
        if not values:
            raise _Refused("unsigned", f"it has no {name} header")
    return ",".join(found[SIGNATURE]), found[TIMESTAMP][0]


def _text(value: object) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)
