"""Finding secrets in text and data, however they are escaped, in linear time."""

import re
from array import array
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from itertools import accumulate, chain
from typing import Any, NamedTuple, TypeVar, overload

T = TypeVar("T")
Span = tuple[int, int]

MASK = "[redacted]"
MIN_CREDENTIAL = 16  # characters; a shorter value could be an ordinary word
MAX_CREDENTIALS = 256  # each one is a substring search in every log line
MAX_ESCAPING = 3  # layers, such as a URL in a URL in JSON
MAX_NESTING = 64  # containers; a masked copy is cut below this, well short of the recursion limit
MAX_PASSES = 4  # ordinary text settles in two


class _Rule(NamedTuple):
    """One kind of secret. To stay linear, a pattern that fails must stop by the next lead."""

    cues: tuple[str, ...]  # every lead holds one, and a substring is far quicker to rule out
    lead: str  # what stands before the secret, in lower case
    secret: str


_IN_URL = r"""[^\s"'<>\\]"""
_IN_QUERY = r"""[^\s"'<>\\?]"""
_IN_TOKEN = r"""[^\s"'<>\\,;&()\[\]{}]"""
_NOT_A_WORD = rf"(?![A-Z]?[a-z.]{{1,15}}[!?:]?(?!{_IN_TOKEN}))"  # as in "Authorization: denied"
_WORD_START = r"(?:(?<![a-z])|(?<=%..)|(?<=%25..))"  # an escape may end in a letter
_SPACE = r"[ \t+]"  # a form writes a space as a plus

_HEADERS = (
    *("authorization", "x-api-key", "x-sume-webhook-signature"),
    *("x-amz-signature", "x-goog-signature"),  # a signed URL's query, once it has been parsed
)
_HEADER_CUES = ("authorization", "-api-key", "_api_key", "signature")
_HEADER = f"(?:{'|'.join(_HEADERS)})".replace("-", "[-_]")  # WSGI writes HTTP_X_API_KEY
_COLON = rf" ?[:=]{_SPACE}{{0,8}}+"
_SCHEME = rf"(?:bearer|basic|token|(?:api-?)?key){_SPACE}{{1,8}}+"

_SIGNING_CUES = ("signature", "credential=", "token=", "sig=", "password=")
_SIGNING = (
    r"(?:x-(?:amz|goog)-(?:signature|credential|security-token)"
    r"|signature|sig|(?:access_|refresh_)?token|password)="
)

_RULES = (
    _Rule(
        ("sume_",),
        rf"sume_(?<!{_WORD_START}(?:re|as)sume_)(?<!{_WORD_START}consume_)(?:live|test)_",
        r"(?<=[a-z]_)[\w-]{16,}",  # in capitals, it is the name of a variable
    ),
    _Rule(("mcp_", "whsec_"), r"mcp_(?:at|rt|ac|dc)_|whsec_", r"(?<=[a-z]_)[\w.~+/=-]{8,}(?<!\.)"),
    _Rule(("artf_",), r"artf_", r"[\w-]{16,}"),
    _Rule(("asset_",), r"asset_", r"[0-9a-f]{16,}"),
    _Rule(("media.sume",), r"media\.sume\.com(?::\d{1,5})?/", rf"{_IN_TOKEN}+"),
    # A URL's password.
    _Rule(("@",), r'://[^\s/:"]*+:(?!/)', r'[^\s/"]+(?=@)'),
    # A signed URL's whole query, and a signature apart from its URL, as error trackers store it.
    _Rule(_SIGNING_CUES, rf"\?(?={_IN_QUERY}*?(?<=[?&;]){_SIGNING})", rf"{_IN_URL}+"),
    _Rule(_SIGNING_CUES, rf"(?<![\w-]){_SIGNING}", rf"{_NOT_A_WORD}{_IN_TOKEN}{{8,}}"),
    # A header in quotes, as in a dict, a list of pairs or JSON.
    _Rule(
        _HEADER_CUES,
        rf"""{_HEADER}(?:["']?{_COLON}|["'],{_SPACE}?)\[?b?["'](?:{_SCHEME})?""",
        r"""[^"'\\\n]+""",
    ),
    # A header as it is sent.
    _Rule(_HEADER_CUES, rf"{_HEADER}{_COLON}{_SCHEME}", rf"{_IN_TOKEN}{{6,}}"),
    _Rule(_HEADER_CUES, rf"{_HEADER}{_COLON}(?!{_SCHEME})", rf"{_NOT_A_WORD}{_IN_TOKEN}{{6,}}"),
    _Rule(("signature",), rf"x-sume-webhook-signature{_COLON}", rf"(?=[\w-]{{1,16}}=){_IN_URL}+"),
    _Rule(("bearer",), rf"bearer{_SPACE}{{1,8}}+", rf"{_NOT_A_WORD}{_IN_TOKEN}{{16,}}"),
)
_CUES = tuple(dict.fromkeys(cue for rule in _RULES for cue in rule.cues))
_POSSIBLE_CUES = [  # by whether the text has an underscore, then an equals sign
    [
        [c for c in _CUES if (under or "_" not in c) and (equals or "=" not in c)]
        for equals in (0, 1)
    ]
    for under in (0, 1)
]

# Undone one kind at a time: the "%2F" in a URL's password must outlast the JSON around the URL.
_ESCAPES = {
    "%": r"(%[0-9A-Fa-f]{2})",
    "\\": r"""(\\(?:u00[0-9A-Fa-f]{2}|x[0-9a-f]{2}|[\\/"'nrt]))""",
}

_credentials: dict[str, None] = {}  # oldest first; read through a copy, so it needs no lock


def learn_credential(value: str) -> None:
    """Hide this value from now on, whatever it looks like."""
    if value in _credentials or len(value) < MIN_CREDENTIAL or _is_known_by_shape(value):
        return
    _credentials[value] = None
    for oldest in tuple(_credentials)[:-MAX_CREDENTIALS]:
        _credentials.pop(oldest, None)


@overload
def redact(value: str) -> str: ...
@overload
def redact(value: T) -> T: ...
def redact(value: Any) -> Any:
    """Return text or JSON-like data with its secrets masked. The original is never changed.

    A value with no secret is returned as it is. Any other object that shows a secret when printed
    is replaced by its masked text.
    """
    try:
        return _masked_copy(value, {}, MAX_NESTING) if _holds_secret(value) else value
    except Exception:
        return MASK  # a container that cannot be read cannot be cleared


def redact_text(text: str) -> str:
    """Return the text with its secrets masked: the very same object if it has none."""
    if not ("%" in text or "\\" in text or _has_cue(text)):
        return text
    # A mask changes what its neighbours stand next to, so go on until nothing more shows.
    for _ in range(MAX_PASSES):
        spans = _secrets(text, MAX_ESCAPING, {})
        if not spans or (masked := _mask(text, spans)) == text:
            return text
        text = masked
    return MASK


def printable(text: object, limit: int = 300) -> str:
    """Someone else's text, made fit for one line of a log or a terminal."""
    clean = redact_text(next(printed_forms(text), ""))
    line = "".join(c if c.isprintable() else " " for c in clean[:limit])
    return line + "..." if len(clean) > limit else line


def printed_forms(value: object) -> Iterator[str]:
    """Its `str`, then its `repr`. One that raises is left out: it cannot leak."""
    for show in (str, repr):
        with suppress(Exception):
            yield show(value)


# Text


@cache
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.ASCII)  # on first use, to keep import quick


@lru_cache(MAX_CREDENTIALS)
def _is_known_by_shape(credential: str) -> bool:
    return bool(_compiled(r"(sume_live|mcp_at)_[\w-]{16,}").fullmatch(credential))


def _has_cue(text: str) -> bool:
    # This runs for every log line. Plain loops, because any() costs twice as much.
    lowered = text.lower()
    for cue in _POSSIBLE_CUES["_" in text]["=" in text]:
        if cue in lowered:
            return True
    if _credentials:
        for credential in tuple(_credentials):
            if credential in text:
                return True
    return False


def _mask(text: str, spans: list[Span]) -> str:
    edges = [0, *chain.from_iterable(spans), len(text)]
    return MASK.join(text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))


def _secrets(text: str, layers: int, known: dict[tuple[str, int], list[Span]]) -> list[Span]:
    """Where the secrets are, in the text as written and under each layer of escaping."""
    if (text, layers) not in known:  # two layers undone in either order mostly give one text
        spans = list(_plain_secrets(text)) if _has_cue(text) else []
        for sign, escape in _ESCAPES.items():
            if not layers or sign not in text or (meant := _unescaped(text, escape)) == text:
                continue
            if hidden := _secrets(meant, layers - 1, known):
                spans += _as_written(hidden, text, escape)
        known[text, layers] = _merged(spans)
    return known[text, layers]


def _merged(spans: list[Span]) -> list[Span]:
    """In order, with one span for each run of those that overlap or touch."""
    runs: list[Span] = []
    for span in sorted(spans):
        if not runs or span[0] > runs[-1][1]:
            runs.append(span)
        elif span[1] > runs[-1][1]:
            runs[-1] = runs[-1][0], span[1]
    return runs


def _plain_secrets(text: str) -> Iterator[Span]:
    lowered = text.replace("\u0130", "i").lower()  # the one letter that grows in lower case
    cues = {cue for cue in _CUES if cue in lowered}
    for rule in _RULES:
        if cues.isdisjoint(rule.cues):
            continue
        secret, covered = _compiled(rule.secret), 0
        for lead in _compiled(rule.lead).finditer(lowered):
            if lead.end() >= covered and (found := secret.match(text, lead.end())):
                covered = found.end()
                yield found.span()
    for credential in tuple(_credentials):
        start = text.find(credential)
        while start >= 0:
            yield start, start + len(credential)
            start = text.find(credential, start + len(credential))


def _unescaped(text: str, escape: str) -> str:
    pieces = _compiled(escape).split(text)  # plain, an escape, plain, and so on
    pieces[1::2] = map(_character, pieces[1::2])
    return "".join(pieces)


@cache
def _character(escape: str) -> str:
    if len(escape) > 2:
        return chr(int(escape[-2:], 16))
    return {"n": "\n", "r": "\r", "t": "\t"}.get(escape[1], escape[1])


def _as_written(spans: list[Span], text: str, escape: str) -> Iterator[Span]:
    """Turn places in the unescaped text into places in `text`."""
    written = list(map(len, _compiled(escape).split(text)))
    # For each escape: where its character is, and how much longer `text` is before it.
    places = array("q", accumulate((plain + 1 for plain in written[::2]), initial=-1))[1:]
    extra = array("q", accumulate((length - 1 for length in written[1::2]), initial=0))
    for start, end in spans:
        yield start + extra[bisect_left(places, start)], end + extra[bisect_left(places, end)]


# Data


def _holds_secret(value: object) -> bool:
    """Search without recursion, so that clean data may be cyclic or of any depth."""
    pending = [value]
    seen: dict[int, object] = {}  # holds each container, or a short-lived one could lend its id
    while pending:
        item = pending.pop()
        if (parts := _parts(item)) is None:
            if _masked_leaf(item) is not item:
                return True
        elif id(item) not in seen:
            seen[id(item)] = item
            if _is_secret_header(parts) and _masked_header(parts[1]) is not parts[1]:
                return True
            pending += parts
    return False


def _masked_copy(value: Any, copies: dict[int, tuple[object, object]], depth: int) -> Any:
    if (parts := _parts(value)) is None:
        return _masked_leaf(value)
    if not depth:
        return MASK
    if id(value) not in copies:
        copies[id(value)] = value, MASK  # what a cycle turns into
        # A mapping's pairs are no level of their own.
        below = depth if isinstance(value, Mapping) else depth - 1
        masked = [_masked_copy(part, copies, below) for part in parts]
        if _is_secret_header(parts):
            masked[1] = _masked_header(parts[1])
        changed = any(new is not old for new, old in zip(masked, parts, strict=True))
        copies[id(value)] = value, _rebuilt(value, masked) if changed else value
    return copies[id(value)][1]


def _parts(value: object) -> Sequence[Any] | None:
    if isinstance(value, str):  # by far the most common, and a check for Mapping is slow
        return None
    if isinstance(value, list | tuple):
        return value
    return list(value.items()) if isinstance(value, Mapping) else None


def _rebuilt(original: object, parts: list[Any]) -> object:
    if isinstance(original, tuple):
        return getattr(original, "_make", tuple)(parts)  # a named tuple keeps its names
    return dict(parts) if isinstance(original, Mapping) else parts


def _masked_leaf(value: object) -> object:
    if isinstance(value, str):
        return redact_text(value)
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, bytes):
        masked = redact_text(value.decode("latin-1")).encode("latin-1")
        return value if masked == value else masked
    forms = list(printed_forms(value))
    return value if all(redact_text(form) is form for form in forms) else redact_text(forms[0])


def _is_secret_header(pair: Sequence[object]) -> bool:
    if len(pair) != 2 or not isinstance(pair[1], str | bytes | list) or not pair[1]:
        return False
    name = pair[0].decode("latin-1") if isinstance(pair[0], bytes) else pair[0]
    return isinstance(name, str) and name.lower().replace("_", "-").endswith(_HEADERS)


def _masked_header(value: object) -> object:
    """Mask all but the scheme, as in text. Some libraries keep a list of values for each name."""
    masked: object = [MASK]
    if isinstance(value, bytes):
        masked = str(_masked_header(value.decode("latin-1"))).encode("latin-1")
    elif isinstance(value, str):
        scheme = _compiled(rf"(?i){_SCHEME}").match(value)
        masked = scheme[0] + MASK if scheme else MASK
    return value if masked == value else masked
