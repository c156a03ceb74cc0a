"""Libraries that answer in Sume's place, or that replace a session's methods for a while."""

from functools import partial
from unittest import mock

import cachecontrol.heuristics
import hishel.httpx
import hishel.requests
import pytest
import requests
import requests_cache
import requests_mock
import responses

import sume_transport
from sume_transport.testing import faults

from ..support import AUTH, FOX, VIDEO, keys_sent

pytestmark = pytest.mark.usefixtures("skipping")

QUEUED = {"data": {"job": {"id": "job_1", "status": "queued"}}}


def with_adapter(adapter):
    session = requests.Session()
    session.mount("http://", adapter)
    return session


CACHES = {
    "requests-cache": lambda: requests_cache.CachedSession(backend="memory"),
    "CacheControl": lambda: with_adapter(
        cachecontrol.CacheControlAdapter(heuristic=cachecontrol.heuristics.ExpiresAfter(days=1))
    ),
    "hishel on requests": lambda: with_adapter(hishel.requests.CacheAdapter()),
    "hishel on httpx": lambda: hishel.httpx.CacheClient(verify=False),
}


@pytest.fixture(params=CACHES)
def caching(request, url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # where hishel keeps its database
    with CACHES[request.param]() as client:
        client.headers.update(AUTH)
        yield sume_transport.enable(client, base_url=url)


def test_no_cache_answers_the_polls_of_run(sandbox, url, caching):
    sandbox.job_seconds = 10
    assert sume_transport.run(caching, url + VIDEO, json=FOX, timeout=60).status == "completed"
    assert sandbox.charges == 1


@pytest.mark.parametrize("path", ["/v1/jobs/{}", "/v1/jobs/{}/status", "/v1/jobs"])
def test_nor_the_programs_own(sandbox, url, caching, path):
    sandbox.job_seconds = 100
    poll = url + path.format(caching.post(url + VIDEO, json=FOX).extensions["sume"].job_id)
    assert '"completed"' not in caching.get(poll).text
    sandbox.finish()
    assert '"completed"' in caching.get(poll).text


def test_a_read_that_is_not_of_jobs_is_still_cached(sandbox, url):
    sandbox.play(faults.reply(200, "{}"), on="read")
    with sume_transport.enable(CACHES["requests-cache"](), base_url=url) as session:
        replies = [session.get(url + "/v1/models", headers=AUTH) for _ in range(2)]
    assert [reply.from_cache for reply in replies] == [False, True]


def test_sessions_from_before_during_and_after_install_cache(sandbox, scripts):
    sandbox.job_seconds, sandbox.poll_after = 0.2, 0.05
    scripts.run_plain(
        f"""
        import requests, requests_cache, sume_transport

        before = requests.Session()
        requests_cache.install_cache(backend="memory")
        sume_transport.install()
        for session in (before, requests.Session()):
            sume_transport.run(session, {VIDEO!r}, json={FOX!r}, headers={AUTH!r})
        requests_cache.uninstall_cache()
        sume_transport.run(requests.Session(), {VIDEO!r}, json={FOX!r}, headers={AUTH!r})
        """
    )
    assert sandbox.charges == 3


@pytest.fixture(params=["enable", "install"])
def session(request, url):
    with requests.Session() as session:
        session.headers.update(AUTH)
        if request.param == "enable":
            sume_transport.enable(session, base_url=url)
        else:
            sume_transport.install(base_url=url)
        yield session


def assert_protected(session, sandbox, url):
    sandbox.play(faults.drop_reply())
    assert session.post(url + VIDEO, json={"prompt": "a hare"}).extensions["sume"].attempts == 2
    assert None not in keys_sent(sandbox)
    assert sandbox.charges == 1


@pytest.mark.parametrize("only_this_session", [False, True])
def test_inside_and_after_requests_mock(sandbox, url, session, only_this_session):
    with requests_mock.Mocker(session=session if only_this_session else None) as mocker:
        mocker.post(url + VIDEO, [{"status_code": 503}, {"status_code": 202, "json": QUEUED}])
        assert session.post(url + VIDEO, json=FOX).extensions["sume"].job_id == "job_1"
    first, second = (sent.headers["idempotency-key"] for sent in mocker.request_history)
    assert first == second
    assert_protected(session, sandbox, url)


def test_what_requests_mock_lets_through_is_not_retried_against_it(sandbox, url, session):
    with requests_mock.Mocker(real_http=True) as mocker:
        assert_protected(session, sandbox, url)
    assert mocker.call_count == 1


def test_inside_and_after_responses(sandbox, url, session):
    with responses.RequestsMock() as mocker:
        mocker.post(url + VIDEO, status=202, json=QUEUED)
        session.post(url + VIDEO, json=FOX)
        assert "idempotency-key" in mocker.calls[0].request.headers
    assert_protected(session, sandbox, url)


@pytest.mark.parametrize("name", ["request", "send", "get_adapter"])
def test_inside_and_after_a_spy(sandbox, url, session, name):
    with mock.patch.object(session, name, wraps=getattr(session, name)):
        sandbox.outage(faults.reply(503))
        response = session.post(url + VIDEO, json=FOX, extensions={"sume": {"max_attempts": 2}})
        getattr(session, name).assert_called_once()
    assert response.extensions["sume"].attempts == len(sandbox.submits) == 2
    sandbox.outage(None)
    assert_protected(session, sandbox, url)


def test_a_default_timeout_put_on_the_session_afterwards(sandbox, session):
    session.request = partial(session.request, timeout=5)
    assert sume_transport.run(session, VIDEO, json=FOX).status == "completed"
    assert sandbox.charges == 1
