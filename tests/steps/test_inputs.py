"""Inputs that live elsewhere: a link that is signed again, and an address with a new photo."""

import asyncio
import hashlib
import subprocess
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from json import dumps
from uuid import uuid4

import pytest
import requests

import sume_transport
from sume_transport import IdempotencyConflict, replay, step
from sume_transport._keys.identity import unsigned
from sume_transport.testing import isolated

from ..journals.released import COMMITS
from ..support import (
    AUTH,
    BOTH,
    PATIENCE,
    ROOT,
    VIDEO,
    http,
    job_id,
    lose_a_submit,
    readings,
    until,
)


class Bucket(ThreadingHTTPServer):
    """A store of the user's. Every path has `photo`, unless the test has set a status."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Answer)
        self.photo = b"a cat"
        self.etag = '"{}"'
        self.statuses = []  # for the next requests
        self.answering = threading.Event()
        self.answering.set()
        self.asked = []  # the method, path and headers of each request

    def link(self, name="cat.png"):
        return f"http://127.0.0.1:{self.server_port}/{name}"

    def signed(self, name="cat.png"):
        return f"{self.link(name)}?X-Amz-Expires=900&X-Amz-Signature={uuid4().hex}"

    def handle_error(self, *_):
        """A client may hang up without reading."""


class _Answer(BaseHTTPRequestHandler):
    def do_GET(self):
        bucket = self.server
        bucket.asked.append((self.command, self.path, self.headers))
        bucket.answering.wait(PATIENCE)
        self.send_response(bucket.statuses.pop(0) if bucket.statuses else 206)
        if bucket.etag:
            self.send_header("ETag", bucket.etag.format(hashlib.md5(bucket.photo).hexdigest()))
        self.send_header("Location", bucket.link("moved.png"))
        self.send_header("Content-Length", "1")
        self.end_headers()
        self.wfile.write(bucket.photo[:1])

    def do_POST(self):
        """The sandbox's webhook."""
        self.send_response(204)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def bucket():
    with Bucket() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.answering.set()
        server.shutdown()


@pytest.fixture(params=["take", "step"])
def animate(request, caller):
    """One run of a program that makes one video."""

    def animate(link):
        with replay("film"), step("s01") if request.param == "step" else nullcontext():
            return caller.run(json={"image_url": link}).id

    return animate


# What a signature is


@pytest.mark.parametrize(
    "signature",
    [
        "X-Amz-Algorithm=AWS4-HMAC-SHA256&X-Amz-Credential=a%2Fb&X-Amz-Date=20270101T000000Z"
        "&X-Amz-Expires=900&X-Amz-SignedHeaders=host&X-Amz-Security-Token=t&X-Amz-Signature=f",
        "AWSAccessKeyId=a&Signature=f%3D&x-amz-security-token=t&Expires=1",
        "X-Goog-Algorithm=GOOG4-RSA-SHA256&X-Goog-Credential=a&X-Goog-Date=1&X-Goog-Expires=900"
        "&X-Goog-SignedHeaders=host&X-Goog-Signature=f",
        "GoogleAccessId=a&Expires=1&Signature=f",
        "sp=r&st=1&se=2&spr=https&sv=2022-11-02&sr=b&skoid=a&sktid=b&skt=1&ske=2&sks=b&skv=1&sig=f",
        "Expires=1&Signature=f&Key-Pair-Id=K",
        "Policy=p&Signature=f&Key-Pair-Id=K",
        "OSSAccessKeyId=a&Expires=1&Signature=f&security-token=t",
        "x-oss-signature-version=OSS4-HMAC-SHA256&x-oss-date=1&x-oss-expires=9&x-oss-credential=a"
        "&x-oss-signature=f",
        "X-Tos-Algorithm=TOS4-HMAC-SHA256&X-Tos-Credential=a&X-Tos-Date=1&X-Tos-Expires=9"
        "&X-Tos-SignedHeaders=host&X-Tos-Signature=f",
    ],
    ids=lambda query: query.partition("=")[0],
)
def test_a_known_schemes_part_is_left_out_and_the_rest_counts(signature):
    link = "https://files.example/cat.mp4"
    assert unsigned(f"{link}?{signature}") == link
    assert unsigned(f"{link}?versionId=7&{signature}&w=9") == f"{link}?versionId=7&w=9"
    assert unsigned(f"{link}?{signature}#t=10,20") == f"{link}#t=10,20"


@pytest.mark.parametrize("query", ["token=f", "sig=f", "Signature=f&Expires=1", "X-Amz-Date=1", ""])
def test_any_other_query_counts_whole(query):
    assert unsigned(f"https://files.example/get?{query}") == f"https://files.example/get?{query}"


# Inside a replay


@pytest.mark.parametrize("portal", ["sync", "asyncio", "trio"], indirect=True)
def test_a_new_signature_is_the_same_request(sandbox, caller, bucket):
    with replay("film"):
        jobs = {caller.run(json={"image_url": bucket.signed()}, step="s01").id for _ in range(2)}
    assert sandbox.charges == len(jobs) == 1


def test_so_it_is_in_the_next_run(sandbox, bucket, animate):
    first = bucket.signed()
    assert animate(first) == animate(bucket.signed())
    assert [job.input for job in sandbox.ledger] == [{"image_url": first}]


@pytest.mark.parametrize("link", [Bucket.link, Bucket.signed])
def test_a_new_photo_at_one_address_is_a_new_job_and_the_old_one_is_kept(
    sandbox, bucket, animate, link
):
    cat = animate(link(bucket))
    bucket.photo = b"a dog"
    assert animate(link(bucket)) == animate(link(bucket)) != cat
    bucket.photo = b"a cat"
    assert animate(link(bucket)) == cat
    assert sandbox.charges == 2


def test_two_objects_with_one_etag_are_two_requests(bucket, animate):
    assert animate(bucket.signed("a.png")) != animate(bucket.signed("b.png"))


@readings(compares_bytes=BOTH)
@pytest.mark.parametrize("same_run", BOTH)
def test_a_retry_that_signs_again_gets_the_job_whose_reply_was_lost(
    sandbox, caller, bucket, same_run
):
    with replay("film"):
        lose_a_submit(sandbox, caller, json={"image_url": bucket.signed()})
        if same_run:
            assert caller.run(json={"image_url": bucket.signed()}).id == sandbox.ledger[0].id
    with replay("film"):
        assert caller.run(json={"image_url": bucket.signed()}).id == sandbox.ledger[0].id
    assert sandbox.charges == 1


def test_a_job_that_failed_on_a_stale_link_is_tried_with_the_new_one(sandbox, bucket, animate):
    sandbox.fail_next("validation")
    with pytest.raises(sume_transport.JobFailed):
        animate(bucket.signed())
    assert animate(bucket.signed()) == animate(bucket.signed())
    assert sandbox.charges == 1


def test_inputs_are_found_at_any_depth(sandbox, caller, bucket):
    for _ in range(2):
        references = [{"image_url": {"url": bucket.signed(name)}} for name in "ab"]
        with replay("film"):
            caller.submit(json={"input_references": references, "urls": [bucket.signed("c")]})
    assert sandbox.charges == 1


@pytest.mark.parametrize("etag", [None, 'W/"{}"'], ids=["none", "weak"])
def test_with_no_strong_etag_the_whole_address_stands_for_it(sandbox, bucket, animate, etag):
    bucket.etag, link = etag, bucket.signed()
    assert animate(link) == animate(link) != animate(bucket.signed())


@pytest.mark.parametrize("status", [302, 403, 404])
def test_so_it_does_after_a_refusal_and_a_redirect_is_not_followed(bucket, animate, status):
    bucket.statuses, link = [status] * 3, bucket.signed()
    assert animate(link) == animate(link) != animate(bucket.signed())
    assert len(bucket.asked) == 3


def test_a_transient_fault_of_the_store_is_outlasted(sandbox, bucket, animate):
    first = animate(bucket.signed())
    bucket.statuses = [503, 429]
    assert animate(bucket.signed()) == first


@pytest.mark.parametrize("statuses", [[503] * 3, [403]], ids=["down", "expired"])
def test_a_link_that_no_longer_answers_keeps_the_job_that_it_had(
    sandbox, bucket, animate, statuses
):
    link = bucket.signed()
    first = animate(link)
    bucket.statuses = list(statuses)
    assert animate(link) == first
    assert sandbox.charges == 1


def test_a_store_that_stays_down_gets_a_warning_with_no_link_in_it(bucket, animate, caplog):
    bucket.statuses = [503] * 3
    animate(bucket.signed())
    assert caplog.text.count("could not be asked for its ETag") == 1
    assert "cat.png" not in caplog.text


def test_a_link_that_is_slower_than_the_timeout_buys_nothing(sandbox, connect_in_real_time, bucket):
    bucket.answering.clear()
    with replay("film"), pytest.raises(sume_transport.SumeError, match="before an input on"):
        connect_in_real_time().run(json={"image_url": bucket.link()}, timeout=0.3)
    bucket.answering.set()
    assert (len(bucket.asked), sandbox.charges) == (1, 0)


def test_a_link_with_an_invisible_character_is_asked_too(sandbox, bucket, animate):
    link = bucket.link("\u06af\u0631\u0628\u0647\u200c\u0647\u0627.png")
    first = animate(link)
    bucket.photo = b"a dog"
    assert animate(link) != first


def test_a_link_is_asked_once_in_a_run(sandbox, connect_in_real_time, bucket):
    caller, body = connect_in_real_time(), {"image_url": bucket.signed()}
    for runs in (1, 2):
        with replay("film"), ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda n: caller.submit(json=body, step=n), range(4)))
        assert len(bucket.asked) == runs
    assert sandbox.charges == 4


def test_a_call_that_is_cancelled_while_it_asks_holds_up_no_other(sandbox, url, bucket):
    async def retry():
        async with http.AsyncClient(base_url=url, headers=AUTH, verify=False) as client:
            sume_transport.enable(client, base_url=url)
            body = {"image_url": bucket.link()}
            first = asyncio.create_task(client.post(VIDEO, json=body))
            await asyncio.to_thread(until, lambda: bucket.asked)
            first.cancel()
            bucket.answering.set()
            await asyncio.wait_for(client.post(VIDEO, json=body), 10)

    bucket.answering.clear()
    with replay("film"):
        asyncio.run(retry())
    assert sandbox.charges == 1


@pytest.mark.parametrize("library", ["httpx", "requests", "urllib"])
def test_it_is_asked_for_its_first_byte_with_no_credential(sandbox, url, bucket, library):
    headers, link = AUTH | {"x-team": "secret", "content-type": "application/json"}, bucket.signed()
    body = dumps({"image_url": link}).encode()
    sume_transport.install(base_url=url)
    with replay("film"):
        if library == "httpx":
            with http.Client(headers=headers, cookies={"session": "secret"}) as client:
                client.post(url + VIDEO, content=body)
        elif library == "requests":
            with requests.Session() as session:
                session.headers.update(headers)
                session.cookies["session"] = "secret"
                session.post(url + VIDEO, data=body)
        else:
            urllib.request.urlopen(urllib.request.Request(url + VIDEO, body, headers)).close()
    [(method, path, sent)] = bucket.asked
    assert (method, bucket.link(path[1:]), sent["range"]) == ("GET", link, "bytes=0-0")
    assert "secret" not in str(sent) and sandbox.API_KEY not in str(sent)


def test_a_step_that_was_made_in_a_run_is_found_by_its_whole_name_outside(sandbox, caller, bucket):
    body = {"image_url": bucket.link()}
    for bucket.photo in (b"a cat", b"a dog"):
        with replay("film"):
            latest = caller.run(json=body, step="s01").id
        assert caller.run(json=body, step="film/s01").id == latest
    assert sandbox.charges == 2


def test_a_step_adopts_a_take_whose_link_is_signed_again(sandbox, caller, bucket):
    for named in ({}, {"step": "s01"}, {"step": "s01"}):
        with replay("film"):
            caller.run(json={"image_url": bucket.signed()}, **named)
    assert sandbox.charges == 1


# What is never fetched


@pytest.mark.parametrize("named", [{}, {"step": "s01"}, {"operation": "order-42"}], ids=str)
def test_nothing_is_outside_a_replay(caller, bucket, named):
    caller.run(json={"image_url": bucket.signed()}, **named)
    assert bucket.asked == []


def test_nor_is_a_webhook_or_a_link_inside_prose(caller, bucket):
    link = bucket.link()
    bodies = [
        {"webhook_url": link},
        {"communication": {"mode": "webhook", "webhook_url": link}},
        {"input": {"callbackUrl": link}},
        {"caption": f"in the style of {link}"},
        {"caption": f"{link} but at night"},
        {"prompt": link},
        {"negative_prompt": f"{link}のような猫"},
        {"metadata": {"approve": link}},
    ]
    with replay("film"):
        for body in bodies:
            caller.submit(json=body)
    assert bucket.asked == []


def test_nor_is_an_input_that_a_replay_does_not_name(caller, bucket):
    with replay("film"):
        caller.submit(json={"image_url": bucket.signed()}, operation="order-42")
        caller.submit(json={"image_url": bucket.signed()}, fresh=True)
    assert bucket.asked == []


def test_nor_is_a_link_of_sumes(sandbox, caller):
    with replay("film"):
        still = caller.run(json={"image_url": sume_transport.upload(caller.client, b"a cat")})
        caller.run(json={"image_url": still.artifacts[0]["url"]})
    assert [each.path for each in sandbox.requests if each.kind == "download"] == []


# Under an operation


@readings(compares_bytes=BOTH)
@pytest.mark.parametrize("first", ["answered", "lost"])
@pytest.mark.parametrize("journal", ["the same", "an empty one"])
def test_a_link_that_is_signed_again_is_the_same_link(sandbox, caller, bucket, first, journal):
    if first == "lost":
        lose_a_submit(sandbox, caller, json={"image_url": bucket.signed()}, operation="order-42")
    else:
        caller.submit(json={"image_url": bucket.signed()}, operation="order-42")
    with nullcontext() if journal == "the same" else isolated():
        job = caller.run(json={"image_url": bucket.signed()}, operation="order-42")
    assert [job.id] == [each.id for each in sandbox.ledger]
    assert bucket.asked == []


@pytest.mark.parametrize("journal", ["the same", "an empty one"])
def test_another_object_or_token_is_another_request(sandbox, caller, bucket, journal):
    caller.submit(json={"image_url": bucket.signed() + "&token=1"}, operation="order-42")
    for link in (bucket.signed("dog.png") + "&token=1", bucket.signed() + "&token=2"):
        container = nullcontext() if journal == "the same" else isolated()
        with container, pytest.raises(IdempotencyConflict):
            caller.run(json={"image_url": link}, operation="order-42")
    assert (sandbox.charges, bucket.asked) == (1, [])


# Jobs that were bought under the whole address


def test_the_first_etag_that_is_seen_gets_such_a_job_and_no_other_does(sandbox, bucket, animate):
    bucket.etag, link = None, bucket.signed()
    first = animate(link)
    bucket.etag = '"{}"'
    assert animate(link) == animate(bucket.signed()) == first
    bucket.photo = b"a dog"
    assert animate(link) != first
    assert sandbox.charges == 2


@readings(key_lifetime=[0])  # so that only the journal can find them
def test_those_that_0_2_0_bought_are_found(
    sandbox, scripts, connect_in_real_time, bucket, tmp_path
):
    git = ["git", "archive", "-o", tmp_path / "0.2.0.zip", COMMITS["0.2.0"], "sume_transport"]
    if subprocess.run(git, cwd=ROOT, capture_output=True).returncode:
        pytest.skip("0.2.0 is taken from the repository's history")
    body = {"image_url": bucket.signed()}
    scripts.environment["PYTHONPATH"], scripts.environment["PYTHONSAFEPATH"] = str(git[3]), "1"
    scripts.run(f"""
        assert not hasattr(sume_transport, "step")
        with sume_transport.replay("film"):
            for _ in range(2):
                client.post(VIDEO, json={body})
        with sume_transport.operation("order-42"):
            client.post(VIDEO, json={body})
        with sume_transport.operation("a"), sume_transport.operation("b"):
            client.post(VIDEO, json=FOX)
        with sume_transport.operation("a/b"):
            client.post(VIDEO, json=FOX)
        """)
    take, adopted, order, nested, flat = (job.id for job in sandbox.ledger)

    caller = connect_in_real_time()
    for each in (body, {"image_url": bucket.signed()}):
        with replay("film"):
            assert job_id(caller.submit(json=each)) == take
            assert job_id(caller.submit(json=each, step="s01")) == adopted
        assert job_id(caller.submit(json=each, operation="order-42")) == order
    with sume_transport.operation("a"):  # where each spelling has a job, the exact one wins
        assert job_id(caller.submit(operation="b")) == nested
    assert job_id(caller.submit(operation="a/b")) == flat
    assert sandbox.charges == 5
