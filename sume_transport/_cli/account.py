"""Reading a Sume account, for the commands that ask about its jobs."""

import os
from collections.abc import Iterator
from typing import Self

import httpx

from .. import APIError, enable
from .._sume.origins import Origins, split
from .._sume.replies import JobView, Reply
from .._sume.routes import api_route, list_page
from .._sume.values import parse_json
from .console import Failure


class Account:
    """The account of SUME_API_KEY. It has a journal of its own, since a read can settle a key."""

    def __init__(self, max_wait: float) -> None:
        api_key = os.environ.get("SUME_API_KEY", "").strip().strip("'\"")
        if not api_key:
            raise Failure("Set SUME_API_KEY to ask Sume.", 2)
        if not api_key.isascii():
            raise Failure(
                "SUME_API_KEY has a character that is not ASCII, such as a curly quote.", 2
            )
        self._origins = Origins((), ())
        self.default_root = self._origins.default_root
        client = httpx.Client(headers={"x-api-key": api_key}, timeout=30)
        self._client = enable(client, journal="memory", raise_on="never", max_wait=max_wait)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._client.close()

    def get(self, root: str, path: str) -> Reply:
        """Sume's answer, which may be a 404. Any other error raises `Failure`."""
        # Others may write to a journal, so its word alone does not decide where the key goes.
        if self._origins.root_of(*split(root)) != root:
            raise Failure(f"{root} is not known as Sume. If it is, set SUME_API_BASE_URL to it.")
        try:
            response = self._client.get(root + path)
            if response.status_code != 404:
                response.raise_for_status()
        except APIError as error:
            raise Failure(str(error)) from None
        except httpx.HTTPError as error:
            raise Failure(f"Cannot ask {root}: {error or type(error).__name__}") from None
        route = api_route("GET", path.partition("?")[0])
        assert route
        return Reply(route, response.status_code, response.headers, parse_json(response.content))

    def job(self, root: str, job_id: str | None) -> JobView | None:
        return self.get(root, f"/v1/jobs/{job_id}").job

    def pages(self, root: str, since: float) -> Iterator[list[JobView]]:
        """The jobs that were made since that time, newest first."""
        cursor: str | None = None
        used: set[str | None] = set()
        while cursor not in used:
            used.add(cursor)
            page = self.get(root, list_page(cursor))
            if not isinstance(page.data.get("jobs"), list):  # which must not pass for "no jobs"
                raise Failure(f"{root} answered {page.status} with no list of jobs.")
            listed = page.listed_jobs
            recent = [job for job in listed if job.created is None or job.created >= since]
            yield recent
            if len(recent) < len(listed) or not page.next_cursor:
                return
            cursor = page.next_cursor
        raise Failure(f"The list of jobs at {root} goes round in a circle.")
