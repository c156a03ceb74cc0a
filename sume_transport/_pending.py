"""The journal's open keys, for whoever is on call."""

from dataclasses import dataclass

from ._calls import process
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
    """The open keys of a journal, oldest first. It changes nothing."""
    here = process.current()
    if here.journal is None and missing_file(journal):
        return []
    keys = here.keys(open_journal(journal))
    return [_open_key(record, here.clock.now()) for record in keys.clerk.do(keys.open)]


def forget(key: str, journal: Where = None) -> list[OpenKey]:
    """Close a key, so that no submit takes it over. Gives what was closed."""
    here = process.current()
    keys = here.keys(open_journal(journal))
    records = [record for record in keys.clerk.do(keys.open) if record.key == key]
    keys.clerk.do(lambda: keys.close(records))
    return [_open_key(record, here.clock.now()) for record in records]


def _open_key(record: Record, now: float) -> OpenKey:
    shared = {name: getattr(record, name) for name in OpenKey.__slots__ if name != "age"}
    return OpenKey(age=max(0.0, now - record.created), **shared)
