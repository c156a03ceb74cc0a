"""The sandbox is the judge in every other test, so it is tested here with plain clients."""

import math
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import anyio
import httpx
import httpx2
import pytest
import sume_client

from sume_transport.testing import Readings, Sandbox, faults

from .plain import AUTH, GENERATE, SkippingClock, data, new_job, refusal, submit

# Keys


def test_a_key_replays_its_job_and_refuses_another_body(sandbox, client):
    job_id = data(submit(client, "k", a=1, b=2))["job"]["id"]

    replay = data(submit(client, "k", b=2, a=1))
    conflict = submit(client, "k", a=3)

    assert (replay["job"]["id"], replay["idempotency_hit"]) == (job_id, True)
    assert refusal(conflict) == (409, "idempotency_conflict")
    assert conflict.json()["error"]["details"] == {"job_id": job_id}
    assert refusal(submit(client, "k" * 256)) == (400, "invalid_request")
    assert sandbox.charges == 1


@pytest.mark.parametrize(("compares_bytes", "status"), [(False, 200), (True, 409)])
def test_a_multipart_boundary_counts_only_among_bytes(sandbox, client, compares_bytes, status):
    sandbox.readings = Readings(compares_bytes=compares_bytes)
    for _ in range(2):
        client.post(GENERATE, files={"image": b"pixels"}, headers={"Idempotency-Key": "k"})
    assert [request.status for request in sandbox.submits] == [202, status]


@pytest.mark.parametrize(
    ("readings", "status", "jobs"),
    [
        (Readings(), 200, 1),
        (Readings(replay_status=202), 202, 1),
        (Readings(failed_key_reruns=True), 202, 2),
        (Readings(dedupes_all_routes=False), 202, 2),
        (Readings(key_lifetime=10), 202, 2),
        (Readings(key_scope="credential"), 202, 2),
    ],
)
def test_a_key_sent_again_under_each_reading(sandbox, client, clock, readings, status, jobs):
    sandbox.readings = readings
    sandbox.fail_next("queue")
    submit(client, "k", "/v1/video-trim")
    clock.elapsed += 10
    again = submit(sandbox.client(headers={"x-api-key": "another"}), "k", "/v1/video-trim")
    assert (again.status_code, len(sandbox.ledger)) == (status, jobs)


@pytest.mark.parametrize(("scope", "status"), [("account", 409), ("route", 202)])
def test_a_key_on_another_route(sandbox, client, scope, status):
    sandbox.readings = Readings(key_scope=scope)
    submit(client, "k")
    assert submit(client, "k", "/v1/video-trim").status_code == status


@pytest.mark.parametrize(
    ("overlap", "status"), [("replay", 200), ("conflict", 409), ("duplicate", 202)]
)
def test_a_key_whose_first_request_is_still_being_served(sandbox, clock, overlap, status):
    sandbox.latency, sandbox.readings = 3, Readings(overlap=overlap)
    request = ("POST", f"https://api.sume.com{GENERATE}", {**AUTH, "Idempotency-Key": "k"}, b"{}")
    assert sandbox.begin(*request).delay == 3
    assert sandbox.begin(*request).status == status
    clock.elapsed += 3
    assert sandbox.begin(*request).status == 200


@pytest.mark.parametrize(("remembers", "statuses"), [(True, [402, 403]), (False, [202, 202])])
def test_a_refusal_for_funds_outlasts_a_top_up(sandbox, client, remembers, statuses):
    sandbox.balance_usd, sandbox.readings = 0.5, Readings(remembers_402=remembers)
    details = submit(client, "poor").json()["error"]["details"]
    assert details == {"required_usd": "0.99", "available_usd": "0.50"}
    sandbox.play(faults.error("api_key_spend_limit_exceeded"))
    submit(client, "capped")

    sandbox.top_up(10)

    assert [submit(client, key).status_code for key in ("poor", "capped")] == statuses
    assert submit(client, "new").status_code == 202


# Limits


def test_a_full_queue_clears_when_a_job_ends(sandbox, client):
    sandbox.job_seconds, sandbox.queue_places = math.inf, 2
    limits = [data(submit(client))["generation_limits"] for _ in range(2)]
    assert [figures["queue_capacity_remaining"] for figures in limits] == [1, 0]
    assert refusal(submit(client, "k")) == (429, "queue_full")
    assert sandbox.submits[-1].retry_after == 30

    sandbox.finish(sandbox.ledger[0].id)

    assert submit(client, "k").status_code == 202
    assert [job.status for job in sandbox.ledger] == ["completed", "queued", "queued"]


def test_writes_and_reads_have_a_budget_each_for_each_credential(sandbox, client, clock):
    sandbox.rate_limit = 1
    assert submit(client).headers["ratelimit-remaining"] == "0"
    clock.elapsed += 0.5

    limited = submit(client)

    assert refusal(limited) == (429, "rate_limited")
    assert limited.headers["retry-after"] == "60"
    assert limited.json()["error"]["details"] == {"scope": "write"}
    assert client.get("/v1/jobs").headers["ratelimit-remaining"] == "39"
    assert submit(sandbox.client(headers={"x-api-key": "another"})).status_code == 202
    clock.elapsed = 60
    assert submit(client).status_code == 202


def test_limits_can_go_untold(sandbox, client):
    sandbox.rate_limit, sandbox.limit_headers = 5, False
    response = submit(client)
    assert "ratelimit-limit" not in response.headers
    assert "generation_limits" not in data(response)


# Faults


@pytest.mark.parametrize(
    ("fault", "status", "charges"),
    [
        (faults.refuse_connection(), None, 0),
        (faults.drop_request(), None, 0),
        (faults.drop_reply(), None, 1),
        (faults.cut_reply(), 202, 1),
    ],
)
def test_a_broken_connection_may_hide_a_charge(sandbox, either_door, fault, status, charges):
    sandbox.play(fault)
    with pytest.raises((httpx.ConnectError, httpx.RemoteProtocolError)):
        submit(either_door)
    assert (sandbox.submits[0].status, sandbox.charges) == (status, charges)
    assert submit(either_door).status_code == 202


def test_a_hang_times_out_only_an_impatient_client(sandbox, client, clock):
    sandbox.play(faults.hang(60), faults.hang(60))
    with pytest.raises(httpx.ReadTimeout):
        client.post(GENERATE, timeout=5)
    client.post(GENERATE, timeout=90)
    assert [request.status for request in sandbox.submits] == [None, 202]
    assert (clock.elapsed, sandbox.charges) == (65, 2)


def test_a_gateway_may_answer_for_a_job_that_was_accepted(sandbox, either_door):
    sandbox.play(faults.reply(502, b"<html>", after_accepting=True), faults.reply(503, [1]))
    assert submit(either_door).text == "<html>"
    assert submit(either_door).json() == [1]
    assert sandbox.charges == 1


def test_an_error_is_scripted_by_its_code(sandbox, client):
    sandbox.play(faults.error("overloaded", retry_after=7, retryable=False))
    response = submit(client)
    error = response.json()["error"]
    assert (response.status_code, response.headers["retry-after"]) == (503, "7")
    assert (error["retry_after_seconds"], error["retryable"], sandbox.charges) == (7, False, 0)


def test_faults_wait_for_their_kind_and_for_an_outage_to_end(sandbox, client):
    sandbox.play(faults.ok(), faults.reply(500), on="read")
    sandbox.outage(faults.reply(503))
    client.get("/v1/jobs")
    sandbox.outage(None)
    url = new_job(client)
    for _ in range(3):
        client.get(url)
    assert [request.status for request in sandbox.requests] == [503, 202, 200, 500, 200]


def test_a_misspelt_script_fails_at_once(sandbox):
    with pytest.raises(ValueError, match="'submits'"):
        sandbox.play(faults.ok(), on="submits")
    with pytest.raises(ValueError, match="'queue_ful'"):
        faults.error("queue_ful")


# Ways in


def test_runs_repeat_exactly():
    first, second = (submit(Sandbox(clock=SkippingClock()).client()) for _ in range(2))
    assert (first.headers, first.content) == (second.headers, second.content)


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@pytest.mark.parametrize("library", [httpx, httpx2])
def test_the_transport_streams_to_every_async_client(sandbox, library, backend):
    async def main():
        async with library.AsyncClient(transport=sandbox.transport(library)) as client:
            request = client.build_request("POST", f"https://x.test{GENERATE}", headers=AUTH)
            response = await client.send(request, stream=True)
            assert (response.status_code, response.is_stream_consumed) == (202, False)
            with pytest.raises(library.RemoteProtocolError):
                await response.aread()

    sandbox.play(faults.cut_reply())
    anyio.run(main, backend=backend)


def test_sumes_own_client_works_unmodified(sandbox, tmp_path):
    (tmp_path / "clip.mp4").write_bytes(b"frames")
    with sandbox.serve() as url:
        sdk = sume_client.SyncClient(base_url=url, api_key=Sandbox.API_KEY)
        clip = sdk.upload_file(tmp_path / "clip.mp4")
        result = sdk.subscribe("acme/video-1", {"video_url": clip})
        image = sdk.submit("acme/image-1", {"prompt": "a fox"})
        assert isinstance(sdk.status(image.request_id), sume_client.Completed)
        assert sdk.result(image.request_id)["result"]["artifacts"][0]["type"] == "image"
        statement = httpx.get(f"{url}/sandbox/ledger").json()

    assert clip.startswith(f"{url}/assets/asset_")
    assert result["result"]["artifacts"][0]["url"].startswith(f"{url}/artifacts/artf_")
    assert [job["path"] for job in statement["ledger"]] == [GENERATE, "/v1/image-router/generate"]
    assert statement["charges"] == 2


def test_threads_that_share_a_key_share_a_job(sandbox, either_door):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: data(submit(either_door, f"k{n % 4}")), range(64)))
    assert sandbox.charges == 4


def test_half_a_request_is_not_carried_out(sandbox):
    with sandbox.serve() as url, socket.create_connection(("127.0.0.1", httpx.URL(url).port)) as s:
        s.sendall(f"POST {GENERATE} HTTP/1.1\r\ncontent-length: 9\r\n\r\n{{".encode())
        s.shutdown(socket.SHUT_WR)
        assert s.recv(1) == b""
    assert sandbox.requests == []


def test_stopping_the_server_ends_a_hang():
    sandbox = Sandbox()
    sandbox.play(faults.hang(math.inf))
    with ThreadPoolExecutor(1) as pool:
        with sandbox.serve() as url:
            call = pool.submit(httpx.post, url + GENERATE, headers=AUTH, timeout=None)
            while not (sandbox.charges or call.done()):
                time.sleep(0.001)
        assert isinstance(call.exception(), httpx.RemoteProtocolError)
