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
    """Poll a job until it ends, and return it. `job` is its id, or the submit's response.

    `client` is an enabled httpx `Client` or requests `Session`. `timeout` is in seconds, or None
    for no limit. `on_status` is called with each new status.

    Raises `JobFailed`, `JobCanceled` or `WaitTimeout`, or `APIError` if Sume refuses a poll.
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
    """Submit a job and wait for it, both within `timeout`. Other arguments are `client.post`'s.

    A job that fails in a way worth a retry is submitted again, at most `resubmits` times.
    `operation` names the job, as a `with operation(...)` round the call would.

    Raises what `wait` does, `APIError` for a refused submit, and the client library's own error for
    one that gets no answer.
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
