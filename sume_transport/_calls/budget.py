"""What stands between a submit and its purchase inside `replay`: the cap, and the dry run."""

from decimal import Decimal

from .._errors import explain
from .._errors.kinds import BudgetExceeded
from .._keys import identity
from .._keys.claims import Claim, NamedClaim
from .._keys.identity import Fingerprint, Submission
from .._keys.runs import Run
from .._keys.spending import Cap, Purchase, Reason
from .._keys.writer import Query
from .._redaction.text import printable
from .._sume import synthetic_replies
from .._sume.replies import JobView, Reply
from .._sume.routes import model_of
from .._sume.values import as_object
from ..journals._records import JobRecord, KeyRecord
from .call import Call

_NOT_PRICED = ("model", "mode", "webhook_url", "communication")


async def clear(call: Call, run: Run, claim: Claim) -> Reply | None:
    """Call this before a key is sent. Returns the answer to give instead, if it must not be."""
    assert claim.key
    key, cap = claim.key.key, run.terms.cap
    if run.terms.dry:
        return await _plan(call, run, claim, claim.key)
    if cap == Cap() and not run.terms.shows_progress:
        return None
    price = None if cap.usd is None else await _estimate(call, claim.submission)
    try:
        if not await call.ledger.ask_until(
            lambda _: run.spending.reserve(key, price), Query(), "unpriced_job"
        ):
            raise explain.price_unknown(cap.usd)
    except BudgetExceeded as error:
        if call.watch or not call.settings.unchanged_script:
            raise
        call.process.warn_once(str(error))  # which knows none of our errors, but may know a 402
        return synthetic_replies.over_budget(str(error))
    return None


def record_job(
    call: Call, run: Run, claim: Claim, reply: Reply, job: JobView | None, usd: Decimal | None
) -> None:
    """Count an accepted submit as bought by this run, or as given back from an earlier one."""
    assert claim.key
    key = claim.key
    sent_in_this_run = (claim.previous or call.outcome_unknown) and key.created >= run.terms.began
    bought = (not reply.replayed or bool(sent_in_this_run)) and not (job and job.refunded)
    status = job.status if job and job.ended else "running" if job else "completed"
    purchase = Purchase(job.id if job and job.id else f"result of {key.key}", status, bought, usd)
    call.ledger.tell(lambda _: run.spending.add(key.key, purchase))


def release(call: Call, run: Run, key: str, *, may_exist: bool) -> None:
    """For a key that has bought nothing that we know of."""
    call.ledger.tell(lambda _: run.spending.release(key, may_exist=may_exist))


async def _estimate(call: Call, submission: Submission) -> Decimal | None:
    """Sume's price for the request, which costs nothing to ask for. Not every route has one."""
    fields = submission.fields
    model = model_of(call.target.path, fields)
    if model is None:
        return None
    # Sume reads the whole of a request only if it is nested.
    flat = {name: value for name, value in fields.items() if name not in _NOT_PRICED}
    return await call.estimate({"model": model, "input": as_object(fields.get("input")) or flat})


# A dry run


async def _plan(call: Call, run: Run, claim: Claim, key: KeyRecord) -> Reply:
    job_id = synthetic_replies.placeholder_id(identity.digest(key.key))
    price = await _estimate(call, claim.submission)
    reason = await call.io.in_thread(lambda: _reason(call, run, claim, key))
    name = " ".join([key.name or key.route, *key.files]) if key.take is not None else key.name
    purchase = Purchase(job_id, "planned", True, price, printable(name or key.route), reason)
    await call.ledger.ask(lambda _: run.spending.add(key.key, purchase))
    if call.watch is None:
        raise explain.dry_submit()
    return synthetic_replies.placeholder(job_id, call.target.path, price)


def _reason(call: Call, run: Run, claim: Claim, key: KeyRecord) -> Reason:
    if not isinstance(claim, NamedClaim):
        return "new"
    store = call.ledger.writer.store
    if key.source != "take":
        records = list(store.named(str(key.name)))
    else:  # the whole run's, so they are read once
        records = run.earlier_records = run.earlier_records or list(
            store.named(printable(run.name))
        )
    last_job = key.job_id or (key.earlier_jobs[-1] if key.earlier_jobs else None)
    dropped = {each.job for each in records if isinstance(each, JobRecord) and each.dropped}
    if last_job:
        return "redone" if last_job in dropped else "failed"
    requests = {
        Fingerprint.parse(other.fingerprint).request
        for other in records
        if isinstance(other, KeyRecord) and other.job_id and _is_same_piece(other, key)
    }
    return "changed" if requests and claim.submission.fingerprint.request not in requests else "new"


def _is_same_piece(other: KeyRecord, key: KeyRecord) -> bool:
    """A step is known by its name. A take can be known only by its files."""
    if other.route != key.route:
        return False
    if key.source == "take":
        return bool(key.files) and other.files == key.files
    return other.name == key.name
