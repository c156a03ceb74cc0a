"""What to do about a failed job."""

from collections.abc import Mapping
from typing import Any, Literal

Action = Literal[
    "fix_input",
    "fix_auth",
    "top_up",
    "retry_later",
    "retry_slowly",
    "poll_first",
    "read_events",
    "support",
    "stop",
]

WORTH_A_RETRY: frozenset[Action] = frozenset({"retry_later", "retry_slowly", "poll_first"})

MENDED_ON_THE_ACCOUNT: frozenset[Action] = frozenset({"top_up", "fix_auth"})

TIMEOUTS = ("generation_timeout", "worker_timeout")

BY_CATEGORY: dict[str, Action] = {
    "validation": "fix_input",
    "generation_rejected": "read_events",
    "auth": "fix_auth",
    "quota": "top_up",
    "queue": "retry_later",
    "generation_unavailable": "retry_later",
    "runtime_unavailable": "retry_slowly",
    "generation_timeout": "poll_first",
    "worker_timeout": "poll_first",
    "internal": "support",
}

_BY_NEXT_ACTION: dict[str, Action] = {
    "fix_input": "fix_input",
    "authenticate": "fix_auth",
    "add_funds": "top_up",
    "retry_later": "retry_later",
    "poll_status": "poll_first",
    "inspect_events": "read_events",
    "contact_support": "support",
}


def next_step(error: Mapping[str, Any] | None) -> Action:
    """Turn a job's `error` object into one word that says what to do.

    Args:
        error: As in a job's record, or `Job.error`. An unknown category, or None, gives "support".

    >>> next_step({"category": "quota"})
    'top_up'
    """
    error = error or {}
    if error.get("retryable") is False:
        return "stop"
    usual = BY_CATEGORY.get(_word(error.get("category")), "support")
    asked = _BY_NEXT_ACTION.get(_word(error.get("next_action")), usual)
    # Sume has one word for "retry"; the category says with how much care.
    return usual if asked == "retry_later" and usual in WORTH_A_RETRY else asked


def remedy(error: Mapping[str, Any]) -> Action:
    """What would mend the error, even if it must not be retried as things are."""
    return next_step({**error, "retryable": None})


def _word(value: object) -> str:
    return value if isinstance(value, str) else ""
