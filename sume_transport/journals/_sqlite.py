"""A journal in SQLite: in a file that the processes of one machine share, or in memory.

It needs SQLite 3.31, with JSON1. Each write is a single statement that returns no rows. SQLite
then takes and frees the write lock within one call, and never holds it while we wait for the GIL.
"""

import errno
import secrets
import sqlite3
import struct
import time
import weakref
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from .._errors import JournalError
from ._migrate import upgrade_all
from ._owners import ForkLock, LocalOwners, LockFile
from ._sql import PAGE_ROWS, TABLE, Dialect, SQLJournal, Statements, new_rows
from ._store import FORMAT, NO_OWNER, CorruptRecord, Swap, dump, load, parse

APPLICATION_ID = int.from_bytes(b"SUME")
BUSY_SECONDS = 5.0  # to wait for another process's write
MIGRATION_SECONDS = 300.0  # to wait for another process's upgrade of the file
CHECKPOINT_SECONDS = 0.5  # to wait for a turn at a checkpoint, which can be left to the next writer
LOG_BYTES = 8 * 1024 * 1024  # of write-ahead log between checkpoints

_SQL = Statements(
    Dialect(
        bytewise="",
        elements="json_each({})",
        item="json_extract(value, '$[{position}]')",
        among="IN ({})",
        array="json_array({})",
        gather="json_group_array({})",
        nested="json(({}))",
        unclaimed="",
    )
)
_STALE_POSITIONS = f"""
    SELECT key FROM json_each(:expected)
    WHERE json_extract(value, '$[1]') IS NOT (
        SELECT CAST(revision AS TEXT) FROM {TABLE} WHERE id = json_extract(value, '$[0]')
    )
"""
_WRITE_UNLESS_STALE = f"{_SQL.insert} WHERE NOT EXISTS ({_STALE_POSITIONS}) {_SQL.or_replace}"
_WHICH_ARE_STALE = f"SELECT json_group_array(key) FROM ({_STALE_POSITIONS})"


class _InSQLite(SQLJournal):
    @abstractmethod
    def _database(self) -> AbstractContextManager[sqlite3.Connection]:
        """The connection, for this thread alone until the block ends."""

    def _query(self, statement: str, **parameters: str | float) -> list[Any]:
        with self._database() as db:
            row = db.execute(statement, parameters).fetchone()
        return [load(document) for document in row or ()]

    def _write(self, swaps: Sequence[Swap]) -> set[str]:
        # A statement that returns no rows cannot say which swaps it made. So it makes all or none,
        # and if none, we find the stale ones and try again without them.
        with self._database() as db:
            while swaps:
                rows = new_rows(new for _, new in swaps)
                expected = dump([(new.id, old and old.revision) for old, new in swaps])
                batch = {"rows": rows, "expected": expected}
                self._before_write(db, swaps)
                if db.execute(_WRITE_UNLESS_STALE, batch).rowcount:
                    break
                [document] = db.execute(_WHICH_ARE_STALE, batch).fetchone()
                stale = set(load(document))
                swaps = [swap for position, swap in enumerate(swaps) if position not in stale]
        return {new.id for _, new in swaps}

    def _before_write(self, db: sqlite3.Connection, swaps: Sequence[Swap]) -> None:
        pass


class MemoryJournal(_InSQLite):
    """A journal that lasts as long as its process. A forked child gets a copy."""

    def __init__(self) -> None:
        super().__init__("in memory", _SQL)
        self._connection: sqlite3.Connection | None = None
        self._lineage: list[str] = []  # the processes that this one was forked from, then itself
        self._take_name()
        self._lock = ForkLock(in_child=self._take_name)

    def __repr__(self) -> str:
        return "<MemoryJournal>"

    def owner(self) -> str:
        return self._lineage[-1]

    def living(self, owners: Collection[str]) -> set[str]:
        # A child has only a copy of the records, so taking over a parent's could not be atomic.
        return set(owners).intersection(self._lineage)

    def close(self) -> None:
        """Forget every record."""
        with self._lock:
            connection, self._connection = self._connection, None
            if connection:
                connection.close()

    @contextmanager
    def _database(self) -> Iterator[sqlite3.Connection]:
        with self._lock:
            if not self._connection:
                db = _connect(":memory:")
                db.executescript(";".join(["PRAGMA temp_store = MEMORY", *_SQL.schema]))
                # Not at exit, when the writer still has use for it.
                weakref.finalize(self, db.close).atexit = False
                self._connection = db
            yield self._connection

    def _take_name(self) -> None:
        self._lineage.append(secrets.token_hex(8))


class SQLiteJournal(_InSQLite):
    """One for each file in a process, as `open_journal` ensures: see `LocalOwners`."""

    def __init__(self, path: Path) -> None:
        super().__init__(str(path), _SQL)
        self._path = path
        self._connection: sqlite3.Connection | None = None
        self._synchronous: str | None = None  # the connection's setting, once we have made it
        self._has_written = False
        # No connection may cross a fork, even unused: SQLite in the child would believe that it
        # holds the parent's file locks. Both sides reconnect on next use.
        self._owners = _JournalOwners(path, before_fork=self._disconnect_but_stay_alive)
        self._lock = self._owners.lock

    def __repr__(self) -> str:
        return f"<SQLiteJournal {self._path}>"

    def owner(self) -> str:
        with self._database():
            return self._owners.me()

    def living(self, owners: Collection[str]) -> set[str]:
        with self._database():
            return self._owners.living(owners)

    def close(self) -> None:
        with self._lock:
            self._disconnect()
            self._owners.close()

    def at_exit(self) -> None:
        """Move the log into the file, so that a copy of the file alone holds everything."""
        with self._lock:
            with suppress(JournalError, OSError):  # the log is as safe as it was
                if self._has_written and self._path.exists():
                    self._checkpoint()
            self._disconnect_but_stay_alive()

    def _before_write(self, db: sqlite3.Connection, swaps: Sequence[Swap]) -> None:
        # Every write survives kill -9. Only a key about to be sent must survive a power cut.
        has_claim = any(new.state == "sending" for _, new in swaps)
        synchronous = "FULL" if has_claim else "NORMAL"
        if synchronous != self._synchronous:
            db.execute(f"PRAGMA synchronous = {synchronous}")
            self._synchronous = synchronous
        self._has_written = True

    def _tidy(self, now: float) -> None:
        with self._database() as db:
            db.execute(_SQL.purge, {"now": now})
            with suppress(FileNotFoundError):
                if Path(f"{self._path}-wal").stat().st_size > LOG_BYTES:
                    self._checkpoint()

    def _checkpoint(self) -> None:
        """Copy the log into the file, while a second connection keeps every writer out.

        Before SQLite 3.51.3, a checkpoint that starts just as another process restarts the log can
        lose commits (https://sqlite.org/wal.html#walresetbug). Only a writer restarts the log.
        SQLite's own checkpoints are no help: the automatic ones let writers in, and the stricter
        modes do too once they have waited in vain.
        """
        with self._database() as db, closing(_connect(self._path, CHECKPOINT_SECONDS)) as guard:
            try:
                guard.execute("BEGIN IMMEDIATE")
            except sqlite3.OperationalError as error:
                if _is_busy(error):
                    return
                raise
            db.executescript("PRAGMA wal_checkpoint(PASSIVE)")

    @contextmanager
    def _database(self) -> Iterator[sqlite3.Connection]:
        with self._lock:
            try:
                if self._owners.journal_was_replaced():
                    self._disconnect()  # keys written to a deleted file would be lost
                yield self._connection or self._open()
            except (sqlite3.Error, OSError) as error:
                raise _explain(self._path, error) from error

    def _open(self) -> sqlite3.Connection:
        with self._owners.keeping_locks():
            db = _open_file(self._path)
        try:
            self._owners.take_both_locks()
        except BaseException:
            db.close()
            raise
        self._connection, self._synchronous = db, None
        return db

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()

    def _disconnect_but_stay_alive(self) -> None:
        with suppress(OSError), self._owners.keeping_locks():
            self._disconnect()


class _JournalOwners(LocalOwners):
    """Locks its byte in two files. Either lock shows life, since each can be lost for a while.

    The empty `-owners` file can be deleted. The journal itself lasts as long as its keys, but
    opening or closing a connection to it drops every lock that the process has there. The byte lies
    far beyond any that SQLite uses.
    """

    def __init__(self, journal: Path, *, before_fork: Callable[[], None]) -> None:
        self._journal = LockFile(journal)
        super().__init__(Path(f"{journal}-owners"), before_fork=before_fork)

    def take_both_locks(self) -> None:
        """Call it only once the file is known to be a journal."""
        self._show_name()
        self._journal.hold(self._name)

    def journal_was_replaced(self) -> bool:
        return self._journal.close_if_replaced()

    @contextmanager
    def keeping_locks(self) -> Iterator[None]:
        """Stay visibly alive while the block opens or closes a connection."""
        if not self._journal.is_open:
            yield
            return
        with suppress(OSError):  # which must not keep a connection from closing
            self._show_name()
        try:
            yield
        finally:
            self._journal.hold(self._name)

    def close(self) -> None:
        self._journal.close()
        super().close()

    def _is_shown(self, name: str) -> bool:
        # A lock may be handed from the first file to the second, or back, between two probes.
        return any(file.is_held(name) for file in (self._file, self._journal, self._file))


# Opening a file

_HEADER = struct.Struct(">16xH42xi4xi")  # page_size, user_version and application_id
_SETTINGS = f"""
    PRAGMA fullfsync = ON;  -- on macOS, a plain fsync stops at the drive's cache
    PRAGMA temp_store = MEMORY;
    PRAGMA wal_autocheckpoint = 0;  -- see SQLiteJournal._checkpoint
    PRAGMA journal_size_limit = {LOG_BYTES};  -- so that the log's size says when one is due
"""


def _connect(path: Path | str, timeout: float = 0.0) -> sqlite3.Connection:
    db = sqlite3.connect(path, timeout=timeout, isolation_level=None, check_same_thread=False)
    db.text_factory = bytes  # a damaged row may not be UTF-8
    return db


def _open_file(path: Path) -> sqlite3.Connection:
    """Open the journal, making or upgrading it if need be. The cost does not follow its size."""
    _create_or_recognise(path)
    db = _connect(path, BUSY_SECONDS)
    try:
        db.executescript(_SETTINGS)
        if _pragma(db, "user_version") < FORMAT:
            _create_or_upgrade(db, path)
        _check_format(path, _pragma(db, "user_version"), _pragma(db, "application_id"))
        _insist(db, "PRAGMA journal_mode = WAL", BUSY_SECONDS)  # which ignores the busy timeout
    except BaseException:
        db.close()
        raise
    return db


def _create_or_recognise(path: Path) -> None:
    """Read the header by hand: merely opening someone else's database can change it.

    Only while disconnected, since closing the file here would drop SQLite's locks on it.
    """
    with suppress(FileExistsError):  # a file in the folder's place gets a truer error below
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with suppress(FileExistsError):
        path.touch(0o600, exist_ok=False)
    if not path.is_file():
        raise JournalError(
            f"The journal {path} is not a regular file. Point journal= or"
            " SUME_TRANSPORT_JOURNAL at a file, such as journal.sqlite3 in that folder."
        )
    with path.open("rb") as file:
        header = file.read(_HEADER.size)
    if not header:
        path.chmod(0o600)  # SQLite gives the -wal and -shm files the same mode
        return
    page_size, version, application_id = _HEADER.unpack(header.ljust(_HEADER.size))
    _check_format(path, version, application_id)
    # SQLite would fill out a partial page with zeros, unless its log holds the rest.
    if path.stat().st_size % (page_size or 1) and not Path(f"{path}-wal").exists():
        raise JournalError(f"The journal {path} has been cut short. {_DAMAGED}")


def _check_format(path: Path, version: int, application_id: int) -> None:
    if application_id != APPLICATION_ID:
        raise JournalError(f"The file {path} is not a sume_transport journal. {_FOREIGN}")
    if not 1 <= version <= FORMAT:
        raise JournalError(
            f"The journal {path} has format {version}, and this version of"
            f" sume_transport reads format {FORMAT}. Upgrade sume_transport."
        )


def _create_or_upgrade(db: sqlite3.Connection, path: Path) -> None:
    """In one transaction, so that a kill at any point leaves the file as it was."""
    has_records = _pragma(db, "user_version") > 0
    _insist(db, "BEGIN IMMEDIATE", MIGRATION_SECONDS if has_records else BUSY_SECONDS)
    with db:
        version = _pragma(db, "user_version")
        if version >= FORMAT:  # another process was first
            return
        if version and _pragma(db, "quick_check(1)") != b"ok":
            raise JournalError(f"The journal {path} is corrupt. {_DAMAGED}")
        for statement in _SQL.schema:
            db.execute(statement)
        if version:
            _upgrade_format_1(db)
        db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
        db.execute(f"PRAGMA user_version = {FORMAT}")


def _upgrade_format_1(db: sqlite3.Connection) -> None:
    """Move the table `records` to the new one. An older process then fails at its next use."""

    sound, corrupt = [], []
    for rowid, *row in _format_1_rows(db):
        try:
            sound.append(parse(row))
        except CorruptRecord:
            corrupt.append((rowid,))
    # A corrupt row keeps its id. If it were dropped, its name would be free to buy a second job.
    db.executemany(
        f"""
        INSERT OR IGNORE INTO {TABLE} (id, revision, owner, unfinished, expires, record)
        SELECT id, revision, '{NO_OWNER}', TRUE, expires, record FROM records WHERE rowid = ?
        """,
        corrupt,
    )
    upgraded = list(upgrade_all(sound))
    for start in range(0, len(upgraded), PAGE_ROWS):
        page = new_rows(upgraded[start : start + PAGE_ROWS])
        db.execute(f"{_SQL.insert} WHERE TRUE {_SQL.or_replace}", {"rows": page})
    db.execute("DROP TABLE records")


def _format_1_rows(db: sqlite3.Connection) -> Iterator[list[Any]]:
    page = f"""
        SELECT json_group_array(json_array(
            rowid, CAST(id AS TEXT), CAST(revision AS TEXT), CAST(record AS TEXT)
        )), max(rowid)
        FROM (SELECT rowid, * FROM records WHERE rowid > ? ORDER BY rowid LIMIT {PAGE_ROWS})
    """
    last = 0
    while last is not None:
        rows, last = db.execute(page, (last,)).fetchone()
        yield from load(rows)


def _pragma(db: sqlite3.Connection, name: str) -> Any:
    return db.execute(f"PRAGMA {name}").fetchall()[0][0]


def _is_busy(error: sqlite3.OperationalError) -> bool:
    return error.sqlite_errorcode & 0xFF == sqlite3.SQLITE_BUSY


def _insist(db: sqlite3.Connection, statement: str, seconds: float) -> None:
    """Run a statement, trying for that long while another process's lock is in its way."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            db.execute(statement)
            return
        except sqlite3.OperationalError as error:
            if not _is_busy(error) or time.monotonic() > deadline:
                raise
            time.sleep(0.01)


# Saying why a file cannot be used

# Only a damaged file may be moved away: a sound one holds keys that prevent second charges.
_DAMAGED = "Repair it or move it away with any -wal and -shm files."
_FOREIGN = (
    "If it is a damaged journal, repair it or move it away. If it is some other file, point"
    " journal= or SUME_TRANSPORT_JOURNAL elsewhere."
)
_LOCKED = (
    "Another process is holding its lock, and may be stopped (Ctrl-Z, a debugger, a paused"
    " container) or in an open transaction. Resume or end that process."
)
_FULL = "Its disk is full, or a quota is reached. Free some space."
_READ_ONLY = (
    "This user may not write to it or to its folder. Allow both, or point journal= or"
    " SUME_TRANSPORT_JOURNAL at a file that you can write."
)
_DISK_ERROR = "The disk refused a read or write. Check its free space, quotas and health."
_NO_DESCRIPTORS = "Too many files are open. Close some, or raise the limit (ulimit -n)."
_UNREACHABLE = (
    "Check that this process can open files in its folder, or point journal= or"
    " SUME_TRANSPORT_JOURNAL at a file that you can write."
)
_SQLITE_REMEDIES = {
    sqlite3.SQLITE_BUSY: _LOCKED,
    sqlite3.SQLITE_PROTOCOL: _LOCKED,
    sqlite3.SQLITE_FULL: _FULL,
    sqlite3.SQLITE_READONLY: _READ_ONLY,
    sqlite3.SQLITE_PERM: _READ_ONLY,
    sqlite3.SQLITE_IOERR: _DISK_ERROR,
    sqlite3.SQLITE_CANTOPEN: _UNREACHABLE,
    sqlite3.SQLITE_CORRUPT: _DAMAGED,
    sqlite3.SQLITE_NOTADB: _DAMAGED,
}
_SYSTEM_REMEDIES: dict[int | None, str] = {
    errno.ENOSPC: _FULL,
    errno.EDQUOT: _FULL,
    errno.EROFS: _READ_ONLY,
    errno.EACCES: _READ_ONLY,
    errno.EPERM: _READ_ONLY,
    errno.EIO: _DISK_ERROR,
    errno.EMFILE: _NO_DESCRIPTORS,
    errno.ENFILE: _NO_DESCRIPTORS,
}


def _explain(path: Path, error: sqlite3.Error | OSError) -> JournalError:
    """The error to raise for a failure, with the remedy that fits its cause."""
    if isinstance(error, OSError):
        remedy = _SYSTEM_REMEDIES.get(error.errno, _UNREACHABLE)
    else:
        primary_code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        remedy = _SQLITE_REMEDIES.get(primary_code, "")
    return JournalError(f"The journal {path} cannot be used ({error}). {remedy}".rstrip())
