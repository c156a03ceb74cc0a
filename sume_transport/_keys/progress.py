"""The live line that a run shows on a terminal or in a notebook.

tqdm formats the line. Left to itself it would also print it at the cursor, where the next log line
would tear it, and no patch of ours could reach what a child process prints. So the line gets a
place where nothing else writes: a terminal's bottom row, or an output of its own in a notebook.
"""

import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from typing import Any, Protocol

from .._redaction.text import printable
from .spending import Spending, Totals
from .writer import Refusal

REFRESH_SECONDS = 0.25
LONGEST_NAME = 24  # characters, which leaves room for the counts


class Place(Protocol):
    def show(self, line: str) -> None: ...

    def close(self, line: str) -> None:
        """Leave this as the last word."""


def find_place() -> Place | None:
    """Returns None for a pipe or a file."""
    ipython = sys.modules.get("IPython")
    if ipython and hasattr(ipython.get_ipython(), "kernel"):
        return _NotebookOutput(ipython)
    # stderr may be None, closed, or an object with no descriptor.
    with suppress(AttributeError, ValueError, OSError):
        has_rows = os.get_terminal_size(sys.stderr.fileno()).lines > 1
        if has_rows and os.environ.get("TERM") != "dumb":
            return _AtCursor() if sys.platform == "win32" else _BottomRow()
    return None


class ProgressLine:
    """It reads the run's own records, so it counts the work of child processes too."""

    def __init__(self, name: str, spending: Spending, place: Place) -> None:
        self._name = printable(name, LONGEST_NAME)
        self._spending = spending
        self._place = place
        self._began = time.monotonic()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._refresh, name="sume-progress", daemon=True)
        self._thread.start()

    def close(self, totals: Totals) -> None:
        self._closing.set()
        self._thread.join()
        with suppress(OSError):
            self._place.close(self._line(totals))

    def _refresh(self) -> None:
        shown = None
        with suppress(Refusal, OSError):  # the run's files are gone, or the terminal is
            while not self._closing.is_set():
                line = self._line(self._spending.totals())
                if line != shown:
                    self._place.show(shown := line)
                self._closing.wait(REFRESH_SECONDS)

    def _line(self, totals: Totals) -> str:
        from tqdm import tqdm

        statuses = totals.statuses
        counts = (
            f"{self._name}: {totals.replayed} replayed, {totals.done} done,"
            f" {statuses['running']} running, {statuses['waiting']} waiting,"
            f" {statuses['failed']} failed, {totals.usd} USD"
        )
        # With no instance of tqdm, we take none of its locks, and move none of the program's bars.
        elapsed, layout = time.monotonic() - self._began, "{desc} [{elapsed}]"
        return tqdm.format_meter(0, 0, elapsed, prefix=counts, bar_format=layout)


class _NotebookOutput:
    """It is replaced in place, and needs no widgets."""

    def __init__(self, ipython: Any) -> None:
        self._output = ipython.display.display({"text/plain": ""}, raw=True, display_id=True)

    def show(self, line: str) -> None:
        self._output.update({"text/plain": line}, raw=True)

    close = show


class _AtCursor:
    """For Windows, whose console may not know the codes below."""

    def __init__(self) -> None:
        from tqdm import tqdm

        self._print = tqdm.status_printer(sys.stderr)

    def show(self, line: str) -> None:
        self._print(line)

    def close(self, line: str) -> None:
        self._print(f"{line}\n")


# The VT100's codes. Each sequence puts the cursor back where the program had it.
_SAVE, _RESTORE, _DOWN, _UP = "\x1b7", "\x1b8", "\x1bD", "\x1b[A"
_CLEAR_BELOW, _LAST_ROW, _SCROLL_ALL = "\r\x1b[J", "\x1b[9999;1H\x1b[2K", "\x1b[r"
_GIVE_BACK = f"{_SAVE}{_SCROLL_ALL}{_LAST_ROW}{_RESTORE}"

# It prints its argument if its input ends with no line, as when we are killed. It is put in the
# background so that the program has no new child to wait for.
_JANITOR = 'exec 3<&0; (read -r _ <&3 || printf %s "$0") &'
_janitors_inputs: set[int] = set()


class _BottomRow:
    """Only the rows above it scroll, as under apt's progress bar."""

    def __init__(self) -> None:
        self._encoding = sys.stderr.encoding
        # Unbuffered, so a fork finds no lock held. A copy, since the program may redirect its own.
        self._terminal = os.dup(sys.stderr.fileno())
        self._size: os.terminal_size | None = None  # of the terminal, while we have its last row
        self._janitor = self._start_janitor()

    def show(self, line: str) -> None:
        from tqdm.utils import disp_trim

        if self._is_in_background():
            self._give_back()
            return
        size, codes = os.get_terminal_size(self._terminal), ""
        if size != self._size:  # make room below the cursor, and clear any line left by a resize
            scroll_above = f"\x1b[1;{size.lines - 1}r"
            codes = f"{_DOWN}{_SAVE}{_CLEAR_BELOW}{scroll_above}{_RESTORE}{_UP}"
        self._size = size
        self._write(f"{codes}{_SAVE}{_LAST_ROW}{disp_trim(line, size.columns - 1)}{_RESTORE}")

    def close(self, line: str) -> None:
        try:
            self._give_back()
            self._write(f"{line}\n")
            os.write(self._janitor, b"\n")
        finally:
            _janitors_inputs.discard(self._janitor)
            os.close(self._janitor)
            os.close(self._terminal)

    def _give_back(self) -> None:
        if self._size:
            self._size = None
            self._write(_GIVE_BACK)

    def _start_janitor(self) -> int:
        """Returns the pipe to a shell that gives the row back if this process dies."""
        its_end, our_end = os.pipe()
        _janitors_inputs.add(our_end)
        streams: dict[str, Any] = {"stdin": its_end, "stdout": self._terminal}
        with suppress(OSError):
            command = ["/bin/sh", "-c", _JANITOR, _GIVE_BACK]
            subprocess.run(command, **streams, env={}, start_new_session=True)
        os.close(its_end)
        return our_end

    def _is_in_background(self) -> bool:
        with suppress(OSError):  # it is not the terminal that controls this process
            return os.tcgetpgrp(self._terminal) != os.getpgrp()
        return False

    def _write(self, text: str) -> None:
        os.write(self._terminal, text.encode(self._encoding, "replace"))


def _after_fork() -> None:
    """A worker that outlived its parent would otherwise keep the janitor waiting."""
    while _janitors_inputs:
        os.close(_janitors_inputs.pop())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
