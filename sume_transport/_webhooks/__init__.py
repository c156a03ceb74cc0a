"""`read_webhook`: from the bytes that Sume posts to a `Job`."""

from collections.abc import Mapping
from datetime import timedelta
from typing import Any, Unpack

from .._adapter import installed
from .._calls import process
from .._flow.drivers import drive, drive_async
from .._flow.steps import Flow
from .._job import Job
from .._redaction.logs import start_redacting
from .._settings import Options, Settings, seconds
from .._sume.replies import job_in_webhook
from .._sume.values import parse_json
from .._telemetry import telemetry_for
from ..journals._open import open_journal
from . import signature
from .signature import Secrets

MAX_WAIT = 3.0  # seconds for the journal, since Sume wants its answer within ten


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
    return drive(_read(body, headers, secret, tolerance, settings), process.current().clock)


async def read_webhook_async(
    body: bytes,
    headers: Any,
    *,
    secret: Secrets = None,
    tolerance: float | timedelta = 300,
    **settings: Unpack[Options],
) -> Job:
    """`read_webhook` for asyncio and trio. It does not block the event loop on the journal."""
    flow = _read(body, headers, secret, tolerance, settings)
    return await drive_async(flow, process.current().clock)


def _read(
    body: object, headers: Any, secret: Secrets, tolerance: object, options: Mapping[str, Any]
) -> Flow[Job]:
    from .._calls import deliveries

    here, guard = process.current(), installed.guard
    settings = (guard.settings if guard else Settings()).updated(options)
    if settings.redact_logs:
        start_redacting("transport")
    secrets = signature.read_secrets(secret)
    content = _as_bytes(body)
    signature.verify(content, headers, secrets, seconds("tolerance", tolerance), here.clock.now())
    event = parse_json(content)
    if not isinstance(event, dict):
        raise signature.invalid("its signature is right, but its body is not a JSON object")
    job = job_in_webhook(event)
    if not job.ended:
        return Job(job.id, job.status, event)
    writer = here.writer(open_journal(settings.journal))
    telemetry = telemetry_for(settings.tracer_provider, settings.meter_provider)
    max_wait = min(settings.max_wait, MAX_WAIT)
    return (yield from deliveries.receive(job, here, writer, telemetry, max_wait))


def _as_bytes(body: object) -> bytes:
    if not isinstance(body, bytes | bytearray | memoryview):
        raise TypeError(
            f"body must be the request's raw bytes, which are what Sume signed, not"
            f" {type(body).__name__}. Pass `await request.body()` in FastAPI, `request.get_data()`"
            " in Flask or `request.body` in Django. If you have only its text, encode() that."
        )
    return bytes(body)
