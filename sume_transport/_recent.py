"""A mapping that forgets, so that nothing we remember grows without bound."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Recent(Generic[K, V]):
    """Keeps the `size` entries most recently ensured. Safe across threads."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._entries: OrderedDict[K, V] = OrderedDict()
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, key: K) -> bool:
        return key in self._entries

    def add(self: "Recent[K, None]", key: K) -> None:
        self.ensure(key, lambda: None)

    def get(self, key: K) -> V | None:
        return self._entries.get(key)

    def ensure(self, key: K, make: Callable[..., V], *arguments: object) -> V:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            else:
                self._entries[key] = make(*arguments)
                if len(self._entries) > self._size:
                    self._entries.popitem(last=False)
            return self._entries[key]

    def discard(self, key: K) -> bool:
        with self._lock:
            known = key in self._entries
            self._entries.pop(key, None)
            return known

    def values(self) -> list[V]:
        with self._lock:
            return list(self._entries.values())
