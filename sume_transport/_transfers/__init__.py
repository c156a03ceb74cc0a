"""`upload` and `download`.

The decisions are two flows, `sending.upload` and `fetching.download`. Their requests go through the
caller's own client, so its transport retries them, traces them and hashes what is uploaded.
"""

from pathlib import Path
from typing import Any

from .._job import Job
from . import fetching, sending
from .files import FilePath
from .runner import run, run_async


def upload(client: Any, file: FilePath | bytes, *, content_type: str | None = None) -> str:
    """Upload a file to Sume, and return the link that a submit is to name.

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
    return run("upload", client, lambda context: sending.upload(context, file, content_type))


async def upload_async(
    client: Any, file: FilePath | bytes, *, content_type: str | None = None
) -> str:
    """`upload` for an `httpx.AsyncClient`, on asyncio or trio."""
    return await run_async(
        "upload", client, lambda context: sending.upload(context, file, content_type)
    )


def download(client: Any, source: Job | str, path: FilePath) -> Path:
    """Save a job's main artifact, or any link, and return the path.

    The file is written whole or not at all. A download that is cut resumes, or else starts again.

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
    return run("download", client, lambda context: fetching.download(context, source, path))


async def download_async(client: Any, source: Job | str, path: FilePath) -> Path:
    """`download` for an `httpx.AsyncClient`, on asyncio or trio."""
    return await run_async(
        "download", client, lambda context: fetching.download(context, source, path)
    )
