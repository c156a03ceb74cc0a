"""From a URL to one of redis-py's connection pools. Nothing connects until the pool is used."""

import re
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

import redis
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.retry import Retry
from redis.sentinel import Sentinel, SentinelConnectionPool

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
