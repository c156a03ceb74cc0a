"""What we believe about one credential's rate limit and job queue.

`room` counts the submits that may still be sent, before those in flight are taken off. Sume's
figures may be absent or wrong, so none of them can stop a submit for long: only a refusal does.
"""

import math

from .._recent import Recent
from .._sume.replies import Limits

LONGEST_WINDOW = 60.0  # seconds; Sume's window, so a later reset is not believed
LONGEST_GUESS = 5.0  # seconds for which a queue that only looks full is left alone
OWN_JOBS = 4096  # more than any queue holds


class RateWindow:
    def __init__(self) -> None:
        self._room = math.inf
        self._size = 1.0
        self._began = -math.inf
        self.resets_at = math.inf
        self._counts_down = False
        self._misled = False

    def room(self, now: float) -> float:
        if now >= self.resets_at:
            self._room, self._began, self.resets_at = self._size, now, math.inf
        return self._room

    @property
    def used_up(self) -> bool:
        return self._room <= 0 and self._counts_down and self.resets_at < math.inf

    def answered(self, limits: Limits, sent_at: float, now: float, *, ok: bool) -> None:
        remaining, room = limits.rate_remaining, self.room(now)
        if remaining is None or self._misled:
            self._room += ok  # with no figures, each success lets two more go
        elif sent_at >= self._began:
            # Replies overtake each other, so within a window the lowest figure is the newest.
            self._room = min(room, remaining) if self.resets_at < math.inf else remaining
            self._size = limits.rate_limit or 1.0
            self._counts_down |= remaining > 0
            if limits.rate_reset is not None and limits.rate_reset <= LONGEST_WINDOW:
                self.resets_at = min(self.resets_at, now + limits.rate_reset)

    def refused(self, limits: Limits, until: float) -> None:
        if limits.rate_remaining:
            self._misled, self._size = True, 1.0
        self._room, self.resets_at = 0, until


class JobQueue:
    def __init__(self) -> None:
        self.room = math.inf
        self.refused_until = -math.inf
        self.looks_full_until = -math.inf
        self.own: Recent[str, None] = Recent(OWN_JOBS)  # ours, and not yet seen to end
        self._places = math.inf
        self._last_hint = 0.0
        self._joined = 0
        self._ended = 0

    def mark(self) -> tuple[int, int]:
        """Taken as a submit leaves, to tell later what has happened since."""
        return self._joined, self._ended

    def joined(self, limits: Limits, mark: tuple[int, int], in_flight: int, now: float) -> None:
        reported = limits.queue_remaining
        if reported is None:
            self.room += 1  # with no figures, each success lets two more go
        else:
            # The figure is as old as the request: it bounds our own count, and does not replace it.
            least = reported - (self._joined - mark[0])
            most = reported + (self._ended - mark[1]) + in_flight
            counted = self.room - 1 if self.room < math.inf else least
            self.room = max(0, least, min(counted, most))
            self._places = limits.queue_places or math.inf
            self.looks_full_until = now + min(self._last_hint, LONGEST_GUESS)
        self._joined += 1

    def refused(self, mark: tuple[int, int], hint: float, now: float) -> None:
        self._last_hint = hint
        self.room = self._ended - mark[1]
        if not self.room:
            self.refused_until = max(self.refused_until, now + hint)

    def ended(self, job_id: str, now: float) -> None:
        if not self.own.discard(job_id):
            return
        self._ended += 1
        spare = self._places - len(self.own)
        self.room = max(self.room, min(self.room + 1, spare))
        # With no place to spare, the news is late, and Sume's last figure has counted it already.
        doubt = min(self._last_hint, LONGEST_GUESS) if spare <= 0 else 0
        self.refused_until, self.looks_full_until = -math.inf, now + doubt
