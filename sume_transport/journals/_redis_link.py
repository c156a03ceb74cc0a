"""Running our scripts on Redis: one resend, and errors that name the cause but no password."""

from contextlib import suppress
from typing import Any

import redis
from redis.exceptions import NoPermissionError, OutOfMemoryError, ReadOnlyError
from redis.sentinel import SentinelConnectionPool

from .._errors.kinds import JournalError
from .._redaction.text import MASK, printable
from ._locks import ForkLock
from ._redis_scripts import REFUSED
from ._redis_url import FAILURES, new_connection, server_at
from ._store import dump, load

_UNAVAILABLE = "Check that Redis is up and accepts this user's writes."
_REMEDIES: dict[type[Exception], str] = {
    OutOfMemoryError: "Redis is full. Raise its maxmemory, or free some of it.",
    ReadOnlyError: "It is a replica. Point journal= or SUME_TRANSPORT_JOURNAL at the primary.",
}


class Link:
    def __init__(self, url: str) -> None:
        self._url = url
        self._open_pool()
        self._may_cache_scripts = True
        # A thread that the child does not have may have been holding the pool's lock.
        self._lock = ForkLock(in_child=self._open_pool)

    def new_connection(self) -> Any:
        """A connection of the caller's own, not yet connected."""
        return new_connection(self._pool)

    def run(self, script: str, request: object) -> Any:
        """Run one of `_redis_scripts`, and give its reply. Raises `JournalError`."""
        document = dump(request).encode()
        for attempt in ("first", "resent"):
            try:
                return load(self._evaluate(script, document, attempt))
            except (redis.ConnectionError, redis.TimeoutError, ReadOnlyError) as error:
                refusal = self._explain(error)
                self.drop_idle()  # whatever broke this connection has likely broken those
            except FAILURES as error:
                refusal = self._explain(error)
                break
        raise refusal  # out here, so that redis-py's error is not chained to it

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
        self._client = redis.Redis(connection_pool=self._pool)

    def _evaluate(self, script: str, document: bytes, attempt: str) -> Any:
        if self._may_cache_scripts:
            try:
                return self._client.register_script(script)(args=(document, attempt))
            except NoPermissionError:  # a user may have EVAL, and not EVALSHA or SCRIPT LOAD
                self._may_cache_scripts = False
        return self._client.eval(script, 0, document, attempt)

    def _explain(self, error: Exception) -> JournalError:
        problem = str(error)
        if problem.startswith(REFUSED):
            reason = printable(problem.removeprefix(REFUSED))
            return JournalError(f"The journal's Redis at {self.address} {reason}")
        if problem.lower().startswith(("unknown command 'eval", "unknown command `eval")):
            remedy = "If it is a Sentinel, write redis+sentinel://host:26379/service/0."
            return self.refusal("it does not run scripts", remedy)
        return self.refusal(problem, _REMEDIES.get(type(error), _UNAVAILABLE))
