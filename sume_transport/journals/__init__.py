"""Where keys are kept. A journal stores records atomically and holds no policy."""

from ._store import BatchJournal, CorruptRecord, Found, Journal, Orphans, Record, State, Swap

__all__ = [
    "BatchJournal",
    "CorruptRecord",
    "Found",
    "Journal",
    "Orphans",
    "Record",
    "State",
    "Swap",
]
