"""Bodies in both directions: the same bytes again or no resend, and big ones left alone."""

import gzip
import io
import json
import pickle
import tracemalloc

import anyio
import pytest

import sume_transport
from sume_transport import JobFailed, replay
from sume_transport._clients import bodies
from sume_transport.testing import faults

from ..support import API, AUTH, FOX, VIDEO, http, job_id, states


class Unseekable(io.RawIOBase):
    def __init__(self, content):
        self.read = io.BytesIO(content).read


PNG = {"content-type": "image/png"}


@pytest.fixture
def small_limit(monkeypatch):
    monkeypatch.setattr(bodies, "MOST_HELD", 5000)


def upload_url(caller, size=4):
    file = {"content_type": "image/png", "size_bytes": size}
    return caller.post("/v1/files/generate-upload-url", json=file).json()["data"]["upload_url"]


def uploads(sandbox):
    return [request.size for request in sandbox.requests if request.kind == "upload"]


def test_a_body_that_can_be_read_once_is_resent_whole(sandbox, caller):
    for body in ({"content": caller.stream(b"a ", b"fox")}, {"files": {"f": Unseekable(b"a fox")}}):
        sandbox.play(faults.drop_reply())
        caller.post(VIDEO, **body)
        first, second = sandbox.submits[-2:]
        assert b"a fox" in first.body and first.body == second.body
    assert sandbox.charges == 2


def test_a_stream_past_the_limit_is_sent_whole_and_once(sandbox, caller, small_limit):
    def submit():
        return caller.post(VIDEO, content=caller.stream(*[b"x" * 3000] * 4))

    sandbox.play(faults.drop_reply())
    with pytest.raises(http.TransportError):
        submit()
    assert [request.size for request in sandbox.submits] == [12000]
    assert submit().extensions["sume"].replayed
    assert sandbox.charges == 1


def test_two_long_streams_that_start_alike_are_not_merged(sandbox, caller, small_limit):
    def submit(ending):
        return caller.post(VIDEO, content=caller.stream(b"x" * 6000, ending))

    sandbox.play(faults.drop_reply())
    with pytest.raises(http.TransportError):
        submit(b"fox")
    assert submit(b"wolf").status_code == 409


def test_nor_are_they_inside_a_replay(sandbox, caller, small_limit):
    for ending, status in (b"fox", 202), (b"wolf", 409):
        with replay("catalogue"):
            response = caller.post(VIDEO, content=caller.stream(b"x" * 6000, ending))
        assert response.status_code == status


def test_a_long_stream_gets_the_failure_that_sume_says_is_its_own(sandbox, caller, small_limit):
    def submit():
        return caller.post(VIDEO, content=caller.stream(b"x" * 6000))

    sandbox.fail_next("validation", at_once=True)
    sandbox.play(faults.drop_reply())
    with pytest.raises(http.TransportError):
        submit()
    with pytest.raises(JobFailed):
        submit()


def test_bytes_past_the_limit_are_resent(sandbox, caller, small_limit):
    sandbox.play(faults.drop_reply())
    caller.submit(json={"image": "x" * 100_000})
    assert (len(sandbox.submits), sandbox.charges) == (2, 1)


def test_a_gzip_reply_is_inspected_and_decoded_once(sandbox, caller):
    body = {"data": {"job": {"id": "job_1", "status": "queued"}}}
    sandbox.play(
        faults.reply(202, gzip.compress(json.dumps(body).encode()), {"content-encoding": "gzip"})
    )
    response = caller.submit()
    assert (job_id(response), response.json()) == ("job_1", body)
    assert response.elapsed.total_seconds() >= 0


@pytest.mark.parametrize("status", [200, 503])
@pytest.mark.parametrize("compressed", [False, True])
def test_a_reply_past_the_limit_is_handed_on_whole(
    sandbox, caller, small_limit, status, compressed
):
    body = json.dumps({"padding": "x" * 200_000}).encode()
    headers = {"content-encoding": "gzip"} if compressed else {}
    sandbox.outage(faults.reply(status, gzip.compress(body) if compressed else body, headers))
    assert caller.submit().content == body


def test_an_error_too_long_to_read_gives_its_connection_back(sandbox, connect, small_limit):
    caller = connect({"limits": http.Limits(max_connections=1)}, raise_on="any")
    sandbox.play(faults.reply(400, b"x" * 200_000))
    with pytest.raises(sume_transport.APIError):
        caller.submit()
    assert caller.submit().status_code == 202


def test_a_download_is_retried_and_not_buffered(sandbox, skipping):
    client = http.Client(transport=sandbox.transport(http), base_url=API, headers=AUTH)
    link = sume_transport.run(sume_transport.enable(client), VIDEO, json=FOX).artifacts[0]["url"]
    sandbox.media_bytes = 20_000_000
    sandbox.play(faults.reply(503), faults.drop_request(), on="download")
    tracemalloc.start()
    try:
        with client.stream("GET", link) as response:
            assert sum(map(len, response.iter_bytes())) == sandbox.media_bytes
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()
    assert response.extensions["sume"].attempts == 3


def test_an_upload_is_resent_from_where_its_file_stood(sandbox, url, skipping, tmp_path):
    (path := tmp_path / "frame.png").write_bytes(b"x" * 1000)
    with http.Client(base_url=url, headers=AUTH, verify=False) as client, path.open("rb") as file:
        sume_transport.enable(client, base_url=url)
        sandbox.play(faults.reply(503), faults.drop_reply(), on="upload")
        file.seek(100)
        response = client.put(
            upload_url(client, 900), content=file, headers=PNG | {"content-length": "900"}
        )
    assert response.status_code == 200
    assert uploads(sandbox) == [900] * 3
    assert states() == []


@pytest.mark.parametrize("portal", ["asyncio", "trio"], indirect=True)
def test_an_async_file_is_never_resent_empty(sandbox, caller):
    sandbox.play(faults.reply(503), on="upload")
    file, headers = anyio.wrap_file(io.BytesIO(b"abcd")), PNG | {"content-length": "4"}
    response = caller.request("PUT", upload_url(caller), content=file, headers=headers)
    assert (response.status_code, uploads(sandbox)) == (503, [4])


def test_an_upload_is_resent_only_if_its_body_can_be(sandbox, caller):
    sandbox.play(faults.reply(503), faults.reply(503), on="upload")
    assert (
        caller.request("PUT", upload_url(caller), content=caller.stream(b"abc")).status_code == 503
    )
    assert (
        caller.request("PUT", upload_url(caller), content=b"abcd", headers=PNG).status_code == 200
    )
    assert uploads(sandbox) == [3, 4, 4]


@pytest.mark.parametrize("fault", [faults.reply(403), faults.drop_request(), faults.cut_reply()])
def test_a_transfers_error_shows_no_link(sandbox, caller, fault):
    transfers = {"GET": caller.run().artifacts[0]["url"], "PUT": upload_url(caller)}
    sandbox.outage(fault)
    for method, link in transfers.items():
        with pytest.raises(http.HTTPError) as raised:
            caller.request(method, link).raise_for_status()
        secret = link.split("/")[-2] if method == "GET" else link.rpartition("=")[2]
        assert len(secret) > 16
        assert secret not in f"{raised.value!r} {raised.value} {pickle.dumps(raised.value)}"
