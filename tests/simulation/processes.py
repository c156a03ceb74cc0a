"""Processes that can die, their writers, and a journal that can be away."""

from contextlib import contextmanager, suppress
from functools import partial
from random import Random
from unittest.mock import patch

from sume_transport import JournalError, _process
from sume_transport._keys import runs, scratch, writer
from sume_transport._keys.claims import Claim
from sume_transport._keys.lifecycle import Owners
from sume_transport.journals._store import Found, KeyRecord, oldest_of_each_owner

from .loop import sleep
from .oracle import require

CLAIMED = ("sending", "resuming")  # the states that a claim writes
LEFT = "abandoned"
AWAY = "The journal is away."
LONGEST_COMMIT = 0.02  # seconds, as is the next
RETRY_AFTER = 2.0  # which a writer tries a journal that was away


class Died(BaseException):
    pass


class Store:
    """The records of one journal. The real stores have a contract test of their own."""

    def __init__(self):
        self.records = {}
        self.away_until = 0.0
        self.users = []

    def living(self, owners):
        return {user.name for user in self.users if not user.dead}.intersection(owners)

    def look_up(self, ids, job_ids, orphans):
        records = self.records
        return Found(
            {each: records[each] for each in ids if each in records},
            {job: [it for it in records.values() if it.job_id == job] for job in job_ids},
            {question: self._orphans(question) for question in orphans},
        )

    def swap(self, old, new):
        stored = self.records.get(new.id)
        won = (stored and stored.revision) == (old and old.revision)
        if won:
            self.records[new.id] = new
        return won

    def _orphans(self, question):
        labelled = filter(question.admits, self.records.values())
        orphans = (record for record in labelled if not self.living([record.owner]))
        return oldest_of_each_owner(orphans, question.limit)


class Scratch(scratch.Scratch):
    """A run's database, which its processes share in memory and not in a folder."""

    def owners(self):
        host = _current_host()
        living = host.store.living(user.name for user in host.store.users)
        return Owners(host.name, lambda owner: owner in living)


def new_run(name, began):
    return runs.Run(runs.Terms(name, began), None, Scratch())


def _current_host():
    return _process.current().journal.host


@contextmanager
def simulated():
    """Inside this block, the library takes a simulated process and its run for its own."""

    def run(**_):
        return _current_host().run

    outer = _process.current()
    try:
        with patch.multiple(runs, current=run, for_submit=run):
            yield
    finally:
        _process.replace_current(outer)


class Process:
    def __init__(self, name, store, schedule, custody):
        self.name, self.store, self.schedule, self.custody = name, store, schedule, custody
        self.dead = self.exiting = False
        self.troubled = False  # the journal has failed or stalled, and it has not caught up since
        self.writes = 0
        self.run = None
        self.active = None  # the client whose flow is taking a step
        self.callers = {}  # the client behind each name that a claim has given the journal
        random = Random(schedule.random.random())
        self.library = _process.Process(schedule.loop, random, Connection(self, store))
        self.library.instance_of(writer.Writers).make = partial(ScheduledWriter, self)
        self.writer = writer.writer_for(self.library.journal, self.library)
        store.users.append(self)

    def activate(self, client):
        self.active = client
        _process.replace_current(self.library)

    @property
    def behind(self):
        return self.writer.behind

    def die(self, how="is killed"):
        if not self.dead:
            self.custody.dies(self)
            self.dead = True
            self.schedule.tell(self.name, how)
        raise Died

    def exit(self):
        """Its exit hook runs. Any other task just stops, like a daemon thread."""
        if not self.dead:
            self.exiting = True
            self.activate(None)
            self.writer.catch_up()
        self.die("exits")


class ScheduledWriter(writer.Writer):
    """Commits a little later, on the simulated loop, so batches form and death can come first."""

    def __init__(self, host, *arguments):
        super().__init__(*arguments)
        self._host = host
        self._due = self._committing = False

    def enqueue(self, entry):
        claim = getattr(entry.apply, "__self__", None)
        if isinstance(claim, Claim):
            self._host.callers[claim.caller] = self._host.active
        return super().enqueue(entry)

    def _start(self):
        if self._host.exiting and not self._host.dead:
            self._commit_in_turn()
            if self._host.dead:
                raise Died
        elif not self._due:
            self._due = True
            self._host.schedule.loop.spawn(self._commit_soon())

    def _commit_now(self):
        host = self._host
        if host.dead or self._committing:
            return
        self._committing = True
        interrupted = _process.replace_current(host.library)
        with suppress(Died):
            self.commit_gathered()
        _process.replace_current(interrupted)
        self._committing = False
        require(self.problem in (None, AWAY), "crash", self.problem)

    def _commit_in_turn(self):
        host = self._host
        self._commit_now()
        if not (host.dead or host.behind or self.problem):
            host.troubled = False
            host.custody.caught_up(host)

    def overtake(self):
        """Commit between another process's read and its write."""
        if self._due and not self._host.troubled:
            self._commit_now()

    async def _commit_soon(self):
        host, schedule = self._host, self._host.schedule
        await sleep(schedule.random.uniform(0, LONGEST_COMMIT))
        if schedule.strikes("stall"):
            host.troubled = True
            schedule.tell(host.name, "  journal: stalls")
            await sleep(schedule.pick(3, 40))
        self._due = False
        self._commit_in_turn()
        if self.behind and not host.dead:
            await sleep(RETRY_AFTER)
            self._start()


class Connection:
    """A store, as one process reaches it."""

    def __init__(self, host, store):
        self.host, self.store, self._schedule = host, store, host.schedule

    def owner(self):
        return self.host.name

    def living(self, owners):
        return self._reach().living(owners)

    def look_up(self, ids, job_ids, orphans):
        return self._reach().look_up(sorted(ids), sorted(job_ids), orphans)

    def records(self):
        return list(self._reach().records.values())

    def swap_all(self, swaps):
        host = self.host
        if self._schedule.pick(False, False, True):
            rival = self._schedule.pick(*self.store.users)
            if rival is not host:
                rival.writer.overtake()
        self._risk_death()
        store = self._reach()
        results = [store.swap(old, new) for old, new in swaps]
        host.writes += 1
        for (_, record), won in zip(swaps, results, strict=True):
            if won and isinstance(record, KeyRecord):
                self._written(record)
        self._risk_death()
        self._reach()  # a write may fail after it has landed
        return results

    def _written(self, record):
        host = self.host
        self._schedule.tell(host.name, f"  journal: {record.key[-6:]} {record.state}")
        if record.state in CLAIMED and record.owner == host.name:
            host.custody.claimed(host.callers[record.caller], record.key, record.id)
        elif record.state == LEFT:
            host.custody.gives_up(host, record.key)

    def _risk_death(self):
        if self._schedule.strikes("death"):
            self.host.die()

    def _reach(self):
        schedule, store, now = self._schedule, self.store, self._schedule.loop.time
        if now >= store.away_until and schedule.strikes("outage"):
            store.away_until = now + schedule.pick(0.01, 3, 40)
            schedule.tell(self.host.name, f"  journal: away until {store.away_until:.2f}")
        if now < store.away_until:
            self.host.troubled = True
            raise JournalError(AWAY)
        return store
