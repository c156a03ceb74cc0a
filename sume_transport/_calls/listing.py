"""Sume's list of jobs: searching it for a key, and reading a rerun's jobs a page at a time.

A rerun reads every job that it gets back, and one page of the account's list holds a hundred. But
the list is newest first and has no filter by id, so ours may be on its first page or behind
100,000 others. Rather than guess, a run earns the next page with every fifth job that it does not
find on the pages so far. At worst that adds a fifth to its reads.

Only a job that has completed and been charged is kept, since nothing about it can still change.
"""

import json
import threading
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from .._io import Wakeup
from .._keys.runs import Run
from .._sume.replies import (
    JobView,
    Lost,
    Reply,
    Result,
)
from .._sume.routes import Route, list_page
from .call import Call, job_in

MOST_LISTED = 5000  # jobs that are searched for a key
MISSES_A_PAGE = 5
MOST_PAGES = 50
MOST_KEPT = 32 * 1024 * 1024  # characters of JSON; a job echoes its input, which may hold a photo
LIFETIME = 300.0  # seconds for which a job stands in for a read. Sume may delete it, after all
LONGEST_WAIT = 10.0  # seconds that a call spends on pages before it reads its job by itself

_NEEDED = frozenset({"id", "status", "model", "input", "result", "usage_summary"})


async def search_list(call: Call, is_ours: Callable[[str], object], since: float) -> JobView | bool:
    """Returns the account's newest job with one of our keys, or else whether the list was had."""
    cursor, seen = None, 0
    while not call.list_has_failed:  # to ask again at once would cut its retry-after short
        page = await call.read(Route("list", True), list_page(cursor), call.settings.max_attempts)
        if isinstance(page, Lost) or not (page.ok and page.legible):
            call.list_has_failed = True
            break
        jobs = page.listed_jobs
        for job in jobs:
            if job.key and is_ours(job.key):
                return job
        if not (jobs and page.next_cursor):
            return True
        cursor, seen, oldest = page.next_cursor, seen + len(jobs), jobs[-1].created
        if (oldest is not None and oldest < since) or seen >= MOST_LISTED:
            return True
        if not call.deadline.left:
            break
    return False


async def read_job(call: Call, run: Run | None, job_id: str, attempts: int) -> Result:
    """As `call.read_job`, but inside a run the answer may come from the list."""
    if run is None:
        return await call.read_job(job_id, attempts)
    listing = call.process.instance_of(_Listings).of(call, run)
    if listed := await listing.find(call, job_id):
        return listed
    read = await call.read_job(job_id, attempts)
    if isinstance(read, Reply) and (job := job_in(read)):
        listing.note_read(job, read)
    return read


class _Listing:
    """The finished jobs that one credential has been shown. Any thread or task may use it."""

    def __init__(self, now: float) -> None:
        self.expires = now + LIFETIME
        # As text, so that each caller gets a copy of its own. With the id of the request for it.
        self._jobs: dict[str, tuple[str, str | None]] = {}
        self._size = 0
        self._fields = _NEEDED  # and whatever else a read has had
        self._misses = 0
        self._pages = 0
        self._cursor: str | None = None
        self._has_more = True
        self._paging = threading.Lock()  # held by the call that reads pages; never waited for
        self._waiting: dict[Wakeup, str] = {}  # the other calls, and the job that each wants

    async def find(self, call: Call, job_id: str) -> Reply | None:
        if job_id not in self._jobs:
            self._misses += 1
            await self._look_further(call, job_id)
        text, request_id = self._jobs.get(job_id, ("{}", None))
        job: dict[str, Any] = json.loads(text)
        if not self._fields <= job.keys():
            return None
        headers = {"x-sume-request-id": request_id} if request_id else {}
        return Reply(Route("job", True, job_id), 200, headers, {"data": {"job": job}})

    def note_read(self, job: JobView, read: Reply) -> None:
        if self._keep(job, read):
            self._fields = self._fields.union(job.raw)

    def _keep(self, job: JobView, reply: Reply) -> bool:
        is_final = job.status == "completed" and job.tells_its_end and job.charged
        if not (is_final and self._fields <= job.raw.keys() and self._size < MOST_KEPT):
            return False
        text = json.dumps(job.raw)
        self._jobs[str(job.id)] = text, reply.request_id
        self._size += len(text)
        return True

    @property
    def _page_is_due(self) -> bool:
        has_room = self._pages < MOST_PAGES and self._size < MOST_KEPT
        return self._has_more and has_room and self._misses // MISSES_A_PAGE > self._pages

    async def _look_further(self, call: Call, job_id: str) -> None:
        """Read the pages that are due, or wait for the call that is reading them."""
        seconds, wakeup = min(LONGEST_WAIT, call.deadline.left / 2), Wakeup()
        self._waiting[wakeup] = job_id  # first, so that a reader who is finishing cannot miss it
        try:
            if self._page_is_due and self._paging.acquire(blocking=False):
                await self._read_pages(call, until=call.clock.monotonic() + seconds)
            elif self._paging.locked():
                await call.io.sleep(seconds, wakeup)
        finally:
            del self._waiting[wakeup]

    async def _read_pages(self, call: Call, until: float) -> None:
        try:
            while self._wake_the_served() and self._page_is_due and call.clock.monotonic() < until:
                await self._read_page(call)
        finally:
            self._paging.release()
            for wakeup in self._waiting.copy():
                wakeup.set()

    def _wake_the_served(self) -> bool:
        """Returns whether any call still lacks its job."""
        waiting = self._waiting.copy()
        served = [wakeup for wakeup, job_id in waiting.items() if job_id in self._jobs]
        for wakeup in served:
            wakeup.set()
        return len(served) < len(waiting)

    async def _read_page(self, call: Call) -> None:
        """A page that fails, or has no job that we can use, is the last."""
        path = list_page(self._cursor) + "&status=completed"
        page = await call.read(Route("list", True), path, attempts=1)
        self._pages += 1
        if isinstance(page, Reply) and page.ok:
            kept = [job for job in page.listed_jobs if self._keep(job, page)]
            self._cursor, self._has_more = page.next_cursor, bool(kept and page.next_cursor)
        else:
            self._has_more = False


class _Listings:
    """One for each run and credential, for as long as the run lasts."""

    def __init__(self) -> None:
        self._runs: WeakKeyDictionary[Run, dict[object, _Listing]] = WeakKeyDictionary()

    def of(self, call: Call, run: Run) -> _Listing:
        listings, now = self._runs.setdefault(run, {}), call.clock.monotonic()
        sender = call.target.root, call.target.credential, call.target.query
        listing = listings.get(sender)
        if listing is None or listing.expires <= now:
            listing = listings[sender] = _Listing(now)
        return listing
