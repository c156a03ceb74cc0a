"""Reading single values from a server that may send anything. Nothing here raises."""

import json
import math
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

from .routes import ID

_LINKS = ("https://", "http://", "data:")
_POLLING_FIELD = re.compile(r"poll|status|cancel|events", re.IGNORECASE)
_API_LINK = re.compile(r"(https?://[^/]+)?(/api)?/v1/[^.?]*(\?.*)?")  # with no file's extension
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
    """Whether it has a link to a file, or text as long as only an encoded file would be."""
    return any(
        (text.startswith(_LINKS) or len(text) > _LONGEST_PROSE) and not _is_polling_link(name, text)
        for name, text in _texts(value)
    )


def holds_polling_link(value: object) -> bool:
    """Whether it has a link at which to ask how the work is going."""
    return any(_is_polling_link(name, text) for name, text in _texts(value))


def _is_polling_link(name: str, text: str) -> bool:
    named_so = _POLLING_FIELD.search(name) and text.startswith(("https://", "http://", "/"))
    return bool(named_so or _API_LINK.fullmatch(text))


def _texts(value: object) -> Iterator[tuple[str, str]]:
    """Every string at any depth, with the name of the field that holds it."""
    pending: list[tuple[str, object]] = [("", value)]
    while pending:
        name, item = pending.pop()
        if isinstance(item, dict):
            pending += item.items()
        elif isinstance(item, list):
            pending += [(name, each) for each in item]
        elif isinstance(item, str):
            yield name, item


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
