"""`wait` and `run`: following a job to its end, and trying again where that is worth it."""

from functools import partial

from .._errors import explain
from .._errors.kinds import JobCanceled, JobFailed, SumeError, with_response
from .._flow.steps import Ask, Flow, Lost, Notify, Pause
from .._keys.lifecycle import Keys, Ticket, state_after
from .._retries.rules import judge
from .._sume.advice import TIMEOUTS, WORTH_A_RETRY
from .._sume.replies import Job, Reply
from .._telemetry import Trace
from ..journals import State
from .call import Outcome, Watch, traced_pause
from .process import KnownJob, Process

USUAL_POLL = 2.0  # seconds, as are the rest; for when Sume gives no hint
SHORTEST_POLL = 0.05
LONGEST_POLL = 30.0
SECOND_LOOKS = (2.0, 4.0, 8.0, 16.0)  # at a job that has timed out, before we believe it
FIRST_RESUBMIT = 2.0  # doubles each time
FIRST_SLOW_RESUBMIT = 30.0


class Follower:
    def __init__(
        self, process: Process, keys: Keys, trace: Trace, timeout: float, *, resume: bool
    ) -> None:
        self.watch = Watch()
        self._process = process
        self._keys = keys
        self._trace = trace
        self._timeout = timeout
        self._resume = resume
        self._clock = process.clock
        self._deadline = self._clock.monotonic() + timeout
        self._status: str | None = None
        self._job_id: str | None = None
        self._failed: Job | None = None
        self._confirmed = False
        self._released: list[Ticket] = []

    def wait(self, job_id: str) -> Flow[Job]:
        self._job_id = job_id
        return self._watching(self._wait(job_id))

    def run(self, resubmits: int) -> Flow[Job]:
        return self._watching(self._run(resubmits))

    @property
    def _left(self) -> float:
        return max(0.0, self._deadline - self._clock.monotonic())

    def _watching(self, flow: Flow[Job]) -> Flow[Job]:
        try:
            yield from self._process.begin_waiting()
            job = yield from flow
        except BaseException as error:
            yield from self._let_go(self._state_after(error), error)
            raise
        yield from self._let_go("closed")
        return job

    def _let_go(self, state: State, unwinding: BaseException | None = None) -> Flow[None]:
        """The key closes only if the caller gets to hear how the job ended."""
        clerk = self._keys.clerk
        try:
            clerk.owe(partial(self._stop_watching, state))
            yield from clerk.flush(unwinding)
        except BaseException as error:
            clerk.owe(partial(self._stop_watching, "abandoned"))
            yield from clerk.flush(error)
            raise

    def _state_after(self, error: BaseException) -> State:
        if not (isinstance(error, SumeError) and error.job_id and error.job_id == self._job_id):
            return "abandoned"
        if not self._resume or isinstance(error, JobCanceled):
            return "closed"
        return state_after(self._failed) if self._failed else "abandoned"

    def _stop_watching(self, state: State) -> None:
        ticket = self.watch.ticket
        job_id = ticket.stored.job_id if ticket and ticket.stored else self._job_id
        if self._released:
            self._keys.settle(self._released[-1], state)
        elif job_id:
            self._keys.stop_watching(job_id, state, self._released)
        elif ticket:  # a result with no job
            self._keys.settle(ticket, state)

    def _wait(self, job_id: str) -> Flow[Job]:
        known = self._process.jobs.ensure(job_id, KnownJob)

        def take_up() -> None:
            known.record = self._keys.watch(job_id) or known.record

        self._keys.clerk.owe(take_up)
        yield from self._keys.clerk.flush()
        self._trace.link(known.record.trace if known.record else None)
        yield from self._pause_until(known.poll_at)
        return (yield from self._follow(job_id, None))

    def _run(self, resubmits: int) -> Flow[Job]:
        for done in range(resubmits):
            try:
                return (yield from self._submit_and_follow())
            except JobFailed as failure:
                slow = failure.action == "retry_slowly"
                backoff = (FIRST_SLOW_RESUBMIT if slow else FIRST_RESUBMIT) * 2 ** min(done, 8)
                hint = failure.retry_after or 0
                pause = max(hint, backoff) if slow else hint or backoff
                if not self._worth_a_retry() or pause >= self._left:
                    raise
                reason = str(failure.action)
            jitter = self._process.random.random() * min(pause, self._left - pause) / 4
            yield from traced_pause(self._trace, reason, pause + jitter)
            self._trace.describe(resubmits=done + 1)
        return (yield from self._submit_and_follow())

    def _worth_a_retry(self) -> bool:
        job = self._failed
        return bool(job and job.action in WORTH_A_RETRY and self._confirmed and not job.charged)

    def _submit_and_follow(self) -> Flow[Job]:
        self._failed = None
        outcome: Outcome = yield Ask(None, self._left)
        reply, job = outcome.result, outcome.job
        if isinstance(reply, Lost) or (job is None and outcome.error):
            raise _error_of(outcome)
        key = outcome.info.idempotency_key if outcome.info else None
        if job is None or job.id is None:
            return finished_without_job(reply, key)
        self._job_id = job.id
        self._trace.describe(idempotency_key=key)
        yield from self._pause_until(self.watch.quiet_until)
        return (yield from self._follow(job.id, reply))

    def _follow(self, job_id: str, shown: Reply | None) -> Flow[Job]:
        self._trace.describe(job_id=job_id)
        while True:
            job, reply = yield from self._poll_to_end(job_id, shown)
            job, reply = yield from self._look_again(job_id, job, reply)
            if job.ended:
                break
            shown = reply
        yield from self._notify(job)
        self._trace.describe(job_status=job.status)
        if job.failed:
            self._failed = job
            raise (yield from self._failure(job_id, job, reply))
        if job.status == "canceled":
            raise explain.job_canceled(reply, self._process.ids_of(job_id))
        return job

    def _poll_to_end(self, job_id: str, shown: Reply | None) -> Flow[tuple[Job, Reply]]:
        began, path = self._clock.monotonic(), f"/v1/jobs/{job_id}"
        status = f"{path}/status"
        outcome = Outcome(shown, job=shown.job) if shown else (yield from self._read(status))
        while True:
            job = outcome.job
            if job and job.ended and not job.tells_its_end:
                outcome = yield from self._read(path)
            reply, job = outcome.result, outcome.job
            if job and job.ended and isinstance(reply, Reply):
                return job, reply
            if job:
                yield from self._notify(job)
            floor = self._floor(outcome)
            hint = reply.poll_after if isinstance(reply, Reply) else None
            backoff = min((self._clock.monotonic() - began) / 10, LONGEST_POLL)
            pause = max(floor, backoff, USUAL_POLL if hint is None else hint, SHORTEST_POLL)
            left = self._left
            if left:
                yield Pause(min(pause, left))
            if left <= floor:
                raise explain.wait_timeout(self._timeout, self._process.ids_of(job_id))
            outcome = yield from self._read(status)

    def _look_again(self, job_id: str, job: Job, reply: Reply) -> Flow[tuple[Job, Reply]]:
        """A timeout is not proof that the work was lost."""
        doubtful = job.action == "poll_first" or job.error.get("category") in TIMEOUTS
        if not (job.failed and doubtful):
            self._confirmed = True
            return job, reply
        floor = 0.0
        for usual in SECOND_LOOKS:
            if (pause := max(usual, floor)) > self._left:
                self._confirmed = False
                break
            yield from traced_pause(self._trace, "confirm_failure", pause)
            outcome: Outcome = yield Ask(f"/v1/jobs/{job_id}", self._left)
            self._confirmed, floor = outcome.job is not None, self._floor(outcome)
            if outcome.job and isinstance(outcome.result, Reply):
                job, reply = outcome.job, outcome.result
            if not job.failed:
                break
        return job, reply

    def _failure(self, job_id: str, job: Job, reply: Reply) -> Flow[JobFailed]:
        failure = explain.job_failed(job, reply, self._process.ids_of(job_id))
        outcome: Outcome = yield Ask(f"/v1/jobs/{job_id}/events", min(self._left, USUAL_POLL))
        events = outcome.result if isinstance(outcome.result, Reply) else None
        vars(failure).update(explain.history(job, events))
        return with_response(failure, reply.response) if reply.response else failure

    def _read(self, path: str) -> Flow[Outcome]:
        """Read the job. Trouble that may pass is given back; a final refusal is raised."""
        outcome: Outcome = yield Ask(path, self._left)
        if outcome.error and not outcome.job:
            verdict = judge(outcome.result, paid=False, key_used=False)
            if not (verdict.retry or verdict.unsure):
                raise _error_of(outcome)
        return outcome

    def _pause_until(self, moment: float) -> Flow[None]:
        if (early := min(moment - self._clock.monotonic(), self._left)) > 0:
            yield Pause(early)

    def _floor(self, outcome: Outcome) -> float:
        """The seconds that must pass before the next read."""
        reply = outcome.result
        return (reply.retry_after(self._clock.now()) or 0) if isinstance(reply, Reply) else 0

    def _notify(self, job: Job) -> Flow[None]:
        if job.status != self._status:
            self._status = job.status
            yield Notify(job.status)


def finished_without_job(reply: Reply, key: str | None) -> Job:
    if not reply.is_result:
        raise explain.unreadable_submit(reply, key)
    return Job(None, "completed", reply.data or reply.body)


def _error_of(outcome: Outcome) -> Exception:
    if isinstance(outcome.result, Lost):
        return outcome.result.error
    assert outcome.error
    return with_response(outcome.error, outcome.result.response)
