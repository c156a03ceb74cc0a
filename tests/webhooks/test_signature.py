"""Which deliveries `read_webhook` believes, and what it says of the others."""

import hmac
import io
import json
import logging
import pickle
import time
from datetime import timedelta
from email.message import Message

import pytest
from django.http.request import HttpHeaders
from starlette.datastructures import Headers

from sume_transport import InvalidWebhook, SumeError, read_webhook

from ..support import http

SECRET = "a signing secret with no prefix"
SIGNATURE, TIMESTAMP = "x-sume-webhook-signature", "x-sume-webhook-timestamp"
BODY = json.dumps({"event": "job.completed", "job_id": "job_1", "note": "é"}).encode()


def signed(body=BODY, secret=SECRET, age=0):
    timestamp = str(int(time.time() - age))
    digest = hmac.new(secret.encode(), timestamp.encode() + b"." + body, "sha256").hexdigest()
    return {TIMESTAMP: timestamp, SIGNATURE: f"sume-v1={digest}"}


@pytest.fixture(autouse=True)
def secret(monkeypatch):
    monkeypatch.setenv("SUME_WEBHOOK_SECRET", f"{SECRET}\n")


def test_sumes_own_test_vector_passes_the_signature_check():
    digest = "babfa8b593140ee3160bea38210f8fea6712e1f6e073328eb52c4e965bc0ab8d"
    headers = {TIMESTAMP: "1700000000", SIGNATURE: f"sume-v1={digest}"}
    with pytest.raises(InvalidWebhook, match="signature is right, but its body is not a JSON"):
        read_webhook(b"hello", headers, secret="s3cret", tolerance=timedelta(days=3650))
    with pytest.raises(InvalidWebhook, match="does not match"):
        read_webhook(b"hellO", headers, secret="s3cret", tolerance=timedelta(days=3650))


def test_signatures_are_compared_only_in_constant_time(monkeypatch):
    monkeypatch.setattr(hmac, "compare_digest", lambda *_: False)
    with pytest.raises(InvalidWebhook, match="does not match"):
        read_webhook(BODY, signed())


@pytest.mark.parametrize("between", [",", ", ", " "])
def test_any_one_of_several_signatures_will_do(between):
    old, live = signed(secret="old"), signed()
    entries = [old[SIGNATURE], "sume-v2=later", "sume-v1=\xe9", live[SIGNATURE]]
    assert read_webhook(BODY, {**live, SIGNATURE: between.join(entries)}).id == "job_1"


def test_any_one_of_several_secrets_will_do(monkeypatch):
    assert read_webhook(BODY, signed(), secret=["old", SECRET]).id == "job_1"
    monkeypatch.setenv("SUME_WEBHOOK_SECRET", f"old, {SECRET},")
    assert read_webhook(BODY, signed()).id == read_webhook(BODY, signed(secret="old")).id == "job_1"
    with pytest.raises(InvalidWebhook):
        read_webhook(BODY, signed(secret=""))


@pytest.mark.parametrize("saved", ['"{}"', "'{}'\r\n", "\u201c{}\u201d", '"old,{}"', '"old", "{}"'])
def test_a_secret_that_is_still_in_its_quotes_will_do(monkeypatch, saved):
    monkeypatch.setenv("SUME_WEBHOOK_SECRET", saved.format(SECRET))
    assert read_webhook(BODY, signed()).id == "job_1"


def test_a_secret_may_really_end_in_a_quote():
    assert read_webhook(BODY, signed(secret="it's ours'"), secret="it's ours'").id == "job_1"


def environ(headers):
    named = {"HTTP_" + name.upper().replace("-", "_"): value for name, value in headers.items()}
    return {"wsgi.input": io.BytesIO(), **named}


def message(headers):
    parsed = Message()
    for name, value in [(SIGNATURE, "sume-v1=00"), *headers.items()]:
        parsed[name.title()] = value
    return parsed


@pytest.mark.parametrize(
    "shape",
    [
        Headers,
        http.Headers,
        environ,
        message,
        pytest.param(lambda headers: HttpHeaders(environ(headers)), id="django"),
        pytest.param(lambda headers: Headers(headers).raw, id="asgi"),
        pytest.param(
            lambda headers: {name.title(): [value] for name, value in headers.items()},
            id="lambda-multiValueHeaders",
        ),
    ],
)
def test_any_frameworks_headers_are_read(shape):
    assert read_webhook(bytearray(BODY), shape(signed())).status == "completed"


@pytest.mark.parametrize(
    ("body", "headers", "cause"),
    [
        (BODY, dict, f"no {SIGNATURE} header"),
        (BODY, lambda: {**signed(), SIGNATURE: ""}, f"no {SIGNATURE} header"),
        (BODY, lambda: {**signed(), TIMESTAMP: None}, f"no {TIMESTAMP} header"),
        (BODY, lambda: {**signed(), SIGNATURE: signed()[SIGNATURE][8:]}, "no sume-v1= entry"),
        (BODY, lambda: {**signed(), SIGNATURE: "sume-v1="}, "does not match"),
        (BODY, lambda: {**signed(), TIMESTAMP: "nan"}, "not a time"),
        (BODY, lambda: {**signed(), TIMESTAMP: "9" * 5000}, "not a time"),
        (BODY, lambda: {**signed(age=900), TIMESTAMP: signed()[TIMESTAMP]}, "does not match"),
        (BODY, lambda: signed(secret="another"), "does not match"),
        (BODY + b" ", signed, "body was changed"),
        (BODY, lambda: signed(age=310), "s old, and the tolerance is 300 s"),
        (BODY, lambda: signed(age=-340), "s in the future"),
        (b"\xff", lambda: signed(b"\xff"), "not a JSON object"),
        (b"[]", lambda: signed(b"[]"), "not a JSON object"),
    ],
)
def test_a_refusal_gives_its_cause_and_no_secret(body, headers, cause, journal_path):
    with pytest.raises(InvalidWebhook, match=cause) as raised:
        read_webhook(body, headers())
    shown = repr(raised.value) + raised.value.report()
    assert SECRET not in shown and signed(body)[SIGNATURE][8:] not in shown
    assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)
    assert not journal_path.exists()


@pytest.mark.parametrize(("age", "options"), [(270, {}), (-290, {}), (550, {"tolerance": 600})])
def test_a_timestamp_within_the_tolerance_passes(age, options):
    assert read_webhook(BODY, signed(age=age), **options).id == "job_1"


@pytest.mark.parametrize("body", [json.loads(BODY), BODY.decode(), None])
def test_a_parsed_body_is_told_what_to_pass(body):
    with pytest.raises(TypeError, match=r"raw bytes.*await request\.body\(\)"):
        read_webhook(body, signed())


def test_other_wrong_arguments_are_named():
    with pytest.raises(TypeError, match="headers must be"):
        read_webhook(BODY, signed()[SIGNATURE])
    with pytest.raises(TypeError, match="secret must be a str"):
        read_webhook(BODY, signed(), secret=SECRET.encode())
    with pytest.raises(ValueError, match="tolerance"):
        read_webhook(BODY, signed(), tolerance=float("nan"))
    with pytest.raises(TypeError, match="'secrets' is not a setting"):
        read_webhook(BODY, signed(), secrets=SECRET)


@pytest.mark.parametrize("given", [None, "", " \n", [], '""', "' '"])
def test_with_no_secret_nothing_is_believed(monkeypatch, given):
    monkeypatch.delenv("SUME_WEBHOOK_SECRET")
    with pytest.raises(ValueError, match="SUME_WEBHOOK_SECRET"):
        read_webhook(BODY, signed(secret=""), secret=given)


def test_logs_hide_the_secret_even_after_a_refusal(caplog):
    secret = "one-that-no-other-test-has-used"
    with pytest.raises(InvalidWebhook):
        read_webhook(BODY, {}, secret=secret)
    logging.getLogger("app").warning("checked with %s", secret)
    assert "checked with" in caplog.text and secret not in caplog.text


@pytest.mark.parametrize(
    "event",
    [
        {"event": "webhook.test"},
        {"event": "job.started", "job_id": "job_1"},
        {"event": "asset.completed", "job_id": "job_1"},
        {"event": "job.completed", "job_id": ["job_1"]},
        {"event": 7, "payload": "text", "error": []},
    ],
)
def test_a_signed_event_of_another_kind_is_no_error(event, journal_path):
    body = json.dumps(event).encode()
    job = read_webhook(body, signed(body))
    assert (job.status, job.raw, job.artifacts, job.error) == ("unknown", event, [], None)
    with pytest.raises(SumeError):
        job.raise_for_status()
    assert not journal_path.exists()
