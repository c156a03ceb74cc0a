"""Masking a report that someone else writes straight to `sys.stderr`, such as a traceback.

The report is written by whoever wrote it before, so its wording and colours stay the same.
"""

import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from .text import redact_text

_reporting: set[int] = set()  # threads; they share one stream, and what others write passes through


@contextmanager
def masked_stderr() -> Iterator[None]:
    """Mask what this thread writes to `sys.stderr` inside the block."""
    thread = threading.get_ident()
    if thread in _reporting or sys.stderr is None:
        yield
        return
    _reporting.add(thread)  # first, so that a thread that is just leaving keeps the stream in place
    stream: Any = sys.stderr
    if type(stream) is not _MaskingStream:
        sys.stderr = stream = _MaskingStream(stream)
    try:
        yield
    finally:
        _reporting.discard(thread)
        current: Any = sys.stderr
        if type(current) is _MaskingStream and not _reporting:
            sys.stderr = current.target
        stream.write_the_rest()


class _MaskingStream:
    """Holds back each line until it is whole, since a secret may be written in pieces."""

    def __init__(self, target: Any) -> None:
        self.target = target
        self._unfinished: dict[int, str] = {}  # by thread

    def __getattr__(self, name: str) -> Any:
        return getattr(self.target, name)

    def write(self, text: str) -> Any:
        thread = threading.get_ident()
        if thread not in _reporting:
            return self.target.write(text)
        lines, newline, rest = (self._unfinished.get(thread, "") + text).rpartition("\n")
        self._unfinished[thread] = rest
        if newline:
            self.target.write(redact_text(lines) + newline)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def flush(self) -> None:
        self.write_the_rest()
        self.target.flush()

    def write_the_rest(self) -> None:
        rest = self._unfinished.pop(threading.get_ident(), "")
        if rest:
            self.target.write(redact_text(rest))
