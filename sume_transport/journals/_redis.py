"""A journal in Redis or Valkey, shared by any number of machines."""

import math
from collections.abc import Iterable

from .._report.errors import JournalError
from . import _redis_scripts as scripts
from ._protocol import Record
from ._redis_link import Link
from ._redis_owners import RedisOwners

MAX_LIFETIME_SECONDS = 100 * 365 * 86400  # Redis refuses an endless one


class RedisJournal:
    def __init__(self, url: str) -> None:
        self._link = Link(url)
        self._owners = RedisOwners(self._link)
        self._takeovers_in_doubt: dict[Record, Record] = {}  # the new record, and the old

    def __repr__(self) -> str:
        return f"<RedisJournal {self._link.address}>"

    def owner(self) -> str:
        return self._owners.me()

    def alive(self, owner: str) -> bool:
        return self._owners.alive(owner)

    def swap(self, old: Record | None, new: Record | None) -> bool:
        try:
            return self._swap(old, new)
        except JournalError:
            if old and new and new.state == "sending":
                self._takeovers_in_doubt[new] = old
            raise

    def get(self, record_id: str) -> Record | None:
        return self._read(scripts.GET, record_id)

    def find(self, job_id: str) -> Record | None:
        return self._read(scripts.FIND, job_id)

    def orphan(self, label: str) -> Record | None:
        after = ""
        while record := self._read(scripts.UNATTENDED, label, after):
            if record.owner is None or not self.alive(record.owner):
                return record
            after = record.owner  # it was only reconnecting
        return None

    def records(self) -> Iterable[Record]:
        found: dict[str, Record] = {}  # a scan can show a key twice
        cursor = 0
        while True:
            position, page = self._link.evaluate(scripts.PAGE, cursor)
            found |= {record.id: record for record in map(self._decode, page)}
            if not (cursor := int(position)):
                return list(found.values())

    def _swap(self, old: Record | None, new: Record | None) -> bool:
        subject = old or new
        assert subject is not None
        revisions = [f"={record.revision}" if record else "" for record in (old, new)]
        contents = _contents(new) if new else ()
        return bool(self._link.evaluate(scripts.SWAP, subject.id, *revisions, *contents))

    def _read(self, script: str, *arguments: str) -> Record | None:
        self._undo_takeovers_in_doubt()
        text = self._link.evaluate(script, *arguments)
        return None if text is None else self._decode(text)

    def _undo_takeovers_in_doubt(self) -> None:
        """Redis may carry out a takeover after we gave up on it, and told the caller so.

        The key would then look busy for as long as we live, and a retry would buy a second job.
        """
        for new, old in self._takeovers_in_doubt.copy().items():
            self._swap(new, old)
            self._takeovers_in_doubt.pop(new, None)

    def _decode(self, text: bytes) -> Record:
        try:
            return Record.from_json(text)
        except (ValueError, TypeError) as error:
            raise self._link.refusal(f"a record is corrupt: {error}") from error


def _contents(record: Record) -> tuple[str | int, ...]:
    # A lifetime, not a time, so that our clock and the server's need not agree.
    lifetime = min(record.expires - record.updated, MAX_LIFETIME_SECONDS)
    milliseconds = max(1, math.ceil(lifetime * 1000))
    indexed = (scripts.entry(record), record.label or "", record.job_id or "")
    return record.to_json(), milliseconds, *indexed
