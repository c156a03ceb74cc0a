"""What stands between a submit and its purchase inside `replay`: the cap, and the dry run."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from decimal import Decimal
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from .. import _errors
from .._errors import BudgetExceeded
from .._io import Wakeup
from .._keys import identity
from .._keys.claims import Claim
from .._keys.identity import Fingerprint
from .._keys.runs import Run
from .._keys.spending import Cap, Planned, Reason, rounded_up
from .._keys.writer import Transaction
from .._redaction.text import printable
from .._sume import replies
from .._sume.replies import JobView, Reply, as_object
from .._sume.routes import model_of
from ..journals._store import JobRecord, KeyRecord, ListingJournal
from .call import Call, job_in

ESTIMATES_AT_ONCE = 8
FRONT_LOOK = 0.1  # seconds until the front of a line looks again, since other processes wake nobody
BACK_LOOK = 10.0  # likewise for the rest, in case the front is stuck

_NOT_PRICED = ("model", "mode", "webhook_url", "communication")


async def clear(call: Call, run: Run, claim: Claim) -> Reply | None:
    """Call this before a key is sent. Returns the answer to give instead, if it must not be."""
    assert claim.key
    key, cap = claim.key.key, run.terms.cap
    if run.terms.dry:
        return await _plan(call, run, claim)
    if cap == Cap():
        call.ledger.tell_scratch(lambda: run.spending.reserve(key, None))
        return None
    price = None if cap.usd is None else await _estimate(call, run, claim)
    try:
        await _reserve(call, run, key, price)
    except BudgetExceeded as error:
        if call.watch or not call.settings.unchanged_script:
            raise
        call.process.warn_once(str(error))  # which knows none of our errors, but may know a 402
        return replies.over_budget(str(error))
    return None


def record_job(
    call: Call, run: Run, claim: Claim, reply: Reply, job: JobView | None, usd: Decimal | None
) -> None:
    """Count an accepted submit as bought by this run, or as given back from an earlier one."""
    assert claim.key
    if run.terms.dry and not reply.replayed:
        return  # a placeholder, which is in the plan
    key, is_new = claim.key.key, not reply.replayed or call.outcome_unknown
    counted = job if job and job.id else JobView(f"result {call.process.new_id()}", "completed")
    call.ledger.tell_scratch(lambda: run.spending.add(key, counted, usd, is_new=is_new))
    call.process.instance_of(_ForShares).wake_front()


def release(call: Call, run: Run, key: str, *, has_job: bool = False) -> None:
    """For a submit whose caller gets no job. `has_job`: it was stopped just as it got one."""
    may_exist = call.outcome_unknown or has_job
    call.ledger.tell_scratch(lambda: run.spending.release(key, may_exist=may_exist))
    call.process.instance_of(_ForShares).wake_front()


def void(call: Call, run: Run, key: str) -> None:
    """For a key that is being replaced, because it has cost nothing."""
    call.ledger.tell_scratch(lambda: run.spending.void(key))


# Waiting in line


class _Waiter:
    def __init__(self) -> None:
        self.wakeup = Wakeup()


class _Line:
    """Some of this process's submits, in order of arrival. Only those in front are woken."""

    front: int
    reason: str  # for the wait, as logs and traces give it

    def __init__(self) -> None:
        self._waiters: list[_Waiter] = []

    @contextmanager
    def joined(self) -> Iterator[_Waiter]:
        waiter = _Waiter()
        self._waiters.append(waiter)
        try:
            yield waiter
        finally:
            self._waiters.remove(waiter)
            self.wake_front()

    def is_in_front(self, waiter: _Waiter) -> bool:
        return waiter in self._waiters[: self.front]

    def wake_front(self) -> None:
        for waiter in self._waiters[: self.front]:
            waiter.wakeup.set()

    async def wait(self, call: Call, waiter: _Waiter) -> None:
        """Until it is worth looking again. As in the pacer's line, a moving line adds time."""
        deadline, accepted = call.deadline, call.pacer.accepted
        seconds = FRONT_LOOK if self.is_in_front(waiter) else BACK_LOOK
        await deadline.wait_for_others(min(seconds, deadline.left), self.reason, waiter.wakeup)
        waiter.wakeup = Wakeup()
        if call.watch and call.watch.keeps_its_place and call.pacer.accepted > accepted:
            deadline.restart()


class _ForShares(_Line):
    """Those that are asking for a share of the cap."""

    front, reason = 1, "budget"


class _ForEstimates(_Line):
    """A whole batch at once would fill the client's pool of connections, and time out there."""

    front, reason = ESTIMATES_AT_ONCE, "estimate"


# The cap


async def _reserve(call: Call, run: Run, key: str, price: Decimal | None) -> None:
    """Raises `BudgetExceeded` if the cap has no room, even with every refund counted."""
    while True:
        try:
            return await _wait_for_room(call, run, key, price)
        except BudgetExceeded:
            unsure = await call.ledger.ask(lambda _: run.spending.unsure_refunds())
            if not unsure:
                raise
        for job_id in unsure:
            await _check_refund(call, run, job_id)


async def _wait_for_room(call: Call, run: Run, key: str, price: Decimal | None) -> None:
    """It waits only for submits that are ahead of it, to be accepted or refused."""
    line = call.process.instance_of(_ForShares)

    def reserve(_: Transaction) -> bool:
        return run.spending.reserve(key, price, may_wait=bool(call.deadline.left))

    with line.joined() as waiter:
        if await call.ledger.ask(reserve):
            return
        with call.trace.waiting(line.reason):
            await line.wait(call, waiter)
            while not await call.ledger.ask(reserve):
                await line.wait(call, waiter)


async def _check_refund(call: Call, run: Run, job_id: str) -> None:
    job = job_in(await call.read_job(job_id))
    await call.ledger.ask(lambda _: run.spending.settle_refund(job_id, job))


async def _estimate(call: Call, run: Run, claim: Claim) -> Decimal | None:
    """Sume's price for the request, if it has one. The first answer stands for the whole run."""
    fields, request = claim.submission.fields, claim.submission.fingerprint.request
    model = model_of(call.target.path, fields)
    if model is None:
        return None
    ask = partial(_ask_sume, call, model, fields)
    usd = await call.ledger.ask_once(run.scratch, f"price {request}", _ForEstimates.reason, ask)
    return Decimal(usd) if usd else None


async def _ask_sume(call: Call, model: str, fields: Mapping[str, Any]) -> str:
    """Returns the price as text, which is empty if Sume gives none."""
    # Sume reads the whole of a request only if it is nested.
    flat = {name: value for name, value in fields.items() if name not in _NOT_PRICED}
    question = {"model": model, "input": as_object(fields.get("input")) or flat}
    line = call.process.instance_of(_ForEstimates)
    with line.joined() as waiter:
        while call.deadline.left and not line.is_in_front(waiter):
            await line.wait(call, waiter)
        usd = rounded_up(await call.estimate(question))
    return "" if usd is None else str(usd)


# A dry run


async def _plan(call: Call, run: Run, claim: Claim) -> Reply:
    key, path, store = claim.key, call.target.path, call.ledger.writer.store
    assert key
    price = await _estimate(call, run, claim)
    request = claim.submission.fingerprint.request
    reason = await call.io.in_thread(lambda: _reason_to_buy(store, run, key, request))
    model = model_of(path, claim.submission.fields) or path
    planned = Planned(_name_in_plan(key), printable(model, 60), reason, price)
    job_id, in_run = replies.placeholder_id(identity.digest(key.key)), bool(call.watch)
    await call.ledger.ask(lambda _: run.spending.plan(job_id, planned, has_placeholder=in_run))
    if not in_run:
        raise _errors.dry_submit()
    return replies.placeholder(job_id, path, price)


class _Past:
    """What the journal has at or under a name."""

    def __init__(self, store: ListingJournal, name: str) -> None:
        self.dropped: set[str] = set()  # the ids of jobs
        self.requests: defaultdict[object, set[str]] = defaultdict(set)  # with a job, by piece
        for record in store.named(name):
            if isinstance(record, JobRecord) and record.dropped:
                self.dropped.add(record.job)
            elif isinstance(record, KeyRecord) and _last_job(record) and _piece(record):
                self.requests[_piece(record)].add(Fingerprint.parse(record.fingerprint).request)


# All takes are under their run's name, so that is read only once.
_past_takes: WeakKeyDictionary[Run, _Past] = WeakKeyDictionary()


def _reason_to_buy(store: ListingJournal, run: Run, key: KeyRecord, request: str) -> Reason:
    """For a key that has no job to give back. It blocks on the journal."""
    if key.name is None:
        return "new"
    if key.source != "take":
        past = _Past(store, key.name)
    else:
        past = _past_takes[run] = _past_takes.get(run) or _Past(store, printable(run.name))
    if last_job := _last_job(key):
        return "redone" if last_job in past.dropped else "failed"
    earlier = past.requests.get(_piece(key))
    return "changed" if earlier and request not in earlier else "new"


def _piece(key: KeyRecord) -> object:
    """What stays the same when a request changes: a step's name, or else a take's files."""
    known_by = key.files if key.source == "take" else key.name
    return (key.route, known_by) if known_by else None


def _last_job(key: KeyRecord) -> str | None:
    return key.job_id or (key.earlier_jobs[-1] if key.earlier_jobs else None)


def _name_in_plan(key: KeyRecord) -> str:
    files = f" ({', '.join(key.files)})" if key.source == "take" and key.files else ""
    return printable(f"{key.name or '-'}{files}")
