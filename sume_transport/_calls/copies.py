"""Keeping each copy of a file with its own take, from one run of a replay to the next.

Two products with one photo make identical requests, so they are two takes, and threads may send
them in either order. If they swapped results between runs, the next request of each would be new,
and would be bought. So a take is noted under its upload's *source*, which includes the file's name,
and the next run asks for that take first. This only orders the takes: it never decides whether two
requests are the same.
"""

from .._flow.steps import Flow
from .._keys import names
from .._keys.entries import Lookup, Note
from .._keys.identity import Submission, digest
from .call import Call
from .replay import Run


def usual_take(call: Call, run: Run, what: Submission) -> Flow[int | None]:
    """The number of the first take that this request's files had in their last run."""
    if not what.source:
        return None
    note_id = _note_id(run, what)
    lookup = yield from call.patience.ask(call.writer, Lookup([note_id]))
    note = lookup.notes.get(note_id)
    return int(note.key) if note else None


def note_take(call: Call, run: Run, what: Submission, number: str) -> Flow[None]:
    """Keep the take's number for the next run, if it is these files' first in this one."""
    if not what.source:
        return
    note_id = _note_id(run, what)
    first = Note(note_id, number, names.LIFETIME, first_wins=True)
    yield from call.patience.commit(run.writer, first)
    if first.written:
        call.writer.enqueue(Note(note_id, number, names.LIFETIME))


def _note_id(run: Run, what: Submission) -> str:
    return "take-" + digest(run.name, what.fingerprint.request, what.source)
