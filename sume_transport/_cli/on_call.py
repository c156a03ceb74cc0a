"""`sume-transport pending`, `forget` and `report`."""

import json
from dataclasses import asdict
from shlex import quote
from typing import Any

from .. import OpenKey, _history, _process
from .._errors import explain
from .._errors.kinds import ticket
from .._history import JobEntry
from .._redaction.text import printable
from .._sume.replies import JobView
from .._sume.values import as_text
from ..journals._records import KeyRecord
from .account import PATIENT_WAIT, QUICK_WAIT, Account
from .console import Failure, print_table, require_journal
from .jobs import find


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
    """Close an open key, so that the same submit, if it has no name, buys a new job.

    The job that the key may have is not canceled. For a job that has a name, use redo.
    """
    require_journal(journal)
    closed = _history.forget(key.strip(), journal)
    if not closed:
        raise Failure(
            f"No open key is {key!r}. `sume-transport pending` lists them. To buy a job that has a"
            " name again, use `sume-transport redo`."
        )
    record = closed[0]
    print(f"Closed {printable(record.key)}.")
    if record.name:
        print(f"{printable(record.name)!r} still has this key, and so gets the same job back.")
        print(
            f"For a new job: sume-transport redo {quote(printable(record.job_id or record.name))}"
        )


def report(journal: str | None, name: str) -> None:
    """Print a support ticket for a job, or for each job under a name.

    It has no secret, prompt or link. It needs SUME_API_KEY.
    """
    found = find(name, journal)
    if not found.jobs:
        raise Failure(f"{name!r} has no job that the journal knows of. Try `pending --check`.")
    origins, keys = found.origins, {key.job_id: key for key in found.keys}
    missing = []
    with Account(PATIENT_WAIT if len(found.jobs) > 1 else QUICK_WAIT) as account:
        separator = ""
        for entry in found.jobs:
            root = origins.get(entry.job_id, account.default_root)
            if text := _ticket(account, root, entry, keys.get(entry.job_id)):
                print(separator + text)
                separator = "\n"
            else:
                missing.append(entry.job_id)
    if missing:
        raise Failure(f"Sume has no job {', '.join(missing)} for this API key.")


def _ticket(account: Account, root: str, entry: JobEntry, key: KeyRecord | None) -> str | None:
    reply = account.get(root, f"/v1/jobs/{entry.job_id}")
    job = reply.job
    if job is None:
        return None
    events = account.get(root, f"/v1/jobs/{entry.job_id}/events")
    facts: dict[str, Any] = vars(explain.job_failed(job, {})) if job.failed else {}
    facts |= {
        "job_id": entry.job_id,
        "status": job.status,
        "request_id": reply.request_id,
        "submit_request_id": key and key.request_id,
        "idempotency_key": as_text(job.raw.get("idempotency_key")),
        "name": entry.name,
        "model": as_text(job.raw.get("model")) or entry.model,
        **_money(job),
        **explain.history(job, events),
    }
    return ticket(f"job {job.status}", facts)


def _money(job: JobView) -> dict[str, str]:
    """On Sume's own word, and not the journal's."""
    usd = job.refunded_usd if job.refunded else job.usd
    amount = "not given" if usd is None else f"{usd} USD"
    if job.refunded:
        return {"amount": amount, "refund": "in full"}
    return {"amount": amount, "refund": "none" if job.charged else "none yet; the charge is open"}


def _check(keys: list[OpenKey], rows: list[dict[str, Any]]) -> list[Failure]:
    """Add Sume's word to each key's row. Returns a problem for each that could not be checked."""
    problems = []
    with Account(QUICK_WAIT) as account:
        listed, cut_short = _search(account, [key for key in keys if not key.job_id])
        for key, row in zip(keys, rows, strict=True):
            job = listed.get((key.origin, key.key))
            try:
                if key.job_id:
                    job = account.job(key.origin, key.job_id)
                elif job is None and key.origin in cut_short:
                    raise cut_short[key.origin]
                elif job and job.failed and not job.usage:  # the list may not show a refund
                    job = account.job(key.origin, job.id) or job
            except Failure as problem:
                row["sume_says"] = "unknown"
                problems.append(problem)
                continue
            if job:
                row |= {"job_id": job.id, "sume_says": _fate(job)}
            else:
                row["sume_says"] = "no such job" if key.job_id else "no job"
    return problems


def _search(
    account: Account, keys: list[OpenKey]
) -> tuple[dict[tuple[str, str], JobView], dict[str, Failure]]:
    """Returns the keys' jobs by origin and key, and what cut any origin's search short."""
    listed, cut_short = {}, {}
    for origin in {key.origin for key in keys}:
        ages = {key.key: key.age for key in keys if key.origin == origin}
        since = _process.current().clock.now() - max(ages.values())
        try:
            for sent, job in account.jobs_by_key(origin, ages, since):
                listed[origin, sent] = job
        except Failure as problem:
            cut_short[origin] = problem
    return listed, cut_short


def _fate(job: JobView) -> str:
    if not job.failed:
        return job.status
    category = printable(job.error.get("category") or "no category")
    return f"failed: {category}, {'refunded' if job.refunded else 'not refunded'}"


def _age(seconds: int) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= size:
            return f"{seconds // size}{unit}"
    return f"{seconds}s"
