"""One line makes an HTTP client safe for Sume: `client = sume_transport.enable(client)`."""

import importlib as _importlib
import typing as _typing

from ._api import (
    download,
    download_async,
    enable,
    install,
    run,
    run_async,
    uninstall,
    upload,
    upload_async,
    wait,
    wait_async,
)
from ._errors.kinds import (
    APIError,
    IdempotencyConflict,
    InsufficientCredits,
    InvalidWebhook,
    JobCanceled,
    JobFailed,
    JournalError,
    ProviderCapacityExceeded,
    QueueFull,
    RateLimited,
    SumeError,
    WaitTimeout,
)
from ._job import Job
from ._keys.names import operation
from ._redaction.text import redact
from ._sume.advice import next_step

# Imported on first use, since they bring the journal's writer or httpx, and many a process that
# imports this package never calls Sume.
_LAZY = {
    "._calls.outcome": ("CallInfo",),
    "._calls.replay": ("replay",),
    "._clients.transports": ("AsyncSumeTransport", "SumeTransport"),
    "._pending": ("OpenKey", "pending"),
    "._webhooks": ("read_webhook", "read_webhook_async"),
}

if _typing.TYPE_CHECKING:
    from ._calls.outcome import CallInfo
    from ._calls.replay import replay
    from ._clients.transports import AsyncSumeTransport, SumeTransport
    from ._pending import OpenKey, pending
    from ._webhooks import read_webhook, read_webhook_async
else:

    def __getattr__(name: str) -> object:
        for module, names in _LAZY.items():
            if name in names:
                return getattr(_importlib.import_module(module, __name__), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return list({*globals(), *__all__})


__all__ = [
    "APIError",
    "AsyncSumeTransport",
    "CallInfo",
    "IdempotencyConflict",
    "InsufficientCredits",
    "InvalidWebhook",
    "Job",
    "JobCanceled",
    "JobFailed",
    "JournalError",
    "OpenKey",
    "ProviderCapacityExceeded",
    "QueueFull",
    "RateLimited",
    "SumeError",
    "SumeTransport",
    "WaitTimeout",
    "download",
    "download_async",
    "enable",
    "install",
    "next_step",
    "operation",
    "pending",
    "read_webhook",
    "read_webhook_async",
    "redact",
    "replay",
    "run",
    "run_async",
    "uninstall",
    "upload",
    "upload_async",
    "wait",
    "wait_async",
]

# So that tracebacks, spans and pickles name an error as its users do.
for _error in (SumeError, *SumeError.__subclasses__(), *APIError.__subclasses__()):
    _error.__module__ = __name__
