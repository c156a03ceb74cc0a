"""Reaching Redis: its URL, one resend, and errors that name the cause but no password.

Nothing connects until it is used.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple, TypeVar
from urllib.parse import parse_qsl, unquote, urlsplit

import redis
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.exceptions import MovedError, NoPermissionError, OutOfMemoryError, ReadOnlyError
from redis.retry import Retry
from redis.sentinel import Sentinel, SentinelConnectionPool

from .._errors.kinds import JournalError
from .._redaction.text import MASK, printable
from ._locks import ForkLock
from ._redis_scripts import KEYS, REFUSED
from ._store import dump, load

T = TypeVar("T")
Send = Callable[[Sequence[tuple[Any, ...]]], list[Any]]  # sends commands, and returns their replies

TIMEOUT_SECONDS = 2.0  # to connect, and for each reply, unless the URL sets socket_timeout
SENTINEL_PORT = 26379

# Besides its own errors, redis-py lets out those of sockets, TLS set-up and host name encoding.
FAILURES = (redis.RedisError, OSError, ValueError)

_DEFAULT_OPTIONS = {"socket_timeout": TIMEOUT_SECONDS, "socket_connect_timeout": TIMEOUT_SECONDS}
# Replies then have one shape in every version of redis-py, and nothing is resent unknown to us.
_FIXED_OPTIONS = {
    "protocol": 2,
    "decode_responses": False,
    "health_check_interval": 0,
    "retry": Retry(NoBackoff(), 0),
}
_FORMS = {
    False: "redis://user:password@host:6379/0",
    True: "redis+sentinel://user:password@host:26379,host:26379/service/0",
}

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
    MovedError: _REDIRECTED,
}
# How Redis 7.0 and 7.2 word a refusal inside a script, for which redis-py has no class.
_REFUSED_IN_SCRIPT = ("The user executing the script", "ACL failure in script")


class Link:
    def __init__(self, url: str) -> None:
        self._url = url
        self._open_pool()
        # A thread that the child does not have may have been holding the pool's lock.
        self._lock = ForkLock(in_child=self._open_pool)

    def new_connection(self) -> Any:
        """A connection of the caller's own, not yet connected."""
        return new_connection(self._pool)

    def run(self, script: str, request: object) -> Any:
        """Run one of `_redis_scripts`, and return its reply. Raises `JournalError`."""
        document = dump(request).encode()
        evaluate = self._registered(script)
        return self._try_twice(lambda attempt: load(evaluate(KEYS, (document, attempt))))

    def on_one_connection(self, work: Callable[[Send], None]) -> None:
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
            with suppress(*FAILURES):
                host, port = self._pool.get_master_address()  # type: ignore[no-untyped-call]
                return host, port
        return None

    def refusal(self, problem: str, remedy: str = _UNAVAILABLE) -> JournalError:
        for password in self._passwords:
            problem = problem.replace(password, MASK)
        return JournalError(
            f"The journal in Redis at {self.address} cannot be used ({printable(problem)})."
            f" {remedy}"
        )

    def drop_idle(self) -> None:
        self._pool.disconnect(inuse_connections=False)

    def _open_pool(self) -> None:
        self._pool, self.address, self._passwords = server_at(self._url)
        self._registered = cache(redis.Redis(connection_pool=self._pool).register_script)

    def _try_twice(self, action: Callable[[str], T]) -> T:
        for attempt in ("first", "resent"):
            try:
                return action(attempt)
            except (redis.ConnectionError, redis.TimeoutError, ReadOnlyError, MovedError) as error:
                refusal = self._explain(error)
                self.drop_idle()  # whatever broke this connection has likely broken those
            except FAILURES as error:
                refusal = self._explain(error)
                break
        raise refusal  # out here, so that redis-py's error is not chained to it

    def _explain(self, error: Exception) -> JournalError:
        problem = str(error)
        if problem.startswith(REFUSED):
            reason = printable(problem.removeprefix(REFUSED))
            return JournalError(f"The journal's Redis at {self.address} {reason}")
        if problem.lower().startswith(("unknown command 'eval", "unknown command `eval")):
            remedy = "If it is a Sentinel, write redis+sentinel://host:26379/service/0."
            return self.refusal("it does not run scripts", remedy)
        if problem.startswith(_REFUSED_IN_SCRIPT):
            return self.refusal(problem, _NOT_ALLOWED)
        if problem.startswith("MOVED "):  # older versions of redis-py raise no MovedError
            return self.refusal(problem, _REDIRECTED)
        return self.refusal(problem, _REMEDIES.get(type(error), _UNAVAILABLE))


# From a URL to a pool of connections


class Server(NamedTuple):
    pool: Any
    address: str  # for messages
    passwords: list[str]  # to keep out of them


def server_at(url: str) -> Server:
    """Raises `ValueError` for a malformed URL."""
    behind_sentinels = url.partition("://")[0].endswith("+sentinel")
    try:
        server = _behind_sentinels(url) if behind_sentinels else _direct(url)
        new_connection(server.pool)  # refuses an unknown option
        return server
    except (*FAILURES, TypeError):
        pass  # the parsers' own errors quote pieces of the password, so must not be chained
    raise ValueError(
        f"journal is not a valid Redis URL. Write {_FORMS[behind_sentinels]}, with"
        " any / ? # or @ in the password percent-encoded, and only redis-py's options."
    )


def new_connection(pool: Any) -> Any:
    """A connection like the pool's but outside it, not yet connected."""
    return pool.connection_class(**pool.connection_kwargs)


def _direct(url: str) -> Server:
    options = _options(url)
    place = options.get("path") or f"{options['host']}:{options.get('port', 6379)}"
    address = f"{place} (database {options.get('db', 0)})"
    return Server(redis.ConnectionPool(**options), address, _passwords(options))


def _behind_sentinels(url: str) -> Server:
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
    address = f"{service} of the Sentinels {hosts} (database {options.get('db', 0)})"
    return Server(pool, address, _passwords(options, sentinel_options))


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


def _passwords(*options: dict[str, Any]) -> list[str]:
    return [each["password"] for each in options if each.get("password")]
