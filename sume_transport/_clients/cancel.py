"""`cancel`: ask Sume to cancel a job, and then read the job to see what became of it.

The read decides, since a cancel's own reply need not show the status or the refund, and one that is
sent again may be refused for a job that it has just canceled.

Its calls carry a `Watch`, so they record the job's status and cost, and leave its key to us. Only a
cancellation closes the key. A job that has completed is paid for, and stays open to the rerun that
has yet to get it.
"""

from typing import Any

from .. import _process
from .._calls.call import Outcome, Watch
from .._deadline import Deadline
from .._errors import explain
from .._job import Job, finished
from .._keys.ledger import Ledger
from .._keys.lifecycle import Cause, Event
from .._keys.writer import writer_for
from .._redaction.text import printable
from .._sume.replies import Reply
from .._sume.values import as_id
from .client import Client, api_root
from .wire import WATCH


async def cancel_job(client: Client, given: object) -> Job:
    job_id = as_id(given.strip() if isinstance(given, str) else None)
    if not job_id:
        raise ValueError(f"job_id must be an id such as job_1a2b, not {printable(repr(given), 80)}")
    process, base_url = _process.current(), client.whole_url("/")
    guard = client.guard(base_url)
    url = f"{api_root(guard, base_url)}/v1/jobs/{job_id}"
    with guard.telemetry.start("cancel", process.clock.monotonic) as trace, trace.as_parent():
        trace.describe(job_id=job_id)
        answer = await _call(client, "post", f"{url}/cancel", may_refuse=True)
        read = await _call(client, "get", url, may_refuse=False)
        view = read.job or answer.job
        if view is None:
            raise explain.cancel_unconfirmed(job_id, read.request_id)
        trace.describe(job_status=view.status)

        deadline = Deadline(guard.settings.max_wait, process, client.io)
        ledger = Ledger(writer_for(guard.journal, process), process, deadline, trace)
        if view.status == "canceled":
            ledger.report_job(job_id, Cause(Event.ENDED, process.new_id()))
        ledger.job_seen(view)
        await ledger.flush()

        if view.status not in ("canceled", "failed"):
            raise client.errors.with_response(explain.not_canceled(view, answer), answer.response)
        return finished(view, replayed=False, hold=None)


async def _call(client: Client, method: str, url: str, *, may_refuse: bool) -> Reply:
    """Returns Sume's reply. An error raises, but for the 409 of a cancel that comes too late."""
    watch = Watch(_process.current().new_id())
    extensions: dict[str, Any] = {"sume": {"raise_on": "never"}, WATCH: watch}
    try:
        await client.call(method, url, extensions=extensions)
    except client.errors.status:  # from a hook; we judge the reply ourselves
        if watch.outcome is None:
            raise
    outcome: Outcome | None = watch.outcome
    if not (outcome and isinstance(outcome.result, Reply)):
        raise RuntimeError("The request was replaced on its way, and lost its extensions")
    reply = outcome.result
    if outcome.error and not (may_refuse and reply.status == 409):
        raise client.errors.with_response(outcome.error, reply.response)
    return reply
