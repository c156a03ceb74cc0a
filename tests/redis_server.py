"""A real redis-server on a free loopback port."""

import os
import shutil
import signal
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Self
from urllib.parse import quote

import pytest
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from sume_transport.journals._redis_scripts import KEYS

from .service import START_SECONDS, Service, free_port, require


class RedisServer(Service):
    def __init__(
        self,
        tmp_path: Path,
        password: str | None = None,
        appendonly: bool = False,
        options: Sequence[str] = (),
    ) -> None:
        require(shutil.which("redis-server"), "redis-server", "SUME_TEST_REQUIRE_REDIS")
        super().__init__(Path(tempfile.mkdtemp(prefix="redis-", dir=tmp_path)))
        userinfo = f":{quote(password, safe='')}@" if password else ""
        self.url = f"redis://{userinfo}127.0.0.1:{self.port}/0"
        self.client = redis.Redis(
            "127.0.0.1",
            self.port,
            password=password,
            protocol=2,
            decode_responses=True,
            retry=Retry(NoBackoff(), 1),
        )
        self._command = [
            *("redis-server", "--bind", "127.0.0.1", "--port", str(self.port)),
            *("--save", "", "--requirepass", password or ""),
            *("--appendonly", "yes" if appendonly else "no", "--appendfsync", "always"),
            *options,
        ]

    @classmethod
    def cluster_node(cls, tmp_path: Path) -> Self:
        """A server in cluster mode, not yet started, that has no slots."""
        bus_port = free_port()
        node = cls(tmp_path, options=["--cluster-enabled", "yes", "--cluster-port", str(bus_port)])
        node._bus_port = bus_port
        return node

    def take_every_slot(self) -> None:
        self.client.execute_command("CLUSTER", "ADDSLOTS", *range(16384))
        self._wait_for_cluster()

    def meet(self, other: "RedisServer") -> None:
        self.client.execute_command("CLUSTER", "MEET", "127.0.0.1", other.port, other._bus_port)
        self._wait_for_cluster()

    def url_of_user(self, permissions: str, database: int = 0) -> str:
        self.client.execute_command(f"ACL SETUSER sume reset on >secret {permissions}")
        return f"redis://sume:secret@127.0.0.1:{self.port}/{database}"

    def overwrite(self, record_id: str, text: bytes) -> None:
        """Damage a record's JSON, and leave the header on the line before it."""
        header = self.client.hget(KEYS[0], record_id).partition("\n")[0]
        self.client.hset(KEYS[0], record_id, f"{header}\n".encode() + text)

    def sentinel(self, tmp_path: Path, service: str, quorum: int) -> "RedisServer":
        """A Sentinel, not yet started, that watches this server and is quick to give up on it."""
        sentinel = RedisServer(tmp_path)
        settings = [
            f"port {sentinel.port}",
            "bind 127.0.0.1",
            f"sentinel monitor {service} 127.0.0.1 {self.port} {quorum}",
            f"sentinel down-after-milliseconds {service} 1000",
            f"sentinel failover-timeout {service} 3000",
        ]
        (sentinel._folder / "sentinel.conf").write_text("\n".join(settings) + "\n")
        sentinel._command = ["redis-server", "sentinel.conf", "--sentinel"]
        return sentinel

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """Connections are accepted, and nothing is answered until the block ends."""
        assert self._process
        self._process.send_signal(signal.SIGSTOP)
        os.waitpid(self._process.pid, os.WUNTRACED)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def _wait_for_cluster(self) -> None:
        give_up = time.monotonic() + START_SECONDS
        while "cluster_state:ok" not in self.client.execute_command("CLUSTER", "INFO"):
            assert time.monotonic() < give_up, "the cluster did not form"
            time.sleep(0.02)

    def _answers(self) -> bool:
        try:
            return self.client.ping()
        except redis.ConnectionError:
            return False

    def _end(self, how: signal.Signals) -> None:
        self.client.connection_pool.disconnect()
        super()._end(how)


@pytest.fixture
def redis_server(tmp_path: Path) -> Iterator[RedisServer]:
    with RedisServer(tmp_path) as server:
        yield server


@pytest.fixture(scope="session")
def lasting_redis(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("lasting")) as server:
        yield server


@pytest.fixture
def empty_redis(lasting_redis):
    """One server for many tests, since a new one takes nobody for dead in its first seconds."""
    lasting_redis.client.flushall()
    return lasting_redis
