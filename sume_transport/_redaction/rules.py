"""What counts as a secret, in text that is not escaped.

These rules see every log line of the process, so a false alarm damages someone's log. Sume's own
secrets are known by their prefix. Any other value is a secret only if it is in a place where
secrets go, such as a header or a query, and is not a word, a number or a name from source code.

There are three sources of secrets:

    _RULES            a lead, such as "bearer ", followed by a value
    _signed_queries   the whole query of a URL that is signed
    _credentials      exact values that a Sume call has sent

The text may come from anyone, so every pattern must run in linear time. That is why repeats have
an upper bound or are possessive (`*+`, `{0,8}+`), which stops `re` from backtracking into them.
"""

import re
from collections.abc import Callable, Collection, Iterator
from functools import cache, lru_cache
from typing import NamedTuple

Span = tuple[int, int]  # the start and end of a slice

MASK = "[redacted]"
MIN_CREDENTIAL = 16  # characters; a shorter value could be an ordinary word
MAX_CREDENTIALS = 256  # each one is a substring search in every log line


class _Rule(NamedTuple):
    """One kind of secret.

    `secret` is tried after each lead. When it fails, it must not have read past the next lead, or
    a text that is full of leads would take quadratic time.
    """

    cues: tuple[str, ...]  # the rule is skipped unless the text has one of these substrings
    lead: str  # the pattern before the secret, which is matched against the text in lower case
    secret: str  # the pattern to mask, which is matched against the text as it is


# The characters that a secret may have. Control characters end it, so colour codes are kept.
_IN_URL = r"""[^\x00-\x20"'<>\\]"""
_IN_QUERY = r"""[^\x00-\x20"'<>\\?]"""
_IN_TOKEN = r"""[^\x00-\x20"'<>\\,;&()\[\]{}]"""
_WORD_START = r"(?:(?<![a-z])|(?<=%..)|(?<=%25..))"  # "%2B" ends in a letter, but is no word
_SPACE = r"[ \t+]"  # a form writes a space as a plus
_COLOURS = r"(?:\x1b\[[\d;]{0,12}m){0,3}+"  # structlog colours a name and its value

# Ordinary values, which are not masked even in a place where secrets go.
_WORD = r"[A-Z]?[a-z.]{1,15}(?:\+[A-Z]?[a-z.]{1,15}){0,5}|[A-Z]{1,15}"  # denied, John+Smith
_NUMBER = r"-?\d{1,7}(?:\.\d{1,20})?|\d{4}-\d\d-\d\d(?:T[\d:.+Z-]{5,24})?"  # 125.00, or a date
_PART = r"_{0,2}(?:[A-Z]{1,20}|[A-Za-z][a-z]{0,20}(?:[A-Z][a-z]{2,20}){0,5})\d{0,3}"
_CODE = rf"{_PART}(?:[._]{_PART}){{1,8}}|{_PART}(?=[(\[])"  # settings.DB_PASSWORD, getToken()
_PHRASE = r"[A-Za-z][a-z]{0,15}(?:[ _-][A-Za-z][a-z]{0,15}){0,12}"  # content-type, not given
_PLACEHOLDER = r"\$?\{[\w.]{0,40}\}|%s|%\(\w{1,40}\)s|<\w{1,40}>|\*{1,40}"  # {password}, ***


def _unless(*ordinary: str, before: str = rf"[.!?:`]{{0,3}}(?!{_IN_TOKEN})") -> str:
    """A lookahead that fails if the whole value, up to `before`, is one of the ordinary ones."""
    return rf"(?!(?:{'|'.join(ordinary)}){before})"


_NOT_PROSE = _unless(_WORD, _NUMBER)
_NOT_PROSE_OR_CODE = _unless(_WORD, _NUMBER, _CODE)
_QUOTED = r"""[^"'\\\x00-\x1f]+"""
_QUOTED_NOT_PROSE = _unless(_WORD, _NUMBER, _PHRASE, _PLACEHOLDER, before=r"""\.?(?:["']|\Z)""")

# Headers that hold a secret, also in WSGI's spelling (HTTP_X_API_KEY). X-Amz-Signature and its
# like count as headers, since they look the same once a query has been parsed into a dict.
_KEY_HEADER = r"x[-_](?:api[-_]key|(?:[a-z0-9]{1,12}[-_]){1,3}signature)"
_KEY_CUES = ("api-key", "api_key", "signature")
_AUTHORIZATION = (  # and not "payment_authorization"
    r"authorization(?:(?<![\w-].{13})|(?<=proxy[-_].{13})|(?<=http_.{13}))"
)
_COLON = rf"{_COLOURS} ?[:=]{_SPACE}{{0,8}}+{_COLOURS}"
_OPENING_QUOTE = r"""\[?b?["']"""
_THEN_QUOTED = rf"""["']?{_COLON}{_OPENING_QUOTE}"""  # as in a dict or JSON
_THEN_PAIRED = rf"""["'],{_SPACE}?{_OPENING_QUOTE}"""  # as in a list of pairs
_SCHEME = rf"(?:bearer|basic|token|(?:api-?)?key){_SPACE}{{1,8}}+"
_NO_SCHEME = f"(?!{_SCHEME})"
_NOT_A_NAME = _unless(r"[A-Za-z]{1,15}(?:-[A-Za-z]{1,15}){1,4}|(?i:authorization)", before="[\"']")

# Parameters that sign a URL. Each has a lookbehind that rules out longer names: "token" is a
# secret, and "page_token" is not. It comes after the name, since `re` searches fastest for a
# pattern that starts with a literal.
_SIGNING = {
    "signature=": "",
    "sig=": r"(?<![a-z0-9]sig=)",
    "sign=": r"(?<![a-z0-9]sign=)",
    "hmac=": "",
    "-credential=": "",
    "token=": r"(?:(?<![\w-]token=)|(?<=access_token=)|(?<=refresh_token=))",
    "security-token=": "",
    "api_key=": r"(?<![\w-]api_key=)",
    "password=": r"(?<![\w-]password=)",
}
_SIGNING_NAME = f"=(?i:{'|'.join(f'(?<={name}){before}' for name, before in _SIGNING.items())})"
_SIGNED_BY_NAME = (
    rf"{_SIGNING_NAME}{_NOT_PROSE}{_IN_TOKEN}{{6}}"
    rf"|[?&;](?i:x-[a-z]{{1,12}}-signature|password)=(?!{_PLACEHOLDER}){_IN_TOKEN}"
)
# Under any other name, a signature is a long random value beside an expiry or after a media file.
_LONG_PARAMETER = r"[?&;~]([\w.-]{1,40}+)=([\w+/-]{20,200})"
_IDENTIFIER = r"(?i)v|ver|rev|etag|.*(?:id|version|cursor|after|before)|.*(?:page|next|contin).*"
_SHORT_EXPIRIES = "e ex exp se oe deadline".split()
_EXPIRY = rf"(?i)[?&;=~](?:{'|'.join(_SHORT_EXPIRIES)}|[\w-]{{0,20}}expir[a-z_-]{{1,12}})=\d"
_MEDIA_TYPES = "png jpg jpeg webp gif avif heic tif tiff mp3 mp4 m4a m4v mov webm m3u8 wav flac"
_MEDIA_FILE = rf"(?i)\.(?:{'|'.join(_MEDIA_TYPES.split())})\Z"

_RULES = (
    _Rule(
        ("sume_",),
        rf"sume_(?<!{_WORD_START}(?:re|as)sume_)(?<!{_WORD_START}consume_)(?:live|test)_",
        r"(?<=[a-z]_)[\w-]{16,}",  # in capitals, it is the name of a variable
    ),
    _Rule(("mcp_",), r"mcp_(?:at|rt|ac|dc)_", r"(?<=[a-z]_)[\w.~+/=-]{8,}(?<!\.)"),
    _Rule(("whsec_",), r"whsec_", r"(?<=[a-z]_)[\w.~+/=-]{8,}(?<!\.)"),
    _Rule(("artf_",), r"artf_", r"[\w-]{16,}"),
    _Rule(("asset_",), r"asset_", r"(?!\d{16,31}(?![0-9a-f]))[0-9a-f]{16,}"),  # not a timestamp
    _Rule(("media.sume",), r"media\.sume\.com(?::\d{1,5})?/", rf"{_IN_TOKEN}+(?<![.:])"),
    # A URL's password. In "host:8443?to=a@b.c", what follows the colon is a port, and is kept.
    _Rule(
        ("@",),
        r"""://[^\s/:"?#\[]*+:(?!/|\d{1,5}[?#,;'|)\]\\\x1b])""",
        _unless(_PLACEHOLDER, before="@") + r'[^\s/"]+(?=@)',
    ),
    # A signature apart from its URL, as error trackers store it.
    *(
        _Rule((name,), name + before, rf"{_NOT_PROSE_OR_CODE}{_IN_TOKEN}{{8,}}")
        for name, before in _SIGNING.items()
    ),
    # "Authorization" with a scheme, such as "Bearer", is a header. With none, it may be prose
    # about a payment, so more values are kept. Each has a rule for quoted and for bare values.
    _Rule(
        ("authorization",),
        rf"authorization(?:{_THEN_QUOTED}|{_THEN_PAIRED}){_SCHEME}",
        _unless(_PLACEHOLDER, before="[\"']") + _QUOTED,
    ),
    _Rule(
        ("authorization",),
        rf"{_AUTHORIZATION}(?:{_THEN_QUOTED}|{_THEN_PAIRED}){_NO_SCHEME}",
        _QUOTED_NOT_PROSE + _QUOTED,
    ),
    _Rule(
        ("authorization",),
        rf"authorization{_COLON}{_SCHEME}",
        rf"(?:(?<=(?i:bearer|.basic).)|{_NOT_PROSE}){_IN_TOKEN}{{6,}}",  # not "token expired"
    ),
    _Rule(
        ("authorization",),
        rf"{_AUTHORIZATION}{_COLON}{_NO_SCHEME}",
        rf"{_NOT_PROSE_OR_CODE}{_IN_TOKEN}{{6,}}",
    ),
    _Rule(("bearer",), rf"bearer{_SPACE}{{1,8}}+", rf"{_NOT_PROSE_OR_CODE}{_IN_TOKEN}{{16,}}"),
    # The headers that hold nothing but a secret.
    _Rule(_KEY_CUES, rf"{_KEY_HEADER}{_THEN_QUOTED}", _QUOTED),
    _Rule(_KEY_CUES, rf"{_KEY_HEADER}{_THEN_PAIRED}", _NOT_A_NAME + _QUOTED),
    _Rule(_KEY_CUES, rf"{_KEY_HEADER}{_COLON}", rf"{_NOT_PROSE_OR_CODE}{_IN_TOKEN}{{6,}}"),
    _Rule(("signature",), rf"x-sume-webhook-signature{_COLON}", rf"(?=[\w-]{{1,16}}=){_IN_URL}+"),
)


def _any_of(words: Collection[str]) -> str:
    """A pattern that finds any of these words in one pass. They must end in the same character.

    `re` is quick to find one literal, and slow with alternatives. So this finds that last
    character, and then looks behind it: first roughly, which rules out most places, then exactly.
    """
    (last,) = {word[-1] for word in words}
    shortest = min(map(len, words))
    columns = zip(*(word[-shortest:] for word in words), strict=True)
    roughly = "".join(f"[{re.escape(''.join(sorted(set(column))))}]" for column in columns)
    exactly = "|".join(f"(?<={re.escape(word)})" for word in words)
    return f"{re.escape(last)}(?<={roughly})(?:{exactly})"


_CUES = frozenset(cue for rule in _RULES for cue in rule.cues)
_PREFIXES = ("sume_", "mcp_", "whsec_", "artf_", "asset_")
_WORD_CUES = _CUES.difference(_PREFIXES, _SIGNING)
_ANY_SIGNING_NAME = re.compile(_any_of(_SIGNING))  # it sees many log lines, so is compiled now
_ANY_PREFIX = _any_of(_PREFIXES)
_ANY_SHORT_EXPIRY = _any_of([f"{sign}{name}=" for sign in "?&;=~" for name in _SHORT_EXPIRIES])
_ANY_MEDIA_QUERY = _any_of([f".{extension}?" for extension in _MEDIA_TYPES.split()])
_ANY_LONG_VALUE = r"=[\w+/-]{20}"

# All that `has_cue` looks for is made of these characters. `text` relies on that to skip escapes.
CUE_CHARACTER = r"[\w+./:=?@-]"

# Each credential and its cue, oldest first. It is read through a copy, so it needs no lock.
_credentials: dict[str, str] = {}


def learn_credential(value: str) -> None:
    """Hide this value from now on, whatever it looks like."""
    if value in _credentials or len(value) < MIN_CREDENTIAL or _is_known_by_shape(value):
        return
    _credentials[value] = max(compiled(f"{CUE_CHARACTER}*").findall(value), key=len)
    for oldest in tuple(_credentials)[:-MAX_CREDENTIALS]:
        _credentials.pop(oldest, None)


def has_cue(text: str) -> bool:
    """Whether the text could hold a secret. False is certain, and True calls for a search.

    This is most of what a log line costs, so it is written out, and not a loop over `_CUES`. A
    search for one character is by far the fastest, so each group of cues is guarded by a character
    that they share. A property test holds this to the rules.
    """
    if _credentials:
        for cue in tuple(_credentials.values()):
            if cue in text:
                return True
    low = text.lower()
    if "_" in low and (
        "sume_" in low or "mcp_" in low or "whsec_" in low or "artf_" in low or "asset_" in low
    ):
        return True
    if "=" in low and (_ANY_SIGNING_NAME.search(low) or _has_long_parameter(low)):
        return True
    return (
        ("x" in low and ("api-key" in low or "api_key" in low or "signature" in low))
        or ("z" in low and "authorization" in low)
        or ("@" in low and "://" in low)
        or "media.sume" in low
        or "bearer" in low
    )


def find_secrets(text: str, spend: Callable[[int], None]) -> Iterator[Span]:
    """Yields the span of each secret, in no order. Spans may overlap.

    `spend` is called with the cost of each piece of work, and may raise to end the search.
    """
    # Offsets must agree in both texts, and U+0130 is the one letter that becomes two in lower case.
    lowered = text.replace("\u0130", "i").lower()
    cues = _cues_in(lowered)
    for rule in _RULES:
        if cues.isdisjoint(rule.cues):
            continue
        spend(len(text) // 100)
        secret, covered = compiled(rule.secret), 0
        for lead in compiled(rule.lead).finditer(lowered):
            spend(10)
            found = secret.match(text, lead.end()) if lead.end() >= covered else None
            if found:
                covered = found.end()
                yield found.span()
    # Reading each query is slow, so first see whether the text has what any signed one needs.
    has_name = not cues.isdisjoint(_SIGNING) and compiled(_SIGNING_NAME).search(text)
    if has_name or _may_have_unnamed_signature(lowered):
        yield from _signed_queries(text, spend)
    for credential in tuple(_credentials):
        start = text.find(credential)
        while start >= 0:
            yield start, start + len(credential)
            start = text.find(credential, start + len(credential))


@lru_cache(1024)
def is_secret_header(name: str) -> bool:
    return bool(compiled(rf"(?:{_KEY_HEADER}|{_AUTHORIZATION})\Z").search(name.lower()))


def masked_header(name: str, value: str) -> str:
    """The value of a secret header, with all but its scheme masked."""
    scheme = compiled(f"(?i){_SCHEME}").match(value)
    if scheme:
        return scheme[0] + MASK
    is_prose = name.lower().endswith("authorization") and not re.match(_QUOTED_NOT_PROSE, value)
    return value if is_prose or not value else MASK


@cache
def compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.ASCII | re.DOTALL)  # on first use, to keep import quick


@lru_cache(MAX_CREDENTIALS)
def _is_known_by_shape(credential: str) -> bool:
    """Whether a rule finds it anyway, so that it need not take a place in `_credentials`."""
    return bool(compiled(r"(sume_live|mcp_at)_[\w-]{16,}").fullmatch(credential))


def _cues_in(lowered: str) -> set[str]:
    candidates = [*_WORD_CUES]
    if compiled(_ANY_PREFIX).search(lowered):
        candidates += _PREFIXES
    if _ANY_SIGNING_NAME.search(lowered):
        candidates += _SIGNING
    return {cue for cue in candidates if cue in lowered}


def _has_long_parameter(lowered: str) -> bool:
    return "?" in lowered and compiled(_ANY_LONG_VALUE).search(lowered) is not None


def _may_have_unnamed_signature(lowered: str) -> bool:
    """Whether the text has both a long value and an expiry or a media file, in any of its URLs."""
    return _has_long_parameter(lowered) and bool(
        "expir" in lowered
        or compiled(_ANY_MEDIA_QUERY).search(lowered)
        or compiled(_ANY_SHORT_EXPIRY).search(lowered)
    )


def _signed_queries(text: str, spend: Callable[[int], None]) -> Iterator[Span]:
    """The whole query of each signed URL, since its other parameters often name the credential."""
    covered = 0
    for query in compiled(rf"\?{_IN_QUERY}{{6,}}").finditer(text):
        spend(20 + len(query[0]) // 4)
        start = query.start()
        end_of_path = text[max(0, start - 5) : start]
        if start >= covered and _is_signed(end_of_path, query[0]):
            # Punctuation at the end belongs to the sentence around the URL.
            rest = compiled(f"{_IN_URL}+(?<![),.;:])").match(text, start + 1)
            assert rest
            covered = rest.end()
            yield rest.span()


def _is_signed(end_of_path: str, query: str) -> bool:
    if compiled(_SIGNED_BY_NAME).search(query):
        return True
    if not (compiled(_MEDIA_FILE).search(end_of_path) or compiled(_EXPIRY).search(query)):
        return False
    parameters = (found.groups() for found in compiled(_LONG_PARAMETER).finditer(query))
    return any(
        _looks_random(value) and not compiled(_IDENTIFIER).fullmatch(name)
        for name, value in parameters
    )


def _looks_random(value: str) -> bool:
    """True of hex and base64, whose runs of one kind of character are short. Not of a UUID."""
    if compiled("[0-9a-fA-F]{24}").search(value):
        return not value.isdigit()
    if compiled("[0-9a-fA-F]{8}-(?:[0-9a-fA-F]{4}-){3}").search(value):
        return False
    runs = compiled(r"[A-Z][a-z]{3,}|[a-z]+|[A-Z]+|\d+").findall(value)
    return 3 * len(runs) > len(value)
