"""What the journal keeps of each job: whose it is, how it ended, and what it cost.

A job has a record of its own, because one key has several jobs over its generations, and because a
webhook can come before the submit's reply. Whichever of those two is second finds the other's news
in the record. It also makes each count happen once, in whichever process sees the job end first.

These functions run on the writer's thread.
"""

from decimal import Decimal
from typing import Any, NamedTuple

from .._errors import explain
from .._sume.replies import ENDINGS, JobView
from .._sume.values import as_text, as_time
from ..journals._records import JobRecord, KeyRecord
from .identity import job_record_id
from .names import DAY
from .writer import Transaction

LIFETIME = 7 * DAY  # at the least; a named job lasts as long as its name
STRANGERS_LIFETIME = DAY  # of a job that only a webhook has told of; Sume repeats one for 3 hours
LONGEST_MODEL = 100  # characters

# Free text is left out of the journal, since it may quote the prompt.
_KEPT_OF_AN_ERROR = ("category", "stage", "code", "retryable", "next_action")
_TIMES = ("created_at", "started_at", "completed_at")


class JobNews(NamedTuple):
    """What a write has changed."""

    record: JobRecord
    newly_ended: bool = False  # nobody on this journal had seen it end so
    newly_paid: bool = False  # likewise, its cost is now to be counted
    newly_timed: bool = False  # and its duration
    redelivered: bool = False


def bought(
    tx: Transaction,
    key: KeyRecord,
    job: JobView,
    hold: Decimal | None,
    model: str | None,
    *,
    new: bool,
) -> JobNews:
    """A submit has been given this job. Unless it is `new`, it was counted where it was bought."""
    assert job.id
    stored = tx.get(job_record_id(job.id), JobRecord)
    record = stored or _blank(tx, job.id)
    if record.key is None:
        created = min(record.created, job.created or record.created)
        endings = () if new else (job.status,)
        timed = job.ended and not new
        record = record.replace(created=created, counted=not new, endings=endings, timed=timed)
    model = record.model or as_text(job.raw.get("model")) or model
    record = record.replace(
        key=key.key,
        name=key.name,
        files=key.files,
        model=model and model[:LONGEST_MODEL],
        hold=record.hold or _text(hold),
    )
    expires = max(tx.now + LIFETIME, key.expires)
    for job_id in key.earlier_jobs:
        if earlier := tx.get(job_record_id(job_id), JobRecord):
            _save(tx, earlier, _lasting(earlier.replace(name=key.name), expires))
    is_stale = bool(record.deliveries) and not job.ended  # a webhook has overtaken this reply
    record = record if is_stale else _as_seen(record, job)
    return _settle(tx, stored, _lasting(record, expires), job)


def seen(tx: Transaction, job: JobView) -> JobNews | None:
    """A read has shown how the job ended. Returns None for a job that is not this journal's."""
    stored = tx.get(job_record_id(str(job.id)), JobRecord)
    return _settle(tx, stored, _as_seen(stored, job), job) if stored else None


def delivered(tx: Transaction, job: JobView) -> JobNews:
    """A webhook has said how the job ended."""
    assert job.id
    stored = tx.get(job_record_id(job.id), JobRecord)
    if stored and job.status in stored.deliveries:
        return JobNews(stored, redelivered=True)
    record = _as_seen(stored or _blank(tx, job.id), job)
    failure = explain.job_failed(job, {})
    error = {name: getattr(failure, name) for name in _KEPT_OF_AN_ERROR} if job.error else None
    record = record.replace(deliveries=(*record.deliveries, job.status), error=error)
    return _settle(tx, stored, record, job)


def is_ours(tx: Transaction, job_id: str) -> bool:
    """Whether a submit on this journal has been given the job."""
    record = tx.get(job_record_id(job_id), JobRecord)
    return bool((record and record.key) or tx.keys_of(job_id))


def as_delivered(record: JobRecord) -> JobView | None:
    """The job as its last webhook showed it, if one has come."""
    if not record.deliveries:
        return None
    return JobView(record.job, record.deliveries[-1], {"error": record.error})


def usd_of(record: JobRecord) -> Decimal | None:
    """What the job has cost. One that did not complete is refunded, unless Sume kept the charge."""
    if record.cost is not None:
        return Decimal(record.cost)
    if record.status in ("failed", "canceled"):
        return Decimal("0.00")
    return None if record.hold is None else Decimal(record.hold)


def phases_of(job: JobView) -> dict[str, float]:
    """The seconds for which a job was queued and running. Empty unless this reply shows both."""
    created, started, ended = (as_time(job.raw.get(name)) for name in _TIMES)
    if not (job.ended and created and started and ended):
        return {}
    return {"queued": max(started - created, 0), "running": max(ended - started, 0)}


def _blank(tx: Transaction, job_id: str) -> JobRecord:
    times: dict[str, Any] = {
        "created": tx.now,
        "updated": tx.now,
        "expires": tx.now + STRANGERS_LIFETIME,
    }
    return JobRecord(id=job_record_id(job_id), job=job_id, **times)


def _as_seen(record: JobRecord, job: JobView) -> JobRecord:
    cost = record.cost if job.status == record.status else None
    if job.refunded or job.charged:
        cost = _text(job.usd) or cost or record.hold
    hold = record.hold or _text(job.refunded_usd if job.refunded else job.usd)
    return record.replace(status=job.status, cost=cost, hold=hold)


def _settle(tx: Transaction, stored: JobRecord | None, record: JobRecord, job: JobView) -> JobNews:
    has_key, status = record.key is not None, record.status
    newly_ended = has_key and status in ENDINGS and status not in record.endings
    newly_paid = has_key and status == "completed" and not record.counted
    newly_timed = has_key and not record.timed and bool(phases_of(job))
    record = record.replace(
        endings=(*record.endings, status) if newly_ended else record.endings,
        counted=record.counted or newly_paid,
        timed=record.timed or newly_timed,
    )
    _save(tx, stored, record)
    return JobNews(record, newly_ended, newly_paid, newly_timed)


def _lasting(record: JobRecord, expires: float) -> JobRecord:
    """With a day to spare, so that a rerun need not write every job's record again."""
    return record if record.expires >= expires else record.replace(expires=expires + DAY)


def _save(tx: Transaction, stored: JobRecord | None, record: JobRecord) -> None:
    if record != stored:
        tx.put(record.replace(updated=tx.now))


def _text(usd: Decimal | None) -> str | None:
    return None if usd is None else str(usd)
