"""A user's own store, written from the manual of 0.1.0. Every version can run it."""

import json
import os
from pathlib import Path

from sume_transport.journals import Record


class TextStore:
    """For one process at a time. It keeps each record's JSON, and saves them all to `path`."""

    def __init__(self, path):
        self.path = Path(path)
        self.texts = json.loads(self.path.read_text()) if self.path.exists() else {}

    def owner(self):
        return f"process-{os.getpid()}"

    def alive(self, owner):
        return owner == self.owner()

    def swap(self, old, new):
        record_id = (old or new).id
        stored = self.get(record_id)
        if (stored and stored.revision) != (old and old.revision):
            return False
        self.texts.pop(record_id, None)
        if new:
            self.texts[record_id] = new.to_json()
        self.path.write_text(json.dumps(self.texts))
        return True

    def get(self, record_id):
        return Record.from_json(self.texts[record_id]) if record_id in self.texts else None

    def find(self, job_id):
        return next((each for each in self._all() if each.job_id == job_id), None)

    def orphan(self, label):
        left = [each for each in self._all() if each.label == label and not self.alive(each.owner)]
        return min(left, key=lambda each: each.created, default=None)

    def records(self):
        return self._all()

    def _all(self):
        return [Record.from_json(text) for text in list(self.texts.values())]
