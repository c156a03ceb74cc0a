"""Runs the very lines that docs/observability.md shows, against the real packages."""

import doctest
import io
import re
import sys
from pathlib import Path

import loguru
import pytest
import structlog

import sume_transport

from .planted import KEY, MEDIA_URL, OPAQUE, SECRET, SIGNED_URL

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "observability.md").read_text(encoding="utf-8")


def hook(library):
    return re.search(rf"^# {library}\b.*\n(.+)", PAGE, re.MULTILINE)[1]


def upload(url):
    raise ValueError(f"{MEDIA_URL} is gone", len(url))


def test_the_table_of_what_is_hidden():
    rows = re.findall(r"\| `([^`]+)` \| `([^`]+)` \|$", PAGE, re.MULTILINE)
    assert len(rows) == 11
    assert [(written, sume_transport.redact(written)) for written, _ in rows] == rows


def test_the_examples_of_what_stays():
    section = PAGE.partition("### What stays")[2].partition("\n## ")[0]
    examples = re.findall(r"^\| .+ \| (`.+`) \|$", section, re.MULTILINE)
    assert len(examples) == 4
    assert sume_transport.redact(examples) == examples


def test_the_example_of_redact():
    example = doctest.DocTestParser().get_doctest(PAGE, globals(), "observability.md", None, 0)
    assert doctest.DocTestRunner().run(example) == (0, 1)


@pytest.mark.filterwarnings("ignore:Remove `format_exc_info`")
@pytest.mark.parametrize(
    "chain",
    [
        [structlog.processors.dict_tracebacks, structlog.processors.JSONRenderer()],
        [structlog.processors.format_exc_info, structlog.dev.ConsoleRenderer(colors=False)],
    ],
    ids=["json", "console"],
)
def test_structlog(chain):
    output, processors = io.StringIO(), list(chain)
    exec(hook("structlog"), {"sume_transport": sume_transport, "processors": processors})
    log = structlog.wrap_logger(structlog.PrintLogger(output), processors).bind(key=KEY)
    try:
        upload(SIGNED_URL)
    except ValueError:
        log.exception("failed", job="job_42", headers={"x-api-key": OPAQUE})

    assert "job_42" in output.getvalue()
    assert "https://media.sume.com/[redacted] is gone" in output.getvalue()
    assert SECRET not in output.getvalue()


def test_loguru(capsys, monkeypatch):
    logger = loguru.logger
    monkeypatch.setattr(logger, "_core", type(logger._core)())  # the process's sinks stay as is
    exec(hook("loguru"), {"sume_transport": sume_transport, "sys": sys, "logger": logger})
    try:
        upload(SIGNED_URL)
    except ValueError:
        logger.exception("job_42 failed with {}", KEY)

    output = capsys.readouterr().err
    assert "job_42 failed with sume_live_[redacted]" in output
    assert "'https://r2.example/in.png?[redacted]'" in output  # a local, shown by `diagnose`
    assert SECRET not in output
