"""Two signs that a program stopped while it waited, though it never said so."""

import asyncio
import sys
import threading
from weakref import WeakKeyDictionary


class LostPolls:
    """The jobs whose last poll raised a network error, by the thread or task that got it.

    That thread or task is likely to retry its whole function, submit and all. No other is.
    """

    def __init__(self) -> None:
        self._jobs: WeakKeyDictionary[object, set[str]] = WeakKeyDictionary()

    def add(self, job_id: str) -> None:
        self._jobs.setdefault(self.current_task(), set()).add(job_id)

    def discard(self, job_id: str) -> None:
        if self._jobs:
            for task in self._jobs.keyrefs():
                self._jobs.get(task() or self, set()).discard(job_id)

    def of_this_task(self) -> tuple[str, ...]:
        return tuple(self._jobs.get(self.current_task(), ())) if self._jobs else ()

    @staticmethod
    def current_task() -> object:
        trio = sys.modules.get("trio")
        for ask in (asyncio.current_task, trio and trio.lowlevel.current_task):
            try:
                task = ask and ask()
            except RuntimeError:  # no such loop is running
                continue
            if task:
                return task
        return threading.current_thread()


def ended_by_exception() -> bool:
    """At exit: whether an exception or Ctrl-C came out of the top of the program."""
    traceback = getattr(sys, "last_traceback", None)
    if traceback is None or hasattr(sys, "ps1") or sys.flags.inspect:  # a prompt lives on
        return False
    # Test runners and GUI toolkits set it too, for exceptions that they have caught.
    frame = traceback.tb_frame
    return frame.f_back is None and frame.f_code.co_name in ("<module>", "_run_module_as_main")
