"""When a request may be sent. The calls on one credential share a pacer, and what it learns.

Sume limits two things: the requests in each window of time, and the jobs that are unfinished. If
every call found that out for itself, a batch of 200 would be refused 200 times. So each call does
this, for each attempt:

    hold = pacer.ask(turn)      None means "send it now". Otherwise wait, and ask again
    pacer.answered(turn, ...)   tell the pacer what Sume said
    pacer.leave(turn)           always, however the call ends

Reads and free writes wait only after Sume has refused one for its rate. Submits stand in one line,
first come, first served. The pacer lets as many go as it believes there is room for, by
`RateWindow` and `JobQueue`, counting those that are still in flight.

Sume's figures may be absent, late or wrong, and other processes use the same account. So a figure
alone never stops the line for long: when there seems to be no room, one submit goes to find out.

The pacer has no thread and never sleeps. Whichever call brings news moves the line on, and wakes
those that may go. The head of the line keeps the timer for all of it.
"""

import heapq
import itertools
import math
import threading
from typing import NamedTuple

from .._io import Clock, Wakeup
from .._recent import Recent
from .._sume.replies import Limits, Reply
from .rules import Retry, RetryBudget

BEFORE_FIRST_REPLY = 8  # submits in flight, until a reply tells us the limits
OWN_JOBS = 4096  # jobs to remember; more than any queue holds

RATE_WINDOW = 60.0  # seconds that Sume's `ratelimit-limit` is for
LONGEST_GUESS = 5.0  # seconds for which a queue that only looks full is left alone

# Seconds. No wait on another call is endless, because its thread or event loop may be stuck.
FIRST_REPLY_TIMEOUT = 60.0  # for the first reply of all
REPLY_TIMEOUT = 2.0  # for a later reply, before one more submit goes anyway
LINE_TIMEOUT = 10.0  # for the head of the line, before those behind it check for themselves


class Hold(NamedTuple):
    """Why a request may not be sent yet, and when to ask again."""

    reason: str  # "rate_limited", "queue_full" or "first_reply"
    until: float  # on the monotonic clock
    on_others: bool = False  # it ends when another call moves, and by `until` at the latest
    certain: bool = False  # nothing can end it early, so a call with less time can give up now


class Mark(NamedTuple):
    """How many of our jobs had joined the queue, and left it, when a submit was sent."""

    joined: int = 0
    ended: int = 0


class Turn:
    """One request's state. It keeps its number, and so its place, from attempt to attempt."""

    __slots__ = ("in_line", "lines_up", "mark", "number", "sent_at", "wakeup", "write")

    def __init__(self, number: int, *, write: bool, lines_up: bool) -> None:
        self.number = number
        self.write = write
        self.lines_up = lines_up  # it needs a place in Sume's queue
        self.in_line = False
        self.wakeup: Wakeup | None = None  # set by the pacer, to have the call ask again early
        self.sent_at = 0.0
        self.mark = Mark()


_ANY_READ = Turn(0, write=False, lines_up=False)  # a read has no state, so all reads share one


class RateWindow:
    """How many more writes we believe that Sume will take in its current window."""

    def __init__(self) -> None:
        self._room = math.inf  # before those in flight are taken off
        self._size = 1.0  # the room in a new window. With no figures, we start again from one
        self._began = -math.inf
        self.resets_at = math.inf  # infinite while we do not know
        self._counts_down = False  # we have seen a figure above zero, so a zero means something
        self._misled = False  # Sume refused a request while its figures showed room

    def room(self, now: float) -> float:
        """Starts a new window if the last one is over."""
        if now >= self.resets_at:
            self._room, self._began, self.resets_at = self._size, now, math.inf
        return self._room

    @property
    def used_up(self) -> bool:
        """Whether it is surely not worth sending anything before `resets_at`."""
        return self._room <= 0 and self._counts_down and self.resets_at < math.inf

    def answered(self, limits: Limits, sent_at: float, now: float, *, ok: bool) -> None:
        remaining, room = limits.rate_remaining, self.room(now)
        if remaining is None or self._misled:
            # With no figures, each success frees its own place and adds one, so two more go.
            self._room += ok
            return
        if sent_at < self._began:
            return  # its figures may be those of the window before
        # Replies overtake each other, so within a window the lowest figure is the newest.
        self._room = min(room, remaining) if self.resets_at < math.inf else remaining
        self._size = limits.rate_limit or 1.0
        self._counts_down |= remaining > 0
        # A reset that is further off than a whole window is not believed.
        if limits.rate_reset is not None and limits.rate_reset <= RATE_WINDOW:
            self.resets_at = min(self.resets_at, now + limits.rate_reset)

    def refused(self, limits: Limits, until: float) -> None:
        if limits.rate_remaining:
            self._misled, self._size = True, 1.0
        self._room, self.resets_at = 0, until


class JobQueue:
    """How many more jobs we believe that Sume's queue will take.

    We keep our own count: one less for each job that we submit, and one more for each of ours that
    we see end. The figure in each submit's reply corrects it for the jobs of other processes.
    """

    def __init__(self) -> None:
        self.room = math.inf  # before the submits in flight are taken off
        self.refused_until = -math.inf  # Sume said that it is full, and to wait until then
        self.looks_full_until = -math.inf  # until then, believe a count of zero without trying
        self.own: Recent[str, None] = Recent(OWN_JOBS)  # ours, and not yet seen to end
        self._places = math.inf  # the size of the whole queue
        self._last_hint = 0.0  # seconds; the last refusal's. Until one comes, trying is free
        self._joined = 0
        self._ended = 0

    def mark(self) -> Mark:
        """Taken as a submit is sent, to tell later what has happened since."""
        return Mark(self._joined, self._ended)

    def joined(self, limits: Limits, mark: Mark, in_flight: int, now: float) -> None:
        """Sume has accepted the submit that was sent at `mark`."""
        reported = limits.queue_remaining
        if reported is None:
            # With no figures, each success frees its own place and adds one, so two more go.
            self.room += 1
        else:
            # Sume took its figure at some moment since the mark, so it only bounds our own count.
            # At worst, it misses every job that has joined since. At best, it misses every job
            # that has ended since, and already counts the submits that we still have in flight.
            least = reported - (self._joined - mark.joined)
            most = reported + (self._ended - mark.ended) + in_flight
            counted = self.room - 1 if self.room < math.inf else least
            self.room = max(0, least, min(counted, most))
            self._places = limits.queue_places or math.inf
            self.looks_full_until = now + min(self._last_hint, LONGEST_GUESS)
        self._joined += 1

    def refused(self, mark: Mark, hint: float, now: float) -> None:
        """The queue was full for the submit sent at `mark`. Jobs that ended since make room."""
        self._last_hint = hint
        self.room = self._ended - mark.ended
        if not self.room:
            self.refused_until = max(self.refused_until, now + hint)

    def ended(self, job_id: str, now: float) -> None:
        """A job was seen to have ended. Each of ours frees a place, once."""
        if not self.own.discard(job_id):
            return
        self._ended += 1
        spare = self._places - len(self.own)  # the most room that our other jobs can leave
        self.room = max(self.room, min(self.room + 1, spare))
        # If they leave none, this job ended some time ago, and its place has been taken again.
        doubt = min(self._last_hint, LONGEST_GUESS) if spare <= 0 else 0
        self.refused_until, self.looks_full_until = -math.inf, now + doubt


class Pacer:
    """The line for one credential. Any thread or event loop may call it."""

    def __init__(self, clock: Clock) -> None:
        self.budget = RetryBudget()
        self.reads = ReadBudget()
        self.accepted = 0  # submits so far, by which a waiter can tell that the line is moving
        self._clock = clock
        # Reentrant, because the garbage collector may end a call while this thread holds it.
        self._lock = threading.RLock()
        self._numbers = itertools.count()
        # When a refusal for the rate ends, by `Turn.write`: Sume counts reads and writes apart.
        self._limited_until = {False: -math.inf, True: -math.inf}
        self._rate = RateWindow()
        self._queue = JobQueue()
        # A heap, by number. A turn that leaves stays in it, and is dropped on reaching the head.
        self._line: list[tuple[int, Turn]] = []
        self._in_flight: set[Turn] = set()  # not a count, which a signal could leave off by one
        self._last_sent = -math.inf
        self._has_reply = False  # some submit has been answered

    def turn(self, *, write: bool, lines_up: bool) -> Turn:
        return Turn(next(self._numbers), write=True, lines_up=lines_up) if write else _ANY_READ

    def ask(self, turn: Turn) -> Hold | None:
        """None if the request may be sent now. If not, ask again after the hold, or when woken."""
        if not turn.write:
            return self._rate_hold(self._clock.monotonic(), write=False)
        if not turn.lines_up:
            turn.sent_at, turn.mark = self._clock.monotonic(), self._queue.mark()
            return self._rate_hold(turn.sent_at, write=True)
        with self._lock:
            turn.wakeup = None
            # Another call may have let this turn go while it slept. It is then in flight already.
            if not (turn.in_line or turn in self._in_flight):
                self._join_line(turn)
            hold = self._advance_line()
            if hold is None or turn in self._in_flight:
                return None
            turn.wakeup = Wakeup()
            if self._line[0][1] is turn or hold.certain:
                return hold
            # Those behind the head sleep until woken, so that a long line does not wake as one.
            return Hold(hold.reason, self._clock.monotonic() + LINE_TIMEOUT, on_others=True)

    def what_holds(self, turn: Turn) -> Hold | None:
        """What holds the line now. Only its head is woken when that changes."""
        with self._lock:
            return self._line_hold(self._clock.monotonic()) if turn.in_line else None

    def answered(self, turn: Turn, reply: Reply, refusal: Retry | None, seconds: float) -> None:
        """Learn from a reply. A refusal delays other calls too, by `seconds`."""
        if reply.ok:
            self.budget.earn(RetryBudget.FOR_A_SUCCESS)
            if not turn.write:
                return  # as most polls do, without taking the lock
        rate_limited, queue_full = refusal is Retry.AFTER_HINT, refusal is Retry.WITH_ROOM
        with self._lock:
            now, limits = self._clock.monotonic(), reply.limits
            if rate_limited:
                until = max(self._limited_until[turn.write], now + seconds)
                self._limited_until[turn.write] = until
            if not turn.write:
                return
            self._in_flight.discard(turn)
            self._rate.answered(limits, turn.sent_at, now, ok=reply.ok)
            if rate_limited:
                self._rate.refused(limits, self._limited_until[True])
            elif queue_full:
                self._queue.refused(turn.mark, seconds, now)
            elif reply.ok and turn.lines_up and not reply.replayed:  # a replay takes no new place
                self.accepted += 1
                self._queue.joined(limits, turn.mark, len(self._in_flight), now)
            if reply.ok and (job := reply.job) and job.id and not job.ended:
                self._queue.own.add(job.id)
            self._has_reply |= turn.lines_up
            if queue_full or (rate_limited and turn.lines_up):
                # Back in line at once, before anyone behind it can take its place.
                turn.lines_up = True
                self._join_line(turn)
            self._advance_line()

    def leave(self, turn: Turn) -> None:
        """Give up the turn's place, in line or in flight. It is safe to call this twice."""
        if turn.in_line or turn in self._in_flight:
            with self._lock:
                turn.in_line = False
                self._in_flight.discard(turn)
                self._advance_line()

    def job_ended(self, job_id: str) -> None:
        with self._lock:
            self._queue.ended(job_id, self._clock.monotonic())
            self._advance_line()

    def _join_line(self, turn: Turn) -> None:
        turn.in_line = True
        heapq.heappush(self._line, (turn.number, turn))

    def _advance_line(self) -> Hold | None:
        """Let go all who may be sent, in order. Returns what holds the rest."""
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
                # Wake it either way: to be sent, or, as the head of the line, to reset its timer.
                if turn.wakeup:
                    turn.wakeup.set()
                if hold:
                    return hold
            heapq.heappop(self._line)
        return None

    def _rate_hold(self, now: float, *, write: bool) -> Hold | None:
        """The wait that Sume asked for when it last refused a request for its rate."""
        until = self._limited_until[write]
        return Hold("rate_limited", until, certain=True) if now < until else None

    def _line_hold(self, now: float) -> Hold | None:
        """What keeps the next submit from being sent. The surest reasons come first."""
        rate, queue, in_flight = self._rate, self._queue, len(self._in_flight)
        rate_room = rate.room(now)

        # Sume has refused a request, and said how long to wait.
        if hold := self._rate_hold(now, write=True):
            return hold
        if now < queue.refused_until:
            may_end_early = bool(queue.own or in_flight)  # if one of our own jobs ends
            return Hold("queue_full", queue.refused_until, certain=not may_end_early)

        # Its figures say that there is no room.
        if rate.used_up:
            return Hold("rate_limited", rate.resets_at, certain=True)
        if not queue.room and now < queue.looks_full_until:
            return Hold("queue_full", queue.looks_full_until)

        # The submits in flight may take what room there is, so wait for their replies.
        if not self._has_reply and in_flight >= BEFORE_FIRST_REPLY:
            reason, until = "first_reply", self._last_sent + FIRST_REPLY_TIMEOUT
        elif in_flight >= max(1, min(rate_room, queue.room)):  # with no room, one goes to find out
            reason = "queue_full" if queue.room < rate_room else "rate_limited"
            until = min(self._last_sent + REPLY_TIMEOUT, rate.resets_at)
        else:
            return None
        return Hold(reason, until, on_others=True) if now < until else None


# The gap between two polls of a job
#
# The gap is Sume's hint, because a caller hears of a job's end half a gap late on average. Only two
# things make it longer:
#
#     no hint, or a read that failed    it grows to a tenth of the time since the last hint
#     too many jobs for one credential  all their gaps stretch alike, to fit half of the read limit


USUAL_POLL = 2.0  # seconds, as are the next two; for when Sume gives no hint
SHORTEST_POLL = 0.05
LONGEST_BACKOFF = 30.0

SHARE_FOR_POLLS = 0.5  # of the read limit; the rest is for other reads, and other processes


class ReadBudget:
    """The polls that one credential's waits want, against the reads that Sume allows it."""

    def __init__(self) -> None:
        self.limit: float | None = None  # reads in a window, once a read's reply has said
        self._rates: dict[object, float] = {}  # the polls a second that each wait wants

    def fit(self, waiter: object, gap: float) -> float:
        """Returns the gap that this waiter can have. It is counted from now until it leaves."""
        self._rates[waiter] = 1 / gap
        if not self.limit:
            return gap
        wanted = sum(self._rates.copy().values())  # other threads come and go meanwhile
        allowed = SHARE_FOR_POLLS * self.limit / RATE_WINDOW
        return gap * max(1, wanted / allowed)

    def leave(self, waiter: object) -> None:
        self._rates.pop(waiter, None)


class Schedule:
    """The gaps between one wait's polls. Close it when the wait ends."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._hint = USUAL_POLL
        self._hinted_at = clock.monotonic()
        self._budget: ReadBudget | None = None

    def next_gap(self, hint: float | None, budget: ReadBudget | None) -> float:
        """`hint` is None if the last read gave none, or failed. The one before it then stands."""
        now = self._clock.monotonic()
        if hint is not None:
            self._hint, self._hinted_at = hint, now
        backoff = min((now - self._hinted_at) / 10, LONGEST_BACKOFF)
        gap = max(self._hint, backoff, USUAL_POLL if hint is None else SHORTEST_POLL)
        if budget is not self._budget:  # a token that is renewed has a budget of its own
            self.close()
            self._budget = budget
        return budget.fit(self, gap) if budget else gap

    def close(self) -> None:
        if self._budget:
            self._budget.leave(self)
