"""A signal handler may run between any two lines of ours. It may raise, and it may log."""

import itertools
import logging.handlers
import sys

import pytest

from sume_transport import redact
from sume_transport._redaction.hooks import start_redacting
from sume_transport._redaction.text import printable, redact_text

from .planted import KEY, SECRET, SIGNED_URL

DATA = {"urls": [SIGNED_URL, b"%41"], "x-api-key": "abc", "n": 1}


class SoftTimeLimitExceeded(Exception):
    pass


def interrupt(call, at_line, handler):
    """Run `handler` before that line of ours, as a signal would. False if the call ended sooner."""
    lines, ran = itertools.count(), []

    def trace(frame, event, _):
        if "_redaction" not in frame.f_code.co_filename:
            return None
        if event == "line" and next(lines) == at_line:
            ran.append(True)
            handler()
        return trace

    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(None)
    return bool(ran)


def log_without_formatting():
    log = logging.Logger("app")
    log.addHandler(logging.handlers.BufferingHandler(10))
    log.error("%s", KEY, extra={"n": [1]}, exc_info=ValueError(KEY))


@pytest.mark.usefixtures("redacting")
@pytest.mark.parametrize(
    "call",
    [
        lambda: redact_text(f"{SIGNED_URL} %41"),
        lambda: printable(KEY),
        lambda: printable(DATA),
        lambda: redact(DATA),
        pytest.param(log_without_formatting, marks=pytest.mark.slow),
    ],
    ids=["redact_text", "printable", "printable data", "redact", "a log call"],
)
def test_its_exception_arrives_as_itself(call):
    def time_is_up():
        raise SoftTimeLimitExceeded

    call()  # the first call also compiles the patterns
    for line in itertools.count():
        try:
            was_swallowed = interrupt(call, line, time_is_up)
        except SoftTimeLimitExceeded:
            continue
        assert not was_swallowed
        break
    assert line > 20


def test_its_own_logging_waits_for_no_lock(log, capture):
    def switch_on_and_log():
        start_redacting("test")
        log.info(KEY)

    start_redacting("test")
    for line in itertools.count():
        if not interrupt(switch_on_and_log, line, switch_on_and_log):
            break
    assert len(capture.records) == 2 * line + 1
    assert SECRET not in capture.text
