"""A journal in a SQLite file, shared by the processes of one machine."""

import sqlite3
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from . import _sqlite_statements as sql
from ._locks import ForkLock
from ._memory import MemoryJournal as MemoryJournal
from ._owners import Owners
from ._sqlite_file import connect, explain
from ._store import (
    NO_OWNER,
    PURGE_LIMIT,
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


class SQLiteJournal(RowJournal):
    """One for each file in a process, as `open_journal` ensures: see `Owners`."""

    def __init__(self, path: Path) -> None:
        super().__init__(str(path))
        self._path = path
        self._owners = Owners(path)
        self._connection: sqlite3.Connection | None = None
        self._synchronous: str | None = None  # the connection's setting, once we have made it
        self._verified = False  # the file that is open was found sound
        # No connection may cross a fork, even unused: SQLite in the child would believe that it
        # holds the parent's file locks. Both sides reconnect on next use.
        self._lock = ForkLock(before_fork=self._before_fork, in_child=self._owners.start_afresh)

    def __repr__(self) -> str:
        return f"<SQLiteJournal {self._path}>"

    def owner(self) -> str:
        with self._database():
            return self._owners.me()

    def living(self, owners: Collection[str]) -> set[str]:
        with self._database():
            return self._owners.living(owners)

    def swap_all(self, swaps: Sequence[Swap]) -> list[bool]:
        batch = dump([_encode(swap) for swap in swaps])
        # Every write survives kill -9. Only a key about to be sent must survive a power cut.
        has_claim = any(new and new.state == "sending" for _, new in swaps)
        synchronous = "FULL" if has_claim else "NORMAL"
        with self._database() as db:
            if synchronous != self._synchronous:
                db.execute(f"PRAGMA synchronous = {synchronous}")
                self._synchronous = synchronous
            db.execute(
                sql.SWAP_ALL,
                (batch, max((new.updated for _, new in swaps), default=0.0), PURGE_LIMIT),
            )
            [winners] = _query(db, sql.WINNERS)
        won = set(winners)
        return [position in won for position in range(len(swaps))]

    def close(self) -> None:
        with self._lock:
            self._disconnect()
            self._owners.start_afresh()

    def _fetch(self, ids: list[str], job_ids: list[str], orphans: list[Orphans]) -> Rows:
        labels = [question.label for question in orphans]
        with self._database() as db:
            by_id, by_job, owners = _query(
                db, sql.LOOK_UP, ids=dump(ids), jobs=dump(job_ids), labels=dump(labels)
            )
            living = self._owners.living({owner for _, owner in owners} - {NO_OWNER})
            searches = [
                (position, labels[position], owner, orphans[position].since, orphans[position].now)
                for position, owner in owners
                if owner not in living
            ]
            if not searches:
                return Rows(by_id, by_job, [])
            limit = max(orphans[position].limit for position, *_ in searches)
            [rows] = _query(db, sql.ORPHANS, searches=dump(searches), limit=limit)
            return Rows(by_id, by_job, rows)

    def _fetch_all(self) -> Iterator[Row]:
        last_id = b""
        while last_id is not None:
            with self._database() as db:  # for a page at a time, so that the writer gets its turns
                [(page, last_id)] = db.execute(sql.PAGE, (last_id,))
            yield from load(page)

    @contextmanager
    def _database(self) -> Iterator[sqlite3.Connection]:
        with self._lock:
            try:
                if self._owners.journal_was_replaced():
                    self._disconnect()  # keys written to a deleted file would be lost
                    self._verified = False
                yield self._connection or self._connect()
            except (sqlite3.Error, OSError) as error:
                raise explain(self._path, error) from error

    def _connect(self) -> sqlite3.Connection:
        with self._owners.keeping_locks():
            db = connect(self._path, verify=not self._verified)
        try:
            self._owners.attend()
        except BaseException:
            db.close()
            raise
        self._connection, self._synchronous, self._verified = db, None, True
        return db

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()

    def _before_fork(self) -> None:
        with suppress(OSError), self._owners.keeping_locks():
            self._disconnect()


def _query(db: sqlite3.Connection, statement: str, **parameters: str | int) -> list[Any]:
    """The JSON documents in the statement's one row."""
    [documents] = db.execute(statement, parameters)
    return [load(document) for document in documents]


def _encode(swap: Swap) -> tuple[object, ...]:
    old, new = swap
    return new.id, old and old.revision, new and _columns(new)


def _columns(record: Record) -> tuple[object, ...]:
    indexed = (record.label, record.owner or NO_OWNER, record.job_id)
    return record.revision, *indexed, record.created, finite(record.expires), record.to_json()
