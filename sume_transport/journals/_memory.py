"""A journal that lasts as long as its process."""

import secrets
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Collection, Sequence
from itertools import islice
from operator import attrgetter

from ._locks import ForkLock
from ._store import Found, Orphans, Record, Swap

SWEEP_PER_SWAP = 4  # records checked for expiry

_age = attrgetter("created", "id")


class MemoryJournal:
    def __init__(self) -> None:
        self._records: OrderedDict[str, Record] = OrderedDict()
        self._by_job: dict[str, dict[str, Record]] = {}
        self._by_label: dict[str, dict[str | None, list[Record]]] = {}  # by owner, oldest first
        self._lineage: list[str] = []  # the processes that this one was forked from, then itself
        self._take_name()
        self._lock = ForkLock(in_child=self._take_name)

    def owner(self) -> str:
        return self._lineage[-1]

    def living(self, owners: Collection[str]) -> set[str]:
        # A child has only a copy of the records, so taking over a parent's could not be atomic.
        return set(owners).intersection(self._lineage)

    def look_up(
        self, ids: Collection[str], job_ids: Collection[str], orphans: Collection[Orphans]
    ) -> Found:
        with self._lock:
            answers = {question: self._orphans(question) for question in orphans}
            return Found(
                {each: self._records[each] for each in ids if each in self._records},
                {job: list(self._by_job[job].values()) for job in job_ids if job in self._by_job},
                {question: records for question, records in answers.items() if records},
            )

    def swap_all(self, swaps: Sequence[Swap]) -> list[bool]:
        with self._lock:
            won = [self._swap(old, new) for old, new in swaps]
            self._purge(
                max((new.updated for _, new in swaps), default=0.0), SWEEP_PER_SWAP * len(swaps)
            )
            return won

    def records(self) -> list[Record]:
        with self._lock:
            return list(self._records.values())

    def _take_name(self) -> None:
        self._lineage.append(secrets.token_hex(8))

    def _orphans(self, question: Orphans) -> list[Record]:
        by_owner = self._by_label.get(question.label)
        if not by_owner:
            return []
        living = self.living([owner for owner in by_owner if owner])
        orphans: list[Record] = []
        for owner, records in by_owner.items():
            if owner not in living:
                orphans += islice(filter(question.admits, records), question.limit)
        return sorted(orphans, key=_age)

    def _swap(self, old: Record | None, new: Record | None) -> bool:
        stored = self._records.get(new.id)
        if (stored and stored.revision) != (old and old.revision):
            return False
        if stored:
            self._remove(stored)
        if new:
            self._add(new)
        return True

    def _add(self, record: Record) -> None:
        self._records[record.id] = record
        if record.job_id:
            self._by_job.setdefault(record.job_id, {})[record.id] = record
        if record.label:
            by_owner = self._by_label.setdefault(record.label, {})
            insort(by_owner.setdefault(record.owner, []), record, key=_age)

    def _remove(self, record: Record) -> None:
        del self._records[record.id]
        if record.job_id:
            del self._by_job[record.job_id][record.id]
            if not self._by_job[record.job_id]:
                del self._by_job[record.job_id]
        if record.label:
            by_owner = self._by_label[record.label]
            records = by_owner[record.owner]
            del records[bisect_left(records, _age(record), key=_age)]
            if not records:
                del by_owner[record.owner]
            if not by_owner:
                del self._by_label[record.label]

    def _purge(self, now: float, limit: int) -> None:
        """Look at the next few records in rotation, which outpaces the writes that add them."""
        for record in list(islice(self._records.values(), limit)):
            self._records.move_to_end(record.id)
            if record.expires <= now:
                self._remove(record)
