"""`sume-transport audit`: what the account's jobs cost, and which were bought more than once.

Two jobs are a double purchase if they have the same request and were bought for the same *piece* of
work. A piece is one order, step or take, and its keys share a stem, so Sume's list tells pieces
apart even with no journal. The journal adds their names, which jobs `redo` has dropped, and what
uploads hold.

An account may have any number of jobs, so they go into a temporary SQLite database, which spills to
disk and is deleted when it is closed. It holds no prompt or link.
"""

import heapq
import itertools
import json
import re
import sys
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import NamedTuple

from .. import _process
from .._history import look_up, top_of
from .._keys import identity
from .._redaction.text import printable
from .._sume.replies import BAD_ENDINGS, JobView
from ..journals._store import JobRecord, KeyRecord, UploadRecord
from .console import ZERO_USD, Account, Failure, print_table, require_journal, utc

_MOST_NAMES = 20  # that are listed, the costliest first
_SECONDS = {"h": 3600, "d": 24 * 3600}
_NAMED_KEY = re.compile(r"(?P<stem>(op|st|rp)-[0-9a-f]{32})-[0-9]+")
_MAY_BE_WANTED = (
    "Jobs with no name may be takes that were wanted: Sume's list cannot tell those from a double"
    " charge."
)

_TABLE = "CREATE TABLE jobs (request, piece, top, id PRIMARY KEY, name, key, created, status, usd)"
_INSERT = "INSERT OR IGNORE INTO jobs VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)"
# A job with no name is counted with its request's first named one, whose retry it may be. That is
# found by a window, since SQLite runs the same join in quadratic time. Sume lists the newest job
# first, so of two jobs with the same time, the later row is the older.
_REPEATS = """
    WITH purchases AS (
        SELECT *, rowid AS place, coalesce(piece, first_value(piece) OVER named_first) AS meant
        FROM jobs WHERE request IS NOT NULL
        WINDOW named_first AS (PARTITION BY request ORDER BY piece IS NULL, created)
    )
    SELECT request, meant, id, name, key, created, status, usd
    FROM (
        SELECT *, count(*) OVER same AS times, min(created) OVER same AS first
        FROM purchases WINDOW same AS (PARTITION BY request, meant)
    )
    WHERE times > 1
    ORDER BY first, request, meant, created, place DESC
"""
_NAMED = "SELECT top, usd FROM jobs WHERE top IS NOT NULL ORDER BY top"


def audit(journal: str | None, since: str, as_json: bool) -> None:
    """Total the account's jobs, and list identical requests that were bought more than once.

    It changes nothing. It needs SUME_API_KEY, and uses the journal for names and uploads.
    """
    start = _parse_since(since, _process.current().clock.now())
    if journal:
        require_journal(journal)
    with Account(patient=True) as account, closing(Tally()) as tally:
        try:
            _read_jobs(account, start, journal, tally)
        finally:
            _show_progress("")
        (_print_json if as_json else _print_text)(start, tally)


def _parse_since(text: str, now: float) -> float:
    period = re.fullmatch(r"([0-9]{1,9}) ?([hd])", text.strip().lower())
    if period:
        return max(0.0, now - int(period[1]) * _SECONDS[period[2]])
    try:
        start = datetime.fromisoformat(text.strip()).timestamp()
    except (ValueError, OverflowError, OSError):
        choices = "hours, days or a date, such as 24h, 7d or 2026-12-01"
        raise Failure(f"--since takes {choices}, not {text!r}.", 2) from None
    if start > now:
        raise Failure(f"--since {text.strip()} is in the future.", 2)
    return max(0.0, start)


def _read_jobs(account: Account, since: float, journal: str | None, tally: "Tally") -> None:
    _show_progress("Reading the list of jobs")
    for page in filter(None, account.pages(account.default_root, since)):
        jobs = [_with_cost(account, job) for job in page]
        requests, namings = _requests(jobs, journal), _namings(jobs, journal)
        for job, request, naming in zip(jobs, requests, namings, strict=True):
            tally.add(job, request, *naming)
        _show_progress(f"Read {tally.totals.jobs:,} jobs, back to {utc(jobs[-1].created)}")


def _with_cost(account: Account, job: JobView) -> JobView:
    """Sume does not promise that its list shows costs, so a job that lacks one is read singly."""
    return job if job.usage else account.job(account.default_root, job.id) or job


# Which requests are identical


def _requests(jobs: list[JobView], journal: str | None) -> list[str | None]:
    """A digest of what each job asked for, or None where Sume does not show that."""
    bodies = [_body(job) for job in jobs]
    hashes = _upload_hashes(b"\n".join(bodies), journal)
    return [
        identity.digest(identity.with_hashes(body, hashes)) if body else None for body in bodies
    ]


def _body(job: JobView) -> bytes:
    if not job.raw.get("input"):
        return b""
    asked = [job.raw.get(name) for name in ("type", "model", "input")]
    return json.dumps(asked, sort_keys=True).encode()


def _upload_hashes(bodies: bytes, journal: str | None) -> dict[str, str]:
    """The SHA-256 of each link in them whose bytes the journal knows."""
    found = identity.links_in(bodies)
    uploads = look_up(list(found), UploadRecord, journal).values()
    content_ids = {found[upload.id]: str(upload.content_id) for upload in uploads}
    contents = look_up(list(content_ids.values()), UploadRecord, journal)
    hashes = {record.id: record.sha256 for record in contents.values() if record.sha256}
    return {link: hashes[each] for link, each in content_ids.items() if each in hashes}


# Which piece of work each job was bought for


def _namings(jobs: list[JobView], journal: str | None) -> Iterator[tuple[str | None, str | None]]:
    """Yields each job's name, and the piece of work that it was bought for. Either may be None."""
    record_ids = [identity.job_record_id(str(job.id)) for job in jobs]
    by_id = look_up(record_ids, JobRecord, journal)
    records = [by_id.get(record_id) for record_id in record_ids]
    matches = [
        _NAMED_KEY.fullmatch(job.key or (record and record.key) or "")
        for job, record in zip(jobs, records, strict=True)
    ]
    # A job whose reply was lost has no record, but its key's record has its name.
    keys = look_up([match["stem"] for match in matches if match], KeyRecord, journal)
    for record, match in zip(records, matches, strict=True):
        if match is None:
            yield None, None
            continue
        known = keys.get(match["stem"]) or record
        # All of a name's keys are one piece. But a job that `redo` dropped was meant to be bought
        # again, so its key is a piece by itself.
        yield (
            known.name if known else None,
            match[0] if record and record.dropped else match["stem"],
        )


# The sums and the groups


@dataclass
class _Totals:
    """What the account's jobs cost, by Sume's list. The fields are those that --json prints."""

    jobs: int = 0
    cost_usd: Decimal = ZERO_USD
    refunded_usd: Decimal = ZERO_USD
    held_usd: Decimal = ZERO_USD  # for jobs that are running, or whose refund is not final
    unpriced_jobs: int = 0
    uncompared_jobs: int = 0


class _Purchase(NamedTuple):
    """One of the jobs that a request bought, as it is printed."""

    job_id: str
    name: str | None
    key: str | None
    created: str | None
    status: str
    usd: Decimal | None


class _NameTotal(NamedTuple):
    """The jobs at or under a top name."""

    name: str
    jobs: int
    usd: Decimal


class Tally:
    """The jobs that have been read so far."""

    def __init__(self) -> None:
        import sqlite3  # which the other commands can do without

        self.totals = _Totals()
        self._database = sqlite3.connect("")
        self._database.execute(_TABLE)

    def close(self) -> None:
        self._database.close()

    def add(
        self, job: JobView, request: str | None, name: str | None = None, piece: str | None = None
    ) -> None:
        """`request` is the same for identical requests. A job that is listed twice counts once."""
        key, usd = job.key, job.usd
        row = (
            request if _is_bought(job) else None,
            piece,
            name and top_of(name),
            job.id,
            name,
            key and printable(key),
            job.created,
            job.status,
            None if usd is None else str(usd),
        )
        if self._database.execute(_INSERT, row).rowcount:
            self.totals.jobs += 1
            self.totals.uncompared_jobs += request is None
            self._add_money(job)

    def groups(self) -> Iterator[list[_Purchase]]:
        """Yields the jobs of each request that was bought more than once, oldest first."""
        for _, rows in itertools.groupby(self._database.execute(_REPEATS), lambda row: row[:2]):
            yield [
                _Purchase(printable(job_id), name, key, utc(created), status, usd and Decimal(usd))
                for _, _, job_id, name, key, created, status, usd in rows
            ]

    def costliest_names(self) -> list[_NameTotal]:
        return heapq.nlargest(_MOST_NAMES, self._names(), key=lambda total: total.usd)

    def _names(self) -> Iterator[_NameTotal]:
        for name, rows in itertools.groupby(self._database.execute(_NAMED), lambda row: row[0]):
            amounts = [Decimal(usd or 0) for _, usd in rows]
            yield _NameTotal(name, len(amounts), sum(amounts, ZERO_USD))

    def _add_money(self, job: JobView) -> None:
        totals, usd = self.totals, job.refunded_usd if job.refunded else job.usd
        if usd is None:
            totals.unpriced_jobs += 1
        elif job.refunded:
            totals.refunded_usd += usd
        elif job.charged or job.status == "completed":
            totals.cost_usd += usd
        else:
            totals.held_usd += usd


def _is_bought(job: JobView) -> bool:
    """A job that failed or was canceled is taken to be refunded, until Sume keeps the charge."""
    return job.charged or not (job.refunded or job.status in BAD_ENDINGS)


def _extra_usd(group: list[_Purchase]) -> Decimal:
    """What the jobs after the first cost."""
    return sum((job.usd for job in group[1:] if job.usd), ZERO_USD)


# Printing


def _show_progress(text: str) -> None:
    """On one line of a terminal, which the next call writes over."""
    if sys.stderr.isatty():
        print(f"\r{text:<60}\r", end="", file=sys.stderr, flush=True)


def _print_text(since: float, tally: Tally) -> None:
    totals = tally.totals
    print(f"Jobs since {utc(since)}: {totals.jobs:,}")
    print(f"Cost: {totals.cost_usd:,.2f} USD")
    print(f"Refunded: {totals.refunded_usd:,.2f} USD")
    if totals.held_usd:
        print(f"Still held, and in neither sum: {totals.held_usd:,.2f} USD")
    if totals.unpriced_jobs:
        print(f"Jobs for which Sume gives no price, and in no sum: {totals.unpriced_jobs:,}")
    if totals.uncompared_jobs:
        print(f"Jobs whose request Sume does not show, and in no group: {totals.uncompared_jobs:,}")
    if names := tally.costliest_names():
        print("\nThe names that cost the most:")
        print_table([("NAME", "JOBS", "USD"), *names], indent="  ")
    count, extra = 0, ZERO_USD
    for group in tally.groups():
        count += 1
        extra += _extra_usd(group)
        print(f"\nBought {len(group)} times, for {_extra_usd(group):,.2f} USD extra:")
        print_table([("JOB ID", "NAME", "KEY", "CREATED", "STATUS", "USD"), *group], indent="  ")
    if count:
        print(f"\nRequests bought more than once: {count:,}, for {extra:,.2f} USD extra.")
        print(_MAY_BE_WANTED)
    else:
        print("\nNo request was seen to be bought more than once.")


def _print_json(since: float, tally: Tally) -> None:
    """One object, with a line for each group, so that they need never all be in memory."""
    names = [total._asdict() for total in tally.costliest_names()]
    head = {"since": utc(since), **vars(tally.totals), "names": names, "note": _MAY_BE_WANTED}
    print(json.dumps(head, default=str).removesuffix("}") + ', "groups": [', end="")
    separator, extra = "", ZERO_USD
    for group in tally.groups():
        jobs = [job._asdict() for job in group]
        line = json.dumps({"extra_usd": _extra_usd(group), "jobs": jobs}, default=str)
        print(f"{separator}\n  {line}", end="")
        separator, extra = ",", extra + _extra_usd(group)
    print(f'\n], "extra_usd": "{extra}"}}')
