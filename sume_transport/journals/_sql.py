"""A journal in one SQL table. `_sqlite` and `_postgres` add a connection and an atomic write.

A driver releases the GIL at every statement and row, and a busy thread takes up to 5 ms to give it
back. So each statement takes a whole batch as JSON, and returns one row of JSON.
"""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ._store import (
    NO_OWNER,
    PURGE_LIMIT,
    Orphans,
    Record,
    Row,
    RowJournal,
    Rows,
    Swap,
    dump,
    finite,
)

TABLE = "sume_journal"
PAGE_ROWS = 500  # that a listing reads in one turn, for which a write may have to wait
# A statement more in every write would slow it, so we tidy after this many of either.
TIDY_WRITES, TIDY_RECORDS = 16, 512
LONGEST_INDEXED = 512  # characters; Postgres refuses an index entry of more than 2,704 bytes

TEXT, INTEGER, REAL, BOOLEAN = "TEXT", "INTEGER", "DOUBLE PRECISION", "BOOLEAN"

# `record` is the whole record, as JSON. The other columns are there to find it by.
COLUMNS = {
    "id": TEXT,
    "revision": TEXT,
    "label": TEXT,
    "owner": TEXT,
    "job_id": TEXT,
    "name": TEXT,
    "unfinished": BOOLEAN,
    "created": REAL,
    "updated": REAL,
    "expires": REAL,
    "record": TEXT,
}
_INDEXES = {
    "label": "(label, owner, created) WHERE label IS NOT NULL",
    "job": "(job_id) WHERE job_id IS NOT NULL",
    "name": "(name) WHERE name IS NOT NULL",
    "unfinished": "(created) WHERE unfinished",
    "expiry": "(expires)",
}


@dataclass(frozen=True)
class Dialect:
    """The SQL that differs between databases, as templates for `str.format`."""

    bytewise: str  # makes a text column sort by its bytes
    elements: str  # a table, with the column `value`, of the elements of a JSON array
    item: str  # the item of `value` at a position, as a type
    among: str  # compares with each result of a subquery, by one search of an index for each
    array: str  # a JSON array of some values
    gather: str  # an aggregate: a JSON array of one value from each row
    nested: str  # a subquery's JSON, to be put in other JSON
    unclaimed: str  # makes a subquery pass over the rows that others are writing

    def table(self, parameter: str, **columns: str) -> str:
        """A subquery with a row for each array in a JSON parameter, and these typed columns."""
        items = (
            f"{self.item.format(position=position, type=type_)} AS {name}"
            for position, (name, type_) in enumerate(columns.items())
        )
        return f"(SELECT {', '.join(items)} FROM {self.elements.format(parameter)})"


class Statements:
    """The SQL that is the same in every database, written out in one dialect."""

    def __init__(self, sql: Dialect) -> None:
        columns = (
            f"{name} {type_} {sql.bytewise if type_ == TEXT else ''}"
            for name, type_ in COLUMNS.items()
        )
        self.schema = [f"CREATE TABLE {TABLE} ({', '.join(columns)}, PRIMARY KEY (id))"] + [
            f"CREATE INDEX {TABLE}_by_{name} ON {TABLE} {index}" for name, index in _INDEXES.items()
        ]

        # Damage can leave a value of any type in a column of SQLite, and JSON cannot hold a blob.
        def text(column: str) -> str:
            return f"coalesce(CAST({column} AS TEXT), '')"

        rows = sql.gather.format(
            sql.array.format(f"{text('id')}, {text('revision')}, {text('record')}")
        )

        def rows_where(column: str, parameter: str) -> str:
            wanted = f"SELECT one FROM {sql.table(parameter, one=TEXT)} AS wanted"
            return f"SELECT {rows} FROM {TABLE} WHERE {column} {sql.among.format(wanted)}"

        self.rows_by_id = rows_where("id", ":ids")

        # The rows of some ids, the rows of some jobs, and the owners of some labels. It steps from
        # each owner straight to the next, however many records they hold.
        self.look_up = f"""
            WITH RECURSIVE owners (question, label, owner) AS (
                SELECT question, label, (SELECT min(owner) FROM {TABLE} WHERE label = asked.label)
                FROM {sql.table(":labels", question=INTEGER, label=TEXT)} AS asked
                UNION ALL
                SELECT question, label, (
                    SELECT min(owner) FROM {TABLE}
                    WHERE label = owners.label AND owner > owners.owner
                )
                FROM owners WHERE owner IS NOT NULL
            )
            SELECT ({self.rows_by_id}), ({rows_where("job_id", ":jobs")}), (
                SELECT {sql.gather.format(sql.array.format(f"question, {text('owner')}"))}
                FROM owners WHERE owner IS NOT NULL
            )
        """

        oldest = f"""
            SELECT {rows} FROM (
                SELECT id, revision, record FROM {TABLE}
                WHERE label = search.label AND owner = search.owner
                    AND updated >= search.since AND expires > search.now
                ORDER BY created LIMIT :most
            ) AS oldest
        """
        searches = sql.table(
            ":searches", question=INTEGER, label=TEXT, owner=TEXT, since=REAL, now=REAL
        )
        answer = sql.array.format(f"question, {sql.nested.format(oldest)}")
        self.orphans = f"SELECT {sql.gather.format(answer)} FROM {searches} AS search"

        self.all_ids = f"SELECT {sql.gather.format(text('id'))} FROM {TABLE}"
        self.unfinished_ids = f"{self.all_ids} WHERE unfinished"
        self.named_ids = f"{self.all_ids} WHERE name >= :first AND name < :beyond"
        names = f"SELECT DISTINCT name FROM {TABLE} WHERE name IS NOT NULL"
        self.names = f"SELECT {sql.gather.format(text('name'))} FROM ({names}) AS names"

        expired = f"""
            SELECT id FROM {TABLE} WHERE expires <= :now
            ORDER BY expires LIMIT {PURGE_LIMIT} {sql.unclaimed}
        """
        self.purge = f"DELETE FROM {TABLE} WHERE id {sql.among.format(expired)}"

        # The parts of a write, which each database makes atomic in its own way.
        self.insert = f"INSERT INTO {TABLE} SELECT * FROM {sql.table(':rows', **COLUMNS)} AS batch"
        self.or_replace = "ON CONFLICT (id) DO UPDATE SET " + ", ".join(
            f"{name} = excluded.{name}" for name in COLUMNS if name != "id"
        )


class SQLJournal(RowJournal):
    def __init__(self, place: str, statements: Statements) -> None:
        super().__init__(place)
        self._sql = statements
        self._tidy_due = 1.0  # due at 1, and so at a process's first write, which may be its last

    @abstractmethod
    def _query(self, statement: str, **parameters: str | float) -> list[Any]:
        """Run a statement, and return the JSON values in its row, if it has one."""

    @abstractmethod
    def _write(self, swaps: Sequence[Swap]) -> set[str]:
        """Make the swaps that can be made, in one transaction, and return their ids."""

    def swap_all(self, swaps: Sequence[Swap]) -> list[bool]:
        if not swaps:
            return []
        self._tidy_due += max(1 / TIDY_WRITES, len(swaps) / TIDY_RECORDS)
        if self._tidy_due >= 1:
            # First, so that its failure cannot hide a write that was made. The time is by the
            # writer's clock, which is the one that set each `expires`.
            self._tidy(now=max(new.updated for _, new in swaps))
            self._tidy_due = 0.0
        written = self._write(swaps)
        return [new.id in written for _, new in swaps]

    def names(self) -> set[str]:
        """From the index alone, which spares parsing every record."""
        [indexed] = self._query(self._sql.names)
        return {
            name.encode().decode("unicode_escape", "ignore").removesuffix("/") for name in indexed
        }

    def _tidy(self, now: float) -> None:
        self._query(self._sql.purge, now=now)

    def _fetch(self, ids: list[str], job_ids: list[str], orphans: list[Orphans]) -> Rows:
        wanted_ids = dump([[each] for each in ids])
        if not (job_ids or orphans):  # as for any submit with a name
            [by_id] = self._query(self._sql.rows_by_id, ids=wanted_ids)
            return Rows(by_id, [], [])
        labels = [_indexed(question.label) for question in orphans]
        by_id, by_job, owners = self._query(
            self._sql.look_up,
            ids=wanted_ids,
            jobs=dump([[_indexed(each)] for each in job_ids]),
            labels=dump(list(enumerate(labels))),
        )
        names = {owner for _, owner in owners} - {NO_OWNER}
        living = self.living(names) if names else set()
        searches = [
            (position, labels[position], owner, orphans[position].since, orphans[position].now)
            for position, owner in owners
            if owner not in living
        ]
        if not searches:
            return Rows(by_id, by_job, [])
        most = max(orphans[position].limit for position, *_ in searches)
        [answers] = self._query(self._sql.orphans, searches=dump(searches), most=most)
        return Rows(by_id, by_job, [(position, row) for position, rows in answers for row in rows])

    def _fetch_all(self) -> Iterator[Row]:
        return self._pages(self._sql.all_ids)

    def _fetch_unfinished(self) -> Iterator[Row]:
        return self._pages(self._sql.unfinished_ids)

    def _fetch_named(self, name: str) -> Iterator[Row]:
        prefix = _indexed(f"{name}/")
        return self._pages(self._sql.named_ids, first=prefix, beyond=f"{prefix}\x7f")

    def _pages(self, ids_statement: str, **parameters: str) -> Iterator[Row]:
        [ids] = self._query(ids_statement, **parameters)
        for start in range(0, len(ids), PAGE_ROWS):
            page = dump([[each] for each in ids[start : start + PAGE_ROWS]])
            [rows] = self._query(self._sql.rows_by_id, ids=page)
            yield from rows


def new_rows(records: Iterable[Record]) -> str:
    """The parameter `rows` of `Statements.insert`."""
    return dump([_columns(record) for record in records])


def _columns(record: Record) -> tuple[object, ...]:
    return (
        record.id,
        record.revision,
        record.label and _indexed(record.label),
        record.owner or NO_OWNER,
        record.job_id and _indexed(record.job_id),
        # With a slash at its end, a name and all the names beneath it are one range of the index.
        None if record.name is None else _indexed(f"{record.name}/"),
        record.unfinished,
        record.created,
        record.updated,
        finite(record.expires),
        record.to_json(),
    )


def _indexed(text: str) -> str:
    """Text from a user or a server, as short and printable ASCII that any database can index.

    Two long texts may come out alike. That is harmless, since what is found is checked once parsed.
    """
    return text.encode("unicode_escape").decode()[:LONGEST_INDEXED]
