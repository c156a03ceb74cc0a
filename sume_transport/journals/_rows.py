"""What SQLite and Redis share: records kept as rows of text, any of which may be damaged.

A batch goes to the store as one JSON document and comes back as one, so that its cost in
statements, round trips and releases of the GIL does not grow with its size.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from .._log import logger
from .._redaction.text import printable
from ._batches import oldest_of_each_owner
from ._protocol import CorruptRecord, Found, Orphans, Record

NO_OWNER = "-"  # stands for None in an index, and sorts before every owner's name
PURGE_LIMIT = 1000  # expired records dropped with each batch, which adds 256 or so at most
END_OF_TIME = 1e12  # seconds; stands for infinity, which JSON lacks

Row = Sequence[str]  # a record's id, its revision, and its JSON


class Rows(NamedTuple):
    """The answers to a `look_up`, not yet parsed."""

    by_id: Iterable[Row]
    by_job: Iterable[Row]
    orphans: Iterable[tuple[int, Row]]  # each with the position of its question


class RowJournal(ABC):
    def __init__(self, place: str) -> None:
        self._place = place
        self._reported: set[str] = set()  # the ids of corrupt records

    @abstractmethod
    def _fetch(self, ids: list[str], job_ids: list[str], orphans: list[Orphans]) -> Rows: ...

    @abstractmethod
    def _fetch_all(self) -> Iterable[Row]: ...

    def look_up(
        self, ids: Collection[str], job_ids: Collection[str], orphans: Collection[Orphans]
    ) -> Found:
        questions = list(set(orphans))
        spare = 0  # rows to ask for beyond each limit, since those that we reject do not count
        while True:
            widened = [_widened(question, spare) for question in questions]
            rows = self._fetch(list(ids), list(set(job_ids)), widened)
            answers, rejected = self._answers(questions, rows.orphans)
            if rejected <= spare:
                break
            spare = 2 * rejected
        by_id = {row[0]: self._parse(row) for row in rows.by_id}
        by_job: dict[str, list[Record]] = {}
        for record in self._sound(rows.by_job):
            if record.job_id and record.job_id in job_ids:
                by_job.setdefault(record.job_id, []).append(record)
        return Found(by_id, by_job, answers)

    def records(self) -> list[Record]:
        return self._sound(self._fetch_all())

    def _answers(
        self, questions: list[Orphans], rows: Iterable[tuple[int, Row]]
    ) -> tuple[dict[Orphans, list[Record]], int]:
        """The orphans for each question, and how many rows were of no use."""
        admitted: dict[Orphans, list[Record]] = {}
        rejected = 0
        for position, row in rows:
            question, record = questions[position], self._parse(row)
            if isinstance(record, Record) and question.admits(record):
                admitted.setdefault(question, []).append(record)
            else:
                rejected += 1
        for question, records in admitted.items():
            admitted[question] = oldest_of_each_owner(records, question.limit)
        return admitted, rejected

    def _sound(self, rows: Iterable[Row]) -> list[Record]:
        return [record for record in map(self._parse, rows) if isinstance(record, Record)]

    def _parse(self, row: Row) -> Record | CorruptRecord:
        record_id, revision, text = row
        if not text.isascii():  # as `to_json` writes it
            return self._corrupt(record_id, "it has stray bytes")
        try:
            record = Record.from_json(text)
        except CorruptRecord as error:
            return self._corrupt(record_id, str(error.__cause__))
        if (record.id, record.revision) != (record_id, revision):  # no swap of it could ever win
            return self._corrupt(record_id, "it is stored under another id or revision")
        return record

    def _corrupt(self, record_id: str, reason: str) -> CorruptRecord:
        problem = (
            f"The record {printable(record_id)} in the journal {self._place} is corrupt"
            f" ({printable(reason)}). Other records are not affected. Delete that one, or let it"
            " expire."
        )
        if record_id not in self._reported:
            self._reported.add(record_id)
            logger.warning("%s", problem)
        return CorruptRecord(problem)


def finite(seconds: float) -> float:
    return max(-END_OF_TIME, min(seconds, END_OF_TIME))


def dump(batch: object) -> str:
    """A batch for a store, with no escaped surrogates: Lua and old SQLite mishandle them."""
    return json.dumps(batch, ensure_ascii=False).encode(errors="replace").decode()


def load(document: bytes) -> Any:
    """Parse a store's reply. Bytes that are not UTF-8 spoil only the row that has them."""
    return json.loads(document.decode(errors="replace"))


def _widened(question: Orphans, spare: int) -> Orphans:
    label, limit, since, now = question
    return Orphans(label, limit + spare, finite(since), finite(now))
