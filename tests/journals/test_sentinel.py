"""A primary, a replica and a Sentinel, each a real process."""

from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import redis

from sume_transport import JournalError
from sume_transport.journals._open import open_journal
from tests.redis_server import RedisServer
from tests.service import free_port

from .actions import add, claim, eventually, take_over
from .permissions import ACL, NOTHING_DANGEROUS

SERVICE = "keys"


@pytest.fixture
def servers(tmp_path):
    with ExitStack() as running:
        at_once = ["--repl-diskless-sync-delay", "0"]
        primary = running.enter_context(RedisServer(tmp_path, options=at_once))
        following = ["--replicaof", "127.0.0.1", str(primary.port)]
        replica = running.enter_context(RedisServer(tmp_path, options=following))
        assert eventually(lambda: replica.client.info()["master_link_status"] == "up")
        sentinel = running.enter_context(primary.sentinel(tmp_path, SERVICE, quorum=1))
        # The first Sentinel that the URL names is down.
        url = f"redis+sentinel://127.0.0.1:{free_port()},127.0.0.1:{sentinel.port}/{SERVICE}/2"
        yield SimpleNamespace(primary=primary, replica=replica, sentinel=sentinel, url=url)


def replicated(servers):
    written = servers.primary.client.info()["master_repl_offset"]
    return eventually(lambda: servers.replica.client.info()["slave_repl_offset"] >= written)


def switch_over(sentinel):
    try:
        return sentinel.client.execute_command("SENTINEL", "FAILOVER", SERVICE)
    except redis.ResponseError:  # it has yet to hear from the replica
        return False


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old_primary", "may_run_info"),
    [
        ("is killed", True),
        ("hangs", True),
        ("goes on serving", True),
        ("hangs", False),
    ],
)
def test_a_failover_keeps_keys_and_spares_the_living(
    servers, start_worker, old_primary, may_run_info
):
    for server in (servers.primary, servers.replica):
        server.url_of_user(ACL if may_run_info else NOTHING_DANGEROUS)
    url = servers.url.replace("://", "://sume:secret@")
    living, dead, heir = (start_worker(url) for _ in range(3))
    kept, left_open = living.do(claim), dead.do(claim)
    assert replicated(servers)
    dead.kill()

    with ExitStack() as outage:
        if old_primary == "is killed":
            servers.primary.kill()
        elif old_primary == "hangs":
            outage.enter_context(servers.primary.frozen())
        else:
            assert eventually(lambda: switch_over(servers.sentinel))
        assert eventually(lambda: f":{servers.replica.port}" in str(servers.sentinel.client.info()))

        assert heir.do(take_over) == [left_open[0].id]
        kept += living.do(claim)

    on_the_new_primary = open_journal(servers.replica.url.removesuffix("0") + "2").records()
    assert {each.id for each in on_the_new_primary} == {each.id for each in kept + left_open}
    assert set(kept) < set(on_the_new_primary)


def test_a_mistake_in_the_url_is_named(servers):
    with pytest.raises(JournalError, match="No master found for 'kyes'"):
        add(open_journal(servers.url.replace(SERVICE, "kyes")))
    with pytest.raises(JournalError, match=r"write redis\+sentinel://"):
        add(open_journal(servers.sentinel.url))


def test_the_sentinels_and_the_primary_may_each_have_a_password(servers):
    servers.primary.client.execute_command(f"ACL SETUSER sume on >hunter2 {ACL}")
    servers.sentinel.client.execute_command("ACL SETUSER default resetpass >hunter3")
    url = servers.url.replace("://", "://sume:hunter2@")
    assert claim(open_journal(f"{url}?sentinel_password=hunter3"))
    with pytest.raises(JournalError) as refusal:
        claim(open_journal(f"{url}?sentinel_password=hunter4"))
    assert "hunter" not in str(refusal.value)
