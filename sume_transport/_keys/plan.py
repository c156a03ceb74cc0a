"""A dry run's plan: why each job would be bought, and the text that the run ends with."""

from collections import Counter, defaultdict
from weakref import WeakKeyDictionary

from .._errors import explain
from .._redaction.text import printable
from ..journals._records import JobRecord, KeyRecord
from ..journals._store import ListingJournal
from .identity import Fingerprint
from .runs import Run
from .spending import Planned, Reason, Totals


class _Past:
    """What the journal has at or under a name."""

    def __init__(self, store: ListingJournal, name: str) -> None:
        self.dropped: set[str] = set()  # the ids of jobs
        self.requests: defaultdict[object, set[str]] = defaultdict(set)  # with a job, by piece
        for record in store.named(name):
            if isinstance(record, JobRecord) and record.dropped:
                self.dropped.add(record.job)
            elif isinstance(record, KeyRecord) and _last_job(record) and _piece(record):
                self.requests[_piece(record)].add(Fingerprint.parse(record.fingerprint).request)


# All takes are under their run's name, so that is read only once.
_past_takes: WeakKeyDictionary[Run, _Past] = WeakKeyDictionary()


def reason_to_buy(store: ListingJournal, run: Run, key: KeyRecord, request: str) -> Reason:
    """For a key that has no job to give back. It blocks on the journal."""
    if key.name is None:
        return "new"
    if key.source != "take":
        past = _Past(store, key.name)
    else:
        past = _past_takes[run] = _past_takes.get(run) or _Past(store, printable(run.name))
    if last_job := _last_job(key):
        return "redone" if last_job in past.dropped else "failed"
    earlier = past.requests.get(_piece(key))
    return "changed" if earlier and request not in earlier else "new"


def _piece(key: KeyRecord) -> object:
    """What stays the same when a request changes: a step's name, or else a take's files."""
    known_by = key.files if key.source == "take" else key.name
    return (key.route, known_by) if known_by else None


def _last_job(key: KeyRecord) -> str | None:
    return key.job_id or (key.earlier_jobs[-1] if key.earlier_jobs else None)


def name_of(key: KeyRecord) -> str:
    files = f" ({', '.join(key.files)})" if key.source == "take" and key.files else ""
    return printable(f"{key.name or '-'}{files}")


def describe(run: Run, totals: Totals, *, finished: bool) -> str:
    """`finished`: the program reached the end of the block."""
    planned, cap = run.spending.planned(), run.terms.cap
    lines = [
        f"Dry run of {printable(run.name)!r}: nothing was bought.",
        f"Keeps {explain.jobs(totals.replayed)} ({totals.replayed_usd} USD, paid earlier).",
    ]
    if planned:
        lines.append(f"Would buy {explain.jobs(totals.bought)}, for about {totals.usd} USD:")
        lines += _table(planned)
    else:
        lines.append("Would buy nothing.")
    if unpriced := sum(each.usd is None for each in planned):
        lines.append(f"That sum leaves out {explain.jobs(unpriced)} with no estimate.")
    if cap.usd is not None and totals.usd > cap.usd:
        lines.append(f"A real run would stop at max_usd={cap.usd}.")
    if cap.jobs is not None and totals.bought > cap.jobs:
        lines.append(f"A real run would stop at max_jobs={cap.jobs}.")
    if not finished:
        lines.append("The program stopped early, so a real run may buy more.")
    elif totals.statuses["raised"]:
        lines.append("A submit outside run() raised BudgetExceeded, so a real run may buy more.")
    return "\n".join(lines)


def _table(planned: list[Planned]) -> list[str]:
    """One line for each kind of job, so that three candidates take one."""
    rows = []
    for job, count in Counter(planned).items():
        price = "no estimate" if job.usd is None else f"{job.usd} USD"
        rows.append((job.name, job.reason, job.model, f"{count} x {price}" if count > 1 else price))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in sorted(rows)]
