"""A link that is not Sume's, and a request that an auth flow rebuilds."""

import pytest

from sume_transport import SumeTransport
from sume_transport._clients.admission import Guard
from sume_transport.testing import faults

from ..support import API, FOX, VIDEO, http, keys_sent
from .servers import refusing, serving


@pytest.fixture
def etag_of(client, monkeypatch):
    """Asks for a link's ETag in the course of a submit."""
    serve = Guard.serve

    def ask(link, seconds=10):
        async def asking_first(guard, connection, *rest):
            etags.append(await connection.etag_of(link, seconds))
            return await serve(guard, connection, *rest)

        etags = []
        monkeypatch.setattr(Guard, "serve", asking_first)
        assert client.submit(headers={"x-tenant": "ada", "cookie": "a=b"}).status == 202
        return etags[0]

    return ask


@pytest.mark.parametrize(
    ("status", "etag", "expected"),
    [(206, '"v1"', '"v1"'), (200, '"v1"', '"v1"'), (206, 'W/"v1"', ""), (302, '"v1"', "")],
)
def test_an_etag_is_asked_for_once_with_nothing_of_the_callers(etag_of, status, etag, expected):
    def never_finish(request):
        heard.append(request.headers)
        request.reply(status, etag=etag, location="/elsewhere", content_length="1000")
        request.server.stopping.wait()

    heard = []
    with serving(never_finish) as store:
        assert etag_of(store + "/photo.png") == expected
    [headers] = heard
    assert headers["range"] == "bytes=0-0"
    assert not {"authorization", "x-tenant", "cookie"} & {name.lower() for name in headers}


def test_a_link_that_cannot_be_had_has_no_etag(etag_of, tmp_path):
    with refusing() as nowhere, serving(lambda request: request.server.stopping.wait()) as silent:
        for link in (nowhere, silent, tmp_path.as_uri(), "http://[", "a fox"):
            assert etag_of(link, 0.05) is None


@pytest.mark.parametrize("copies_extensions", [False, True])
def test_a_rebuilt_request_keeps_its_key_on_a_bare_transport(sandbox, skipping, copies_extensions):
    class Refreshing(http.Auth):
        def auth_flow(self, request):
            request.headers["authorization"] = "Bearer stale"
            yield request
            yield http.Request(
                "POST",
                request.url,
                headers={"authorization": "Bearer fresh"},
                content=request.content,
                extensions=request.extensions if copies_extensions else None,
            )

    sandbox.play(faults.drop_request(), faults.error("unauthorized"))
    client = http.Client(transport=SumeTransport(sandbox.transport(http)), auth=Refreshing())
    assert client.post(API + VIDEO, json=FOX).status_code == 202
    assert len(set(keys_sent(sandbox))) == sandbox.charges == 1
