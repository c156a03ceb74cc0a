"""Counting what each of a journal's jobs cost, once, in whichever process first sees it complete.

    hold-<job id>       the price that its submit was told, or 0, and then its operation's name
    counted-<job id>    a copy of that, which only the first to see the job complete gets to write

A job with no hold is not this journal's, and is not counted. The count is made when the journal
takes the copy, so nobody need wait for it, and neither a cancellation nor an outage loses it. Both
notes are enqueued just ahead of an event for the job's key, and travel in its batch.
"""

from decimal import Decimal
from functools import partial

from .._keys import lifecycle
from .._keys.entries import Claim, Note
from .._keys.writer import Writer
from .._sume.replies import JobView, Reply
from .._telemetry import Trace
from .call import Call, job_in

LIFETIME = 7 * 24 * 3600.0  # seconds; the same for both, so that a hold never outlasts its copy


async def note_purchase(call: Call, claim: Claim, reply: Reply, job: JobView | None) -> None:
    """For a submit that was accepted."""
    operation = claim.record.operation if claim.record else None
    # A replay is new to the journal if it answers a request of ours that had no answer.
    is_new = not reply.replayed or call.unsure or lifecycle.was_unanswered(claim.previous_state)
    if is_new and job and job.id:
        hold = job.usd if reply.usd is None else reply.usd
        if hold is None and reply.replayed:  # which need not give the price
            read = job_in(await call.read_job(job.id))
            hold = read.usd if read else None
        value = f"{hold or 0} {operation or ''}"
        call.writer.enqueue(Note(_hold_id(job.id), value, LIFETIME, first_wins=True))
    elif is_new and reply.usd and reply.is_result:  # with no job, it is never seen again
        call.trace.count_cost(reply.usd, operation)
    count(call.writer, call.trace, job)


def count(writer: Writer, trace: Trace, job: JobView | None) -> Note | None:
    """Count the job if it has completed. Gives the note that decides it."""
    if not (job and job.id and job.status == "completed"):
        return None
    add = partial(_add, trace, job.usd)
    hold = _hold_id(job.id)
    return writer.enqueue(
        Note(f"counted-{job.id}", "", LIFETIME, first_wins=True, copies=hold, on_written=add)
    )


def hold_in(note: Note) -> Decimal | None:
    """What the journal answered to `count`."""
    hold, _ = _parse(note.standing or "0")
    return hold or None


def _hold_id(job_id: str) -> str:
    return f"hold-{job_id}"


def _parse(value: str) -> tuple[Decimal, str | None]:
    hold, _, operation = value.partition(" ")
    return Decimal(hold), operation or None


def _add(trace: Trace, shown: Decimal | None, value: str) -> None:
    hold, operation = _parse(value)
    usd = hold if shown is None else shown
    if usd:
        trace.count_cost(usd, operation)
