"""A journal in Redis or Valkey, shared by any number of machines.

`_redis_scripts` describes its layout. This file has the journal, the way that processes show that
they are alive, and the migration from the layout of versions 0.1 and 0.2.
"""

import json
import math
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

from .._errors.kinds import JournalError
from . import _presence
from . import _redis_scripts as scripts
from ._migrate import upgrade_all
from ._presence import Absence, Presence
from ._records import CorruptRecord, Record
from ._redis_link import FAILURES, Link, Send
from ._store import NO_OWNER, PURGE_LIMIT, Orphans, Row, RowJournal, Rows, Swap, dump, finite

PAGE_SIZE = 500  # records that one script lists or copies, while Redis serves nobody else
FAILOVER_SECONDS = 6.0  # the grace after a promotion: a ping, and two timeouts on the old primary
CORRUPT_LIFETIME = 30 * 24 * 3600.0  # seconds; the longest that format 1 kept a record by default


class RedisJournal(RowJournal):
    def __init__(self, url: str) -> None:
        self._link = Link(url)
        self._presence = RedisPresence(self._link)
        super().__init__(f"in Redis at {self._link.address}")

    def __repr__(self) -> str:
        return f"<RedisJournal {self._link.address}>"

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
        self._link.drop_idle()

    def _fetch(self, ids: list[str], job_ids: list[str], orphans: list[Orphans]) -> Rows:
        request = {
            "ids": ids,
            "jobs": [_job_place(job_id) for job_id in job_ids],
            "orphans": [(_label_prefix(label), *bounds) for label, *bounds in orphans],
            "me": self._presence.name,
        }
        reply = self._run(scripts.LOOK_UP, request)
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
        while "unmigrated" in (reply := self._link.run(script, request)):
            self._link.on_one_connection(lambda send: _migrate(send, self._parse))
        return reply


def _encode(record: Record, lifetime: float) -> dict[str, object]:
    """It is given a lifetime, and not a time, so that our clock and the server's need not agree."""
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


# Who is alive


class RedisPresence(Presence):
    """Each process subscribes to a channel of its own."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._subscription: Subscription | None = None
        super().__init__()

    @property
    def name(self) -> str:
        """This process's name, whether or not it is shown yet."""
        return self._name

    def grace(self, server: dict[str, Any]) -> float:
        """How long to watch an absence. It shortens once the server has been in place that long."""
        if "started" not in server:
            # Without INFO, we know only that the server is at least as old as our subscription.
            self._start_keeper()
            age = self._subscription.age if self._subscription and server["sees_me"] else 0.0
            return FAILOVER_SECONDS if age < FAILOVER_SECONDS else _presence.GRACE_SECONDS
        if server.get("promoted", FAILOVER_SECONDS) < FAILOVER_SECONDS:
            return FAILOVER_SECONDS
        if server["started"] < _presence.RESTART_SECONDS:
            return _presence.RESTART_SECONDS
        return _presence.GRACE_SECONDS

    def _absence(self, owners: Collection[str]) -> Absence:
        reply = self._link.run(scripts.ABSENT, {"owners": list(owners), "me": self._name})
        return Absence(set(reply["absent"]), self.grace(reply["server"]))

    def _absence_again(self, owners: Collection[str]) -> Absence:
        self._link.follow_primary()  # the absent may have followed it before us
        return self._absence(owners)

    def _some_owners(self, limit: int) -> Collection[str]:
        return list(self._link.run(scripts.SOME_OWNERS, {"limit": limit}))

    def _new_beacon(self, name: str) -> "Subscription":
        self._subscription = Subscription(self._link, scripts.CHANNEL + name)
        return self._subscription

    def _cannot_appear(self, problem: str) -> JournalError:
        return self._link.refusal(f"subscribing to {scripts.CHANNEL}* failed: {problem}")


class Subscription:
    """The `Beacon` of a process that uses Redis."""

    failures: tuple[type[Exception], ...] = FAILURES

    def __init__(self, link: Link, channel: str) -> None:
        self._link = link
        self._connection = link.new_connection()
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
            primary = self._link.follow_primary()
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


def _migrate(send: Send, parse: Callable[[Row], Record | CorruptRecord]) -> None:
    """Move the journal of version 0.1 or 0.2, if there is one, into today's two keys.

    1. Set `sume:format` to 2. Every old script checks it first, so the old keys now stand still.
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


def _old_rows(send: Send) -> Iterable[Row]:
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


def _delete_old_keys(send: Send) -> None:
    for kind, redis_type in (("record", "hash"), ("open", "zset"), ("job", "zset")):
        for keys in _scan(send, f"sume:{kind}:*", redis_type):
            send([("DEL", key) for key in keys])
    send([("DEL", f"sume:{name}") for name in ("deadlines", "owners", "migration", "primary")])


def _scan(send: Send, pattern: str, redis_type: str) -> Iterator[list[bytes]]:
    cursor = b"0"
    while True:
        command = ("SCAN", cursor, "MATCH", pattern, "COUNT", PAGE_SIZE, "TYPE", redis_type)
        [(cursor, keys)] = send([command])
        if keys:
            yield keys
        if cursor == b"0":
            return


def _evaluate(send: Send, script: str, request: object) -> None:
    send([("EVAL", script, len(scripts.KEYS), *scripts.KEYS, dump(request).encode())])
