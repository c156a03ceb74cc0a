"""A journal in Postgres, shared by any number of machines.

A process has two connections. One runs statements, each of which is a transaction by itself. The
other holds an advisory lock, which shows that the process is alive: see `_owners`.
"""

import hashlib
import os
import re
import selectors
import threading
import time
from collections.abc import Collection, Generator, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar
from urllib.parse import unquote

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.sql import SQL, Identifier
from psycopg.types.json import JsonLoader

from .._errors import JournalError
from .._redaction.text import MASK, printable
from ._owners import GRACE_SECONDS, POLL_SECONDS, Absence, ForkLock, Presence
from ._sql import TABLE, Dialect, SQLJournal, Statements, new_rows
from ._store import FORMAT, NO_OWNER, Swap, dump

T = TypeVar("T")

STATEMENT_SECONDS = 4.0  # after which the server cancels a statement, and says why
REPLY_SECONDS = 5.0  # after which we give up on a server that says nothing
PING_REPLY_SECONDS = 2.0
# The grace on a server that has restarted or been promoted: a ping, its reply, and a connection.
NEW_SERVER_SECONDS = 6.0

_SQL = Statements(
    Dialect(
        bytewise='COLLATE "C"',
        elements="jsonb_array_elements(CAST({} AS JSONB))",
        item="CAST(value ->> {position} AS {type})",
        among="= ANY (ARRAY({}))",
        array="json_build_array({})",
        gather="coalesce(json_agg({}), '[]')",
        nested="({})",
        unclaimed="FOR UPDATE SKIP LOCKED",
    )
)

# `expected` has the old revision of each record that has one. Such a record is never inserted, and
# its revision is compared once its row is locked. Rows are locked in the order of their ids, so
# that two batches cannot deadlock. If a reply was lost, the batch is sent again, and a row that
# already has its new revision counts as won.
_WRITE = f"""
    WITH written AS (
        {_SQL.insert}
        WHERE NOT CAST(:expected AS JSONB) ? id OR (SELECT TRUE FROM {TABLE} WHERE id = batch.id)
        ORDER BY id
        {_SQL.or_replace}
        WHERE {TABLE}.revision = CAST(:expected AS JSONB) ->> excluded.id
            OR (:resent AND {TABLE}.revision = excluded.revision)
        RETURNING id
    )
    SELECT coalesce(json_agg(id), '[]') FROM written
"""


class PostgresJournal(SQLJournal):
    def __init__(self, conninfo: str) -> None:
        self._server = _Server(conninfo)
        self._presence = _PostgresPresence(self._server)
        super().__init__(f"in Postgres at {self._server.address}", _SQL)

    def __repr__(self) -> str:
        return f"<PostgresJournal {self._server.address}>"

    def owner(self) -> str:
        return self._presence.me()

    def living(self, owners: Collection[str]) -> set[str]:
        return self._presence.living(owners)

    def close(self) -> None:
        self._presence.close()
        self._server.disconnect()

    def at_exit(self) -> None:
        self._server.disconnect()

    def create_nothing(self) -> None:
        self._server.may_make_tables = False

    def _query(self, statement: str, **parameters: str | float) -> list[Any]:
        return self._server.query(statement, **parameters)

    def _write(self, swaps: Sequence[Swap]) -> set[str]:
        expected = dump({old.id: old.revision for old, _ in swaps if old})
        rows = new_rows(new for _, new in swaps)
        [ids] = self._server.query(_WRITE, rows=rows, expected=expected)
        return set(ids)


# Who is alive

# Postgres does not tell an ordinary user when it recovered from a crash or was promoted. But both
# empty an unlogged table, so each new connection notes there when this server was first used.
_STARTS = f"{TABLE}_starts"
_NOTE_START = (
    f"INSERT INTO {_STARTS} VALUES (pg_postmaster_start_time(), now()) ON CONFLICT DO NOTHING"
)

# An owner's lock is exclusive and a probe's is shared, so no probe takes another for the owner.
_ABSENCE = f"""
    SELECT (
        SELECT coalesce(json_agg(key), '[]') FROM jsonb_each_text(CAST(:locks AS JSONB))
        WHERE pg_try_advisory_xact_lock_shared(CAST(value AS BIGINT))
    ), NOT EXISTS (
        SELECT FROM {_STARTS} WHERE started = pg_postmaster_start_time()
            AND first_used < now() - make_interval(secs => :new_for)
    )
"""
_SOME_OWNERS = f"""
    SELECT coalesce(json_agg(DISTINCT owner), '[]') FROM (
        SELECT owner FROM {TABLE} WHERE unfinished AND owner <> '{NO_OWNER}' LIMIT :most
    ) AS owned
"""
# To find some owners, we read this many records for each. One that we miss gets its own grace.
_RECORDS_PER_OWNER = 10


class _PostgresPresence(Presence):
    def __init__(self, server: "_Server") -> None:
        super().__init__()
        self._server = server

    def _absence(self, owners: Collection[str]) -> Absence:
        locks = dump({owner: _lock_of(owner) for owner in owners})
        absent, is_new = self._server.query(_ABSENCE, locks=locks, new_for=NEW_SERVER_SECONDS)
        return Absence(set(absent), NEW_SERVER_SECONDS if is_new else GRACE_SECONDS)

    def _some_owners(self, limit: int) -> Collection[str]:
        [owners] = self._server.query(_SOME_OWNERS, most=limit * _RECORDS_PER_OWNER)
        return list(owners)[:limit]

    def _new_beacon(self, name: str) -> "_LockBeacon":
        return _LockBeacon(self._server, _lock_of(name))

    def _cannot_appear(self, problem: str) -> JournalError:
        return self._server.refusal(f"a second connection failed: {problem}", _TOO_MANY)


class _LockBeacon:
    """A connection that holds an advisory lock for as long as its session lasts."""

    failures: tuple[type[Exception], ...] = (psycopg.Error, OSError)

    def __init__(self, server: "_Server", lock: int) -> None:
        self._server = server
        self._lock = lock
        self._db: _Connection | None = None

    def connect(self) -> None:
        self._db = self._server.connect()
        self._db.reply_seconds = PING_REPLY_SECONDS

    def show(self) -> None:
        assert self._db
        self._db.apply(_SESSION)
        # The lock may be taken: for a moment by another process's probe, or by our own previous
        # session until the server sees that its connection is cut. That one shows us alive too.
        while self._db.run("SELECT pg_try_advisory_lock(:lock)", lock=self._lock) != [True]:
            time.sleep(POLL_SECONDS)

    def watch(self, seconds: float) -> bool:
        assert self._db
        with selectors.DefaultSelector() as selector:
            selector.register(self._db, selectors.EVENT_READ)
            selector.select(seconds)
        self._db.run("SELECT 1")
        return True

    def disconnect(self) -> None:
        db, self._db = self._db, None
        if db:
            db.close()

    def leave_to_parent(self) -> None:
        if self._db:
            self._db.leave_to_parent()


def _lock_of(owner: str) -> int:
    """The number of an owner's advisory lock. At 64 random bits, no other program will use it."""
    digest = hashlib.sha256(owner.encode(errors="replace")).digest()
    return int.from_bytes(digest[:8], signed=True)


# Connections

# For libpq, unless the user gives others.
_DEFAULT_OPTIONS = {
    "connect_timeout": "2",
    "target_session_attrs": "read-write",  # of several hosts, the primary
    "fallback_application_name": "sume_transport",
}
_SESSION = {
    "default_transaction_isolation": "read committed",  # which `_WRITE` relies on
    "statement_timeout": f"{STATEMENT_SECONDS}s",
    # Each statement is written for an index. A plan that was made while the table was small would
    # go on scanning it as it grew, and making a plan takes longer than running one.
    "enable_seqscan": "off",
    "enable_bitmapscan": "off",
    "plan_cache_mode": "force_generic_plan",
    "jit": "off",
    # The server frees the lock of a host that has vanished after 10 + 4 * 5 seconds.
    "tcp_keepalives_idle": "10",
    "tcp_keepalives_interval": "5",
    "tcp_keepalives_count": "4",
    "tcp_user_timeout": "30s",
}
_COMMIT_DURABLY = """
    SELECT set_config('synchronous_commit', 'on', false)
    WHERE current_setting('synchronous_commit') = 'off'
"""
_MARK = "sume_transport journal, format "  # the table's comment, with the number

_inherited: list["_Connection"] = []  # a parent's, which a forked child must never finalize


class _NoReply(psycopg.OperationalError):
    pass


class _Connection(psycopg.Connection[tuple[Any, ...]]):
    reply_seconds = REPLY_SECONDS

    def run(self, statement: str, **parameters: object) -> list[Any]:
        """The statement's one row, or an empty list. It is prepared once it has run a few times."""
        # A tracer replaces the connection's own cursor, and would make a trace of each ping.
        cursor = psycopg.Cursor(self).execute(_with_placeholders(statement), parameters)
        return list(cursor.fetchone() or ()) if cursor.rownumber is not None else []

    def apply(self, settings: dict[str, str]) -> None:
        each = "SELECT count(set_config(key, value, false)) FROM json_each_text(CAST(:all AS JSON))"
        self.run(each, all=dump(settings))

    def wait(self, gen: Generator[Any, Any, T], *args: Any, **kwargs: Any) -> T:
        """psycopg has no timeout for a reply. Since 3.3, it resumes `gen` every 0.1 s here."""
        return super().wait(_until(time.monotonic() + self.reply_seconds, gen), *args, **kwargs)

    def leave_to_parent(self) -> None:
        """Close a forked child's copy of the socket. `close` would end the parent's session."""
        _inherited.append(self)
        with suppress(psycopg.Error, OSError):
            os.close(self.fileno())


def _until(deadline: float, steps: Generator[Any, Any, T]) -> Generator[Any, Any, T]:
    try:
        wanted = next(steps)
        while True:
            ready = yield wanted
            if not ready and time.monotonic() > deadline:
                raise _NoReply("no reply in time")
            wanted = steps.send(ready)
    except StopIteration as end:
        result: T = end.value
        return result


@cache
def _with_placeholders(statement: str) -> str:
    return re.sub(r"(?<!\w):(\w+)", r"%(\1)s", statement)


class _Server:
    """Runs statements, with one resend, and raises errors that name the cause but no password."""

    def __init__(self, conninfo: str) -> None:
        self._options, self._schema = _parse(conninfo)
        self.address = _address(self._options, self._schema)
        # False once they have been found. If they vanish later, empty ones in their place would
        # have every name bought again.
        self.may_make_tables = True
        self._db: _Connection | None = None
        self._turn = threading.Lock()  # no fork waits for it, since a reply may take seconds
        self._on_fork = ForkLock(in_child=self._start_afresh)

    def query(self, statement: str, **parameters: str | float) -> list[Any]:
        """The statement's one row. It may use `:resent`, which is true on the second try."""
        with self._turn:
            for resent in (False, True):
                try:
                    return (self._db or self._open()).run(statement, resent=resent, **parameters)
                except psycopg.Error as error:
                    refusal = self._explain(error)
                    was_cut = self._db and (self._db.broken or isinstance(error, _NoReply))
                    self._drop()
                except BaseException:  # a refusal in `_open`, or Ctrl-C with a reply unread
                    self._drop()
                    raise
                if not was_cut:
                    break
        raise refusal  # out here, so that psycopg's error is not chained to it

    def connect(self) -> _Connection:
        options: dict[str, Any] = _DEFAULT_OPTIONS | self._options | {"client_encoding": "UTF8"}
        db = _Connection.connect(autocommit=True, **options)
        db.adapters.register_loader("json", JsonLoader)  # the program may have changed the default
        return db

    def disconnect(self) -> None:
        with self._turn:
            self._drop()

    def refusal(self, problem: str, remedy: str) -> JournalError:
        problem = " ".join(self._masked(problem).split())
        return JournalError(
            f"The journal in Postgres at {self.address} cannot be used ({printable(problem)})."
            f" {remedy}"
        )

    def _open(self) -> _Connection:
        self._db = db = self.connect()
        self._refuse_shared_session(db)  # first, or our settings would reach other clients
        path = {"search_path": Identifier(self._schema).as_string(db)} if self._schema else {}
        db.apply(_SESSION | path)
        db.run(_COMMIT_DURABLY)
        self._find_or_make_tables(db)
        self.may_make_tables = False
        db.run(_NOTE_START)
        return db

    def _refuse_shared_session(self, db: _Connection) -> None:
        """A pooler in transaction mode would hand our lock to others, and keep it when we die.

        Any pooler gives its clients made-up process ids. In session mode, each of two connections
        then has a real process to itself. In transaction mode they share one, or it changes.
        """

        def process_of(connection: _Connection) -> object:
            return connection.execute("SELECT pg_backend_pid()", prepare=False).fetchall()[0][0]

        if process_of(db) == db.info.backend_pid:
            return
        with self.connect() as other:
            turns = {(process_of(db), process_of(other)) for _ in range(5)}
        if len(turns) > 1 or any(ours == others for ours, others in turns):
            raise self.refusal("it is behind a pooler in transaction mode", _POOLED)

    def _find_or_make_tables(self, db: _Connection) -> None:
        def is_missing() -> bool:
            return db.run(f"SELECT to_regclass('{TABLE}') IS NULL") == [True]

        if is_missing():
            if not self.may_make_tables:
                raise self.refusal(f"it has no table {TABLE}", _NO_TABLE)
            # Lock before the transaction starts, or it would not see another process's new tables.
            # After an error, closing the connection frees the lock.
            db.run("SELECT pg_advisory_lock(:lock)", lock=_lock_of(TABLE))
            if is_missing():
                with db.transaction():
                    self._make_tables(db)
            db.run("SELECT pg_advisory_unlock(:lock)", lock=_lock_of(TABLE))
        [comment] = db.run(f"SELECT obj_description(to_regclass('{TABLE}'), 'pg_class')")
        if comment and comment.startswith(_MARK) and comment != f"{_MARK}{FORMAT}":
            problem = f"it has format {comment.removeprefix(_MARK)}, and we read format {FORMAT}"
            raise self.refusal(problem, "Upgrade sume_transport.")

    def _make_tables(self, db: _Connection) -> None:
        # IF NOT EXISTS would need the right to create a schema, even where there is one.
        if self._schema and db.run("SELECT current_schema()") == [None]:
            db.execute(SQL("CREATE SCHEMA {}").format(Identifier(self._schema)))
        for statement in (
            *_SQL.schema,
            f"COMMENT ON TABLE {TABLE} IS '{_MARK}{FORMAT}'",
            f"DROP TABLE IF EXISTS {_STARTS}",
            f"CREATE UNLOGGED TABLE {_STARTS}"
            " (started TIMESTAMPTZ PRIMARY KEY, first_used TIMESTAMPTZ)",
            # A new journal has no owners who might still be on their way back.
            f"INSERT INTO {_STARTS} VALUES (pg_postmaster_start_time(), '-infinity')",
        ):
            db.run(statement)

    def _drop(self) -> None:
        db, self._db = self._db, None
        if db:
            db.close()

    def _start_afresh(self) -> None:
        if self._db:
            self._db.leave_to_parent()
        self._db, self._turn = None, threading.Lock()

    def _masked(self, text: str) -> str:
        for name in ("password", "sslpassword"):
            if secret := self._options.get(name):
                text = text.replace(secret, MASK)
        return text

    def _explain(self, error: psycopg.Error) -> JournalError:
        # The rest of a server's message may quote a record.
        problem = error.diag.message_primary or str(error)
        if error.sqlstate:
            remedy = _REMEDIES.get(error.sqlstate) or _REMEDIES.get(error.sqlstate[:2])
        else:
            remedy = next((fix for sign, fix in _SIGNS.items() if re.search(sign, problem)), None)
        return self.refusal(problem, remedy or _UNAVAILABLE)


# Saying why it cannot be used

_UNAVAILABLE = "Check that Postgres is up, and that this machine can reach its host and port."
_TOO_MANY = (
    "Each process needs two connections. Raise max_connections, the role's connection limit or the"
    " pooler's pool size, or run fewer processes."
)
_POOLED = (
    "Such a pooler cannot hold the lock that shows a process to be alive. Connect straight to"
    " Postgres, or to a pool in session mode."
)
_READ_ONLY = (
    "It is a replica, or is set to be read-only. Point journal= or SUME_TRANSPORT_JOURNAL at the"
    " primary, with a role that may write."
)
_LOGIN = "Check the user and the password. In a URL, percent-encode both."
_FORBIDDEN = (
    "Grant this role USAGE and CREATE on the schema, after making it if it is missing. Or if"
    f" {TABLE} and {_STARTS} exist, grant USAGE, and SELECT, INSERT, UPDATE and DELETE on both."
)
_NOT_OURS = (
    f"The table {TABLE} or {_STARTS} has been dropped or changed, or is another program's. Restore"
    " it, or name another schema with schema=."
)
_NO_TABLE = "Check the database and the schema. If the table has been dropped, restore it."
_BLOCKED = (
    f"Postgres is overloaded, or another session is holding a lock on {TABLE}. Find it in"
    " pg_stat_activity, and end its transaction."
)
_REMEDIES = {  # by SQLSTATE, or by its class
    "25006": _READ_ONLY,
    "3F000": _FORBIDDEN,
    "42501": _FORBIDDEN,
    "42P06": _FORBIDDEN,  # the schema exists, but this role may not use it
    "42704": "The journal needs Postgres 12 or later.",
    "42": _NOT_OURS,
    "53100": "Its disk is full. Free some space.",
    "53": "Postgres is short of memory or another resource. Its log says which.",
    "55P03": _BLOCKED,
    "57014": _BLOCKED,
    "XX": "Postgres reports damage or a fault of its own. See its log.",
}
_SIGNS = {  # libpq gives no SQLSTATE for a failure to connect
    r"authentication failed|no password supplied|role .* (does not exist|not permitted)": _LOGIN,
    r"database .* does not exist|no such database": "Create that database, or name another.",
    r"permission denied for database": "Grant this role CONNECT on the database.",
    r"pg_hba\.conf": "Allow this host and user in pg_hba.conf, or set the sslmode that it wants.",
    r"too many (clients|connections)|connection slots|no more connections": _TOO_MANY,
    r"read-only": _READ_ONLY,
    r"invalid \w+ value|bad value for": "Correct that option of the journal's URL.",
    r"SSL|certificate": "Check sslmode and sslrootcert against the server's TLS settings.",
}


# Reading the setting

_KEYWORD = re.compile(r"(\w+)\s*=\s*('(?:\\.|[^'\\])*'|(?:\\.|\S)*)")


def _parse(conninfo: str) -> tuple[dict[str, str], str | None]:
    """libpq's options, and the schema, which is an option of ours."""
    rest, schema = _without_schema(conninfo)
    options: dict[str, str] = {}
    is_sound = has_unknown_option = False
    try:
        options = {name: str(value) for name, value in conninfo_to_dict(rest).items()}
        is_sound = "\0" not in conninfo + (schema or "")
    except (psycopg.Error, UnicodeError) as error:  # whose text may quote part of the password
        has_unknown_option = bool(re.match("invalid (connection option|URI query)", str(error)))
    if has_unknown_option:
        raise ValueError(
            "journal has an option that Postgres does not know. Check the spelling of each, such as"
            " dbname and schema, and that any password is quoted or percent-encoded."
        )
    # An unescaped password spills into the parts that messages show.
    has_spilled = (
        re.search(r"[@=]", options.get("host", "") + options.get("dbname", ""))
        or "=" in options.get("user", "")
        or any("password=" in options[name] for name in options if "password" not in name)
        or not re.fullmatch(r"[\d,]*", options.get("port", ""))
    )
    if not is_sound or has_spilled:
        raise ValueError(
            "journal is not a valid Postgres URL or list of keywords. Write"
            " postgresql://user:password@host:5432/database?schema=name, with the password"
            " percent-encoded, and with no other options than libpq's. If it is a file, start it"
            " with ./"
        )
    return options, schema or None


def _without_schema(conninfo: str) -> tuple[str, str | None]:
    if conninfo.startswith("postgresql://"):
        if found := re.search(r"(?<=[?&])schema=([^&@]*)(&|$)", conninfo):
            rest = conninfo[: found.start()] + conninfo[found.end() :]
            return rest.rstrip("?&"), unquote(found[1])
        return conninfo, None
    for found in _KEYWORD.finditer(conninfo):
        if found[1] == "schema":
            return conninfo[: found.start()] + conninfo[found.end() :], found[2].strip("'")
    return conninfo, None


def _address(options: dict[str, str], schema: str | None) -> str:
    host = options.get("host") or options.get("hostaddr") or "the default host"
    port = f":{options['port']}" if "port" in options else ""
    details = {"database": options.get("dbname"), "schema": schema}
    named = ", ".join(f"{what} {name}" for what, name in details.items() if name)
    return printable(f"{host}{port} ({named})" if named else f"{host}{port}")
