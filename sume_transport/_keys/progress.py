"""The live line that a run shows on a terminal or in a notebook."""

import sys
import threading
from contextlib import suppress

from .._redaction.text import printable
from .runs import Run
from .writer import Refusal

REFRESH_SECONDS = 0.25


def wants_progress(asked: bool | None) -> bool:
    """A pipe or a file gets nothing, whatever is asked."""
    in_notebook = "ipykernel" in sys.modules
    on_terminal = sys.stderr is not None and sys.stderr.isatty()
    return asked is not False and (in_notebook or on_terminal)


class ProgressLine:
    """It reads the run's own records, so it counts the work of child processes too."""

    def __init__(self, run: Run) -> None:
        from tqdm.auto import tqdm

        self._run = run
        self._bar = tqdm(bar_format="{desc}", desc=self._text())
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._refresh, name="sume-progress", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        self._bar.close()

    def _refresh(self) -> None:
        with suppress(Refusal):
            while not self._closing.wait(REFRESH_SECONDS):
                self._bar.set_description_str(self._text())
            self._bar.set_description_str(self._text())

    def _text(self) -> str:
        totals = self._run.spending.totals()
        statuses = totals.statuses
        return (
            f"{printable(self._run.name)}: {totals.replayed} replayed, {totals.done} done,"
            f" {statuses['running']} running, {statuses['waiting']} waiting,"
            f" {statuses['failed']} failed, {totals.usd} USD"
        )
