"""Where keys are kept. A journal stores records atomically and holds no policy."""

from ._records import CorruptRecord, Record, State
from ._store import BatchJournal, Found, Journal, Orphans, Swap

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
