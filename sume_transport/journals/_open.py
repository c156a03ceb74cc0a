"""From the `journal` setting to a journal. Nothing is read, made or connected until it is used."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from ._memory import MemoryJournal
from ._store import Store

Place = TypeVar("Place", str, Path)
Where = str | os.PathLike[str] | Store | None

VARIABLE = "SUME_TRANSPORT_JOURNAL"

_CHOICES = 'a file path, a redis:// URL, "memory" or an object of the Journal protocol'
_REDIS_SCHEMES = {
    "redis": "redis",
    "rediss": "rediss",
    "unix": "unix",
    "valkey": "redis",
    "valkeys": "rediss",
    "redis+sentinel": "redis+sentinel",
    "rediss+sentinel": "rediss+sentinel",
}
# A near miss must not quietly become a file, which no other replica would share.
_NO_PATH = re.compile(
    r"""
      :// | \$\{                                    # a URL, or a variable left unexpanded
    | ^(?! [/.~] | [a-z]:[/\\] ) .*? ([:$"'] | //)  # the same, mistyped; ./ makes it a path
    | ^(redis|valkey|sqlite|none)$
    """,
    re.IGNORECASE | re.VERBOSE,
)
_PLATFORMS_WITHOUT_LASTING_DISK = {
    "AWS_LAMBDA_FUNCTION_NAME": "AWS Lambda",
    "KUBERNETES_SERVICE_HOST": "Kubernetes",  # before K_SERVICE, which Knative sets too
    "K_SERVICE": "Cloud Run",
    "CLOUD_RUN_JOB": "Cloud Run",
}

_journals: dict[str | Path, Store] = {}


def open_journal(where: Where) -> Store:
    """This process's one journal for that place. None or "" stands for `default_location()`."""
    where = _located(where)
    if isinstance(where, os.PathLike):
        return _open_file(where)
    if isinstance(where, str):
        return _shared(where, lambda _: MemoryJournal()) if where == "memory" else _open_url(where)
    if isinstance(where, Store) and not isinstance(where, type):
        return where
    raise TypeError(f"journal must be {_CHOICES}, not {type(where).__name__}.")


def close_journal(path: Path) -> None:
    """Let go of a file that this process will not use again."""
    journal = _journals.pop(Path(os.path.realpath(path)), None)
    if journal:
        journal.close()  # type: ignore[union-attr]


def missing_file(where: Where) -> Path | None:
    """The journal's path, if it is a file that does not exist yet."""
    place = _located(where)
    path = Path(os.path.expanduser(place)) if isinstance(place, os.PathLike) else None  # noqa: PTH111
    return path if path and not os.path.exists(path) else None  # noqa: PTH110 (Path's can raise)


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
    platforms = _PLATFORMS_WITHOUT_LASTING_DISK.items()
    return next((name for variable, name in platforms if os.environ.get(variable)), None)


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
    if _NO_PATH.search(text):
        return text
    return Path(os.path.expanduser(text)) if text else None  # noqa: PTH111 (Path's can raise)


def _open_file(path: os.PathLike[str]) -> Store:
    from ._sqlite import SQLiteJournal

    name = os.fsdecode(path)
    if "\0" in name or re.match(r"[\w+]{2,}:/", name):
        raise ValueError("journal is not a valid file path. If it is a URL, pass it as a str.")
    return _shared(Path(os.path.realpath(os.path.expanduser(name))), SQLiteJournal)  # noqa: PTH111


def _open_url(url: str) -> Store:
    scheme, separator, rest = url.partition("://")
    if "cluster" in scheme:
        raise ValueError("journal must name one Redis server, or Sentinels: Cluster does not work.")
    if not separator or scheme.lower() not in _REDIS_SCHEMES:
        # The value is not shown, since it may hold a password.
        raise ValueError(
            f"journal (or {VARIABLE}) must be {_CHOICES}. It looks like another URL, a mistyped"
            " one, or text with a quote or variable left in it. If it is a file, start it with ./"
        )
    try:
        from ._redis import RedisJournal
    except ModuleNotFoundError as error:
        if error.name != "redis":
            raise
        raise ValueError(
            "journal is a Redis URL, which needs redis-py: pip install 'sume-transport[redis]'"
        ) from None
    return _shared(f"{_REDIS_SCHEMES[scheme.lower()]}://{rest}", RedisJournal)


def _shared(place: Place, make: Callable[[Place], Store]) -> Store:
    return _journals.get(place) or _journals.setdefault(place, make(place))
