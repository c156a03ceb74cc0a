"""One call: its attempts, and the waits between them.

`pacing` says when an attempt may leave, and `rules` whether its answer is worth another. A call
also remembers whether any attempt may have been carried out unheard, for that decides what becomes
of its key.
"""

import copy
import json
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, Protocol

from .. import _errors
from .._about import logger
from .._errors import APIError, JobFailed, SumeError
from .._io import IO, Wakeup
from .._keys.claims import Claim
from .._keys.identity import Body
from .._keys.ledger import Ledger
from .._process import LAST_CHANCE, Deadline, Process
from .._retries.pacing import Hold, ReadBudget, Turn
from .._retries.rules import FINAL, Retry, RetryBudget, Verdict, delay, judge, reason_for
from .._settings import RaiseOn, Settings
from .._sume import replies
from .._sume.replies import Action, JobView, Lost, Reply, Result, as_text
from .._sume.routes import ESTIMATE, Origins, Route, is_read
from .._telemetry import SubmitOutcome, Trace
from ..journals._store import KeyRecord, Store

QUEUE_HINT = 2.0  # seconds, if a full queue gives none
SHORTEST_HINT = 0.1
ESTIMATE_ATTEMPTS = 3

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
    headers: Mapping[str, str] = field(default_factory=dict)  # in lower case, less the credential
    # Who is sending it. Two requests have one in common if the second only renews the credential.
    senders: Callable[[], Collection[object]] = tuple
    upload_url: str = ""  # of an upload: its origin and path, which `path` hides
    resendable: bool = True


@dataclass(slots=True)
class Send:
    """One attempt: the caller's request, or one of our own with its credential."""

    route: Route
    key: str | None = None
    internal_read: str | None = None  # the path and query to GET, in place of the request
    internal_json: bytes | None = None  # makes that a POST, which carries no credential
    headers: dict[str, str] | None = None
    time_limit: float | None = None

    @property
    def internal_method(self) -> str:
        return "POST" if self.internal_json else "GET"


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

    async def etag_of(self, link: str, seconds: float) -> str | None:
        """Ask for a link's first byte, with no credential.

        Returns its strong ETag, "" if it has none, or None if it is worth asking again.
        """

    async def served_by(self, link: str, seconds: float) -> str | None:
        """Likewise, but returns the file's type and size, or "" if the link serves no file."""


@dataclass(frozen=True, slots=True)
class CallInfo:
    """What a call came to, found at `response.extensions["sume"]`.

    `attempts` is 0 if the answer came from a read of the job. `replayed` is true for a job that an
    earlier request made. `usd` is the price that a submit's reply gives.
    """

    idempotency_key: str | None
    request_id: str | None
    job_id: str | None
    attempts: int
    replayed: bool
    usd: Decimal | None


@dataclass(slots=True)
class Outcome:
    result: Result
    info: CallInfo | None = None
    job: JobView | None = None
    failure: JobFailed | None = None
    error: APIError | None = None  # what raise_for_status() raises
    raises: SumeError | None = None  # what the call itself raises, under its `raise_on`


@dataclass(slots=True)
class Watch:
    """Passes between `wait` or `run` and the calls that it makes."""

    caller: str
    keeps_its_place: bool = False  # its submit waits for as long as the line is moving
    job_id: str | None = None
    claim: Claim | None = None  # of its last submit that was accepted
    body: Body | None = None  # of its submit
    outcome: Outcome | None = None
    reads: ReadBudget | None = None  # of the credential that its last call had
    quiet_until: float = 0.0  # by the hint on a refused read, which may be a submit's own


class Call:
    def __init__(
        self,
        connection: Connection,
        settings: Settings,
        origins: Origins,
        journal: Store,
        process: Process,
        trace: Trace,
        watch: Watch | None,
    ) -> None:
        self.connection = connection
        self.io = connection.io
        self.target = target = connection.target
        self.settings = settings
        self.origins = origins
        self.process = process
        self.clock = process.clock
        self.trace = trace
        self.watch = watch
        self.deadline = Deadline(settings.max_wait, process, connection.io)
        self.pacer = process.pacer(target.origin, target.credential)
        self.resendable = target.resendable
        self.attempts = 0
        self.outcome_unknown = False  # an attempt may have been carried out, and we never heard how
        self.verdict = FINAL  # on the last attempt
        self.list_has_failed = False  # Sume's list of jobs, after all its attempts
        self._journal = journal
        self._ledger: Ledger | None = None
        self.pacer.budget.earn(RetryBudget.FOR_A_CALL)
        if watch:
            watch.reads = self.pacer.reads

    @property
    def ledger(self) -> Ledger:
        """Made on first use, since most polls have nothing to tell the journal."""
        if self._ledger is None:
            self._ledger = Ledger(self._journal, self.deadline, self.trace)
        return self._ledger

    async def send(self) -> Result:
        """Send the caller's request, which needs no key."""
        result = await self._exchange(Send(self.target.route), self.settings.max_attempts)
        assert result
        return result

    async def send_key(self, key: str, used: bool, still_needed: StillNeeded) -> Result | None:
        """Send the caller's submit. Returns None if `still_needed` says no before some attempt.

        `used` says that an earlier request with this key may have reached Sume.
        """
        send = Send(self.target.route, key)
        return await self._exchange(send, self.settings.max_attempts, used, still_needed)

    async def read_job(self, job_id: str, attempts: int = 1) -> Result:
        return await self.read(Route("job", True, job_id), f"/v1/jobs/{job_id}", attempts)

    async def read(self, route: Route, path: str, attempts: int) -> Result:
        """A read of our own, with the caller's credential."""
        result = await self._exchange(Send(route, internal_read=path), attempts)
        assert result
        return result

    async def estimate(self, question: dict[str, Any]) -> Decimal | None:
        """Asked with no credential, so that it uses none of the key's rate limit."""
        anonymous = copy.copy(self)
        anonymous.pacer = self.process.pacer(self.target.origin, "")
        anonymous.pacer.budget.earn(RetryBudget.FOR_A_CALL)
        send = Send(Route("read", True), None, ESTIMATE, json.dumps(question).encode())
        result = await anonymous._exchange(send, ESTIMATE_ATTEMPTS)
        return result.estimate if isinstance(result, Reply) else None

    async def with_reason(self, job: JobView | None) -> JobView | None:
        """The job, read again if it has failed with no reason given."""
        if not (job and job.id and job.failed) or job.error:
            return job
        if self.watch or not self.target.route.shows_failure:  # wait makes that read itself
            return job
        fuller = job_in(await self.read_job(job.id))
        return fuller if fuller and fuller.failed else job

    async def pause(self, seconds: float, reason: str) -> None:
        with self.trace.waiting(reason):
            await self.deadline.sleep(seconds, reason)

    # Attempts

    async def _exchange(
        self,
        send: Send,
        attempts: int,
        key_used: bool = False,
        still_needed: StillNeeded | None = None,
    ) -> Result | None:
        """Make attempts until one is final. Returns None only if `still_needed` says no."""
        write = not (send.internal_read or is_read(self.target.method))
        turn = self.pacer.turn(write=write, lines_up=send.route.paid)
        result: Result | None = None
        verdict, resends, retries = FINAL, 0, 0
        try:
            while True:
                hold = self.pacer.ask(turn)
                if hold and (hold := await self._wait_for_turn(turn, hold)):
                    hold = self.pacer.what_holds(turn) or hold
                    return result or _not_sent(hold, self.clock.monotonic())
                if still_needed and not await still_needed():
                    return None
                if result and still_needed and not self.deadline.left:  # asking took the time
                    return result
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
                    await self.pause(wait, reason_for(result, verdict))
                    # Paid after the pause, by when others' successes show if the outage is over.
                    if not self.pacer.budget.spend():
                        self.trace.describe(gave_up="retry_budget")
                        return result
        finally:
            self.pacer.leave(turn)

    def _may_resend(self, send: Send, verdict: Verdict) -> bool:
        if verdict.outcome_unknown and not send.route.repeatable:
            return False
        return self.resendable or send.internal_read is not None

    async def _attempt(self, send: Send, resends: int, key_used: bool) -> tuple[Result, Verdict]:
        target, was_unknown = self.target, self.outcome_unknown
        if send.internal_read:
            method, path = send.internal_method, send.internal_read.partition("?")[0]
        else:
            method, path = target.method, target.path
            self.attempts += 1
            self.outcome_unknown = True  # until we hear otherwise
        attempt = self.trace.attempt(method, target.root, path, resends, send.route.transfer)
        send.headers = attempt.headers
        send.time_limit = max(self.deadline.left, LAST_CHANCE) if self.watch else None
        try:
            result = await self.connection.send(send)
        except BaseException as error:
            attempt.end(error)
            raise
        attempt.end(result.error if isinstance(result, Lost) else result)
        verdict = judge(result, paid=send.route.paid, key_used=key_used or was_unknown)
        if not send.internal_read:
            self.verdict = verdict
            self.outcome_unknown = was_unknown or verdict.outcome_unknown
        return result, verdict

    def _tell_pacer(
        self, turn: Turn, result: Result, verdict: Verdict, retries: int
    ) -> float | None:
        """Returns the seconds until the next attempt, or None if there is none."""
        if isinstance(result, Reply) and not verdict.retry:
            self.pacer.answered(turn, result, None, 0)
            return None
        hint = None if isinstance(result, Lost) else result.retry_after(self.clock.now())
        if hint and self.watch and not turn.write:
            self.watch.quiet_until = self.clock.monotonic() + hint
        left = self.deadline.left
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
        """Wait until the pacer lets the request go. Returns what time ran out on, if it did."""
        deadline = self.deadline
        while hold:
            reason = hold.reason
            with self.trace.waiting(reason):
                while hold and hold.reason == reason:
                    if not deadline.left or (hold.certain and hold.until > deadline.at):
                        return hold
                    seconds = max(0, min(hold.until, deadline.at) - self.clock.monotonic())
                    wakeup, accepted = turn.wakeup or Wakeup(), self.pacer.accepted
                    if hold.on_others:
                        await deadline.wait_for_others(seconds, reason, wakeup)
                    else:
                        await deadline.sleep(seconds, reason, wakeup)
                    if self.watch and self.watch.keeps_its_place and self.pacer.accepted > accepted:
                        deadline.restart()
                    if not deadline.left:
                        return hold
                    hold = self.pacer.ask(turn)
        return None


def served_as(content_type: str, size: str) -> str:
    """A file's type and size, as `Connection.served_by` returns them."""
    return f"{content_type.partition(';')[0].strip().lower()} {size}"


def job_in(result: Result) -> JobView | None:
    return None if isinstance(result, Lost) else result.job


def _not_sent(hold: Hold, now: float) -> Reply:
    code = "rate_limited" if hold.reason == "rate_limited" else "queue_full"
    retry_after = 0 if hold.on_others else hold.until - now
    return replies.gave_up(code, _OUT_OF_TIME[hold.reason], retry_after)


# Saying what a call came to, to its caller and to its trace


def conclude(
    call: Call, result: Result, job: JobView | None, key: KeyRecord | None = None, note: str = ""
) -> Outcome:
    """`key` is a submit's own. `note` is added to the error, if there is one."""
    route, trace = call.target.route, call.trace
    job_id = job.id if job else route.job_id
    if key is None and job_id and (known := call.process.jobs.get(job_id)):
        key = known.key
    key_text = key.key if key else None
    if trace.recording:
        trace.describe(job_id=job_id, idempotency_key=key_text, attempts=call.attempts)
        trace.describe(operation=key and key.name)
        trace.link(key.trace if key and not route.paid else None)
    if isinstance(result, Lost):
        if note:
            result.error.add_note(note)
        may_double = call.outcome_unknown and not route.repeatable
        trace.fail(result.error, "poll_first" if may_double else "retry_later")
        return Outcome(result)

    replayed, usd = (result.replayed, result.usd) if route.paid else (False, None)
    info = CallInfo(key_text, result.request_id, job_id, call.attempts, replayed, usd)
    if trace.recording:
        status = job and job.status
        trace.describe(request_id=info.request_id, job_status=status, replayed=replayed or None)
    failure = _failure(call, job, result) if job and job.failed else None
    if result.ok and not failure:
        return Outcome(result, info, job)

    error = None
    if not result.ok:
        operation = key.name if key and route.paid and key.source == "operation" else None
        error = _errors.api_error(
            result,
            call.clock.now(),
            route,
            key_text,
            operation,
            outcome_unknown=call.outcome_unknown,
        )
        if note:
            error.add_note(note)
    if failure:
        trace.fail(failure)
    elif error and result.status >= 400 and result.code != "job_not_completed":
        trace.fail(error)
    raises = _to_raise(call.settings.raise_on, result, failure, error)
    return Outcome(result, info, job, failure, error, raises)


def report_submit(call: Call, model: str | None, ending: Outcome | BaseException) -> None:
    """`model` is the one that the request names."""
    job = ending.job if isinstance(ending, Outcome) else None
    call.trace.describe_generation(model, job)
    if call.trace.metrics.are_collected:
        model = (job and as_text(job.raw.get("model"))) or model  # as the job's record has it
        call.trace.metrics.submit_ended(model, *_came_to(call, ending))


def _came_to(call: Call, ending: Outcome | BaseException) -> tuple[SubmitOutcome, Action | None]:
    """The next step is only that of Sume's own refusal, so a run's cap is no empty balance."""
    no_job: SubmitOutcome = "unanswered" if call.outcome_unknown else "refused"
    if isinstance(ending, BaseException):
        return no_job if isinstance(ending, SumeError) else "unanswered", None
    reply = ending.result
    if isinstance(reply, Lost):
        return "unanswered", None
    if reply.job or (reply.ok and reply.legible):
        # A replay of this call's own lost attempt is still this call's purchase.
        return "replayed" if reply.replayed and not call.outcome_unknown else "bought", None
    return no_job, ending.error.action if ending.error and not reply.not_sent else None


def _failure(call: Call, job: JobView, reply: Reply) -> JobFailed | None:
    if not call.target.route.shows_failure:
        return None
    if call.watch and not job.error:
        return None  # wait reads the job next, and that call reports it
    failure = _errors.job_failed(job, call.process.ids_of(job.id, reply.request_id))
    known = call.process.jobs.get(job.id or "")
    if known and not known.failure_counted:
        known.failure_counted = True
        call.trace.metrics.failure_seen(job)
        settings = call.settings
        if settings.unchanged_script and settings.raise_on == "never" and not call.watch:
            logger.error("%s", failure)  # for nothing else will tell of it
    return failure


def _to_raise(
    raise_on: RaiseOn, reply: Reply, failure: JobFailed | None, error: APIError | None
) -> SumeError | None:
    if raise_on == "never":
        return None
    if failure:
        return failure
    # We gave up waiting, and Sume has said nothing.
    if reply.not_sent and reply.status < 500 and not reply.named_job_id:
        return error
    return error if raise_on == "any" and reply.status >= 400 else None
