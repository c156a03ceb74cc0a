import io
import logging
from collections.abc import Iterator

import pytest

from sume_transport._redaction import hooks, rules


class Capture(logging.StreamHandler):
    """Keeps what a handler is given, and what it writes."""

    def __init__(self) -> None:
        super().__init__(io.StringIO())
        self.records: list[logging.LogRecord] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.records.append(record)
        super().emit(record)

    @property
    def text(self) -> str:
        return self.stream.getvalue()

    @property
    def everything(self) -> str:
        return self.text + "".join(str(vars(record)) for record in self.records)


@pytest.fixture(autouse=True)
def _fresh_process(monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
    """Set aside whatever other tests' transports have switched on or taught."""
    monkeypatch.setattr(rules, "_credentials", {})
    switch_off()
    yield
    switch_off()


def switch_off() -> None:
    for wanted_by in list(hooks.wanted):
        hooks.stop_redacting(wanted_by)


@pytest.fixture
def redacting(_fresh_process: None) -> None:
    hooks.start_redacting("test")


@pytest.fixture
def capture() -> Capture:
    return Capture()


@pytest.fixture
def log(capture: Capture) -> logging.Logger:
    """A logger outside the process's tree, so that nothing is left behind."""
    logger = logging.Logger("app")
    logger.addHandler(capture)
    return logger
