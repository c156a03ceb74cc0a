"""A journal in a SQLite file, shared by the processes of one machine."""

import os
import sqlite3
import struct
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from .._report.errors import JournalError
from ._owners import Owners
from ._protocol import FORMAT, Record

APPLICATION_ID = int.from_bytes(b"SUME")
BUSY_SECONDS = 5.0
PURGE_BATCH = 8  # expired records dropped for each new one

_SCHEMA = (
    """CREATE TABLE records (
        id TEXT PRIMARY KEY, revision TEXT NOT NULL, label TEXT, owner TEXT NOT NULL, job_id TEXT,
        created REAL NOT NULL, expires REAL NOT NULL, record TEXT NOT NULL
    )""",
    "CREATE INDEX by_label ON records (label, owner, created) WHERE label IS NOT NULL",
    "CREATE INDEX by_job ON records (job_id) WHERE job_id IS NOT NULL",
    "CREATE INDEX by_expiry ON records (expires)",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT}",
)
_NO_OWNER = "-"  # sorts before every owner's name

_journals: dict[Path, "SQLiteJournal"] = {}
_held_for_fork = threading.local()


def open_sqlite(path: Path) -> "SQLiteJournal":
    """This process's one journal for the file. Nothing is read or made until it is used."""
    path = Path(os.path.realpath(path))
    return _journals.setdefault(path, SQLiteJournal(path))


class SQLiteJournal:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.RLock()
        self._connection: sqlite3.Connection | None = None
        self._owners: Owners | None = None

    def owner(self) -> str:
        with self._lock:
            if self._owners and not self._path.exists():
                self._close(owners_too=True)  # keys written to a deleted file would be lost
        with self._open() as (_, owners):
            return owners.me

    def alive(self, owner: str) -> bool:
        with self._open() as (_, owners):
            return owners.alive(owner)

    def swap(self, old: Record | None, new: Record | None) -> bool:
        subject = old or new
        assert subject is not None
        with self._open() as (db, _), db:
            # Every write survives kill -9. Only a key about to be sent must survive a power cut.
            claim = new is not None and new.state == "sending"
            db.execute("PRAGMA synchronous = FULL" if claim else "PRAGMA synchronous = NORMAL")
            db.execute("BEGIN IMMEDIATE")
            row = db.execute("SELECT revision FROM records WHERE id = ?", (subject.id,)).fetchone()
            if (row and row[0]) != (old and old.revision):
                return False
            if new is None:
                db.execute("DELETE FROM records WHERE id = ?", (subject.id,))
                return True
            if old is None:
                db.execute(
                    "DELETE FROM records WHERE id IN"
                    " (SELECT id FROM records WHERE expires <= ? LIMIT ?)",
                    (new.updated, PURGE_BATCH),
                )
            indexed = (new.label, new.owner or _NO_OWNER, new.job_id, new.created, new.expires)
            db.execute(
                "REPLACE INTO records VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
                (new.id, new.revision, *indexed, new.to_json()),
            )
            return True

    def get(self, record_id: str) -> Record | None:
        return self._first("id = ?", record_id)

    def find(self, job_id: str) -> Record | None:
        return self._first("job_id = ?", job_id)

    def orphan(self, label: str) -> Record | None:
        # One lookup for each owner, however many records the living ones hold.
        after = ""
        while record := self._first("label = ? AND owner > ? ORDER BY owner, created", label, after):
            if record.owner is None or not self.alive(record.owner):
                return record
            after = record.owner
        return None

    def records(self) -> Iterable[Record]:
        with self._open() as (db, _):
            return [Record.from_json(text) for (text,) in db.execute("SELECT record FROM records")]

    def _first(self, condition: str, *values: str) -> Record | None:
        with self._open() as (db, _):
            query = f"SELECT record FROM records WHERE {condition} LIMIT 1"
            rows = db.execute(query, values).fetchall()
            return Record.from_json(rows[0][0]) if rows else None

    @contextmanager
    def _open(self) -> Iterator[tuple[sqlite3.Connection, Owners]]:
        with self._lock:
            try:
                self._connection = self._connection or self._connect()
                self._owners = self._owners or Owners(Path(f"{self._path}-owners"))
                yield self._connection, self._owners
            except (sqlite3.Error, OSError, ValueError, TypeError) as error:
                raise self._refusal(f"cannot be used ({error})") from error

    def _connect(self) -> sqlite3.Connection:
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Read the header by hand: merely opening someone else's database can change it.
        with open(self._path, "rb", opener=lambda p, f: os.open(p, f | os.O_CREAT, 0o600)) as file:
            header = file.read(72)
        if header:
            self._check_format(*struct.unpack_from(">i4xi", header.ljust(72), 60))
        else:
            self._path.chmod(0o600)
        db = sqlite3.connect(self._path, BUSY_SECONDS, isolation_level=None, check_same_thread=False)
        try:
            self._prepare(db)
        except BaseException:
            db.close()
            raise
        return db

    def _prepare(self, db: sqlite3.Connection) -> None:
        if not _pragma(db, "user_version"):
            with db:
                db.execute("BEGIN IMMEDIATE")
                if not _pragma(db, "user_version"):  # unless another process was first
                    for statement in _SCHEMA:
                        db.execute(statement)
        self._check_format(_pragma(db, "user_version"), _pragma(db, "application_id"))
        if self._owners is None and _pragma(db, "quick_check(1)") != "ok":
            raise self._refusal("is corrupt")
        give_up = time.monotonic() + BUSY_SECONDS
        while True:
            try:
                db.execute("PRAGMA journal_mode = WAL")
                return
            except sqlite3.OperationalError as error:  # this one ignores the busy timeout
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > give_up:
                    raise
                time.sleep(0.01)

    def _check_format(self, version: object, application_id: object) -> None:
        if application_id != APPLICATION_ID:
            raise self._refusal("is not a sume_transport journal, or is corrupt")
        if version != FORMAT:
            raise JournalError(
                f"The journal {self._path} has format {version}, and this version of"
                f" sume_transport reads format {FORMAT}. Upgrade sume_transport."
            )

    def _refusal(self, problem: str) -> JournalError:
        return JournalError(
            f"The journal {self._path} {problem}. Repair it or move it away, or point journal= or"
            " SUME_TRANSPORT_JOURNAL at a file that this user can write."
        )

    def _close(self, *, owners_too: bool) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None
        if self._owners and owners_too:
            self._owners.close()
            self._owners = None


# No connection may cross a fork, even unused: SQLite in the child would believe that it holds the
# parent's file locks. Both sides reconnect on next use, and the child takes a name of its own.
def _before_fork() -> None:
    _held_for_fork.journals = [journal for _, journal in sorted(_journals.items())]
    for journal in _held_for_fork.journals:
        journal._lock.acquire()
        journal._close(owners_too=False)


def _after_fork(*, in_child: bool) -> None:
    for journal in _held_for_fork.journals:
        journal._close(owners_too=in_child)
        journal._lock.release()


def _pragma(db: sqlite3.Connection, name: str) -> object:
    return db.execute(f"PRAGMA {name}").fetchall()[0][0]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _after_fork(in_child=False),
        after_in_child=lambda: _after_fork(in_child=True),
    )
