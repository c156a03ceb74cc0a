"""What the commands share: a way to fail, a journal to read, tables, and a question."""

import sys
from collections.abc import Sequence
from datetime import UTC, datetime

from .._redaction.text import printable
from ..journals._open import missing_file, open_journal
from ..journals._store import RowJournal


class Failure(Exception):
    """Ends a command with one line of explanation."""

    def __init__(self, message: str, exit_code: int = 1) -> None:
        super().__init__(printable(message, 1000))
        self.exit_code = exit_code


def require_journal(journal: str | None) -> None:
    if path := missing_file(journal):
        raise Failure(f"There is no journal at {path}. See --journal.", 2)
    store = open_journal(journal)
    if isinstance(store, RowJournal):
        store.create_nothing()
    if store is open_journal("memory"):
        raise Failure("A memory journal can be read only in its own process. See --journal.", 2)


def print_table(rows: Sequence[Sequence[object]], indent: str = "") -> None:
    cells = [["-" if cell is None else printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print(indent + "  ".join(map(str.ljust, row, widths)).rstrip())


def utc(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def confirm(question: str) -> None:
    """Raises `Failure` unless somebody at a terminal answers yes."""
    if not (sys.stdin and sys.stdin.isatty()):
        raise Failure("Nothing was changed: there is no terminal to ask on. Add --yes to go on.", 2)
    sys.stdout.flush()
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)  # stdout may be a pipe
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise Failure("Nothing was changed.")
