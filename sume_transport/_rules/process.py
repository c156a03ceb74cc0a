"""What the calls of one process share."""

from .clock import Clock


class Process:
    def __init__(self) -> None:
        self.clock = Clock()


_current = Process()


def current() -> Process:
    return _current
