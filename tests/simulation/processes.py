"""Processes that can die, and a journal that can be away."""

from contextlib import suppress
from random import Random

from sume_transport import JournalError
from sume_transport._calls import process
from sume_transport.journals._memory import MemoryJournal

from .loop import sleep

TIME_TO_CATCH_UP = 10  # seconds


class Died(BaseException):
    pass


class Store(MemoryJournal):
    def __init__(self):
        super().__init__()
        self.living = set()
        self.away_until = 0.0

    def alive(self, owner):
        return owner in self.living


class Process:
    """To the library, this is both the journal and the clock."""

    def __init__(self, name, store, schedule, excuses):
        self.name, self.store, self._schedule, self._excuses = name, store, schedule, excuses
        self.now, self.monotonic = schedule.loop.now, schedule.loop.monotonic
        self.library = process.Process(self, Random(schedule.random.random()), self)
        self._refusals = 0  # by the journal, since a piece of work last went through
        store.living.add(name)

    @property
    def dead(self):
        return not self.store.alive(self.name)

    @property
    def behind(self):
        """The journal was away at the last try, and there has been little time for another."""
        return self._refusals > 0 and self.monotonic() <= self.store.away_until + TIME_TO_CATCH_UP

    def die(self):
        if not self.dead:
            self._excuses.dies(self)
            self.store.living.remove(self.name)
            self._schedule.tell(self.name, "dies")
        raise Died

    def work(self, task):
        refusals, result = self._refusals, task()
        if self._refusals == refusals:
            self._refusals = 0
            self._excuses.catch_up(self)
        return result

    def call_later(self, seconds, task):
        async def timer():
            await sleep(seconds)
            if not self.dead:
                with suppress(Died):
                    self.work(task)

        self._schedule.loop.spawn(timer())

    def owner(self):
        return self.name

    def swap(self, old, new):
        if self._schedule.strikes("death"):
            self.die()
        if swapped := self._reach().swap(old, new):
            state = new.state if new else "deleted"
            self._schedule.tell(self.name, f"  journal: {(new or old).key[-6:]} {state}")
        self._reach()  # a write may fail after it has landed
        return swapped

    def __getattr__(self, read):
        return getattr(self._reach(), read)

    def _reach(self):
        schedule, now = self._schedule, self._schedule.loop.time
        if now >= self.store.away_until and schedule.strikes("outage"):
            self.store.away_until = now + schedule.pick(0.01, 3, 40)
        if now < self.store.away_until:
            self._refusals += 1
            schedule.tell(self.name, f"  journal: away until {self.store.away_until:.2f}")
            raise JournalError("The journal is away.")
        return self.store
