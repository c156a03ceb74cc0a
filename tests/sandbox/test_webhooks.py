"""The sandbox's webhooks, and what it says was spent."""

import hmac
import json
import math
import os
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest

from sume_transport.testing import Sandbox, _webhooks

from .plain import AUTH, data, new_job, refusal, submit


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        self.server.received.append((self.path, body, dict(self.headers)))
        self.send_response_only(self.server.statuses.pop(0) if self.server.statuses else 204)
        self.send_header("location", "/elsewhere")
        self.end_headers()


@pytest.fixture
def receiver():
    with HTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.received, server.statuses = [], []
        server.url = f"http://127.0.0.1:{server.server_port}/hook"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def signature(secret, body, headers):
    signed = headers["x-sume-webhook-timestamp"].encode() + b"." + body
    return "sume-v1=" + hmac.new(secret.encode(), signed, "sha256").hexdigest()


def test_the_signature_matches_sumes_own_vector():
    _, headers = _webhooks.sign(b"hello", Sandbox(webhook_secret="s3cret"), 1_700_000_000.5)
    digest = "babfa8b593140ee3160bea38210f8fea6712e1f6e073328eb52c4e965bc0ab8d"
    assert headers["x-sume-webhook-signature"] == f"sume-v1={digest}"


def test_each_ending_has_a_webhook_with_no_socket(sandbox, client):
    sandbox.job_seconds, sandbox.webhook_secret = math.inf, ["old", "new"]
    sandbox.fail_next("queue")
    _, _, unwanted = (new_job(client) for _ in range(3))
    with pytest.raises(ValueError, match="has not ended"):
        sandbox.webhook(sandbox.ledger[0].id)
    client.post(f"{unwanted}/cancel")
    sandbox.finish()

    webhooks = [sandbox.webhook(job.id) for job in sandbox.ledger]

    failed, completed, canceled = (json.loads(body) for body, _ in webhooks)
    assert (failed["event"], failed["status"], failed["payload"]) == ("job.failed", "ERROR", None)
    assert failed["error"]["category"] == "queue"
    assert (completed["event"], completed["status"]) == ("job.completed", "OK")
    assert completed["job_id"] == completed["request_id"] == sandbox.ledger[1].id
    assert client.get(completed["payload"]["artifacts"][0]["url"]).status_code == 200
    assert (canceled["event"], canceled["status"]) == ("job.canceled", "ERROR")
    both = [signature(secret, *webhooks[0]) for secret in ("old", "new")]
    assert webhooks[0].headers["x-sume-webhook-signature"].split(",") == both


def test_a_webhook_is_sent_only_while_the_sandbox_is_served(sandbox, client, receiver):
    with sandbox.serve():
        pass
    url = receiver.url.replace("127.0.0.1", "localhost") + "?order=é 1"
    submit(client, communication={"mode": "webhook", "webhook_url": url})
    sandbox.finish()
    time.sleep(0.1)
    assert receiver.received == []

    with sandbox.serve():
        until(lambda: sandbox.deliveries)

    [(path, body, headers)] = receiver.received
    assert (path, body) == ("/hook?order=%C3%A9%201", sandbox.webhook(sandbox.ledger[0].id).body)
    assert headers["x-sume-webhook-signature"] == signature(sandbox.webhook_secret, body, headers)


def test_a_refused_webhook_comes_again_later_and_newly_signed(sandbox, client, clock, receiver):
    receiver.statuses = [500, 307]
    with sandbox.serve():
        accepted = data(submit(client, webhook_url=receiver.url))
        for attempts, clock.elapsed in enumerate((0, 20, 60), start=1):
            until(lambda attempts=attempts: len(sandbox.deliveries) == attempts)
        clock.elapsed = 100_000
        time.sleep(0.1)

    assert [delivery.status for delivery in sandbox.deliveries] == [500, 307, 204]
    paths, bodies, headers = zip(*receiver.received, strict=True)
    assert (set(paths), len(set(bodies))) == ({"/hook"}, 1)
    assert [int(each["x-sume-webhook-timestamp"]) % 100 for each in headers] == [0, 20, 60]
    events = [event["type"] for event in data(client.get(accepted["events_url"]))["events"]]
    assert events[-4:] == ["job.completed", *["webhook.delivery"] * 3]


def test_a_silent_receiver_is_tried_ten_times(sandbox, client, monkeypatch):
    monkeypatch.setattr(_webhooks, "_ANSWER_SECONDS", 0.01)
    sandbox.redelivery_seconds = 0
    with socket.create_server(("127.0.0.1", 0)) as silent, sandbox.serve():
        submit(client, webhook_url=f"http://127.0.0.1:{silent.getsockname()[1]}")
        until(lambda: len(sandbox.deliveries) >= 10)
        time.sleep(0.1)
    tried = [(delivery.attempt, delivery.status) for delivery in sandbox.deliveries]
    assert tried == [(attempt, None) for attempt in range(1, 11)]


def test_no_proxy_is_used(sandbox, client, receiver, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as proxy, sandbox.serve():
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        submit(client, webhook_url=receiver.url)
        until(lambda: sandbox.deliveries)
    assert sandbox.deliveries[0].status == 204


@pytest.mark.parametrize(
    "url",
    [
        "http://shop.invalid/hook",
        "http://localhost.shop.invalid/",
        "http://127.0.0.1@shop.invalid/",
        "http://192.0.2.1/",
        "https://127.0.0.1/",
        "http://127.0.0.1:99999/",
        "http://[",
        "hook",
    ],
)
def test_any_other_url_is_only_recorded(sandbox, client, url):
    # Not served, so that nothing is dialled even if this fails.
    submit(client, webhook_url=url)
    assert [(delivery.url, delivery.dialled) for delivery in sandbox.deliveries] == [(url, False)]


def test_a_webhook_can_be_asked_for_again(sandbox, client, receiver):
    sandbox.job_seconds = math.inf
    job_id = data(submit(client, webhook_url=receiver.url))["request_id"]
    redeliver = f"/v1/jobs/{job_id}/webhook/redeliver"
    assert refusal(client.post(redeliver)) == (409, "job_not_completed")
    assert refusal(client.post(f"{new_job(client)}/webhook/redeliver")) == (400, "invalid_request")
    assert refusal(client.post("/v1/jobs/job_1/webhook/redeliver")) == (404, "not_found")
    sandbox.finish()
    with sandbox.serve():
        client.post(redeliver).raise_for_status()
        until(lambda: len(sandbox.deliveries) == 2)
    assert [json.loads(body)["job_id"] for _, body, _ in receiver.received] == [job_id] * 2


def test_a_webhook_may_come_before_the_submits_reply(receiver):
    sandbox = Sandbox(latency=math.inf)
    with ThreadPoolExecutor(1) as pool, httpx.Client(headers=AUTH, timeout=None) as remote:
        with sandbox.serve() as remote.base_url:
            call = pool.submit(submit, remote, webhook_url=receiver.url)
            until(lambda: sandbox.deliveries)
            assert not call.done()
        call.exception()
    assert sandbox.deliveries[0].status == 204


@pytest.mark.parametrize("own_secret", ["", "whsec_of_my_own"])
def test_the_command_signs_with_your_secret_or_prints_its_own(receiver, own_secret):
    command = [sys.executable, "-m", "sume_transport", "sandbox", "--port=0", "--job-seconds=0"]
    environment = os.environ | {"SUME_WEBHOOK_SECRET": own_secret}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as server:
        try:
            server.stdout.readline()
            url = server.stdout.readline().strip().partition("=")[2]
            with httpx.Client(base_url=url, headers=AUTH) as remote:
                submit(remote, webhook_url=receiver.url)
            until(lambda: receiver.received)
        finally:
            server.terminate()
        printed = server.stdout.read()
    secret = own_secret or Sandbox().webhook_secret
    [(_, body, headers)] = receiver.received
    assert headers["x-sume-webhook-signature"] == signature(secret, body, headers)
    assert (secret in printed) == (not own_secret)


def test_only_what_was_captured_is_spent(sandbox, client):
    sandbox.fail_next("queue")
    for key in "abccd":
        submit(client, key)
    sandbox.job_seconds = math.inf
    submit(client)
    assert (sandbox.charges, sandbox.spent_usd) == (4, Decimal("2.97"))
    assert client.get("/sandbox/ledger").json()["spent_usd"] == "2.97"
