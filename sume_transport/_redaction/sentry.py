"""Masking what Sentry is about to send."""

from typing import Any

from .data import Fields, Masker
from .rules import is_secret_header, masked_header
from .text import MASK, redact_text

# Sentry stores a query apart from its URL, and it can take both to tell that the URL is signed.
_QUERIES = ("http.query", "url.query", "query_string")
_URLS = ("url", "url.full")


def redact_payload(payload: Any) -> Any:
    return _PayloadMasker(redact_text).mask(payload)


class _PayloadMasker(Masker):
    def must_copy(self, value: Any) -> bool:
        return bool(_masked_attributes(value))

    def with_fields(self, original: Any, fields: Fields) -> object:
        copy = dict(fields)
        for name, text in _masked_attributes(original).items():
            copy[name] = {**copy[name], "value": text} if type(copy[name]) is dict else text
        return copy


def _masked_attributes(data: dict[Any, Any]) -> dict[str, str]:
    """The new text of each attribute that is a secret only by its name or its neighbours."""
    path = "".join(_text(data.get(name)) for name in _URLS).partition("?")[0]
    masked = {}
    for name, attribute in data.items():
        text = _text(attribute)
        if not text or type(name) is not str:
            continue
        if name in _QUERIES and redact_text(f"{path[-5:]}?{text}").endswith(f"?{MASK}"):
            masked[name] = MASK
        elif is_secret_header(name) and masked_header(name, text) != text:
            masked[name] = masked_header(name, text)
    return masked


def _text(attribute: object) -> str:
    """The attributes of spans and logs come as `{"value": ..., "type": ...}`."""
    value = attribute.get("value") if type(attribute) is dict else attribute
    return value if type(value) is str else ""
