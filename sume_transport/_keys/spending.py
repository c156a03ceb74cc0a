"""What one run has bought, and the cap that it must stay under.

Each purchase is a row that all the run's processes see. Under a cap, the row is made before the
submit is sent, at the estimated price, and Sume's own figures correct it afterwards. A submit whose
reply is lost keeps its row, since it may have been charged. The row is known by the submit's key
until it has a job, so that the retry reserves nothing more.
"""

import sqlite3
from collections import Counter
from decimal import ROUND_CEILING, Decimal
from typing import Literal, NamedTuple

from .._errors import explain
from .._sume.replies import JobView
from .scratch import Scratch
from .writer import Refusal

MOST_CENTS = 10**12  # in one price; a server may send anything, and the sums must fit in SQLite

Reason = Literal["new", "changed", "redone", "failed"]  # why a dry run would buy a job


class Cap(NamedTuple):
    usd: Decimal | None = None
    jobs: int | None = None


class Purchase(NamedTuple):
    """A row of the table `purchases`."""

    id: str
    # "waiting" to be accepted, "unanswered", "planned" in a dry run, "running", or how it ended.
    status: str
    bought: bool  # by this run, and not refunded
    usd: Decimal | None
    name: str | None = None
    reason: Reason | None = None


class Totals(NamedTuple):
    bought: int = 0
    usd: Decimal = Decimal("0.00")
    replayed: int = 0
    replayed_usd: Decimal = Decimal("0.00")
    statuses: Counter[str] = Counter()  # of all purchases  # noqa: RUF012
    done: int = 0  # of those that were bought


class Spending:
    def __init__(self, scratch: Scratch, cap: Cap) -> None:
        self.cap = cap
        self._scratch = scratch

    def reserve(self, key: str, estimate: Decimal | None) -> bool:
        """Returns False if the submit must wait for the price of another. Refuses past the cap."""
        with self._scratch.transaction() as db:
            earlier = db.execute("SELECT 1 FROM purchases WHERE id = ?", [key]).fetchone()
            if not (earlier or self._has_room(db, estimate)):
                return False
            db.execute(
                "INSERT INTO purchases (id, status, bought, cents, owner)"
                " VALUES (?1, 'waiting', 1, ?2, ?3) ON CONFLICT (id) DO UPDATE SET owner = ?3",
                (key, _cents(estimate), self._scratch.owners().me),
            )
            return True

    def release(self, key: str, *, may_exist: bool) -> None:
        """For a submit that has ended with no job."""
        with self._scratch.transaction() as db:
            if may_exist:
                db.execute(
                    "INSERT INTO purchases (id, status, bought) VALUES (?, 'unanswered', 1)"
                    " ON CONFLICT (id) DO UPDATE SET status = 'unanswered'",
                    [key],
                )
            else:  # unless an earlier try, whose reply was lost, made the row
                db.execute("DELETE FROM purchases WHERE id = ? AND status = 'waiting'", [key])

    def add(self, key: str, purchase: Purchase) -> None:
        """For a submit that has its job. The first to tell of a job says whether it was bought."""
        with self._scratch.transaction() as db:
            reserved = db.execute("SELECT cents FROM purchases WHERE id = ?", [key]).fetchone()
            db.execute("DELETE FROM purchases WHERE id = ?", [key])
            cents = reserved[0] if reserved and purchase.usd is None else _cents(purchase.usd)
            row = (*purchase[:3], cents, None, *purchase[4:])
            db.execute("INSERT OR IGNORE INTO purchases VALUES (?, ?, ?, ?, ?, ?, ?)", row)

    def update(self, job: JobView) -> None:
        """For a job that has been seen to end. A refund gives its share of the cap back."""
        with self._scratch.transaction() as db:
            db.execute(
                "UPDATE purchases SET status = ?, cents = ifnull(?, cents), bought = bought AND ?"
                " WHERE id = ?",
                (job.status, _cents(job.usd), not job.refunded, job.id),
            )

    def purchases(self) -> list[Purchase]:
        with self._scratch.transaction() as db:
            rows = db.execute("SELECT id, status, bought, cents, name, reason FROM purchases")
            return [Purchase(row[0], row[1], bool(row[2]), _usd(row[3]), *row[4:]) for row in rows]

    def totals(self) -> Totals:
        with self._scratch.transaction() as db:
            groups = db.execute(
                "SELECT status, bought, count(*), ifnull(sum(cents), 0) FROM purchases"
                " GROUP BY status, bought"
            ).fetchall()
        statuses: Counter[str] = Counter()
        jobs: Counter[bool] = Counter()
        cents: Counter[bool] = Counter()
        for status, bought, count, price in groups:
            statuses[status] += count
            is_refund = not bought and status in ("failed", "canceled") and not price
            if status not in ("waiting", "unanswered") and not is_refund:
                jobs[bool(bought)] += count
                cents[bool(bought)] += price
        done = sum(count for status, bought, count, _ in groups if bought and status == "completed")
        usd, replayed_usd = _amount(cents[True]), _amount(cents[False])
        return Totals(jobs[True], usd, jobs[False], replayed_usd, statuses, done)

    def _has_room(self, db: sqlite3.Connection, estimate: Decimal | None) -> bool:
        if self.cap == Cap():
            return True
        counting = "SELECT count(*), ifnull(sum(cents), 0) FROM purchases WHERE bought"
        [(jobs, cents)] = db.execute(counting)
        if self.cap.jobs is not None and jobs >= self.cap.jobs:
            raise Refusal(explain.over_max_jobs(self.cap.jobs))
        if self.cap.usd is None:
            return True
        spent = _amount(cents)
        if _amount(cents + (_cents(estimate) or 0)) > self.cap.usd or (
            estimate is None and spent >= self.cap.usd
        ):
            raise Refusal(explain.over_max_usd(self.cap.usd, spent, estimate))
        if estimate is not None:
            return True
        # Only one purchase at a time may have no price, so only one job can pass the cap.
        unpriced = "SELECT status, owner FROM purchases WHERE bought AND cents IS NULL"
        status, owner = db.execute(unpriced).fetchone() or (None, None)
        if status and (status != "waiting" or self._scratch.owners().are_gone(owner)):
            raise Refusal(explain.price_unknown(self.cap.usd))
        return status is None


def _cents(usd: Decimal | None) -> int | None:
    """Rounded up, as Sume's holds are."""
    if usd is None:
        return None
    return min(int(usd.scaleb(2).to_integral_value(ROUND_CEILING)), MOST_CENTS)


def _usd(cents: int | None) -> Decimal | None:
    return None if cents is None else _amount(cents)


def _amount(cents: int) -> Decimal:
    return Decimal(cents).scaleb(-2)
