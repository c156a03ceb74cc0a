"""The sandbox's rate limit: fixed windows for each credential, reads and writes apart."""

import math
from dataclasses import dataclass

from . import _shapes
from ._knobs import Knobs
from ._shapes import Answer
from ._traffic import Request

_READS_PER_WRITE = 40


@dataclass(slots=True)
class _Window:
    ends_at: float
    used: int = 0


class RateLimit:
    def __init__(self, knobs: Knobs) -> None:
        self._knobs = knobs
        self._windows: dict[tuple[str | None, bool], _Window] = {}

    def count(self, request: Request) -> Answer | None:
        """Gives the refusal, if the request is one too many."""
        if self._knobs.rate_limit is None:
            return None
        window, allowed, seconds_left = self._budget(request, self._knobs.rate_limit)
        if window.used >= allowed:
            scope = "read" if request.reads else "write"
            return _shapes.error("rate_limited", seconds_left, details={"scope": scope})
        window.used += 1
        return None

    def headers(self, request: Request) -> dict[str, str]:
        if self._knobs.rate_limit is None or not self._knobs.limit_headers:
            return {}
        window, allowed, seconds_left = self._budget(request, self._knobs.rate_limit)
        return {
            "ratelimit-limit": str(allowed),
            "ratelimit-remaining": str(max(0, allowed - window.used)),
            "ratelimit-reset": str(seconds_left),
        }

    def _budget(self, request: Request, limit: int) -> tuple[_Window, int, int]:
        """The request's window, how many requests it allows, and the whole seconds left in it."""
        slot = request.credential, request.reads
        window = self._windows.get(slot)
        if window is None or _whole_seconds(window.ends_at - request.at) <= 0:
            window = self._windows[slot] = _Window(request.at + self._knobs.rate_window)
        allowed = limit * _READS_PER_WRITE if request.reads else limit
        return window, allowed, _whole_seconds(window.ends_at - request.at)


def _whole_seconds(seconds: float) -> int:
    return math.ceil(round(seconds, 6))  # float noise must not add a second
