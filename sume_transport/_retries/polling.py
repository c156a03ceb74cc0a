"""How long a wait leaves between two polls of its job.

The gap is Sume's hint, because a caller hears of a job's end half a gap late on average. Only two
things make it longer:

    no hint, or a read that failed    it grows to a tenth of the time since the last hint
    too many jobs for one credential  all their gaps stretch alike, to fit half of the read limit
"""

from .._io import Clock

USUAL_POLL = 2.0  # seconds, as are the next three; for when Sume gives no hint
SHORTEST_POLL = 0.05
LONGEST_BACKOFF = 30.0
RATE_WINDOW = 60.0  # that Sume's `ratelimit-limit` is for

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
