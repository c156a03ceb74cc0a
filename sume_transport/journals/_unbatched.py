"""Batches for a user's own store, which serves one record at a time."""

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from functools import cache

from ._batches import oldest_of_each_owner
from ._protocol import BatchJournal, CorruptRecord, Found, Journal, Orphans, Record, Swap


def batched(store: Journal | BatchJournal) -> BatchJournal:
    """The store itself if it serves batches, or else a wrapper that does."""
    return store if isinstance(store, BatchJournal) else Unbatched(store)


class Unbatched:
    """A `swap_all` that raises may have made any of its swaps."""

    def __init__(self, store: Journal) -> None:
        self._store = store

    def __repr__(self) -> str:
        return repr(self._store)

    def owner(self) -> str:
        return self._store.owner()

    def living(self, owners: Collection[str]) -> set[str]:
        return {owner for owner in set(owners) if self._store.alive(owner)}

    def look_up(
        self, ids: Collection[str], job_ids: Collection[str], orphans: Collection[Orphans]
    ) -> Found:
        scan = cache(self.records)  # once at most, however many questions need it
        by_id = {record_id: self._get(record_id) for record_id in ids}
        by_job = {job_id: self._find(job_id) for job_id in job_ids}
        answers = {question: self._orphans(question, scan) for question in orphans}
        return Found(
            {record_id: record for record_id, record in by_id.items() if record},
            {job_id: [record] for job_id, record in by_job.items() if record},
            {question: records for question, records in answers.items() if records},
        )

    def swap_all(self, swaps: Sequence[Swap]) -> list[bool]:
        return [self._swap(old, new) for old, new in swaps]

    def records(self) -> list[Record]:
        return list(self._store.records())

    def _get(self, record_id: str) -> Record | CorruptRecord | None:
        try:
            return self._store.get(record_id)
        except CorruptRecord as error:
            return error

    def _find(self, job_id: str) -> Record | None:
        try:
            return self._store.find(job_id)
        except CorruptRecord:
            return None

    def _swap(self, old: Record | None, new: Record | None) -> bool:
        try:
            return bool(self._store.swap(old, new))
        except CorruptRecord:  # what is stored is not `old`
            return False

    def _orphans(self, question: Orphans, scan: Callable[[], Iterable[Record]]) -> list[Record]:
        first: list[Record] = []
        with suppress(CorruptRecord):  # the scan may get past it
            record = self._store.orphan(question.label)
            if record is None:
                return []
            if question.admits(record):
                first = [record]
        if len(first) == question.limit:
            return first
        try:
            candidates = list(filter(question.admits, scan()))
        except CorruptRecord:  # the store can show no more than that one
            return first
        living = self.living({record.owner for record in candidates if record.owner})
        orphans = (record for record in candidates if record.owner not in living)
        return oldest_of_each_owner(orphans, question.limit)
