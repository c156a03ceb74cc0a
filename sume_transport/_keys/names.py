"""`operation`: a name that stands for one job."""

from contextvars import ContextVar
from uuid import UUID

from .._settings import flag
from .identity import Name, digest

LIFETIME = 30 * 24 * 3600.0  # seconds from a name's last use

current_name: ContextVar[Name | None] = ContextVar("sume_transport.operation", default=None)


class operation:
    """One name, one job: however often the block runs, its submit buys at most one.

    Names nest. With `any_body`, a rerun whose body has changed gets the earlier job back, where it
    would otherwise get an `IdempotencyConflict`.
    """

    def __init__(self, name: str | int | UUID, *, any_body: bool = False) -> None:
        # The text of another object may differ between runs, and with it the key.
        if isinstance(name, bool) or not isinstance(name, str | int | UUID):
            kind = type(name).__name__
            raise TypeError(f"An operation's name must be a str, an int or a UUID, not {kind}.")
        if not str(name).strip():
            raise ValueError("An operation's name must not be empty.")
        self._name = str(name)
        self._any_body = flag("any_body", any_body)

    def __enter__(self) -> None:
        outer = current_name.get()
        parts, any_body = outer[:2] if outer else ((), False)
        current_name.set(Name((*parts, self._name), any_body or self._any_body, outer))

    def __exit__(self, *_: object) -> None:
        name = current_name.get()
        current_name.set(name.outer if name else None)


def record_id(name: Name, origin: str, path: str) -> str:
    """Sume remembers the keys that are made from this, so it can never change."""
    return "op-" + digest(origin, path, *name.parts)
