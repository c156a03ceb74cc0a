"""`sume-transport audit`: what the account's jobs cost, and which were bought more than once."""

import argparse
import json
import re
import sys
from collections.abc import Iterator
from contextlib import closing
from datetime import UTC, datetime
from decimal import Decimal

from .. import _process
from .._history import ledger_of
from .._io import run_blocking
from .._keys import identity, links
from .._keys.ledger import Ledger
from .._redaction.text import printable
from .._sume.replies import JobView
from ..journals._open import missing_file
from .account import Account
from .console import Failure, print_table
from .on_call import require_journal
from .tally import Group, Purchase, Tally, Totals

MAX_WAIT = 600.0  # seconds for each read, so that a rate limit is waited out

_SECONDS = {"h": 3600, "d": 24 * 3600}
_MAY_BE_WANTED = (
    "A group may be takes that were wanted: Sume's list cannot tell those from a double charge."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--since",
        default="24h",
        metavar="WHEN",
        help="hours, days or a date in local time: 24h, 7d, 2026-12-01 (default: 24h)",
    )
    parser.add_argument("--json", action="store_true", dest="as_json", help="print JSON")


def audit(journal: str | None, since: str, as_json: bool) -> None:
    """Total the account's jobs, and list identical requests that were bought more than once.

    It changes nothing. It needs SUME_API_KEY, and uses the journal only to compare uploads.
    """
    start = _parse_since(since, _process.current().clock.now())
    if journal:
        require_journal(journal)
    ledger = None if missing_file(journal) else ledger_of(journal)
    with Account(MAX_WAIT) as account, closing(Tally()) as tally:
        try:
            _read_jobs(account, start, ledger, tally)
        finally:
            _show_progress("")
        (_print_json if as_json else _print_text)(start, tally.totals, tally.groups())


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


def _read_jobs(account: Account, since: float, ledger: Ledger | None, tally: Tally) -> None:
    _show_progress("Reading the list of jobs")
    for page in filter(None, account.pages(account.default_root, since)):
        jobs = [_whole(account, job) for job in page]
        for job, request in zip(jobs, _requests(jobs, ledger), strict=True):
            tally.add(job, request)
        _show_progress(f"Read {tally.totals.jobs:,} jobs, back to {_time(jobs[-1].created)}")


def _whole(account: Account, job: JobView) -> JobView:
    """Sume does not say whether the list's rows have a job's cost."""
    return job if job.usage else account.job(account.default_root, job.id) or job


# Which requests are identical


def _requests(jobs: list[JobView], ledger: Ledger | None) -> list[str | None]:
    """A digest of what each job asked for, or None where Sume does not show that."""
    bodies = [_body(job) for job in jobs]
    hashes = _upload_hashes(b"\n".join(bodies), ledger) if ledger else {}
    return [identity.digest(links.with_hashes(body, hashes)) if body else None for body in bodies]


def _body(job: JobView) -> bytes:
    if not job.raw.get("input"):
        return b""
    asked = [job.raw.get(name) for name in ("type", "model", "input")]
    return json.dumps(asked, sort_keys=True).encode()


def _upload_hashes(bodies: bytes, ledger: Ledger) -> dict[str, str]:
    """The SHA-256 of each link in them whose bytes the journal knows."""
    found = links.find(bodies)
    uploads = run_blocking(ledger.uploads(list(found)))
    return {found[upload.id]: sha256 for upload, sha256 in uploads if sha256}


# Printing


def _show_progress(text: str) -> None:
    """On one line of a terminal, which the next call writes over."""
    if sys.stderr.isatty():
        print(f"\r{text:<60}\r", end="", file=sys.stderr, flush=True)


def _print_text(since: float, totals: Totals, groups: Iterator[Group]) -> None:
    print(f"Jobs since {_time(since)}: {totals.jobs:,}")
    print(f"Cost: {totals.cost_usd:,.2f} USD")
    print(f"Refunded: {totals.refunded_usd:,.2f} USD")
    if totals.held_usd:
        print(f"Still held, and in neither sum: {totals.held_usd:,.2f} USD")
    if totals.unpriced_jobs:
        print(f"Jobs for which Sume gives no price, and in no sum: {totals.unpriced_jobs:,}")
    if totals.uncompared_jobs:
        print(f"Jobs whose request Sume does not show, and in no group: {totals.uncompared_jobs:,}")
    count, extra = 0, Decimal(0)
    for group in groups:
        count, extra = count + 1, extra + group.extra_usd
        print(f"\nBought {len(group.jobs)} times, for {group.extra_usd:,.2f} USD extra:")
        rows = [(job.id, job.key, _time(job.created), job.status, job.usd) for job in group.jobs]
        print_table([("JOB ID", "KEY", "CREATED", "STATUS", "USD"), *rows], indent="  ")
    if count:
        print(f"\nRequests bought more than once: {count:,}, for {extra:,.2f} USD extra.")
        print(_MAY_BE_WANTED)
    else:
        print("\nNo request was seen to be bought more than once.")


def _print_json(since: float, totals: Totals, groups: Iterator[Group]) -> None:
    """One object, with a line for each group, so that they need never all be in memory."""
    head = {"since": _time(since), **vars(totals), "note": _MAY_BE_WANTED}
    print(json.dumps(head, default=str).removesuffix("}") + ', "groups": [', end="")
    separator, extra = "", Decimal("0.00")
    for group in groups:
        jobs = [_as_json(job) for job in group.jobs]
        line = json.dumps({"extra_usd": group.extra_usd, "jobs": jobs}, default=str)
        print(f"{separator}\n  {line}", end="")
        separator, extra = ",", extra + group.extra_usd
    print(f'\n], "extra_usd": "{extra}"}}')


def _as_json(job: Purchase) -> dict[str, object]:
    return {
        "job_id": printable(job.id),
        "key": job.key,
        "created": _time(job.created),
        "status": job.status,
        "usd": job.usd,
    }


def _time(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
