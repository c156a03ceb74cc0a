"""When a request may leave. The calls on one credential share a pacer, and what it learns."""

import heapq
import itertools
import math
import threading
from typing import NamedTuple

from .._io import Clock, Wakeup
from .._sume.replies import Reply
from .limits import JobQueue, RateWindow
from .rules import Retry, RetryBudget

BEFORE_FIRST_REPLY = 8  # submits in flight
# No wait on another call is endless, for that call's thread or event loop may be stuck.
FIRST_REPLY_PATIENCE = 60.0  # seconds, as are the next two
REPLY_PATIENCE = 2.0
LINE_PATIENCE = 10.0


class Hold(NamedTuple):
    reason: str
    until: float
    on_others: bool = False  # ends when another call moves, and by `until` at the latest
    certain: bool = False  # nothing can end it early


class Turn:
    """One request's standing. It keeps its number, and so its place, from attempt to attempt."""

    __slots__ = ("in_line", "lines_up", "mark", "number", "sent_at", "wakeup", "write")

    def __init__(self, number: int, *, write: bool, lines_up: bool) -> None:
        self.number = number
        self.write = write
        self.lines_up = lines_up  # needs a place in Sume's queue
        self.in_line = False
        self.wakeup: Wakeup | None = None
        self.sent_at = 0.0
        self.mark = (0, 0)


_ANY_READ = Turn(0, write=False, lines_up=False)  # a read keeps no standing, so all share one


class Pacer:
    def __init__(self, clock: Clock) -> None:
        self.budget = RetryBudget()
        self._clock = clock
        self._lock = threading.RLock()  # the collector may close a flow while this thread holds it
        self._numbers = itertools.count()
        self._held_until = {False: -math.inf, True: -math.inf}  # reads and writes apart
        self._rate = RateWindow()
        self._queue = JobQueue()
        self._line: list[tuple[int, Turn]] = []
        self._in_flight: set[Turn] = set()  # not a count, which a signal could leave one out
        self._last_sent = -math.inf
        self._heard = False

    def turn(self, *, write: bool, lines_up: bool) -> Turn:
        return Turn(next(self._numbers), write=True, lines_up=lines_up) if write else _ANY_READ

    def ask(self, turn: Turn) -> Hold | None:
        """None if the request may leave now. Otherwise ask again after the hold, or when woken."""
        if not turn.write:
            return self._rate_hold(False, self._clock.monotonic())
        if not turn.lines_up:
            turn.sent_at, turn.mark = self._clock.monotonic(), self._queue.mark()
            return self._rate_hold(True, turn.sent_at)
        with self._lock:
            turn.wakeup = None
            if not (turn.in_line or turn in self._in_flight):
                turn.in_line = True
                heapq.heappush(self._line, (turn.number, turn))
            hold = self._advance_line()
            if hold is None or turn in self._in_flight:
                return None
            turn.wakeup = Wakeup()
            if self._line[0][1] is turn or hold.certain:
                return hold
            return Hold(hold.reason, self._clock.monotonic() + LINE_PATIENCE, on_others=True)

    def what_holds(self, turn: Turn) -> Hold | None:
        """What holds the line now. Only its head is woken when that changes."""
        with self._lock:
            return self._line_hold(self._clock.monotonic()) if turn.in_line else None

    def answered(self, turn: Turn, reply: Reply, refusal: Retry | None, hold: float) -> None:
        """Learn from a reply. A refusal holds other calls too, for `hold` seconds."""
        if reply.ok:
            self.budget.earn(RetryBudget.FOR_A_SUCCESS)
            if not turn.write:
                return
        with self._lock:
            now, limits = self._clock.monotonic(), reply.limits
            if refusal is Retry.AFTER_HINT:
                self._held_until[turn.write] = max(self._held_until[turn.write], now + hold)
            if not turn.write:
                return
            self._in_flight.discard(turn)
            self._rate.answered(limits, turn.sent_at, now, ok=reply.ok)
            if refusal is Retry.AFTER_HINT:
                self._rate.refused(limits, self._held_until[True])
            elif refusal is Retry.WITH_ROOM:
                self._queue.refused(turn.mark, hold, now)
            elif reply.ok and turn.lines_up and not reply.replayed:
                self._queue.joined(limits, turn.mark, len(self._in_flight), now)
            if reply.ok and (job := reply.job) and job.id and not job.ended:
                self._queue.own.add(job.id)
            self._heard |= turn.lines_up
            if refusal is Retry.WITH_ROOM or (refusal is Retry.AFTER_HINT and turn.lines_up):
                # Back in line before anyone behind it can take its place.
                turn.lines_up = turn.in_line = True
                heapq.heappush(self._line, (turn.number, turn))
            self._advance_line()

    def leave(self, turn: Turn) -> None:
        if turn.in_line or turn in self._in_flight:
            with self._lock:
                turn.in_line = False
                self._in_flight.discard(turn)
                self._advance_line()

    def job_ended(self, job_id: str) -> None:
        with self._lock:
            self._queue.ended(job_id, self._clock.monotonic())
            self._advance_line()

    def _advance_line(self) -> Hold | None:
        """Let go all who may, in order. Gives what holds the rest."""
        now = self._clock.monotonic()
        while self._line:
            turn = self._line[0][1]
            if turn.in_line:
                hold = self._line_hold(now)
                if not hold:
                    turn.in_line = False
                    turn.sent_at, turn.mark = now, self._queue.mark()
                    self._in_flight.add(turn)
                    self._last_sent = now
                if turn.wakeup:  # to go, or to set its timer afresh: the first keeps time for all
                    turn.wakeup.set()
                if hold:
                    return hold
            heapq.heappop(self._line)
        return None

    def _rate_hold(self, write: bool, now: float) -> Hold | None:
        until = self._held_until[write]
        return Hold("rate_limited", until, certain=True) if now < until else None

    def _line_hold(self, now: float) -> Hold | None:
        rate, queue, in_flight = self._rate, self._queue, len(self._in_flight)
        rate_room = rate.room(now)
        if hold := self._rate_hold(True, now):
            return hold
        if now < queue.refused_until:
            return Hold("queue_full", queue.refused_until, certain=not (queue.own or in_flight))
        if rate.used_up:
            return Hold("rate_limited", rate.resets_at, certain=True)
        if not queue.room and now < queue.looks_full_until:
            return Hold("queue_full", queue.looks_full_until)
        if not self._heard and in_flight >= BEFORE_FIRST_REPLY:
            reason, until = "first_reply", self._last_sent + FIRST_REPLY_PATIENCE
        elif in_flight >= max(1, min(rate_room, queue.room)):  # with no room, one goes to find out
            reason = "queue_full" if queue.room < rate_room else "rate_limited"
            until = min(self._last_sent + REPLY_PATIENCE, rate.resets_at)
        else:
            return None
        return Hold(reason, until, on_others=True) if now < until else None
