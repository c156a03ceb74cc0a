"""Which take a submit is: the count of identical requests, in one run or one entry of a step.

The nth identical request gets the job that the nth got before, so all that has to be decided here
is n. A submit draws a number, in this order of preference:

1. One that is free again, because its submit ended with no job or with a failure that is worth a
   retry. Each number hears the same events as its key, and follows the same table.
2. One that an earlier run used for files of the same names. Two products with one photo make
   identical requests, and must not swap their results when threads come in another order.
3. One that was used for other names, since a file may have moved. But not if that take's file is in
   the same folder as ours and still has the same bytes, for then ours is a new copy.
4. A new one.
"""

import hashlib
import json
import os
import sqlite3
import threading
import weakref
from collections import deque
from collections.abc import Collection, Iterable
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple
from weakref import WeakSet

from .. import _errors
from .._about import logger
from ..journals._store import KeyRecord, State
from . import lifecycle
from .identity import Files
from .lifecycle import Cause, Event, Owners
from .names import Block
from .scratch import Scratch

# A number that is not in use has a rank, and the lowest is drawn first.
NO_JOB, FAILED, CUT_SHORT, OWNER_GONE, NOT_USED = range(5)
_RANKS: dict[State, int] = {
    "unanswered": NO_JOB,
    "interrupted": NO_JOB,
    "failed": FAILED,
    "abandoned": CUT_SHORT,
    "unused": NOT_USED,
    "refused": NOT_USED,
}


class Take(NamedTuple):
    """One number, as a row of the table `takes`."""

    entry: str
    request: str
    number: int
    state: State = "unused"
    owner: str | None = None
    caller: str = ""
    job_id: str | None = None
    rank: int | None = NOT_USED
    callers_key: str | None = None  # a key that gave way to it, and stands for it from then on
    thread: str | None = None
    files: str = "[]"  # their names, as JSON
    files_digest: str = ""
    former_files_digest: str = ""


class Drawn(NamedTuple):
    """A number that a submit holds."""

    take: Take
    before: Take

    @property
    def is_first_use(self) -> bool:
        """Whether any job that its key has comes from an earlier run."""
        return self.before.rank == NOT_USED


class Wish(NamedTuple):
    """What a submit says of itself when it draws."""

    request: str
    files: Files
    caller: str
    resumes: bool
    thread: str
    callers_key: str | None = None
    continues: int | None = None  # the number that this caller had last


_COLUMNS = ", ".join(Take._fields)
_SAVE = f"INSERT OR REPLACE INTO takes VALUES ({', '.join('?' for _ in Take._fields)})"


class Count:
    """The numbers of one run, or of one entry of a step."""

    def __init__(
        self, scratch: Scratch, entry: str = "", finished: deque[str] | None = None
    ) -> None:
        """`finished` are other entries in the same database, whose rows may be cleared away."""
        self.scratch = scratch
        self.entry = entry
        self._finished = finished

    def knows(self, request: str) -> bool:
        with self.scratch.transaction() as db:
            return self._first(db, request, "1") is not None

    def learn(self, request: str, keys: Iterable[KeyRecord]) -> None:
        """Note the files that earlier runs made a request's takes from."""
        takes = [
            Take(
                self.entry,
                request,
                key.take or 0,
                files=json.dumps(key.files),
                files_digest=key.files_digest,
                former_files_digest=key.former_files_digest,
            )
            for key in keys
        ]
        with self.scratch.transaction() as db:
            db.executemany(_SAVE.replace("REPLACE", "IGNORE"), takes)

    def draw(self, wish: Wish) -> Drawn | Take | None:
        """Returns None if another call is sending the number that the caller's key stands for.

        Returns a bare `Take` if the wait for that take's job was cut short, and the submit has not
        said whether it is a retry.
        """
        with self.scratch.transaction() as db:
            while self._finished:
                db.execute("DELETE FROM takes WHERE entry = ?", [self._finished.popleft()])
            owners = self.scratch.owners()
            db.execute("INSERT OR IGNORE INTO owners VALUES (?)", [owners.me])
            last = self._first(db, wish.request, "1 ORDER BY number DESC")
            before = self._choose(db, wish, owners) if last else None
            before = before or Take(self.entry, wish.request, last.number + 1 if last else 0)
            if before.rank == CUT_SHORT and not (wish.resumes or self._is_own(before, wish)):
                return before
            cause = Cause(Event.CLAIMED, wish.caller, by_name=True)
            take = _after(before, cause, owners)
            if take is None:
                return None
            take = _with_files(take, wish.files)
            take = take._replace(callers_key=wish.callers_key, thread=wish.thread)
            db.execute(_SAVE, take)
            if last and not self.entry:
                self._warn_if_shared(db, take)
            return Drawn(take, before)

    def report(self, drawn: Drawn, cause: Cause, job_id: str | None = None) -> None:
        """Apply what has happened to the submit that drew a number."""
        number = drawn.take.number
        cause = cause._replace(took_back=drawn.take.state == "resuming")
        with self.scratch.transaction() as db:
            take = self._first(db, drawn.take.request, "number = ?", number)
            after = take and _after(take, cause, self.scratch.owners(), drawn.before)
            if after:
                db.execute(_SAVE, after._replace(job_id=job_id or after.job_id))

    def retire(self, drawn: Drawn, adopter: str) -> None:
        """Nobody is to draw this number again, for a step has adopted its take."""
        with self.scratch.transaction() as db:
            db.execute(_SAVE, _retired(drawn.take, adopter))

    def adopt(self, request: str, files: Files, numbers: list[int], adopter: str) -> int | None:
        """Retire for a step the one of these numbers that it would draw, of those not yet used.

        A step that asks again gets the same one. Its entries may ask at once, and the journal may
        never have heard of the first answer.
        """
        with self.scratch.transaction() as db:
            take = self._first(db, request, "caller = ?", adopter)
            if take is None and not files.hashes:  # then `learn` has not made their rows
                rows = (Take(self.entry, request, each) for each in range(max(numbers) + 1))
                db.executemany(_SAVE.replace("REPLACE", "IGNORE"), rows)
            unused = f"rank >= 0 AND rank = {NOT_USED} AND number IN ({str(numbers)[1:-1]})"
            take = take or self._best(db, request, files, unused)
            if take:
                db.execute(_SAVE, _retired(take, adopter))
            return take.number if take else None

    def put_back(self, drawn: Drawn) -> None:
        with self.scratch.transaction() as db:
            db.execute(_SAVE, drawn.before)

    # Choosing

    def _choose(self, db: sqlite3.Connection, wish: Wish, owners: Owners) -> Take | None:
        request, by_key = wish.request, "callers_key = ?"
        if wish.callers_key and (bound := self._first(db, request, by_key, wish.callers_key)):
            return bound
        if wish.continues is not None:
            own = self._first(db, request, "number = ? AND caller = ?", wish.continues, wish.caller)
            if own:
                return own
        _note_deaths(db, owners)
        free = "rank >= 0" if wish.resumes else f"rank >= 0 AND rank != {OWNER_GONE}"
        return self._best(db, request, wish.files, free)

    def _best(self, db: sqlite3.Connection, request: str, files: Files, free: str) -> Take | None:
        """`free` is the condition, in SQL, on the numbers that may be drawn."""
        same_files = f"files_digest = ? AND {free} ORDER BY rank, number"
        own = self._first(db, request, same_files, files.digest, index="free_takes")
        if own or not files.hashes:
            return own
        others = self._select(db, request, f"{free} ORDER BY rank, number", index="free_takes")
        return self._borrow(db, request, files, others) if others else None

    def _borrow(
        self, db: sqlite3.Connection, request: str, files: Files, others: list[Take]
    ) -> Take | None:
        """Another name's take, for a name that has no free one of its own."""
        ours = files.digest
        past = self._select(db, request, "? IN (files_digest, former_files_digest)", ours)
        if past:
            # It has had takes, so it is no stranger's file under a new name. It may only have
            # those of the name that it has moved from, or that it is moving back to.
            former = {take.former_files_digest for take in past if take.files_digest == ours}
            others = [
                take
                for take in others
                if take.files_digest in former or take.former_files_digest == ours
            ]
        return _best_to_borrow(others, files)

    def _is_own(self, take: Take, wish: Wish) -> bool:
        by_key = wish.callers_key is not None and take.callers_key == wish.callers_key
        return by_key or take.caller == wish.caller

    def _warn_if_shared(self, db: sqlite3.Connection, take: Take) -> None:
        same_files = "number < ? AND files_digest = ? AND thread IS NOT NULL ORDER BY number DESC"
        last = self._first(db, take.request, same_files, take.number, take.files_digest)
        if last and last.thread != take.thread and self.scratch.is_first(db, "shared takes"):
            logger.warning("%s", _errors.UNORDERED_TAKES)

    def _first(
        self, db: sqlite3.Connection, request: str, where: str, *values: object, index: str = ""
    ) -> Take | None:
        takes = self._select(db, request, f"{where} LIMIT 1", *values, index=index)
        return takes[0] if takes else None

    def _select(
        self, db: sqlite3.Connection, request: str, where: str, *values: object, index: str = ""
    ) -> list[Take]:
        table = f"takes INDEXED BY {index}" if index else "takes"
        statement = f"SELECT {_COLUMNS} FROM {table} WHERE entry = ? AND request = ? AND {where}"
        return [Take(*row) for row in db.execute(statement, (self.entry, request, *values))]


class StepCounts:
    """The counts of the steps that one process has entered."""

    def __init__(self) -> None:
        self.scratch = Scratch()
        self._blocks: WeakSet[Block] = WeakSet()
        self._finished: deque[str] = deque()  # the entries that no task is inside any more

    @property
    def in_use(self) -> bool:
        return bool(self._blocks)

    def of(self, block: Block) -> Count:
        if block not in self._blocks:
            self._blocks.add(block)
            weakref.finalize(block, self._finished.append, block.id).atexit = False
        return Count(self.scratch, block.id, self._finished)


def report_job(
    scratch: Scratch,
    job_id: str,
    cause: Cause,
    entries: Collection[str] = (),
    *,
    or_any: bool = True,
) -> None:
    """Apply what has happened to a job to the numbers that have it.

    Two entries of one step may share a job, and what one hears the other has not. So the event goes
    to those of `entries`, which its caller is inside, if any of them has the job. If none has, the
    wait is taken to be outside its block, unless it may be that of a request with `step=`.
    """
    with scratch.transaction() as db:
        rows = db.execute(f"SELECT {_COLUMNS} FROM takes WHERE job_id = ?", [job_id])
        takes = [Take(*row) for row in rows]
        own = [take for take in takes if take.entry in entries]
        for take in own or (takes if or_any else ()):
            if after := _after(take, cause, scratch.owners()):
                db.execute("INSERT OR IGNORE INTO owners VALUES (?)", [scratch.owners().me])
                db.execute(_SAVE, after)


def this_thread() -> str:
    return f"{os.getpid()}.{threading.get_ident()}"


def _after(take: Take, cause: Cause, owners: Owners, before: Take | None = None) -> Take | None:
    """What the event makes of a number, or None if it changes nothing."""
    if take.rank == NOT_USED:  # its job, if it has one, is from a submit that was undone
        take = take._replace(job_id=None)
    row = lifecycle.row_for(take, cause, owners)
    if row is None:
        return None
    if row.undoes_claim and before and before.rank != NOT_USED:
        return before
    owner = owners.me if row.to in lifecycle.AFTER_DEATH else None
    return take._replace(state=row.to, owner=owner, caller=cause.caller, rank=_RANKS.get(row.to))


def _retired(take: Take, adopter: str) -> Take:
    return Take(take.entry, take.request, take.number, "closed", caller=adopter, rank=None)


def _note_deaths(db: sqlite3.Connection, owners: Owners) -> None:
    """Free the numbers of the run's processes that have died, as the table would read them."""
    for [owner] in db.execute("SELECT name FROM owners").fetchall():
        if owners.are_gone(owner):
            db.execute("DELETE FROM owners WHERE name = ?", [owner])
            for state, after in lifecycle.AFTER_DEATH.items():
                rank = OWNER_GONE if after in lifecycle.LEFT else _RANKS[after]
                freeing = "UPDATE takes SET rank = ? WHERE owner = ? AND state = ?"
                db.execute(freeing, (rank, owner, state))


def _with_files(take: Take, files: Files) -> Take:
    moved = take.files_digest not in ("", files.digest)
    former = take.files_digest if moved else take.former_files_digest
    names = json.dumps(files.names)
    return take._replace(files=names, files_digest=files.digest, former_files_digest=former)


# Files


def _best_to_borrow(takes: list[Take], ours: Files) -> Take | None:
    """Of other names' takes: one whose file has gone, if possible with a name like ours."""
    folders = {Path(name).parent for name in ours.names}
    base_names = {Path(name).name for name in ours.names}
    choices: list[tuple[bool, bool, int, Take]] = []
    for take in takes:
        theirs = [name for name in json.loads(take.files) if name not in ours.names]
        in_place = [name for name in theirs if _holds(name, ours.hashes.values())]
        all_in_place = bool(theirs) and in_place == theirs
        if all_in_place and any(Path(name).parent in folders for name in theirs):
            continue
        # A take that this run has used is free only for its own retry, whose file may be a
        # temporary one. If its job's id is known, that file must be seen to have gone, and a bare
        # name may be that of a file in any folder.
        if take.rank != NOT_USED and all_in_place:
            continue
        if take.rank in (CUT_SHORT, OWNER_GONE) and not any(map(os.path.dirname, theirs)):
            continue
        alike = any(Path(name).name in base_names for name in theirs)
        if alike and not all_in_place:
            return take
        choices.append((all_in_place, not alike, len(choices), take))
    return min(choices)[-1] if choices else None


def _holds(name: str, hashes: Collection[str]) -> bool:
    try:
        status = Path(name).stat()
        version = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        return Path(name).is_file() and _sha256(name, version) in hashes
    except (OSError, ValueError):
        return False


@lru_cache(4096)
def _sha256(name: str, _version: object) -> str:
    with Path(name).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
