"""What does not go through `logging`, in real processes, with no line of ours beyond `enable`."""

import json
import re
import textwrap
from importlib.util import find_spec

import pytest

from .planted import SECRET

PRELUDE = """
import sys, httpx, sume_transport
from tests.redaction.planted import KEY, MEDIA_URL, SIGNED_URL

def enable(**settings):
    sume_transport.enable(httpx.Client(), journal="memory", **settings)

def download(url=SIGNED_URL):
    httpx.Response(403, request=httpx.Request("GET", url)).raise_for_status()
"""
MASKED_LINK = "https://media.sume.com/[redacted]"
MASKED_ERROR = "403 Forbidden' for url 'https://r2.example/in.png?[redacted]'"

either_order = pytest.mark.parametrize("order", [1, -1], ids=["before enable", "after enable"])


@pytest.fixture
def run(scripts, tmp_path):
    """Runs the parts as one script, from a file, so that tracebacks show its lines."""
    scripts.environment["PYTHONPATH"] = ":".join([".", scripts.environment.get("PYTHONPATH", "")])

    def run(*parts, exit_code=0):
        script = tmp_path / "script.py"
        script.write_text("\n".join(map(textwrap.dedent, [PRELUDE, *parts])))
        return scripts.python(script, exit_code=exit_code)

    return run


@either_order
def test_structlog_as_it_comes(run, order):
    done = run(
        *["import structlog; log = structlog.get_logger().bind(key=KEY)", "enable()"][::order],
        """
        log.info("done", url=MEDIA_URL, job="job_42")
        try:
            download()
        except httpx.HTTPError:
            log.exception("failed")
        """,
    )
    assert all(part in done.stdout for part in ("job_42", MASKED_LINK, "in.png?[redacted]"))
    assert SECRET not in done.stdout


@pytest.mark.parametrize(
    ("factory", "serializer"),
    [("Write", "json.dumps"), ("Bytes", "lambda *a, **k: json.dumps(*a, **k).encode()")],
)
def test_structlog_set_up_for_production_still_names_the_caller(run, factory, serializer):
    done = run(f"""
        import json, structlog
        from structlog.processors import CallsiteParameterAdder, JSONRenderer
        structlog.configure(
            [CallsiteParameterAdder(), JSONRenderer({serializer})],
            logger_factory=structlog.{factory}LoggerFactory(),
            cache_logger_on_first_use=True,
        )
        enable()
        structlog.get_logger().warning("done", url=MEDIA_URL)
        """)
    line = json.loads(done.stdout)
    assert (line["url"], line["filename"]) == (MASKED_LINK, "script.py")


@either_order
def test_loguru_as_it_comes(run, order):
    done = run(
        *["from loguru import logger", "enable()"][::order],
        """
        logger.info("job_42 is at {}", MEDIA_URL)
        with logger.catch():
            download(SIGNED_URL)
        """,
    )
    assert f"job_42 is at {MASKED_LINK}" in done.stderr
    assert MASKED_ERROR in done.stderr
    assert SECRET not in done.stderr


@pytest.mark.parametrize("enqueue", [False, True])
def test_loguru_sinks_that_serialize_or_read_the_record_or_fail(run, enqueue):
    done = run(f"""
        from loguru import logger
        logger.remove()
        logger.add(sys.stdout, serialize=True, enqueue={enqueue})
        logger.add(lambda line: print(line.record, file=sys.stderr), enqueue={enqueue})
        logger.add(sys.stderr, format="{{extra[missing]}}")
        enable()
        logger.bind(url=MEDIA_URL).opt(exception=ValueError(KEY)).info(KEY)
        """)
    assert json.loads(done.stdout)["record"]["extra"] == {"url": MASKED_LINK}
    assert "Logging error in Loguru" in done.stderr
    assert done.stderr.count("ValueError('sume_live_[redacted]')") == 2
    assert SECRET not in done.stdout + done.stderr


@pytest.mark.skipif(not find_spec("rich"), reason="`make matrix` runs this with rich")
def test_rich_folds_no_secret_out_of_sight(run):
    done = run("""
        import rich.console, rich.traceback
        enable()
        try:
            download(SIGNED_URL)
        except httpx.HTTPError:
            for width in range(30, 100, 7):
                rich.console.Console(width=width).print_exception(show_locals=True, max_frames=4)
        """)
    unfolded = re.sub(r"[\s│]", "", done.stdout)
    assert "in.png?[redacted]" in unfolded
    assert SECRET[:8] not in unfolded


CRASHES = {
    "main thread": "download()",
    "a link in the source": f"download('https://r2.example/in.png?sig={SECRET}')",
    "thread": "import threading; threading.Thread(target=download).start()",
    "finalizer": "type('Clip', (), {'__del__': lambda _: download()})()",
    "child": "import multiprocessing as m; m.get_context('fork').Process(target=download).start()",
    "a later hook": """
        import traceback
        sys.excepthook = lambda *info: traceback.print_exception(*info, file=sys.stderr)
        download()
        """,
    "a later hook that calls the original": """
        sys.excepthook = lambda *info: sys.__excepthook__(*info)
        download()
        """,
    "the same in a thread": """
        import threading
        threading.excepthook = lambda crash: threading.__excepthook__(crash)
        threading.Thread(target=download).start()
        """,
}


@pytest.mark.parametrize("crash", CRASHES)
def test_an_uncaught_exception(run, crash):
    is_fatal = crash.startswith(("main thread", "a link in the source", "a later hook"))
    done = run("enable(); print(MEDIA_URL)", CRASHES[crash], exit_code=int(is_fatal))
    assert MASKED_ERROR in done.stderr
    assert SECRET not in done.stderr
    assert SECRET in done.stdout  # scripts print links as their result


def test_an_embedded_console_still_shows_its_own_errors(run):
    done = run("""
        import code
        enable()
        console = code.InteractiveInterpreter()
        console.write = print  # which it uses only while `sys.excepthook` is the original
        console.runsource("1 / 0")
        """)
    assert "ZeroDivisionError" in done.stdout
    assert done.stderr == ""


def test_a_warning_is_masked_where_it_is_shown_and_whole_where_it_is_caught(run):
    done = run("""
        import warnings
        with warnings.catch_warnings(record=True) as caught:
            enable()
            warnings.warn(MEDIA_URL)
        assert str(caught[0].message) == MEDIA_URL
        warnings.warn(f"{MEDIA_URL} is slow")
        """)
    assert f"UserWarning: {MASKED_LINK} is slow" in done.stderr
    assert SECRET not in done.stderr


def test_the_variables_in_djangos_mail_to_the_admins(run):
    done = run("""
        import logging, django.conf, django.core.mail, django.utils.log
        django.conf.settings.configure(
            SECRET_KEY="pretend",
            ADMINS=[("Ann", "ann@example.com")],
            EMAIL_BACKEND="django.core.mail.backends.locmem.EmailBackend",
        )
        django.setup()
        enable()
        logging.root.addHandler(django.utils.log.AdminEmailHandler(include_html=True))
        try:
            download(MEDIA_URL)
        except httpx.HTTPError:
            logging.exception("failed")
        (mail,) = django.core.mail.outbox
        print(mail.subject, mail.body, mail.alternatives[0][0])
        """)
    assert f"<pre>&#x27;{MASKED_LINK}&#x27;</pre>" in done.stdout
    assert SECRET not in done.stdout


def test_an_earlier_hook_gets_the_real_exception(run):
    done = run(
        "sys.excepthook = lambda *info: (print(info[1]), sys.__excepthook__(*info))",
        "enable(); download()",
        exit_code=1,
    )
    assert SECRET in done.stdout
    assert MASKED_ERROR in done.stderr


@pytest.mark.slow
def test_many_threads_that_crash_at_once_while_another_prints(run):
    done = run("""
        import threading
        enable()
        sys.setswitchinterval(1e-6)
        stderr, together = sys.stderr, threading.Barrier(31)
        threads = [
            threading.Thread(target=lambda: (together.wait(), download())) for _ in range(30)
        ]
        for thread in threads:
            thread.start()
        together.wait()
        for _ in range(100):
            sys.stderr.write(KEY + "\\n")
        for thread in threads:
            thread.join()
        assert sys.stderr is stderr
        """)
    assert done.stderr.count(MASKED_ERROR) == 30
    assert done.stderr.count(SECRET) == done.stderr.count(f"sume_live_{SECRET}") == 100


def test_uninstall_puts_everything_back(run):
    done = run("""
        import logging, threading, traceback, warnings, hpack, loguru, sentry_sdk, structlog

        def state():
            owners = [logging.Handler, logging.LogRecord, sys, threading, traceback, warnings]
            owners += [hpack.hpack.log, structlog.PrintLogger, loguru._handler.Message]
            owners += [sentry_sdk.envelope.PayloadRef]
            return [dict(vars(owner)) for owner in owners]

        before = state()
        enable(redact_logs=False)
        assert state() == before
        for _ in range(2):
            sume_transport.install(journal="memory")
            assert all(now != then for now, then in zip(state(), before))
            loguru.logger.info(MEDIA_URL)
            sume_transport.uninstall()
            assert state() == before
            loguru.logger.info(MEDIA_URL)
        """)
    assert [SECRET in line for line in done.stderr.splitlines()] == [False, True, False, True]


@pytest.mark.plain_python
def test_we_import_none_of_them_and_leave_a_later_import_alone_once_uninstalled(run):
    done = run("""
        before = set(sys.modules)
        sume_transport.install(journal="memory")
        theirs = {"structlog", "loguru", "sentry_sdk", "rich.traceback", "hpack"}
        theirs |= {"ddtrace", "logfire"}
        assert not theirs & (set(sys.modules) - before)
        sume_transport.uninstall()
        import structlog
        structlog.get_logger().info(MEDIA_URL)
        """)
    assert SECRET in done.stdout


def test_a_library_that_has_changed_is_named_once(run):
    done = run("""
        import loguru
        del loguru._handler
        for _ in range(2):
            sume_transport.install(journal="memory")
            sume_transport.uninstall()
        """)
    (warning,) = done.stderr.splitlines()
    assert warning.startswith("This version of loguru has no ")
