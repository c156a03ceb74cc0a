"""A store of the seven methods, as a user would write it from the manual of 0.2.0."""

import threading


class OwnStore:
    def __init__(self):
        self.rows = {}
        self.scans = 0
        self._lock = threading.Lock()

    def owner(self):
        return "me"

    def alive(self, owner):
        return owner == "me"

    def swap(self, old, new):
        record_id = (old or new).id
        with self._lock:
            stored = self.get(record_id)
            if (stored and stored.revision) != (old and old.revision):
                return False
            if new:
                kept = {i: row for i, row in self.rows.items() if row.expires > new.updated}
                self.rows = kept | {record_id: new}
            else:
                del self.rows[record_id]
            return True

    def get(self, record_id):
        return self.rows.get(record_id)

    def find(self, job_id):
        return next((row for row in self.rows.values() if row.job_id == job_id), None)

    def orphan(self, label):
        rows = [row for row in self.rows.values() if row.label == label and row.owner != "me"]
        return min(rows, key=lambda row: row.created, default=None)

    def records(self):
        self.scans += 1
        return list(self.rows.values())
