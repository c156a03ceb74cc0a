"""Time, as an object that tests and the simulation can replace."""

import time


class Clock:
    def now(self) -> float:
        """Seconds since the epoch, for what other processes will read."""
        return time.time()

    def monotonic(self) -> float:
        return time.monotonic()

    def real_wait(self, seconds: float) -> float:
        """How long to block, in real seconds, for `seconds` to pass on this clock."""
        return seconds
