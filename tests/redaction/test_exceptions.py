"""What a handler finds in `exc_info` when the exception shows a secret."""

import logging.handlers
import pickle
import ssl
import subprocess
import traceback
import urllib.error

import httpx
import pydantic
import pytest
from django.core.exceptions import ValidationError

from sume_transport import redact

from .planted import KEY, MEDIA_URL, SECRET, SIGNED_URL

pytestmark = pytest.mark.usefixtures("redacting")


class NeedsArguments(LookupError):
    made = 0

    def __init__(self, *, status, url):
        super().__init__()
        self.status, self.url = status, url
        NeedsArguments.made += 1

    def __str__(self):
        return f"{self.status} for {self.url}"


class ShowsItsRequest(OSError):
    def __init__(self, request):
        self.request = request

    def __str__(self):
        return f"failed: {self.request.url}"


def failed_download():
    httpx.Response(403, request=httpx.Request("GET", SIGNED_URL)).raise_for_status()


def throw(error):
    raise error


@pytest.fixture
def logged(log):
    """Calls a function that raises. Gives the error, and the `exc_info` that a handler is given."""
    log.handlers = [logging.handlers.BufferingHandler(100)]

    def logged(call, *args):
        try:
            call(*args)
        except BaseException as error:
            log.exception("failed")
            return error, log.handlers[0].buffer[-1].exc_info

    return logged


def assert_is_a_masked_likeness(error, exc_info):
    kind, copy, frames = exc_info
    assert kind is type(error) is copy.__class__ and isinstance(copy, kind)
    assert frames is error.__traceback__ is copy.__traceback__
    written = "".join(traceback.format_exception(error))
    assert SECRET in written
    assert "".join(traceback.format_exception(copy)) == redact(written)
    assert SECRET not in f"{copy} {copy!r} {copy.args}"


@pytest.mark.parametrize(
    "error",
    [
        KeyError(KEY),
        KeyboardInterrupt(KEY),
        FileNotFoundError(2, "No such file", MEDIA_URL),
        ConnectionError(f"cannot reach {MEDIA_URL}"),
        SyntaxError("bad", ("job.py", 1, 0, f"get({MEDIA_URL!r}")),
        ImportError(KEY, name="jobs"),
        ssl.SSLError(1, MEDIA_URL),
        subprocess.CalledProcessError(1, ["ffmpeg", "-i", MEDIA_URL]),
        urllib.error.URLError(OSError(SIGNED_URL)),
        ExceptionGroup("batch", [ValueError("fine"), OSError(KEY)]),
        NeedsArguments(status=403, url=SIGNED_URL),
    ],
    ids=lambda error: type(error).__name__,
)
def test_the_copy_is_of_the_very_same_class(logged, error):
    error, exc_info = logged(throw, error)
    assert_is_a_masked_likeness(error, exc_info)
    assert type(exc_info[1]) is type(error)


def test_httpx_s_error_for_a_failed_download_keeps_its_response(logged):
    error, exc_info = logged(failed_download)
    assert_is_a_masked_likeness(error, exc_info)
    assert type(exc_info[1]) is httpx.HTTPStatusError
    assert exc_info[1].response.status_code == 403


def test_the_applications_constructor_does_not_run_again(logged):
    error = NeedsArguments(status=403, url=SIGNED_URL)
    made = NeedsArguments.made
    _, (_, copy, _) = logged(throw, error)
    assert (copy.status, NeedsArguments.made) == (403, made)


def test_an_error_that_takes_its_text_from_another_object(logged):
    error, exc_info = logged(throw, ShowsItsRequest(httpx.Request("GET", SIGNED_URL)))
    assert_is_a_masked_likeness(error, exc_info)
    assert issubclass(type(exc_info[1]), ShowsItsRequest)
    assert SECRET not in str(pickle.dumps(exc_info[1]))


def test_an_error_whose_class_can_be_neither_copied_nor_subclassed(logged):
    error, exc_info = logged(pydantic.TypeAdapter(int).validate_python, KEY)
    assert_is_a_masked_likeness(error, exc_info)


@pytest.mark.parametrize(("message", "logged"), [("too long",) * 2, (KEY, "sume_live_[redacted]")])
def test_an_exception_that_refers_to_itself_can_still_be_printed(log, capture, message, logged):
    error = RuntimeError(KEY)
    error.__cause__ = ValidationError(message)  # its `error_list` holds itself
    log.error("failed", exc_info=error)

    cause = capture.records[0].exc_info[1].__cause__
    assert isinstance(cause, ValidationError)
    assert str(cause) == str([logged])
    assert f"django.core.exceptions.ValidationError: {[logged]}" in capture.text
