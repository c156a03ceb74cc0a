"""What people ask of the journal, and what they change in it: `pending`, `jobs` and `redo`.

A listing is read on the caller's own thread, and not by the writer, so that it holds up no submit.
"""

import difflib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from typing import Any, TypeVar
from uuid import UUID

from . import _process
from ._deadline import Deadline
from ._errors import explain
from ._errors.kinds import JournalError
from ._io import BLOCKING, run_blocking
from ._keys import lifecycle
from ._keys.claims import next_key
from ._keys.identity import job_record_id
from ._keys.jobs import usd_of
from ._keys.ledger import Ledger
from ._keys.lifecycle import Cause, Event, Owners
from ._keys.writer import Query, Transaction, Writer, writer_for
from ._redaction.text import printable
from ._settings import name_text
from ._telemetry import telemetry_for
from .journals._open import Where, missing_file, open_journal
from .journals._records import JobRecord, KeyRecord, Record, State
from .journals._store import ListingJournal

T = TypeVar("T")

LONGEST_WAIT = 600.0  # seconds for the journal to take a change


@dataclass(frozen=True, slots=True)
class OpenKey:
    """A key whose submit is unanswered, or whose job has not been seen to end for good."""

    age: float  # seconds
    state: State
    operation: str | None
    route: str
    key: str
    job_id: str | None
    request_id: str | None
    machine: str
    origin: str


@dataclass(frozen=True, slots=True)
class JobEntry:
    """A job, as the journal knows it.

    Attributes:
        name: Of its operation, step or take, if it has one.
        status: As it was last seen, or None if the journal has never been told.
        usd: What Sume kept, or else its price. It is 0 for a job that failed or was canceled,
            unless Sume kept the charge, and None if the journal has no price.
        created: In seconds since the epoch.
        dropped: Whether `redo` has dropped it. It still counts in the cost.
        files: The names of the uploads that a take or a step made it from.
    """

    name: str | None
    job_id: str
    model: str | None
    status: str | None
    usd: Decimal | None
    created: float
    dropped: bool
    files: tuple[str, ...] = ()


def pending(journal: Where = None) -> list[OpenKey]:
    """List the keys whose work is unfinished, oldest first. It changes nothing.

    Args:
        journal: As for `enable`.

    Raises:
        JournalError: The journal cannot be read.
    """
    return [_open_key(key, state) for key, state in _pending_keys(journal)]


def jobs(name: str | int | UUID | None = None, journal: Where = None) -> list[JobEntry]:
    """List every job at or under a name, failed and dropped ones too. It does not ask Sume.

    Args:
        name: A replay's, a step's or an operation's, or a job's id. None lists every job.
        journal: As for `enable`.

    Returns:
        The jobs in the order of their names, and oldest first within a name.

    Raises:
        JournalError: The journal cannot be read.
    """
    return _entries(records_under(None if name is None else name_text("name", name), journal))


def redo(name: str | int | UUID, journal: Where = None) -> list[JobEntry]:
    """Drop the jobs at or under a name, so that the next run buys each once and keeps it.

    It buys nothing and cancels nothing. Another journal does not learn of it.

    Args:
        name: A replay's, a step's or an operation's, or the id of a job that has a name.
        journal: As for `enable`.

    Returns:
        The jobs that it has dropped.

    Raises:
        SumeError: The journal has no such name, or one of its submits is under way.
    """
    text = name_text("name", name)
    keys = keys_to_redo(text, journal)

    def drop(key_id: str, key_text: str, tx: Transaction) -> bool:
        key = tx.get(key_id, KeyRecord)
        if key is None or key.key != key_text:  # it has moved on already, perhaps by this entry
            return True
        if _is_under_way(key, tx.owners):
            return False
        # The record stays, and its key moves on: the old key would bring the old job back.
        facts = next_key(key, key.generation + 1)
        return _apply(tx, key, Event.REDONE, facts)

    def mark(key: KeyRecord, tx: Transaction) -> None:
        times: dict[str, Any] = {"created": key.created, "updated": tx.now, "expires": key.expires}
        record_id = job_record_id(str(key.job_id))
        job = tx.get(record_id, JobRecord) or JobRecord(
            id=record_id, job=str(key.job_id), key=key.key, name=key.name, counted=True, **times
        )
        tx.put(job.replace(dropped=True))

    for key in keys:
        if not change(journal, partial(drop, key.id, key.key), Query([key.id])):
            raise explain.redo_under_way(str(key.name))
        if key.job_id:
            change(journal, partial(mark, key), Query([job_record_id(key.job_id)]))
    dropped = {key.job_id for key in keys}
    return [entry for entry in jobs(text, journal) if entry.job_id in dropped]


def keys_to_redo(name: str, journal: Where) -> list[KeyRecord]:
    """The keys that `redo` would move on. Raises if it could not move them all."""
    records = records_under(name, journal)
    if not records:
        raise explain.no_such_name(name, nearest_names(name, journal))
    keys = [key for key in records if isinstance(key, KeyRecord) and key.state != "unused"]
    owners = _owners(journal, keys)
    for key in keys:
        if key.name is None:
            raise explain.redo_unnamed(name)
        if _is_under_way(key, owners):
            raise explain.redo_under_way(key.name)
    return keys


def forget(key: str, journal: Where = None) -> list[OpenKey]:
    """Close a key, so that no submit takes it over. Returns what was closed."""

    def close(record_id: str, tx: Transaction) -> bool:
        record = tx.get(record_id, KeyRecord)
        return record is not None and _apply(tx, record, Event.FORGOTTEN, {})

    closing = [pair for pair in _pending_keys(journal) if pair[0].key == key]
    for record, _ in closing:
        change(journal, partial(close, record.id), Query([record.id]))
    return [_open_key(record, state) for record, state in closing]


def key_of(job_id: str, journal: Where = None) -> KeyRecord | None:
    """The record of a job's key, open or closed."""
    return next((it for it in _of_job(job_id, journal) if isinstance(it, KeyRecord)), None)


def records_under(name: str | None, journal: Where) -> list[Record]:
    """The keys and jobs at or under a name, or else those of the job with that id."""
    if name is None:
        return _listed(journal, lambda store: store.records())
    shown = printable(name)
    named = _listed(journal, lambda store: store.named(shown))
    if not named and shown.rstrip("/") not in ("", shown):  # as a shell completes a folder
        named = _listed(journal, lambda store: store.named(shown.rstrip("/")))
    return named or _of_job(name, journal)


def nearest_names(name: str, journal: Where) -> list[str]:
    paths = {record.name for record in records_under(None, journal) if record.name}
    depth = name.count("/") + 1
    candidates = {"/".join(path.split("/")[:depth]) for path in paths}
    ending_so = sorted(path for path in paths if f"/{printable(name)}/" in f"/{path}/")
    return list(dict.fromkeys([*ending_so, *difflib.get_close_matches(name, candidates)]))[:3]


def change(journal: Where, apply: Callable[[Transaction], T], query: Query) -> T:
    """Block until the journal's writer has run a function, and return its result."""
    return run_blocking(ledger_of(journal).ask(apply, query))


def ledger_of(journal: Where) -> Ledger:
    """For work that is not part of any call."""
    process = _process.current()
    trace = telemetry_for(None, None).untraced(process.clock.monotonic)
    return Ledger(_writer(journal), process, Deadline(LONGEST_WAIT, process, BLOCKING), trace)


def _apply(tx: Transaction, key: KeyRecord, event: Event, facts: dict[str, object]) -> bool:
    row = lifecycle.row_for(key, Cause(event, ""), tx.owners)
    if row:
        tx.put(lifecycle.moved(key, row.to, "", tx.owners.me, tx.now, facts))
    return row is not None


def _is_under_way(key: KeyRecord, owners: Owners) -> bool:
    return lifecycle.state_of(key, owners) in (*lifecycle.IN_A_CALL, "waiting")


def _entries(records: list[Record]) -> list[JobEntry]:
    entries = {
        job.job: JobEntry(
            job.name,
            job.job,
            job.model,
            job.status,
            usd_of(job),
            job.created,
            job.dropped,
            job.files,
        )
        for job in records
        if isinstance(job, JobRecord) and job.key is not None
    }
    # A job has no record of its own if an earlier version bought it, or its reply was lost.
    for key in records:
        if isinstance(key, KeyRecord) and key.job_id and key.job_id not in entries:
            unknown = JobEntry(
                key.name, key.job_id, None, None, None, key.created, False, key.files
            )
            entries[key.job_id] = unknown
    return sorted(entries.values(), key=lambda entry: (entry.name or "", entry.created))


def _pending_keys(journal: Where) -> list[tuple[KeyRecord, State]]:
    records = _listed(journal, lambda store: store.unfinished())
    keys = sorted((it for it in records if isinstance(it, KeyRecord)), key=lambda it: it.created)
    owners = _owners(journal, keys)
    return [(key, lifecycle.state_of(key, owners)) for key in keys]


def _of_job(job_id: str, journal: Where) -> list[Record]:
    def look_up(store: ListingJournal) -> Iterable[Record]:
        found = store.look_up([job_record_id(job_id)], [job_id], [])
        records = (*found.by_id.values(), *found.by_job.get(job_id, ()))
        return (record for record in records if isinstance(record, Record))

    return _listed(journal, look_up)


def _owners(journal: Where, keys: list[KeyRecord]) -> Owners:
    names = {key.owner for key in keys if key.owner}
    if not names:
        return Owners("", ())
    return _read(journal, lambda store: Owners(store.owner(), store.living(names)))


def _listed(journal: Where, listing: Callable[[ListingJournal], Iterable[Record]]) -> list[Record]:
    process = _process.current()
    if process.journal is None and missing_file(journal):
        return []
    _writer(journal).catch_up()
    now = process.clock.now()
    return _read(journal, lambda store: [it for it in listing(store) if it.expires > now])


def _read(journal: Where, reading: Callable[[ListingJournal], T]) -> T:
    store = _writer(journal).store
    try:
        return reading(store)
    except JournalError:
        raise
    except Exception as error:  # a store of the user's own may raise anything
        raise JournalError(explain.store_failed(error)) from error


def _writer(journal: Where) -> Writer:
    return writer_for(open_journal(journal), _process.current())


def _open_key(key: KeyRecord, state: State) -> OpenKey:
    age = max(0.0, _process.current().clock.now() - key.created)
    return OpenKey(
        age,
        state,
        key.name,
        key.route,
        key.key,
        key.job_id,
        key.request_id,
        key.machine,
        key.origin,
    )
