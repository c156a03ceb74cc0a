"""What a call came to."""

from dataclasses import dataclass
from decimal import Decimal

from .._errors.kinds import APIError, JobFailed, SumeError
from .._keys.lifecycle import Event
from .._sume.advice import WORTH_A_RETRY
from .._sume.replies import JobView, Result


@dataclass(frozen=True, slots=True)
class CallInfo:
    """What a call came to, found at `response.extensions["sume"]`.

    `attempts` is 0 if the answer came from a read of the job. `replayed` is true for a job that an
    earlier request made. `usd` is the price that a submit's reply gives.
    """

    idempotency_key: str | None
    request_id: str | None
    job_id: str | None
    attempts: int
    replayed: bool
    usd: Decimal | None


@dataclass(slots=True)
class Outcome:
    result: Result
    info: CallInfo | None = None
    job: JobView | None = None
    failure: JobFailed | None = None
    error: APIError | None = None  # what raise_for_status() raises
    raises: SumeError | None = None  # what the call itself raises, under its `raise_on`


def delivery_of(job: JobView) -> Event:
    """What it means to show a caller this job, which has ended."""
    if job.failed and (job.action in WORTH_A_RETRY or not job.error):
        return Event.FAILED  # with no reason given, a retry may be worth it
    return Event.ENDED
