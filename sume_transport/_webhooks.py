"""`read_webhook`: from the bytes that Sume posts to a `Job`.

No message here shows a secret, a signature or the body.
"""

import hmac
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from decimal import Decimal
from typing import Any, Unpack

from . import _errors, _process
from ._about import logger
from ._calls.read import delivery_of, free_place
from ._clients import hooks
from ._errors import InvalidWebhook
from ._io import ASYNC, BLOCKING, IO, Wakeup, run_blocking, start_thread
from ._job import Job, finished
from ._keys import lifecycle
from ._keys.ledger import JobNews, Ledger, is_our_job, usd_of
from ._keys.lifecycle import Cause
from ._keys.writer import Writer
from ._process import Deadline, KnownJob
from ._redaction.hooks import start_redacting
from ._redaction.text import learn_credential
from ._settings import Options, Settings, seconds
from ._sume.replies import JobView, job_in_webhook, parse_json
from ._telemetry import Metrics, Telemetry, Trace, WebhookOutcome, WebhookRefusal, telemetry_for
from .journals._open import open_journal
from .journals._store import Store

Secrets = str | Iterable[str] | None

VARIABLE = "SUME_WEBHOOK_SECRET"
SIGNATURE = "x-sume-webhook-signature"
TIMESTAMP = "x-sume-webhook-timestamp"
SCHEME = "sume-v1="
QUOTES = "\"'\u2018\u2019\u201c\u201d"  # which `docker run --env-file`, for one, leaves in a value
MAX_WAIT = 3.0  # seconds for the journal, since Sume wants its answer within ten


class _Refused(Exception):
    def __init__(self, outcome: WebhookRefusal, cause: str) -> None:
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
    deadline = Deadline(min(settings.max_wait, MAX_WAIT), here, io)
    return await _receive(job, open_journal(settings.journal), telemetry, deadline)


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


# What a delivery tells the journal and the trace
#
# A delivery can come before the submit's own reply, when the journal does not yet know the job's
# key. Both write to the job's record, so whichever is second finds the other there, and settles the
# key.
#
# So a job with no key is not always a sign of the wrong journal. A key is written before it is
# sent, which gives the rule: if no submit is waiting for its answer, the job is unknown. If one is,
# the delivery may only be early, and a later delivery looks at that job again.


SECOND_LOOK = 600.0  # seconds that an early delivery's submit gets; the default `max_wait`


class _Early(dict[tuple[Writer, str], float]):
    """For each journal and job of an early delivery, when to look at it again."""


async def _receive(job: JobView, journal: Store, telemetry: Telemetry, deadline: Deadline) -> Job:
    """Act on a delivery that says how a job ended. Journal trouble never reaches the caller."""
    assert job.id
    process = deadline.process
    known = process.jobs.ensure(job.id, KnownJob)
    free_place(process, job)
    cause = Cause(delivery_of(job), process.new_id())
    # The journal comes first, since the delivery's span is to join the trace that the key names.
    ledger = Ledger(journal, deadline, telemetry.untraced(process.clock.monotonic))
    delivered, report = ledger.job_delivered(job), ledger.report_job(job.id, cause)
    await ledger.flush()
    news = delivered.result
    was_settled = report.result and report.result.state in lifecycle.RUNNING
    if news and news.record.key is not None and not (was_settled or news.redelivered):
        report = ledger.report_job(job.id, cause)  # its submit has been written meanwhile
        await ledger.flush()
    known.key = report.result or known.key
    await _Counter(ledger, deadline, telemetry.metrics).count(job.id, news)
    parent = known.key.trace if known.key else None
    with telemetry.start("webhook", process.clock.monotonic, parent=parent) as trace:
        _show_cost(trace, news)
        if news is None and trace.recording:  # the journal is behind, and writes news in order
            ledger.tell(lambda _: None, then=lambda _: _show_cost(trace, delivered.result))
        ids, redelivered = process.ids_of(job.id), bool(news and news.redelivered)
        ids["operation"] = ids.get("operation") or (news.record.name if news else None)
        trace.describe(**ids, job_status=job.status, redelivered=redelivered or None)
        if job.failed and not redelivered:
            trace.fail(_errors.job_failed(job, ids))
            if not known.failure_counted:
                trace.metrics.failure_seen(job)
        known.failure_counted |= job.failed
    hold = news.record.hold if news and job.status == "completed" else None
    return replace(finished(job, replayed=False, hold=Decimal(hold) if hold else None), _ids=ids)


class _Counter:
    """Counts a delivery, and warns of the first job that turns out not to be the journal's."""

    def __init__(self, ledger: Ledger, deadline: Deadline, metrics: Metrics) -> None:
        self._deadline = deadline
        self._ledger = ledger
        self._process = deadline.process
        self._metrics = metrics
        self._early = self._process.instance_of(_Early)

    async def count(self, job_id: str, news: JobNews | None) -> None:
        writer, now = self._ledger.writer, self._process.clock.monotonic()
        outcome = await self._outcome(job_id, news)
        self._add(job_id, outcome)
        if outcome == "early":
            self._early[writer, job_id] = now + SECOND_LOOK
        for (its_writer, earlier), due in self._early.copy().items():
            if its_writer is writer and due <= now and self._early.pop((writer, earlier), 0):
                self._look_again(earlier)
        await self._ledger.flush()

    async def _outcome(self, job_id: str, news: JobNews | None) -> WebhookOutcome:
        if news and news.redelivered:
            return "redelivered"
        if news is None or news.record.key:  # with no news, the journal is unavailable
            return "accepted"
        is_quiet = await self._no_submit_awaits_its_answer()
        # The job is read last, since its submit may end meanwhile.
        is_ours = await self._ledger.peek(lambda tx: is_our_job(tx, job_id))
        if is_ours:
            return "accepted"
        return "unknown_job" if is_quiet and is_ours is not None else "early"

    async def _no_submit_awaits_its_answer(self) -> bool:
        """False if the journal does not say in time.

        The list may be long, so it has a thread of its own: on the writer's it would hold up
        submits, and on the caller's it could make the webhook's answer late.
        """
        quiet, done = Wakeup(), Wakeup()

        def look() -> None:
            with suppress(Exception):  # a store of the user's own may raise anything
                states = {key.state for key in self._ledger.writer.store.unfinished()}
                if states.isdisjoint({"sending", "unanswered"}):
                    quiet.set()
            done.set()

        if start_thread(look, "sume-transport-webhook"):
            await self._deadline.wait_for_others(self._deadline.left, "journal", done)
        return quiet.is_set

    def _look_again(self, job_id: str) -> None:
        def then(is_ours: bool) -> None:
            if not is_ours:
                self._add(job_id, "unknown_job")

        self._ledger.tell(lambda tx: is_our_job(tx, job_id), then=then)

    def _add(self, job_id: str, outcome: WebhookOutcome) -> None:
        self._metrics.webhook_read(outcome)
        if outcome == "unknown_job" and self._process.first_time("unknown job"):
            logger.warning("%s", _errors.unknown_job(job_id))


def _show_cost(trace: Trace, news: JobNews | None) -> None:
    if news and news.newly_paid and (usd := usd_of(news.record)):
        trace.show_cost(usd, news.record.name)
