"""The settings, and the checks that make a wrong one fail at once, by name."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import timedelta
from decimal import Decimal, InvalidOperation
from typing import TYPE_CHECKING, Any, Literal, TypedDict
from uuid import UUID

from ._redaction.text import printable
from .journals._open import Where

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider
    from opentelemetry.trace import TracerProvider

RaiseOn = Literal["job", "any", "never"]
CallerKeys = Literal["keep", "replace"]

LONGEST = 10 * 365 * 24 * 3600.0  # what an infinite time becomes, so that any timer can hold it


class Options(TypedDict, total=False):
    """The keyword arguments of `enable`, `install` and the transports."""

    base_url: str | Iterable[str] | None
    journal: Where
    raise_on: RaiseOn
    max_attempts: int
    max_wait: float | timedelta
    caller_keys: CallerKeys | None
    resume: bool
    recovery_window: float | timedelta
    submit_paths: str | Iterable[str]
    redact_logs: bool
    tracer_provider: "TracerProvider | None"
    meter_provider: "MeterProvider | None"


@dataclass(frozen=True, slots=True, repr=False)  # a journal's URL may hold a password
class Settings:
    base_url: tuple[str, ...] = ()
    journal: Where = None
    raise_on: RaiseOn = "job"
    max_attempts: int = 6
    max_wait: float = 600.0
    caller_keys: CallerKeys | None = None
    resume: bool = False
    recovery_window: float = 24 * 3600.0
    submit_paths: tuple[str, ...] = ()
    redact_logs: bool = True
    tracer_provider: "TracerProvider | None" = None
    meter_provider: "MeterProvider | None" = None
    fresh: bool = False
    operation: str | None = None
    step: str | None = None
    unchanged_script: bool = False  # under `sume-transport run`

    def updated(self, options: Mapping[str, Any]) -> "Settings":
        return replace(self, **_checked(options, Options.__annotations__, "setting"))

    def as_options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in Options.__annotations__}

    def for_request(self, overrides: object) -> "Settings":
        if overrides is None:
            return self
        if not isinstance(overrides, Mapping):
            raise TypeError('extensions["sume"] must be a dict, such as {"max_wait": 5}')
        return replace(self, **_checked(overrides, _PER_REQUEST, "setting for one request"))


def seconds(name: str, value: object) -> float:
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(_must_be(name, "a number of seconds or a timedelta", value))
    if not value >= 0:
        raise ValueError(_must_be(name, "zero or more seconds", value))
    return float(min(value, LONGEST))


def count(name: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(_must_be(name, "a whole number", value))
    if value < least:
        raise ValueError(_must_be(name, f"{least} or more", value))
    return value


def amount(name: str, value: object) -> Decimal:
    """In USD. Text may come from a command line or a variable, and have a dollar sign."""
    expected = "an amount in USD from zero up, such as 25 or 0.50"
    if isinstance(value, bool) or not isinstance(value, int | float | str | Decimal):
        raise TypeError(_must_be(name, expected, value))
    try:
        usd = Decimal(str(value).strip().removeprefix("$"))
    except InvalidOperation:
        raise ValueError(_must_be(name, expected, value)) from None
    if not usd.is_finite() or usd < 0:
        raise ValueError(_must_be(name, expected, value))
    return usd


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(_must_be(name, "True or False", value))
    return value


def name_text(what: str, name: object) -> str:
    # The text of another object may differ between runs, and with it the key.
    if isinstance(name, bool) or not isinstance(name, str | int | UUID):
        raise TypeError(f"{what} must be a str, an int or a UUID, not {type(name).__name__}.")
    if not str(name).strip():
        raise ValueError(f"{what} must not be empty.")
    return str(name)


def _one_of(*choices: str | None) -> Callable[[str, object], object]:
    def check(name: str, value: object) -> object:
        if value not in choices:
            raise ValueError(_must_be(name, " or ".join(map(repr, choices)), value))
        return value

    return check


def _provider(method: str) -> Callable[[str, object], object]:
    def check(name: str, value: object) -> object:
        if value is not None and not hasattr(value, method):
            raise TypeError(_must_be(name, f"an OpenTelemetry provider, with {method}()", value))
        return value

    return check


def _texts(name: str, value: object) -> tuple[str, ...]:
    values = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    texts = []
    for item in values:
        if isinstance(item, str) or hasattr(item, "netloc"):  # a client's own base_url will do
            texts.append(str(item).strip())
        elif item is not None:
            raise TypeError(_must_be(name, "a string or a list of strings", value))
    return tuple(filter(None, texts))


def _paths(name: str, value: object) -> tuple[str, ...]:
    paths = tuple("/" + path.strip("/") for path in _texts(name, value))
    for path in paths:
        if not path.startswith("/v1/"):
            raise ValueError(_must_be(name, "paths under /v1, such as '/v1/images'", path))
    return paths


_CHECKS: dict[str, Callable[[str, object], object]] = {
    "base_url": _texts,
    "journal": lambda _name, value: value,  # checked as it is opened
    "raise_on": _one_of("job", "any", "never"),
    "max_attempts": count,
    "max_wait": seconds,
    "caller_keys": _one_of("keep", "replace", None),
    "resume": flag,
    "recovery_window": seconds,
    "submit_paths": _paths,
    "redact_logs": flag,
    "tracer_provider": _provider("get_tracer"),
    "meter_provider": _provider("get_meter"),
    "fresh": flag,
    "operation": name_text,
    "step": name_text,
}
_PER_REQUEST = (
    *("raise_on", "max_attempts", "max_wait", "caller_keys"),
    *("resume", "recovery_window", "fresh", "operation", "step"),
)


def _checked(options: Mapping[str, Any], allowed: Iterable[str], kind: str) -> dict[str, Any]:
    for name in options:
        if name not in allowed:
            raise TypeError(f"{name!r} is not a {kind}. Choose from: {', '.join(allowed)}.")
    return {name: _CHECKS[name](name, value) for name, value in options.items()}


def _must_be(name: str, expected: str, value: object) -> str:
    return f"{name} must be {expected}, not {printable(repr(value), 80)}"
