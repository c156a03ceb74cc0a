"""`wait` and `run`, for whichever client library."""

from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Any
from uuid import UUID

from ._attach import is_session
from ._flow.drivers import drive, drive_async
from ._httpx.errors import library_of
from ._job import Job

if TYPE_CHECKING:
    from ._adapter.jobs import ClientCalls

Timeout = float | timedelta | None
OnStatus = Callable[[str], object] | None


def wait(client: Any, job: Any, *, timeout: Timeout = 1800, on_status: OnStatus = None) -> Job:
    """Poll a job until it ends, and return it.

    Args:
        client: An enabled `httpx.Client` or `requests.Session`.
        job: The job's id, or the response to its submit.
        timeout: In seconds, or None for no limit.
        on_status: Called with each new status.

    Raises:
        JobFailed: The job failed.
        JobCanceled: The job was canceled.
        WaitTimeout: The time ran out. The job still runs, and still bills.
        APIError: Sume refused a poll for good.
    """
    calls = _calls_of(client, "wait", timeout, on_status)
    return drive(calls.wait(job), calls.clock, calls.perform)


async def wait_async(
    client: Any, job: Any, *, timeout: Timeout = 1800, on_status: OnStatus = None
) -> Job:
    """`wait` for an `AsyncClient`. `on_status` may be a coroutine function."""
    calls = _calls_of(client, "wait_async", timeout, on_status)
    return await drive_async(calls.wait(job), calls.clock, calls.perform_async)


def run(
    client: Any,
    url: Any,
    *,
    timeout: Timeout = 1800,
    resubmits: int = 2,
    on_status: OnStatus = None,
    operation: str | int | UUID | None = None,
    **request: Any,
) -> Job:
    """Submit a job, wait for it, and return it.

    Args:
        client: An enabled `httpx.Client` or `requests.Session`.
        url: The route that takes the submit.
        timeout: In seconds for the submit and the wait together, or None for no limit.
        resubmits: How often a job that fails in a way worth a retry is submitted again.
        on_status: Called with each new status.
        operation: A name for the job, as a `with operation(...)` round the call would give it.
        request: The arguments of `client.post`, such as `json`.

    Raises:
        APIError: Sume refused the submit.
        JournalError: The journal cannot be used. Nothing was sent.

    It also raises what `wait` does, and the client's own error for a submit that gets no answer.
    """
    calls = _calls_of(client, "run", timeout, on_status)
    return drive(calls.run(url, resubmits, operation, request), calls.clock, calls.perform)


async def run_async(
    client: Any,
    url: Any,
    *,
    timeout: Timeout = 1800,
    resubmits: int = 2,
    on_status: OnStatus = None,
    operation: str | int | UUID | None = None,
    **request: Any,
) -> Job:
    """`run` for an `AsyncClient`. `on_status` may be a coroutine function."""
    calls = _calls_of(client, "run_async", timeout, on_status)
    return await drive_async(
        calls.run(url, resubmits, operation, request), calls.clock, calls.perform_async
    )


def _calls_of(client: Any, name: str, timeout: Timeout, on_status: OnStatus) -> "ClientCalls":
    plain, library = name.removesuffix("_async"), library_of(client)
    if library and isinstance(client, library.Client if name == plain else library.AsyncClient):
        from ._httpx.jobs import HttpxCalls

        return HttpxCalls(client, name, timeout, on_status)
    if name == plain and is_session(client):
        from ._requests.jobs import SessionCalls

        return SessionCalls(client, name, timeout, on_status)
    raise TypeError(
        f"{name}() cannot take a {type(client).__name__}. Use {plain}() with an httpx Client or a"
        f" requests Session, and {plain}_async() with an httpx AsyncClient."
    )
