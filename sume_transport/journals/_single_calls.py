"""The calls of `Journal`, for a store that has those of `BatchJournal`."""

import math

from ._protocol import BatchJournal, CorruptRecord, Orphans, Record


class SingleCalls:
    def alive(self: BatchJournal, owner: str) -> bool:
        return owner in self.living([owner])

    def swap(self: BatchJournal, old: Record | None, new: Record | None) -> bool:
        return self.swap_all([(old, new)])[0]

    def get(self: BatchJournal, record_id: str) -> Record | None:
        record = self.look_up([record_id], (), ()).by_id.get(record_id)
        if isinstance(record, CorruptRecord):
            raise record
        return record

    def find(self: BatchJournal, job_id: str) -> Record | None:
        return next(iter(self.look_up((), [job_id], ()).by_job.get(job_id, ())), None)

    def orphan(self: BatchJournal, label: str) -> Record | None:
        question = Orphans(label, 1, -math.inf, -math.inf)
        return next(iter(self.look_up((), (), [question]).orphans.get(question, ())), None)
