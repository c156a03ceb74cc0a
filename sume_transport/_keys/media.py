"""Reading a JSON body around its inline files, such as a `data:` URI of several megabytes.

A request is known by its body as `json.dumps` writes it with sorted keys. To parse a photo, write
it again and search it for links takes several times as long as to hash it. But a string that
needs no escapes is written just as it was read, so it is cut out first, and hashed in place.

NaN stands in for each, since the parser lets us say what NaN means. That also proves the cuts
right, with no need to tokenize the body: if every NaN is ours and each is read as a value, then
each cut was a whole string. Any body for which that fails is read the plain way.
"""

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

from .._sume.values import as_object

LONG = 64 * 1024  # bytes, from which a string is worth cutting out

_GAP = b"\1"  # which `json.dumps` never writes
_SCHEME = b"data:"
# What `json.dumps` never escapes, less the two signs of which any link has one.
_PLAIN = bytes(range(0x20, 0x7F)).translate(None, b'"\\:%')


def canonical(content: bytes) -> tuple[bytes, dict[str, Any], list[memoryview]] | None:
    """Returns the text with a gap for each file, the fields, and the files in the gaps' order."""
    around, files, last = [], [], 0
    for start, end in _long_strings(content):
        if _is_plain(content, start, end):
            around.append(content[last : start - 1])
            files.append(memoryview(content)[start:end])
            last = end + 1
    if not files:
        return None
    around.append(content[last:])
    if any(b"NaN" in text or b"Infinity" in text for text in around):
        return None
    skeleton = b"NaN".join(around)
    try:
        text, in_order = _written(_parsed(skeleton, files))
        return text, as_object(_parsed(skeleton, [str(file, "ascii") for file in files])), in_order
    except (ValueError, IndexError, RecursionError):  # in UTF-16, a NaN may not be ours
        return None


def filled(text: bytes, files: Sequence[memoryview]) -> list[bytes | memoryview]:
    """The pieces of the whole body, in order."""
    first, *rest = text.split(_GAP, len(files))
    return [first, *(piece for pair in zip(files, rest, strict=True) for piece in pair)]


def _long_strings(content: bytes) -> Iterator[tuple[int, int]]:
    """The long spans between two quotes. It steps over the short ones without reading them."""
    quote = content.find(b'"')
    while quote >= 0 and (end := content.find(b'"', quote + LONG)) >= 0:
        start = content.rfind(b'"', quote, end) + 1
        if end - start >= LONG:
            yield start, end
        quote = end


def _is_plain(content: bytes, start: int, end: int) -> bool:
    """It looks at a slice at a time, since a copy of the whole would cost more than the look."""
    start += len(_SCHEME) if content.startswith(_SCHEME, start) else 0
    slices = (content[at : min(at + LONG, end)] for at in range(start, end, LONG))
    return not any(each.translate(None, _PLAIN) for each in slices)


def _parsed(skeleton: bytes, values: Sequence[object]) -> object:
    unread = list(reversed(values))
    parsed = json.loads(skeleton, parse_constant=lambda _: unread.pop())
    if unread:
        raise ValueError("what was cut out was not a value")
    return parsed


def _written(parsed: object) -> tuple[bytes, list[memoryview]]:
    files: list[memoryview] = []

    def as_nan(file: memoryview) -> float:
        files.append(file)
        return math.nan

    text = json.dumps(parsed, sort_keys=True, default=as_nan).encode()
    if text.count(b"NaN") != len(files):
        raise ValueError("a string spells NaN with escapes")
    return text.replace(b"NaN", b'"%b"' % _GAP), files
