"""From the `journal` setting to a journal. Nothing is read, made or connected until it is used.

The setting may name one of our stores, or be a store of the user's own, which `adapted` completes.
"""

import os
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from functools import cache
from itertools import chain
from pathlib import Path
from typing import TypeVar

from ._migrate import former_labels, upgrade, upgrade_all
from ._store import (
    BatchJournal,
    CorruptRecord,
    Format1Record,
    Found,
    Journal,
    ListingJournal,
    Orphans,
    Record,
    RowJournal,
    Store,
    Swap,
    is_named,
    oldest_of_each_owner,
)

Place = TypeVar("Place", str, Path)
Where = str | os.PathLike[str] | Store | None

VARIABLE = "SUME_TRANSPORT_JOURNAL"
NO_LIMIT = 1_000_000  # for a question to a user's store, which takes only a number

_CHOICES = 'a file path, a postgresql:// or redis:// URL, "memory" or a Journal object'
_REDIS_SCHEMES = {
    "redis": "redis",
    "rediss": "rediss",
    "unix": "unix",
    "valkey": "redis",
    "valkeys": "rediss",
    "redis+sentinel": "redis+sentinel",
    "rediss+sentinel": "rediss+sentinel",
}
_POSTGRES_SCHEME = re.compile(r"postgres(ql)?(\+\w+)?", re.IGNORECASE)  # SQLAlchemy adds a driver
# libpq's other way to name a database: "host=db user=me". With ./ in front, it is a path.
_POSTGRES_KEYWORDS = re.compile(r"\w+\s*=")
# What is left of a line of a .env file, by the loaders that do not strip comments.
_COMMENT = re.compile(r"(^|\s)#")
# A near miss must not quietly become a file, which no other replica would share.
_NO_PATH = re.compile(
    r"""
      :// | \$\{                                    # a URL, or a variable left unexpanded
    | ^(?! [/.~] | [a-z]:[/\\] ) .*? ([:$"'] | //)  # the same, mistyped; ./ makes it a path
    | ^(redis|valkey|postgres|postgresql|sqlite|none)$
    """,
    re.IGNORECASE | re.VERBOSE,
)
_PLATFORMS_WITHOUT_LASTING_DISK = {
    "AWS_LAMBDA_FUNCTION_NAME": "AWS Lambda",
    "KUBERNETES_SERVICE_HOST": "Kubernetes",  # before K_SERVICE, which Knative sets too
    "K_SERVICE": "Cloud Run",
    "CLOUD_RUN_JOB": "Cloud Run",
    "ECS_CONTAINER_METADATA_URI_V4": "Amazon ECS",
    "ECS_CONTAINER_METADATA_URI": "Amazon ECS",
}
_CONTAINER_MARKS = {"/.dockerenv": "Docker", "/run/.containerenv": "Podman"}

_journals: dict[str | Path, RowJournal] = {}


def open_journal(where: Where) -> Store:
    """This process's one journal for that place. None or "" stands for `default_location()`."""
    where = _located(where)
    if isinstance(where, os.PathLike):
        return _open_file(where)
    if isinstance(where, str):
        return _open_memory() if where == "memory" else _open_server(where)
    if isinstance(where, Store) and not isinstance(where, type):
        return where
    raise TypeError(f"journal must be {_CHOICES}, not {type(where).__name__}.")


def close_all() -> None:
    """Leave each journal file whole by itself. Call it at exit, after the last writes.

    A later write still works, and this process keeps its keys until it is gone.
    """
    for journal in list(_journals.values()):
        journal.at_exit()


def missing_file(where: Where) -> Path | None:
    """The journal's path, if it is a file that does not exist yet."""
    place = _located(where)
    path = Path(os.path.expanduser(place)) if isinstance(place, os.PathLike) else None  # noqa: PTH111
    return path if path and not os.path.exists(path) else None  # noqa: PTH110 (Path's can raise)


def full_location(text: str) -> str:
    """The same journal, as a process in any folder would name it. Refuses a mistyped one."""
    open_journal(text)
    place = _located(text)
    return str(place.absolute() if isinstance(place, Path) else place)


def default_location() -> str | Path:
    """Where keys go when no journal is given: a Path for a file, a str for a URL or "memory"."""
    if configured := _configured():
        return configured
    import platformdirs

    return platformdirs.user_state_path("sume-transport", appauthor=False) / "journal.sqlite3"


def disk_will_not_last() -> str | None:
    """The name of the platform, if it will discard the default journal along with the container."""
    if _configured():
        return None
    for variable, platform in _PLATFORMS_WITHOUT_LASTING_DISK.items():
        if os.environ.get(variable):
            return platform
    for mark, platform in _CONTAINER_MARKS.items():
        if os.path.exists(mark):  # noqa: PTH110 (Path's can raise)
            return platform
    return None


def _located(where: Where) -> Where:
    if where is None or isinstance(where, str):
        return _parse(where or "") or default_location()
    return where


def _configured() -> str | Path | None:
    return _parse(os.environ.get(VARIABLE, ""))


def _parse(text: str) -> str | Path | None:
    text = text.strip()
    if text.lower() == "memory":
        return "memory"
    if _NO_PATH.search(text) or _POSTGRES_KEYWORDS.match(text) or _COMMENT.search(text):
        return text
    return Path(os.path.expanduser(text)) if text else None  # noqa: PTH111 (Path's can raise)


def _open_memory() -> Store:
    from ._sqlite import MemoryJournal

    return _shared("memory", lambda _: MemoryJournal())


def _open_file(path: os.PathLike[str]) -> Store:
    from ._sqlite import SQLiteJournal

    name = os.fsdecode(path)
    if "\0" in name or re.match(r"[\w+]{2,}:/", name):
        raise ValueError("journal is not a valid file path. If it is a URL, pass it as a str.")
    return _shared(Path(os.path.realpath(os.path.expanduser(name))), SQLiteJournal)  # noqa: PTH111


def _open_server(text: str) -> Store:
    """No error here shows the text, since it may hold a password."""
    if _POSTGRES_KEYWORDS.match(text):
        return _open_postgres(text)
    if _COMMENT.search(text):
        raise ValueError(
            f"journal (or {VARIABLE}) has a comment in it, from the # onwards. Put the comment on"
            " a line of its own. If the # is part of a file's name, pass journal= a pathlib.Path."
        )
    scheme, separator, rest = text.partition("://")
    if separator and _POSTGRES_SCHEME.fullmatch(scheme):
        return _open_postgres(f"postgresql://{rest}")
    if "cluster" in scheme:
        raise ValueError(
            "journal has no scheme for Redis Cluster. A cluster of one shard works: give its"
            " primary as a redis:// URL."
        )
    if separator and scheme.lower() in _REDIS_SCHEMES:
        return _open_redis(f"{_REDIS_SCHEMES[scheme.lower()]}://{rest}")
    raise ValueError(
        f"journal (or {VARIABLE}) must be {_CHOICES}. It looks like another URL, a mistyped"
        " one, or text with a quote or variable left in it. If it is a file, start it with ./"
    )


def _open_postgres(conninfo: str) -> Store:
    try:
        import psycopg
    except ImportError:  # which it also raises if it finds no libpq
        raise ValueError(
            "journal names a Postgres database, which needs psycopg 3:"
            " pip install 'sume-transport[postgres]'"
        ) from None
    if [int(part) for part in psycopg.__version__.split(".")[:2]] < [3, 3]:
        raise ValueError(
            f"journal needs psycopg 3.3 or later, since {psycopg.__version__} waits for ever on a"
            " silent server: pip install --upgrade 'sume-transport[postgres]'"
        )
    from ._postgres import PostgresJournal

    return _shared(conninfo, PostgresJournal)


def _open_redis(url: str) -> Store:
    try:
        from ._redis import RedisJournal
    except ModuleNotFoundError as error:
        if error.name != "redis":
            raise
        raise ValueError(
            "journal is a Redis URL, which needs redis-py: pip install 'sume-transport[redis]'"
        ) from None
    return _shared(url, RedisJournal)


def _shared(place: Place, make: Callable[[Place], RowJournal]) -> Store:
    return _journals.get(place) or _journals.setdefault(place, make(place))


def adapted(store: Store) -> ListingJournal:
    """The store itself if it is one of ours, or else a wrapper that adds what it lacks."""
    return store if isinstance(store, RowJournal | UsersStore) else UsersStore(store)


# A user's own store


class UsersStore:
    """A store of either protocol, with a scan in place of each listing method that it lacks."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._batches = _Upgrading(store if isinstance(store, BatchJournal) else _OneAtATime(store))

    def __repr__(self) -> str:
        return repr(self._store)

    def owner(self) -> str:
        return self._batches.owner()

    def living(self, owners: Collection[str]) -> set[str]:
        return self._batches.living(owners)

    def look_up(
        self, ids: Collection[str], job_ids: Collection[str], orphans: Collection[Orphans]
    ) -> Found:
        return self._batches.look_up(ids, job_ids, orphans)

    def swap_all(self, swaps: Sequence[Swap]) -> list[bool]:
        return self._batches.swap_all(swaps)

    def records(self) -> list[Record]:
        return self._batches.records()

    def named(self, name: str) -> list[Record]:
        return [record for record in self._listed("named", name) if is_named(record, name)]

    def unfinished(self) -> list[Record]:
        return [record for record in self._listed("unfinished") if record.unfinished]

    def names(self) -> set[str]:
        return {record.name for record in self.records() if record.name}

    def _listed(self, optional_method: str, *arguments: str) -> Iterable[Record]:
        listing = getattr(self._store, optional_method, None)
        return self._batches.upgraded(listing(*arguments)) if callable(listing) else self.records()


class _Upgrading:
    """Serves a user's store in format 2, by upgrading each old record as it is read.

    We cannot migrate such a store, so an old record stays in it until it is replaced or expires.
    """

    def __init__(self, store: BatchJournal) -> None:
        self._store = store
        self._as_stored: dict[str, Format1Record] = {}  # the old records that have been looked up

    def owner(self) -> str:
        return self._store.owner()

    def living(self, owners: Collection[str]) -> set[str]:
        return self._store.living(owners)

    def look_up(
        self, ids: Collection[str], job_ids: Collection[str], orphans: Collection[Orphans]
    ) -> Found:
        asked = {question: _under_every_label(question) for question in orphans}
        found = self._store.look_up(ids, job_ids, set(chain(*asked.values())))
        by_id = {
            record_id: self._upgraded(stored) if isinstance(stored, Record) else stored
            for record_id, stored in found.by_id.items()
        }
        candidates = {each: self._candidates(each, old) for each, old in found.orphans.items()}
        answers = {
            question: _answer(question, chain(*(candidates.get(each, ()) for each in variants)))
            for question, variants in asked.items()
        }
        return found._replace(
            by_id={record_id: record for record_id, record in by_id.items() if record},
            by_job={job_id: self.upgraded(keys) for job_id, keys in found.by_job.items()},
            orphans={question: records for question, records in answers.items() if records},
        )

    def swap_all(self, swaps: Sequence[Swap]) -> list[bool]:
        """The store gets back the very record that it gave, whose label it may have indexed."""
        return self._store.swap_all([(old and self._original(old), new) for old, new in swaps])

    def records(self) -> list[Record]:
        stored = {record.id: record for record in self._store.records()}
        # A job that is made from a webhook's note alone has no row here that a swap could replace.
        return [record for record in upgrade_all(stored.values()) if record.id in stored]

    def upgraded(self, records: Iterable[Record]) -> list[Record]:
        """Returns some records of this store in format 2."""
        return list(filter(None, map(self._upgraded, records)))

    def _upgraded(self, record: Record) -> Record | None:
        if not isinstance(record, Format1Record):
            return record
        self._as_stored[record.id] = record
        return upgrade(record, self._get, self._find)

    def _original(self, record: Record) -> Record:
        stored = self._as_stored.pop(record.id, record)
        return stored if stored.revision == record.revision else record

    def _candidates(self, question: Orphans, records: list[Record]) -> list[Record]:
        """An old key may upgrade to another label, and must not hide the keys behind it."""
        if any(isinstance(record, Format1Record) for record in records):
            unlimited = question._replace(limit=NO_LIMIT)
            records = self._store.look_up((), (), [unlimited]).orphans.get(unlimited, [])
        return self.upgraded(records)

    def _get(self, record_id: str) -> Record | None:
        stored = self._store.look_up([record_id], (), ()).by_id.get(record_id)
        return stored if isinstance(stored, Record) else None

    def _find(self, job_id: str) -> Record | None:
        return next(iter(self._store.look_up((), [job_id], ()).by_job.get(job_id, ())), None)


def _under_every_label(question: Orphans) -> list[Orphans]:
    return [question, *(question._replace(label=label) for label in former_labels(question.label))]


def _answer(question: Orphans, candidates: Iterable[Record]) -> list[Record]:
    """Returns the oldest of each owner, among those that have the label now."""
    admitted = {record.id: record for record in candidates if question.admits(record)}
    return oldest_of_each_owner(admitted.values(), question.limit)


class _OneAtATime:
    """Serves batches from a `Journal`. A `swap_all` that raises may have made any of its swaps."""

    def __init__(self, store: Journal) -> None:
        self._store = store

    def owner(self) -> str:
        return self._store.owner()

    def living(self, owners: Collection[str]) -> set[str]:
        return {owner for owner in set(owners) if self._store.alive(owner)}

    def look_up(
        self, ids: Collection[str], job_ids: Collection[str], orphans: Collection[Orphans]
    ) -> Found:
        scan = cache(self.records)  # once at most, however many questions need it
        by_id = {record_id: self._get(record_id) for record_id in ids}
        by_job = {job_id: self._find(job_id) for job_id in job_ids}
        answers = {question: self._orphans(question, scan) for question in orphans}
        return Found(
            {record_id: record for record_id, record in by_id.items() if record},
            {job_id: [record] for job_id, record in by_job.items() if record},
            {question: records for question, records in answers.items() if records},
        )

    def swap_all(self, swaps: Sequence[Swap]) -> list[bool]:
        return [self._swap(old, new) for old, new in swaps]

    def records(self) -> list[Record]:
        return list(self._store.records())

    def _get(self, record_id: str) -> Record | CorruptRecord | None:
        try:
            return self._store.get(record_id)
        except CorruptRecord as error:
            return error

    def _find(self, job_id: str) -> Record | None:
        try:
            return self._store.find(job_id)
        except CorruptRecord:
            return None

    def _swap(self, old: Record | None, new: Record) -> bool:
        try:
            return bool(self._store.swap(old, new))
        except CorruptRecord:  # what is stored is not `old`
            return False

    def _orphans(self, question: Orphans, scan: Callable[[], Iterable[Record]]) -> list[Record]:
        first: list[Record] = []
        with suppress(CorruptRecord):  # the scan may get past it
            record = self._store.orphan(question.label)
            if record is None:
                return []
            if question.admits(record):
                first = [record]
        if len(first) == question.limit:
            return first
        try:
            candidates = list(filter(question.admits, scan()))
        except CorruptRecord:  # the store can show no more than that one
            return first
        living = self.living({record.owner for record in candidates if record.owner})
        orphans = (record for record in candidates if record.owner not in living)
        return oldest_of_each_owner(orphans, question.limit)
