"""`sume-transport`, as whoever is on call meets it."""

import json
import math
import signal
import subprocess
import sys

import pytest

import sume_transport
from sume_transport._cli import main
from sume_transport.testing import faults

from ..support import AUTH, FOX, VIDEO, http


@pytest.fixture
def three_open_keys(sandbox, scripts):
    """One never arrived, one lost its reply, and one was being waited for."""
    sandbox.job_seconds = math.inf
    sandbox.play(faults.drop_request(), faults.drop_reply())
    scripts.run(
        """
        from contextlib import suppress
        sume_transport.enable(client, max_attempts=1)
        for n in range(2):
            with suppress(httpx.TransportError):
                client.post(VIDEO, json={"n": n})
        with suppress(sume_transport.WaitTimeout), sume_transport.operation("order\\x1b-42"):
            sume_transport.run(client, VIDEO, json=FOX, timeout=0)
        """
    )
    return [request.key for request in sandbox.submits]


def test_pending_lists_the_open_keys(sandbox, command, three_open_keys):
    rows = json.loads(command("pending", "--json"))
    assert [row["key"] for row in rows] == three_open_keys
    assert [row["state"] for row in rows] == ["unanswered", "unanswered", "abandoned"]
    assert (rows[2]["job_id"], rows[2]["route"]) == (sandbox.ledger[1].id, VIDEO)

    head, *lines = command("pending").splitlines()
    assert head.split() == [
        "AGE",
        "STATE",
        "OPERATION",
        "ROUTE",
        "KEY",
        "JOB",
        "ID",
        "REQUEST",
        "ID",
        "MACHINE",
    ]
    assert all(rows[2][name] in lines[2] for name in ("key", "request_id", "machine", "operation"))
    assert all(line.isprintable() for line in lines)


def test_check_asks_sume_and_changes_nothing(sandbox, command, three_open_keys):
    def without_age():
        return [{**row, "age": 0} for row in json.loads(command("pending", "--json"))]

    before = without_age()
    sandbox.finish()
    rows = json.loads(command("pending", "--json", "--check"))
    assert [row["sume_says"] for row in rows] == ["no job", *["completed"] * 2]
    assert rows[1]["job_id"] == sandbox.ledger[0].id
    assert without_age() == before
    assert len(sandbox.submits) == 3


def test_check_pages_back_to_a_keys_job(sandbox, command, three_open_keys):
    with sandbox.client() as others:
        for number in range(250):
            others.post(VIDEO, json={"later": number})
    rows = json.loads(command("pending", "--json", "--check"))
    assert [row["job_id"] for row in rows] == [None, *(job.id for job in sandbox.ledger[:2])]
    assert sum(request.kind == "list" for request in sandbox.requests) == 3

    sandbox.play(faults.ok(), faults.error("unauthorized"), on="list")
    assert "2 of 3 could not be checked" in command("pending", "--check", exit_code=1)


def test_pending_shows_a_job_that_awaits_a_webhook_and_nothing_that_is_over(
    sandbox, scripts, command
):
    sandbox.job_seconds, sandbox.inline_images = math.inf, True
    scripts.run(
        """
        job = client.post(VIDEO, json=FOX).json()["data"]
        client.post(job["cancel_url"])
        client.post("/v1/files/upload", content=b"photo", headers={"content-type": "image/png"})
        with sume_transport.replay("catalogue"):
            client.post(VIDEO, json={"webhook_url": "https://example.com/hook"})
        with sume_transport.operation("logo"):
            client.post("/v1/images", json=FOX)
        """
    )
    (row,) = json.loads(command("pending", "--json", "--check"))
    awaited = sandbox.ledger[1].id
    assert (row["state"], row["job_id"], row["sume_says"]) == ("handed_off", awaited, "queued")
    assert "No open key" in command("forget", "0.99", exit_code=1)  # what a note holds
    assert "Closed" in command("forget", row["key"])
    assert "No open keys" in command("pending")


def test_report_gives_the_submits_request_id_after_its_key_has_closed(sandbox, scripts, command):
    sandbox.fail_next("validation")
    sandbox.poll_after = 0
    failed = scripts.run(
        """
        try:
            sume_transport.run(client, VIDEO, json=FOX)
        except sume_transport.JobFailed as error:
            print(error.submit_request_id)
        """
    )
    assert f"submit_request_id: {failed.stdout}" in command("report", sandbox.ledger[0].id)


def test_check_says_so_when_sume_cannot_be_asked(sandbox, command, three_open_keys):
    sandbox.outage(faults.error("unauthorized"))
    said = command("pending", "--check", exit_code=1)
    assert said.count("unknown") == 3 and "fix_auth" in said


def test_check_sends_the_key_only_to_an_origin_known_as_sume(
    sandbox, command, three_open_keys, monkeypatch
):
    monkeypatch.delenv("SUME_API_BASE_URL")
    before = len(sandbox.requests)
    assert "not known as Sume" in command("pending", "--check", exit_code=1)
    assert len(sandbox.requests) == before


def test_forget_closes_a_key(sandbox, scripts, command, three_open_keys):
    assert "Closed" in command("forget", three_open_keys[1])
    assert f"redo {sandbox.ledger[1].id}" in command("forget", three_open_keys[2])
    assert [key.key for key in sume_transport.pending()] == three_open_keys[:1]
    assert "transport redo" in command("forget", three_open_keys[2], exit_code=1)
    scripts.run("client.post(VIDEO, json={'n': 1})")
    assert sandbox.charges == 3


def test_report_prints_a_ticket_with_no_secret_prompt_or_link(sandbox, command):
    sandbox.fail_next("generation_rejected", public_reason="cannot draw a fox")
    for _ in range(2):
        sandbox.client().post(VIDEO, json=FOX, headers={"idempotency-key": f"key-{_}"})
    failed, completed = (command("report", job.id) for job in sandbox.ledger)
    for fact in (sandbox.ledger[0].id, "req_", "key-0", "generation_rejected", "job.started"):
        assert fact in failed
    assert "job.completed" in completed
    assert not any(word in failed + completed for word in ("fox", "http", "artf_", "sume_live"))
    assert "has no job" in command("report", "job_unknown", exit_code=1)


def test_report_takes_a_name_and_gives_the_model_the_amount_and_the_refund(sandbox, url, command):
    sandbox.prices, sandbox.poll_after = {"motion": 2.5}, 0
    sandbox.fail_next("queue", retry_after_seconds=0.01)
    with sume_transport.enable(http.Client(base_url=url, headers=AUTH)) as client:
        sume_transport.run(client, VIDEO, json={**FOX, "model": "motion"}, operation="order-42")

    failed, completed = (each.splitlines() for each in command("report", "order-42").split("\n\n"))

    shared = {"name: order-42", "model: motion", "amount: 2.50 USD"}
    assert {*shared, f"job_id: {sandbox.ledger[0].id}", "refund: in full"} <= set(failed)
    assert {*shared, f"job_id: {sandbox.ledger[1].id}", "refund: none"} <= set(completed)
    assert "name: order-42" in command("report", sandbox.ledger[0].id)
    assert "nearest: 'order-42'" in command("report", "order-24", exit_code=1)


def test_what_is_missing_is_said_in_one_line(command, monkeypatch, journal_path):
    assert "no journal at" in command("pending", exit_code=2)
    assert "no journal at" in command("forget", "key", exit_code=2)
    assert "its own process" in command("pending", "--journal", "memory", exit_code=2)
    assert "in that folder" in command("pending", "--journal", journal_path.parent, exit_code=2)
    assert "hunter2" not in command("pending", "--journal", "redis//:hunter2@db:1", exit_code=2)
    with monkeypatch.context() as pasted:
        pasted.setenv("SUME_API_KEY", "\N{LEFT DOUBLE QUOTATION MARK}key")
        assert "SUME_API_KEY has" in command("report", "job_1", exit_code=2)
    assert not journal_path.exists()
    assert "JOB_ID" in command("report", "https://api.sume.com/v1/jobs/job_1", exit_code=2)
    assert "another URL" in command("pending", "--journal", "mysql://db", exit_code=2)
    journal_path.write_text("my notes")
    assert "not a sume_transport journal" in command("pending", exit_code=2)
    journal_path.unlink()
    monkeypatch.delenv("SUME_API_KEY")
    assert "SUME_API_KEY" in command("report", "job_1", exit_code=2)


@pytest.mark.slow
@pytest.mark.parametrize("store", ["postgres", "redis"])
def test_every_command_takes_a_journal_on_a_server(sandbox, url, command, request, store):
    journal = request.getfixturevalue(f"empty_{store}").url
    sandbox.job_seconds = math.inf
    with sume_transport.enable(http.Client(base_url=url, headers=AUTH), journal=journal) as client:
        client.post(VIDEO, json=FOX, extensions={"sume": {"operation": "order-42"}})
    (job,) = sandbox.ledger

    assert job.id in command("pending", "--check", "--journal", journal)
    assert "submit_request_id: req_" in command("report", job.id, "--journal", journal)
    assert "Jobs since" in command("audit", "--journal", journal)
    assert "Closed" in command("forget", job.key, "--journal", journal)
    assert "No open keys" in command("pending", "--journal", journal)
    assert "order-42" in command("show", "--journal", journal)
    assert "nearest: 'order-42'" in command("show", "odrer-42", "--journal", journal, exit_code=1)
    assert "Dropped 1 job" in command("redo", "order-42", "--journal", journal)
    assert "canceled" in command("cancel", "order-42", "--journal", journal)
    assert "canceled, dropped" in command("show", "order-42", "--journal", journal)
    assert sandbox.charges == 0


def test_a_wrong_sandbox_option_is_said_in_one_line(command, url):
    assert "'boom'" in command("sandbox", "--faults", "boom", exit_code=2)
    assert "--latency" in command("sandbox", "--latency", "-1", exit_code=2)
    assert "Cannot listen" in command("sandbox", "--port", url.rpartition(":")[2], exit_code=2)


@pytest.mark.parametrize(
    "name", "show redo cancel audit demo sandbox pending forget report".split()
)
def test_each_command_has_help(capsys, name):
    with pytest.raises(SystemExit, match="0"):
        main([name, "--help"])
    assert f"usage: sume-transport {name}" in capsys.readouterr().out


def test_the_sandbox_serves_other_programs(skipping):
    options = "--port 0 --job-seconds 0 --faults drop_reply,queue_full --fail queue".split()
    command = [sys.executable, "-m", "sume_transport", "sandbox", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            server.stdout.readline()
            url = server.stdout.readline().strip().partition("=")[2]
            with http.Client(base_url=url, headers=AUTH) as client:
                sume_transport.run(sume_transport.enable(client, base_url=url), VIDEO, json=FOX)
                assert client.get("/sandbox/ledger").json()["charges"] == 1
        finally:
            server.send_signal(signal.SIGTERM)
        assert "Jobs made: 2. Charged: 1." in server.stdout.read()
    assert server.returncode == 0
