"""Reaching one Redis server: its URL, connections, one resend, and errors with no password."""

import re
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import redis
from redis.connection import parse_url

from .._errors.kinds import JournalError
from .._redaction.text import MASK, printable
from ._fork import ForkLock

TIMEOUT_SECONDS = 2.0  # to connect, and for each reply, unless the URL sets socket_timeout

# Besides its own errors, redis-py lets out those of sockets, TLS set-up and host name encoding.
FAILURES = (redis.RedisError, OSError, ValueError)

_DEFAULT_OPTIONS = {"socket_timeout": TIMEOUT_SECONDS, "socket_connect_timeout": TIMEOUT_SECONDS}
# Replies then have one shape in every version of redis-py, and no command is sent but ours.
_FIXED_OPTIONS = {"protocol": 2, "decode_responses": False, "health_check_interval": 0}


class Link:
    def __init__(self, url: str) -> None:
        if not (options := _options(url)):
            raise ValueError(
                "journal is not a valid Redis URL. Write redis://user:password@host:6379/0, with"
                " any / ? # or @ in the password percent-encoded, and only redis-py's options."
            )
        self._options = options
        self._idle: list[Any] = []
        self._lock = ForkLock(in_child=self.drop_idle)
        place = options.get("path") or f"{options['host']}:{options.get('port', 6379)}"
        self.address = f"{place} (database {options.get('db', 0)})"

    def new_connection(self) -> Any:
        """A connection of the caller's own, not yet connected."""
        return _connection(self._options)

    def evaluate(self, script: str, *arguments: str | int) -> Any:
        """Run a Lua script. Its ARGV[1] is "resent" if it may have run already, else "first"."""
        for attempt in ("first", "resent"):
            try:
                return self._call("EVAL", script, 0, attempt, *arguments)
            except (redis.ConnectionError, redis.TimeoutError) as error:
                problem = str(error)
                self.drop_idle()  # whatever broke this connection has likely broken those
            except FAILURES as error:
                problem = str(error)
                break
        raise self.refusal(problem)  # out here, so that redis-py's error is not chained to it

    def refusal(self, problem: str) -> JournalError:
        if password := self._options.get("password"):
            problem = problem.replace(password, MASK)
        return JournalError(
            f"The journal in Redis at {self.address} cannot be used ({printable(problem)})."
            " Check that Redis is up and accepts this user's writes, or point journal= or"
            " SUME_TRANSPORT_JOURNAL at one that does."
        )

    def drop_idle(self) -> None:
        with self._lock:
            while self._idle:
                self._idle.pop().disconnect()

    def _call(self, *command: str | int) -> Any:
        with self._lock:
            idle = self._idle.pop() if self._idle else None
        connection = idle or self.new_connection()
        try:
            if not idle:
                self._require_standalone(connection)
            connection.send_command(*command)
            reply = connection.read_response()
        except BaseException:
            connection.disconnect()
            raise
        with self._lock:
            self._idle.append(connection)
        return reply

    def _require_standalone(self, connection: Any) -> None:
        connection.send_command("INFO", "server")
        if re.search(rb"_mode:(cluster|sentinel)", connection.read_response()):
            raise JournalError(
                f"The journal's Redis at {self.address} is a Cluster node or a Sentinel, and"
                " neither is supported. Point journal= or SUME_TRANSPORT_JOURNAL at one server."
            )


def _options(url: str) -> dict[str, Any] | None:
    """None for a malformed URL. The parsers' own errors would quote pieces of the password."""
    try:
        parts = urlsplit(url)
        parse_qsl(parts.query, strict_parsing=True)
        given = parse_url(url)  # type: ignore[no-untyped-call]
        given.pop("max_connections", None)  # a pool's option, and common in shared URLs
        options = {**_DEFAULT_OPTIONS, **given, **_FIXED_OPTIONS}
        _connection(options)  # refuses an unknown option
    except (*FAILURES, TypeError):
        return None
    # redis-py would take the front of an unescaped password for the host, and ignore the rest.
    if parts.scheme == "unix":
        sound = bool(parts.path and not parts.netloc.rpartition("@")[2])
    else:
        sound = bool(parts.hostname and re.fullmatch(r"/?\d*/?", parts.path))
    return options if sound and not parts.fragment else None


def _connection(options: dict[str, Any]) -> Any:
    options = dict(options)
    return options.pop("connection_class", redis.Connection)(**options)
