"""`sume-transport pending`, `forget` and `report`."""

import json
import os
from dataclasses import asdict
from typing import Any

import httpx

from .. import APIError, OpenKey, _pending, enable
from .._calls.origins import Origins, split
from .._errors import explain
from .._errors.kinds import ticket
from .._redaction.text import printable
from .._sume.replies import JobView, Reply
from .._sume.routes import api_route
from .._sume.values import as_id, as_text, parse_json
from ..journals._open import missing_file, open_journal
from .console import Failure, print_table

LISTED = 100  # the latest jobs, searched for a key whose job id we never learned


def pending(journal: str | None, as_json: bool, check: bool) -> None:
    """List the journal's open keys. It changes nothing."""
    _require(journal)
    keys = _pending.pending(journal)
    rows = [{**asdict(key), "age": round(key.age)} for key in keys]
    problems = []
    if check:
        with _Sume() as sume:
            for key, row in zip(keys, rows, strict=True):
                try:
                    row |= sume.fate_of(key)
                except Failure as problem:
                    row["sume_says"] = "unknown"
                    problems.append(problem)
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
    _require(journal)
    closed = _pending.forget(key.strip(), journal)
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
        _require(journal)
    known = next((key for key in _pending.pending(journal) if key.job_id == job_id), None)
    with _Sume() as sume:
        root = known.origin if known else sume.origins.default_root
        reply = sume.get(root, f"/v1/jobs/{job_id}")
        if reply.job is None:
            raise Failure(f"Sume has no job {job_id} for this API key.")
        events = sume.get(root, f"/v1/jobs/{job_id}/events")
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


class _Sume:
    """Reads from Sume on a journal of its own, since a read would otherwise settle keys."""

    def __init__(self) -> None:
        api_key = os.environ.get("SUME_API_KEY", "").strip()
        if not api_key:
            raise Failure("Set SUME_API_KEY to ask Sume.", 2)
        if not api_key.isascii():
            raise Failure(
                "SUME_API_KEY has a character that is not ASCII, such as a curly quote.", 2
            )
        self.origins = Origins((), ())
        client = httpx.Client(headers={"x-api-key": api_key})
        self._client = enable(client, journal="memory", raise_on="never", max_wait=3)
        self._listed: dict[str, list[JobView]] = {}

    def __enter__(self) -> "_Sume":
        return self

    def __exit__(self, *_: object) -> None:
        self._client.close()

    def get(self, root: str, path: str, **params: str) -> Reply:
        # Others may write to a journal, so its word alone does not decide where the key goes.
        if self.origins.root_of(split(root)[0]) != root:
            raise Failure(f"{root} is not known as Sume. If it is, set SUME_API_BASE_URL to it.")
        try:
            response = self._client.get(root + path, params=params)
            if response.status_code != 404:
                response.raise_for_status()
        except APIError as error:
            raise Failure(str(error)) from None
        except httpx.HTTPError as error:
            raise Failure(f"Cannot ask {root}: {error or type(error).__name__}") from None
        route = api_route("GET", path)
        assert route
        return Reply(route, response.status_code, response.headers, parse_json(response.content))

    def fate_of(self, key: OpenKey) -> dict[str, str | None]:
        if key.job_id:
            job = self.get(key.origin, f"/v1/jobs/{key.job_id}").job
            return {"sume_says": _fate(job) if job else "no such job"}
        if key.origin not in self._listed:
            latest = self.get(key.origin, "/v1/jobs", limit=str(LISTED))
            self._listed[key.origin] = latest.listed_jobs
        jobs = self._listed[key.origin]
        if job := next((job for job in jobs if job.raw.get("idempotency_key") == key.key), None):
            return {"job_id": job.id, "sume_says": _fate(job)}
        return {"sume_says": f"not in the latest {len(jobs)} jobs" if jobs else "no job"}


def _fate(job: JobView) -> str:
    if not job.failed:
        return job.status
    category = printable(job.error.get("category") or "no category")
    return f"failed: {category}, {'refunded' if job.refunded else 'not refunded'}"


def _require(journal: str | None) -> None:
    if path := missing_file(journal):
        raise Failure(f"There is no journal at {path}. See --journal.", 2)
    if open_journal(journal) is open_journal("memory"):
        raise Failure("A memory journal can be read only in its own process. See --journal.", 2)


def _age(seconds: int) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= size:
            return f"{seconds // size}{unit}"
    return f"{seconds}s"
