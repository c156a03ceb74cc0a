"""Sentry patches the standard library for good, so each test runs it in a process of its own."""

import json

import pytest

from .planted import SECRET
from .test_manual import hook


@pytest.fixture
def sent(scripts):
    def sent(*set_up):
        return json.loads(scripts.python("-m", "tests.redaction.sentry_app", *set_up).stdout)

    return sent


def payloads(items, *types):
    return [item["payload"] for item in items if item["type"] in types]


def assert_events_are_masked(items):
    logged, crash = payloads(items, "event")
    assert logged["logentry"]["params"] == ["sume_live_[redacted]"]
    error = crash["exception"]["values"][-1]
    assert error["value"] == "https://media.sume.com/[redacted] is gone"
    assert "r2.example/in.png?[redacted]" in error["stacktrace"]["frames"][-1]["vars"]["url"]
    assert "sending sume_live_[redacted]" in str(crash["breadcrumbs"])
    assert crash["request"]["data"] == {"job": "job_42", "key": "sume_live_[redacted]"}


@pytest.mark.parametrize("order", [1, -1], ids=["sentry first", "sentry last"])
def test_events_and_traces_are_masked_with_no_hook(sent, order):
    items = sent(*["init()", "enable()"][::order])
    assert_events_are_masked(items)
    traces = json.dumps(payloads(items, "transaction", "span"))
    assert all(part in traces for part in ("r2.example/in.png", "media.sume.com", "q=cats"))
    assert "x-api-key" in json.dumps(payloads(items, "log"))
    assert SECRET not in json.dumps(items)


def test_with_redaction_off_sentry_sends_the_secrets(sent):
    items = sent("init()", "enable(redact_logs=False)")
    assert SECRET in json.dumps(payloads(items, "transaction", "span"))
    assert len(payloads(items, "event")) == 2


@pytest.mark.parametrize("redact_logs", [False, True])
def test_the_hook_in_the_manual(sent, redact_logs):
    recipe = hook("Sentry").replace("sentry_sdk.", "").replace(", **options", "")
    assert_events_are_masked(sent(recipe, f"enable(redact_logs={redact_logs})"))
