"""A real redis-server on a free loopback port."""

import os
import shutil
import signal
import socket
import subprocess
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

from sume_transport.journals import _open
from sume_transport.journals._redis import RedisJournal
from sume_transport.journals._redis_scripts import KEYS

START_SECONDS = 20


class RedisServer:
    """Runs between `start()` and `stop()`, or as a context manager. A restart keeps the port."""

    def __init__(
        self,
        tmp_path: Path,
        password: str | None = None,
        appendonly: bool = False,
        options: Sequence[str] = (),
    ) -> None:
        _require_redis()
        self.port = free_port()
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
        self._folder = tmp_path / f"redis-{self.port}"
        self._folder.mkdir()
        self._command = [
            *("redis-server", "--bind", "127.0.0.1", "--port", str(self.port)),
            *("--save", "", "--logfile", "redis.log", "--requirepass", password or ""),
            *("--appendonly", "yes" if appendonly else "no", "--appendfsync", "always"),
            *options,
        ]
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close_journals()
        self.kill()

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
            "logfile redis.log",
            f"sentinel monitor {service} 127.0.0.1 {self.port} {quorum}",
            f"sentinel down-after-milliseconds {service} 1000",
            f"sentinel failover-timeout {service} 3000",
        ]
        (sentinel._folder / "sentinel.conf").write_text("\n".join(settings) + "\n")
        sentinel._command = ["redis-server", "sentinel.conf", "--sentinel"]
        return sentinel

    def start(self) -> None:
        """Return once the server answers."""
        self._process = subprocess.Popen(self._command, cwd=self._folder)
        give_up = time.monotonic() + START_SECONDS
        while self._process.poll() is None and time.monotonic() < give_up:
            try:
                self.client.ping()
                return
            except redis.ConnectionError:
                time.sleep(0.01)
        self.kill()
        pytest.fail(f"redis-server did not start: see {self._folder / 'redis.log'}")

    def stop(self) -> None:
        self._end(signal.SIGTERM)

    def kill(self) -> None:
        self._end(signal.SIGKILL)

    def close_journals(self) -> None:
        """Or their threads would go on dialling a port that is no longer this server's."""
        for place, journal in list(_open._journals.items()):
            if isinstance(journal, RedisJournal) and f":{self.port}" in str(place):
                journal.close()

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

    def _end(self, how: signal.Signals) -> None:
        self.client.connection_pool.disconnect()
        if self._process:
            self._process.send_signal(how)
            self._process.wait()
            self._process = None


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
    yield lasting_redis
    lasting_redis.close_journals()


def _require_redis() -> None:
    if shutil.which("redis-server"):
        return
    if os.environ.get("SUME_TEST_REQUIRE_REDIS") == "1":
        pytest.fail("redis-server is not on PATH, and SUME_TEST_REQUIRE_REDIS=1 requires it")
    pytest.skip("redis-server is not on PATH: install it to run the Redis tests")


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
