"""Which answers are worth another attempt, and after how long."""

from enum import StrEnum
from typing import NamedTuple

from .._sume.replies import QUEUE_FULL, RATE_LIMITED, Lost, Reply, Result

FIRST_BACKOFF = 0.5  # seconds; doubles at each retry
LONGEST_BACKOFF = 30.0


class Retry(StrEnum):
    AFTER_HINT = "rate_limited"
    WITH_ROOM = "queue_full"
    WITH_BACKOFF = "backoff"


class Verdict(NamedTuple):
    retry: Retry | None
    unsure: bool = False  # the request may have been carried out


FINAL = Verdict(None)
_NOT_STARTED = Verdict(Retry.WITH_BACKOFF)
_UNKNOWN = Verdict(Retry.WITH_BACKOFF, unsure=True)

_BY_CODE = {
    **dict.fromkeys(RATE_LIMITED, Verdict(Retry.AFTER_HINT)),
    **dict.fromkeys(QUEUE_FULL, Verdict(Retry.WITH_ROOM)),
    "job_not_completed": FINAL,  # marked retryable, but it means "poll"
    "provider_not_configured": FINAL,
    "provider_capacity_exceeded": _NOT_STARTED,
    "deploy_draining": _NOT_STARTED,
    "overloaded": _NOT_STARTED,
}
_BY_STATUS = {408: _UNKNOWN, 429: Verdict(Retry.AFTER_HINT), 501: FINAL, 505: FINAL}


def judge(result: Result, *, paid: bool, key_used: bool) -> Verdict:
    """`key_used`: an earlier request with this key may have reached Sume."""
    if isinstance(result, Lost):
        return _UNKNOWN if result.sent else _NOT_STARTED
    if result.status < 400:
        return Verdict(None, unsure=True) if paid and result.ok and not result.legible else FINAL
    if result.out_of_funds:
        return FINAL
    if result.conflict:
        # With no job named, Sume may still be serving the earlier request.
        return _NOT_STARTED if key_used and not result.named_job_id else FINAL
    verdict = _usual_verdict(result)
    final = result.error.get("retryable") is False or result.streaming
    if final or (verdict.retry is Retry.WITH_ROOM and not paid):
        return verdict._replace(retry=None)
    return verdict


def _usual_verdict(reply: Reply) -> Verdict:
    retryable = reply.error.get("retryable") is True
    if reply.code == "provider_submission_failed":
        return _NOT_STARTED if retryable else Verdict(None, unsure=True)
    by_class = _UNKNOWN if reply.status >= 500 else _NOT_STARTED if retryable else FINAL
    return _BY_CODE.get(reply.code or "") or _BY_STATUS.get(reply.status, by_class)


def reason_for(result: Result, verdict: Verdict) -> str:
    """Why a request is sent again, in one of few enough words for a metric."""
    if isinstance(result, Lost):
        return type(result.error).__name__
    if verdict.retry and verdict.retry is not Retry.WITH_BACKOFF:
        return str(verdict.retry)
    return result.code if result.code and result.code in _BY_CODE else f"http_{result.status}"


def delay(retries: int, hint: float | None, left: float, chance: float) -> float | None:
    """Seconds before the next attempt, never under the hint. None if there is no time for it."""
    spread = min(FIRST_BACKOFF * 2 ** min(retries, 16), LONGEST_BACKOFF) / 2
    floor = max(hint or 0, spread)
    return None if floor > left else floor + chance * min(spread, (left - floor) / 2)


class RetryBudget:
    """Stops an outage from multiplying traffic. Unlocked: a miscounted token does no harm."""

    FULL = 40.0
    FOR_A_CALL = 0.1
    FOR_A_SUCCESS = 5.0

    def __init__(self) -> None:
        self._tokens = self.FULL

    def earn(self, tokens: float) -> None:
        if self._tokens < self.FULL:
            self._tokens = min(self.FULL, self._tokens + tokens)

    def spend(self) -> bool:
        if self._tokens < 1:
            return False
        self._tokens -= 1
        return True
