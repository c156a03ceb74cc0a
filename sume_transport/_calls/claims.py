"""Which key a submit asks the journal for."""

import socket
from collections.abc import Collection
from contextvars import ContextVar
from typing import NamedTuple
from uuid import UUID

from .._keys import identity, names
from .._keys.entries import Claim, Note
from .._keys.identity import Submission
from .._redaction.text import printable
from ..journals import Record
from .call import Call


class _Unauthorized(NamedTuple):
    claim: Claim
    request: str
    senders: Collection[object]


# The last submit in this context, if it got a 401 or 403.
_unauthorized: ContextVar[_Unauthorized | None] = ContextVar("sume_transport.auth", default=None)


def expect_new_credential(call: Call, what: Submission, claim: Claim) -> None:
    """If the same sender repeats the request next, it keeps its key whatever its credential."""
    _unauthorized.set(_Unauthorized(claim, what.fingerprint.request, call.target.senders()))


def first_claim(call: Call, what: Submission) -> Claim:
    if what.callers_key:
        note_id = identity.first_use_note(what.callers_key, what.fingerprint)
        request, lifetime = what.fingerprint.request, call.settings.recovery_window
        call.writer.enqueue(Note(note_id, request, lifetime, first_wins=True))
    earlier = _continued_claim(call, what)
    if earlier and earlier.record:
        claim = new_claim(call, what, earlier.caller)
        claim.continues = earlier.record.id
        return claim
    return new_claim(call, what, call.watch.caller if call.watch else call.process.new_caller())


def new_claim(call: Call, what: Submission, caller: str) -> Claim:
    target, lifetime, operation = call.target, call.settings.recovery_window, None
    if what.name:
        record_id = names.record_id(what.name, target.root, target.path)
        key = identity.numbered_key(record_id, 0)
        lifetime = max(lifetime, names.LIFETIME)
        operation = printable("/".join(what.name.parts))
    elif what.callers_key:
        key = what.callers_key
        record_id = identity.digest(key, str(what.fingerprint))
    else:
        key = record_id = str(UUID(int=call.process.random.getrandbits(128), version=4))
    now = call.clock.now()
    draft = Record(
        id=record_id,
        key=key,
        state="unused",
        fingerprint=str(what.fingerprint),
        origin=target.root,
        route=printable(target.path),
        machine=socket.gethostname(),
        created=now,
        updated=now,
        expires=now + lifetime,
        operation=operation,
        trace=call.trace.reference,
    )
    by_name = bool(what.name or what.callers_key)
    return Claim(caller, draft, by_name, takes_over=not (by_name or call.settings.fresh))


def _continued_claim(call: Call, what: Submission) -> Claim | None:
    """The claim of the call that this one carries on, for a token's refresh or for `run`."""
    refused = _unauthorized.get()
    if refused:
        _unauthorized.set(None)
        same_sender = any(sender in refused.senders for sender in call.target.senders())
        if same_sender and refused.request == what.fingerprint.request:
            return refused.claim
    return call.watch.claim if call.watch else None
