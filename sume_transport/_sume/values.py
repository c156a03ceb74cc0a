"""Reading single values from a server that may send anything. Nothing here raises."""

import json
import math
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

from .routes import ID

_LINKS = ("https://", "http://", "data:")
_AMOUNT_TYPES = (str, int, float)
_LONGEST_PROSE = 1000


def parse_json(content: bytes) -> Any:
    try:
        return json.loads(content)
    except (ValueError, RecursionError):
        return None


def as_object(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def as_objects(value: object) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def as_text(value: object) -> str | None:
    return value if isinstance(value, str) and value else None


def as_id(*values: object) -> str | None:
    """The first value that is fit to be an id."""
    for value in values:
        if isinstance(value, str) and ID.fullmatch(value):
            return value
    return None


def as_amount(*values: object) -> float | None:
    """The first value that is a finite number from zero up, written as a number or as text."""
    for value in values:
        if isinstance(value, _AMOUNT_TYPES) and not isinstance(value, bool):
            try:
                amount = float(value)
            except (ValueError, OverflowError):
                continue
            if 0 <= amount < math.inf:
                return amount
    return None


def as_time(value: object) -> float | None:
    """Seconds since the epoch, from ISO 8601 text."""
    try:
        moment = datetime.fromisoformat(as_text(value) or "")
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError):
        return None


def holds_media(value: object) -> bool:
    """Whether there is a link anywhere in it, or text as long as only an encoded file would be."""
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, dict | list):
            pending += item.values() if isinstance(item, dict) else item
        elif isinstance(item, str) and (item.startswith(_LINKS) or len(item) > _LONGEST_PROSE):
            return True
    return False


def parse_retry_after(value: str, date: str | None, now: float) -> float | None:
    """Seconds from a Retry-After header. A date counts from the server's own clock if given."""
    if value.isascii() and value.isdigit():
        return min(float(value), 1e18)  # too long to wait is not the same as no hint
    if (seconds := as_amount(value)) is not None:
        return seconds
    if (until := _timestamp(value)) is None:
        return None
    sent = _timestamp(date or "")
    return max(0.0, until - (now if sent is None else sent))


def _timestamp(http_date: str) -> float | None:
    try:
        moment = parsedate_to_datetime(http_date)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError, IndexError):
        words = http_date.split()
        beyond_9999 = "GMT" in words and any(len(w) > 4 and w.isdigit() for w in words)
        return 1e18 if beyond_9999 else None
