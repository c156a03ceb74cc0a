"""One call: its attempts, and the waits between them."""

from dataclasses import dataclass
from decimal import Decimal
from typing import NamedTuple

from .._errors import explain
from .._errors.kinds import APIError, JobFailed
from .._flow.steps import Flow, Lost, Pause, Result, Send
from .._keys.lifecycle import Keys, Ticket
from .._retries.pacing import Hold, Turn
from .._retries.rules import FINAL, Retry, RetryBudget, Verdict, delay, judge, reason_for
from .._settings import Settings
from .._sume import synthetic_replies
from .._sume.replies import Job, Reply
from .._sume.routes import Route, is_read
from .._telemetry import Trace
from .process import Process

QUEUE_HINT = 2.0  # seconds, if a full queue gives none
SHORTEST_HINT = 0.1
LAST_CHANCE = 1.0  # seconds for a request that wait or run makes as its time runs out

_OUT_OF_TIME = {
    "rate_limited": "Sume's rate limit would not let this request go within max_wait",
    "queue_full": "Sume's job queue had no place for this request within max_wait",
    "first_reply": "Sume had answered none of the submits ahead of this one within max_wait",
}


class Target(NamedTuple):
    """A request, as far as the rules need to know it."""

    method: str
    origin: str
    root: str  # the origin, and any path that comes before /v1
    path: str
    route: Route
    credential: str  # a digest
    resendable: bool = True
    query: bytes = b""
    callers_key: str | None = None
    source: object = None  # equal for two sends of one request object


@dataclass(frozen=True, slots=True)
class CallInfo:
    """What a call came to, found at `response.extensions["sume"]`."""

    idempotency_key: str | None
    request_id: str | None
    job_id: str | None
    attempts: int
    replayed: bool
    usd: Decimal | None


class Outcome(NamedTuple):
    result: Result
    info: CallInfo | None = None
    job: Job | None = None
    failure: JobFailed | None = None
    error: APIError | None = None  # what raise_for_status() raises


@dataclass(slots=True)
class Watch:
    """Passes between `wait` or `run` and the calls that it makes."""

    ticket: Ticket | None = None
    outcome: Outcome | None = None
    quiet_until: float = 0.0  # by the hint on a refused read, which may be a submit's own


class Call:
    def __init__(
        self,
        target: Target,
        settings: Settings,
        process: Process,
        keys: Keys,
        trace: Trace,
        watch: Watch | None = None,
    ) -> None:
        self.target = target
        self.settings = settings
        self.process = process
        self.keys = keys
        self.trace = trace
        self.watch = watch
        self.clock = process.clock
        self.pacer = process.pacer(target.origin, target.credential)
        self.resendable = target.resendable
        self.attempts = 0
        self.unsure = False  # an attempt may have been carried out, and we never heard how
        self.verdict = FINAL  # on the last attempt
        self._deadline = self.clock.monotonic() + settings.max_wait
        self.pacer.budget.earn(RetryBudget.FOR_A_CALL)

    @property
    def left(self) -> float:
        return self._deadline - self.clock.monotonic()

    def send(
        self, key: str | None = None, *, key_used: bool = False, needs_place: bool = False
    ) -> Flow[Result]:
        send = Send(self.target.route, key)
        return self._exchange(
            send, self.settings.max_attempts, key_used=key_used, needs_place=needs_place
        )

    def read_job(self, job_id: str, *, attempts: int = 1) -> Flow[Result]:
        return self._exchange(Send(Route("job", True, job_id), aside=True), attempts)

    def with_reason(self, job: Job | None) -> Flow[Job | None]:
        """The job, read again if it has failed with no reason given."""
        asks = self.target.route.shows_failure and not self.watch  # wait makes that read itself
        if asks and job and job.id and job.failed and not job.error:
            fuller = job_in((yield from self.read_job(job.id)))
            return fuller if fuller and fuller.failed else job
        return job

    def conclude(
        self, result: Result, job: Job | None, key: str | None, note: str = "", named: bool = False
    ) -> Outcome:
        """Say what the call came to, to the caller and to the trace."""
        route = self.target.route
        job_id = job.id if job else route.job_id
        known = self.process.jobs.get(job_id) if job_id else None
        record = known.record if known else None
        key = key or (record.key if record else None)
        trace = self.trace
        if trace.recording:
            trace.describe(job_id=job_id, idempotency_key=key, attempts=self.attempts)
            trace.link(record.trace if record and not route.paid else None)
        if isinstance(result, Lost):
            if note:
                result.error.add_note(note)
            may_double = self.unsure and not route.repeatable
            trace.fail(result.error, "poll_first" if may_double else "retry_later")
            return Outcome(result)

        info = CallInfo(key, result.request_id, job_id, self.attempts, result.replayed, result.usd)
        if trace.recording:
            status, replayed = job and job.status, info.replayed or None
            trace.describe(request_id=info.request_id, job_status=status, replayed=replayed)
        failure = error = None
        # With no reason given, wait reads the job next, and that call reports it.
        if job and job.failed and route.shows_failure and (job.error or not self.watch):
            failure = explain.job_failed(job, result, self.process.ids_of(job_id))
            if known and not known.counted:
                known.counted = True
                trace.count_failure(job)
        if not result.ok:
            now = self.clock.now()
            error = explain.api_error(result, now, route, key=key, named=named, unsure=self.unsure)
            if note:
                error.add_note(note)
        is_fault = result.status >= 400 and result.code != "job_not_completed"
        if problem := failure or (error if is_fault else None):
            trace.fail(problem)
        return Outcome(result, info, job, failure, error)

    def _exchange(
        self, send: Send, attempts: int, *, key_used: bool = False, needs_place: bool = False
    ) -> Flow[Result]:
        write = not (send.aside or is_read(self.target.method))
        turn = self.pacer.turn(write=write, lines_up=needs_place)
        result: Result | None = None
        verdict, resends, retries = FINAL, 0, 0
        try:
            while True:
                if (hold := self.pacer.ask(turn)) and (hold := (yield from self._wait(turn, hold))):
                    return result or _not_sent(hold, self.clock.monotonic())
                if result:
                    self.trace.retried(reason_for(result, verdict))
                result, verdict = yield from self._attempt(send, resends, key_used)
                resends += 1
                wait = self._learn(turn, result, verdict, retries)
                may_resend = send.aside or self.resendable
                if wait is None or not may_resend or (verdict.unsure and not send.route.repeatable):
                    return result
                retries += verdict.retry is not Retry.WITH_ROOM
                if retries >= attempts:
                    return result
                if verdict.retry is Retry.WITH_BACKOFF:
                    yield from traced_pause(self.trace, reason_for(result, verdict), wait)
                    # Paid after the pause, by when others' successes show if the outage is over.
                    if not self.pacer.budget.spend():
                        self.trace.describe(gave_up="retry_budget")
                        return result
        finally:
            self.pacer.leave(turn)

    def _attempt(self, send: Send, resends: int, key_used: bool) -> Flow[tuple[Result, Verdict]]:
        target, was_unsure = self.target, self.unsure
        method, path = target.method, target.path
        if send.aside:
            method, path = "GET", f"/v1/jobs/{send.route.job_id}"
        else:
            self.attempts += 1
            self.unsure = True  # until we hear otherwise
        attempt = self.trace.attempt(method, target.root, path, resends, send.route.transfer)
        send.headers = attempt.headers
        send.time_limit = max(self.left, LAST_CHANCE) if self.watch else None
        began = self.clock.monotonic()
        try:
            result: Result = yield send
        except BaseException as error:
            attempt.end(self.clock.monotonic() - began, error)
            raise
        ending = result.error if isinstance(result, Lost) else result
        attempt.end(self.clock.monotonic() - began, ending)
        verdict = judge(result, paid=send.route.paid, key_used=key_used or was_unsure)
        if not send.aside:
            self.verdict, self.unsure = verdict, was_unsure or verdict.unsure
        return result, verdict

    def _learn(self, turn: Turn, result: Result, verdict: Verdict, retries: int) -> float | None:
        """Tell the pacer. Gives the seconds until the next attempt, or None if there is none."""
        if isinstance(result, Reply) and not verdict.retry:
            self.pacer.answered(turn, result, None, 0)
            return None
        hint = None if isinstance(result, Lost) else result.retry_after(self.clock.now())
        if hint and self.watch and not turn.write:
            self.watch.quiet_until = self.clock.monotonic() + hint
        wait = delay(retries, hint, self.left, self.process.random.random())
        if verdict.retry is Retry.WITH_ROOM:  # the line decides: one of our jobs may end sooner
            wait = max(hint or QUEUE_HINT, SHORTEST_HINT)
        if isinstance(result, Lost):
            self.pacer.leave(turn)
        else:
            hold = min(wait or hint or 0, self.settings.max_wait)
            self.pacer.answered(turn, result, verdict.retry, hold)
        return wait if wait and self.left > 0 else None

    def _wait(self, turn: Turn, hold: Hold | None) -> Flow[Hold | None]:
        """Wait for the pacer's leave. Gives the hold that time ran out on, if it did."""
        while hold:
            with self.trace.waiting(reason := hold.reason):
                while hold and hold.reason == reason:
                    if self.left <= 0 or (hold.certain and hold.until > self._deadline):
                        return hold
                    seconds = min(hold.until, self._deadline) - self.clock.monotonic()
                    yield Pause(max(seconds, 0), turn.bell, hold.on_others)
                    if self.left <= 0:
                        return hold
                    hold = self.pacer.ask(turn)
        return None


def traced_pause(trace: Trace, reason: str, seconds: float) -> Flow[None]:
    with trace.waiting(reason):
        yield Pause(seconds)


def job_in(result: Result) -> Job | None:
    return None if isinstance(result, Lost) else result.job


def _not_sent(hold: Hold, now: float) -> Reply:
    code = "queue_full" if hold.reason == "queue_full" else "rate_limited"
    retry_after = 0 if hold.on_others else hold.until - now
    return synthetic_replies.gave_up(code, _OUT_OF_TIME[hold.reason], retry_after)
