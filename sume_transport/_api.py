"""The public functions that take a client, of whichever library.

Each imports what it needs when it is called, so that importing this package stays quick, and a
program on one library never imports another.
"""

import os
from collections.abc import Callable, Mapping
from datetime import timedelta
from pathlib import Path
from types import EllipsisType
from typing import TYPE_CHECKING, Any, TypeVar, Unpack
from uuid import UUID

import wrapt

from ._clients import hooks, is_httpx_client, is_session
from ._io import ASYNC, BLOCKING, run_blocking
from ._job import Job
from ._settings import Options, Settings

if TYPE_CHECKING:
    from ._clients.admission import Guard
    from ._clients.client import Client, JobRequester

C = TypeVar("C")
Timeout = float | timedelta | None
OnStatus = Callable[[str], object] | None
FilePath = str | os.PathLike[str]

_unhooks: set[Callable[[], None]] = set()
_for_unchanged_script: "Guard | None" = None  # what the script's own `uninstall` goes back to


# Protecting clients


def enable(client: C, **settings: Unpack[Options]) -> C:
    """Make a client's Sume calls safe, in place, and return it.

    It keeps its proxies, mounts, TLS and limits. Enabling it again changes only the settings that
    are given.

    Args:
        client: An httpx or httpx2 `Client` or `AsyncClient`, or a `requests.Session`.
        settings: Such as `journal`, `max_wait` and `raise_on`. See docs/reference.md.

    Raises:
        TypeError: The client is of another kind, or a setting is unknown or has the wrong type.
        ValueError: A setting has a wrong value.
    """
    if is_httpx_client(client, "Client") or is_httpx_client(client, "AsyncClient"):
        from ._clients import httpx

        httpx.enable(client, settings)
    elif is_session(client):
        from ._clients import requests

        requests.enable(client, settings)
    else:
        kind = f"{type(client).__module__}.{type(client).__qualname__}"
        raise TypeError(
            f"enable() takes an httpx Client or AsyncClient, or a requests Session, not {kind}."
            " For urllib, and for functions such as requests.post(), use install()."
        )
    return client


def install(**settings: Unpack[Options]) -> None:
    """Enable every client in the process, made before or after, until `uninstall`.

    That covers httpx, httpx2, requests and urllib. A client with settings of its own keeps them.
    Installing again replaces the settings.

    Args:
        settings: As for `enable`.

    Raises:
        TypeError: A setting is unknown or has the wrong type.
        ValueError: A setting has a wrong value.
    """
    _install(Settings(), settings)


def install_for_unchanged_script(*, resume: bool = False) -> None:
    """`install`, for a script that knows nothing of us, and so can handle none of our errors."""
    global _for_unchanged_script
    settings = Settings(unchanged_script=True, raise_on="never", resume=resume)
    _for_unchanged_script = _install(settings, {})


def uninstall() -> None:
    """Undo `install`. Clients that were enabled one by one stay enabled."""

    from ._redaction.hooks import start_redacting, stop_redacting

    global _for_unchanged_script
    with hooks.lock:
        if _for_unchanged_script and hooks.installed is not _for_unchanged_script:
            hooks.installed = _for_unchanged_script
            start_redacting("install")
            return
        hooks.installed = _for_unchanged_script = None
        while _unhooks:
            _unhooks.pop()()
        stop_redacting("install")


def _install(settings: Settings, options: Mapping[str, Any]) -> "Guard":
    from ._clients.admission import Guard
    from ._redaction.hooks import stop_redacting

    with hooks.lock:
        guard = hooks.installed = Guard(settings, options, "install")
        if not guard.settings.redact_logs:
            stop_redacting("install")
    # Each runs at once if its library has been imported, and otherwise when it is.
    wrapt.register_post_import_hook(_install_in_httpx, "httpx")
    wrapt.register_post_import_hook(_install_in_httpx, "httpx2")
    wrapt.register_post_import_hook(_install_in_requests, "requests")
    wrapt.register_post_import_hook(_install_in_urllib, "urllib.request")
    return guard


def _install_in_httpx(library: Any) -> None:
    from ._clients import httpx

    _hook(lambda: httpx.install(library), httpx.uninstall)


def _install_in_requests(module: Any) -> None:
    if hasattr(module, "Session"):  # and not an application's module of the same name
        from ._clients.requests import HOOKS

        _hook(HOOKS.install, HOOKS.uninstall)


def _install_in_urllib(_module: Any) -> None:
    from ._clients.urllib import HOOKS

    _hook(HOOKS.install, HOOKS.uninstall)


def _hook(hook: Callable[[], None], unhook: Callable[[], None]) -> None:
    with hooks.lock:
        if hooks.installed:
            _unhooks.add(unhook)
            hook()


# Jobs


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
    return run_blocking(_requester(_blocking(client, "wait"), timeout, on_status).wait(job))


async def wait_async(
    client: Any, job: Any, *, timeout: Timeout = 1800, on_status: OnStatus = None
) -> Job:
    """`wait` for an `AsyncClient`. `on_status` may be a coroutine function."""
    return await _requester(_async(client, "wait"), timeout, on_status).wait(job)


def run(
    client: Any,
    url: Any,
    *,
    timeout: Timeout | EllipsisType = ...,
    resubmits: int = 2,
    on_status: OnStatus = None,
    operation: str | int | UUID | None = None,
    step: str | int | UUID | None = None,
    **request: Any,
) -> Job:
    """Submit a job, wait for it, and return it.

    Args:
        client: An enabled `httpx.Client` or `requests.Session`.
        url: The route that takes the submit.
        timeout: In seconds for the submit and the wait together, or None for no limit. The
            default is 30 minutes from when the job is accepted, and a place in a line that is
            moving never times out.
        resubmits: How often a job that fails in a way worth a retry is submitted again.
        on_status: Called with each new status.
        operation: A name for the job, as a `with operation(...)` around the call would give it.
        step: Likewise, as a `with step(...)` around it would.
        request: The arguments of `client.post`, such as `json`.

    Raises:
        APIError: Sume refused the submit.
        JournalError: The journal cannot be used. Nothing was sent.
        BudgetExceeded: The job would pass the cap of the `replay`. Nothing was sent.

    It also raises what `wait` does, and the client's own error for a submit that gets no answer.
    """
    requester = _requester(_blocking(client, "run"), timeout, on_status)
    return run_blocking(requester.run(url, resubmits, request, operation=operation, step=step))


async def run_async(
    client: Any,
    url: Any,
    *,
    timeout: Timeout | EllipsisType = ...,
    resubmits: int = 2,
    on_status: OnStatus = None,
    operation: str | int | UUID | None = None,
    step: str | int | UUID | None = None,
    **request: Any,
) -> Job:
    """`run` for an `AsyncClient`. `on_status` may be a coroutine function."""
    requester = _requester(_async(client, "run"), timeout, on_status)
    return await requester.run(url, resubmits, request, operation=operation, step=step)


def cancel(client: Any, job_id: str) -> Job:
    """Ask Sume to cancel a job, which it does only while the job is queued.

    The journal learns of the cancellation, and of the refund. It is safe to call twice.

    Args:
        client: An enabled `httpx.Client` or `requests.Session`.
        job_id: As an error, `jobs` or a submit's response gives it.

    Returns:
        The job. Its status is "canceled", or "failed" if it had failed already.

    Raises:
        APIError: The job has started and will still bill, or has completed, as `job_status` shows.
            Or Sume refused the request.
    """
    from ._clients.client import cancel_job

    return run_blocking(cancel_job(_blocking(client, "cancel"), job_id))


async def cancel_async(client: Any, job_id: str) -> Job:
    """`cancel` for an `AsyncClient`."""
    from ._clients.client import cancel_job

    return await cancel_job(_async(client, "cancel"), job_id)


def _requester(client: "Client", timeout: object, on_status: OnStatus) -> "JobRequester":
    from ._clients.client import JobRequester

    return JobRequester(client, timeout, on_status)


# Files


def upload(client: Any, file: FilePath | bytes, *, content_type: str | None = None) -> str:
    """Upload a file to Sume, and return the link that a submit is to name.

    Inside `replay`, a file that Sume still has from an earlier run is not sent again.

    Args:
        client: An enabled `httpx.Client` or `requests.Session` that has the API key.
        file: A path, or the file's bytes. From 1 byte to 2 GiB.
        content_type: Such as "image/png". By default it is worked out from the bytes and the name.

    Raises:
        OSError: The file is missing, unreadable or a folder. Nothing was sent.
        ValueError: The file is empty or too large. Nothing was sent.
        SumeError: The file changed while it was sent, or Sume gave no link.

    A refusal, or a network error that outlasts the retries, raises as it does on that client.
    """
    from ._transfers.upload import send_file

    return run_blocking(send_file(_blocking(client, "upload"), file, content_type))


async def upload_async(
    client: Any, file: FilePath | bytes, *, content_type: str | None = None
) -> str:
    """`upload` for an `httpx.AsyncClient`, on asyncio or trio."""
    from ._transfers.upload import send_file

    return await send_file(_async(client, "upload"), file, content_type)


def download(client: Any, source: Job | str, path: FilePath) -> Path:
    """Save a job's main artifact, or any link, and return the path.

    The file is written whole or not at all. A download that is cut resumes, or else starts again.
    A file that already is the job's result is left alone.

    Args:
        client: An enabled `httpx.Client` or `requests.Session`.
        source: A completed `Job`, or a link.
        path: The file to write or replace. Missing folders are made.

    Raises:
        OSError: The path is a folder, or cannot be written.
        ValueError: The source is not a link, or is a job with no artifact.
        SumeError: The job has not completed, or the file never arrived intact.

    A refusal, or a network error that outlasts the retries, raises as it does on that client.
    """
    from ._transfers.download import save_file

    return run_blocking(save_file(_blocking(client, "download"), source, path))


async def download_async(client: Any, source: Job | str, path: FilePath) -> Path:
    """`download` for an `httpx.AsyncClient`, on asyncio or trio."""
    from ._transfers.download import save_file

    return await save_file(_async(client, "download"), source, path)


# From the caller's client to our face over it


def _blocking(client: Any, function: str) -> "Client":
    if is_httpx_client(client, "Client"):
        from ._clients.httpx import HttpxClient

        return HttpxClient(client, function, BLOCKING)
    if is_session(client):
        from ._clients.requests import RequestsClient

        return RequestsClient(client, function)
    raise TypeError(
        f"{function}() takes an httpx Client or a requests Session, not {type(client).__name__}."
        f" With an AsyncClient, use {function}_async()."
    )


def _async(client: Any, function: str) -> "Client":
    if is_httpx_client(client, "AsyncClient"):
        from ._clients.httpx import HttpxClient

        return HttpxClient(client, function, ASYNC)
    raise TypeError(
        f"{function}_async() takes an httpx AsyncClient, not {type(client).__name__}. With a Client"
        f" or a Session, use {function}()."
    )
