"""A process of one's own, for the length of a test."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from .._calls import process
from .._io import Clock
from ..journals._memory import MemoryJournal
from ..journals._open import Where, open_journal


class SkippingClock(Clock):
    """Real time, plus every wait, which it skips."""

    def __init__(self) -> None:
        self._skipped = 0.0
        self._lock = threading.Lock()

    def now(self) -> float:
        return super().now() + self._skipped

    def monotonic(self) -> float:
        return super().monotonic() + self._skipped

    def real_wait(self, seconds: float) -> float:
        with self._lock:
            self._skipped += seconds
        return 0.0


@contextmanager
def isolated(journal: Where = None) -> Iterator[None]:
    """Within the block, every transport has a new memory journal, fresh pacing, and never sleeps.

    It covers all threads, and clients that were enabled earlier. Give `journal` to use a real one.
    """
    store = MemoryJournal() if journal in (None, "memory") else open_journal(journal)
    inner = process.Process(SkippingClock(), journal=store)
    outer = process.replace_current(inner)
    try:
        yield
    finally:
        process.replace_current(outer)
        inner.catch_up()
