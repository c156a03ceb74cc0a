"""A real Postgres, and a real PgBouncer, each on a free loopback port."""

import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import psycopg
import pytest

from .service import Service, require

PASSWORD = "hunter2"
_REQUIRED = "SUME_TEST_REQUIRE_POSTGRES"
# Neither program will run as root.
_AS_USER = {"user": 65534, "group": 65534, "extra_groups": []} if os.getuid() == 0 else {}


class _SpeaksPostgres(Service):
    STOP = signal.SIGINT

    def __init__(self) -> None:
        # Not under pytest's folder, which only its own user may enter.
        super().__init__(Path(tempfile.mkdtemp(prefix="sume-postgres-")), **_AS_USER)
        if _AS_USER:
            os.chown(self._folder, _AS_USER["user"], _AS_USER["group"])

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        shutil.rmtree(self._folder)

    @property
    def url(self) -> str:
        return self.url_for()

    def url_for(self, user="postgres", database="postgres", password=PASSWORD) -> str:
        return f"postgresql://{user}:{password}@127.0.0.1:{self.port}/{database}"

    def sql(self, statement, parameters=None):
        """Run it as the superuser, and return its rows."""
        with psycopg.connect(self.url_for(), autocommit=True) as db:
            cursor = db.execute(statement, parameters)
            return cursor.fetchall() if cursor.description else []

    def _answers(self) -> bool:
        try:
            return bool(self.sql("SELECT 1"))
        except psycopg.OperationalError:
            return False


class PostgresServer(_SpeaksPostgres):
    """It survives its own crash. Without fsync, it would not survive the machine's."""

    KILL = signal.SIGQUIT  # which ends its sessions too, and leaves it to recover when it starts

    def __init__(self, replica_of: "PostgresServer | None" = None) -> None:
        programs = require(postgres_programs(), "Postgres", _REQUIRED)
        super().__init__()
        (self._folder / "password").write_text(PASSWORD)
        if replica_of:
            make = [programs / "pg_basebackup", "-d", replica_of.url, "-R", "-c", "fast"]
        else:
            make = [programs / "initdb", "-U", "postgres", "--pwfile", "password", "-A", "password"]
            make += ["-E", "UTF8", "--no-locale"]
        make += ["-D", "data", "--no-sync"]
        subprocess.run(make, cwd=self._folder, check=True, stdout=subprocess.DEVNULL, **_AS_USER)
        self._command = [
            *(str(programs / "postgres"), "-D", "data", "-h", "127.0.0.1", "-p", str(self.port)),
            *("-k", "", "-c", "fsync=off"),
        ]

    def cut_connections(self) -> None:
        """End every session of a journal, and return once they are gone."""
        self.sql(f"SELECT pg_terminate_backend(pid, 5000) {_SESSIONS_OF_JOURNALS}")

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """Connections are accepted, and nothing is answered until the block ends."""
        assert self._process
        pids = [
            self._process.pid,
            *(pid for [pid] in self.sql(f"SELECT pid {_SESSIONS_OF_JOURNALS}")),
        ]
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        try:
            yield
        finally:
            for pid in reversed(pids):
                os.kill(pid, signal.SIGCONT)


_SESSIONS_OF_JOURNALS = "FROM pg_stat_activity WHERE application_name = 'sume_transport'"


class PgBouncer(_SpeaksPostgres):
    def __init__(self, server: PostgresServer, mode: str, *settings: str) -> None:
        found = shutil.which("pgbouncer") or shutil.which("/usr/sbin/pgbouncer")
        program = require(found, "PgBouncer", _REQUIRED)
        super().__init__()
        lines = [
            "[databases]",
            f"* = host=127.0.0.1 port={server.port}",
            "[pgbouncer]",
            "listen_addr = 127.0.0.1",
            f"listen_port = {self.port}",
            "unix_socket_dir =",
            "auth_type = plain",
            "auth_file = users",
            f"pool_mode = {mode}",
            *settings,
        ]
        (self._folder / "users").write_text(f'"postgres" "{PASSWORD}"\n')
        (self._folder / "pgbouncer.ini").write_text("\n".join(lines) + "\n")
        self._command = [program, "pgbouncer.ini"]


class Schema:
    """A new, empty place for a journal on a server that others use too."""

    _numbers = count(1)

    def __init__(self, server: PostgresServer) -> None:
        self.server = server
        self.name = f"test_{next(self._numbers)}"
        self.url = f"{server.url}?schema={self.name}"
        self.table = f"{self.name}.sume_journal"


@pytest.fixture
def postgres_server() -> Iterator[PostgresServer]:
    with PostgresServer() as server:
        yield server


@pytest.fixture(scope="session")
def lasting_postgres():
    with PostgresServer() as server:
        yield server


@pytest.fixture
def empty_postgres(lasting_postgres):
    """One server for many tests, since a new one takes a second or two to make."""
    return Schema(lasting_postgres)


def postgres_programs() -> Path | None:
    """The folder of the server's programs, which Debian keeps off the PATH."""
    if on_path := shutil.which("initdb"):
        return Path(on_path).resolve().parent
    installed = Path("/usr/lib/postgresql").glob("*/bin/initdb")
    return max((path.parent for path in installed), default=None)
