"""`wait` and `run`: following a job to its end, and trying again where that is worth it.

The job's key closes only if the caller gets to hear how the job ended. Any other way out is
reported as one of two things, by whether the caller then has the job's id:

    an exception, which names the job    the job is left, for `wait` or `resume=True` to pick up
    a cancellation or Ctrl-C in `run`    the job is open, and the same request gets it back
"""

from collections.abc import Awaitable
from contextlib import closing
from typing import Any, Protocol, TypeVar

from .. import _errors
from .._errors import JobCanceled, JobFailed, SumeError
from .._io import IO
from .._job import Job, finished
from .._keys.ledger import Ledger
from .._keys.lifecycle import Cause, Event
from .._process import Deadline, KnownJob, Process
from .._retries.pacing import USUAL_POLL, Schedule
from .._retries.rules import judge
from .._sume.replies import TIMEOUTS, WORTH_A_RETRY, JobView, Lost, Reply
from .._telemetry import Trace
from ..journals._store import Store
from .call import CallInfo, Outcome, Watch
from .read import delivery_of

E = TypeVar("E", bound=BaseException)

SECOND_LOOKS = (2.0, 4.0, 8.0, 16.0)  # seconds; at a job that has timed out, before we believe it
FIRST_RESUBMIT = 2.0  # seconds; doubles each time
FIRST_SLOW_RESUBMIT = 30.0

MOST_NOT_FOUND = 3  # 404s that one wait outlasts, for a job that Sume is known to have made

_CUT_SHORT = (
    "This ended the wait for Sume job {}, which may still run and bill. Call wait() with that id."
)
_INTERRUPTED = (
    "This interrupted the wait for a Sume job, which may still run and bill. The same request gets"
    " that job back, and `sume-transport pending` lists it."
)
_AFTER_FAILURE = "This came after Sume job {} had failed."


class Requester(Protocol):
    """Makes whole calls through the caller's client. `_clients.client.JobRequester` is this."""

    io: IO

    async def submit(self, watch: Watch, max_wait: float) -> Outcome:
        """Make the submit that `run` was given."""

    async def get(self, path: str, watch: Watch, max_wait: float) -> Outcome:
        """Read a path under the submit's root, as the submit's sender."""

    async def notify(self, status: str) -> None:
        """Tell the caller the job's new status."""

    def with_response(self, error: E, response: Any) -> E:
        """Returns a copy of our error that holds the library's response."""


class Follower:
    def __init__(
        self,
        requester: Requester,
        process: Process,
        journal: Store,
        trace: Trace,
        timeout: float,
        *,
        from_acceptance: bool = False,
    ) -> None:
        """`from_acceptance`: the timeout begins anew when a job is accepted, or its line moves."""
        self.watch = Watch(process.new_id(), keeps_its_place=from_acceptance)
        self._requester = requester
        self._process = process
        self._trace = trace
        self._timeout = timeout
        self._clock = process.clock
        self._deadline = Deadline(timeout, process, requester.io)
        self._ledger = Ledger(journal, self._deadline, trace)
        self._submitted: CallInfo | None = None
        self._status: str | None = None
        self._ended: JobView | None = None  # the job, once it is believed to have ended
        self._failed_id: str | None = None  # of the last job that failed
        self._confirmed = False  # a timeout has stood for all of SECOND_LOOKS
        self._not_found = 0  # polls that were answered 404

    async def wait(self, job_id: str, submitted: CallInfo | None) -> Job:
        self.watch.job_id, self._submitted = job_id, submitted
        return await self._reporting(self._wait(job_id), Event.WAIT_CUT_SHORT)

    async def run(self, resubmits: int) -> Job:
        return await self._reporting(self._run(resubmits), Event.INTERRUPTED)

    # What the journal is told

    async def _reporting(self, following: Awaitable[JobView], if_cancelled: Event) -> Job:
        try:
            try:
                job = await following
            except Exception as error:
                failure = error
                self._name_the_job(error)
            else:
                self._report(Event.ENDED)
                await self._ledger.flush()
                return as_job(job, self._submitted)
            self._report(self._event_for(failure))
            await self._ledger.flush()
        except BaseException as error:  # a cancellation or Ctrl-C waits for nothing
            self._report(if_cancelled)
            if isinstance(error, KeyboardInterrupt) and if_cancelled is Event.WAIT_CUT_SHORT:
                self._name_the_job(error)
            elif isinstance(error, KeyboardInterrupt) and self.watch.job_id:
                error.add_note(_INTERRUPTED)
            raise
        raise failure

    def _name_the_job(self, error: BaseException) -> None:
        """Its caller must be able to find the job again."""
        job_id = self.watch.job_id
        said = " ".join([str(error), *getattr(error, "__notes__", ())])
        if job_id and job_id not in said:
            note = _AFTER_FAILURE if job_id == self._failed_id else _CUT_SHORT
            error.add_note(note.format(job_id))

    def _event_for(self, error: Exception) -> Event:
        job_id = self.watch.job_id
        if job_id is None:
            return Event.INTERRUPTED
        if job_id == self._failed_id and not self._ended:  # its resubmit has gone wrong
            return Event.FAILED
        if not (isinstance(error, SumeError) and error.job_id == job_id):
            return Event.WAIT_CUT_SHORT
        if isinstance(error, JobCanceled):
            return Event.ENDED
        return delivery_of(self._ended) if self._ended else Event.WAIT_CUT_SHORT

    def _report(self, event: Event) -> None:
        watch = self.watch
        if watch.job_id and event is not Event.INTERRUPTED:
            self._ledger.report_job(watch.job_id, Cause(event, watch.caller))
        elif watch.claim:  # which also knows a result that came with no job
            self._ledger.report(watch.claim, event)

    # Submitting

    async def _wait(self, job_id: str) -> JobView:
        known = self._process.jobs.ensure(job_id, KnownJob)
        known.reported = None
        started = self._ledger.report_job(job_id, Cause(Event.WAIT_STARTED, self.watch.caller))
        await self._ledger.flush()
        known.key = started.result or known.key
        self._trace.link(known.key.trace if known.key else None)
        await self._sleep_until(known.poll_at)
        return await self._follow(job_id, None)

    async def _run(self, resubmits: int) -> JobView:
        for done in range(resubmits):
            try:
                return await self._submit_and_follow()
            except JobFailed as failure:
                slow = failure.action == "retry_slowly"
                backoff = (FIRST_SLOW_RESUBMIT if slow else FIRST_RESUBMIT) * 2 ** min(done, 8)
                hint = failure.retry_after or 0
                pause = max(hint, backoff) if slow else hint or backoff
                if not self._worth_a_retry() or pause >= self._deadline.left:
                    raise
                reason = str(failure.action)
            jitter = self._process.random.random() * min(pause, self._deadline.left - pause) / 4
            await self._pause(pause + jitter, reason)
            self._trace.describe(resubmits=done + 1)
        return await self._submit_and_follow()

    def _worth_a_retry(self) -> bool:
        job, body = self._ended, self.watch.body
        if body and not body.whole:  # a stream too long to hold, and now used up
            return False
        return bool(job and job.action in WORTH_A_RETRY and self._confirmed and not job.charged)

    async def _submit_and_follow(self) -> JobView:
        self._ended = None
        outcome = await self._requester.submit(self.watch, self._deadline.left)
        reply, job = outcome.result, outcome.job
        if isinstance(reply, Lost) or (job is None and outcome.error):
            raise self._error_of(outcome)
        self._submitted, self._failed_id = outcome.info, None
        if self.watch.keeps_its_place:
            self._deadline.restart()
        key = outcome.info.idempotency_key if outcome.info else None
        if job is None or job.id is None:
            return finished_without_job(reply, key)
        self.watch.job_id = job.id
        self._trace.describe(idempotency_key=key)
        await self._sleep_until(self.watch.quiet_until)
        return await self._follow(job.id, reply)

    # Polling

    async def _follow(self, job_id: str, shown: Reply | None) -> JobView:
        self._trace.describe(job_id=job_id)
        while True:
            with closing(Schedule(self._clock)) as schedule:
                job, reply = await self._poll_to_end(job_id, shown, schedule)
            job, reply = await self._look_again(job_id, job, reply)
            if job.ended:
                break
            shown = reply
        await self._notify(job)
        self._trace.describe(job_status=job.status)
        self._ended = job
        if job.failed:
            self._failed_id = job_id
            raise await self._failure(job_id, job, reply)
        if job.status != "completed":
            raise _errors.bad_end(job, self._process.ids_of(job_id, reply.request_id))
        return job

    async def _poll_to_end(
        self, job_id: str, shown: Reply | None, schedule: Schedule
    ) -> tuple[JobView, Reply]:
        path = f"/v1/jobs/{job_id}"
        status = f"{path}/status"
        outcome = Outcome(shown, job=shown.job) if shown else await self._read(status)
        while True:
            job = outcome.job
            if job and job.ended and not job.tells_its_end:
                outcome = await self._read(path)
                job = outcome.job and outcome.job.known_to_have_ended()
            reply = outcome.result
            if job and job.ended and isinstance(reply, Reply):
                return job, reply
            if job:
                await self._notify(job)
            floor = self._floor(outcome)
            hint = reply.poll_after if job and isinstance(reply, Reply) else None
            pause = max(floor, schedule.next_gap(hint, self.watch.reads))
            left = self._deadline.left
            if left:
                await self._deadline.sleep(min(pause, left))
            if left <= floor:
                timeout = _errors.wait_timeout(self._timeout, self._process.ids_of(job_id))
                raise timeout from (reply.error if isinstance(reply, Lost) else outcome.error)
            outcome = await self._read(status)

    async def _look_again(self, job_id: str, job: JobView, reply: Reply) -> tuple[JobView, Reply]:
        """A timeout is not proof that the work was lost."""
        doubtful = job.action == "poll_first" or job.error.get("category") in TIMEOUTS
        if not (job.failed and doubtful):
            self._confirmed = True
            return job, reply
        floor = 0.0
        for usual in SECOND_LOOKS:
            pause = max(usual, floor)
            if pause > self._deadline.left:
                self._confirmed = False
                break
            await self._pause(pause, "confirm_failure")
            outcome = await self._get(f"/v1/jobs/{job_id}")
            self._confirmed, floor = outcome.job is not None, self._floor(outcome)
            if outcome.job and isinstance(outcome.result, Reply):
                job, reply = outcome.job, outcome.result
            if not job.failed:
                break
        return job, reply

    async def _failure(self, job_id: str, job: JobView, reply: Reply) -> JobFailed:
        failure = _errors.job_failed(job, self._process.ids_of(job_id, reply.request_id))
        outcome = await self._get(f"/v1/jobs/{job_id}/events", at_most=USUAL_POLL)
        events = outcome.result if isinstance(outcome.result, Reply) else None
        vars(failure).update(_errors.job_history(job, events))
        if reply.response is None:
            return failure
        return self._requester.with_response(failure, reply.response)

    async def _read(self, path: str) -> Outcome:
        """Read the job. Transient trouble is returned, and a final refusal is raised."""
        outcome = await self._get(path)
        if outcome.error and not outcome.job:
            verdict = judge(outcome.result, paid=False, key_used=False)
            if not (verdict.retry or verdict.outcome_unknown or self._may_yet_be_found(outcome)):
                raise self._error_of(outcome)
        return outcome

    async def _get(self, path: str, at_most: float = float("inf")) -> Outcome:
        outcome = await self._requester.get(path, self.watch, min(self._deadline.left, at_most))
        reads = self.watch.reads
        if reads and isinstance(outcome.result, Reply):  # a submit's reply gives the write limit
            reads.limit = outcome.result.limits.rate_limit or reads.limit
        return outcome

    def _may_yet_be_found(self, outcome: Outcome) -> bool:
        """A new job can take a moment to reach every server. A mistyped id gets no such grace."""
        if not (isinstance(outcome.result, Reply) and outcome.result.status == 404):
            return False
        self._not_found += 1
        known = self._process.jobs.get(self.watch.job_id or "")
        was_made = self._submitted or (known and known.key)
        return bool(was_made) and self._not_found <= MOST_NOT_FOUND

    def _error_of(self, outcome: Outcome) -> BaseException:
        if isinstance(outcome.result, Lost):
            return outcome.result.error
        assert outcome.error
        return self._requester.with_response(outcome.error, outcome.result.response)

    async def _pause(self, seconds: float, reason: str) -> None:
        with self._trace.waiting(reason):
            await self._deadline.sleep(seconds, reason)

    async def _sleep_until(self, moment: float) -> None:
        early = min(moment - self._clock.monotonic(), self._deadline.left)
        if early > 0:
            await self._deadline.sleep(early)

    def _floor(self, outcome: Outcome) -> float:
        """The seconds that must pass before the next read."""
        reply = outcome.result
        return (reply.retry_after(self._clock.now()) or 0) if isinstance(reply, Reply) else 0

    async def _notify(self, job: JobView) -> None:
        if job.status != self._status:
            self._status = job.status
            await self._requester.notify(job.status)


def as_job(view: JobView, submitted: CallInfo | None) -> Job:
    if submitted is None:
        return finished(view, replayed=False, hold=None)
    return finished(view, replayed=submitted.replayed, hold=submitted.usd)


def finished_without_job(reply: Reply, key: str | None) -> JobView:
    if not reply.is_result:
        raise _errors.unreadable_submit(reply, key)
    return JobView(None, "completed", reply.data or reply.body)
