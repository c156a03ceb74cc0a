"""One line makes an httpx client safe for Sume: `client = sume_transport.enable(client)`."""

from ._calls.outcome import CallInfo
from ._calls.replay import replay
from ._errors.kinds import (
    APIError,
    IdempotencyConflict,
    InsufficientCredits,
    JobCanceled,
    JobFailed,
    JournalError,
    ProviderCapacityExceeded,
    QueueFull,
    RateLimited,
    SumeError,
    WaitTimeout,
)
from ._httpx.attach import enable, install, uninstall
from ._httpx.jobs import run, run_async, wait, wait_async
from ._httpx.transports import AsyncSumeTransport, SumeTransport
from ._job import Job
from ._keys.names import operation
from ._pending import OpenKey, pending
from ._redaction.text import redact
from ._sume.advice import next_step

__all__ = [
    "APIError",
    "AsyncSumeTransport",
    "CallInfo",
    "IdempotencyConflict",
    "InsufficientCredits",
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
    "enable",
    "install",
    "next_step",
    "operation",
    "pending",
    "redact",
    "replay",
    "run",
    "run_async",
    "uninstall",
    "wait",
    "wait_async",
]

# So that tracebacks, spans and pickles name an error as its users do.
for _error in (SumeError, *SumeError.__subclasses__(), *APIError.__subclasses__()):
    _error.__module__ = __name__
