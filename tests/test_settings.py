"""A wrong setting fails at once, by name. A right one works as people type it."""

from datetime import timedelta

import pytest

import sume_transport
from sume_transport import AsyncSumeTransport, SumeTransport, enable, install
from sume_transport.testing import faults

from .support import API, AUTH, VIDEO, http, keys_sent

pytestmark = pytest.mark.usefixtures("skipping")

WRONG = {
    "base_url": [42, "api.example.com", "ftp://example.com", "http://", "http://a:b", [None, 1]],
    "journal": [42, "mysql://user:hunter2@db/keys", "redis:/host"],
    "raise_on": ["always", True, None, ["job"]],
    "max_attempts": [0, 2.5, "3", True],
    "max_wait": [-1, float("nan"), "600", None],
    "caller_keys": ["drop"],
    "resume": ["false", 0],
    "recovery_window": [timedelta(days=-1), "24h"],
    "submit_paths": ["images", [3]],
    "redact_logs": ["no"],
    "tracer_provider": ["otel"],
    "meter_provider": [object()],
    "max_retries": [3],
    "fresh": [True],
}


def client_of(sandbox, **settings):
    return enable(http.Client(transport=sandbox.transport(http), headers=AUTH), **settings)


@pytest.mark.parametrize(("name", "value"), [(n, v) for n, values in WRONG.items() for v in values])
def test_a_wrong_setting_names_itself(sandbox, name, value):
    for make in (SumeTransport, AsyncSumeTransport, install, lambda **s: client_of(sandbox, **s)):
        with pytest.raises((TypeError, ValueError), match=name) as raised:
            make(**{name: value})
        assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [({"journal": "memory"}, "journal"), ({"fresh": "yes"}, "fresh"), ("fresh", "must be a dict")],
)
def test_a_wrong_override_names_itself_and_sends_nothing(sandbox, overrides, words):
    with pytest.raises(TypeError, match=words):
        client_of(sandbox).post(API + VIDEO, extensions={"sume": overrides})
    assert sandbox.requests == []


def test_the_wrong_kind_of_argument_is_named():
    with pytest.raises(TypeError, match="httpx Client"):
        enable(http.Client)
    with pytest.raises(TypeError, match=r"enable\(client\)"):
        SumeTransport(http.Client(verify=False))
    with pytest.raises(TypeError, match="handle_async_request"):
        AsyncSumeTransport(http.HTTPTransport(verify=False))


@pytest.mark.parametrize(
    "written",
    [
        "https://sume.test",
        "https://sume.test/",
        "https://sume.test/v1",
        "https://sume.test/v1/",
        " HTTPS://Sume.Test:443/v1\n",
        '"https://sume.test"',
    ],
)
@pytest.mark.parametrize("where", ["setting", "list", "variable"])
def test_a_base_url_as_people_write_it(sandbox, monkeypatch, written, where):
    monkeypatch.setenv("SUME_API_BASE_URL", written if where == "variable" else "")
    base_url = {"setting": written, "list": ["http://other.test", written]}.get(where)
    client = client_of(sandbox, base_url=base_url)
    for origin in ("https://sume.test", API, "https://api.open.sume.com", "http://sume.test"):
        client.post(origin + VIDEO)
    assert [key is not None for key in keys_sent(sandbox)] == [True, True, True, False]


def test_a_clients_own_base_url_will_do(sandbox):
    client_of(sandbox, base_url=http.URL("https://sume.test/v1/")).post("https://sume.test" + VIDEO)
    assert keys_sent(sandbox) != [None]


def test_so_will_the_url_of_one_of_sumes_routes(sandbox):
    client_of(sandbox, base_url=API + VIDEO).post(API + VIDEO)
    assert keys_sent(sandbox) != [None]


def test_a_wrong_variable_names_itself(monkeypatch):
    monkeypatch.setenv("SUME_API_BASE_URL", "sume.test")
    with pytest.raises(ValueError, match="SUME_API_BASE_URL"):
        SumeTransport()


@pytest.mark.parametrize("prefix", ["/sume", "/api/v1/sume", "/v1/account/sume"])
@pytest.mark.parametrize("ending", ["", "/v1"])
def test_a_gateway_may_put_a_path_before_v1(sandbox, prefix, ending):
    def gateway(request):
        assert request.url.path.startswith(f"{prefix}/v1/") or request.method == "PUT"
        request.url = request.url.copy_with(path=request.url.path.removeprefix(prefix))
        return sandbox.transport(http).handle_request(request)

    root = "https://gateway.test" + prefix
    client = http.Client(transport=http.MockTransport(gateway), base_url=root, headers=AUTH)
    sandbox.play(faults.drop_reply())
    enable(client, base_url=["https://gateway.test/another/account", root + ending])
    assert sume_transport.run(client, VIDEO).status == "completed"
    assert sume_transport.upload(client, b"photo") == sandbox.uploads[0].url
    assert sandbox.charges == 1


@pytest.mark.parametrize("max_wait", [timedelta(hours=2), float("inf"), 10**400])
def test_a_time_may_be_a_timedelta_or_endless(sandbox, max_wait):
    sandbox.play(faults.error("rate_limited", retry_after=3600))
    client = client_of(sandbox, max_wait=max_wait, recovery_window=max_wait)
    assert client.post(API + VIDEO).status_code == 202
