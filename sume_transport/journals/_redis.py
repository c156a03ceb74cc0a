"""A journal in Redis or Valkey, shared by any number of machines.

`_redis_scripts` has its layout, and the Lua that reads and writes it. This file has, in order, the
journal, the connection, the reading of a URL, how a process shows that it is alive (see `_owners`),
and the migration from the layout of versions 0.1 and 0.2. Nothing connects until it is used.
"""

import json
import math
import re
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar
from urllib.parse import parse_qsl, unquote, urlsplit

import redis
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.exceptions import MovedError, NoPermissionError, OutOfMemoryError, ReadOnlyError
from redis.retry import Retry
from redis.sentinel import Sentinel, SentinelConnectionPool

from .._errors import JournalError
from .._redaction.text import MASK, printable
from . import _owners
from . import _redis_scripts as scripts
from ._migrate import upgrade_all
from ._owners import Absence, ForkLock, Presence
from ._store import (
    NO_OWNER,
    PURGE_LIMIT,
    CorruptRecord,
    Orphans,
    Record,
    Row,
    RowJournal,
    Rows,
    Swap,
    dump,
    finite,
    load,
)

T = TypeVar("T")
# Sends some commands, and returns their replies.
_Send = Callable[[Sequence[tuple[Any, ...]]], list[Any]]

PAGE_SIZE = 500  # records that one script lists or copies, while Redis serves nobody else
FAILOVER_SECONDS = 6.0  # the grace after a promotion: a ping, and two timeouts on the old primary
CORRUPT_LIFETIME = 30 * 24 * 3600.0  # seconds; the longest that format 1 kept a record by default
TIMEOUT_SECONDS = 2.0  # to connect, and for each reply, unless the URL sets socket_timeout
SENTINEL_PORT = 26379

# Besides its own errors, redis-py lets out those of sockets, TLS set-up and host name encoding.
_FAILURES = (redis.RedisError, OSError, ValueError)

_DEFAULT_OPTIONS = {"socket_timeout": TIMEOUT_SECONDS, "socket_connect_timeout": TIMEOUT_SECONDS}
# With these, replies have one shape in every version of redis-py, and only we resend.
_FIXED_OPTIONS = {
    "protocol": 2,
    "decode_responses": False,
    "health_check_interval": 0,
    "retry": Retry(NoBackoff(), 0),
}
_DIRECT_FORM = "redis://user:password@host:6379/0"
_SENTINEL_FORM = "redis+sentinel://user:password@host:26379,host:26379/service/0"

_UNAVAILABLE = "Check that Redis is up and accepts this user's writes."
_NOT_ALLOWED = "Give this user the permissions that docs/deployment.md lists for Redis."
_REDIRECTED = (
    "It is one of several Cluster nodes, and redirections are not followed. Point journal= or"
    " SUME_TRANSPORT_JOURNAL at one server, at the primary of a single shard, or at Sentinels."
)
_REMEDIES: dict[type[Exception], str] = {
    OutOfMemoryError: "Redis is full. Raise its maxmemory, or free some of it.",
    ReadOnlyError: "It is a replica. Point journal= or SUME_TRANSPORT_JOURNAL at the primary.",
    NoPermissionError: _NOT_ALLOWED,
    redis.AuthenticationError: "Check the user and the password. In a URL, percent-encode both.",
    MovedError: _REDIRECTED,
}
# How Redis 7.0 and 7.2 word a refusal inside a script, for which redis-py has no class.
_REFUSED_IN_SCRIPT = ("The user executing the script", "ACL failure in script")


class RedisJournal(RowJournal):
    def __init__(self, url: str) -> None:
        self._server = _Server(url)
        self._presence = _RedisPresence(self._server)
        super().__init__(f"in Redis at {self._server.address}")

    def __repr__(self) -> str:
        return f"<RedisJournal {self._server.address}>"

    def owner(self) -> str:
        return self._presence.me()

    def living(self, owners: Collection[str]) -> set[str]:
        return self._presence.living(owners)

    def swap_all(self, swaps: Sequence[Swap]) -> list[bool]:
        encoded = [
            {"old": old.revision if old else False, "new": _encode(new, new.expires - new.updated)}
            for old, new in swaps
        ]
        reply = self._run(scripts.SWAP_ALL, {"swaps": encoded, "purge_limit": PURGE_LIMIT})
        return list(reply["won"])

    def close(self) -> None:
        self._presence.close()
        self._server.drop_idle()

    def _fetch(self, ids: list[str], job_ids: list[str], orphans: list[Orphans]) -> Rows:
        request = {
            "ids": ids,
            "jobs": [_job_place(job_id) for job_id in job_ids],
            "orphans": [(_label_prefix(label), *bounds) for label, *bounds in orphans],
            "me": self._presence.name,
        }
        reply = self._run(scripts.LOOK_UP, request)
        # These rows have an owner that is not subscribed, which may be dead or only reconnecting.
        unattended = reply["unattended"]
        gone = {NO_OWNER}
        if absent := {owner for _, owner, _ in unattended} - gone:
            grace = self._presence.grace(reply["server"])
            gone |= self._presence.confirm_dead(Absence(absent, grace))
        rows = [(position, row) for position, owner, row in unattended if owner in gone]
        return Rows(reply["by_id"], reply["by_job"], rows)

    def _fetch_all(self) -> Iterable[Row]:
        return self._list(scripts.PAGE_OF_ALL)

    def _fetch_named(self, name: str) -> Iterable[Row]:
        beneath = _name_place(f"{name}/").removesuffix('"')
        own = self._list(scripts.PAGE_OF_INDEX, _name_place(name))
        return [*own, *self._list(scripts.PAGE_OF_INDEX, beneath)]

    def _fetch_unfinished(self) -> Iterable[Row]:
        return self._list(scripts.PAGE_OF_INDEX, "unfinished")

    def _list(self, script: str, prefix: str = "") -> Iterable[Row]:
        rows: dict[str, Row] = {}  # a scan can show a record twice
        cursor = False
        while True:
            page = self._run(script, {"prefix": prefix, "cursor": cursor, "count": PAGE_SIZE})
            rows |= {row[0]: row for row in page["rows"]}
            cursor = page["cursor"]
            if not cursor:
                return rows.values()

    def _run(self, script: str, request: object) -> Any:
        """Returns a script's reply, after migrating the journal if the script asks for that."""
        while "unmigrated" in (reply := self._server.run(script, request)):
            self._server.on_one_connection(lambda send: _migrate(send, self._parse))
        return reply


def _encode(record: Record, lifetime: float) -> dict[str, object]:
    """A record as the scripts take it.

    It has a lifetime, and not a time of expiry, so that our clock and the server's need not agree.
    """
    return {
        "id": record.id,
        "revision": record.revision,
        "json": record.to_json(),
        "places": list(_places(record)),
        "lifetime": _milliseconds(lifetime),
    }


def _milliseconds(seconds: float) -> int:
    return max(0, math.ceil(finite(seconds) * 1000))


def _places(record: Record) -> Iterator[str]:
    """Where the index lists it. Text is quoted as JSON, so that none can pass for other text."""
    if record.label:
        yield f"{_label_prefix(record.label)}{record.owner or NO_OWNER}|{record.created:020.6f}"
    if record.label and record.owner:
        yield f"owner {record.owner}|"
    if record.job_id:
        yield _job_place(record.job_id)
    if record.name is not None:
        yield _name_place(record.name)
    if record.unfinished:
        yield "unfinished"


def _label_prefix(label: str) -> str:
    return f"label {json.dumps(label)} "


def _job_place(job_id: str) -> str:
    return f"job {json.dumps(job_id)}"


def _name_place(name: str) -> str:
    return f"name {json.dumps(name)}"


# The connection


class _Server:
    """Runs scripts, with one resend, and raises errors that name the cause but no password."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._open_pool()
        # A thread that the child does not have may have been holding the pool's lock.
        self._lock = ForkLock(in_child=self._open_pool)

    def new_connection(self) -> Any:
        """A connection like the pool's but outside it, not yet connected."""
        return _new_connection(self._pool)

    def run(self, script: str, request: object) -> Any:
        """Run one of `_redis_scripts`, and return its reply. Raises `JournalError`."""
        document = dump(request).encode()
        evaluate = self._registered(script)
        return self._try_twice(lambda attempt: load(evaluate(scripts.KEYS, (document, attempt))))

    def on_one_connection(self, work: Callable[[_Send], None]) -> None:
        """Do work whose commands must all reach one run of one server. Raises `JournalError`.

        The pool would replace a broken connection unseen. Here, the work starts again instead.
        """
        connection = self.new_connection()

        def send(commands: Sequence[tuple[Any, ...]]) -> list[Any]:
            connection.send_packed_command(connection.pack_commands(commands))
            return [connection.read_response() for _ in commands]

        def connect_and_work(attempt: str) -> None:
            try:
                connection.connect()
                work(send)
            finally:
                connection.disconnect()

        self._try_twice(connect_and_work)

    def follow_primary(self) -> tuple[str, int] | None:
        """Where the Sentinels say the primary is; None if there are none, or they cannot say.

        A deposed primary goes on taking writes for some seconds, and then loses them. When the
        answer changes, redis-py closes the pool's idle connections.
        """
        if isinstance(self._pool, SentinelConnectionPool):
            with suppress(*_FAILURES):
                host, port = self._pool.get_master_address()  # type: ignore[no-untyped-call]
                return host, port
        return None

    def refusal(self, problem: str, remedy: str = _UNAVAILABLE) -> JournalError:
        for password in _passwords_of(self._pool):
            problem = problem.replace(password, MASK)
        return JournalError(
            f"The journal in Redis at {self.address} cannot be used ({printable(problem)})."
            f" {remedy}"
        )

    def drop_idle(self) -> None:
        self._pool.disconnect(inuse_connections=False)

    def _open_pool(self) -> None:
        self._pool, self.address = _pool_for(self._url)
        self._registered = cache(redis.Redis(connection_pool=self._pool).register_script)

    def _try_twice(self, action: Callable[[str], T]) -> T:
        """The action is told which try this is, so that a write can recognise its own result."""
        for attempt in ("first", "resent"):
            try:
                return action(attempt)
            except (redis.ConnectionError, redis.TimeoutError, ReadOnlyError, MovedError) as error:
                refusal = self._explain(error)
                self.drop_idle()  # whatever broke this connection has likely broken those
            except _FAILURES as error:
                refusal = self._explain(error)
                break
        raise refusal  # out here, so that redis-py's error is not chained to it

    def _explain(self, error: Exception) -> JournalError:
        problem = str(error)
        if problem.startswith(scripts.REFUSED):
            reason = printable(problem.removeprefix(scripts.REFUSED))
            return JournalError(f"The journal's Redis at {self.address} {reason}")
        if problem.lower().startswith(("unknown command 'eval", "unknown command `eval")):
            remedy = "If it is a Sentinel, write redis+sentinel://host:26379/service/0."
            return self.refusal("it does not run scripts", remedy)
        if problem.startswith(_REFUSED_IN_SCRIPT):
            return self.refusal(problem, _NOT_ALLOWED)
        if problem.startswith("DB index is out of range"):
            return self.refusal(problem, "Give a lower database number at the end of the URL.")
        if problem.startswith("MOVED "):  # older versions of redis-py raise no MovedError
            return self.refusal(problem, _REDIRECTED)
        return self.refusal(problem, _REMEDIES.get(type(error), _UNAVAILABLE))


# From a URL to a pool of connections


def _pool_for(url: str) -> tuple[Any, str]:
    """Returns a pool, and its address for messages. Raises `ValueError` for a malformed URL."""
    has_sentinels = url.partition("://")[0].endswith("+sentinel")
    # The parsers' own errors quote pieces of the password, so they must not be chained to ours.
    with suppress(*_FAILURES, TypeError):
        pool, address = _behind_sentinels(url) if has_sentinels else _direct(url)
        _new_connection(pool)  # refuses an unknown option
        return pool, address
    form = _SENTINEL_FORM if has_sentinels else _DIRECT_FORM
    raise ValueError(
        f"journal is not a valid Redis URL. Write {form}, with any / ? # or @ in the password"
        " percent-encoded, and only redis-py's options."
    )


def _new_connection(pool: Any) -> Any:
    return pool.connection_class(**pool.connection_kwargs)


def _direct(url: str) -> tuple[Any, str]:
    options = _options(url)
    place = options.get("path") or f"{options['host']}:{options.get('port', 6379)}"
    return redis.ConnectionPool(**options), f"{place} (database {options.get('db', 0)})"


def _behind_sentinels(url: str) -> tuple[Any, str]:
    parts = urlsplit(url)
    userinfo, at, hosts = parts.netloc.rpartition("@")
    service, _, database = parts.path.removeprefix("/").partition("/")
    if not service or "@" in service or parts.fragment:
        raise ValueError
    options = _options(f"redis://{userinfo}{at}primary/{database}?{parts.query}")
    del options["host"]
    if parts.scheme.startswith("rediss"):
        options["ssl"] = True

    # Sentinels are reached as the primary is, but have users of their own, and no databases.
    shared = ("socket_", "ssl", "protocol", "retry")
    sentinel_options = {name: value for name, value in options.items() if name.startswith(shared)}
    sentinel_options.pop("retry_on_timeout", None)
    sentinel_options["username"] = options.pop("sentinel_username", None)
    sentinel_options["password"] = options.pop("sentinel_password", None)

    addresses = [_host_and_port(host) for host in hosts.split(",")]
    sentinels = Sentinel(addresses, sentinel_kwargs=sentinel_options)
    pool = SentinelConnectionPool(unquote(service), sentinels, **options)  # type: ignore[no-untyped-call]
    return pool, f"{service} of the Sentinels {hosts} (database {options.get('db', 0)})"


def _options(url: str) -> dict[str, Any]:
    parts = urlsplit(url)
    parse_qsl(parts.query, strict_parsing=True)
    # redis-py would take the front of an unescaped password for the host, and ignore the rest.
    if parts.scheme == "unix":
        sound = bool(parts.path and not parts.netloc.rpartition("@")[2])
    else:
        sound = bool(parts.hostname and re.fullmatch(r"/?\d*/?", parts.path))
    if not sound or parts.fragment:
        raise ValueError
    given = parse_url(url)  # type: ignore[no-untyped-call]
    given.pop("max_connections", None)  # common in shared URLs, and meant for another pool
    return {**_DEFAULT_OPTIONS, **given, **_FIXED_OPTIONS}


def _host_and_port(text: str) -> tuple[str, int]:
    parts = urlsplit(f"//{text.strip()}")
    if not parts.hostname:
        raise ValueError
    return parts.hostname, parts.port or SENTINEL_PORT


def _passwords_of(pool: Any) -> list[str]:
    options = [pool.connection_kwargs]
    if isinstance(pool, SentinelConnectionPool):
        options.append(pool.sentinel_manager.sentinel_kwargs)
    return [each["password"] for each in options if each.get("password")]


# Who is alive


class _RedisPresence(Presence):
    """Each process subscribes to a channel of its own."""

    def __init__(self, server: _Server) -> None:
        self._server = server
        self._subscription: _Subscription | None = None
        super().__init__()

    def grace(self, facts: dict[str, Any]) -> float:
        """Seconds to watch an absent owner for, by what the script's `server_facts` says.

        It is longer just after a restart or a promotion, when living owners are still reconnecting.
        """
        if "started" not in facts:
            # Without INFO, we know only that the server is at least as old as our subscription.
            self._start_keeper()
            age = self._subscription.age if self._subscription and facts["sees_me"] else 0.0
            return FAILOVER_SECONDS if age < FAILOVER_SECONDS else _owners.GRACE_SECONDS
        if facts.get("promoted", FAILOVER_SECONDS) < FAILOVER_SECONDS:
            return FAILOVER_SECONDS
        if facts["started"] < _owners.RESTART_SECONDS:
            return _owners.RESTART_SECONDS
        return _owners.GRACE_SECONDS

    def _absence(self, owners: Collection[str]) -> Absence:
        reply = self._server.run(scripts.ABSENT, {"owners": list(owners), "me": self.name})
        return Absence(set(reply["absent"]), self.grace(reply["server"]))

    def _absence_again(self, owners: Collection[str]) -> Absence:
        self._server.follow_primary()  # after a failover, they may have moved before us
        return self._absence(owners)

    def _some_owners(self, limit: int) -> Collection[str]:
        return list(self._server.run(scripts.SOME_OWNERS, {"limit": limit}))

    def _new_beacon(self, name: str) -> "_Subscription":
        self._subscription = _Subscription(self._server, scripts.CHANNEL + name)
        return self._subscription

    def _cannot_appear(self, problem: str) -> JournalError:
        return self._server.refusal(f"subscribing to {scripts.CHANNEL}* failed: {problem}")


class _Subscription:
    """The `Beacon` of a process that uses Redis."""

    failures: tuple[type[Exception], ...] = _FAILURES

    def __init__(self, server: _Server, channel: str) -> None:
        self._server = server
        self._connection = server.new_connection()
        self._channel = channel
        self._began = time.monotonic()

    @property
    def age(self) -> float:
        """Seconds since it last subscribed."""
        return time.monotonic() - self._began

    def connect(self) -> None:
        self._connection.connect()

    def show(self) -> None:
        self._began = time.monotonic()
        self._connection.send_command("SUBSCRIBE", self._channel)
        self._connection.read_response()

    def watch(self, seconds: float) -> bool:
        connection = self._connection
        if not connection.can_read(seconds):
            primary = self._server.follow_primary()
            if primary and primary != (connection.host, connection.port):
                return False
            connection.send_command("PING")
        connection.read_response()
        return True

    def disconnect(self) -> None:
        self._connection.disconnect()

    def leave_to_parent(self) -> None:
        self._connection.disconnect()  # in a child, redis-py closes without shutting down


# The migration from format 1


def _migrate(send: _Send, parse: Callable[[Row], Record | CorruptRecord]) -> None:
    """Move the journal of version 0.1 or 0.2, if there is one, into today's two keys.

    1. Set `sume:format` to 2. Every old script checks it first, so old processes stop writing.
    2. Copy the records, a page at a time, and then mark the journal as copied.
    3. Delete the old keys.
    4. Open the journal. No script serves a record before this.

    There is no lock. Whoever finds the journal unopened takes every step, and a step that is taken
    twice does no harm. Step 2 does nothing once the journal is marked, so a slow process cannot
    overwrite newer records, nor copy from keys that are half deleted.

    `send` keeps to one connection. A scan's cursor means nothing to a server that has restarted or
    taken over, and such a server may have lost pages, so the migration then starts again.
    """
    [was_used] = send([("EVAL", scripts.STOP_OLD_VERSIONS, 1, "sume:format")])
    records = _upgraded(_old_rows(send), parse) if was_used else []
    for start in range(0, len(records), PAGE_SIZE):
        _evaluate(send, scripts.COPY, {"records": records[start : start + PAGE_SIZE]})
    _evaluate(send, scripts.COPY, {"records": [], "is_last": True})
    if was_used:
        _delete_old_keys(send)
    _evaluate(send, scripts.OPEN, {})


def _old_rows(send: _Send) -> Iterable[Row]:
    """Both versions kept each record in a hash of its own, with "=" before its revision."""
    rows = {}
    for keys in _scan(send, "sume:record:*", "hash"):
        replies = send([("HMGET", key, "revision", "json") for key in keys])
        for key, (revision, text) in zip(keys, replies, strict=True):
            if revision or text:  # or else it has just expired
                parts = (key.removeprefix(b"sume:record:"), (revision or b"")[1:], text or b"")
                rows[key] = [part.decode(errors="replace") for part in parts]
    return rows.values()


def _upgraded(
    rows: Iterable[Row], parse: Callable[[Row], Record | CorruptRecord]
) -> list[dict[str, object]]:
    """A corrupt record is copied as it is. Without it, its name would look unused."""
    sound = []
    corrupt: list[dict[str, object]] = []
    for row in rows:
        record = parse(row)
        if isinstance(record, Record):
            sound.append(record)
        else:
            as_it_is = dict(zip(("id", "revision", "json"), row, strict=True))
            corrupt.append({**as_it_is, "places": [], "lifetime": _milliseconds(CORRUPT_LIFETIME)})
    now = time.time()
    return corrupt + [_encode(record, record.expires - now) for record in upgrade_all(sound)]


def _delete_old_keys(send: _Send) -> None:
    for kind, redis_type in (("record", "hash"), ("open", "zset"), ("job", "zset")):
        for keys in _scan(send, f"sume:{kind}:*", redis_type):
            send([("DEL", key) for key in keys])
    send([("DEL", f"sume:{name}") for name in ("deadlines", "owners", "migration", "primary")])


def _scan(send: _Send, pattern: str, redis_type: str) -> Iterator[list[bytes]]:
    cursor = b"0"
    while True:
        command = ("SCAN", cursor, "MATCH", pattern, "COUNT", PAGE_SIZE, "TYPE", redis_type)
        [(cursor, keys)] = send([command])
        if keys:
            yield keys
        if cursor == b"0":
            return


def _evaluate(send: _Send, script: str, request: object) -> None:
    send([("EVAL", script, len(scripts.KEYS), *scripts.KEYS, dump(request).encode())])
