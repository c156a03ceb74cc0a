"""Getting onto a client without disturbing it, and off again."""

import copy
import gc
import logging

import httpx
import pytest
import respx
import vcr

import sume_transport
from sume_transport import AsyncSumeTransport, SumeTransport, enable, install, uninstall
from sume_transport.testing import Sandbox, faults

from ..support import API, AUTH, FOX, VIDEO, http, keys_sent

pytestmark = pytest.mark.usefixtures("skipping")

# These reach the sandbox, as a proxy, only if the proxy is used: the name cannot be resolved.
BEHIND_PROXY = "http://sume.invalid"


def in_process(sandbox, **options):
    return http.Client(transport=sandbox.transport(http), base_url=API, headers=AUTH, **options)


def survives_a_lost_reply(sandbox, post):
    before = sandbox.charges
    sandbox.play(faults.drop_reply())
    attempts = post().extensions["sume"].attempts
    return (attempts, sandbox.charges) == (2, before + 1)


@pytest.mark.parametrize("way", ["proxy", "mounts", "environment", "transport and environment"])
def test_proxies_and_mounts_are_kept(sandbox, url, monkeypatch, way):
    if "environment" in way:
        monkeypatch.setenv("HTTP_PROXY", url)
    if way == "transport and environment":
        client = http.Client(transport=SumeTransport(base_url=BEHIND_PROXY))
    else:
        options = {
            "proxy": {"proxy": url},
            "mounts": {"mounts": {"http://": sandbox.transport(http)}},
        }
        client = enable(http.Client(**options.get(way, {})), base_url=BEHIND_PROXY)
    with client:
        assert survives_a_lost_reply(
            sandbox, lambda: client.post(BEHIND_PROXY + VIDEO, headers=AUTH)
        )


def test_enable_leaves_the_transport_with_its_tls_and_limits():
    client = http.Client(verify=False, http2=True)
    transport = client._transport
    assert enable(client) is client
    assert client._transport_for_url(http.URL(API)).inner is transport is client._transport


@pytest.mark.anyio
@pytest.mark.parametrize("own_inner", [False, True])
async def test_the_async_transport(sandbox, url, own_inner):
    inner = http.AsyncHTTPTransport(verify=False) if own_inner else None
    transport = AsyncSumeTransport(inner, base_url=url)
    sandbox.play(faults.drop_reply())
    async with http.AsyncClient(transport=transport, base_url=url, headers=AUTH) as client:
        assert (await sume_transport.run_async(client, VIDEO, json=FOX)).status == "completed"
    assert sandbox.charges == 1


def test_closing_the_client_closes_the_inner_transport():
    class Inner(http.BaseTransport):
        closed = False

        def close(self):
            self.closed = True

    with http.Client(transport=SumeTransport(inner := Inner())):
        pass
    assert inner.closed


def test_enabling_in_every_way_at_once_wraps_once(sandbox):
    install()
    transport = SumeTransport(SumeTransport(sandbox.transport(http)), max_attempts=2)
    client = enable(enable(http.Client(transport=transport, headers=AUTH)), raise_on="never")
    sandbox.outage(faults.error("overloaded"))
    client.post(API + VIDEO)
    assert len(sandbox.submits) == 2
    assert len(sume_transport.pending()) == 1


def test_a_copy_of_an_enabled_client_outlives_the_original(sandbox):
    client = copy.copy(enable(in_process(sandbox)))
    gc.collect()
    assert survives_a_lost_reply(sandbox, lambda: client.post(VIDEO))


def test_it_fails_loudly_if_httpx_renames_what_we_stand_on(monkeypatch):
    monkeypatch.delattr(http.Client, "_transport_for_url")
    with pytest.raises(RuntimeError, match="_transport_for_url"):
        enable(http.Client(verify=False))


def test_other_hosts_pass_untouched_and_unbuffered():
    read = []

    def body():
        read.append(True)
        yield b"x"

    class Inner(http.BaseTransport):
        def handle_request(self, request):
            self.request = request
            return http.Response(503, content=body())

    client = enable(http.Client(transport=(inner := Inner())))
    for host in ("example.com", "api.sume.com.example.com", "api.sume.com:8443"):
        request = client.build_request("POST", f"https://{host}{VIDEO}", content=body())
        response = client.send(request, stream=True)
        assert inner.request is request
        assert "sume" not in response.extensions
    assert read == []


@pytest.mark.parametrize(
    "root", ["https://gateway.test", API + "/gateway", "https://a.test/v1/sume"]
)
@pytest.mark.parametrize("headers", [AUTH, {"x-api-key": Sandbox.API_KEY}])
def test_a_sume_key_sent_elsewhere_warns_once(sandbox, caplog, headers, root):
    client = enable(http.Client(transport=sandbox.transport(http), headers=headers))
    client.get(API + "/oauth/token")
    for _ in range(2):
        client.post(root + VIDEO)
    (warning,) = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert f"{root}," in warning and "protection is off" in warning


@pytest.mark.parametrize("status", [302, 307])
@pytest.mark.parametrize("own_key", [{}, {"idempotency-key": "mine"}])
def test_a_redirect_away_carries_neither_credential_nor_key(status, own_key):
    hops = {"api.sume.com": "https://one.test/", "one.test": "https://two.test/"}
    elsewhere = []

    def answer(request):
        if request.url.host != "api.sume.com":
            elsewhere.append(request)
        hop = hops.get(request.url.host)
        return http.Response(status, headers={"location": hop}) if hop else http.Response(200)

    client = enable(http.Client(transport=http.MockTransport(answer), follow_redirects=True))
    client.post(API + VIDEO, content=iter([b"body"]), headers={"x-api-key": "secret", **own_key})
    assert len(elsewhere) == 2
    for request in elsewhere:
        assert not {"x-api-key", "idempotency-key"} & set(request.headers)
        assert request.content == (b"body" if status == 307 else b"")


def test_install_covers_earlier_clients_later_ones_and_the_shortcuts(sandbox, url):
    earlier = in_process(sandbox)
    install(base_url=url)
    assert survives_a_lost_reply(sandbox, lambda: earlier.post(VIDEO))
    assert survives_a_lost_reply(sandbox, lambda: in_process(sandbox).post(VIDEO))
    assert survives_a_lost_reply(sandbox, lambda: http.post(url + VIDEO, headers=AUTH))
    assert sume_transport.run(in_process(sandbox), VIDEO).status == "completed"


@pytest.mark.anyio
async def test_install_covers_async_clients(sandbox):
    install()
    await http.AsyncClient(transport=sandbox.transport(http), headers=AUTH).post(API + VIDEO)
    assert keys_sent(sandbox) != [None]


def test_a_client_with_settings_of_its_own_keeps_them(sandbox):
    install(max_attempts=5)
    sandbox.outage(faults.error("overloaded"))
    own = http.Client(
        transport=SumeTransport(sandbox.transport(http), max_attempts=2), headers=AUTH
    )
    for client in (own, enable(in_process(sandbox), max_attempts=2)):
        assert client.post(API + VIDEO).extensions["sume"].attempts == 2


def test_uninstall_restores_everything(sandbox):
    def state():
        return [
            dict(vars(each)) for each in (http.Client, http.AsyncClient, logging.Filterer, client)
        ]

    client = in_process(sandbox)
    client.post(VIDEO)
    before = state()
    install()
    install(raise_on="never")
    client.post(VIDEO)
    uninstall()
    uninstall()
    assert state() == before
    client.post(VIDEO)
    assert [key is not None for key in keys_sent(sandbox)] == [False, True, False]


def test_uninstall_leaves_a_client_that_was_enabled_by_itself(sandbox):
    install()
    client = in_process(sandbox)
    client.post(VIDEO)
    enable(client)
    uninstall()
    assert survives_a_lost_reply(sandbox, lambda: client.post(VIDEO))


def test_install_reaches_httpx2_without_importing_it(sandbox, scripts):
    scripts.run_plain(
        f"""
        import os, sys, sume_transport
        sume_transport.install()
        assert "httpx2" not in sys.modules
        import httpx2
        response = httpx2.post(os.environ["SUME_API_BASE_URL"] + {VIDEO!r})
        try:
            response.raise_for_status()
        except httpx2.HTTPStatusError as error:
            assert error.code == "unauthorized"
        """
    )
    assert keys_sent(sandbox) != [None]


@pytest.mark.parametrize(
    "first",
    [
        "import httpx",
        "import httpx2",
        "import requests",
        "import urllib.request",
        "import sume_transport.testing",
        "from sume_transport import SumeTransport",
        "from sume_transport import *",
    ],
)
def test_install_protects_every_library_whatever_is_imported_first(sandbox, scripts, first):
    scripts.run_plain(
        f"""
        import os, sume_transport
        sume_transport.install()
        {first}
        import httpx, httpx2, requests, urllib.request
        url = os.environ["SUME_API_BASE_URL"] + {VIDEO!r}
        for library in httpx, httpx2, requests:
            library.post(url, headers={AUTH!r})
        urllib.request.urlopen(urllib.request.Request(url, b"{{}}", {AUTH!r}))
        """
    )
    assert [key is not None for key in keys_sent(sandbox)] == [True] * 4


def test_an_application_that_aliases_httpx_to_httpx2(sandbox, scripts):
    sandbox.balance_usd = 0
    scripts.run_plain(
        f"""
        import os, pickle, sys, httpx2
        sys.modules["httpx"] = httpx2
        import sume_transport
        sume_transport.install(raise_on="any")
        try:
            httpx2.post(os.environ["SUME_API_BASE_URL"] + {VIDEO!r}, headers={AUTH!r})
        except httpx2.HTTPStatusError as error:
            assert isinstance(pickle.loads(pickle.dumps(error)), sume_transport.InsufficientCredits)
        else:
            sys.exit("nothing was raised")
        """
    )
    assert len(sandbox.submits) == 1


@pytest.fixture
def attached(monkeypatch, url):
    """Makes a client for `url`, where a request that slipped past a mock would do no harm."""
    monkeypatch.setenv("SUME_API_BASE_URL", url)
    return lambda way: _attached(way, url)


def _attached(way, url):
    if way == "install":
        install()
    client = httpx.Client(base_url=url, transport=SumeTransport() if way == "transport" else None)
    return enable(client) if way == "enable" else client


@pytest.mark.parametrize(
    ("way", "using"),
    [
        *((way, "httpcore") for way in ("enable", "install", "transport")),
        *((way, "httpx") for way in ("enable", "install")),
    ],
)
def test_respx_mocks_underneath_us(attached, url, way, using):
    client = attached(way)
    with respx.mock(using=using) as mock:
        route = mock.post(url + VIDEO)
        route.side_effect = [httpx.Response(503), httpx.Response(202, json={})]
        assert client.post(VIDEO).status_code == 202
        assert len({call.request.headers["idempotency-key"] for call in route.calls}) == 1


@pytest.mark.parametrize("way", ["enable", "install", "transport"])
def test_pytest_httpx_mocks_underneath_us(attached, httpx_mock, way):
    httpx_mock.add_response(503)
    httpx_mock.add_response(202, json={})
    assert attached(way).post(VIDEO).extensions["sume"].attempts == 2


def test_vcr_records_and_replays_underneath_us(sandbox, url, tmp_path):
    client = enable(httpx.Client(base_url=url, headers=AUTH), base_url=url)
    sandbox.play(faults.error("overloaded"))
    for _record_then_replay in range(2):
        with vcr.use_cassette(tmp_path / "cassette.yaml"):
            assert client.post(VIDEO, json=FOX).extensions["sume"].attempts == 2
    assert len(sandbox.submits) == 2
