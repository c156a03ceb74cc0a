"""Reading a submit: what it asks for, and so which claim it makes on a key."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import NamedTuple, TypeVar
from uuid import UUID

from .._errors import explain
from .._keys import identity, links, names, takes
from .._keys.claims import (
    CallersKeyClaim,
    Claim,
    Claimant,
    OperationClaim,
    StepClaim,
    TakeClaim,
    UnnamedClaim,
    bound_key,
)
from .._keys.identity import Body, Fingerprint, Submission
from .._keys.names import Operation, Step
from .._keys.runs import Run
from .._keys.writer import Query, Transaction
from .._redaction.text import printable
from .._sume.routes import SDK_USER_AGENT
from ..journals._records import KeyRecord
from . import inputs
from .call import Call

T = TypeVar("T")

QUICK_BODY = 64 * 1024  # bytes; a larger body is worked on off the event loop


class Naming(NamedTuple):
    """The blocks that a submit is inside. The first that it has outranks the rest."""

    operation: Operation | None
    step: Step | None
    run: Run | None

    @property
    def counted_in(self) -> str | None:
        """Names the count that its submit draws a number from, if there is one."""
        if self.operation or (self.step and self.step.block is None):
            return None
        if self.step and self.step.block:
            return self.step.block.id
        return "" if self.run else None


# The claim of the last submit in this context, and its senders, if it got a 401 or 403.
_unauthorized: ContextVar[tuple[Claim, list[object]] | None] = ContextVar(
    "sume_transport.auth", default=None
)


def naming_of(call: Call, operation: Operation | None, run: Run | None) -> Naming:
    if call.settings.fresh:
        return Naming(None, None, None)
    return Naming(operation, names.current_step(call.settings.step, run.name if run else None), run)


async def read_submission(call: Call, naming: Naming) -> Submission:
    target = call.target
    body = await call.connection.read_body()
    work = partial(_work_on, call, body)
    content, fields, inline = await work(lambda: identity.canonical(body))
    files = await inputs.uploaded_files(call, await work(lambda: links.find(content)), naming.run)

    def digest_of(content: bytes, inline: Sequence[memoryview] = ()) -> str:
        hashed = identity.body_digest(links.with_hashes(content, files.hashes), inline)
        return identity.digest(target.root, target.path, target.query, hashed)

    request = literal_request = await work(lambda: digest_of(content, inline))
    elsewhere = {link for link in links.inputs(fields) if link not in files.hashes}
    signed = {link: bare for link in elsewhere if (bare := links.unsigned(link)) != link}
    stand_ins = {}
    if naming.operation:
        stand_ins = signed
    elif naming.run:
        stand_ins = await inputs.versions(call, elsewhere, naming.run)
    if stand_ins:
        stood_in = partial(links.replaced, fields, stand_ins)
        request = await work(lambda: digest_of(identity.canonical_json(stood_in())))
    fingerprint = Fingerprint(target.credential, request)
    return Submission(fingerprint, literal_request, fields, files, tuple(signed), body.whole)


async def _work_on(call: Call, body: Body, task: Callable[[], T]) -> T:
    return task() if len(body.content) <= QUICK_BODY else await call.io.in_thread(task)


async def claim_for(call: Call, submission: Submission, naming: Naming, run: Run | None) -> Claim:
    """`run` is the one that the submit is in, even if `fresh` keeps it from being named by it."""
    settings, key = call.settings, call.target.callers_key
    earlier = _continued(call, submission)
    caller = earlier.caller if earlier else call.watch.caller if call.watch else None
    claimant = Claimant(
        submission,
        call.target.path,
        _draft(call, submission, caller or call.process.new_id()),
        resumes=settings.resume and not settings.fresh,
        dry=bool(run and run.terms.dry),
        thread=takes.this_thread(),
        continues=earlier,
    )
    if key and not await _gives_way(call, key, submission, naming):
        is_uuid = identity.is_random_uuid(key) and not settings.caller_keys
        if (naming.operation or naming.step) and not is_uuid:
            call.process.warn_once(explain.KEY_UNDER_A_NAME)
        as_sent = submission._replace(fingerprint=_literal(submission))
        draft = claimant.draft.replace(fingerprint=str(as_sent.fingerprint))
        claimant = claimant._replace(submission=as_sent, draft=draft)
        return CallersKeyClaim(claimant, key, is_uuid=is_uuid)
    if settings.fresh:
        return UnnamedClaim(claimant, fresh=True)
    claimant = claimant._replace(replaced_key=key)
    if naming.operation:
        return OperationClaim(claimant, naming.operation)
    if naming.step:
        name, block = naming.step
        count = call.process.instance_of(takes.StepCounts).of(block) if block else None
        return StepClaim(claimant, name, count, run)
    return TakeClaim(claimant, run) if run else UnnamedClaim(claimant)


async def _gives_way(call: Call, key: str, submission: Submission, naming: Naming) -> bool:
    """Whether a caller's key is replaced with one of ours."""
    if call.settings.caller_keys:
        return call.settings.caller_keys == "replace"
    if call.target.user_agent.startswith(SDK_USER_AGENT):  # which gives its user no say in the key
        return True
    if not identity.is_random_uuid(key):
        # "video-<uuid>" may be new each time, and "order-<uuid>" may not.
        if (any(naming) or call.settings.resume) and identity.RANDOM_UUID.search(key.lower()):
            call.process.warn_once(explain.UUID_IN_KEY)
        return False
    if not any(naming):
        return False
    own_id = identity.callers_key_id(key, _literal(submission))
    alias_id = identity.replaced_key_id(key, _literal(submission))

    def has_a_job(tx: Transaction) -> bool:
        keys = (tx.get(own_id, KeyRecord), bound_key(tx, alias_id))
        return any(it and not it.name and it.state not in ("unused", "refused") for it in keys)

    return not await call.ledger.ask(has_a_job, Query([own_id, alias_id]))


def _literal(submission: Submission) -> Fingerprint:
    """A caller's key is found by the same fingerprint, inside a name or outside one."""
    return submission.fingerprint._replace(request=submission.literal_request)


def _draft(call: Call, submission: Submission, caller: str) -> KeyRecord:
    key = str(UUID(int=call.process.random.getrandbits(128), version=4))
    now = call.clock.now()
    return KeyRecord(
        id=key,
        key=key,
        source="random",
        state="unused",
        caller=caller,
        fingerprint=str(submission.fingerprint),
        origin=call.target.root,
        route=printable(call.target.path),
        machine=call.process.machine,
        created=now,
        updated=now,
        expires=now + call.settings.recovery_window,
        trace=call.trace.reference,
    )


def expect_new_credential(call: Call, claim: Claim) -> None:
    """If the same sender repeats the request next, it keeps its key whatever its credential."""
    claim.claimant = claim.claimant._replace(continues=None)  # or each 401 would keep all before it
    _unauthorized.set((claim, list(call.target.senders())))


def _continued(call: Call, submission: Submission) -> Claim | None:
    """A new token carries on from the call that got the 401, and `run` from its last submit."""
    if unauthorized := _unauthorized.get():
        _unauthorized.set(None)
        claim, senders = unauthorized
        same_sender = any(sender in senders for sender in call.target.senders())
        if same_sender and claim.submission.literal_request == submission.literal_request:
            if call.watch:  # or the resubmit of `run` would not know this key for its own
                call.watch.caller = claim.caller
            return claim
    return call.watch.claim if call.watch else None
