"""Time, as an object that tests and the simulation can replace."""

import time


class Clock:
    now = staticmethod(time.time)  # for what other processes will read
    monotonic = staticmethod(time.monotonic)

    def real_wait(self, seconds: float) -> float:
        """How long to block, in real seconds, for `seconds` to pass on this clock."""
        return seconds
