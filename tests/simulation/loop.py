"""Coroutines on a virtual clock."""

import heapq
import itertools
import types
from contextvars import Context
from functools import partial

from sume_transport._io import Clock, Wakeup

EPOCH = 1_800_000_000
FOR_EVER = 1e9  # seconds


@types.coroutine
def sleep(seconds, wakeup=None):
    yield seconds, wakeup


class Delay(float):
    """Seconds that the library has chosen to sleep, as against a limit on a wait for others."""


class Task:
    def __init__(self, coroutine):
        self.coroutine, self.context, self.done = coroutine, Context(), Wakeup()

    async def join(self):
        await sleep(FOR_EVER, self.done)


class Loop(Clock):
    def __init__(self):
        self.time = 0.0
        self._alarms = []
        self._order = itertools.count()
        self._tasks = []

    def now(self):
        return EPOCH + self.time

    def monotonic(self):
        return self.time

    def real_wait(self, seconds):
        return Delay(seconds)

    def spawn(self, coroutine):
        task = Task(coroutine)
        self._tasks.append(task)
        self._set([task], 0)
        return task

    def run(self):
        try:
            while self._alarms:
                at, _, sleeper = heapq.heappop(self._alarms)
                if sleeper:  # else it has been woken already
                    self.time = at
                    self._resume(sleeper.pop())
        finally:
            for task in self._tasks:
                task.context.run(task.coroutine.close)

    def _resume(self, task):
        try:
            seconds, wakeup = task.context.run(task.coroutine.send, None)
        except StopIteration:
            task.done.set()
            return
        sleeper = [task]
        self._set(sleeper, 0 if wakeup and wakeup.is_set else seconds)
        if wakeup:
            wakeup.callback = partial(self._set, sleeper, 0)

    def _set(self, sleeper, seconds):
        heapq.heappush(self._alarms, (self.time + seconds, next(self._order), sleeper))
