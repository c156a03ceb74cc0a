"""One line makes an HTTP client safe for Sume: `client = sume_transport.enable(client)`."""

import importlib as _importlib
import typing as _typing

from ._api import (
    cancel,
    cancel_async,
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
from ._errors import (
    APIError,
    BudgetExceeded,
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
from ._keys.names import operation, step
from ._redaction.text import redact
from ._sume.replies import next_step

# Imported on first use, since they bring the journal's writer or httpx, and many a process that
# imports this package never calls Sume.
_LAZY = {
    "._calls.call": ("CallInfo",),
    "._keys.runs": ("replay",),
    "._clients.transports": ("AsyncSumeTransport", "SumeTransport"),
    "._history": ("JobEntry", "OpenKey", "jobs", "pending", "redo"),
    "._webhooks": ("read_webhook", "read_webhook_async"),
}

if _typing.TYPE_CHECKING:
    from ._calls.call import CallInfo
    from ._clients.transports import AsyncSumeTransport, SumeTransport
    from ._history import JobEntry, OpenKey, jobs, pending, redo
    from ._keys.runs import replay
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
    "BudgetExceeded",
    "CallInfo",
    "IdempotencyConflict",
    "InsufficientCredits",
    "InvalidWebhook",
    "Job",
    "JobCanceled",
    "JobEntry",
    "JobFailed",
    "JournalError",
    "OpenKey",
    "ProviderCapacityExceeded",
    "QueueFull",
    "RateLimited",
    "SumeError",
    "SumeTransport",
    "WaitTimeout",
    "cancel",
    "cancel_async",
    "download",
    "download_async",
    "enable",
    "install",
    "jobs",
    "next_step",
    "operation",
    "pending",
    "read_webhook",
    "read_webhook_async",
    "redact",
    "redo",
    "replay",
    "run",
    "run_async",
    "step",
    "uninstall",
    "upload",
    "upload_async",
    "wait",
    "wait_async",
]

# So that tracebacks, spans and pickles name an error as its users do.
for _error in (SumeError, *SumeError.__subclasses__(), *APIError.__subclasses__()):
    _error.__module__ = __name__
