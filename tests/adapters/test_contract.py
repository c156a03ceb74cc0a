"""What holds for every client library, on a real socket."""

import gzip
import hashlib
import io
import json
import logging
import pickle
import ssl
import threading
import traceback
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit
from urllib.request import HTTPCookieProcessor

import pytest

import sume_transport
from sume_transport._api import install_for_unchanged_script
from sume_transport._clients import bodies
from sume_transport.testing import Sandbox, faults

from ..support import FOX, MUSIC, PATIENCE, VIDEO, keys_sent
from .clients import CLIENTS, PNG
from .servers import refusing, serving

GZIP = {"content-encoding": "gzip", "content-type": "application/json"}
QUEUED = {"data": {"job": {"id": "job_1", "status": "queued"}}}


class ReadOnce:
    def __init__(self, content):
        self.len = len(content)  # without which requests would send it in chunks
        self._chunks = iter([content])

    def __iter__(self):
        return self._chunks


def all_that_shows(error):
    return f"{error!r} {''.join(traceback.format_exception(error))} {pickle.dumps(error)}"


# Charges


@pytest.mark.parametrize(
    "fault",
    [
        faults.drop_request(),
        faults.drop_reply(),
        faults.cut_reply(),
        faults.reply(502, "<html>", after_accepting=True),
        faults.reply(202, b"not gzip", GZIP, after_accepting=True),
        faults.reply(202, gzip.compress(b"{}" * 99)[:-12], GZIP, after_accepting=True),
        faults.error("rate_limited", retry_after=7),
        faults.error("queue_full"),
        faults.error("provider_capacity_exceeded"),
    ],
    ids="request reply cut gateway damaged short rate queue capacity".split(),
)
def test_a_passing_fault_is_retried_under_one_key(sandbox, client, fault):
    sandbox.play(fault)
    answer = client.submit()
    assert answer.data["job"]["id"] == answer.info.job_id == sandbox.ledger[0].id
    assert keys_sent(sandbox) == [answer.info.idempotency_key] * 2
    assert sandbox.charges == 1


def test_a_reply_that_comes_too_late_is_asked_for_again(sandbox, url, make_in_real_time):
    sandbox.play(faults.hang())
    assert make_in_real_time(url).submit(timeout=0.3).info.attempts > 1
    assert sandbox.charges == 1


def test_two_wanted_takes_are_two_jobs_and_a_name_is_one(sandbox, client):
    assert client.submit().info.job_id != client.submit().info.job_id
    named = {client.submit(settings={"operation": "order-42"}).info.job_id for _ in range(2)}
    assert len(named) == 1
    assert sandbox.charges == 3


def test_the_programs_own_retry_gets_the_job_that_it_never_heard_of(sandbox, client):
    sandbox.play(faults.drop_reply())
    with pytest.raises(client.network_errors, match="The job may exist"):
        client.submit(settings={"max_attempts": 1})
    assert client.submit().info.replayed
    assert sandbox.charges == 1


@pytest.mark.parametrize("sandbox", [{"dedupes_all_routes": False}], indirect=True)
@pytest.mark.parametrize("through_proxy", [False, True])
def test_a_route_that_ignores_keys_is_not_resent_after_a_lost_reply(
    sandbox, url, make, through_proxy
):
    client = make(url, {"proxy": url if through_proxy else None})
    sandbox.play(faults.drop_reply())
    with pytest.raises(client.network_errors):
        client.submit(MUSIC)
    assert client.submit(MUSIC).info.job_id == sandbox.ledger[0].id
    assert len(sandbox.submits) == sandbox.charges == 1


def test_a_refused_connection_is_proof_that_nothing_was_sent(make):
    with refusing() as nowhere:
        client = make(nowhere)
        with pytest.raises(client.network_errors, match="Sume made no job"):
            client.submit(MUSIC)


def test_so_is_a_handshake_that_fails(sandbox, url, make):
    client = make(url.replace("http", "https"), max_attempts=1)
    with pytest.raises(client.network_errors, match="Sume made no job"):
        client.submit(MUSIC, timeout=0.5)


def test_a_proxy_that_refuses_the_tunnel_is_asked_again(make):
    def refuse(request):
        asked.append(request.command)
        request.reply(502)

    asked = []
    with serving(refuse) as proxy, refusing() as behind_it:
        client = make(behind_it.replace("http", "https"), {"proxy": proxy}, max_attempts=3)
        with pytest.raises(client.network_errors, match="Sume made no job"):
            client.submit(MUSIC)
    assert asked == ["CONNECT"] * 3


def test_a_proxy_is_kept(sandbox, url, make):
    with refusing() as behind_it:
        sandbox.play(faults.drop_reply())
        assert make(behind_it, {"proxy": url}).submit().info.attempts == 2
    assert sandbox.charges == 1


def test_a_pool_of_one_outlasts_three_refusals(sandbox, url, make):
    sandbox.play(*[faults.reply(503, "busy")] * 3)
    assert make(url, {"connections": 1}).submit().info.attempts == 4


@pytest.mark.parametrize(
    "hint", ["0.493", "9999999999", "NaN", "-1", "Sun, 06 Nov 99999 0:0:0 GMT"]
)
def test_any_retry_after_is_obeyed_or_given_up_on(sandbox, client, hint):
    sandbox.play(faults.reply(429, "", {"retry-after": hint}))
    assert client.submit().status == (429 if "9999" in hint else 202)


def test_a_body_that_can_be_read_once_is_resent_whole(sandbox, client):
    sandbox.play(faults.drop_reply())
    client.send("POST", VIDEO, body=iter([b'{"prompt":', b'"a fox"}']))
    assert [request.body for request in sandbox.submits] == [b'{"prompt":"a fox"}'] * 2
    assert sandbox.charges == 1


def test_a_stream_past_the_limit_is_sent_whole_and_once(sandbox, client, monkeypatch):
    monkeypatch.setattr(bodies, "MOST_HELD", 5000)
    sandbox.play(faults.drop_reply())
    with pytest.raises(client.network_errors):
        client.send("POST", VIDEO, body=iter([b"x" * 3000] * 4))
    assert [request.size for request in sandbox.submits] == [12000]


@pytest.mark.parametrize(
    "error", [ssl.SSLError("bad record mac"), ConnectionResetError()], ids=repr
)
def test_a_fault_that_the_library_may_not_have_mapped_is_retried(
    sandbox, client, raise_once_sent, error
):
    raise_once_sent(error)
    assert client.submit().info.attempts == 2
    assert sandbox.charges == 1


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_the_applications_own_exception_propagates_and_the_key_stays_open(
    sandbox, client, raise_once_sent, error
):
    raise_once_sent(error())
    with pytest.raises(error):
        client.submit()
    assert len(sandbox.submits) == 1
    assert client.submit().info.replayed
    assert sandbox.charges == 1


def test_a_new_credential_after_a_401_keeps_the_key(sandbox, client):
    client.set_header("authorization", "Bearer sume_live_expiring")
    sandbox.play(faults.error("overloaded"), faults.drop_request(), faults.error("unauthorized"))
    assert client.submit().status == 401
    client.set_header("authorization", "Bearer sume_live_renewed")
    assert client.submit().status == 202
    assert len(set(keys_sent(sandbox))) == 1


def test_another_accounts_submit_after_a_401_has_its_own_key(sandbox, client):
    sandbox.play(faults.drop_request(), faults.error("unauthorized"))
    client.submit(headers={"authorization": "Bearer sume_live_one"})
    client.submit(headers={"authorization": "Bearer sume_live_two"})
    assert len(set(keys_sent(sandbox))) == 2


@pytest.mark.parametrize(("agent", "kept"), [("mine/1", True), ("sume-client-py/0.1", False)])
def test_a_callers_key_is_kept_unless_it_is_the_sdks(sandbox, client, agent, kept):
    client.submit(headers={"idempotency-key": "mine", "user-agent": agent})
    assert (keys_sent(sandbox) == ["mine"]) is kept


@pytest.mark.parametrize("library", ["httpx", "requests", "urllib"])
def test_threads_share_a_client(sandbox, client):
    sandbox.play(*[faults.drop_reply()] * 4)
    with ThreadPoolExecutor(8) as threads:
        jobs = set(threads.map(lambda _: client.submit().info.job_id, range(8)))
    assert len(jobs) == sandbox.charges == 8


# Errors


def test_a_refusal_is_the_librarys_own_error_with_our_ids_and_next_step(sandbox, client):
    sandbox.balance_usd = 0
    assert json.loads(client.submit().content)["error"]["code"]
    with pytest.raises(client.status_error, match=r"request req_.*Next step, top_up") as raised:
        client.submit(check=True)
    revived = pickle.loads(pickle.dumps(raised.value))
    for error in (raised.value, revived):
        assert isinstance(error, sume_transport.InsufficientCredits)
        assert isinstance(error, client.status_error)
        assert (error.status_code, error.action) == (402, "top_up")
    assert str(revived) == str(raised.value)
    assert Sandbox.API_KEY not in all_that_shows(raised.value)


def test_a_failed_job_raises(sandbox, client):
    sandbox.job_seconds = 100
    sandbox.fail_next("validation")
    job = client.submit().info.job_id
    sandbox.finish()
    with pytest.raises(sume_transport.JobFailed, match=job) as raised:
        client.get(f"/v1/jobs/{job}/status")
    assert pickle.loads(pickle.dumps(raised.value)).category == "validation"
    assert Sandbox.API_KEY not in all_that_shows(raised.value)


def test_a_network_error_pickles_without_the_key(sandbox, client):
    sandbox.outage(faults.drop_request())
    with pytest.raises(client.network_errors) as raised:
        client.submit()
    assert type(pickle.loads(pickle.dumps(raised.value))) is type(raised.value)
    assert Sandbox.API_KEY not in all_that_shows(raised.value)


def test_a_key_with_a_newline_is_refused_without_being_shown(sandbox, client):
    headers = {"authorization": f"Bearer {Sandbox.API_KEY}\n"}
    with pytest.raises(Exception, match=r"strip\(\) it") as raised:
        client.submit(headers=headers)
    assert Sandbox.API_KEY not in all_that_shows(raised.value)
    assert sandbox.requests == []


@pytest.mark.parametrize("value", ['Bearer "{}"', "Bearer '{}'", '"Bearer {}"', "'{}'"])
def test_a_key_that_is_still_in_its_quotes_is_told_so(sandbox, client, value):
    name = "authorization" if "Bearer" in value else "x-api-key"
    with pytest.raises(Exception, match=f"{name} header .* still in quotes") as raised:
        client.submit(headers={name: value.format(Sandbox.API_KEY)})
    assert Sandbox.API_KEY not in all_that_shows(raised.value)
    assert sandbox.requests == []


def test_a_gateways_credential_may_have_quotes_inside_it(sandbox, client):
    client.submit(headers={"authorization": 'Token token="abc"'})
    assert sandbox.requests[0].headers["authorization"] == 'Token token="abc"'


@pytest.mark.parametrize("fault", [faults.reply(403), faults.drop_request(), None])
def test_a_transfers_error_shows_no_link(sandbox, url, make, fault):
    signed = make(url).ticket(1)["upload_url"]
    sandbox.outage(fault)
    with refusing() as nowhere:
        client = make(url, {"proxy": None if fault else nowhere})
        with pytest.raises((client.status_error, *client.network_errors)) as raised:
            client.send("PUT", signed, body=b"x", check=True)
    assert isinstance(raised.value, client.status_error) is (fault == faults.reply(403))
    assert signed.rpartition("=")[2] not in all_that_shows(raised.value)


# Replies


def test_a_gzip_reply_is_inspected_and_reaches_the_caller_as_it_would_have(
    sandbox, client, library
):
    content = json.dumps(QUEUED).encode()
    sandbox.play(faults.reply(202, packed := gzip.compress(content), GZIP))
    answer = client.submit()
    assert answer.info.job_id == "job_1"
    assert answer.content == (packed if library == "urllib" else content)


def test_only_codings_that_can_be_bounded_are_asked_for(sandbox, client):
    client.submit(headers={"accept-encoding": "gzip, br;q=0.9, zstd"})
    assert sandbox.submits[0].headers["accept-encoding"] == "gzip"


@pytest.mark.parametrize("status", [200, 503])
def test_a_reply_past_the_limit_is_handed_on_whole(sandbox, client, monkeypatch, status):
    monkeypatch.setattr(bodies, "MOST_HELD", 5000)
    sandbox.outage(faults.reply(status, body := bytes(range(256)) * 1000))
    assert client.submit().content == body


def bombs():
    twice = gzip.compress(gzip.compress(b" " * 60_000_000, 1))
    yield pytest.param(twice, "gzip, gzip", id="gzipped twice")
    yield pytest.param(
        gzip.compress(b"[" + b"{}," * 1_300_000 + b"{}]", 1), "gzip", id="many values"
    )


@pytest.mark.parametrize(("body", "coding"), list(bombs()))
def test_a_small_reply_cannot_take_much_memory(sandbox, client, library, body, coding):
    bomb = faults.reply(200, body, {**GZIP, "content-encoding": coding})
    job = client.submit().info.job_id
    sandbox.play(bomb, bomb, on="status")
    tracemalloc.start()
    try:
        with client.reading(f"/v1/jobs/{job}/status") as piece:
            assert piece()[:100] == body[:100]
        if library != "urllib":
            assert client.wait(job).status == "completed"
        assert tracemalloc.get_traced_memory()[1] < 20_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("path", ["/v1/jobs/job_1/events", "/v1/feed"])
@pytest.mark.parametrize("kind", ["text/event-stream", "application/x-ndjson"])
def test_a_live_stream_is_passed_on_as_it_comes(make, path, kind):
    def stream(request):
        request.reply(200, b"first\n", content_type=kind)
        request.wfile.write(b"second\n" if first_was_read.wait(PATIENCE) else b"held\n")

    first_was_read = threading.Event()
    with serving(stream) as url, make(url).reading(path) as piece:
        assert piece() == b"first\n"
        first_was_read.set()
        assert piece() == b"second\n"


def test_a_cookie_is_kept(sandbox, url, make, library):
    client = make(url)
    if library == "urllib":
        client.own.add_handler(HTTPCookieProcessor())
    sandbox.play(faults.reply(202, QUEUED, {"set-cookie": "gate=open; Path=/"}))
    client.submit()
    client.get("/v1/jobs")
    assert sandbox.requests[-1].headers["cookie"] == "gate=open"


# Other hosts


@pytest.mark.parametrize("status", [302, 307])
def test_a_redirect_away_carries_neither_credential_nor_key(sandbox, client, library, status):
    def elsewhere(request):
        heard.append({name.lower() for name in request.headers})
        request.reply(status, location="/second") if len(heard) == 1 else request.reply(200)

    heard, method = [], "GET" if (library, status) == ("urllib", 307) else "POST"
    with serving(elsewhere) as other:
        sandbox.play(faults.reply(status, "", {"location": other}), on="any")
        headers = {"x-api-key": Sandbox.API_KEY, "idempotency-key": "mine", "x-other": "kept"}
        assert client.send(method, VIDEO, json=FOX, headers=headers).status == 200
    for names in heard:
        assert names & {"authorization", *headers} == {"x-other"}
    assert len(heard) == 2


def test_another_hosts_request_is_what_it_would_have_been(url, make, library):
    def busy(request):
        heard.append((request.headers.items(), request.body))
        request.reply(503)

    heard, options = [], {"json": FOX, "headers": {"authorization": "Bearer theirs"}}
    with serving(busy) as other:
        plain = CLIENTS[library](url, None)
        plain.send("POST", other + VIDEO, **options)
        plain.close()
        answer = make(url).send("POST", other + VIDEO, **options)
    assert heard == [heard[0]] * 2
    assert getattr(answer.response, "extensions", {}).get("sume") is None


def test_a_sume_key_sent_elsewhere_warns_once(client, caplog):
    with serving(lambda request: request.reply(200)) as other:
        client.submit(other + VIDEO)
        client.submit(other + VIDEO)
    assert caplog.text.count("protection is off") == 1


# Uploads


@pytest.mark.parametrize("way", ["ticket", "direct"])
@pytest.mark.parametrize("form", [bytes, io.BytesIO, ReadOnce])
def test_an_upload_is_known_by_its_content(sandbox, client, way, form):
    def program(content):
        headers = {**PNG, "content-length": str(len(content))}
        if way == "ticket":
            issued = client.ticket(len(content))
            client.send(
                "PUT", issued["upload_url"], body=form(content), headers=headers, check=True
            )
        else:
            issued = client.send(
                "POST", "/v1/files/upload", body=form(content), headers=headers
            ).data
        with sume_transport.replay("catalogue"):
            return client.submit(json={"image_url": issued["public_url"]}).info.job_id

    assert program(b"a fox") == program(b"a fox") != program(b"a cat")
    assert sandbox.uploads[0].sha256 == hashlib.sha256(b"a fox").hexdigest()
    assert sandbox.charges == 2


def test_an_upload_that_we_did_not_see_is_fetched_with_no_credential(sandbox, client):
    def program():
        with sume_transport.replay("catalogue"):
            issued = client.ticket(5)
            link = urlsplit(issued["upload_url"])
            with closing(HTTPConnection(link.netloc)) as unseen:
                unseen.request("PUT", f"{link.path}?{link.query}", b"a fox", PNG)
                assert unseen.getresponse().status == 200
            client.submit(json={"image_url": issued["public_url"]})

    program()
    program()
    fetches = [request for request in sandbox.requests if request.kind == "download"]
    assert ["authorization" in request.headers for request in fetches] == [False, False]
    assert sandbox.charges == 1


@pytest.mark.parametrize("library", ["httpx", "requests", "urllib"])
def test_an_upload_is_resent_from_where_its_file_stood_or_not_at_all(sandbox, client):
    headers, file = {**PNG, "content-length": "3"}, io.BytesIO(b"a fox")
    file.seek(2)
    sandbox.play(faults.reply(503), faults.ok(), faults.reply(503), on="upload")
    for body, status in ((file, 200), (ReadOnce(b"fox"), 503)):
        signed = client.ticket(3)["upload_url"]
        assert client.send("PUT", signed, body=body, headers=headers).status == status
    assert [request.size for request in sandbox.requests if request.kind == "upload"] == [3] * 3


def test_debug_logs_show_no_key_or_link(sandbox, client, caplog):
    caplog.set_level(logging.DEBUG)
    issued = client.ticket(5)
    sandbox.play(faults.drop_reply(), on="upload")
    client.send("PUT", issued["upload_url"], body=b"a fox", headers=PNG)
    assert client.get(issued["public_url"]).content == b"a fox"
    logging.debug("Sent %s with %s", issued["upload_url"], Sandbox.API_KEY)
    assert "Sent" in caplog.text
    secrets = issued["upload_url"].rpartition("=")[2], issued["public_url"].split("/")[-2]
    for secret in (*secrets, Sandbox.API_KEY):
        assert secret not in caplog.text


# A script that knows nothing of us


@pytest.fixture
def unchanged(library, url, skipping, monkeypatch):
    monkeypatch.setenv("SUME_API_BASE_URL", url)
    install_for_unchanged_script()
    client = CLIENTS[library](url, None)
    yield client
    client.close()
    sume_transport.uninstall()


def test_an_unchanged_script_reads_its_failed_job_and_the_log_tells_once(
    sandbox, unchanged, caplog
):
    sandbox.job_seconds = 100
    sandbox.fail_next("quota")
    job = unchanged.submit().data["job"]["id"]
    sandbox.finish()
    for path in (f"/v1/jobs/{job}/status", f"/v1/jobs/{job}"):
        assert b"failed" in unchanged.get(path).content.lower()
    [message] = [record.getMessage() for record in caplog.records if record.levelname == "ERROR"]
    assert job in message and "request req_" in message and "Next step, top_up" in message


def test_when_we_give_up_an_unchanged_script_sees_a_429(sandbox, unchanged):
    sandbox.play(faults.error("rate_limited", retry_after=5000))
    unchanged.submit()
    impatient = {"max_wait": 1}
    answer = unchanged.submit(settings=impatient)
    assert (answer.status, answer.info.attempts) == (429, 0)
    assert json.loads(answer.content)["error"]["details"]["not_sent"]
    with pytest.raises(unchanged.status_error, match="Not sent"):
        unchanged.submit(settings=impatient, check=True)


def test_to_an_unchanged_script_a_broken_journal_is_a_failure_to_connect(
    sandbox, unchanged, journal_path, caplog
):
    journal_path.write_bytes(b"not a database" * 100)
    with pytest.raises(unchanged.network_errors, match="journal") as raised:
        unchanged.submit()
    assert isinstance(raised.value, sume_transport.JournalError)
    assert str(raised.value.args[0]) in caplog.text
    assert sandbox.requests == []


def test_a_script_that_uses_us_itself_keeps_its_own_meaning(sandbox, url, unchanged, make, library):
    sandbox.fail_next("quota", at_once=True)
    with pytest.raises(sume_transport.JobFailed):
        make(url).submit()
    if library == "urllib":  # which it did by install(), and undoing that leaves it protected
        sume_transport.uninstall()
    sandbox.fail_next("quota", at_once=True)
    assert unchanged.submit(json={"prompt": "a cat"}).info.job_id == sandbox.ledger[1].id
