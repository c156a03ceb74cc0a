"""One call: its attempts, and the waits between them.

`pacing` says when an attempt may leave, and `rules` whether its answer is worth another. A call
also remembers whether any attempt may have been carried out unheard, for that decides what becomes
of its key.
"""

from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

from .._io import IO, Wakeup
from .._keys.entries import Claim
from .._keys.identity import Body
from .._keys.writer import Writer
from .._retries.pacing import Hold, Turn
from .._retries.rules import FINAL, Retry, RetryBudget, Verdict, delay, judge, reason_for
from .._settings import Settings
from .._sume import synthetic_replies
from .._sume.replies import JobView, Lost, Received, Reply, Result
from .._sume.routes import Route, is_read
from .._telemetry import Trace
from .outcome import Outcome
from .patience import LAST_CHANCE, Patience
from .process import Process

QUEUE_HINT = 2.0  # seconds, if a full queue gives none
SHORTEST_HINT = 0.1

_OUT_OF_TIME = {
    "rate_limited": "Sume's rate limit would not let this request go within max_wait",
    "queue_full": "Sume's job queue had no place for this request within max_wait",
    "first_reply": "Sume had answered none of the submits ahead of this one within max_wait",
}

StillNeeded = Callable[[], Awaitable[bool]]


@dataclass(slots=True, repr=False)  # a query may hold a secret
class Target:
    """A request, as far as the rules need to know it."""

    method: str
    origin: str
    root: str  # the origin, and any path that comes before /v1
    path: str
    route: Route
    credential: str  # a digest
    query: bytes = b""
    callers_key: str | None = None
    # Who is sending it. Two requests have one in common if the second only renews the credential.
    senders: Callable[[], Collection[object]] = tuple
    user_agent: str = ""
    upload_url: str = ""  # of an upload: its origin and path, which `path` hides
    resendable: bool = True


@dataclass(slots=True)
class Watch:
    """Passes between `wait` or `run` and the calls that it makes."""

    caller: str
    job_id: str | None = None
    id_given: bool = False  # some caller has had that id, so the job is open to no other
    record_id: str | None = None  # that a resubmit carries on from
    claims: Sequence[Claim] = ()  # of its last submit that was accepted
    body: Body | None = None  # of its submit
    outcome: Outcome | None = None
    quiet_until: float = 0.0  # by the hint on a refused read, which may be a submit's own


@dataclass(slots=True)
class Send:
    """One attempt: the caller's request, or a read of our own with its credential."""

    route: Route
    key: str | None = None
    internal_read: str | None = None  # the path and query to GET, in place of the request
    headers: dict[str, str] | None = None
    time_limit: float | None = None


class Connection(Protocol):
    """One request, and the means to send it. `_clients.wire.Wire` is this, for each library."""

    io: IO
    target: Target

    async def send(self, send: Send) -> Result:
        """Make one attempt. A transient fault is returned as `Lost`, and any other is raised."""

    async def read_body(self) -> Body:
        """Take in the request's body, so that it can be identified and sent again."""

    async def hash_link(self, link: str, most_bytes: int) -> str | None:
        """GET a link with no credential. Returns its SHA-256, or None if it fails or is too big."""

    async def etag_of(self, link: str) -> str | None:
        """Ask for a link's first byte, with no credential. Returns its strong ETag, or None."""


class Call:
    def __init__(
        self,
        connection: Connection,
        settings: Settings,
        process: Process,
        writer: Writer,
        trace: Trace,
        watch: Watch | None = None,
    ) -> None:
        self.connection = connection
        self.target = target = connection.target
        self.settings = settings
        self.process = process
        self.writer = writer
        self.trace = trace
        self.watch = watch
        self.clock = process.clock
        self.patience = Patience(settings.max_wait, process.clock, connection.io)
        self.pacer = process.pacer(target.origin, target.credential)
        self.resendable = target.resendable
        self.attempts = 0
        self.unsure = False  # an attempt may have been carried out, and we never heard how
        self.verdict = FINAL  # on the last attempt
        self.pacer.budget.earn(RetryBudget.FOR_A_CALL)

    async def send(self) -> Result:
        """Send the caller's request, which needs no key."""
        return await self._exchange(Send(self.target.route), self.settings.max_attempts)  # type: ignore[return-value]

    async def send_key(self, key: str, *, used: bool, still_needed: StillNeeded) -> Result | None:
        """Send the caller's submit. Gives None if `still_needed` says no before some attempt.

        `used`: an earlier request with this key may have reached Sume.
        """
        send = Send(self.target.route, key)
        return await self._exchange(send, self.settings.max_attempts, used, still_needed)

    async def read_job(self, job_id: str, *, attempts: int = 1) -> Result:
        return await self.read(Route("job", True, job_id), f"/v1/jobs/{job_id}", attempts)

    async def read(self, route: Route, path: str, attempts: int) -> Result:
        """A read of our own, with the caller's credential."""
        return await self._exchange(Send(route, internal_read=path), attempts)  # type: ignore[return-value]

    async def with_reason(self, job: JobView | None) -> JobView | None:
        """The job, read again if it has failed with no reason given."""
        if not (job and job.id and job.failed) or job.error:
            return job
        if self.watch or not self.target.route.shows_failure:  # wait makes that read itself
            return job
        fuller = job_in(await self.read_job(job.id))
        return fuller if fuller and fuller.failed else job

    async def _exchange(
        self,
        send: Send,
        attempts: int,
        key_used: bool = False,
        still_needed: StillNeeded | None = None,
    ) -> Result | None:
        write = not (send.internal_read or is_read(self.target.method))
        turn = self.pacer.turn(write=write, lines_up=send.route.paid)
        result: Result | None = None
        verdict, resends, retries = FINAL, 0, 0
        try:
            while True:
                hold = self.pacer.ask(turn)
                if hold:
                    hold = await self._wait_for_turn(turn, hold)
                if hold:
                    hold = self.pacer.what_holds(turn) or hold
                    return result or _not_sent(hold, self.clock.monotonic())
                if still_needed and not (await still_needed()):
                    return None
                if result:
                    self.trace.retried(reason_for(result, verdict))
                result, verdict = await self._attempt(send, resends, key_used)
                resends += 1
                wait = self._tell_pacer(turn, result, verdict, retries)
                if wait is None or not self._may_resend(send, verdict):
                    return result
                if verdict.retry is not Retry.WITH_ROOM:  # a full queue uses no attempt
                    retries += 1
                if retries >= attempts:
                    return result
                if verdict.retry is Retry.WITH_BACKOFF:
                    reason = reason_for(result, verdict)
                    await self.patience.traced_sleep(self.trace, reason, wait)
                    # Paid after the pause, by when others' successes show if the outage is over.
                    if not self.pacer.budget.spend():
                        self.trace.describe(gave_up="retry_budget")
                        return result
        finally:
            self.pacer.leave(turn)

    def _may_resend(self, send: Send, verdict: Verdict) -> bool:
        if verdict.unsure and not send.route.repeatable:
            return False
        return self.resendable or send.internal_read is not None

    async def _attempt(self, send: Send, resends: int, key_used: bool) -> tuple[Result, Verdict]:
        target, was_unsure = self.target, self.unsure
        if send.internal_read:
            method, path = "GET", send.internal_read.partition("?")[0]
        else:
            method, path = target.method, target.path
            self.attempts += 1
            self.unsure = True  # until we hear otherwise
        attempt = self.trace.attempt(method, target.root, path, resends, send.route.transfer)
        send.headers = attempt.headers
        send.time_limit = max(self.patience.left, LAST_CHANCE) if self.watch else None
        began = self.clock.monotonic()
        try:
            result = await self.connection.send(send)
        except BaseException as error:
            attempt.end(self.clock.monotonic() - began, error)
            raise
        ending = result.error if isinstance(result, Lost) else result
        protocol = result.protocol if isinstance(result, Received) else None
        attempt.end(self.clock.monotonic() - began, ending, protocol)
        verdict = judge(result, paid=send.route.paid, key_used=key_used or was_unsure)
        if not send.internal_read:
            self.verdict = verdict
            self.unsure = was_unsure or verdict.unsure
        return result, verdict

    def _tell_pacer(
        self, turn: Turn, result: Result, verdict: Verdict, retries: int
    ) -> float | None:
        """Gives the seconds until the next attempt, or None if there is none."""
        if isinstance(result, Reply) and not verdict.retry:
            self.pacer.answered(turn, result, None, 0)
            return None
        hint = None if isinstance(result, Lost) else result.retry_after(self.clock.now())
        if hint and self.watch and not turn.write:
            self.watch.quiet_until = self.clock.monotonic() + hint
        left = self.patience.left
        wait = delay(retries, hint, left, self.process.random.random())
        if verdict.retry is Retry.WITH_ROOM:  # the line decides: one of our jobs may end sooner
            wait = max(hint or QUEUE_HINT, SHORTEST_HINT)
        if isinstance(result, Lost):
            self.pacer.leave(turn)
        else:
            hold = min(wait or hint or 0, self.settings.max_wait)
            self.pacer.answered(turn, result, verdict.retry, hold)
        return wait if wait and left else None

    async def _wait_for_turn(self, turn: Turn, hold: Hold | None) -> Hold | None:
        """Wait for the pacer's leave. Gives the hold that time ran out on, if it did."""
        patience = self.patience
        while hold:
            reason = hold.reason
            with self.trace.waiting(reason):
                while hold and hold.reason == reason:
                    if not patience.left or (hold.certain and hold.until > patience.deadline):
                        return hold
                    seconds = max(0, min(hold.until, patience.deadline) - self.clock.monotonic())
                    wait = patience.wait_for_others if hold.on_others else patience.sleep
                    await wait(reason, seconds, turn.wakeup or Wakeup())
                    if not patience.left:
                        return hold
                    hold = self.pacer.ask(turn)
        return None


def job_in(result: Result) -> JobView | None:
    return None if isinstance(result, Lost) else result.job


def _not_sent(hold: Hold, now: float) -> Reply:
    code = "rate_limited" if hold.reason == "rate_limited" else "queue_full"
    retry_after = 0 if hold.on_others else hold.until - now
    return synthetic_replies.gave_up(code, _OUT_OF_TIME[hold.reason], retry_after)
