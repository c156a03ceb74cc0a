"""What people ask of the journal, and what they change in it: `pending`, `jobs` and `redo`.

A listing is read on the caller's own thread, and not by the writer, so that it holds up no submit.
It may be out of date by the time that anyone acts on it, so each change looks at its key again.
"""

import difflib
import heapq
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from os.path import commonprefix
from typing import Any, NamedTuple, TypeVar
from uuid import UUID

from . import _errors, _process
from ._errors import JournalError
from ._io import BLOCKING, run_blocking
from ._keys import lifecycle
from ._keys.claims import next_key
from ._keys.identity import job_record_id
from ._keys.ledger import Ledger, record_bought, usd_of
from ._keys.lifecycle import Cause, Event, Owners
from ._keys.writer import BATCH_SIZE, Query, Transaction, Writer, writer_for
from ._process import Deadline
from ._redaction.text import printable
from ._settings import name_text
from ._sume.replies import ENDINGS, JobView
from ._telemetry import telemetry_for
from .journals._open import Where, missing_file, open_journal
from .journals._store import JobRecord, KeyRecord, ListingJournal, Record, State

T = TypeVar("T")
R = TypeVar("R", bound=Record)

LONGEST_WAIT = 600.0  # seconds for the journal to take a change
MOST_COMPARED = 500  # names that difflib is given, since it takes seconds for a large journal's
MOST_SUGGESTED = 3

_NUMBER = re.compile(r"[0-9]+")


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


class Listing(NamedTuple):
    """What the journal has at or under a name, or for one job."""

    jobs: list[JobEntry]
    keys: list[KeyRecord]

    @property
    def unanswered(self) -> list[KeyRecord]:
        """The keys that may have a job which the journal has not heard of."""
        return [key for key in self.keys if key.unfinished and not key.job_id]

    @property
    def unfinished(self) -> list[JobEntry]:
        """The jobs that may still be running. An earlier version's have no status to go by."""
        awaited = _awaited(self.keys)
        unended = (job for job in self.jobs if job.status not in ENDINGS)
        return [job for job in unended if job.status or job.job_id in awaited]

    @property
    def origins(self) -> dict[str, str]:
        """Where each job was bought, as far as the keys tell."""
        jobs_of = ((key, (key.job_id, *key.earlier_jobs)) for key in self.keys)
        return {job_id: key.origin for key, job_ids in jobs_of for job_id in job_ids if job_id}


# Open keys


def pending(journal: Where = None) -> list[OpenKey]:
    """List the keys whose work is unfinished, oldest first. It changes nothing.

    Args:
        journal: As for `enable`.

    Raises:
        JournalError: The journal cannot be read.
    """
    return [_open_key(key, state) for key, state in _pending_keys(journal)]


def forget(key: str, journal: Where = None) -> list[KeyRecord]:
    """Close a key, so that no submit takes it over. Returns what was closed."""

    def close(record_id: str, tx: Transaction) -> None:
        if record := tx.get(record_id, KeyRecord):
            _apply(tx, record, Event.FORGOTTEN, {})

    closing = [record for record, _ in _pending_keys(journal) if record.key == key]
    for record in closing:
        _change(journal, partial(close, record.id), [record.id])
    return closing


def note_job(key: KeyRecord, job: JobView, journal: Where) -> None:
    """Record the job that Sume's list shows for an unanswered key. The key stays open."""

    def note(tx: Transaction) -> None:
        stored = tx.get(key.id, KeyRecord)
        if stored and (stored.key, stored.job_id) == (key.key, None):
            record_bought(tx, tx.put(stored.replace(job_id=job.id)), job, None, None, new=True)

    _change(journal, note, [key.id, job_record_id(str(job.id))])


def _pending_keys(journal: Where) -> list[tuple[KeyRecord, State]]:
    keys = _only(KeyRecord, _listed(journal, lambda store: store.unfinished()))
    keys.sort(key=lambda key: key.created)
    owners = _owners(journal, keys)
    return [(key, lifecycle.state_of(key, owners)) for key in keys]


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


# Jobs and names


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
    return listing(None if name is None else name_text("name", name), journal).jobs


def listing(name: str | None, journal: Where) -> Listing:
    """Returns what is at or under a name, or else what the job with that id has."""
    if name is None:
        records = _listed(journal, lambda store: store.records())
        return Listing(_entries(records), _only(KeyRecord, records))
    # A shell that completes a folder of the same name adds a slash, and a paste adds spaces.
    tidied = name.strip().rstrip("/") or name
    for spelling in dict.fromkeys([name, tidied, unicodedata.normalize("NFC", tidied)]):
        if records := _named(spelling, journal):
            return _listing_of_name(records, journal)
    return _listing_of_job(name.strip(), journal)


def existing(name: str, journal: Where) -> Listing:
    """As `listing`, but a name that the journal lacks raises an error with the nearest ones."""
    found = listing(name, journal)
    if not (found.jobs or found.keys):
        nearest = [] if is_job_id(name) else _nearest_names(printable(name.strip()), journal)
        raise _errors.no_such_name(name, nearest)
    return found


def is_job_id(text: str) -> bool:
    """Whether text that is not a name in the journal looks like one of Sume's ids."""
    return bool(re.fullmatch(r"job_[\w-]+", text.strip(), re.ASCII))


def top_of(name: str) -> str:
    """The first part of a name. One that is a file's whole path keeps its leading slash."""
    return name[:1] + name[1:].partition("/")[0]


def look_up(ids: Collection[str], kind: type[R], journal: Where) -> dict[str, R]:
    """Returns the records of a kind that have these ids. Unlike a ledger's, it renews none."""
    records = _listed(journal, lambda store: _only(kind, store.look_up(ids, (), ()).by_id.values()))
    return {record.id: record for record in records}


def _named(name: str, journal: Where) -> list[Record]:
    return _listed(journal, lambda store: store.named(printable(name)))  # as claims store it


def _listing_of_name(records: list[Record], journal: Where) -> Listing:
    keys = _only(KeyRecord, records)
    # An earlier version kept a take's price under the name of its replay.
    elsewhere = {job_record_id(key.job_id) for key in keys if key.job_id}
    elsewhere -= {record.id for record in records}
    prices = look_up(elsewhere, JobRecord, journal).values() if elsewhere else ()
    return Listing(_entries([*records, *prices]), keys)


def _listing_of_job(job_id: str, journal: Where) -> Listing:
    def of_job(store: ListingJournal) -> Iterable[Record]:
        found = store.look_up([job_record_id(job_id)], [job_id], [])
        return _only(Record, [*found.by_id.values(), *found.by_job.get(job_id, ())])

    records = _listed(journal, of_job)
    entries, keys = _entries(records), _only(KeyRecord, records)
    if entries and entries[0].name and not keys:  # its key has moved on to another job
        siblings = _only(KeyRecord, _named(entries[0].name, journal))
        keys = [key for key in siblings if job_id in key.earlier_jobs]
    return Listing(entries, keys)


def _entries(records: list[Record]) -> list[JobEntry]:
    """A job that only a webhook has told of has no key, and is some other journal's."""
    keys = {key.job_id: key for key in _only(KeyRecord, records) if key.job_id}
    awaited = _awaited(keys.values())
    entries = []
    for job in _only(JobRecord, records):
        if job.key is not None:
            its = keys.pop(job.job, job)
            # An earlier version kept no status for a job that failed, and so may be refunded.
            usd = usd_of(job) if job.status or job.job in awaited else None
            facts = (job.model, job.status, usd, job.created, job.dropped, its.files)
            entries.append(JobEntry(its.name, job.job, *facts))
    for job_id, key in keys.items():  # which has no record of its own, being from that version
        entries.append(JobEntry(key.name, job_id, None, None, None, key.created, False, key.files))
    return sorted(entries, key=lambda entry: (_in_natural_order(entry.name or ""), entry.created))


def _awaited(keys: Iterable[KeyRecord]) -> set[str | None]:
    """The ids of the jobs that these keys have not seen end."""
    return {key.job_id for key in keys if key.unfinished and key.state != "failed"}


def _in_natural_order(name: str) -> str:
    """So that "take 10" follows "take 9"."""
    return _NUMBER.sub(lambda number: number[0].zfill(12), name)


def _nearest_names(name: str, journal: Where) -> list[str]:
    """Look beneath the first part of the name if that exists, which spares reading the rest."""
    paths = {record.name for record in _named(top_of(name), journal) if record.name}
    if not paths and _exists(journal):
        paths = _read(journal, lambda store: store.names()) - {name}

    # The name may lack its start, as "s03/video" does for "film/s03/video".
    parts = (f"/{path}/".partition(f"/{name}/") for path in paths)
    completed = {f"{start[1:]}/{name}" for start, found, _ in parts if start and found}

    def shared_ends(other: str) -> int:
        ends = ([name, other], [name[::-1], other[::-1]])
        return sum(len(commonprefix(pair)) for pair in ends)  # noqa: RUF071 (by character)

    depth = name.count("/") + 1
    peers = sorted({"/".join(path.split("/")[:depth]) for path in paths})
    close = difflib.get_close_matches(name, heapq.nlargest(MOST_COMPARED, peers, key=shared_ends))
    return list(dict.fromkeys([*sorted(completed), *close]))[:MOST_SUGGESTED]


# Redoing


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
    doomed = to_redo(text, journal)
    drop(doomed.keys, journal)
    dropped = {job.job_id for job in doomed.jobs}
    return [job for job in jobs(text, journal) if job.job_id in dropped]


def to_redo(name: str, journal: Where) -> Listing:
    """Returns the keys that `redo` would move on, and their jobs. Raises if it would refuse."""
    found = existing(name, journal)
    if any(job.name is None for job in found.jobs):
        raise _errors.redo_unnamed(name)
    keys = [key for key in found.keys if key.state not in ("unused", "refused")]
    # An old job's id must not drop the job that has since replaced it.
    keys = [key for key in keys if name.strip() not in set(key.earlier_jobs) - {key.job_id}]
    owners = _owners(journal, keys)
    for key in keys:
        if _is_under_way(key, owners):
            raise _errors.redo_under_way(str(key.name))
    job_ids = {key.job_id for key in keys}
    return Listing([job for job in found.jobs if job.job_id in job_ids], keys)


def drop(keys: Sequence[KeyRecord], journal: Where) -> None:
    """Move these keys on. Raises at the first batch in which a submit has begun meanwhile."""

    def drop_all(batch: Sequence[KeyRecord], tx: Transaction) -> list[KeyRecord]:
        return [key for key in batch if not _drop(tx, key)]

    for start in range(0, len(keys), BATCH_SIZE):
        batch = keys[start : start + BATCH_SIZE]
        ids = [key.id for key in batch] + [job_record_id(key.job_id) for key in batch if key.job_id]
        if refused := _change(journal, partial(drop_all, batch), ids):
            raise _errors.redo_under_way(str(refused[0].name))


def _drop(tx: Transaction, listed: KeyRecord) -> bool:
    """Returns False if the key is in use. After a lost race, a second run mends either write."""
    key = tx.get(listed.id, KeyRecord)
    if key is None:
        return True
    has_moved_on = key.key != listed.key
    if not (has_moved_on or _is_under_way(key, tx.owners)):
        listed = key  # which may have learned its job since
        # The record stays, and its key changes: the old key would bring the old job back.
        facts = {**next_key(key, key.generation + 1), "contested": ()}
        key = _apply(tx, key, Event.REDONE, facts)
        has_moved_on = True
    if listed.job_id:
        job = tx.get(job_record_id(listed.job_id), JobRecord) or _unpriced_job(listed)
        expires = max(job.expires, key.expires)
        tx.put(job.replace(name=key.name, dropped=has_moved_on, updated=tx.now, expires=expires))
    return has_moved_on


def _unpriced_job(key: KeyRecord) -> JobRecord:
    """A record for a job that has none, so that it is still listed once its key has moved on."""
    assert key.job_id
    job = JobRecord.new(job_record_id(key.job_id), key.created, 0, job=key.job_id, key=key.key)
    return job.replace(counted=True)


def _is_under_way(key: KeyRecord, owners: Owners) -> bool:
    return lifecycle.state_of(key, owners) in (*lifecycle.IN_A_CALL, "waiting")


# Reading and writing


def _listed(journal: Where, fetch: Callable[[ListingJournal], Iterable[R]]) -> list[R]:
    if not _exists(journal):
        return []
    _writer(journal).catch_up()
    now = _process.current().clock.now()
    return _read(journal, lambda store: [it for it in fetch(store) if it.expires > now])


def _exists(journal: Where) -> bool:
    """A look at a file that is not there would make it."""
    return _process.current().journal is not None or not missing_file(journal)


def _owners(journal: Where, keys: list[KeyRecord]) -> Owners:
    names = {key.owner for key in keys if key.owner}
    if not names:
        return Owners("")
    return _read(journal, lambda store: Owners(store.owner(), store.living(names).__contains__))


def _read(journal: Where, reading: Callable[[ListingJournal], T]) -> T:
    store = _writer(journal).store
    try:
        return reading(store)
    except JournalError:
        raise
    except Exception as error:  # a store of the user's own may raise anything
        raise JournalError(_errors.store_failed(error)) from error


def _change(journal: Where, apply: Callable[[Transaction], T], ids: Collection[str]) -> T:
    """Block until the journal's writer has run a function of these records. Returns its result."""
    process = _process.current()
    trace = telemetry_for(None, None).untraced(process.clock.monotonic)
    ledger = Ledger(open_journal(journal), Deadline(LONGEST_WAIT, process, BLOCKING), trace)
    return run_blocking(ledger.ask(apply, Query(ids)))


def _apply(tx: Transaction, key: KeyRecord, event: Event, facts: dict[str, Any]) -> KeyRecord:
    row = lifecycle.row_for(key, Cause(event, ""), tx.owners)
    return tx.put(lifecycle.moved(key, row.to, "", tx.owners.me, tx.now, facts)) if row else key


def _writer(journal: Where) -> Writer:
    return writer_for(open_journal(journal), _process.current())


def _only(kind: type[R], records: Iterable[object]) -> list[R]:
    return [record for record in records if isinstance(record, kind)]
