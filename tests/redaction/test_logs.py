import io
import json
import logging
import logging.handlers
import pickle
import queue
import sys
import traceback
import weakref
from collections import UserString
from dataclasses import dataclass
from pathlib import PurePosixPath
from types import SimpleNamespace

import httpx
import pytest
from pythonjsonlogger.json import JsonFormatter

from sume_transport import Job
from sume_transport._redaction.hooks import start_redacting, stop_redacting
from sume_transport._redaction.text import MASK

from .planted import KEY, MEDIA_URL, OPAQUE, SECRET, SIGNED_URL

MASKED_KEY = f"sume_live_{MASK}"


class Unprintable:
    def __str__(self):
        raise RuntimeError("no text")

    def __repr__(self):
        return f"Unprintable({KEY})"


def raised(error, cause=None):
    try:
        raise error from cause
    except BaseException as caught:
        return caught


def record_of(message, *args):
    return logging.LogRecord("app", logging.INFO, __file__, 1, message, args, None)


@pytest.mark.usefixtures("redacting")
class TestEveryRoute:
    def test_a_child_logger_that_does_not_propagate(self, capture):
        child = logging.Manager(logging.RootLogger(logging.INFO)).getLogger("app.child")
        child.propagate = False
        child.addHandler(capture)
        child.info(KEY)
        assert capture.text == f"{MASKED_KEY}\n"

    def test_the_root_logger(self, caplog):
        logging.getLogger().warning(KEY)
        assert caplog.messages == [MASKED_KEY]

    def test_the_handler_of_last_resort(self, capsys):
        logging.Logger("orphan").warning(KEY)
        assert capsys.readouterr().err == f"{MASKED_KEY}\n"

    def test_a_handler_that_overrides_handle(self, log, capture):
        capture.handle = capture.emit
        log.info(KEY)
        assert capture.text == f"{MASKED_KEY}\n"

    def test_a_handler_that_is_called_directly(self, capture):
        capture.handle(record_of(KEY))
        assert capture.text == f"{MASKED_KEY}\n"

    def test_a_queue_filled_by_another_process(self, capture):
        records = queue.Queue()
        records.put(record_of("%s", KEY))
        listener = logging.handlers.QueueListener(records, capture)
        listener.start()
        listener.stop()
        assert capture.text == f"{MASKED_KEY}\n"

    def test_a_queue_whose_reader_is_unknown(self):
        records = queue.SimpleQueue()
        logging.handlers.QueueHandler(records).handle(logging.makeLogRecord({"key": KEY}))
        assert records.get().key == MASKED_KEY

    def test_handlers_that_only_relay_leave_the_extra_to_the_last_one(self):
        written, records, rows = io.StringIO(), queue.Queue(), [{"key": KEY}]
        last = logging.StreamHandler(written)
        last.setFormatter(logging.Formatter("%(rows)s"))
        buffer = logging.handlers.MemoryHandler(10, target=last)
        listener = logging.handlers.QueueListener(records, buffer)
        listener.start()
        for _ in range(2):  # the first record shows us who reads the queue
            record = logging.makeLogRecord({"levelno": logging.INFO, "rows": rows})
            logging.handlers.QueueHandler(records).handle(record)
            records.join()
        listener.stop()
        assert buffer.buffer[-1].rows is rows
        buffer.close()
        assert written.getvalue() == f"[{{'key': '{MASKED_KEY}'}}]\n" * 2

    def test_a_field_added_by_a_handlers_filter(self, log, capture):
        capture.addFilter(lambda record: setattr(record, "key", KEY) or True)
        log.info("hello")
        assert capture.records[0].key == MASKED_KEY

    def test_a_record_that_is_changed_and_logged_again(self, log, capture):
        record = record_of("hello")
        log.handle(record)
        record.msg = KEY
        log.handle(record)
        assert capture.text == f"hello\n{MASKED_KEY}\n"

    @pytest.mark.skipif(sys.version_info < (3, 12), reason="filters could not return a record")
    def test_a_record_swapped_in_by_a_filter(self, log, capture):
        capture.addFilter(lambda _: record_of(KEY))
        log.info("hello")
        assert capture.text == f"{MASKED_KEY}\n"

    def test_filters_still_decide(self, log, capture):
        log.addFilter(lambda _: False)
        log.info(KEY)
        assert capture.records == []


@pytest.mark.usefixtures("redacting")
class TestEveryPart:
    @pytest.mark.parametrize(
        ("message", "args", "line", "masked_args"),
        [
            ("%s %d", (KEY, 200), f"{MASKED_KEY} 200", (MASKED_KEY, 200)),
            (f"{KEY} 5%% %d", (200,), f"{MASKED_KEY} 5% 200", (200,)),
            ("%s /?token=%s", ("GET", OPAQUE), f"GET /?{MASK}", ("GET", MASK)),
            ("/?token=%d", (12345678,), f"/?{MASK}", (MASK,)),
            ("%r: %r", ("x-api-key", "abc"), f"'x-api-key': '{MASK}'", ("x-api-key", MASK)),
            ("sume_live_%s", (SECRET,), MASKED_KEY, (MASK,)),
            (f"%s{SECRET}", ("sume_live_",), MASKED_KEY, ("sume_live_",)),
            ("%(a)s", ({"a": KEY, "n": 1},), MASKED_KEY, {"a": MASKED_KEY, "n": 1}),
            ("%(n)d", ({"a": KEY, "n": 1},), "1", {"a": MASKED_KEY, "n": 1}),
            ("%s %s", ([KEY], 1), f"['{MASKED_KEY}'] 1", ([MASKED_KEY], 1)),
            ("/?sig=%(a)s", ({"a": OPAQUE},), f"/?{MASK}", {"a": MASK}),
        ],
    )
    def test_arguments_keep_their_shape(self, log, capture, message, args, line, masked_args):
        log.info(message, *args)
        assert capture.text == f"{line}\n"
        assert capture.records[0].args == masked_args
        assert SECRET not in capture.everything

    def test_a_url_object_is_masked_and_the_template_kept_for_grouping(self, log, capture):
        log.info("HTTP Request: %s %s", "PUT", httpx.URL(SIGNED_URL))
        assert capture.records[0].msg == "HTTP Request: %s %s"
        assert capture.records[0].args == ("PUT", f"https://r2.example/in.png?{MASK}")

    def test_a_message_that_is_a_dict_stays_one(self, log, capture):
        log.info({"key": KEY})
        assert capture.records[0].msg == {"key": MASKED_KEY}

    def test_extra(self, log, capture):
        log.info("done", extra={"job": {"urls": [MEDIA_URL]}, "authorization": OPAQUE})
        assert capture.records[0].job == {"urls": [f"https://media.sume.com/{MASK}"]}
        assert capture.records[0].authorization == MASK

    def test_stack_info(self, log, capture):
        log.info("sume_live_Zk3vQ8mW1xT5bN7cR2dY"[:4], stack_info=True)
        assert f'log.info("{MASKED_KEY}"' in capture.text
        assert SECRET not in capture.everything

    def test_a_traceback_with_a_cause_a_note_and_a_group(self, log, capture):
        member = raised(ValueError(KEY), cause=raised(OSError(SIGNED_URL)))
        member.add_note(f"fetching {MEDIA_URL} for job_42")
        log.error("failed", exc_info=raised(ExceptionGroup("batch", [member])))

        formatted_again = "".join(traceback.format_exception(*capture.records[0].exc_info))
        assert capture.text == f"failed\n{formatted_again}"
        assert f"ValueError: {MASKED_KEY}" in capture.text
        assert f"OSError: https://r2.example/in.png?{MASK}" in capture.text
        assert "for job_42" in capture.text
        assert SECRET not in capture.everything

    def test_a_secret_in_a_line_of_source(self, log, capture):
        try:
            len("sume_live_Zk3vQ8mW1xT5bN7cR2dY") / 0
        except ZeroDivisionError:
            log.exception("failed")
        assert f'len("{MASKED_KEY}") / 0' in capture.text
        assert SECRET not in capture.everything

    def test_exceptions_that_are_each_others_context(self, log, capture):
        first, second = ValueError(KEY), OSError(KEY)
        first.__context__, second.__context__ = second, first
        log.error("failed", exc_info=first)
        assert capture.text.count(MASKED_KEY) == 2


class Link:
    """Shows a secret that it does not store."""

    def __str__(self):
        return MEDIA_URL


@dataclass
class Delivery:
    job: Job


JOB = Job("job_42", "completed", {"result": {"artifacts": [{"url": MEDIA_URL}]}})


@pytest.mark.usefixtures("redacting")
class TestFormattedText:
    @pytest.mark.parametrize(
        "formatter",
        [
            JsonFormatter(),
            logging.Formatter("%(message)s %(link)s"),
            logging.Formatter("{message} {link}", style="{"),
            logging.Formatter("$message ${link}", style="$"),
        ],
        ids=["json", "%", "{", "$"],
    )
    def test_whatever_a_formatter_shows_of_extra(self, formatter):
        log, handler = logging.Logger("app"), logging.StreamHandler(io.StringIO())
        handler.setFormatter(formatter)
        log.addHandler(handler)
        log.info("done", extra={"job": JOB, "link": Link()})
        assert f"https://media.sume.com/{MASK}" in handler.stream.getvalue()
        assert SECRET not in handler.stream.getvalue()

    def test_a_job_is_still_json(self, log, capture):
        capture.setFormatter(JsonFormatter())
        log.info("done", extra={"job": JOB})
        artifacts = json.loads(capture.text)["job"]["raw"]["result"]["artifacts"]
        assert artifacts == [{"url": f"https://media.sume.com/{MASK}"}]

    def test_a_message_is_masked_before_a_formatter_cuts_it(self, log, capture):
        capture.setFormatter(logging.Formatter("%(message).24s"))
        log.info("%s", UserString(KEY))
        assert capture.text == f"{MASKED_KEY}\n"


@pytest.mark.usefixtures("redacting")
class TestHandlersThatNeverFormat:
    @pytest.fixture
    def records(self, log):
        log.handlers = [logging.handlers.BufferingHandler(100)]
        return log.handlers[0].buffer

    def test_a_job_is_still_a_job(self, log, records):
        log.info("done", extra={"delivery": Delivery(JOB)})
        job = records[0].delivery.job
        assert (type(job), job.id) == (Job, "job_42")
        assert job.artifacts == [{"url": f"https://media.sume.com/{MASK}"}]
        assert JOB.artifacts == [{"url": MEDIA_URL}]

    def test_the_message_is_masked_when_it_is_asked_for(self, log, records):
        log.info("got %s", Link())
        assert records[0].getMessage() == f"got https://media.sume.com/{MASK}"

    def test_a_record_that_is_pickled_for_a_socket(self, log):
        handler, sent = logging.handlers.SocketHandler("localhost", None), []
        handler.send = sent.append
        log.addHandler(handler)
        log.error("%s", Link(), extra={"job": JOB, "keys": {KEY}}, exc_info=ValueError(KEY))
        assert pickle.loads(sent[0][4:])["exc_text"] == f"ValueError: {MASKED_KEY}"
        assert SECRET.encode() not in sent[0]


@pytest.mark.usefixtures("redacting")
class TestNoHarm:
    def test_a_clean_record_is_left_exactly_as_it_was(self, capture):
        cycle, deep = {}, []
        cycle["self"] = cycle
        for _ in range(5_000):
            deep = [deep]
        record = record_of("%s is 100%% done: %s", "job_42", httpx.URL("https://h/?q=a%20b"))
        record.exc_info = (ValueError, raised(ValueError("req_42")), None)
        record.cycle, record.deep, record.payment_authorization = cycle, deep, "declined"
        before = dict(vars(record))

        assert capture.filter(record)
        assert vars(record).keys() == before.keys()
        assert all(vars(record)[name] is value for name, value in before.items())

    def test_a_second_pass_changes_nothing(self, capture):
        record = record_of("%s?token=%s", MEDIA_URL, OPAQUE)
        record.exc_info = (ValueError, raised(ValueError(KEY)), None)
        record.headers = {"x-api-key": OPAQUE}
        capture.filter(record)
        once = dict(vars(record))
        capture.filter(record)
        assert SECRET not in str(once)
        assert all(vars(record)[name] is value for name, value in once.items())

    def test_the_callers_objects_are_never_changed(self, log):
        data, error = {"keys": [KEY]}, raised(ValueError(KEY), cause=OSError(KEY))
        error.add_note(KEY)
        before = traceback.format_exception(error)
        log.error("%(keys)s", data, extra={"data": data}, exc_info=error)
        assert data == {"keys": [KEY]}
        assert traceback.format_exception(error) == before

    def test_a_record_is_not_kept_alive(self, capture):
        record = record_of(KEY)
        capture.filter(record)
        capture.format(record)
        reference = weakref.ref(record)
        del record
        assert reference() is None

    def test_a_template_keeps_its_placeholders_for_an_object_to_fill(self, log, capture):
        log.info("https://media.sume.com/%s is ready", PurePosixPath("files", SECRET))
        assert capture.text == f"https://media.sume.com/{MASK} is ready\n"

    @pytest.mark.parametrize("args", [(Unprintable(),), (KEY, "one too many")])
    def test_a_broken_call_is_reported_by_logging_without_its_secret(self, log, capsys, args):
        log.info("%s", *args)
        report = capsys.readouterr().err
        assert "--- Logging error ---" in report
        assert MASKED_KEY in report
        assert SECRET not in report

    def test_an_exception_with_a_broken_str(self, log, capture):
        class Broken(Unprintable, Exception): ...

        log.error("failed", exc_info=raised(Broken(), cause=OSError(KEY)))
        assert f"OSError: {MASKED_KEY}" in capture.text
        assert "Broken: <exception str() failed>" in capture.text

    def test_a_traceback_through_a_line_that_names_a_password(self, log, capture):
        def connect(password):
            raise ConnectionRefusedError("no database")

        settings = SimpleNamespace(DB_PASSWORD="hunter2")
        try:
            connect(password=settings.DB_PASSWORD)
        except OSError as error:
            log.exception("failed")
            assert capture.records[0].exc_info == (type(error), error, error.__traceback__)
        assert "connect(password=settings.DB_PASSWORD)" in capture.text


class TestSwitching:
    def test_it_is_on_until_the_last_who_wanted_it_stops(self, log, capture):
        start_redacting("one")
        start_redacting("two")
        stop_redacting("one")
        log.info(KEY)
        stop_redacting("two")
        log.info(KEY)
        assert capture.text == f"{MASKED_KEY}\n{KEY}\n"

    def test_another_librarys_patch_survives_stopping_and_starting(self, log, capture, monkeypatch):
        monkeypatch.setattr(logging.Handler, "format", logging.Handler.format)
        start_redacting("test")
        ours = logging.Handler.format
        theirs = logging.Handler.format = lambda self, record: ours(self, record)
        capture.setFormatter(logging.Formatter("%(threadName)s"))
        record = logging.makeLogRecord({"threadName": KEY})
        stop_redacting("test")
        capture.handle(record)
        start_redacting("test")
        capture.handle(record)
        stop_redacting("test")
        assert capture.text == f"{KEY}\n{MASKED_KEY}\n"
        assert logging.Handler.format is theirs
