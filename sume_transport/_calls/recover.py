"""Offering a key to Sume, and judging what it brings back from an earlier call."""

from typing import NamedTuple

from .._flow.steps import Flow, Lost, Result
from .._keys.identity import Fingerprint, Submission
from .._keys.lifecycle import Ticket
from .._sume import synthetic_replies
from .._sume.advice import MENDED_ON_THE_ACCOUNT, WORTH_A_RETRY, remedy
from .._sume.replies import Job, Reply
from ..journals import Record
from .call import Call, job_in, traced_pause

SURE_KEY_LIFETIME = 600.0  # seconds; the retries of one call count on as much
SECOND_LOOK = 2.0  # seconds between two reads of a job that has timed out


class Spent(NamedTuple):
    """The key can only ever bring this answer back, and has cost nothing."""

    answer: Result


class Offer:
    def __init__(self, call: Call, what: Submission, ticket: Ticket, *, renewed: bool) -> None:
        self._call = call
        self._what = what
        self._ticket = ticket
        self._renewed = renewed
        self._any_body = bool(what.name and what.name.any_body)

    @property
    def _record(self) -> Record:
        assert self._ticket.claimed
        return self._ticket.claimed

    def make(self) -> Flow[Result | Spent]:
        record, ticket = self._record, self._ticket
        needs_place = record.job_id is None
        callers_word_stands = ticket.kind == "callers" and self._sume_remembers()
        if record.job_id and not callers_word_stands:  # sent blind, the key might buy another job
            read = yield from self._read(record.job_id)
            job = job_in(read)
            if not (_missing(read) or (job and self._worth_sending(job))):
                return (yield from self._answer_from(read, changed=self._changed()))
            needs_place = job is None or job.failed
        result = yield from self._call.send(
            record.key,
            key_used=ticket.inherited or ticket.kind in ("named", "callers"),
            needs_place=needs_place,
        )
        if isinstance(result, Lost) or ticket.kind == "callers":
            return result
        if result.out_of_funds:
            return (yield from self._after_no_funds(result))
        if result.conflict:
            return (yield from self._after_conflict(result))
        return (yield from self._after_failure(result))

    def _after_no_funds(self, reply: Reply) -> Flow[Result | Spent]:
        if self._call.unsure or not self._ticket.inherited:
            return reply
        if job_id := self._record.job_id:
            read = yield from self._read(job_id)
            if not _missing(read):
                return (yield from self._answer_from(read, changed=self._changed()))
        return Spent(reply) if self._may_be_spent() else reply

    def _after_conflict(self, reply: Reply) -> Flow[Result | Spent]:
        ours = self._what.name or self._ticket.inherited or self._call.unsure
        if not (ours and reply.named_job_id):
            return reply
        sent = self._what.fingerprint  # only a name lets two different requests share a key
        maker = sent.of_unknown_request() if self._what.name else sent
        self._ticket.note_job(reply.named_job_id, maker)
        read, changed = (yield from self._read(reply.named_job_id)), self._changed()
        if not job_in(read) and (_missing(read) or (changed and not self._any_body)):
            return reply
        return (yield from self._answer_from(read, changed=changed, conflict=reply))

    def _after_failure(self, reply: Reply) -> Flow[Result | Spent]:
        job = reply.job
        earlier = job and (reply.replayed or job.id == self._record.job_id)
        if not (job and job.id and job.failed and earlier and self._may_be_spent()):
            return reply
        read = yield from self._call.read_job(job.id)  # a submit's reply never shows a refund
        return (yield from self._answer_from(read, changed=False)) if job_in(read) else reply

    def _answer_from(
        self, read: Result, *, changed: bool, conflict: Reply | None = None
    ) -> Flow[Result | Spent]:
        """What Sume would answer, by a fresh read of the key's job."""
        call, job = self._call, job_in(read)
        if job and job.id and job.action == "poll_first" and self._spends(job, changed):
            if call.left > 0:
                yield from traced_pause(call.trace, "confirm_failure", min(SECOND_LOOK, call.left))
            read = yield from self._read(job.id)
            job = job_in(read)
        if isinstance(read, Lost) or (read.status >= 400 and read.status != 404):
            return read
        if job is None:  # a 404 too, which a submit's caller would take for a wrong path
            return synthetic_replies.unreadable_job(self._record.job_id)
        answer = synthetic_replies.replay(read, call.target.root)
        if changed and not self._any_body:
            answer = conflict or synthetic_replies.conflict(job.id)
        return Spent(answer) if self._spends(job, changed) else answer

    def _read(self, job_id: str) -> Flow[Result]:
        return self._call.read_job(job_id, attempts=self._call.settings.max_attempts)

    def _worth_sending(self, job: Job) -> bool:
        """Sume's own answer is fuller than ours, but only some keys are safe to ask it with."""
        if job.failed:  # Sume may run it again
            return not job.billed
        bound_to_conflict = self._any_body and self._changed()
        return self._sume_remembers() and not bound_to_conflict

    def _sume_remembers(self) -> bool:
        call, record = self._call, self._record
        return (
            call.target.route.repeatable
            and call.clock.now() < record.created + SURE_KEY_LIFETIME
            and Fingerprint.parse(record.fingerprint).credential == call.target.credential
        )

    def _changed(self) -> bool:
        """False only if the key's job, should it have one, was made by this very request."""
        what, record = self._what, self._record
        if what.name is None or not what.whole:
            return not what.whole
        # Another machine may have used an operation's key, unless the journal has seen its job.
        maker = Fingerprint.parse(record.fingerprint).request if record.job_id else None
        return maker != what.fingerprint.request

    def _may_be_spent(self) -> bool:
        if self._what.name is None:
            return self._ticket.inherited and self._ticket.kind != "callers"
        # With no record of it here, an operation's key may still be from an earlier call.
        return not self._renewed and (self._ticket.inherited or not self._call.unsure)

    def _spends(self, job: Job, changed: bool) -> bool:
        # A name keeps its key after any failure, so it must move on if the cause may have gone.
        mended = changed or remedy(job.error) in MENDED_ON_THE_ACCOUNT
        worth_it = job.action in WORTH_A_RETRY or (mended and self._what.name is not None)
        return job.failed and job.refunded and worth_it and self._may_be_spent()


def _missing(read: Result) -> bool:
    """Only on Sume's own word: a gateway's 404 says nothing about the job."""
    return isinstance(read, Reply) and read.code == "job_not_found"
