"""A store of a user's own, with the seven methods and nothing more, as the docs describe it."""

import os
import threading

from sume_transport.journals import Record


class OwnStore:
    def __init__(self):
        self.rows = {}
        self._lock = threading.Lock()

    def owner(self):
        return str(os.getpid())

    def alive(self, owner):
        return owner == str(os.getpid())

    def swap(self, old, new):
        record_id = (old or new).id
        with self._lock:
            stored = self._load(record_id)
            if (stored and stored.revision) != (old and old.revision):
                return False
            if new:
                self.rows[record_id] = new.to_json()
            else:
                del self.rows[record_id]
            return True

    def get(self, record_id):
        return self._load(record_id)

    def find(self, job_id):
        return next((record for record in self.records() if record.job_id == job_id), None)

    def orphan(self, label):
        orphans = [r for r in self.records() if r.label == label and not self.alive(r.owner)]
        return min(orphans, key=lambda record: record.created, default=None)

    def records(self):
        return [Record.from_json(row) for row in list(self.rows.values())]

    def _load(self, record_id):
        row = self.rows.get(record_id)
        return row and Record.from_json(row)
