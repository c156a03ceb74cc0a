"""The sums and the groups of an audit.

An account may have any number of jobs, so they go into a temporary SQLite database, which spills to
disk and is deleted when it is closed. It holds no prompt or link.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from typing import NamedTuple

from .._redaction.text import printable
from .._sume.replies import JobView
from .._sume.values import as_text

NOTHING = Decimal("0.00")

_TABLE = "CREATE TABLE jobs (request, id PRIMARY KEY, key, created, status, usd)"
# Not a join, which SQLite runs in quadratic time here. The list gives the newest job first.
_REPEATS = """
    SELECT request, id, key, created, status, usd
    FROM (
        SELECT *, rowid AS place, count(*) OVER same AS times, min(created) OVER same AS first
        FROM jobs WHERE request IS NOT NULL WINDOW same AS (PARTITION BY request)
    )
    WHERE times > 1
    ORDER BY first, request, created, place DESC
"""


@dataclass
class Totals:
    jobs: int = 0
    cost_usd: Decimal = NOTHING
    refunded_usd: Decimal = NOTHING
    held_usd: Decimal = NOTHING  # for jobs that are running, or whose refund is not final
    unpriced_jobs: int = 0
    uncompared_jobs: int = 0


class Purchase(NamedTuple):
    id: str
    key: str | None
    created: float | None
    status: str
    usd: Decimal | None


class Group(NamedTuple):
    """The jobs that one request bought, oldest first."""

    jobs: list[Purchase]

    @property
    def extra_usd(self) -> Decimal:
        return sum((job.usd for job in self.jobs[1:] if job.usd), NOTHING)


class Tally:
    def __init__(self) -> None:
        import sqlite3  # which the other commands can do without

        self.totals = Totals()
        self._database = sqlite3.connect("")
        self._database.execute(_TABLE)

    def close(self) -> None:
        self._database.close()

    def add(self, job: JobView, request: str | None) -> None:
        """`request` is the same for identical requests. A job that is listed twice counts once."""
        key, usd = as_text(job.raw.get("idempotency_key")), job.usd
        row = (
            request if _is_bought(job) else None,
            job.id,
            key and printable(key),
            job.created,
            job.status,
            None if usd is None else str(usd),
        )
        added = self._database.execute("INSERT OR IGNORE INTO jobs VALUES (?, ?, ?, ?, ?, ?)", row)
        if added.rowcount:
            self.totals.jobs += 1
            self.totals.uncompared_jobs += request is None
            self._add_money(job)

    def groups(self) -> Iterator[Group]:
        """Each request that was bought more than once, oldest first."""
        for _, rows in itertools.groupby(self._database.execute(_REPEATS), lambda row: row[0]):
            yield Group([_purchase(*row[1:]) for row in rows])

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
    return job.charged or not (job.refunded or job.status in ("failed", "canceled"))


def _purchase(
    job_id: str, key: str | None, created: float | None, status: str, usd: str | None
) -> Purchase:
    return Purchase(job_id, key, created, status, None if usd is None else Decimal(usd))
