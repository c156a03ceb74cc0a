"""Real processes that each open a journal and do as they are told."""

import multiprocessing
import os
import signal
import threading
from contextlib import suppress

from sume_transport.journals._open import open_journal

from .actions import eventually

REPLY_SECONDS = 30

# Forked from a clean server that has done the imports: as separate as a new interpreter, but quick.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload([__name__, "psycopg", "pytest", "redis", "sqlite3"])


class Worker:
    def __init__(self, pipe, process=None, pipe_to_child=None):
        self._pipe, self._process, self._pipe_to_child = pipe, process, pipe_to_child

    @classmethod
    def start(cls, place):
        (pipe, far_end), (pipe_to_child, childs_end) = _context.Pipe(), _context.Pipe()
        process = _context.Process(target=_work, args=(place, far_end, childs_end))
        process.start()
        far_end.close()
        childs_end.close()
        return cls(pipe, process, pipe_to_child)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self._pipe.close()
        self._pipe_to_child.close()  # which ends the child, if there is one

    def do(self, action, *arguments):
        """Run `action(journal, *arguments)` in the worker."""
        self.begin(action, *arguments)
        return self.result()

    def begin(self, action, *arguments):
        self._pipe.send((action, arguments))

    def result(self):
        assert self._pipe.poll(REPLY_SECONDS), "the worker is stuck"
        result = self._pipe.recv()
        if isinstance(result, Exception):
            raise result
        return result

    def fork(self):
        self.do("fork")
        child = Worker(self._pipe_to_child)
        child.do(_nothing)
        return child

    def end_child(self):
        """Let the forked child close everything and exit, and wait until it has."""
        self._pipe_to_child.close()
        self.do(_reap)

    def kill(self):
        self._process.kill()
        self._process.join()

    def send_signal(self, which: signal.Signals):
        os.kill(self._process.pid, which)


def at_once(workers, action, *arguments):
    for worker in workers:
        worker.do(_nothing)  # so that none is still starting
    for worker in workers:
        worker.begin(action, *arguments)
    return [worker.result() for worker in workers]


def write_in_background(journal, action):
    """Keep another thread inside the journal, for a fork to find it there."""
    rounds = []

    def repeat():
        while True:
            rounds.append(action(journal))

    threading.Thread(target=repeat, daemon=True).start()
    assert eventually(lambda: rounds)


def _work(place, pipe, childs_pipe):
    journal = open_journal(place)
    with suppress(EOFError, ConnectionError):
        while True:
            action, arguments = pipe.recv()
            if action != "fork":
                pipe.send(_outcome(action, journal, *arguments))
            elif os.fork():
                pipe.send(None)
            else:
                pipe = childs_pipe


def _outcome(action, *arguments):
    try:
        return action(*arguments)
    except Exception as error:
        return error


def _nothing(journal):
    return None


def _reap(journal):
    os.wait()
