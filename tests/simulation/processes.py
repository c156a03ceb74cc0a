"""Processes that can die, their writers, and a journal that can be away."""

from contextlib import contextmanager, suppress
from functools import partial
from random import Random
from unittest.mock import patch

from sume_transport._keys.entries import Claim

from sume_transport import JournalError
from sume_transport._calls import process, replay
from sume_transport._keys.writer import Writer
from sume_transport.journals._sqlite import MemoryJournal

from .loop import sleep
from .oracle import require

CLAIMED = ("sending", "resuming")  # the states that a claim writes
LEFT = "abandoned"
AWAY = "The journal is away."
LONGEST_COMMIT = 0.02  # seconds, as is the next
RETRY_AFTER = 2.0  # which a writer tries a journal that was away


class Died(BaseException):
    pass


class Store(MemoryJournal):
    def __init__(self, *, can_fail=True):
        super().__init__()
        self.can_fail = can_fail
        self.away_until = 0.0
        self.users = []

    def living(self, owners):
        return {user.name for user in self.users if not user.dead}.intersection(owners)


class Run:
    """A run of a replay, with its takes in memory and not in a scratch file."""

    name = "catalogue"
    tally = replay.Run.tally

    def __init__(self, began):
        self.began, self.ended, self.store = began, False, Store(can_fail=False)

    @property
    def writer(self):
        library = process.current()
        return library.writer_of(library.journal.host.connect(self.store))


@contextmanager
def simulated():
    """Inside this block, the library takes a simulated process and its run for its own."""
    outer = process.current()
    try:
        with patch.object(replay, "current_run", lambda: process.current().journal.host.run):
            yield
    finally:
        process.replace_current(outer)


class Process:
    def __init__(self, name, store, schedule, custody):
        self.name, self.store, self.schedule, self.custody = name, store, schedule, custody
        self.dead = self.exiting = False
        self.troubled = False  # the journal has failed or stalled, and it has not caught up since
        self.writes = 0
        self.run = None
        self.active = None  # the client whose flow is taking a step
        self.callers = {}  # the client behind each name that a claim has given the journal
        self.writers = []
        self._connections = {}
        random = Random(schedule.random.random())
        self.library = process.Process(schedule.loop, random, self.connect(store))
        self.library.writer_type = partial(ScheduledWriter, self)

    def connect(self, store):
        if store not in self._connections:
            self._connections[store] = Connection(self, store)
            store.users.append(self)
        return self._connections[store]

    def activate(self, client):
        self.active = client
        process.replace_current(self.library)

    @property
    def behind(self):
        return any(writer.behind for writer in self.writers)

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
            self.library.catch_up()
        self.die("exits")


class ScheduledWriter(Writer):
    """Commits a little later, on the simulated loop, so batches form and death can come first."""

    def __init__(self, host, *arguments):
        super().__init__(*arguments)
        self._host = host
        self._due = self._committing = False
        host.writers.append(self)

    def enqueue(self, entry):
        if isinstance(entry, Claim):
            self._host.callers[entry.caller] = self._host.active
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
        with suppress(Died):
            self.commit_gathered()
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
        if self._store.store.can_fail and schedule.strikes("stall"):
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
        return self._reach().records()

    def swap_all(self, swaps):
        host = self.host
        if self._schedule.pick(False, False, True):
            rival = self._schedule.pick(*self.store.users)
            for writer in rival.writers if rival is not host else ():
                writer.overtake()
        self._risk_death()
        results = self._reach().swap_all(swaps)
        host.writes += 1
        for (_, record), won in zip(swaps, results, strict=True):
            if won and record.route:  # else it is a note
                self._written(record)
        self._risk_death()
        self._reach()  # a write may fail after it has landed
        return results

    def _written(self, record):
        host, is_key = self.host, self.store is self.host.store
        self._schedule.tell(
            host.name, f"  {'journal' if is_key else 'take'}: {record.key[-6:]} {record.state}"
        )
        if is_key and record.state in CLAIMED and record.owner == host.name:
            caller = next(name for name in host.callers if record.revision.startswith(name))
            host.custody.claimed(host.callers[caller], record.key)
        elif is_key and record.state == LEFT:
            host.custody.gives_up(host, record.key)

    def _risk_death(self):
        if self._schedule.strikes("death"):
            self.host.die()

    def _reach(self):
        schedule, store, now = self._schedule, self.store, self._schedule.loop.time
        if store.can_fail and now >= store.away_until and schedule.strikes("outage"):
            store.away_until = now + schedule.pick(0.01, 3, 40)
            schedule.tell(self.host.name, f"  journal: away until {store.away_until:.2f}")
        if now < store.away_until:
            self.host.troubled = True
            raise JournalError(AWAY)
        return store
