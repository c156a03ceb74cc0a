"""Masking the secrets in text, however it is escaped, and in nested data.

The rules know only plain text. So each layer of escaping is undone in turn, the rules run on the
result, and what they find is traced back to the characters as they were written. Only those are
replaced, so JSON stays JSON. The whole search takes linear time.

Data is never changed. A value that holds a secret is copied, and any other is returned as the very
same object, so callers use `is` to learn whether anything was masked.

Nothing here catches an exception around plain data. A signal handler may raise between any two
lines, as Celery's time limit does, and its exception must reach the application.
"""

import math
import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from itertools import chain
from typing import Any, TypeVar, overload

from .rules import (
    MASK,
    Span,
    compiled,
    find_secrets,
    has_cue,
    is_secret_header,
    learn_credential,
    masked_header,
)

__all__ = ["MASK", "learn_credential", "printable", "redact", "redact_text"]

T = TypeVar("T")
Fields = list[tuple[Any, Any]]  # the names and values in a dict or an object

MAX_ESCAPING = 3  # layers, such as a URL in a URL in JSON
MAX_PASSES = 4  # ordinary text settles in two
MAX_NESTING = 64  # containers; a masked copy is cut below this, well short of the recursion limit

# Linear time can still be seconds, so the search of a long text has a budget. It is counted in
# steps, of which one is about the work of undoing one escape. A text that overspends is cut.
NEVER_CUT = 100_000  # characters; up to this length there is no budget
FREE_STEPS = 1_000_000
STEPS_FOR_A_CHARACTER = 0.5

_NO_TEXT = frozenset({int, float, bool, type(None)})
_COLLECTIONS: tuple[Any, ...] = (list, tuple, set, frozenset)

# Each kind is undone by itself. In JSON, a URL's password may be "a%2Fb": undoing both kinds at
# once would turn that into "a/b", and the password would seem to end at the slash.
_ESCAPES = {
    "%": r"%[0-9A-Fa-f]{2}",
    "\\": r"""\\(?:u00[0-9A-Fa-f]{2}|x[0-9a-f]{2}|[\\/"'nrt])""",
}

# The escapes that could hide a cue: those of a `rules.CUE_CHARACTER`, and of "%" or a backslash,
# which could begin another escape. Most are of spaces, quotes, newlines or accents, and cannot.
_CUE_CODE = r"(?i:2[5bdef]|3[0-9adf]|4[0-9a-f]|5[0-9acf]|6[1-9a-f]|7[0-9a])"
_ESCAPED_CUES = {"%": f"%{_CUE_CODE}", "\\": rf"\\(?:[\\/]|(?:u00|x){_CUE_CODE})"}


@overload
def redact(value: str) -> str: ...
@overload
def redact(value: T) -> T: ...
def redact(value: Any) -> Any:
    """Return text or JSON-like data with its secrets masked. The original is never changed.

    `value` is text, bytes, or mappings, lists, tuples and sets of them. One with no secret is
    returned as it is. Any other object that shows a secret when printed is replaced by its masked
    text.
    """
    return _PrintingMasker().mask(value)


def redact_text(text: str) -> str:
    """Return the text with its secrets masked: the very same object if it has none."""
    if not ("%" in text or "\\" in text or has_cue(text)):
        return text
    if len(text) <= NEVER_CUT:
        return _Search(steps=math.inf).mask(text)
    try:
        return _Search(steps=FREE_STEPS + STEPS_FOR_A_CHARACTER * len(text)).mask(text)
    except _OutOfSteps:
        kept = text[:NEVER_CUT].rpartition(" ")[0]  # half of a secret would not be recognised
    cut = f"[{len(text) - len(kept):,} characters cut: too costly to check for secrets]"
    return f"{redact_text(kept)} {cut}"


def printable(text: object, limit: int = 300) -> str:
    """Someone else's text, made fit for one line of a log or a terminal."""
    clean = redact_text(next(_printed_forms(text), ""))
    line = clean[:limit]
    if not line.isprintable():
        line = "".join(c if c.isprintable() else " " for c in line)
    return line + "..." if len(clean) > limit else line


def _printed_forms(value: object) -> Iterator[str]:
    """Yields its `str`, then its `repr`. One that raises is left out, since it cannot leak."""
    is_plain = type(value) in (str, bytes, int, float, bool, type(None), list, tuple, dict)
    failure = RecursionError if is_plain else Exception  # see the note on signals, above
    for show in (str, repr):
        try:
            form = show(value)
        except failure:
            continue
        yield form


class _OutOfSteps(Exception):
    pass


class _Search:
    """The search of one text, which raises `_OutOfSteps` when it has spent its budget."""

    def __init__(self, steps: float) -> None:
        self._steps = steps
        self._found: dict[tuple[str, int], list[Span]] = {}

    def mask(self, text: str) -> str:
        # Masking one secret can uncover the next: in "asset_<id>sig=<value>", "sig" starts a word
        # only once the id is gone. So repeat until nothing changes.
        for _ in range(MAX_PASSES):
            spans = self._secrets(text, MAX_ESCAPING)
            masked = _replaced(text, spans) if spans else text
            if masked == text:
                return text
            text = masked
        return MASK  # only a text that was made to do so keeps changing

    def _spend(self, steps: int) -> None:
        self._steps -= steps
        if self._steps < 0:
            raise _OutOfSteps

    def _secrets(self, text: str, layers: int) -> list[Span]:
        """The spans of the secrets in the text, and under up to `layers` layers of escaping."""
        if (text, layers) in self._found:  # two layers undone in either order mostly give one text
            return self._found[text, layers]
        self._spend(len(text) // 20)
        if has_cue(text):
            spans = list(find_secrets(text, self._spend))
        elif layers and _may_hide_cue(text):
            spans = []
        else:
            return []
        for sign, escape in _ESCAPES.items():
            if layers and sign in text:
                self._spend(len(text) // 30 + text.count(sign))
                spans += self._escaped_secrets(text, escape, layers)
        self._found[text, layers] = _merged(spans)
        return self._found[text, layers]

    def _escaped_secrets(self, text: str, escape: str, layers: int) -> list[Span]:
        parts = compiled(f"({escape})").split(text)  # every second part is an escape
        parts[1::2] = map(_character, parts[1::2])
        count = len(parts) // 2
        spans = self._secrets("".join(parts), layers - 1) if count else []
        if not spans:
            return []
        self._spend(count + 3 * len(spans))
        return _as_written(spans, compiled(escape).finditer(text))


def _may_hide_cue(text: str) -> bool:
    return any(sign in text and compiled(cue).search(text) for sign, cue in _ESCAPED_CUES.items())


@cache
def _character(escape: str) -> str:
    if len(escape) > 2:
        return chr(int(escape[-2:], 16))
    return {"n": "\n", "r": "\r", "t": "\t"}.get(escape[1], escape[1])


def _as_written(spans: list[Span], escapes: Iterator[re.Match[str]]) -> list[Span]:
    """Turn spans of the unescaped text into spans of the text that had these escapes."""
    places = []  # of each escape's character in the unescaped text
    extra = [0]  # how much longer the written text is, up to each escape
    for escape in escapes:
        places.append(escape.start() - extra[-1])
        extra.append(extra[-1] + len(escape[0]) - 1)
    return [
        (start + extra[bisect_left(places, start)], end + extra[bisect_left(places, end)])
        for start, end in spans
    ]


def _merged(spans: list[Span]) -> list[Span]:
    """In order, with one span for each run of those that overlap or touch."""
    runs: list[Span] = []
    for span in sorted(spans):
        if not runs or span[0] > runs[-1][1]:
            runs.append(span)
        elif span[1] > runs[-1][1]:
            runs[-1] = runs[-1][0], span[1]
    return runs


def _replaced(text: str, spans: list[Span]) -> str:
    edges = [0, *chain.from_iterable(spans), len(text)]
    return MASK.join(text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))


class Masker:
    """Makes the masked copy of one value. A subclass decides about objects that are not plain data.

    This class runs none of the data's own code. It reads containers through the built-in types'
    methods, and uses `type` where `isinstance` would evaluate a lazy proxy, such as Django's
    `request.user`.
    """

    def __init__(self) -> None:
        # The original and its copy, by the original's id. Keeping the original alive stops Python
        # from giving that id to another object.
        self._copies: dict[int, tuple[object, object]] = {}
        self._has_gaps = False  # whether a whole value, such as a cycle, was replaced by MASK

    def mask(self, value: Any) -> Any:
        """A masked copy, or the value itself if it holds no secret."""
        if type(value) is str:  # search it once, and not once to check and again to copy
            return redact_text(value)
        return self._copy(value, MAX_NESTING) if self._holds_secret(value) else value

    def fields(self, value: Any) -> Fields | None:
        """The names and values in it, if it is made of those."""
        return list(dict.items(value)) if issubclass(type(value), dict) else None

    def with_fields(self, original: Any, fields: Fields) -> object:
        """The copy of `original`, made from its masked fields."""
        return dict(fields)

    def mask_object(self, value: object) -> object:
        """The replacement for a value that is not text, and has neither fields nor items."""
        return value

    def must_copy(self, value: object) -> bool:
        """Whether a value with fields is to be copied even if none of them is masked."""
        return False

    def _holds_secret(self, value: object) -> bool:
        """Search without recursion, so that clean data may be cyclic or of any depth."""
        pending = [value]
        seen: dict[int, object] = {}
        while pending:
            item = pending.pop()
            if type(item) in _NO_TEXT or id(item) in seen:
                continue
            seen[id(item)] = item
            if type(item) is str:  # by far the most common
                if redact_text(item) is not item:
                    return True
            elif (fields := self.fields(item)) is not None:
                if self.must_copy(item):
                    return True
                for name, field in fields:
                    if _mask_by_name(name, field) is not field:
                        return True
                    pending += name, field
            elif (items := _items(item)) is not None:
                if _is_pair(items) and _mask_by_name(*items) is not items[1]:
                    return True
                pending += items
            elif self._mask_leaf(item) is not item:
                return True
        return False

    def _copy(self, value: Any, depth: int) -> Any:
        if type(value) in _NO_TEXT:
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = value, MASK  # which a cycle back to it will find
            self._copies[id(value)] = value, self._first_copy(value, depth)
        copy = self._copies[id(value)][1]
        self._has_gaps |= copy is MASK
        return copy

    def _first_copy(self, value: Any, depth: int) -> Any:
        fields = self.fields(value)
        items = _items(value)
        if fields is None and items is None:
            return self._mask_leaf(value)
        if not depth:
            return MASK
        if fields is not None:
            copies = [self._copy_pair(name, field, depth - 1) for name, field in fields]
            is_clean = all(map(_are_the_same, copies, fields)) and not self.must_copy(value)
            return value if is_clean else self.with_fields(value, copies)
        assert items is not None
        if _is_pair(items):
            masked = list(self._copy_pair(items[0], items[1], depth - 1))
        else:
            masked = [self._copy(item, depth - 1) for item in items]
        return value if _are_the_same(masked, items) else _with_items(value, masked)

    def _copy_pair(self, name: object, value: object, depth: int) -> tuple[Any, Any]:
        return self._copy(name, depth), self._copy(_mask_by_name(name, value), depth)

    def _mask_leaf(self, value: Any) -> object:
        if issubclass(type(value), str | bytes):
            return _through_text(redact_text, value)
        return self.mask_object(value)


class _PrintingMasker(Masker):
    """The masker of `redact`. Unlike the hooks, it may print objects and read any mapping."""

    def fields(self, value: Any) -> Fields | None:
        if isinstance(value, dict) or not isinstance(value, Mapping):
            return super().fields(value)
        with suppress(Exception):
            return list(value.items())
        return None

    def mask_object(self, value: object) -> object:
        if isinstance(value, Mapping):
            return MASK  # reading its items raised, so we cannot tell that it is clean
        forms = list(_printed_forms(value))
        return value if all(redact_text(form) is form for form in forms) else redact_text(forms[0])


def _items(value: object) -> list[Any] | None:
    for kind in _COLLECTIONS:
        if issubclass(type(value), kind):
            return list(kind.__iter__(value))
    return None


def _with_items(original: object, items: list[Any]) -> object:
    if issubclass(type(original), tuple) and hasattr(type(original), "_fields"):
        return tuple.__new__(type(original), items)  # type: ignore[type-var]
    return next(kind for kind in _COLLECTIONS if issubclass(type(original), kind))(items)


def _are_the_same(copies: Iterable[object], originals: Iterable[object]) -> bool:
    return all(copy is original for copy, original in zip(copies, originals, strict=True))


def _is_pair(items: list[Any]) -> bool:
    """Whether it could be a header and its value. A list of two header names is not."""
    return len(items) == 2 and not (type(items[1]) is str and is_secret_header(items[1][-40:]))


def _mask_by_name(name: Any, value: Any) -> Any:
    """The value, masked if the name is that of a secret header."""
    if type(name) is bytes:
        name = name.decode("latin-1")
    if not issubclass(type(name), str) or not is_secret_header(name[-40:]):
        return value
    if type(value) is list:  # some libraries keep a list of values for each name
        masked = [each if type(each) is list else _mask_by_name(name, each) for each in value]
        return value if _are_the_same(masked, value) else masked
    if issubclass(type(value), str | bytes):
        return _through_text(lambda text: masked_header(name, text), value)
    return value


def _through_text(mask: Callable[[str], str], value: str | bytes) -> str | bytes:
    """Mask text or bytes, and return the very same object if nothing changes."""
    text = value.decode("latin-1") if isinstance(value, bytes) else str.__str__(value)
    masked = mask(text)
    if masked == text:
        return value
    return masked.encode("latin-1") if isinstance(value, bytes) else masked
