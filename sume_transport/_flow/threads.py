"""The little that we need of threads, in a form that works wherever Python runs us.

gevent and eventlet may patch the standard library after we are imported, as under
`gunicorn --preload`. A lock or queue from before that blocks every greenlet of the process. So
whatever a thread waits on is looked up, and made, just before the wait.
"""

import _thread
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

# An isolated subinterpreter, as `concurrent.interpreters` makes. Python 3.11 has none.
IN_SUBINTERPRETER = not getattr(_thread, "daemon_threads_allowed", lambda: True)()


class Bell:
    """Ends one wait of one thread. Ringing never blocks, so a signal handler may do it.

    This is a bare lock, because a signal's exception could leave an Event's inner lock held.
    """

    __slots__ = ("_silent",)

    def __init__(self) -> None:
        self._silent = threading.Lock()
        self._silent.acquire()

    def ring(self) -> None:
        with suppress(RuntimeError):  # it has been rung already
            self._silent.release()

    def wait(self, seconds: float) -> bool:
        """Returns whether the bell rang in time."""
        return self._silent.acquire(timeout=max(0.0, min(seconds, threading.TIMEOUT_MAX)))


def start_thread(task: Callable[[], object], name: str) -> bool:
    """Returns False if Python will not run a daemon thread, as at exit or at a limit."""
    if IN_SUBINTERPRETER or sys.is_finalizing():  # where Python 3.11's start() never returns
        return False
    try:
        threading.Thread(target=task, name=name, daemon=True).start()
    except RuntimeError as error:
        if not str(error).startswith("can't "):  # a signal handler raised it
            raise
        return False
    return True
