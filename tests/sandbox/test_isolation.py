"""A user's own tests."""

import time

import httpx
import pytest
import respx

import sume_transport
from sume_transport.testing import isolated

from ..support import FOX, VIDEO, http


def test_mocked_tests_never_sleep_touch_the_journal_or_meet(monkeypatch, journal_path, url):
    slept, keys = [], []
    monkeypatch.setattr(time, "sleep", slept.append)

    def limited(request, library):
        keys.append(request.headers["idempotency-key"])
        return library.Response(429, headers={"retry-after": "500"})

    mocked = http.Client(transport=http.MockTransport(lambda request: limited(request, http)))
    clients = [sume_transport.enable(each, base_url=url) for each in (mocked, httpx.Client())]
    with respx.mock() as mock:
        mock.post(url + VIDEO).mock(side_effect=lambda request: limited(request, httpx))
        for client in clients * 2:
            with isolated():
                assert client.post(url + VIDEO, json=FOX).extensions["sume"].attempts == 2
                assert len(sume_transport.pending()) == 1
    assert len(set(keys)) == 4
    assert not any(slept)
    assert not journal_path.exists()


@pytest.mark.slow
@pytest.mark.parametrize("asked_for", [False, True])
def test_the_fixtures_come_only_when_asked_for(pytester, asked_for):
    pytester.makeconftest('pytest_plugins = ["sume_transport.testing.fixtures"]' * asked_for)
    pytester.makepyfile(
        """
        import sume_transport
        from sume_transport import _process as process

        def test_a_video(sume_sandbox):
            sume_sandbox.job_seconds = 1000
            client = sume_transport.enable(sume_sandbox.client())
            sume_transport.run(client, "/v1/video-router/generate")
            assert sume_sandbox.charges == 1

        def test_isolated(sume_isolated):
            assert process.current().journal is not None

        def test_anything_else():
            assert process.current().journal is None
        """
    )
    outcome = {"passed": 3} if asked_for else {"passed": 1, "errors": 2}
    pytester.runpytest_subprocess(timeout=60).assert_outcomes(**outcome)
