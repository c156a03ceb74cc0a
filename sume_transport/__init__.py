"""One line makes an HTTP client safe for Sume: `client = sume_transport.enable(client)`."""

import typing as _typing

from ._attach import enable, install, uninstall
from ._calls.outcome import CallInfo
from ._calls.replay import replay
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
from ._pending import OpenKey, pending
from ._redaction.text import redact
from ._sume.advice import next_step
from ._transfers import download, download_async, upload, upload_async
from ._wait import run, run_async, wait, wait_async
from ._webhooks import read_webhook, read_webhook_async

if _typing.TYPE_CHECKING:
    from ._httpx.transports import AsyncSumeTransport, SumeTransport
else:

    def __getattr__(name: str) -> type:
        """The transports import httpx, which a program on requests or urllib has no use for."""
        if name not in ("SumeTransport", "AsyncSumeTransport"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from ._httpx import transports

        return getattr(transports, name)

    def __dir__() -> list[str]:
        return [*globals(), "SumeTransport", "AsyncSumeTransport"]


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
