"""From the `journal` setting to a journal. Nothing is read, made or connected until it is used."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from ._store import RowJournal, Store

Place = TypeVar("Place", str, Path)
Where = str | os.PathLike[str] | Store | None

VARIABLE = "SUME_TRANSPORT_JOURNAL"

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
