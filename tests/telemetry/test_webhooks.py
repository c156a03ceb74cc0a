"""What each delivery is counted as, and the warning for a job that the journal never saw."""

import hmac
import math
import threading
import time

import pytest

import sume_transport
from sume_transport._webhooks import SECOND_LOOK
from sume_transport.journals._sqlite import MemoryJournal

from ..support import API, AUTH, FOX, PATIENCE, VIDEO, http, job_id, lose_a_submit, skip

HOOKED = {**FOX, "model": "kling-4", "webhook_url": "https://example.com/hook"}
WARNING = "which no submit on this journal has been given"


@pytest.fixture
def portal():
    """Sync alone will do, since async deliveries count through the same code."""


@pytest.fixture(autouse=True)
def jobs_end_when_told(sandbox):
    sandbox.job_seconds = math.inf


def bought_elsewhere(sandbox):
    return sandbox.client().post(VIDEO, json=HOOKED).json()["data"]["job"]["id"]


def signed(body, secret="s3cret", age=0):
    timestamp = str(int(time.time() - age))
    signature = hmac.digest(secret.encode(), f"{timestamp}.".encode() + body, "sha256").hex()
    headers = {"x-sume-webhook-signature": f"sume-v1={signature}"}
    return body, {**headers, "x-sume-webhook-timestamp": timestamp}


def test_each_refusal_is_counted_by_its_cause(providers, meter):
    for webhook in [(b"{}", {}), signed(b"{}", "wrong"), signed(b"{}", age=900), signed(b"<p>")]:
        with pytest.raises(sume_transport.InvalidWebhook):
            sume_transport.read_webhook(*webhook, secret="s3cret", **providers)
    sume_transport.read_webhook(*signed(b'{"event": "ping"}'), secret="s3cret", **providers)

    outcomes = ["unsigned", "bad_signature", "bad_timestamp", "bad_body", "ignored"]
    assert list(meter["sume.webhooks"].items()) == [(outcome, 1) for outcome in outcomes]


def test_jobs_that_the_journal_never_saw_log_one_warning(sandbox, caller, deliver, meter, caplog):
    ours = job_id(caller.submit(json=HOOKED))
    first, second = bought_elsewhere(sandbox), bought_elsewhere(sandbox)
    for job in (ours, ours, first, second):
        assert deliver(job).status == "completed"

    (warning,) = caplog.messages
    assert WARNING in warning and first in warning
    assert meter["sume.webhooks"] == {"accepted": 1, "redelivered": 1, "unknown_job": 2}
    assert (meter["sume.cost"], sandbox.charges) == ({"kling-4": 0.99}, 3)


def test_a_delivery_that_overtakes_its_submits_reply_is_no_unknown_job(
    sandbox, skipping, providers, deliver, meter, caplog
):
    def reply_after_the_webhook(request):
        response = sandbox.transport(http).handle_request(request)
        deliver(sandbox.ledger[0].id)
        return response

    sandbox.fail_next("quota")
    client = http.Client(transport=http.MockTransport(reply_after_the_webhook), headers=AUTH)
    sume_transport.enable(client, **providers).post(f"{API}{VIDEO}", json=HOOKED)
    skip(SECOND_LOOK)
    deliver(sandbox.ledger[0].id)

    assert caplog.messages == []
    assert meter["sume.webhooks"] == {"early": 1, "redelivered": 1}
    assert meter["sume.jobs"] == {"kling-4 failed quota": 1}


def test_a_submit_that_is_under_way_only_delays_the_warning(
    sandbox, caller, deliver, meter, caplog
):
    lose_a_submit(sandbox, caller, json=HOOKED)
    ours, stranger = sandbox.ledger[0].id, bought_elsewhere(sandbox)
    deliver(ours)
    deliver(stranger)
    caller.submit(json=HOOKED)
    assert WARNING not in caplog.text

    skip(SECOND_LOOK)
    deliver(job_id(caller.submit(json=HOOKED)))

    (warning,) = [message for message in caplog.messages if WARNING in message]
    assert stranger in warning
    assert meter["sume.webhooks"] == {"early": 2, "accepted": 1, "unknown_job": 1}
    assert (meter["sume.cost"], sandbox.charges) == ({"kling-4": 1.98}, 3)


def test_a_slow_list_of_keys_holds_up_neither_a_delivery_nor_a_submit(
    sandbox, connect_in_real_time, deliver, meter
):
    listed = threading.Event()

    class Slow(MemoryJournal):
        def unfinished(self):
            listed.wait(PATIENCE)
            return []

    journal = Slow()
    caller = connect_in_real_time(journal=journal, max_wait=5)
    deliver(bought_elsewhere(sandbox), journal=journal, max_wait=0.2)
    assert caller.submit(json=HOOKED).status_code == 202
    listed.set()
    assert meter["sume.webhooks"] == {"early": 1}
