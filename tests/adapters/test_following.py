"""`wait` and `run`, on every client library that has them."""

import io
import json
import threading

import pytest
from authlib.integrations import httpx_client, requests_client

import sume_transport
from sume_transport._clients import bodies
from sume_transport.testing import Sandbox, faults

from ..support import AUTH, FOX, PATIENCE, VIDEO, states
from .clients import CAN_WAIT, CLIENTS
from .servers import serving

pytestmark = pytest.mark.parametrize("library", CAN_WAIT)


def polls(sandbox):
    return [request for request in sandbox.requests if request.kind in ("status", "job")]


def test_run_and_wait_give_the_finished_job(sandbox, client):
    sandbox.job_seconds, statuses = 30, []
    assert client.run(on_status=statuses.append).artifacts
    assert statuses == ["queued", "processing", "completed"]
    assert client.wait(client.submit().response).id == sandbox.ledger[1].id
    assert client.wait(client.submit().info.job_id).id == sandbox.ledger[2].id
    assert states() == []
    assert sandbox.charges == 3


def test_a_client_under_install_can_wait_and_a_plain_one_is_told_how(
    sandbox, url, skipping, library
):
    client = CLIENTS[library](url, None)
    with pytest.raises(TypeError, match=r"enable\(client\)"):
        client.run()
    sume_transport.install(base_url=url)
    assert client.run(operation="order-42").id == client.run(operation="order-42").id
    client.close()
    assert sandbox.charges == 1


def test_a_refusal_and_a_failure_are_raised_with_their_response(sandbox, client):
    sandbox.fail_next("validation", at_once=True)
    with pytest.raises(sume_transport.JobFailed) as failed:
        client.run()
    assert "validation" in failed.value.response.text
    sandbox.balance_usd = 0
    for call in (client.run, lambda: client.wait(client.submit().response)):
        with pytest.raises(client.status_error, match="top_up") as refused:
            call()
        assert refused.value.response.status_code == 402


def test_a_resubmit_sends_the_same_file_again(sandbox, client):
    sandbox.fail_next("queue")
    client.run(json=None, files={"image": io.BytesIO(b"a fox")})
    first, second, *_ = sandbox.submits
    assert b"a fox" in first.body and first.body == second.body
    assert first.headers["content-type"] == second.headers["content-type"]
    assert sandbox.charges == 1


def test_a_body_too_long_to_hold_is_not_resubmitted(sandbox, client, monkeypatch):
    monkeypatch.setattr(bodies, "MOST_HELD", 5000)
    if not isinstance(client, CLIENTS["httpx"]):
        body = {"data": iter([b"x" * 6000])}
    else:
        body = {"files": {"image": io.BytesIO(b"x" * 6000)}}
    sandbox.fail_next("queue")
    with pytest.raises(sume_transport.JobFailed):
        client.run(json=None, **body)
    assert len(sandbox.submits) == 1


def test_damaged_and_cut_polls_are_outlasted(sandbox, client):
    damaged = faults.reply(200, b"plain", {"content-encoding": "gzip"})
    sandbox.play(*[damaged, faults.cut_reply(), faults.drop_request()] * 4, on="status")
    assert client.run().status == "completed"
    assert sandbox.charges == 1


def test_a_timeout_in_an_outage_shows_the_outage(sandbox, client):
    job = client.submit().info.job_id
    sandbox.outage(faults.drop_request())
    with pytest.raises(sume_transport.WaitTimeout, match=job) as raised:
        client.wait(job, timeout=60)
    assert isinstance(raised.value.__cause__, client.network_errors)


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_any_error_that_ends_the_wait_names_the_job(sandbox, client, error):
    def interrupt(_status):
        raise error

    with pytest.raises(error) as raised:
        client.wait(client.submit().info.job_id, on_status=interrupt)
    [note] = raised.value.__notes__
    assert sandbox.ledger[0].id in note and "wait()" in note


@pytest.mark.parametrize(
    ("error", "named"), [(ZeroDivisionError, True), (KeyboardInterrupt, False)]
)
def test_so_does_any_that_ends_run_but_ctrl_c(sandbox, client, error, named):
    def interrupt(_status):
        raise error

    with pytest.raises(error) as raised:
        client.run(on_status=interrupt)
    [note] = raised.value.__notes__
    assert (sandbox.ledger[0].id in note) == named


def test_a_refused_resubmit_names_the_job_that_failed(sandbox, client):
    sandbox.fail_next("queue")
    sandbox.play(faults.ok(), faults.error("unauthorized"))
    with pytest.raises(sume_transport.APIError) as raised:
        client.run()
    assert f"{sandbox.ledger[0].id} had failed" in " ".join(raised.value.__notes__)


@pytest.mark.parametrize("way", ["run", "wait", "replaced before wait"])
def test_polls_use_the_key_that_the_client_has_now(sandbox, client, way):
    def replace_key(_status=None):
        client.set_header("authorization", "Bearer sume_live_renewed")

    sandbox.job_seconds = 30
    if way == "run":
        client.run(on_status=replace_key)
    elif way == "wait":
        client.wait(client.submit().response, on_status=replace_key)
    else:
        response = client.submit().response
        replace_key()
        client.wait(response)
    assert polls(sandbox)[-1].headers["authorization"] == "Bearer sume_live_renewed"


@pytest.mark.parametrize("way", ["run", "run with a query", "wait"])
def test_polls_carry_what_the_submit_needed_and_nothing_of_its_body(sandbox, client, way):
    headers = {"x-gateway": "open", "authorization": "Bearer sume_live_own", "idempotency-key": "k"}
    if way == "run":
        client.run(headers=headers, params={"code": "sesame"})
    elif way == "run with a query":
        client.run(VIDEO + "?code=sesame", headers=headers)
    else:
        client.wait(client.submit(VIDEO + "?code=sesame", headers=headers).response)
    for poll in polls(sandbox):
        assert poll.headers["x-gateway"] == "open"
        assert poll.headers["authorization"] == "Bearer sume_live_own"
        assert poll.query == {"code": "sesame"}
        assert not {"idempotency-key", "content-type"} & set(poll.headers)
    assert polls(sandbox)


@pytest.mark.parametrize("way", ["run", "wait"])
@pytest.mark.parametrize("query", ["", "?code=sesame"])
def test_polls_have_the_whole_query_that_the_submit_had(sandbox, client, way, query):
    client.own.params = {"tenant": "mine", "workspace": "usual"}
    if way == "run":
        client.run(VIDEO + query, params={"workspace": "other"})
    else:
        client.wait(client.submit(VIDEO + (query or "?") + "&workspace=other").response)
    assert polls(sandbox)[0].query == sandbox.submits[0].query
    assert sandbox.submits[0].query["tenant"] == "mine"


def test_another_client_waits_with_the_submits_credential(sandbox, url, make):
    other = make(url)
    del other.own.headers["authorization"]
    assert other.wait(make(url).submit().response).status == "completed"
    assert polls(sandbox)[0].headers["authorization"] == AUTH["authorization"]


@pytest.mark.slow
@pytest.mark.parametrize("part", ["headers", "body"])
def test_a_reply_that_drips_cannot_outlast_the_timeout(make_in_real_time, part):
    def drip(request):
        body = json.dumps({"data": {"status": "completed"}}).encode().ljust(9999)
        head = b"HTTP/1.1 200 OK\r\ncontent-length: 9999\r\nx: " + b"y" * 9999 + b"\r\n\r\n"
        request.wfile.write(head if part == "body" else b"")
        for byte in (body if part == "body" else head)[: PATIENCE * 10]:
            if request.server.stopping.wait(0.1):
                return
            request.wfile.write(bytes([byte]))
        dripped_to_the_end.set()

    dripped_to_the_end = threading.Event()
    with serving(drip) as url:
        with pytest.raises(sume_transport.WaitTimeout):
            make_in_real_time(url).wait("job_1", timeout=0.2)
        assert not dripped_to_the_end.is_set()


@pytest.mark.slow
def test_a_submits_reply_that_drips_cannot_outlast_it_either(make_in_real_time):
    def drip(request):
        request.reply(202, content_length="9999")
        while not request.server.stopping.wait(0.1):
            request.wfile.write(b" ")

    with serving(drip) as url:
        client = make_in_real_time(url)
        with pytest.raises(client.network_errors, match="The job may exist"):
            client.run(timeout=0.2)
    assert states() == ["unanswered"]


def test_a_client_that_adds_its_token_in_request(sandbox, url, skipping, library):
    kinds = {
        "httpx": httpx_client.OAuth2Client,
        "async httpx": httpx_client.AsyncOAuth2Client,
        "requests": requests_client.OAuth2Session,
    }
    client = CLIENTS[library](url, None)
    token = {"access_token": Sandbox.API_KEY, "token_type": "Bearer"}
    client.own = sume_transport.enable(kinds[library](token=token), base_url=url)
    job = client.run(url + VIDEO, FOX)
    assert client.wait(job.id).status == "completed"
    client.close()
    assert sandbox.charges == 1
