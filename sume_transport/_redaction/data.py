"""Masked copies of nested data.

Nothing here runs code of the data's own. Containers are read through the built-in types' methods,
and a value's class is asked of `type`, because `isinstance` wakes a lazy proxy such as Django's
`request.user`.
"""

from collections.abc import Callable, Iterable
from typing import Any

from .rules import MASK, is_secret_header, masked_header

Fields = list[tuple[Any, Any]]

MAX_NESTING = 64  # containers; a masked copy is cut below this, well short of the recursion limit

_NO_TEXT = frozenset({int, float, bool, type(None)})
_COLLECTIONS: tuple[Any, ...] = (list, tuple, set, frozenset)


class Masker:
    """Masks one value. A subclass says what becomes of objects that are not plain data."""

    def __init__(self, redact_text: Callable[[str], str]) -> None:
        self._redact_text = redact_text
        # By id. Each entry holds its original too, or a short-lived one could lend its id.
        self._copies: dict[int, tuple[object, object]] = {}
        self._has_gaps = False  # whether a mask stands for a whole value, such as a cycle

    def mask(self, value: Any) -> Any:
        """A masked copy, or the value itself if it holds no secret."""
        if type(value) is str:  # one search will do
            return self._redact_text(value)
        return self._copy(value, MAX_NESTING) if self._holds_secret(value) else value

    def fields(self, value: Any) -> Fields | None:
        """The names and values in it, if it is made of those."""
        return list(dict.items(value)) if issubclass(type(value), dict) else None

    def with_fields(self, original: Any, fields: Fields) -> object:
        return dict(fields)

    def mask_object(self, value: object) -> object:
        """What becomes of a value that is no text and has neither fields nor items."""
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
                if self._redact_text(item) is not item:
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
            self._copies[id(value)] = value, MASK  # what a cycle turns into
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
            return _through_text(self._redact_text, value)
        return self.mask_object(value)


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
    """A name and its value, rather than two names."""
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
    """Mask text or bytes, and give the very same object if nothing changes."""
    text = value.decode("latin-1") if isinstance(value, bytes) else str.__str__(value)
    masked = mask(text)
    if masked == text:
        return value
    return masked.encode("latin-1") if isinstance(value, bytes) else masked
