"""The live line that a run shows on a terminal or in a notebook.

On a terminal, tqdm draws the line at the cursor. Each process of the run draws it when one of its
own calls changes the counts, before that call returns. While it is there, what the program writes
to `sys.stdout` and `sys.stderr` goes above it, as with `tqdm.write`. `input()` writes its prompt
past those streams, so it is wrapped too, and no process draws until it has its answer. Nor does any
draw while a password is asked for, or an editor has the screen.

A notebook gets an output of its own, which only the kernel can update, so a thread there reads the
counts.
"""

import atexit
import builtins
import io
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from .. import _process
from .._redaction.text import printable
from .spending import Spending, Totals
from .writer import Refusal

NOTEBOOK_REFRESH_SECONDS = 0.25
WRAP_MARGIN = 1 if sys.platform == "win32" else 0  # its console wraps as soon as a row is full
LONGEST_NAME = 24  # characters, which leaves room for the counts
ASKING = "asking"  # a file in the run's folder, while `input()` waits


def open_line(name: str, spending: Spending, folder: Path) -> Callable[[Totals], None] | None:
    """For the process that began the run. Returns what closes the line, if there is one."""
    ipython = sys.modules.get("IPython")
    if ipython and hasattr(ipython.get_ipython(), "kernel"):
        return _NotebookLine(ipython, name, spending).close
    if terminal := join_line(name, spending, folder):
        terminal.make_way(folder)
        return lambda totals: terminal.close(_describe(name, totals))
    return None


def join_line(name: str, spending: Spending, folder: Path) -> "_Terminal | None":
    """For each process of the run. Nothing is ever written to a pipe or a file."""
    if not _is_terminal(sys.stderr):
        return None
    terminal = _process.current().instance_of(_Terminal)
    spending.on_change = lambda totals: terminal.show(_describe(name, totals), folder)
    return terminal


def _describe(name: str, totals: Totals) -> str:
    statuses = totals.statuses
    return (
        f"{printable(name, LONGEST_NAME)}: {totals.replayed} replayed, {totals.done} done,"
        f" {statuses['running']} running, {statuses['waiting']} waiting,"
        f" {statuses['failed']} failed, {totals.usd} USD"
    )


def _is_terminal(stream: TextIO | None) -> bool:
    is_open = isinstance(stream, io.TextIOWrapper) and not stream.closed
    return bool(is_open and stream and stream.isatty() and os.environ.get("TERM") != "dumb")


def _is_taken(terminal: TextIO) -> bool:
    """Whoever asks for a password, or takes the whole screen, turns the terminal's echo off."""
    if sys.platform == "win32":
        return False
    import termios

    try:
        return not termios.tcgetattr(terminal)[3] & termios.ECHO
    except termios.error:  # it has been hung up
        return True


class _Terminal:
    """One process's side of the line. A forked child makes its own, with its own lock."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._line = ""
        self._folder: Path | None = None  # the run's, which is there for as long as the run is
        self._is_mid_line = False  # the program has written a part of a line
        self._streams: list[TextIO] = []

    def make_way(self, folder: Path) -> None:
        """From now on, take the line away before the program writes or asks."""
        with self._lock:
            self._folder = folder
            if not isinstance(builtins.input, _Input):
                builtins.input = _Input(builtins.input)
            for stream in (sys.stdout, sys.stderr):
                if _is_terminal(stream) and "write" not in vars(stream):
                    vars(stream)["write"] = partial(_write_above, stream)
                    self._streams.append(stream)

    def show(self, line: str, folder: Path) -> None:
        with self._lock:
            self.make_way(folder)
            self._line = line
            self._redraw()

    def write(self, stream: TextIO, text: str) -> int:
        with self._lock:
            self._draw("")  # another process may have drawn it
            written = type(stream).write(stream, text)
            stream.flush()
            self._is_mid_line = not text.endswith("\n")
            self._redraw()
            return written

    @contextmanager
    def stepping_aside(self) -> Iterator[None]:
        with self._lock, suppress(OSError):  # the run's folder may be gone
            mark = self._folder and self._folder / ASKING
            if mark:
                self._draw("")
                mark.touch()
        try:
            yield
        finally:
            if mark:
                mark.unlink(missing_ok=True)

    def close(self, last_line: str = "") -> None:
        with self._lock:
            if last_line or self._line:
                self._draw("")
            while self._streams:
                vars(self._streams.pop()).pop("write", None)
            if isinstance(builtins.input, _Input):
                builtins.input = builtins.input.original
            if last_line and _is_terminal(sys.stderr):
                with suppress(OSError):
                    print("\n" * self._is_mid_line + last_line, file=sys.stderr)
            self._line, self._folder, self._is_mid_line = "", None, False

    def _redraw(self) -> None:
        if self._folder and self._folder.exists():
            self._draw(self._line)

    def _draw(self, line: str) -> None:
        """The line fills its row, so output that we cannot see coming begins on the next one."""
        # An instance of tqdm would take its lock, which fixes multiprocessing's start method.
        from tqdm import tqdm

        if self._is_mid_line or not _is_terminal(sys.stderr) or _is_taken(sys.stderr):
            return
        if self._folder and (self._folder / ASKING).exists():
            return
        descriptor = sys.stderr.fileno()
        with suppress(OSError), open(descriptor, "w", errors="replace", closefd=False) as screen:
            width = (os.get_terminal_size(descriptor).columns or 80) - WRAP_MARGIN
            row = tqdm.format_meter(0, 0, 0, width, line, bar_format="{desc}{bar}")
            tqdm.status_printer(screen)(row if line else " " * width + "\r")


@atexit.register
def _close_at_exit() -> None:
    _process.current().instance_of(_Terminal).close()


def _write_above(stream: TextIO, text: str) -> int:
    return _process.current().instance_of(_Terminal).write(stream, text) if text else 0


class _Input:
    """Stands in for `input` while the line is showing."""

    def __init__(self, original: Callable[..., str]) -> None:
        self.original = original

    def __call__(self, prompt: object = "", /) -> str:
        with _process.current().instance_of(_Terminal).stepping_aside():
            return self.original(prompt)


class _NotebookLine:
    """It is replaced in place, and needs no widgets."""

    def __init__(self, ipython: Any, name: str, spending: Spending) -> None:
        self._output = ipython.display.display({"text/plain": ""}, raw=True, display_id=True)
        self._name = name
        self._spending = spending
        self._shown = ""
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._refresh, name="sume-progress", daemon=True)
        self._thread.start()

    def close(self, totals: Totals) -> None:
        self._closing.set()
        self._thread.join()
        self._show(totals)

    def _refresh(self) -> None:
        with suppress(Refusal):  # the run's files are gone
            while not self._closing.is_set():
                self._show(self._spending.totals())
                self._closing.wait(NOTEBOOK_REFRESH_SECONDS)

    def _show(self, totals: Totals) -> None:
        line = _describe(self._name, totals)
        if line != self._shown:
            self._output.update({"text/plain": line}, raw=True)
            self._shown = line
