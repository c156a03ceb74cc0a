"""What the real servers of the tests have in common."""

import itertools
import os
import random
import signal
import socket
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Self

import pytest

from sume_transport.journals import _open

START_SECONDS = 30


class Service(ABC):
    """Runs between `start()` and `stop()`, or as a context manager. A restart keeps the port."""

    STOP = signal.SIGTERM
    KILL = signal.SIGKILL

    def __init__(self, folder: Path, **as_user: object) -> None:
        self.port = free_port()
        self._folder = folder
        self._as_user = as_user
        self._command: list[str] = []
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close_journals()
        self.kill()

    def start(self) -> None:
        """Return once the server answers."""
        log = self._folder / "log"
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                self._command, cwd=self._folder, stdout=output, stderr=output, **self._as_user
            )
        deadline = time.monotonic() + START_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            if self._answers():
                return
            time.sleep(0.01)
        self.kill()
        pytest.fail(f"{self._command[0]} did not start:\n{log.read_text()}")

    def stop(self) -> None:
        self._end(self.STOP)

    def kill(self) -> None:
        """As in a crash."""
        self._end(self.KILL)

    def close_journals(self) -> None:
        """Or their threads would go on dialling a port that is no longer this server's."""
        for place, journal in list(_open._journals.items()):
            if isinstance(place, str) and str(self.port) in place:
                journal.close()

    @abstractmethod
    def _answers(self) -> bool: ...

    def _end(self, how: signal.Signals) -> None:
        if self._process:
            self._process.send_signal(how)
            self._process.wait()
            self._process = None


def require(found, name: str, variable: str):
    """Returns what was found. Without it, skips the test, or fails it if the variable is 1."""
    if found:
        return found
    if os.environ.get(variable) == "1":
        pytest.fail(f"{name} is not installed, and {variable}=1 requires it")
    pytest.skip(f"{name} is not installed: install it to run its tests")


def _ports_of_this_worker() -> Iterator[int]:
    """Below those that the system hands out, one of which could go before the server has it."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
    ports = list(range(10_000 + worker, 30_000, workers))
    random.SystemRandom().shuffle(ports)  # for another run on the same machine
    return itertools.cycle(ports)


_ports = _ports_of_this_worker()


def free_port() -> int:
    """Each caller gets another, since a port looks free until its server has started."""
    while True:
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", next(_ports)))
            return probe.getsockname()[1]
