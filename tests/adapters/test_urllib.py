"""What is particular to urllib."""

import gc
import json
import signal
from http.client import HTTPResponse
from urllib.error import HTTPError
from urllib.request import BaseHandler, Request, build_opener, urlopen, urlretrieve

import pytest
import vcr

import sume_transport
from sume_transport.testing import faults

from ..support import AUTH, FOX, VIDEO, keys_sent, until


@pytest.fixture
def submit(url):
    sume_transport.install(base_url=url)
    return Request(url + VIDEO, json.dumps(FOX).encode(), AUTH)


def test_the_response_is_urllibs_own_kind(sandbox, url, submit):
    with urlopen(submit) as response:
        assert type(response) is HTTPResponse
        assert (response.getcode(), response.reason, response.geturl()) == (
            202,
            "Accepted",
            url + VIDEO,
        )
        assert response.getheader("X-Sume-Request-Id") == response.extensions["sume"].request_id
        assert response.peek().startswith(b"{")
        assert json.load(response)["data"]["job"]["id"] == sandbox.ledger[0].id


def test_a_request_opened_twice_is_two_takes(sandbox, submit):
    urlopen(submit), urlopen(submit)
    assert not submit.has_header("Idempotency-key")
    assert sandbox.charges == 2


def test_an_http_error_keeps_its_status_headers_and_body(sandbox, submit):
    sandbox.balance_usd = 0
    try:
        urlopen(submit)
    except HTTPError as error:
        refusal = error
    gc.collect()
    assert (refusal.code, refusal.status) == (402, 402)
    assert str(refusal).startswith("HTTP Error 402: Payment Required. Sume answered")
    assert refusal.headers["x-sume-request-id"] == refusal.request_id
    assert json.load(refusal)["error"]["code"] == "insufficient_funds"


def test_urlretrieve_is_retried(sandbox, url, skipping, submit, tmp_path):
    job = urlopen(submit).extensions["sume"].job_id
    result = json.load(urlopen(Request(f"{url}/v1/jobs/{job}", headers=AUTH)))
    link = result["data"]["job"]["result"]["artifacts"][0]["url"]
    sandbox.play(faults.reply(503), faults.drop_request(), on="download")
    urlretrieve(link, tmp_path / "clip.mp4")
    assert (tmp_path / "clip.mp4").stat().st_size == sandbox.media_bytes


def test_a_handler_that_renews_its_token_keeps_the_key(sandbox, skipping, submit):
    class Renewing(BaseHandler):
        def http_error_401(self, request, *_):
            headers = {"authorization": "Bearer sume_live_renewed"}
            return self.parent.open(Request(request.full_url, request.data, headers))

    sandbox.play(faults.drop_request(), faults.error("unauthorized"))
    assert build_opener(Renewing).open(submit).status == 202
    assert len(set(keys_sent(sandbox))) == 1


def test_other_schemes_pass(submit, tmp_path):
    (file := tmp_path / "note.txt").write_text("a fox")
    with urlopen(file.as_uri()) as from_file, urlopen("data:,a%20fox") as from_data:
        assert from_file.read() == from_data.read() == b"a fox"


def test_an_alarms_timeout_is_not_taken_for_the_sockets(sandbox, submit, scripts):
    sandbox.play(faults.hang())
    program = f"""
        import signal, urllib.request
        def out_of_time(*_):
            raise TimeoutError("the program's own")
        sume_transport.install()
        signal.signal(signal.SIGALRM, out_of_time)
        try:
            urllib.request.urlopen(urllib.request.Request({submit.full_url!r}, b"{{}}", {AUTH!r}))
        except TimeoutError as error:
            print(error)
    """
    with scripts.started(program) as script:
        until(lambda: sandbox.ledger)
        script.send_signal(signal.SIGALRM)
        assert script.stdout.read() == "the program's own\n"
    assert len(sandbox.submits) == 1


def test_vcr_records_and_replays_underneath_us(sandbox, skipping, submit, tmp_path):
    sandbox.play(faults.error("overloaded"))
    for _record_then_replay in range(2):
        with vcr.use_cassette(tmp_path / "cassette.yaml"), urlopen(submit) as response:
            assert response.extensions["sume"].attempts == 2
            assert json.load(response)["data"]["job"]["id"] == sandbox.ledger[0].id
    assert len(sandbox.submits) == 2


def test_enable_points_an_opener_to_install():
    with pytest.raises(TypeError, match=r"For urllib.*install\(\)"):
        sume_transport.enable(build_opener())


def test_an_unread_response_is_collected_in_silence(scripts):
    script = f"""
import gc, os, urllib.request, sume_transport
sume_transport.install()
request = urllib.request.Request(os.environ["SUME_API_BASE_URL"] + "/v1/jobs", None, {AUTH!r})
cycle = [urllib.request.urlopen(request)]
cycle.append(cycle)
del cycle
gc.collect()
"""
    # Before Python 3.13, only development mode shows an error in a file's finalizer.
    assert "closed file" not in scripts.python("-X", "dev", "-c", script).stderr
