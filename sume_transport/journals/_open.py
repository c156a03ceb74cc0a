"""From the `journal` setting to a journal. Nothing is read, made or connected until it is used.

A path, a URL or "memory" names one of our stores, and a process has one object for each. The
setting may also be a store of the user's own. The last part of this file wraps such a store, so
that the rest of the package can treat it as one of ours.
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

_Place = TypeVar("_Place", str, Path)
Where = str | os.PathLike[str] | Store | None

VARIABLE = "SUME_TRANSPORT_JOURNAL"

_NO_LIMIT = 1_000_000  # stands for "all of them", since `Orphans.limit` has to be a number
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
# Text that is not taken for a path. A mistyped URL must not quietly become a local file, which no
# other replica would share.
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
    """Move each journal's log into its file, and disconnect. Call it at exit, after the last write.

    A later write still works, and this process keeps its keys until it is gone.
    """
    for journal in list(_journals.values()):
        journal.at_exit()


def missing_file(where: Where) -> Path | None:
    """The journal's path, if it is a file that does not exist yet."""
    place = _located(where)
    path = _expanded(place) if isinstance(place, os.PathLike) else None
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
    """Returns a Path for a file, None for blank text, and a str for "memory" or a server."""
    text = text.strip()
    if text.lower() == "memory":
        return "memory"
    if _NO_PATH.search(text) or _POSTGRES_KEYWORDS.match(text) or _COMMENT.search(text):
        return text
    return _expanded(text) if text else None


def _expanded(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path's can raise)


def _open_memory() -> Store:
    from ._sqlite import MemoryJournal

    return _shared("memory", lambda _: MemoryJournal())


def _open_file(path: os.PathLike[str]) -> Store:
    from ._sqlite import SQLiteJournal

    name = os.fsdecode(path)
    if "\0" in name or re.match(r"[\w+]{2,}:/", name):
        raise ValueError("journal is not a valid file path. If it is a URL, pass it as a str.")
    return _shared(Path(os.path.realpath(_expanded(name))), SQLiteJournal)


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


def _shared(place: _Place, make: Callable[[_Place], RowJournal]) -> Store:
    """If two threads race here, both get the journal that was stored first."""
    return _journals.get(place) or _journals.setdefault(place, make(place))


# A user's own store


def adapted(store: Store) -> ListingJournal:
    """The store itself if it is one of ours, or else a wrapper that adds what it lacks."""
    return store if isinstance(store, RowJournal | _UsersStore) else _UsersStore(store)


class _UsersStore:
    """A user's store, with the two things that ours have and it may lack.

    Listings: where it has no `named` or `unfinished`, we scan its records.

    Format 2: we cannot migrate it, so an old record stays there until it is replaced or expires.
    Each is upgraded as it is read.
    """

    def __init__(self, store: Store) -> None:
        self._given = store
        self._store = store if isinstance(store, BatchJournal) else _OneAtATime(store)
        self._as_stored: dict[str, Format1Record] = {}  # the old records that have been looked up

    def __repr__(self) -> str:
        return repr(self._given)

    def owner(self) -> str:
        return self._store.owner()

    def living(self, owners: Collection[str]) -> set[str]:
        return self._store.living(owners)

    def look_up(
        self, ids: Collection[str], job_ids: Collection[str], orphans: Collection[Orphans]
    ) -> Found:
        # An old key is still stored under its old label, so each question is asked under those too.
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
            by_job={job_id: self._all_upgraded(keys) for job_id, keys in found.by_job.items()},
            orphans={question: records for question, records in answers.items() if records},
        )

    def swap_all(self, swaps: Sequence[Swap]) -> list[bool]:
        """`old` is passed as it was before its upgrade, since the store may index its label."""
        return self._store.swap_all([(old and self._original(old), new) for old, new in swaps])

    def records(self) -> list[Record]:
        stored = {record.id: record for record in self._store.records()}
        # Leave out a job that is made up from a webhook's note, since no swap could replace it.
        return [record for record in upgrade_all(stored.values()) if record.id in stored]

    def named(self, name: str) -> list[Record]:
        return [record for record in self._listed("named", name) if is_named(record, name)]

    def unfinished(self) -> list[Record]:
        return [record for record in self._listed("unfinished") if record.unfinished]

    def names(self) -> set[str]:
        return {record.name for record in self.records() if record.name}

    def _listed(self, optional_method: str, *arguments: str) -> list[Record]:
        listing = getattr(self._given, optional_method, None)
        return self._all_upgraded(listing(*arguments)) if callable(listing) else self.records()

    def _all_upgraded(self, records: Iterable[Record]) -> list[Record]:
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
        """Returns the records that may answer a question, in format 2.

        An old key may have another label once it is upgraded, and then it has used up a place in
        the answer for nothing. So if there is an old key, we ask again with no limit.
        """
        if any(isinstance(record, Format1Record) for record in records):
            unlimited = question._replace(limit=_NO_LIMIT)
            records = self._store.look_up((), (), [unlimited]).orphans.get(unlimited, [])
        return self._all_upgraded(records)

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
        """`Journal.orphan` returns one record, so we scan only if that is not enough."""
        first: list[Record] = []
        with suppress(CorruptRecord):  # the scan may still find sound records
            record = self._store.orphan(question.label)
            if record is None:
                return []
            if question.admits(record):
                first = [record]
        if len(first) == question.limit:
            return first
        try:
            candidates = list(filter(question.admits, scan()))
        except CorruptRecord:  # the store cannot list its records
            return first
        living = self.living({record.owner for record in candidates if record.owner})
        orphans = (record for record in candidates if record.owner not in living)
        return oldest_of_each_owner(orphans, question.limit)
