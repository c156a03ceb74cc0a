"""Coroutines on a virtual clock."""

import heapq
import itertools
import types
from contextvars import Context
from functools import partial

from sume_transport._flow.clock import Clock

EPOCH = 1_800_000_000


@types.coroutine
def sleep(seconds, bell=None):
    yield seconds, bell


class Loop(Clock):
    def __init__(self):
        self.time = 0.0
        self.reply_delay = 0.0
        self._alarms = []
        self._order = itertools.count()
        self._tasks = []

    def now(self):
        return EPOCH + self.time

    def monotonic(self):
        return self.time

    def real_wait(self, seconds):
        """The sandbox does not block for a slow reply: whoever sent the request sleeps instead."""
        self.reply_delay = seconds
        return 0.0

    def spawn(self, coroutine):
        self._tasks.append(task := (Context(), coroutine))
        self._set([task], 0)

    def run(self):
        try:
            while self._alarms:
                at, _, sleeper = heapq.heappop(self._alarms)
                if sleeper:  # else its bell has woken it
                    self.time = at
                    self._resume(sleeper.pop())
        finally:
            for context, coroutine in self._tasks:
                context.run(coroutine.close)

    def _resume(self, task):
        context, coroutine = task
        try:
            seconds, bell = context.run(coroutine.send, None)
        except StopIteration:
            return
        sleeper = [task]
        self._set(sleeper, 0 if bell and bell.rung else seconds)
        if bell:
            bell.wake = partial(self._set, sleeper, 0)

    def _set(self, sleeper, seconds):
        heapq.heappush(self._alarms, (self.time + seconds, next(self._order), sleeper))
