"""Keeping each copy of a file with its own takes, from one run of a replay to the next.

Two products with one photo make identical requests, so they are two takes, and threads may send
them in either order. If they swapped results between runs, the next request of each would be new,
and would be bought. So each take is noted with its *source*, a digest of its files' names. This
only orders the takes: it never decides whether two requests are the same.

    A source that          Asks for
    is new                 the lowest free take, whoever had it, for it may be a file that has moved
    has had takes          those, and then any that it has in common with its other name
    finds its own in use   the request's last. The next would push out the next file, and so on
    wants more than that   one that nobody has had
"""

import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from .._keys.identity import digest


class Holder(NamedTuple):
    source: str
    former: str  # had the take before, and so may be the same files under their old names


class Habits:
    """What earlier runs did with the takes of one request."""

    def __init__(self, notes: Mapping[int, str]) -> None:
        self._holders = {number: Holder(*notes[number].split(",")) for number in sorted(notes)}
        self._last_first = reversed(self._holders)
        self._unheld = itertools.filterfalse(self._holders.__contains__, itertools.count())
        self._pushed_out: Counter[str] = Counter()  # times, and not yet made up for
        self._usual: dict[str, deque[int]] = defaultdict(deque)
        for number, holder in self._holders.items():
            self._usual[holder.source].append(number)
        heirs = {holder.former: holder.source for holder in self._holders.values()}
        for number, holder in self._holders.items():
            for other_name in filter(None, (holder.former, heirs.get(holder.source))):
                self._usual[other_name].append(number)

    def numbers_for(self, source: str) -> Iterator[int]:
        """For one claim. Only the writer draws on it, and it draws again if a number is in use."""
        if source not in self._usual:
            return
        while self._usual[source]:
            yield self._usual[source].popleft()
            self._pushed_out[source] += 1
        if self._pushed_out[source]:
            self._pushed_out[source] -= 1
            yield from self._last_first
        yield from self._unheld

    def note_for(self, number: int, source: str) -> str:
        earlier = self._holders.get(number, Holder("", ""))
        return ",".join(earlier if earlier.source == source else Holder(source, earlier.source))


def series_of(run_name: str, request: str) -> str:
    """What the ids of a request's notes begin with. Each ends with its take's number."""
    return f"take-{digest(run_name, request)}-"
