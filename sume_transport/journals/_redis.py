"""A journal in Redis or Valkey, shared by any number of machines."""

import math
import time
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress

from .._errors.kinds import JournalError
from . import _redis_scripts as scripts
from ._redis_link import Link
from ._redis_owners import RedisOwners
from ._store import NO_OWNER, PURGE_LIMIT, Orphans, Record, Row, RowJournal, Rows, Swap, finite

MIGRATION_SECONDS = 1.0  # that a process's first write may spend; later ones take a step each


class RedisJournal(RowJournal):
    def __init__(self, url: str) -> None:
        self._link = Link(url)
        self._owners = RedisOwners(self._link)
        self._has_written = False
        super().__init__(f"in Redis at {self._link.address}")

    def __repr__(self) -> str:
        return f"<RedisJournal {self._link.address}>"

    def owner(self) -> str:
        return self._owners.me()

    def living(self, owners: Collection[str]) -> set[str]:
        return self._owners.living(owners)

    def swap_all(self, swaps: Sequence[Swap]) -> list[bool]:
        won, migrated = self._write(swaps)
        if not migrated and not self._has_written:
            self._hurry_migration()
        self._has_written = True
        return won

    def close(self) -> None:
        """Let go of the server, which then takes this process for dead."""
        self._owners.close()
        self._link.drop_idle()

    def _write(self, swaps: Sequence[Swap]) -> tuple[list[bool], bool]:
        request = {
            "swaps": [_encode(swap) for swap in swaps],
            "adds": any(new for _, new in swaps),
            "purge_limit": PURGE_LIMIT,
        }
        reply = self._link.run(scripts.SWAP_ALL, request)
        return list(reply["won"]), reply["migrated"]

    def _hurry_migration(self) -> None:
        give_up = time.monotonic() + MIGRATION_SECONDS
        migrated = False
        with suppress(JournalError):  # the caller's swaps are made, and it must hear so
            while not migrated and time.monotonic() < give_up:
                _, migrated = self._write([])

    def _fetch(self, ids: list[str], job_ids: list[str], orphans: list[Orphans]) -> Rows:
        request = {"ids": ids, "jobs": job_ids, "orphans": [each._asdict() for each in orphans]}
        reply = self._link.run(scripts.LOOK_UP, request)
        unattended = reply["unattended"]
        absent = {owner for _, owner, _ in unattended} - {NO_OWNER}
        dead = self._owners.confirm_dead(absent, reply["ages"]) if absent else set()
        gone = dead | {NO_OWNER}
        rows = [(position, row) for position, owner, row in unattended if owner in gone]
        return Rows(reply["by_id"], reply["by_job"], rows)

    def _fetch_all(self) -> Iterable[Row]:
        rows: dict[str, Row] = {}  # a scan can show a key twice
        cursor = "0"
        while True:
            page = self._link.run(scripts.PAGE, cursor)
            rows |= {row[0]: row for row in page["rows"]}
            cursor = page["cursor"]
            if cursor == "0":
                return rows.values()


def _encode(swap: Swap) -> dict[str, object]:
    old, new = swap
    encoded: dict[str, object] = {"id": new.id, "old": f"={old.revision}" if old else ""}
    if new:
        encoded["new"] = _contents(new)
    return encoded


def _contents(record: Record) -> dict[str, object]:
    # A lifetime, not a time, so that our clock and the server's need not agree.
    lifetime = finite(record.expires - record.updated)
    return {
        "json": record.to_json(),
        "revision": f"={record.revision}",
        "entry": f"{record.owner or NO_OWNER}|{record.created:020.6f}|{record.id}",
        "label": record.label or False,  # JSON's null is true in Lua
        "job": record.job_id or False,
        "lifetime": max(0, math.ceil(lifetime * 1000)),
    }
