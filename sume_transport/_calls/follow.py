"""`wait` and `run`: following a job to its end, and trying again where that is worth it."""

from collections.abc import Awaitable
from typing import Any, Protocol, TypeVar

from .._errors import explain
from .._errors.kinds import JobCanceled, JobFailed, SumeError
from .._io import IO
from .._job import Job, finished
from .._keys.entries import Report
from .._keys.lifecycle import Cause, Event
from .._keys.writer import Writer
from .._retries.rules import judge
from .._sume.advice import TIMEOUTS, WORTH_A_RETRY
from .._sume.replies import JobView, Lost, Reply
from .._telemetry import Trace
from . import replay
from .call import Watch
from .outcome import CallInfo, Outcome, delivery_of
from .patience import Patience
from .process import KnownJob, Process
from .read import tell_of_job

E = TypeVar("E", bound=BaseException)

USUAL_POLL = 2.0  # seconds, as are the rest; for when Sume gives no hint
SHORTEST_POLL = 0.05
LONGEST_POLL = 30.0
SECOND_LOOKS = (2.0, 4.0, 8.0, 16.0)  # at a job that has timed out, before we believe it
FIRST_RESUBMIT = 2.0  # doubles each time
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
        writer: Writer,
        trace: Trace,
        timeout: float,
    ) -> None:
        self.watch = Watch(process.new_caller())
        self._process = process
        self._writer = writer
        self._trace = trace
        self._timeout = timeout
        self._requester = requester
        self._clock = process.clock
        self._patience = Patience(timeout, process.clock, requester.io)
        self._submitted: CallInfo | None = None
        self._status: str | None = None
        self._ended: JobView | None = None  # the job, once it is believed to have ended
        self._failed_id: str | None = None  # of the last job that failed
        self._confirmed = False  # a timeout has stood for all of SECOND_LOOKS
        self._not_found = 0  # polls that were answered 404

    async def wait(self, job_id: str, submitted: CallInfo | None) -> Job:
        self.watch.job_id, self._submitted = job_id, submitted
        self.watch.id_given = True
        return await self._watching(self._wait(job_id))

    async def run(self, resubmits: int) -> Job:
        return await self._watching(self._run(resubmits))

    @property
    def _left(self) -> float:
        return self._patience.left

    # What the journal is told

    async def _watching(self, flow: Awaitable[JobView]) -> Job:
        """The key closes only if the caller gets to hear how the job ended."""
        try:
            try:
                job = await flow
            except Exception as error:
                failure = error
                self._name_the_job(error)
            else:
                await self._tell(Event.ENDED)
                return as_job(job, self._submitted)
            await self._tell(self._event_for(failure))
        except BaseException as error:  # a cancellation or Ctrl-C waits for nothing
            given = self.watch.id_given
            self._report(Event.WAIT_CUT_SHORT if given else Event.INTERRUPTED)
            if isinstance(error, KeyboardInterrupt) and given:
                self._name_the_job(error)
            elif isinstance(error, KeyboardInterrupt) and self.watch.job_id:
                error.add_note(_INTERRUPTED)
            raise
        raise failure

    def _name_the_job(self, error: BaseException) -> None:
        """Whatever ends the wait, its caller must be able to find the job again."""
        job_id = self.watch.job_id
        said = " ".join([str(error), *getattr(error, "__notes__", ())])
        if job_id and job_id not in said:
            note = _AFTER_FAILURE if job_id == self._failed_id else _CUT_SHORT
            error.add_note(note.format(job_id))

    def _event_for(self, error: Exception) -> Event:
        job_id = self.watch.job_id
        if job_id is None:
            return Event.INTERRUPTED
        if not (isinstance(error, SumeError) and error.job_id == job_id):
            return Event.WAIT_CUT_SHORT
        if isinstance(error, JobCanceled):
            return Event.ENDED
        return delivery_of(self._ended) if self._ended else Event.WAIT_CUT_SHORT

    async def _tell(self, event: Event) -> None:
        await self._patience.see_through(self._report(event))

    def _report(self, event: Event) -> list[tuple[Writer, Report]]:
        watch = self.watch
        if watch.job_id:
            return tell_of_job(self._writer, Cause(event, watch.caller), watch.job_id)
        # A result that came with no job is known only by its claims.
        pairs = zip(replay.writers(self._writer), watch.claims, strict=False)
        return [
            (writer, writer.enqueue(Report(Cause(event, watch.caller), claim)))
            for writer, claim in pairs
        ]

    # Following

    async def _wait(self, job_id: str) -> JobView:
        known = self._process.jobs.ensure(job_id, KnownJob)
        known.reported = None
        started = self._report(Event.WAIT_STARTED)
        await self._patience.see_through(started)
        known.record = started[0][1].record or known.record
        self._trace.link(known.record.trace if known.record else None)
        await self._pause_until(known.poll_at)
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
                if not self._worth_a_retry() or pause >= self._left:
                    raise
                reason = str(failure.action)
            jitter = self._process.random.random() * min(pause, self._left - pause) / 4
            await self._patience.traced_sleep(self._trace, reason, pause + jitter)
            self._trace.describe(resubmits=done + 1)
        return await self._submit_and_follow()

    def _worth_a_retry(self) -> bool:
        job, body = self._ended, self.watch.body
        if body and not body.whole:  # a stream too long to hold, and now used up
            return False
        return bool(job and job.action in WORTH_A_RETRY and self._confirmed and not job.charged)

    async def _submit_and_follow(self) -> JobView:
        self._ended = None
        outcome = await self._requester.submit(self.watch, self._left)
        reply, job = outcome.result, outcome.job
        if isinstance(reply, Lost) or (job is None and outcome.error):
            raise self._error_of(outcome)
        self._submitted = outcome.info
        key = outcome.info.idempotency_key if outcome.info else None
        if job is None or job.id is None:
            return finished_without_job(reply, key)
        self.watch.job_id = job.id
        self._trace.describe(idempotency_key=key)
        await self._pause_until(self.watch.quiet_until)
        return await self._follow(job.id, reply)

    async def _follow(self, job_id: str, shown: Reply | None) -> JobView:
        self._trace.describe(job_id=job_id)
        while True:
            job, reply = await self._poll_to_end(job_id, shown)
            job, reply = await self._look_again(job_id, job, reply)
            if job.ended:
                break
            shown = reply
        await self._notify(job)
        self._trace.describe(job_status=job.status)
        self._ended = job
        if job.failed:
            self._failed_id = job_id
            raise (await self._failure(job_id, job, reply))
        if job.status != "completed":
            raise explain.bad_end(job, self._ids(job_id, reply))
        return job

    async def _poll_to_end(self, job_id: str, shown: Reply | None) -> tuple[JobView, Reply]:
        began, path = self._clock.monotonic(), f"/v1/jobs/{job_id}"
        status = f"{path}/status"
        outcome = Outcome(shown, job=shown.job) if shown else (await self._read(status))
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
            hint = reply.poll_after if isinstance(reply, Reply) else None
            backoff = min((self._clock.monotonic() - began) / 10, LONGEST_POLL)
            pause = max(floor, backoff, USUAL_POLL if hint is None else hint, SHORTEST_POLL)
            left = self._left
            if left:
                await self._requester.io.sleep(self._clock.real_wait(min(pause, left)))
            if left <= floor:
                timeout = explain.wait_timeout(self._timeout, self._process.ids_of(job_id))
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
            if pause > self._left:
                self._confirmed = False
                break
            await self._patience.traced_sleep(self._trace, "confirm_failure", pause)
            outcome = await self._requester.get(f"/v1/jobs/{job_id}", self.watch, self._left)
            self._confirmed, floor = outcome.job is not None, self._floor(outcome)
            if outcome.job and isinstance(outcome.result, Reply):
                job, reply = outcome.job, outcome.result
            if not job.failed:
                break
        return job, reply

    async def _failure(self, job_id: str, job: JobView, reply: Reply) -> JobFailed:
        failure = explain.job_failed(job, self._ids(job_id, reply))
        outcome = await self._requester.get(
            f"/v1/jobs/{job_id}/events", self.watch, min(self._left, USUAL_POLL)
        )
        events = outcome.result if isinstance(outcome.result, Reply) else None
        vars(failure).update(explain.history(job, events))
        if reply.response is None:
            return failure
        return self._requester.with_response(failure, reply.response)

    async def _read(self, path: str) -> Outcome:
        """Read the job. Trouble that may pass is given back; a final refusal is raised."""
        outcome = await self._requester.get(path, self.watch, self._left)
        if outcome.error and not outcome.job:
            verdict = judge(outcome.result, paid=False, key_used=False)
            if not (verdict.retry or verdict.unsure or self._may_yet_be_found(outcome)):
                raise self._error_of(outcome)
        return outcome

    def _may_yet_be_found(self, outcome: Outcome) -> bool:
        """A new job can take a moment to reach every server. A mistyped id gets no such grace."""
        if not (isinstance(outcome.result, Reply) and outcome.result.status == 404):
            return False
        self._not_found += 1
        known = self._process.jobs.get(self.watch.job_id or "")
        was_made = self._submitted or (known and known.record)
        return bool(was_made) and self._not_found <= MOST_NOT_FOUND

    def _ids(self, job_id: str, reply: Reply) -> dict[str, str | None]:
        return {"request_id": reply.request_id, **self._process.ids_of(job_id)}

    def _error_of(self, outcome: Outcome) -> Any:
        if isinstance(outcome.result, Lost):
            return outcome.result.error
        assert outcome.error
        return self._requester.with_response(outcome.error, outcome.result.response)

    async def _pause_until(self, moment: float) -> None:
        early = min(moment - self._clock.monotonic(), self._left)
        if early > 0:
            await self._requester.io.sleep(self._clock.real_wait(early))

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
        raise explain.unreadable_submit(reply, key)
    return JobView(None, "completed", reply.data or reply.body)
