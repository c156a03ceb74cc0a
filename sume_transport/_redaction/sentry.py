"""Masking what Sentry is about to send."""

from typing import Any

from .data import Fields, Masker
from .text import MASK, redact_text

# Sentry stores a query apart from its URL, and it can take both to tell that the URL is signed.
_QUERIES = ("http.query", "url.query", "query_string")
_URLS = ("url", "url.full")


def redact_payload(payload: Any) -> Any:
    return _PayloadMasker(redact_text).mask(payload)


class _PayloadMasker(Masker):
    def must_copy(self, value: Any) -> bool:
        return bool(_signed_queries(value))

    def with_fields(self, original: Any, fields: Fields) -> object:
        copy = dict(fields)
        for name in _signed_queries(original):
            copy[name] = {**copy[name], "value": MASK} if type(copy[name]) is dict else MASK
        return copy


def _signed_queries(data: dict[str, Any]) -> list[str]:
    path = "".join(_text(data.get(name)) for name in _URLS).partition("?")[0]
    return [
        name
        for name in _QUERIES
        if name in data and redact_text(f"{path[-5:]}?{_text(data[name])}").endswith(f"?{MASK}")
    ]


def _text(attribute: object) -> str:
    """The attributes of spans and logs come as `{"value": ..., "type": ...}`."""
    value = attribute.get("value") if type(attribute) is dict else attribute
    return value if type(value) is str else ""
