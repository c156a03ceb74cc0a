"""The commands for jobs and keys: `show`, `redo`, `cancel`, `pending`, `forget` and `report`.

`_history` reads and changes the journal. These ask Sume where that is needed, and print. Each
command's docstring is its --help, and its helpers follow it.
"""

import gc
import heapq
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from decimal import Decimal
from shlex import quote
from typing import Any, Self
from urllib.parse import quote as quote_url

from .. import OpenKey, _errors, _history, _process
from .._errors import ticket
from .._history import JobEntry, Listing
from .._redaction.text import printable
from .._settings import name_text
from .._sume.replies import BAD_ENDINGS, ENDINGS, JobView, as_text
from ..journals._open import missing_file
from ..journals._store import KeyRecord
from .console import ZERO_USD, Account, Failure, confirm, print_table, require_journal, utc

LATEST = 20  # top names, and jobs with no name, that an overview lists

_AFTER_CANCEL = {
    "canceled": "canceled",
    "failed": "had failed already",
    "processing": "has started, so it cannot be canceled, and will still bill",
    "completed": "has completed, so it cannot be canceled, and is billed",
    None: "is not known to Sume, for this API key",
}


@dataclass
class _Totals:
    """What some jobs cost, by the journal. The fields are those that --json prints."""

    jobs: int = 0
    cost_usd: Decimal = ZERO_USD  # of the jobs that have ended
    held_usd: Decimal = ZERO_USD  # for the rest
    dropped_usd: Decimal = ZERO_USD  # the part of those two that is for dropped jobs
    refunded_jobs: int = 0
    unpriced_jobs: int = 0

    @classmethod
    def of(cls, jobs: Iterable[JobEntry]) -> Self:
        totals = cls()
        for job in jobs:
            totals.jobs += 1
            if job.usd is None:
                totals.unpriced_jobs += 1
                continue
            if job.status in ENDINGS:
                totals.cost_usd += job.usd
            else:
                totals.held_usd += job.usd
            totals.dropped_usd += job.usd if job.dropped else 0
            totals.refunded_jobs += job.status in BAD_ENDINGS and not job.usd
        return totals


def _find(name: str, journal: str | None) -> Listing:
    """Returns what a name or a job's id stands for, to a command that goes on to ask Sume.

    Sume needs only a job's id. So such a job need not be in the journal, nor need there be one.
    """
    name_text("The name", name)
    if "://" in name and not _history.listing(name, journal).jobs:
        raise Failure("Give a name, or a JOB_ID such as job_1a2b with no URL around it.", 2)
    if journal or not _history.is_job_id(name):
        require_journal(journal)
    if not _history.is_job_id(name):
        return _history.existing(name, journal)
    found = _history.listing(name, journal)
    unknown = JobEntry(None, name.strip(), None, None, None, 0.0, False)
    return found if found.jobs or found.keys else Listing([unknown], [])


def _not_at_sume(job_ids: list[str]) -> Failure:
    return Failure(f"Sume has no job {', '.join(job_ids)} for this API key.")


# show


def show(journal: str | None, name: str | None, as_json: bool, links: bool) -> None:
    """List the jobs at or under a name, and what they have cost.

    With no name, it lists the top names and the latest jobs that have none. It changes nothing.
    """
    top_names = None
    if name is None:
        found = _everything(journal)
        unnamed = (job for job in found.jobs if job.name is None)
        jobs = heapq.nlargest(LATEST, unnamed, key=lambda job: job.created)
        top_names = _top_names(found.jobs)
    else:
        found = _find(name, journal) if links else _existing(name, journal)
        jobs = found.jobs
    links_of: dict[str, list[str]] = {}
    if links:
        jobs, links_of = _updated_from_sume(jobs, found.origins)
    totals = _Totals.of(found.jobs if name is None else jobs)

    if as_json:
        rows = [_as_json(job, links_of.get(job.job_id)) for job in jobs]
        names = {} if top_names is None else {"names": top_names}
        counts = {**vars(totals), "unanswered_submits": len(found.unanswered)}
        print(json.dumps({**names, "jobs": rows, "totals": counts}, indent=2, default=str))
    else:
        if top_names is not None:
            _print_top_names(top_names, has_unnamed=bool(jobs))
        _print_jobs(jobs)
        _print_totals(totals, len(found.unanswered))
        _print_links(links_of)
    if links and (missing := [job.job_id for job in jobs if job.job_id not in links_of]):
        raise _not_at_sume(missing)


def _everything(journal: str | None) -> Listing:
    require_journal(journal)
    # Records hold no cycles, and the collector would spend a quarter of the time looking for some.
    gc.disable()
    try:
        return _history.listing(None, journal)
    finally:
        gc.enable()


def _existing(name: str, journal: str | None) -> Listing:
    require_journal(journal)
    return _history.existing(name_text("The name", name), journal)


def _top_names(jobs: list[JobEntry]) -> list[dict[str, Any]]:
    """The first part of each name, with its totals. The one with the latest job comes first."""
    groups = defaultdict(list)
    for job in sorted(jobs, key=lambda job: job.created, reverse=True):
        if job.name:
            groups[_history.top_of(job.name)].append(job)
    return [
        {"name": name, "latest": utc(its[0].created), **vars(_Totals.of(its))}
        for name, its in groups.items()
    ]


def _updated_from_sume(
    jobs: list[JobEntry], origins: dict[str, str]
) -> tuple[list[JobEntry], dict[str, list[str]]]:
    """Returns the jobs as Sume has them now, and the links of each that it knows."""
    current, links_of = [], {}
    with Account(patient=len(jobs) > 1) as account:
        for job in jobs:
            view = account.job(origins.get(job.job_id, account.default_root), job.job_id)
            if view:
                links = (as_text(artifact.get("url")) for artifact in view.artifacts)
                links_of[job.job_id] = list(filter(None, links))
                job = replace(
                    job,
                    model=job.model or as_text(view.raw.get("model")),
                    status=view.status,
                    usd=job.usd if view.usd is None else view.usd,
                    created=job.created or view.created or 0.0,
                )
            current.append(job)
    return current, links_of


def _as_json(job: JobEntry, links: list[str] | None) -> dict[str, Any]:
    row = {**asdict(job), "created": utc(job.created or None)}
    return row if links is None else {**row, "links": links}


def _print_top_names(names: list[dict[str, Any]], *, has_unnamed: bool) -> None:
    if names:
        fields = ("name", "jobs", "cost_usd", "held_usd", "latest")
        rows = [[name[field] for field in fields] for name in names[:LATEST]]
        print_table([("NAME", "JOBS", "USD", "HELD", "LATEST"), *rows])
        if len(names) > LATEST:
            print(f"Older names, which --json lists: {len(names) - LATEST:,}")
        print()
    if has_unnamed:
        print("The latest jobs with no name:")


def _print_jobs(jobs: Sequence[JobEntry]) -> None:
    if not jobs:
        return
    has_files = any(job.files for job in jobs)
    rows: list[list[object]] = [["NAME", "JOB ID", "MODEL", "STATUS", "USD", "CREATED", "FILES"]]
    for job in jobs:
        status = (job.status or "unknown") + (", dropped" if job.dropped else "")
        created, files = utc(job.created or None), ", ".join(job.files) or None
        rows.append([job.name, job.job_id, job.model, status, job.usd, created, files])
    print_table([row if has_files else row[:-1] for row in rows])
    print()


def _print_totals(totals: _Totals, unanswered: int) -> None:
    print(f"{_errors.job_count(totals.jobs)}. Cost: {totals.cost_usd:,} USD")
    if totals.held_usd:
        print(f"Also held, for jobs that have not been seen to end: {totals.held_usd:,} USD")
    if totals.dropped_usd:
        print(f"Included above, for jobs that redo has dropped: {totals.dropped_usd:,} USD")
    if totals.refunded_jobs:
        print(f"Failed or canceled, at no cost: {totals.refunded_jobs:,}")
    if totals.unpriced_jobs:
        print(
            "Jobs with no cost in the journal (USD is -), as from an earlier version, and in no"
            f" sum: {totals.unpriced_jobs:,}"
        )
    if unanswered:
        print(f"Submits with no answer, which may have a job (see pending --check): {unanswered:,}")


def _print_links(links_of: dict[str, list[str]]) -> None:
    """`printable` would mask the links, so their control characters are escaped here instead."""
    if links_of:
        print()
    for job_id, links in links_of.items():
        for link in links or ["no file"]:
            harmless = "".join(
                c if c.isprintable() else quote_url(c, errors="replace") for c in link
            )
            print(f"{printable(job_id)}  {harmless}")


# redo


def redo(journal: str | None, name: str, yes: bool) -> None:
    """Drop the jobs at or under a name, so that the next run buys each once and keeps it.

    It buys nothing and cancels nothing. It asks first if there are several.
    """
    require_journal(journal)
    chosen = _history.to_redo(name_text("The name", name), journal)
    if not chosen.keys:
        print(f"Nothing to drop: {printable(name)!r} has no job that a run would get back.")
        return
    _print_jobs(chosen.jobs)
    for key in chosen.keys:
        if not key.job_id:
            print(f"{printable(key.name)}: a submit whose job, if it has one, is not known")
    jobs = _errors.job_count(len(chosen.keys))
    if len(chosen.keys) > 1 and not yes:
        totals = _Totals.of(chosen.jobs)
        usd = totals.cost_usd + totals.held_usd
        at_least = "at least " if totals.unpriced_jobs else ""
        confirm(f"Drop these {jobs}, which cost {at_least}{usd:,} USD?")
    _history.drop(chosen.keys, journal)
    print(f"Dropped {jobs}. The next run buys {'it' if len(chosen.keys) == 1 else 'them'} again.")
    if running := len(chosen.unfinished):
        print(
            f"{_errors.job_count(running)} may still run and bill. To stop what has not started:"
            f" sume-transport cancel {quote(printable(name))}"
        )


# cancel


def cancel(journal: str | None, name: str, yes: bool) -> None:
    """Ask Sume to cancel a job, or each unfinished job under a name.

    A job that has started cannot be canceled, and still bills. It asks first if there are several.
    It needs SUME_API_KEY.
    """
    found = _find(name, journal)
    journal = "memory" if missing_file(journal) else journal  # only a submit makes a journal
    with Account(patient=len(found.jobs) + len(found.keys) > 1, journal=journal) as account:
        if found.unanswered:
            _note_listed_jobs(account, found.unanswered, journal)
            found = _find(name, journal)
        is_one_job = [job.job_id for job in found.jobs] == [name.strip()]
        jobs = found.jobs if is_one_job else found.unfinished
        if len(jobs) > 1 and not yes:
            _print_jobs(jobs)
            confirm(f"Cancel these {_errors.job_count(len(jobs))}?")
        outcomes = _cancel_each(account, jobs, found.origins)

    for key in found.unanswered:
        print(f"{printable(key.name)}: its submit has no answer, and Sume lists no job for it yet")
    if not jobs:
        print(f"Nothing to cancel: {printable(name)!r} has no unfinished job.")
    elif len(jobs) > 1:
        print(f"Canceled {outcomes['canceled']:,} of {_errors.job_count(len(jobs))}.")
    if left := len(jobs) - outcomes["canceled"] - outcomes["failed"]:
        raise Failure(f"{_errors.job_count(left)} could not be canceled.")


def _note_listed_jobs(account: Account, keys: list[KeyRecord], journal: str | None) -> None:
    """Tell the journal of any job that Sume lists under one of these keys."""
    records = {(key.origin, key.key): key for key in keys}
    listed, failures = account.search({sent: key.created for sent, key in records.items()})
    for sent, job in listed.items():
        _history.note_job(records[sent], job, journal)
    if failures:
        raise next(iter(failures.values()))


def _cancel_each(
    account: Account, jobs: list[JobEntry], origins: dict[str, str]
) -> Counter[str | None]:
    """Oldest first, since those are about to start. Returns how many now have each status."""
    outcomes: Counter[str | None] = Counter()
    for job in sorted(jobs, key=lambda job: job.created):
        status = account.cancel(origins.get(job.job_id, account.default_root), job.job_id)
        outcomes[status] += 1
        what = _AFTER_CANCEL.get(status, f"is still {status}, and may bill")
        print(printable(f"{job.job_id}{f' ({job.name})' if job.name else ''}: {what}", 1000))
    return outcomes


# pending


def pending(journal: str | None, as_json: bool, check: bool) -> None:
    """List the journal's open keys. It changes nothing."""
    require_journal(journal)
    keys = _history.pending(journal)
    rows = [{**asdict(key), "age": round(key.age)} for key in keys]
    problems = _check_keys(keys, rows) if check else []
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


def _check_keys(keys: list[OpenKey], rows: list[dict[str, Any]]) -> list[Failure]:
    """Add what Sume says to each key's row. Returns a failure for each that it cannot check."""
    problems = []
    now = _process.current().clock.now()
    unanswered = {(key.origin, key.key): now - key.age for key in keys if not key.job_id}
    with Account(patient=False) as account:
        listed, cut_short = account.search(unanswered)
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


# forget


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


# report


def report(journal: str | None, name: str) -> None:
    """Print a support ticket for a job, or for each job under a name.

    It has no secret, prompt or link. It needs SUME_API_KEY.
    """
    found = _find(name, journal)
    if not found.jobs:
        raise Failure(f"{name!r} has no job that the journal knows of. Try `pending --check`.")
    origins, keys = found.origins, {key.job_id: key for key in found.keys}
    missing = []
    with Account(patient=len(found.jobs) > 1) as account:
        separator = ""
        for entry in found.jobs:
            root = origins.get(entry.job_id, account.default_root)
            if text := _ticket(account, root, entry, keys.get(entry.job_id)):
                print(separator + text)
                separator = "\n"
            else:
                missing.append(entry.job_id)
    if missing:
        raise _not_at_sume(missing)


def _ticket(account: Account, root: str, entry: JobEntry, key: KeyRecord | None) -> str | None:
    reply = account.get(root, f"/v1/jobs/{entry.job_id}")
    job = reply.job
    if job is None:
        return None
    events = account.get(root, f"/v1/jobs/{entry.job_id}/events")
    facts: dict[str, Any] = vars(_errors.job_failed(job, {})) if job.failed else {}
    facts |= {
        "job_id": entry.job_id,
        "status": job.status,
        "request_id": reply.request_id,
        "submit_request_id": key and key.request_id,
        "idempotency_key": job.key,
        "name": entry.name,
        "model": as_text(job.raw.get("model")) or entry.model,
        **_money(job),
        **_errors.job_history(job, events),
    }
    return ticket(f"job {job.status}", facts)


def _money(job: JobView) -> dict[str, str]:
    """The amounts are Sume's own, and not the journal's."""
    usd = job.refunded_usd if job.refunded else job.usd
    amount = "not given" if usd is None else f"{usd} USD"
    if job.refunded:
        return {"amount": amount, "refund": "in full"}
    return {"amount": amount, "refund": "none" if job.charged else "none yet; the charge is open"}
