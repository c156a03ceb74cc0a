"""A small SQLite database for what matters only while a run or a step lasts.

The journal knows which job each take has. It does not know which takes this run has used, or what
this run has spent, and the processes of one run need not even share a journal. So a run keeps those
in a temporary folder that all its processes can reach. Steps never leave their process, so they
share one such database in memory.

Calls reach it through the journal's writer, so that no event loop waits for its lock and no signal
lands in one of its transactions.
"""

import os
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from .._errors import JournalError
from ..journals._owners import ForkLock, LocalOwners
from .lifecycle import Owners
from .writer import Refusal

BUSY_SECONDS = 60.0

_TALLY = """
    INSERT INTO tallies VALUES (
        {row}.status, {row}.bought, {row}.charge, {row}.cents IS NOT NULL,
        {sign}1, {sign}ifnull({row}.cents, 0)
    ) ON CONFLICT (status, bought, charge, priced)
    DO UPDATE SET jobs = jobs + excluded.jobs, cents = cents + excluded.cents;
"""
_ADD, _SUBTRACT = _TALLY.format(row="new", sign="+"), _TALLY.format(row="old", sign="-")

_SCHEMA = f"""
-- The numbers that identical requests have drawn. See `takes`.
CREATE TABLE takes (
    entry, request, number, state, owner, caller, job_id, rank, callers_key, thread,
    files, files_digest, former_files_digest,
    PRIMARY KEY (entry, request, number)
) WITHOUT ROWID;
CREATE INDEX free_takes ON takes (entry, request, files_digest, rank, number) WHERE rank >= 0;
CREATE INDEX takes_by_job ON takes (job_id) WHERE job_id IS NOT NULL;
CREATE INDEX takes_by_key ON takes (callers_key) WHERE callers_key IS NOT NULL;
CREATE TABLE owners (name PRIMARY KEY) WITHOUT ROWID;

-- What the run has bought or been given back. See `spending`.
-- `unheard`: this run has sent the key and had no answer. The last three columns are a dry run's.
CREATE TABLE purchases (
    id PRIMARY KEY, status, bought DEFAULT 1, charge DEFAULT 'stands', cents,
    owner, unheard DEFAULT 0, name, model, reason
) WITHOUT ROWID;
CREATE INDEX waiting_purchases ON purchases (owner) WHERE status = 'waiting';
CREATE INDEX unsure_purchases ON purchases (id) WHERE charge = 'unsure';

-- Sums of the purchases, kept up to date so that a submit need not add up the whole run.
CREATE TABLE tallies (
    status, bought, charge, priced, jobs, cents, PRIMARY KEY (status, bought, charge, priced)
) WITHOUT ROWID;
CREATE TRIGGER inserted AFTER INSERT ON purchases BEGIN {_ADD} END;
CREATE TRIGGER updated AFTER UPDATE ON purchases BEGIN {_SUBTRACT} {_ADD} END;
CREATE TRIGGER deleted AFTER DELETE ON purchases BEGIN {_SUBTRACT} END;

-- What is asked only once in a run, such as a price or an input's ETag. While `answer` is null, the
-- last two columns say who is asking.
CREATE TABLE questions (subject PRIMARY KEY, answer, owner, caller) WITHOUT ROWID;
"""


class SharedAnswer(NamedTuple):
    text: str | None  # None if it is the caller's turn to ask


class Scratch:
    """With no folder, it is in memory."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        self._files = [f"{folder}/owners", f"{folder}/run.sqlite3"] if folder else []
        self._connection: sqlite3.Connection | None = None
        self._local_owners: LocalOwners | None = None
        # Set before the folder is removed on purpose, for the calls that are still under way.
        self.explain_loss: Callable[[], Exception] | None = None
        if folder:
            # No connection to a file may cross a fork. Both sides open it again on next use.
            self._local_owners = LocalOwners(folder / "owners", before_fork=self._disconnect)
        self._lock = self._local_owners.lock if self._local_owners else ForkLock()

    def create(self) -> None:
        """Make the files. Nobody else does, so that their loss is noticed."""
        assert self._folder
        (self._folder / "owners").touch()
        with self._lock:
            self._connection = _connect(self._folder / "run.sqlite3", "rwc")
            self._connection.executescript(f"PRAGMA journal_mode = WAL; BEGIN; {_SCHEMA} COMMIT;")

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """Raises a `Refusal` if the database cannot be used."""
        try:
            with self._lock, self._database() as db:
                db.execute("BEGIN IMMEDIATE")
                yield db
        except (sqlite3.Error, OSError) as error:
            reason = self.explain_loss() if self.explain_loss else self._explain(error)
            raise Refusal(reason) from error

    def owners(self) -> Owners:
        local = self._local_owners
        if local is None:
            return Owners("")
        return Owners(local.me(), lambda owner: bool(local.living([owner])))

    def turn(self, subject: str, caller: str) -> SharedAnswer | None:
        """Returns None while another call is asking."""
        with self.transaction() as db:
            owners = self.owners()
            finding = "SELECT answer, owner, caller FROM questions WHERE subject = ?"
            answer, owner, asker = db.execute(finding, [subject]).fetchone() or (None, None, None)
            if answer is None:
                if asker != caller and not owners.are_gone(owner):
                    return None
                taking = "REPLACE INTO questions VALUES (?, NULL, ?, ?)"
                db.execute(taking, (subject, owners.me, caller))
            return SharedAnswer(answer)

    def settle(self, subject: str, answer: str) -> str:
        """Returns the first answer, which is another's if this caller gave up waiting for it."""
        with self.transaction() as db:
            db.execute(
                "INSERT INTO questions (subject, answer) VALUES (?, ?)"
                " ON CONFLICT (subject) DO UPDATE SET answer = ifnull(answer, excluded.answer)",
                (subject, answer),
            )
            [[first]] = db.execute("SELECT answer FROM questions WHERE subject = ?", [subject])
            return str(first)

    def give_up_turn(self, subject: str, caller: str) -> None:
        with self.transaction() as db:
            unasked = "DELETE FROM questions WHERE subject = ? AND caller = ? AND answer IS NULL"
            db.execute(unasked, (subject, caller))

    def is_first(self, db: sqlite3.Connection, subject: str) -> bool:
        """True for the first of the run's calls that brings this subject up."""
        noting = "INSERT OR IGNORE INTO questions (subject, answer) VALUES (?, '')"
        return bool(db.execute(noting, [subject]).rowcount)

    def close(self) -> None:
        with self._lock:
            self._disconnect()
            if self._local_owners:
                self._local_owners.close()

    def _database(self) -> sqlite3.Connection:
        if self._folder:
            # A deleted file would stay usable here, while other processes lose sight of it.
            for file in self._files:
                os.stat(file)  # noqa: PTH116 (twice as quick)
            self._connection = self._connection or _connect(self._folder / "run.sqlite3", "rw")
        elif self._connection is None:
            self._connection = _connect(Path(":memory:"), "memory")
            self._connection.executescript(_SCHEMA)
        return self._connection

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()

    def _explain(self, error: Exception) -> JournalError:
        if isinstance(error, FileNotFoundError):
            return JournalError(
                f"This run's temporary files in {self._folder} have been deleted while it was under"
                " way, so nothing was sent. Keep whatever cleans that folder away from it, or set"
                " TMPDIR to another, and run the program again."
            )
        return JournalError(
            f"This run's temporary files in {self._folder} cannot be used ({error}), so nothing was"
            " sent. Check that disk, or set TMPDIR to another, and run the program again."
        )


def _connect(path: Path, mode: str) -> sqlite3.Connection:
    address = ":memory:" if mode == "memory" else f"{path.as_uri()}?mode={mode}"
    db = sqlite3.connect(
        address, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False, uri=True
    )
    db.execute("PRAGMA synchronous = OFF")  # a power cut ends the run too
    return db
