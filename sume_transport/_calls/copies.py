"""Keeping each copy of a file with its own take, from one run of a replay to the next.

Two products with one photo make identical requests, so they are two takes, and threads may send
them in either order. If they swapped results between runs, the next request of each would be new,
and would be bought. So a take is noted under its upload's *source*, which includes the file's name,
and the next run asks for that take first. This only orders the takes: it never decides whether two
requests are the same.

A name that is new may be an old file that has moved, so it gets the lowest free take, whoever had
that before. The file that it pushes out counts down from the request's last take. To count up would
push out the next file in line, and that one the next.
"""

from collections.abc import Iterator
from typing import NamedTuple

from .._flow.steps import Flow
from .._keys import names
from .._keys.entries import Lookup, Note
from .._keys.identity import Submission, digest
from .call import Call
from .replay import Run


class Habit(NamedTuple):
    """What earlier runs say of a request's takes."""

    usual: int | None = None  # the first that these files had in their last run
    last: int = 0  # the highest that any files have had

    def spares(self) -> Iterator[int]:
        return iter(range(self.last, self.usual or 0, -1))


def habit_of(call: Call, run: Run, what: Submission) -> Flow[Habit]:
    if not what.source:
        return Habit()
    note_ids = _usual_id(run, what), _last_id(run, what)
    lookup = yield from call.patience.ask(call.writer, Lookup(note_ids))
    usual, last = map(lookup.notes.get, note_ids)
    return Habit(int(usual.key) if usual else None, int(last.key) if last else 0)


def note_take(call: Call, run: Run, what: Submission, habit: Habit, number: str) -> Flow[None]:
    """Keep what the next run needs to know of this take."""
    if not what.source:
        return
    if int(number) >= max(habit.last, 1):
        call.writer.enqueue(Note(_last_id(run, what), number, names.LIFETIME))
    first = Note(_usual_id(run, what), number, names.LIFETIME, first_wins=True)
    yield from call.patience.commit(run.writer, first)
    if first.written:
        call.writer.enqueue(Note(first.id, number, names.LIFETIME))


def _usual_id(run: Run, what: Submission) -> str:
    return "take-" + digest(run.name, what.fingerprint.request, what.source)


def _last_id(run: Run, what: Submission) -> str:
    return "last-take-" + digest(run.name, what.fingerprint.request)
