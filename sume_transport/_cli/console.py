"""What the commands share: a way to fail, and a table."""

from collections.abc import Sequence

from .._redaction.text import printable


class Failure(Exception):
    """Ends a command with one line of explanation."""

    def __init__(self, message: str, exit_code: int = 1) -> None:
        super().__init__(printable(message, 1000))
        self.exit_code = exit_code


def print_table(rows: Sequence[Sequence[object]], indent: str = "") -> None:
    cells = [["-" if cell is None else printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print(indent + "  ".join(map(str.ljust, row, widths)).rstrip())
