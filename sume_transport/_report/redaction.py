"""Finding secrets in text, however it is escaped, in time linear in its length."""

import re
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, TypeVar, overload

T = TypeVar("T")
Span = tuple[int, int]

MASK = "[redacted]"
MIN_CREDENTIAL = 16  # characters; a shorter value could be an ordinary word
MAX_CREDENTIALS = 256  # each one is a substring search in every log line
MAX_ESCAPING = 3  # layers, such as a URL in a URL in JSON
MAX_NESTING = 64

_SECRET_HEADERS = ("authorization", "x-api-key", "x-sume-webhook-signature")
_SIGNING = (
    r"(?:x-(?:amz|goog)-(?:signature|credential|security-token)"
    r"|signature|sig|(?:access_|refresh_)?token|password)="
)
_HEADER = rf"(?:{'|'.join(_SECRET_HEADERS)})"
_SCHEME = r"(?:bearer|basic|token) {1,8}+"
_IN_URL = r"""[^\s"'<>\\]"""
_IN_TOKEN = r"""[^\s"'<>\\,;&()\[\]{}]"""

# Group 1 is the secret. Every repeat is bounded, or consumes what it scans, so none backtracks far.
_RULES = (
    r"sume_(?<!resume_)(?<!assume_)(?<!consume_)(?:live|test)_([\w-]{16,})",
    r"mcp_(?:at|rt|ac|dc)_([\w-][\w.~+/-]{6,}[\w-]=*)",
    r"whsec_([\w+/=-]{8,})",
    r"artf_([\w-]{16,})",
    r"asset_([0-9a-f]{16,})",
    rf"media\.sume\.com(?::\d{{1,5}})?/({_IN_URL}++)",
    r"://[^\s/:@\"']*+:([^\s/\"]+)@",
    # A quoted header, as in a dict, a list of pairs or JSON.
    rf"""{_HEADER}\\{{0,8}}["'] ?[:,=] ?b?\\{{0,8}}["'](?:{_SCHEME})?+(?!{_HEADER})([^"'\\\n]++)""",
    rf"{_HEADER} ?[:=] {{0,8}}{_SCHEME}({_IN_TOKEN}{{6,}})",
    # With no scheme, one short word after the colon is prose.
    rf"{_HEADER} ?[:=] {{0,8}}(?![a-z]{{1,15}}[.!?:]?(?!{_IN_TOKEN}))({_IN_TOKEN}{{6,}})",
    rf"bearer {{1,8}}(?![a-z.]{{1,24}}(?!{_IN_TOKEN}))({_IN_TOKEN}{{16,}})",
    # A query apart from its URL, as error trackers store it.
    rf"(?<![\w-]){_SIGNING}({_IN_TOKEN}{{8,}})",
)

# Text with none of these, which is most text, cannot match any rule.
_CUES = (
    *("sume_", "mcp_", "whsec_", "artf_", "asset_", "media.sume", "@"),
    *("authorization", "x-api-key", "bearer ", "signature", "credential="),
    *("sig=", "token=", "password="),
)

_credentials: tuple[str, ...] = ()


def learn_credential(value: str) -> None:
    """Hide this value from now on, whatever it looks like."""
    global _credentials
    if len(value) >= MIN_CREDENTIAL and value not in _credentials:
        known_by_shape = re.fullmatch(r"(sume_live|mcp_at)_[\w-]{16,}", value, re.ASCII)
        if not known_by_shape:
            _credentials = (*_credentials[1 - MAX_CREDENTIALS :], value)


@overload
def redact(value: str) -> str: ...
@overload
def redact(value: T) -> T: ...
def redact(value: Any) -> Any:
    """Return text or JSON-like data with its secrets masked. The original is never changed.

    A value with no secret is returned as it is. Any other object that shows a secret when printed
    is replaced by its masked text.
    """
    return _redact_value(value, {}, MAX_NESTING)


def redact_text(text: str) -> str:
    spans = sorted(_secrets(text, MAX_ESCAPING)) if may_hold_secret(text) else None
    if not spans:
        return text
    pieces, position = [], 0
    for start, end in spans:
        if start > position or not pieces:
            pieces += [text[position:start], MASK]
        position = max(position, end)
    return "".join(pieces) + text[position:]


def may_hold_secret(text: str) -> bool:
    return "%" in text or "\\" in text or _has_cue(text)


def printable(text: object, limit: int = 300) -> str:
    """Someone else's text, made fit for one line of a log or a terminal."""
    clean = redact_text(str(text))
    line = "".join(c if c.isprintable() else " " for c in clean[:limit])
    return line + "..." * (len(clean) > limit)


def _has_cue(text: str) -> bool:
    lowered = text.lower()
    for cue in _CUES:  # plain loops: this runs for every log line, and any() costs twice as much
        if cue in lowered:
            return True
    for credential in _credentials:  # noqa: SIM110
        if credential in text:
            return True
    return False


def _secrets(text: str, layers: int) -> Iterator[Span]:
    """Where the secrets are, in the text as written and under each layer of escaping."""
    if _has_cue(text):
        yield from _plain_secrets(text)
    if not layers:
        return
    unescaped, positions, shifts = _unescape(text)
    if positions:
        for start, end in _secrets(unescaped, layers - 1):
            yield (
                start + shifts[bisect_left(positions, start)],
                end + shifts[bisect_left(positions, end)],
            )


def _plain_secrets(text: str) -> Iterator[Span]:
    for rule in _RULES:
        for match in _compiled(rule).finditer(text):
            yield match.span(1)
    for query in _compiled(rf"\?({_IN_URL}++)").finditer(text):
        if _compiled(rf"[?&;]{_SIGNING}").search(query[0]):
            yield query.span(1)
    for credential in _credentials:
        start = text.find(credential)
        while start >= 0:
            yield start, start + len(credential)
            start = text.find(credential, start + len(credential))


def _unescape(text: str) -> tuple[str, list[int], list[int]]:
    """Undo one layer. Also gives where each escape went, and the length lost up to there."""
    positions: list[int] = []
    shifts = [0]

    def decode(escape: re.Match[str]) -> str:
        positions.append(escape.start() - shifts[-1])
        shifts.append(shifts[-1] + len(escape[0]) - 1)
        code, letter = escape[1], escape[2]
        return chr(int(code, 16)) if code else " " if letter in "nrt" else letter

    escapes = _compiled(r"""(?:%|\\u00)([0-9a-f]{2})|\\(?-i:([/\\"nrt]))""")
    return escapes.sub(decode, text), positions, shifts


@cache
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.ASCII | re.IGNORECASE)  # on first use, to keep import quick


def _redact_value(value: Any, done: dict[int, Any], depth: int) -> Any:
    if isinstance(value, str):
        return redact_text(value)
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, bytes):
        clean = redact_text(value.decode("latin-1")).encode("latin-1")
        return value if clean == value else clean
    if not isinstance(value, Mapping | list | tuple):
        return _redact_object(value)
    if id(value) not in done:
        done[id(value)] = MASK  # what a cycle, or nesting past the limit, turns into
        if depth:
            done[id(value)] = _redact_container(value, done, depth - 1)
    return done[id(value)]


def _redact_container(value: Any, done: dict[int, Any], depth: int) -> Any:
    if isinstance(value, Mapping):
        pairs = list(value.items())
        done[id(pairs)] = pairs  # keeps a mapping's short-lived items from sharing an id
        clean = [_redact_container(pair, done, depth) for pair in pairs]
        return value if _same(clean, pairs) else dict(clean)
    items = [_redact_value(item, done, depth) for item in value]
    if len(items) == 2 and _is_secret_header(value[0]) and items[1] is value[1]:
        items[1] = _mask_header(value[1])
    if _same(items, value):
        return value
    return items if isinstance(value, list) else tuple(items)


def _is_secret_header(name: object) -> bool:
    name = name.decode("latin-1") if isinstance(name, bytes) else name
    return isinstance(name, str) and name.lower().replace("_", "-").endswith(_SECRET_HEADERS)


def _mask_header(value: object) -> object:
    if not isinstance(value, str | bytes) or not value or _is_secret_header(value):
        return value
    return value if MASK in str(value) else MASK


def _redact_object(value: object) -> object:
    try:
        shown = (str(value), repr(value))
    except Exception:
        return value  # what cannot be printed cannot leak
    return value if all(redact_text(text) == text for text in shown) else redact_text(shown[0])


def _same(left: Any, right: Any) -> bool:
    return all(a is b for a, b in zip(left, right, strict=True))
