"""Opening a journal's file: making it, recognising it, and saying why it cannot be used."""

import errno
import sqlite3
import struct
import time
from contextlib import suppress
from pathlib import Path

from .._errors.kinds import JournalError
from ._records import FORMAT
from ._sqlite_statements import APPLICATION_ID, SCHEMA, SET_UP

BUSY_SECONDS = 5.0

_HEADER = struct.Struct(">16xH42xi4xi")  # page_size, user_version and application_id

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


def connect(path: Path, *, verify: bool) -> sqlite3.Connection:
    """Open the journal, making it if need be. With `verify`, check every page of it."""
    _create_or_recognise(path)
    db = sqlite3.connect(path, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False)
    try:
        _create_schema(db)
        _check_format(path, _pragma(db, "user_version"), _pragma(db, "application_id"))
        if verify and _pragma(db, "quick_check(1)") != "ok":
            raise JournalError(f"The journal {path} is corrupt. {_DAMAGED}")
        _use_write_ahead_log(db)
        db.executescript(SET_UP)
    except BaseException:
        db.close()
        raise
    db.text_factory = bytes
    return db


def explain(path: Path, error: sqlite3.Error | OSError) -> JournalError:
    """The error to raise for a failure, with the remedy that fits its cause."""
    if isinstance(error, OSError):
        remedy = _SYSTEM_REMEDIES.get(error.errno, _UNREACHABLE)
    else:
        primary_code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        remedy = _SQLITE_REMEDIES.get(primary_code, "")
    return JournalError(f"The journal {path} cannot be used ({error}). {remedy}".rstrip())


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


def _check_format(path: Path, version: object, application_id: object) -> None:
    if application_id != APPLICATION_ID:
        raise JournalError(f"The file {path} is not a sume_transport journal. {_FOREIGN}")
    if version != FORMAT:
        raise JournalError(
            f"The journal {path} has format {version}, and this version of"
            f" sume_transport reads format {FORMAT}. Upgrade sume_transport."
        )


def _create_schema(db: sqlite3.Connection) -> None:
    if _pragma(db, "user_version"):
        return
    with db:
        db.execute("BEGIN IMMEDIATE")
        if not _pragma(db, "user_version"):  # unless another process was first
            for statement in SCHEMA:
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
