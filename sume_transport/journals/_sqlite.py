"""A journal in a SQLite file, shared by the processes of one machine."""

import os
import sqlite3
import struct
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .._errors.kinds import JournalError
from ._fork import ForkLock
from ._owners import Owners, still_there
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
_HEADER = struct.Struct(">16xH42xi4xi")  # page_size, user_version and application_id
_NO_OWNER = "-"  # sorts before every owner's name


class SQLiteJournal:
    """One for each file in a process, as `open_journal` ensures: see `Owners`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._owners = Owners(Path(f"{path}-owners"))
        self._connection: sqlite3.Connection | None = None
        self._verified: os.stat_result | None = None  # the file that was last found sound
        # No connection may cross a fork, even unused: SQLite in the child would believe that it
        # holds the parent's file locks. Both sides reconnect on next use.
        self._lock = ForkLock(before_fork=self._disconnect, in_child=self._owners.start_afresh)

    def __repr__(self) -> str:
        return f"<SQLiteJournal {self._path}>"

    def owner(self) -> str:
        with self._database():
            return self._owners.me()

    def alive(self, owner: str) -> bool:
        with self._database():
            return self._owners.alive(owner)

    def swap(self, old: Record | None, new: Record | None) -> bool:
        subject = old or new
        assert subject is not None
        with self._database() as db, db:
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
        next_owners_oldest = "label = ? AND owner > ? ORDER BY owner, created"
        while record := self._first(next_owners_oldest, label, after):
            if record.owner is None or not self.alive(record.owner):
                return record
            after = record.owner
        return None

    def records(self) -> Iterable[Record]:
        with self._database() as db:
            return [Record.from_json(text) for (text,) in db.execute("SELECT record FROM records")]

    def _first(self, condition: str, *values: str) -> Record | None:
        with self._database() as db:
            query = f"SELECT record FROM records WHERE {condition} LIMIT 1"
            rows = db.execute(query, values).fetchall()
            return Record.from_json(rows[0][0]) if rows else None

    @contextmanager
    def _database(self) -> Iterator[sqlite3.Connection]:
        with self._lock:
            try:
                if self._verified and not still_there(self._path, self._verified):
                    self._disconnect()  # keys written to a deleted file would be lost
                    self._verified = None
                self._connection = self._connection or self._connect()
                yield self._connection
            except (sqlite3.Error, OSError, ValueError, TypeError) as error:
                raise self._refusal(f"cannot be used ({error})") from error

    def _connect(self) -> sqlite3.Connection:
        self._create_or_recognise()
        db = sqlite3.connect(
            self._path, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False
        )
        try:
            _create_schema(db)
            self._check_format(_pragma(db, "user_version"), _pragma(db, "application_id"))
            if not self._verified and _pragma(db, "quick_check(1)") != "ok":
                raise self._refusal("is corrupt")
            _use_write_ahead_log(db)
            self._verified = self._path.stat()
        except BaseException:
            db.close()
            raise
        return db

    def _create_or_recognise(self) -> None:
        """Read the header by hand: merely opening someone else's database can change it.

        Only while disconnected, since closing the file here would drop SQLite's locks on it.
        """
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with suppress(FileExistsError):
            self._path.touch(0o600, exist_ok=False)
        if not self._path.is_file():
            raise JournalError(
                f"The journal {self._path} is not a regular file. Point journal= or"
                " SUME_TRANSPORT_JOURNAL at a file, such as journal.sqlite3 in that folder."
            )
        with self._path.open("rb") as file:
            header = file.read(_HEADER.size)
        if not header:
            self._path.chmod(0o600)  # SQLite gives the -wal and -shm files the same mode
            return
        page_size, version, application_id = _HEADER.unpack(header.ljust(_HEADER.size))
        self._check_format(version, application_id)
        # SQLite would fill out a partial page with zeros, unless its log holds the rest.
        if self._path.stat().st_size % (page_size or 1) and not Path(f"{self._path}-wal").exists():
            raise self._refusal("has been cut short")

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
            f"The journal {self._path} {problem}. Repair it or move it away with any -wal and -shm"
            " files, or point journal= or SUME_TRANSPORT_JOURNAL at a file that you can write."
        )

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()


def _create_schema(db: sqlite3.Connection) -> None:
    if _pragma(db, "user_version"):
        return
    with db:
        db.execute("BEGIN IMMEDIATE")
        if not _pragma(db, "user_version"):  # unless another process was first
            for statement in _SCHEMA:
                db.execute(statement)


def _use_write_ahead_log(db: sqlite3.Connection) -> None:
    give_up = time.monotonic() + BUSY_SECONDS
    while True:
        try:
            db.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:  # this statement ignores the busy timeout
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > give_up:
                raise
            time.sleep(0.01)


def _pragma(db: sqlite3.Connection, name: str) -> object:
    return db.execute(f"PRAGMA {name}").fetchall()[0][0]
