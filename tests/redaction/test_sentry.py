"""Sentry patches the standard library for good, so each test runs it in a process of its own."""

import json
import textwrap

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


FAILURES = """
import json, logging, sentry_sdk, sume_transport
from sume_transport.testing import Sandbox, faults, isolated
from tests.redaction.sentry_app import init, sent

init()
sandbox = Sandbox()

def submit(prompt, report=sentry_sdk.capture_exception):
    with isolated(), sume_transport.enable(sandbox.client()) as client:
        try:
            sume_transport.run(client, "/v1/video-router/generate", json=dict(prompt=prompt))
        except sume_transport.SumeError as error:
            sentry_sdk.set_extra("ids", [error.request_id, error.job_id])
            report()

{story}
sentry_sdk.flush()
print(json.dumps(sent))
"""


@pytest.fixture
def events(scripts):
    def events(story):
        script = FAILURES.format(story=textwrap.dedent(story))
        return payloads(json.loads(scripts.python("-c", script).stdout), "event")

    return events


def test_our_errors_are_tagged_with_their_ids_and_grouped_by_category(events):
    fox, owl, cat, unpaid, other = events("""
        for prompt, category in [("fox", "validation"), ("owl", "validation"), ("cat", "quota")]:
            sandbox.fail_next(category)
            submit(prompt, report=lambda: logging.exception("no video"))
        sandbox.play(faults.error("insufficient_credits"))
        submit("elk")
        sentry_sdk.capture_exception(type("SumeError", (Exception,), dict(job_id="job_1"))())
        """)
    for event, category in [(fox, "validation"), (owl, "validation"), (cat, "quota")]:
        request_id, job_id = event["extra"]["ids"]
        assert event["tags"]["sume.request_id"] == request_id
        assert event["tags"]["sume.job_id"] == job_id
        assert event["tags"]["sume.error.category"] == category
        assert event["fingerprint"] == ["sume_transport", "JobFailed", category]
    assert fox["tags"]["sume.job_id"] != owl["tags"]["sume.job_id"]

    assert unpaid["tags"]["sume.error.code"] == "insufficient_credits"
    assert "sume.job_id" not in unpaid["tags"]
    assert unpaid["fingerprint"][:2] == ["sume_transport", "InsufficientCredits"]
    assert not other.get("tags") and "fingerprint" not in other


def test_the_applications_own_tags_and_fingerprint_win(events):
    (event,) = events("""
        sentry_sdk.set_tag("sume.error.category", "mine")
        sentry_sdk.get_isolation_scope().fingerprint = ["checkout"]
        sandbox.fail_next("validation")
        submit("fox")
        """)
    assert event["fingerprint"] == ["checkout"]
    assert event["tags"]["sume.error.category"] == "mine"
    assert event["tags"]["sume.job_id"] == event["extra"]["ids"][1]
