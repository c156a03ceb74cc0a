"""Two mappings that forget, so that nothing we remember grows without bound.

Neither takes a lock, since a signal handler may call in while its thread is inside. Each step is
atomic, and a race between two can only forget an entry at a slightly different time.
"""

from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Recent(Generic[K, V]):
    """Keeps the `size` entries most recently ensured. To lose one may cost time, never money."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._entries: OrderedDict[K, V] = OrderedDict()

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, key: object) -> bool:
        return key in self._entries

    def add(self: "Recent[K, None]", key: K) -> None:
        self.ensure(key, lambda: None)

    def get(self, key: K) -> V | None:
        return self._entries.get(key)

    def ensure(self, key: K, make: Callable[..., V], *arguments: object) -> V:
        try:
            self._entries.move_to_end(key)
            return self._entries[key]
        except KeyError:
            value = self._entries.setdefault(key, make(*arguments))
        if len(self._entries) > self._size:
            with suppress(KeyError):
                self._entries.popitem(last=False)
        return value

    def discard(self, key: K) -> bool:
        try:
            del self._entries[key]
        except KeyError:
            return False
        return True


class Expiring(Generic[K, V]):
    """Keeps each entry for as long as it can matter, however many there are."""

    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        self._entries: dict[K, tuple[V, float]] = {}
        self._sweep_at = 1024  # entries

    def __contains__(self, key: Any) -> bool:
        entry = self._entries.get(key)
        return entry is not None and entry[1] > self._now()

    def put(self, key: K, value: V, seconds: float) -> None:
        now = self._now()
        self._entries[key] = value, now + seconds
        if len(self._entries) >= self._sweep_at:
            for old, (_, expires) in self._entries.copy().items():
                if expires <= now:
                    self.discard(old)
            self._sweep_at = 2 * len(self._entries) + 1024

    def get(self, key: K) -> V | None:
        entry = self._entries.get(key)
        return entry[0] if entry and entry[1] > self._now() else None

    def discard(self, key: K) -> None:
        self._entries.pop(key, None)
