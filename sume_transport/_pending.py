"""The journal's open keys, for whoever is on call."""

from dataclasses import dataclass

from ._calls import process
from ._keys import lifecycle
from ._keys.entries import Entry, Listing, Report
from ._keys.lifecycle import Cause, Event
from .journals import Record, State
from .journals._open import Where, missing_file, open_journal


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


def pending(journal: Where = None) -> list[OpenKey]:
    """The keys whose work is unfinished, oldest first. It changes nothing.

    Args:
        journal: As for `enable`.

    Raises:
        JournalError: The journal cannot be read.
    """
    return [_open_key(record, state) for record, state in _pending_records(journal)]


def forget(key: str, journal: Where = None) -> list[OpenKey]:
    """Close a key, so that no submit takes it over. Gives what was closed."""
    closed = []
    for record, state in _pending_records(journal):
        if record.key == key:
            cause = Cause(Event.FORGOTTEN, process.current().new_caller())
            _commit(journal, Report(cause, record_id=record.id))
            closed.append(_open_key(record, state))
    return closed


def record_of(job_id: str, journal: Where = None) -> Record | None:
    """The record of a job's key, open or closed."""
    return next((record for record, _ in _records(journal) if record.job_id == job_id), None)


def _pending_records(journal: Where) -> list[tuple[Record, State]]:
    records = [pair for pair in _records(journal) if pair[1] not in lifecycle.DONE]
    return sorted(records, key=lambda pair: pair[0].created)


def _records(journal: Where) -> list[tuple[Record, State]]:
    if process.current().journal is None and missing_file(journal):
        return []
    listing = Listing()
    _commit(journal, listing)
    return listing.records


def _commit(journal: Where, entry: Entry) -> None:
    here = process.current()
    here.commit(here.writer(open_journal(journal)), entry)


def _open_key(record: Record, state: State) -> OpenKey:
    fields = {name: getattr(record, name) for name in OpenKey.__slots__ if name != "age"}
    age = max(0.0, process.current().clock.now() - record.created)
    return OpenKey(**{**fields, "age": age, "state": state})
