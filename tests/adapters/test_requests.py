"""What is particular to requests."""

import copy
import pickle
from urllib.request import OpenerDirector

import pytest
import requests
import vcr
from requests.adapters import BaseAdapter, HTTPAdapter
from urllib3 import Retry

import sume_transport
from sume_transport.testing import Sandbox, faults

from ..support import AUTH, FOX, MUSIC, VIDEO, keys_sent
from .servers import refusing, serving

pytestmark = pytest.mark.usefixtures("skipping")

EAGER = Retry(total=5, allowed_methods=None, status_forcelist=[429, 502, 503])


@pytest.fixture
def session(url):
    with requests.Session() as session:
        session.headers.update(AUTH)
        yield sume_transport.enable(session, base_url=url)


def test_a_sessions_own_retry_does_not_multiply_ours(sandbox, url, session):
    session.mount("http://", HTTPAdapter(max_retries=EAGER))
    sandbox.outage(faults.reply(503))
    response = session.post(url + VIDEO, json=FOX, extensions={"sume": {"max_attempts": 3}})
    assert (response.status_code, response.ok, len(sandbox.submits)) == (503, False, 3)


@pytest.mark.parametrize("sandbox", [{"dedupes_all_routes": False}], indirect=True)
def test_nor_does_it_resend_where_we_would_not(sandbox, url, session):
    session.mount("http://", HTTPAdapter(max_retries=EAGER))
    sandbox.play(faults.drop_reply())
    with pytest.raises(requests.ConnectionError):
        session.post(url + MUSIC, json=FOX)
    assert sandbox.charges == 1


def test_it_still_serves_other_hosts(session):
    def busy(request):
        heard.append(request.path)
        request.reply(503)

    heard = []
    session.mount("http://", HTTPAdapter())
    session.get_adapter("http://").max_retries = EAGER
    with serving(busy) as other, pytest.raises(requests.exceptions.RetryError):
        session.get(other, headers={"authorization": None})
    assert len(heard) == 6


def test_calls_share_one_connection(url, session):
    for _ in range(3):
        session.post(url + VIDEO, json=FOX)
    pools = session.get_adapter(url).poolmanager.pools
    assert [pools[key].num_connections for key in pools.keys()] == [1]  # noqa: SIM118


@pytest.mark.parametrize("sandbox", [{"dedupes_all_routes": False}], indirect=True)
def test_an_adapter_that_fails_over_is_not_believed_when_it_cannot_connect(sandbox, url, session):
    class FailingOver(HTTPAdapter):
        def send(self, request, **options):
            try:
                return super().send(request, **options)
            except requests.ConnectionError:
                request.url = spare
                return super().send(request, **options)

    session.mount("http://", FailingOver())
    sandbox.play(faults.drop_reply())
    with refusing() as spare, pytest.raises(requests.ConnectionError, match="may exist"):
        session.post(url + MUSIC, json=FOX)
    assert sandbox.charges == 1


@pytest.mark.parametrize("way", ["connection", "session"])
def test_an_auth_hook_that_renews_its_token_keeps_the_key(sandbox, url, session, way):
    def renew(response, **options):
        if response.status_code != 401:
            return response
        again = response.request.copy()
        again.headers["authorization"] = "Bearer sume_live_renewed"
        return (response.connection if way == "connection" else session).send(again, **options)

    sandbox.play(faults.drop_request(), faults.error("unauthorized"))
    response = session.post(
        url + VIDEO,
        data=iter([b'{"prompt": "a fox"}']),
        headers={"authorization": "Bearer sume_live_expiring"},
        hooks={"response": renew},
    )
    assert response.status_code == 202
    assert len(set(keys_sent(sandbox))) == 1 and sandbox.ledger[0].body == {"prompt": "a fox"}


def test_a_prepared_request_sent_twice_is_two_takes(sandbox, url, session):
    prepared = requests.Request("POST", url + VIDEO, json=FOX, headers=AUTH).prepare()
    for _ in range(2):
        assert session.send(prepared).request is prepared
    assert "idempotency-key" not in prepared.headers
    assert None not in keys_sent(sandbox)
    assert sandbox.charges == 2


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))]
)
def test_a_copy_or_a_pickle_of_a_session_is_enabled_too(sandbox, url, session, duplicate):
    sume_transport.enable(session, max_attempts=2)
    sandbox.outage(faults.reply(503))
    assert duplicate(session).post(url + VIDEO, json=FOX).extensions["sume"].attempts == 2


def test_a_method_that_the_program_has_replaced_is_kept(sandbox, url):
    sume_transport.install(base_url=url, max_attempts=1)
    session = requests.Session()
    request = session.request
    session.request = lambda *args, **options: request(*args, **{**options, "headers": AUTH})
    sume_transport.enable(session, base_url=url)
    sandbox.play(faults.drop_reply())
    assert sume_transport.run(session, VIDEO, json=FOX).status == "completed"
    assert sandbox.charges == 1


def test_a_subclass_that_sends_by_super_is_protected(sandbox, url):
    class Direct(requests.Session):
        def submit(self):
            return super().send(requests.Request("POST", url + VIDEO, headers=AUTH).prepare())

    sandbox.play(faults.drop_reply())
    assert sume_transport.enable(Direct(), base_url=url).submit().status_code == 200
    assert sandbox.charges == 1


def test_a_redirect_followed_by_hand_carries_no_key(sandbox, url, session):
    heard = []
    with serving(lambda request: (heard.append(request.headers), request.reply(200))) as other:
        sandbox.play(faults.reply(307, "", {"location": other}))
        headers = {"x-api-key": "secret"}
        session.send(session.post(url + VIDEO, headers=headers, allow_redirects=False).next)
    assert "x-api-key" not in heard[0]


def test_wait_polls_by_the_proxy_that_the_submit_was_given(sandbox, url):
    with refusing() as behind_it, requests.Session() as session:
        sume_transport.enable(session, base_url=behind_it)
        response = session.post(behind_it + VIDEO, json=FOX, headers=AUTH, proxies={"http": url})
        assert sume_transport.wait(session, response, timeout=60).status == "completed"


def test_a_hook_that_raises_for_status_does_not_end_run(sandbox, session):
    session.hooks["response"].append(lambda response, **_: response.raise_for_status())
    sume_transport.enable(session, max_attempts=1)
    sandbox.play(faults.reply(503), on="status")
    assert sume_transport.run(session, VIDEO, json=FOX).status == "completed"


def test_a_mock_adapter_is_underneath_us(url, session):
    class Mock(BaseAdapter):
        def send(self, request, **_):
            response = requests.Response()
            response.status_code = next(statuses)
            response._content = b'{"data": {"job": {"id": "job_1", "status": "queued"}}}'
            return response

        def close(self):
            pass

    statuses = iter([503, 202])
    session.mount("http://", Mock())
    info = session.post(url + VIDEO, json=FOX).extensions["sume"]
    assert (info.attempts, info.job_id) == (2, "job_1")


def test_vcr_records_and_replays_underneath_us(sandbox, url, session, tmp_path):
    sandbox.play(faults.error("overloaded"))
    for _record_then_replay in range(2):
        with vcr.use_cassette(tmp_path / "cassette.yaml"):
            response = session.post(url + VIDEO, json=FOX)
            assert response.extensions["sume"].attempts == 2
            assert response.json()["data"]["job"]["id"] == sandbox.ledger[0].id
    assert len(sandbox.submits) == 2


def test_uninstall_restores_both_libraries(sandbox, url):
    def state():
        return [dict(vars(each)) for each in (requests.Session, OpenerDirector, session)]

    session = requests.Session()
    before = state()
    sume_transport.install(base_url=url)
    kept = session.request
    requests.post(url + VIDEO, headers=AUTH)
    kept("POST", url + VIDEO, headers=AUTH)
    sume_transport.uninstall()
    assert state() == before
    kept("POST", url + VIDEO, headers=AUTH)
    assert [key is not None for key in keys_sent(sandbox)] == [True, True, False]


def test_install_reaches_requests_without_importing_it(sandbox, scripts):
    sandbox.play(faults.drop_reply())
    scripts.run_plain(
        f"""
        import os, sys, sume_transport
        sume_transport.install()
        assert not {{"requests", "urllib3"}} & set(sys.modules)
        import requests
        requests.post(os.environ["SUME_API_BASE_URL"] + {VIDEO!r}, headers={AUTH!r})
        """
    )
    assert (len(sandbox.submits), sandbox.charges) == (2, 1)


def test_an_error_is_unpickled_where_requests_is_not_yet_imported(sandbox, url, session, scripts):
    sandbox.balance_usd = 0
    with pytest.raises(requests.HTTPError) as raised:
        session.post(url + VIDEO, json=FOX).raise_for_status()
    pickled = pickle.dumps(raised.value)
    assert Sandbox.API_KEY.encode() not in pickled
    script = f"""
        import pickle, sume_transport
        sume_transport.install()
        print(pickle.loads({pickled!r}).response.json()["error"]["code"])
    """
    assert scripts.run_plain(script).stdout == "insufficient_funds\n"


@pytest.mark.parametrize("params", ["team=a", b"team=a", [("team", "a")], {"team": "a"}])
def test_a_sessions_parameters_may_take_any_form(sandbox, url, session, params):
    session.params = params
    assert sume_transport.wait(session, session.post(url + VIDEO, json=FOX)).status == "completed"
    assert sandbox.charges == 1
