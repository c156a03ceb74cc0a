"""Masking the secrets in text, however it is escaped, in linear time.

The rules know only plain text. So each layer of escaping is undone in turn, the rules run on the
result, and what they find is traced back to the characters as they were written. Only those are
replaced: JSON stays JSON.

Nothing here catches an exception around plain data, so one that a signal handler raises arrives
as itself.
"""

import math
import re
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from itertools import chain
from typing import Any, TypeVar, overload

from .data import Fields, Masker
from .rules import MASK, Span, compiled, find_secrets, has_cue, learn_credential

__all__ = ["MASK", "learn_credential", "printable", "redact", "redact_text"]

T = TypeVar("T")

MAX_ESCAPING = 3  # layers, such as a URL in a URL in JSON
MAX_PASSES = 4  # ordinary text settles in two
NEVER_CUT = 100_000  # characters; a longer text is cut to this if it runs out of steps
FREE_STEPS = 1_000_000  # a step is about the work of undoing one escape
STEPS_FOR_A_CHARACTER = 0.5

# Undone one kind at a time: the "%2F" in a URL's password must outlast the JSON around the URL.
_ESCAPES = {
    "%": r"%[0-9A-Fa-f]{2}",
    "\\": r"""\\(?:u00[0-9A-Fa-f]{2}|x[0-9a-f]{2}|[\\/"'nrt])""",
}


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
    return _PrintingMasker(redact_text).mask(value)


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
    """Its `str`, then its `repr`. One that an object fails to give is left out: it cannot leak."""
    is_plain = type(value) in (str, bytes, int, float, bool, type(None), list, tuple, dict)
    failure = RecursionError if is_plain else Exception
    for show in (str, repr):
        try:
            form = show(value)
        except failure:
            continue
        yield form


class _PrintingMasker(Masker):
    """For data that is handed to `redact`, whose objects we are asked to evaluate."""

    def fields(self, value: Any) -> Fields | None:
        if isinstance(value, dict) or not isinstance(value, Mapping):
            return super().fields(value)
        with suppress(Exception):
            return list(value.items())
        return None

    def mask_object(self, value: object) -> object:
        if isinstance(value, Mapping):
            return MASK  # it could not be read, so it cannot be cleared
        forms = list(_printed_forms(value))
        return value if all(redact_text(form) is form for form in forms) else redact_text(forms[0])


class _OutOfSteps(Exception):
    pass


class _Search:
    """The search of one text. It counts its steps, since text can be made to need a great many."""

    def __init__(self, steps: float) -> None:
        self._steps = steps
        self._found: dict[tuple[str, int], list[Span]] = {}

    def mask(self, text: str) -> str:
        # A mask changes what its neighbours stand next to, so go on until nothing more shows.
        for _ in range(MAX_PASSES):
            spans = self._secrets(text, MAX_ESCAPING)
            masked = _replaced(text, spans) if spans else text
            if masked == text:
                return text
            text = masked
        return MASK

    def _spend(self, steps: int) -> None:
        self._steps -= steps
        if self._steps < 0:
            raise _OutOfSteps

    def _secrets(self, text: str, layers: int) -> list[Span]:
        """Where the secrets are, in the text as written and under so many layers of escaping."""
        if (text, layers) in self._found:  # two layers undone in either order mostly give one text
            return self._found[text, layers]
        self._spend(len(text) // 20)
        spans = list(find_secrets(text, self._spend)) if has_cue(text) else []
        for sign, escape in _ESCAPES.items():
            if layers and sign in text:
                self._spend(len(text) // 30 + text.count(sign))
                spans += self._escaped_secrets(text, escape, layers)
        self._found[text, layers] = _merged(spans)
        return self._found[text, layers]

    def _escaped_secrets(self, text: str, escape: str, layers: int) -> list[Span]:
        unescaped, count = compiled(escape).subn(lambda found: _character(found[0]), text)
        spans = self._secrets(unescaped, layers - 1) if count else []
        if not spans:
            return []
        self._spend(count + 3 * len(spans))
        return _as_written(spans, compiled(escape).finditer(text))


@cache
def _character(escape: str) -> str:
    if len(escape) > 2:
        return chr(int(escape[-2:], 16))
    return {"n": "\n", "r": "\r", "t": "\t"}.get(escape[1], escape[1])


def _as_written(spans: list[Span], escapes: Iterator[re.Match[str]]) -> list[Span]:
    """Turn places in unescaped text into places in the text that had these escapes."""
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
