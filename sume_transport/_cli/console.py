"""What the commands share: failing with a message, printing, and asking Sume about an account."""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from decimal import Decimal
from typing import Self

import httpx

from .. import APIError, cancel, enable
from .._calls.recover import CLOCK_MARGIN
from .._redaction.text import printable
from .._sume.replies import JobView, Reply, parse_json
from .._sume.routes import Origins, api_route, list_page, split_url
from ..journals._open import missing_file, open_journal
from ..journals._store import RowJournal

SentKey = tuple[str, str]  # an origin, and an Idempotency-Key that was sent to it

ZERO_USD = Decimal("0.00")

_QUICK_WAIT = 3.0  # seconds for each call, when somebody is waiting for one answer
_PATIENT_WAIT = 600.0  # when there are many calls to make, so that a rate limit is waited out


class Failure(Exception):
    """Ends a command with one line of explanation."""

    def __init__(self, message: str, exit_code: int = 1) -> None:
        super().__init__(printable(message, 1000))
        self.exit_code = exit_code


def require_journal(journal: str | None) -> None:
    """Refuse a journal that does not exist, or a mistyped one would look like an empty one."""
    if path := missing_file(journal):
        raise Failure(f"There is no journal at {path}. See --journal.", 2)
    store = open_journal(journal)
    if isinstance(store, RowJournal):
        store.create_nothing()
    if store is open_journal("memory"):
        raise Failure("A memory journal can be read only in its own process. See --journal.", 2)


def print_table(rows: Sequence[Sequence[object]], indent: str = "") -> None:
    cells = [["-" if cell is None else printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print(indent + "  ".join(map(str.ljust, row, widths)).rstrip())


def utc(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def confirm(question: str) -> None:
    """Raises `Failure` unless somebody at a terminal answers yes."""
    if not (sys.stdin and sys.stdin.isatty()):
        raise Failure("Nothing was changed: there is no terminal to ask on. Add --yes to go on.", 2)
    sys.stdout.flush()
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)  # stdout may be a pipe
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise Failure("Nothing was changed.")


# Asking Sume


class Account:
    """The account of SUME_API_KEY."""

    def __init__(self, *, patient: bool, journal: str | None = "memory") -> None:
        """Reading a job can close its key, so by default this keeps out of the user's journal."""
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
        max_wait = _PATIENT_WAIT if patient else _QUICK_WAIT
        self._client = enable(client, journal=journal, raise_on="never", max_wait=max_wait)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._client.close()

    def get(self, root: str, path: str) -> Reply:
        """Sume's answer, which may be a 404. Any other error raises `Failure`."""
        with self._asking(root):
            response = self._client.get(root + path)
            if response.status_code != 404:
                response.raise_for_status()
        route = api_route("GET", path.partition("?")[0])
        assert route
        return Reply(route, response.status_code, response.headers, parse_json(response.content))

    def job(self, root: str, job_id: str | None) -> JobView | None:
        return self.get(root, f"/v1/jobs/{job_id}").job

    def cancel(self, root: str, job_id: str) -> str | None:
        """Returns the job's status afterwards, or None if Sume has no such job."""
        with self._asking(root):
            self._client.base_url = httpx.URL(root)
            try:
                return cancel(self._client, job_id).status
            except APIError as error:
                if error.job_status or error.status_code == 404:
                    return error.job_status
                raise

    def search(
        self, sent_at: Mapping[SentKey, float]
    ) -> tuple[dict[SentKey, JobView], dict[str, Failure]]:
        """Look in Sume's list for the jobs of some keys, given when each was first sent.

        Returns the newest job of each key that has one, and the failure at each origin whose list
        could not be read far enough. There, a key with no job here may still have one.
        """
        found, failures = {}, {}
        for root in {origin for origin, _ in sent_at}:
            wanted = {key: at for (origin, key), at in sent_at.items() if origin == root}
            try:
                for page in self.pages(root, min(wanted.values()) - CLOCK_MARGIN):
                    for job in page:
                        if (key := job.key) and key in wanted:
                            del wanted[key]
                            found[root, key] = job
                    if not wanted:
                        break
            except Failure as failure:
                failures[root] = failure
        return found, failures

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
        raise Failure(f"The list of jobs at {root} goes around in a circle.")

    @contextmanager
    def _asking(self, root: str) -> Iterator[None]:
        # The root may come from a journal that others can write to. They must not be able to have
        # the API key sent to a host of their own.
        if self._origins.root_of(*split_url(root)) != root:
            raise Failure(f"{root} is not known as Sume. If it is, set SUME_API_BASE_URL to it.")
        try:
            yield
        except APIError as error:
            raise Failure(str(error)) from None
        except httpx.HTTPError as error:
            raise Failure(f"Cannot ask {root}: {error or type(error).__name__}") from None
