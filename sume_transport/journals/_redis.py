"""A journal in Redis or Valkey, shared by any number of machines."""

import math
from collections.abc import Iterable

from . import _redis_scripts as scripts
from ._protocol import Record
from ._redis_link import Link
from ._redis_owners import RedisOwners

MAX_LIFETIME_SECONDS = 100 * 365 * 86400  # Redis refuses an endless one


class RedisJournal:
    def __init__(self, url: str) -> None:
        self._link = Link(url)
        self._owners = RedisOwners(self._link)

    def __repr__(self) -> str:
        return f"<RedisJournal {self._link.address}>"

    def owner(self) -> str:
        return self._owners.me()

    def alive(self, owner: str) -> bool:
        return self._owners.alive(owner)

    def swap(self, old: Record | None, new: Record | None) -> bool:
        subject = old or new
        assert subject is not None
        revisions = [f"={record.revision}" if record else "" for record in (old, new)]
        contents = _contents(new) if new else ()
        return bool(self._link.evaluate(scripts.SWAP, subject.id, *revisions, *contents))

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

    def close(self) -> None:
        """Let go of the server, which then takes this process for dead."""
        self._owners.close()
        self._link.drop_idle()

    def _read(self, script: str, *arguments: str) -> Record | None:
        text = self._link.evaluate(script, *arguments)
        return None if text is None else self._decode(text)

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
