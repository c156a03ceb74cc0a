"""What one run has bought, and the cap that it must stay under.

Each purchase is a row that all the run's processes see. The row is made before the submit is sent,
at the estimated price, and Sume's own figures correct it afterwards:

    waiting      a call is sending it, or is in line to       known by its key
    unanswered   it was sent, and may have made a job         known by its key
    running      it has a job, and so on with the job's end   known by the job's id

An unanswered row counts against the cap, and its retry reserves nothing more. A waiting row counts
too, but it may yet be refused, so a submit that only such rows keep out waits for them.

The tables are defined in `scratch`.
"""

import sqlite3
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from decimal import ROUND_CEILING, Decimal
from typing import Literal, NamedTuple

from .. import _errors
from .._errors import BudgetExceeded
from .._sume.replies import BAD_ENDINGS, JobView
from .scratch import Scratch
from .writer import Refusal

MOST_CENTS = 10**12  # in one price; a server may send anything, and the sums must fit in SQLite

Reason = Literal["new", "changed", "redone", "failed"]  # why a dry run would buy a job
# "unsure": the job failed, and the reply did not show the refund that nearly always follows.
Charge = Literal["stands", "refunded", "unsure"]


class Cap(NamedTuple):
    usd: Decimal | None = None
    jobs: int | None = None


class Planned(NamedTuple):
    """A job that a dry run would buy."""

    name: str
    model: str
    reason: Reason
    usd: Decimal | None


class Totals(NamedTuple):
    bought: int
    usd: Decimal
    replayed: int
    replayed_usd: Decimal
    done: int  # of those that were bought
    statuses: Counter[str]  # of all purchases


class _Tally(NamedTuple):
    """A row of the table `tallies`."""

    status: str
    bought: bool  # by this run, and not by an earlier one
    charge: Charge
    priced: bool
    jobs: int
    cents: int


class Spending:
    def __init__(self, scratch: Scratch, cap: Cap) -> None:
        self.cap = cap
        self.on_change: Callable[[Totals], None] | None = None  # for this process's changes
        self._scratch = scratch

    # A submit

    def reserve(self, key: str, estimate: Decimal | None, *, may_wait: bool = False) -> bool:
        """Returns False if the submit must wait for others. Refuses one that passes the cap."""
        with self._changing() as db:
            me = self._scratch.owners().me
            retry = "UPDATE purchases SET status = 'waiting', owner = ?, unheard = 1 WHERE id = ?"
            if db.execute(retry, (me, key)).rowcount:
                return True
            if self.cap != Cap() and not self._has_room(db, estimate, may_wait):
                return False
            db.execute(
                "INSERT INTO purchases (id, status, cents, owner) VALUES (?, 'waiting', ?, ?)",
                (key, _cents(estimate), me),
            )
            return True

    def release(self, key: str, *, may_exist: bool) -> None:
        """For a submit that has ended with no job."""
        with self._changing() as db:
            if not may_exist:
                db.execute("DELETE FROM purchases WHERE id = ? AND NOT unheard", [key])
            db.execute(
                "UPDATE purchases SET status = 'unanswered', unheard = 1 WHERE id = ?", [key]
            )

    def void(self, key: str) -> None:
        """For a key that Sume has shown to cost nothing, whatever was sent with it."""
        with self._changing() as db:
            db.execute("DELETE FROM purchases WHERE id = ?", [key])

    def add(self, key: str, job: JobView, hold: Decimal | None, *, is_new: bool) -> None:
        """For a submit that has its job. One that is not new may answer an earlier try of ours."""
        with self._changing() as db:
            # A row that is still waiting, and not ours, is that of a process that died sending it.
            reserved, unheard = db.execute(
                "SELECT cents, unheard OR owner != ? FROM purchases WHERE id = ?",
                (self._scratch.owners().me, key),
            ).fetchone() or (None, False)
            db.execute("DELETE FROM purchases WHERE id = ?", [key])
            db.execute(
                "INSERT INTO purchases (id, status, bought, cents) VALUES (?, 'running', ?, ?)"
                " ON CONFLICT (id) DO UPDATE SET bought = bought OR excluded.bought",
                (job.id, bool(is_new or unheard), reserved if hold is None else _cents(hold)),
            )
            if job.ended:
                _note_end(db, job)

    def _has_room(self, db: sqlite3.Connection, estimate: Decimal | None, may_wait: bool) -> bool:
        if not self._why_no_room(_against_the_cap(db), estimate):
            return True
        self._note_deaths(db)
        tallies = _against_the_cap(db)
        if may_wait:
            tallies = [each for each in tallies if each.status != "waiting"]
        if error := self._why_no_room(tallies, estimate):
            raise Refusal(error)
        return False

    def _why_no_room(
        self, tallies: Collection[_Tally], estimate: Decimal | None
    ) -> BudgetExceeded | None:
        cap, (jobs, spent) = self.cap, _sum(tallies)
        if cap.jobs is not None and jobs >= cap.jobs:
            return _errors.over_max_jobs(cap.jobs)
        if cap.usd is None:
            return None
        if spent >= cap.usd if estimate is None else spent + estimate > cap.usd:
            return _errors.over_max_usd(cap.usd, spent, estimate)
        # Only one purchase at a time may have no price, so only one job can pass the cap.
        if estimate is None and not all(each.priced for each in tallies):
            return _errors.price_unknown(cap.usd)
        return None

    def _note_deaths(self, db: sqlite3.Connection) -> None:
        """We cannot tell whether a process that was killed had sent its submits, so they count."""
        owners = self._scratch.owners()
        senders = db.execute("SELECT DISTINCT owner FROM purchases WHERE status = 'waiting'")
        db.executemany(
            "UPDATE purchases SET status = 'unanswered', unheard = 1"
            " WHERE status = 'waiting' AND owner = ?",
            [[owner] for [owner] in senders.fetchall() if owners.are_gone(owner)],
        )

    # A job

    def update(self, job: JobView) -> None:
        """For a job that has been seen to end. A refund gives its share of the cap back."""
        with self._changing() as db:
            _note_end(db, job)

    def unsure_refunds(self) -> list[str]:
        """The jobs that may give their share back, once they have been read."""
        with self._scratch.transaction() as db:
            rows = db.execute("SELECT id FROM purchases WHERE charge = 'unsure' AND bought")
            return [job_id for [job_id] in rows]

    def settle_refund(self, job_id: str, read: JobView | None) -> None:
        """Unless the read shows a refund, the charge stands."""
        with self._scratch.transaction() as db:
            if read and read.ended:
                _note_end(db, read)
            standing = "UPDATE purchases SET charge = 'stands' WHERE id = ? AND charge = 'unsure'"
            db.execute(standing, [job_id])

    # A dry run

    def plan(self, job_id: str, job: Planned, *, has_placeholder: bool) -> None:
        status = "planned" if has_placeholder else "raised"
        with self._scratch.transaction() as db:
            db.execute(
                "INSERT OR IGNORE INTO purchases (id, status, name, model, reason, cents)"
                " VALUES (?, ?, ?, ?, ?, ?)",
                (job_id, status, job.name, job.model, job.reason, _cents(job.usd)),
            )

    def planned(self) -> list[Planned]:
        with self._scratch.transaction() as db:
            rows = db.execute(
                "SELECT name, model, reason, cents FROM purchases WHERE reason NOTNULL"
            )
            return [Planned(name, model, why, _usd(cents)) for name, model, why, cents in rows]

    # The whole run

    def totals(self) -> Totals:
        with self._scratch.transaction() as db:
            return _totals(_tallies(db))

    @contextmanager
    def _changing(self) -> Iterator[sqlite3.Connection]:
        with self._scratch.transaction() as db:
            yield db
            tallies = _tallies(db) if self.on_change else []
        if self.on_change:
            self.on_change(_totals(tallies))


def rounded_up(usd: Decimal | None) -> Decimal | None:
    """To the cent, as Sume's holds are."""
    return _usd(_cents(usd))


def _note_end(db: sqlite3.Connection, job: JobView) -> None:
    """A reply that says nothing of the charge does not undo one that did."""
    shown = "refunded" if job.refunded else "stands" if job.charged else None
    presumed = "unsure" if job.status in BAD_ENDINGS else "stands"
    db.execute(
        "UPDATE purchases SET status = ?1, cents = ifnull(?2, cents),"
        " charge = ifnull(?3, CASE status WHEN ?1 THEN charge ELSE ?4 END) WHERE id = ?5",
        (job.status, None if job.refunded else _cents(job.usd), shown, presumed, job.id),
    )


def _tallies(db: sqlite3.Connection) -> list[_Tally]:
    return [_Tally(*row) for row in db.execute("SELECT * FROM tallies WHERE jobs")]


def _totals(tallies: list[_Tally]) -> Totals:
    statuses: Counter[str] = Counter()
    for each in tallies:
        statuses[each.status] += each.jobs
    with_job = (each for each in tallies if each.status not in ("waiting", "unanswered"))
    paid = [each for each in with_job if each.charge == "stands"]
    bought = [each for each in paid if each.bought]
    replayed = [each for each in paid if not each.bought]
    done = sum(each.jobs for each in bought if each.status == "completed")
    return Totals(*_sum(bought), *_sum(replayed), done, statuses)


def _against_the_cap(db: sqlite3.Connection) -> list[_Tally]:
    return [each for each in _tallies(db) if each.bought and each.charge != "refunded"]


def _sum(tallies: Collection[_Tally]) -> tuple[int, Decimal]:
    cents = sum(each.cents for each in tallies)
    return sum(each.jobs for each in tallies), Decimal(cents).scaleb(-2)


def _cents(usd: Decimal | None) -> int | None:
    if usd is None:
        return None
    return min(int(usd.scaleb(2).to_integral_value(ROUND_CEILING)), MOST_CENTS)


def _usd(cents: int | None) -> Decimal | None:
    return None if cents is None else Decimal(cents).scaleb(-2)
