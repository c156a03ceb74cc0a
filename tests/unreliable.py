import threading

from sume_transport.journals._sqlite import MemoryJournal

from .support import PATIENCE


class Unreliable(MemoryJournal):
    """A journal that raises `error` while it is `broken`, and hangs unless it is `answering`."""

    def __init__(self, error=None):
        super().__init__()
        self._error = error
        self.broken = False
        self.answering = threading.Event()
        self.answering.set()

    def look_up(self, *questions):
        self.answering.wait(PATIENCE)
        if self.broken:
            raise self._error
        return super().look_up(*questions)
