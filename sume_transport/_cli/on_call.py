"""`sume-transport pending`, `forget` and `report`."""

import json
from dataclasses import asdict
from typing import Any

from .. import OpenKey, _history, _process
from .._calls.recover import CLOCK_MARGIN
from .._errors import explain
from .._errors.kinds import ticket
from .._redaction.text import printable
from .._sume.replies import JobView
from .._sume.values import as_id, as_text
from ..journals._open import missing_file, open_journal
from .account import Account
from .console import Failure, print_table

MAX_WAIT = 3.0  # seconds for each read, since somebody is watching


def pending(journal: str | None, as_json: bool, check: bool) -> None:
    """List the journal's open keys. It changes nothing."""
    require_journal(journal)
    keys = _history.pending(journal)
    rows = [{**asdict(key), "age": round(key.age)} for key in keys]
    problems = _check(keys, rows) if check else []
    if as_json:
        print(json.dumps(rows, indent=2))
    elif rows:
        columns = [name for name in rows[0] if name != "origin"]
        cells = [[_age(row["age"]), *(row[name] for name in columns[1:])] for row in rows]
        print_table([[name.replace("_", " ").upper() for name in columns], *cells])
    else:
        print("No open keys.")
    if problems:
        raise Failure(f"{len(problems)} of {len(rows)} could not be checked. {problems[0]}")


def forget(journal: str | None, key: str) -> None:
    """Close an open key, so that the same submit buys a new job.

    The job that the key may have is not canceled.
    """
    require_journal(journal)
    closed = _history.forget(key.strip(), journal)
    if not closed:
        raise Failure(f"No open key is {key!r}. `sume-transport pending` lists them.")
    print(f"Closed {printable(closed[0].key)}.")
    if name := closed[0].operation:
        print(f"The operation {name!r} still has this key: for a new job, use a new name.")


def report(journal: str | None, job_id: str) -> None:
    """Print a support ticket for a job, with no secret, prompt or link.

    It needs SUME_API_KEY, and SUME_API_BASE_URL unless the job is on api.sume.com.
    """
    if not (job_id := as_id(job_id.strip()) or ""):
        raise Failure("JOB_ID must be an id such as job_1a2b, with no URL around it.", 2)
    if journal:
        require_journal(journal)
    known = _history.key_of(job_id, journal)
    with Account(MAX_WAIT) as account:
        root = known.origin if known else account.default_root
        reply = account.get(root, f"/v1/jobs/{job_id}")
        if reply.job is None:
            raise Failure(f"Sume has no job {job_id} for this API key.")
        events = account.get(root, f"/v1/jobs/{job_id}/events")
    job = reply.job
    facts: dict[str, Any] = vars(explain.job_failed(job, {})) if job.failed else {}
    facts |= {
        "job_id": job_id,
        "status": job.status,
        "request_id": reply.request_id,
        "submit_request_id": known and known.request_id,
        "idempotency_key": as_text(job.raw.get("idempotency_key")),
        **explain.history(job, events),
    }
    print(ticket(f"job {job.status}", facts))


def _check(keys: list[OpenKey], rows: list[dict[str, Any]]) -> list[Failure]:
    """Add Sume's word to each key's row. Gives a problem for each that could not be checked."""
    problems = []
    with Account(MAX_WAIT) as account:
        search = _Search(account, keys)
        for key, row in zip(keys, rows, strict=True):
            try:
                job = account.job(key.origin, key.job_id) if key.job_id else search.job_of(key)
            except Failure as problem:
                row["sume_says"] = "unknown"
                problems.append(problem)
                continue
            if job:
                row |= {"job_id": job.id, "sume_says": _fate(job)}
            else:
                row["sume_says"] = "no such job" if key.job_id else "no job"
    return problems


class _Search:
    """Finds the jobs of keys that have no job id, in one pass through each origin's list."""

    def __init__(self, account: Account, keys: list[OpenKey]) -> None:
        self._account = account
        self._keys = [key for key in keys if not key.job_id]
        self._now = _process.current().clock.now()
        self._found: dict[str, dict[str, JobView]] = {}  # by origin, then by key
        self._problems: dict[str, Failure] = {}  # that cut an origin's pass short

    def job_of(self, key: OpenKey) -> JobView | None:
        if key.origin not in self._found:
            try:
                self._search(key.origin)
            except Failure as problem:
                self._problems[key.origin] = problem
        job = self._found[key.origin].get(key.key)
        if job is None and key.origin in self._problems:
            raise self._problems[key.origin]
        if job and job.failed and not job.usage:  # the list may not show a refund
            return self._account.job(key.origin, job.id) or job
        return job

    def _search(self, origin: str) -> None:
        found = self._found[origin] = {}
        keys = [key for key in self._keys if key.origin == origin]
        wanted = {key.key for key in keys}
        since = self._now - max(key.age for key in keys) - CLOCK_MARGIN
        for page in self._account.pages(origin, since):
            for job in page:
                sent = as_text(job.raw.get("idempotency_key"))
                if sent and sent in wanted:
                    found.setdefault(sent, job)
            if len(found) == len(wanted):
                return


def _fate(job: JobView) -> str:
    if not job.failed:
        return job.status
    category = printable(job.error.get("category") or "no category")
    return f"failed: {category}, {'refunded' if job.refunded else 'not refunded'}"


def require_journal(journal: str | None) -> None:
    if path := missing_file(journal):
        raise Failure(f"There is no journal at {path}. See --journal.", 2)
    if open_journal(journal) is open_journal("memory"):
        raise Failure("A memory journal can be read only in its own process. See --journal.", 2)


def _age(seconds: int) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= size:
            return f"{seconds // size}{unit}"
    return f"{seconds}s"
