"""A journal that lasts as long as its process."""

import secrets
from collections import OrderedDict
from collections.abc import Iterable

from ._fork import ForkLock
from ._protocol import Record

SWEEP_BATCH = 4  # records checked for expiry at each write


class MemoryJournal:
    def __init__(self) -> None:
        self._records: OrderedDict[str, Record] = OrderedDict()
        self._by_job: dict[str, dict[str, Record]] = {}
        self._by_label: dict[str, dict[str | None, dict[str, Record]]] = {}
        self._lineage: list[str] = []  # the processes that this one was forked from, then itself
        self._take_name()
        self._lock = ForkLock(in_child=self._take_name)

    def owner(self) -> str:
        return self._lineage[-1]

    def alive(self, owner: str) -> bool:
        # A child has only a copy of the records, so taking over a parent's could not be atomic.
        return owner in self._lineage

    def swap(self, old: Record | None, new: Record | None) -> bool:
        subject = old or new
        assert subject is not None
        with self._lock:
            stored = self._records.get(subject.id)
            if (stored and stored.revision) != (old and old.revision):
                return False
            if stored:
                self._remove(stored)
            if new:
                self._sweep(new.updated)
                self._add(new)
            return True

    def get(self, record_id: str) -> Record | None:
        with self._lock:
            return self._records.get(record_id)

    def find(self, job_id: str) -> Record | None:
        with self._lock:
            return next(iter(self._by_job.get(job_id, {}).values()), None)

    def orphan(self, label: str) -> Record | None:
        with self._lock:
            for owner, records in self._by_label.get(label, {}).items():
                if owner is None or not self.alive(owner):
                    return min(records.values(), key=lambda record: record.created)
            return None

    def records(self) -> Iterable[Record]:
        with self._lock:
            return list(self._records.values())

    def _take_name(self) -> None:
        self._lineage.append(secrets.token_hex(8))

    def _add(self, record: Record) -> None:
        self._records[record.id] = record
        if record.job_id:
            self._by_job.setdefault(record.job_id, {})[record.id] = record
        if record.label:
            owners = self._by_label.setdefault(record.label, {})
            owners.setdefault(record.owner, {})[record.id] = record

    def _remove(self, record: Record) -> None:
        del self._records[record.id]
        if record.job_id:
            del self._by_job[record.job_id][record.id]
            if not self._by_job[record.job_id]:
                del self._by_job[record.job_id]
        if record.label:
            owners = self._by_label[record.label]
            del owners[record.owner][record.id]
            if not owners[record.owner]:
                del owners[record.owner]
            if not owners:
                del self._by_label[record.label]

    def _sweep(self, now: float) -> None:
        """Look at the next few records in rotation, which outpaces the writes that add them."""
        for _ in range(min(SWEEP_BATCH, len(self._records))):
            record = next(iter(self._records.values()))
            self._records.move_to_end(record.id)
            if record.expires <= now:
                self._remove(record)
