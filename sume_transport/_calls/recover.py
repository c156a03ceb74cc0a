"""Getting the answer for a claimed key, without buying its job twice.

Sume may forget a key, ignore it on some routes, tie it to a credential, or run a failed job again
when it sees the key. So a key is sent only when nothing better can be done:

1. If its job is known, the job is read. The key follows only if that job is gone, or refunded.
2. If it may have a job that we never heard of, and Sume may not recognise it, the job is looked for
   in the account's list.
3. Otherwise it is sent, and Sume's answer may in turn name a job to read.

A key is *spent* if it has cost nothing and can only ever bring back the same failure or 402, or a
409 that names a job which is gone. The submit then goes on with another.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

from .. import _errors
from .._about import logger
from .._keys.claims import CallersKeyClaim, Claim, NumberedClaim, OperationClaim
from .._keys.identity import Fingerprint
from .._keys.runs import Run
from .._sume import replies
from .._sume.replies import (
    BAD_ENDINGS,
    FIXED_ON_THE_ACCOUNT,
    WORTH_A_RETRY,
    JobView,
    Lost,
    Reply,
    Result,
    remedy,
)
from .._sume.routes import IMAGES
from ..journals._store import AliasRecord
from . import budget, inputs, listing
from .call import Call, job_in
from .listing import search_list
from .read import note_end

SURE_KEY_LIFETIME = 600.0  # seconds, as are the next two; for which Sume is trusted to keep a key
CLOCK_MARGIN = 300.0  # by which its clock and ours may differ
SECOND_LOOK = 2.0  # between two reads of a job that has timed out


class Spent(NamedTuple):
    answer: Result  # what the key brings back


class Reclaim(NamedTuple):
    """The claim must be made again: to change a key that it only read, or for another record."""

    is_another_accounts: bool = False  # the name's record is, so this account needs its own
    own_key: str | None = None  # which this account may have sent before the other came


class Recovery:
    """The search for one key's answer."""

    def __init__(
        self,
        call: Call,
        claim: Claim,
        run: Run | None,
        *,
        is_first: bool,
        job_id: str | None = None,
    ) -> None:
        """`is_first`: the claim began with this key, which has not replaced a spent one.

        `job_id` is a job that has been found under a replacement, which another machine bought.
        """
        assert claim.key
        self.learned: dict[str, Any] = {}  # of the key's job; however the call ends, it is written
        self._call = call
        self._claim = claim
        self._run = run
        self._submission = claim.submission
        self._key = claim.key.key
        self._job_id = claim.key.job_id if is_first else None
        # What earlier calls have done with the key.
        self._inherited = is_first and claim.inherited
        self._unanswered = is_first and claim.previous_state == "unanswered"
        earlier = claim.previous.fingerprint if claim.previous and self._inherited else ""
        self._senders = Fingerprint.parse(earlier)
        self._created = claim.key.created
        self._contested = claim.previous.contested if claim.previous and is_first else ()
        # What this call has found out.
        self._is_ours = self._is_our_request(self._senders.request)  # of the key's job
        self._earlier_attempts = call.attempts  # with other keys
        self._searched = False
        self._missed_the_list = False
        self._refunded_job_id: str | None = None  # for which the key went again
        if job_id:
            self._learn_of(job_id, maker="")

    async def answer(self) -> Result | Spent | Reclaim:
        if self._contested and not self._job_id and (own_key := await self._own_replaced_key()):
            return Reclaim(is_another_accounts=True, own_key=own_key)
        await self._search_if_in_doubt()
        while True:
            if self._job_id:
                answer = await self._recover(self._job_id)
                if self._claim.only_reads and (answer is None or isinstance(answer, Spent)):
                    return Reclaim()
                if answer:
                    return answer
                await self._forget_job()
            if self._run and (instead := await budget.clear(self._call, self._run, self._claim)):
                return instead
            used = self._inherited or self._claim.is_named or self._claim.sends_callers_key
            result = await self._call.send_key(self._key, used, self._may_send)
            if result:
                return await self._judge(result)

    async def _may_send(self) -> bool:
        """Asked before each attempt, which may come long after the call began."""
        if not await self._search_if_in_doubt():
            return False
        await inputs.check_links(self._call, self._submission.files)
        return True

    # A job that is known

    async def _recover(self, job_id: str) -> Result | Spent | Reclaim | None:
        """Returns the answer that a read of the job gives, or None if the key should be sent."""
        read = await self._read(job_id)
        job = job_in(read)
        if _is_gone(read):
            other_credential = self._senders.credential != self._call.target.credential
            if not (self._claim.is_named and self._inherited and other_credential):
                return None
            return Reclaim(is_another_accounts=True, own_key=await self._own_contested_key())
        if job and job.failed and job.refunded and self._claim.sends_callers_key:
            self._refunded_job_id = job_id
            return None
        if job and job.failed and self._is_spent_by(job) and not self._differs_from(job):
            self._refunded_job_id = job_id  # Sume asks for the same key, and may run it again
            return None
        return self._as_answer(read)

    async def _forget_job(self) -> None:
        """The key may now buy another job. A rerun must not take the old one for its last."""
        self._created = self._call.clock.now()
        self._job_id, self._senders, self._unanswered = None, Fingerprint.parse(""), False
        self.learned.clear()
        await self._call.ledger.resend(self._claim, {})

    async def _read(self, job_id: str, attempts: int | None = None) -> Result:
        call = self._call
        read = await listing.read_job(
            call, self._run, job_id, attempts or call.settings.max_attempts
        )
        job = job_in(read)
        if job and job.action == "poll_first" and self._is_spent_by(job):
            # A timeout is not proof that the work was lost, so it is read again before we act.
            if call.deadline.left:
                await call.pause(min(SECOND_LOOK, call.deadline.left), "confirm_failure")
            read = await call.read_job(job_id, call.settings.max_attempts)
            job = job_in(read)
        in_doubt = isinstance(self._claim, OperationClaim) and not self._is_ours
        if job and in_doubt and await inputs.made_by(call, job, self._submission):
            self._learn_of(job_id, self._submission.fingerprint.request)
        if job and job.refunded and not self._claim.claimant.dry:
            note_end(call, job)
        return read

    def _as_answer(self, read: Result, conflict: Reply | None = None) -> Result | Spent:
        """What Sume would answer to the key, given a read of its job."""
        if isinstance(read, Lost) or (read.status >= 400 and read.status != 404):
            return read
        job = read.job
        if job is None:  # a 404 too, which a submit's caller would take for a wrong path
            return replies.unreadable_job()
        if self._conflicts:
            answer = conflict or replies.conflict(job.id)
        else:
            answer = replies.as_replayed(read, self._call.target.root, self._call.target.path)
        if self._is_spent_by(job):
            return Spent(answer)
        if isinstance(self._claim, OperationClaim) and not (self._is_ours or self._conflicts):
            logger.warning("%s", _errors.another_bodys_job(self._claim.name, job.id))
        return answer

    @property
    def _conflicts(self) -> bool:
        """Whether the key's job must be withheld from this request."""
        if not isinstance(self._claim, OperationClaim):
            return not self._is_ours
        operation, request = self._claim.operation, self._submission.fingerprint.request
        if operation.served.get(self._call.target.path, request) != request:
            return True  # two requests in one block are two jobs, whatever `any_body` says
        return not (self._is_ours or operation.any_body)

    # A job that may exist

    async def _search_if_in_doubt(self) -> bool:
        """Returns False if the search finds the key's job, so that the key must not be sent."""
        call = self._call
        may_have_job = self._unanswered or call.outcome_unknown
        if self._job_id or self._searched or not may_have_job or self._sume_knows_the_key():
            return True
        self._searched = True
        job = await search_list(call, self._key.__eq__, self._created - CLOCK_MARGIN)
        self._missed_the_list = job is False
        if not (isinstance(job, JobView) and job.id and await self._is_keys_first_request()):
            return True
        ours = self._submission.fingerprint
        self._learn_of(
            job.id, (self._senders | ours if call.outcome_unknown else self._senders).request
        )
        return False

    def _sume_knows_the_key(self) -> bool:
        """Whether sending the key is sure to bring back any job that it has."""
        target = self._call.target
        recent = self._call.clock.now() < self._created + SURE_KEY_LIFETIME
        same_credential = not self._unanswered or self._senders.credential == target.credential
        # Under a cap or in a dry run, a key that is sent has to be taken for a purchase.
        is_free_to_send = not (self._run and self._run.is_limited and self._unanswered)
        return target.route.repeatable and recent and same_credential and is_free_to_send

    async def _is_keys_first_request(self) -> bool:
        """A caller may have sent its own key with another body, whose job this would then be."""
        if not isinstance(self._claim, CallersKeyClaim):
            return True
        first = await self._call.ledger.look_up(self._claim.first_request_id, AliasRecord)
        return first is not None and first.target == self._submission.fingerprint.request

    def _learn_of(self, job_id: str, maker: str) -> None:
        """`maker` is the request that made it, if we can tell. Only an operation leaves doubt."""
        fingerprint = self._submission.fingerprint
        if isinstance(self._claim, OperationClaim):
            fingerprint = fingerprint._replace(request=maker)
        self._job_id = job_id
        self._is_ours = self._is_our_request(fingerprint.request)
        self.learned.update(job_id=job_id, fingerprint=str(fingerprint))

    def _is_our_request(self, maker: str) -> bool:
        submission = self._submission
        if isinstance(self._claim, NumberedClaim):  # whose record is found by its request
            return submission.whole
        ours = (submission.fingerprint.request, submission.literal_request)
        return submission.whole and maker in ours

    # Two accounts on one name

    async def _own_replaced_key(self) -> str | None:
        """A key that has a job in this account, though another account has since replaced it.

        If the record had a job, a read would show whose it is. This is for when it has none.
        """
        call, record = self._call, self._claim.previous
        assert record
        was_last_sender = Fingerprint.parse(record.fingerprint).credential == call.target.credential
        if was_last_sender or self._contested == (self._key,):
            return None
        listed = await self._listed_key({*self._contested, self._key})
        # A result with no job is in no list. Whichever key we sent, it might buy that again.
        asks_for_a_job = self._submission.fields.get("mode") == "async"
        may_be_inline = call.target.path == IMAGES and not asks_for_a_job
        is_in_doubt = listed is None and (record.state == "closed" or may_be_inline)
        if is_in_doubt and isinstance(self._claim, OperationClaim):
            raise _errors.key_in_doubt(self._claim.name)
        return None if listed == self._key else listed

    async def _own_contested_key(self) -> str | None:
        """The key that this account may have sent, before the other account got its job."""
        if len(self._contested) > 1 and (listed := await self._listed_key(self._contested)):
            return listed
        return self._contested[-1] if self._contested else None

    async def _listed_key(self, keys: Collection[str]) -> str | None:
        """Which of these keys has this account's latest job, unless that job came to nothing."""
        job = await search_list(self._call, keys.__contains__, since=0)
        if not isinstance(job, JobView) or job.status in BAD_ENDINGS:
            return None
        return job.key

    # Sume's answer to the key

    async def _judge(self, result: Result) -> Result | Spent:
        if isinstance(result, Lost):
            return result
        job = result.job
        if job and job.id:
            self._learn_of(job.id, self._submission.fingerprint.request)
            self._is_ours = True  # on Sume's own word
        if self._claim.sends_callers_key:
            # An identical submit that resumed this key may have sent it with other bytes.
            if result.conflict and (job_id := self._refunded_job_id):
                is_that_job = result.named_job_id == job_id
                return await self._after_conflict(result, job_id) if is_that_job else result
            return result
        if result.out_of_funds:
            # With no record of it here, an operation's key may have been refused elsewhere.
            may_be_remembered = self._inherited or isinstance(self._claim, OperationClaim)
            may_have_job = self._call.outcome_unknown or self._missed_the_list
            return Spent(result) if may_be_remembered and not may_have_job else result
        if result.conflict and result.named_job_id:
            return await self._after_conflict(result, result.named_job_id)
        if job and job.id and job.status in BAD_ENDINGS:
            return await self._after_failure(result, job.id)
        return result

    async def _after_conflict(self, conflict: Reply, job_id: str) -> Result | Spent:
        """Bytes may differ between two sends of one request, as a link or the order of keys can.

        So a conflict does not show that this request did not make the job.
        """
        if not (self._claim.is_named or self._inherited or self._call.outcome_unknown):
            return conflict
        self._learn_of(job_id, self._senders.request)
        read = await self._read(job_id)
        if _is_gone(read):  # on record, it would look like another account's to a new credential
            self.learned.clear()
        # Nobody can have that result. An operation still buys no other: one name, one job.
        may_buy_again = self._is_ours and not isinstance(self._claim, OperationClaim)
        if _is_gone(read) and may_buy_again and self._may_be_spent:
            logger.warning("%s", _errors.NOTHING_TO_READ)
            return Spent(conflict)
        if (_is_gone(read) or self._conflicts) and not job_in(read):
            return conflict
        return self._as_answer(read, conflict)

    async def _after_failure(self, reply: Reply, job_id: str) -> Result | Spent:
        if job_id == self._refunded_job_id:
            return Spent(reply)
        if not (reply.replayed and self._may_be_spent):
            return reply
        read = await self._read(job_id, attempts=1)  # a submit's reply never shows a refund
        return self._as_answer(read) if job_in(read) else reply

    # When a key may be replaced

    @property
    def _may_be_spent(self) -> bool:
        """Only by an earlier call: this call's own failure is for its caller to hear."""
        if self._claim.sends_callers_key:
            return False
        # With no record of it here, a name's key may still have been used on another machine. That
        # shows only in the answer to our first attempt, since a later one may echo our own.
        call = self._call
        is_first_answer = call.attempts <= self._earlier_attempts + 1 and not call.outcome_unknown
        return self._inherited or (self._claim.is_named and is_first_answer)

    def _is_spent_by(self, job: JobView) -> bool:
        claim = self._claim
        return self._may_be_spent and is_worth_replacing(
            job,
            named=claim.is_named,
            from_earlier_run=isinstance(claim, NumberedClaim) and claim.is_first_use,
            request_differs=self._differs_from(job),
        )

    def _differs_from(self, job: JobView) -> bool:
        """A new link to the same input counts here, for the old link may be why the job failed."""
        links = (*self._submission.files.hashes, *self._submission.signed_links)
        links_then = str(job.raw.get("input")) if links else ""
        return not self._is_ours or any(link not in links_then for link in links)


def is_worth_replacing(
    job: JobView, *, named: bool, from_earlier_run: bool, request_differs: bool
) -> bool:
    """Whether a new job should be bought in the place of this one."""
    if not job.refunded:
        return False
    if not job.failed:
        return job.status == "canceled" and from_earlier_run
    if job.action in WORTH_A_RETRY:
        return True
    # A name keeps its key after any failure, so it must move on if the cause may have gone.
    return named and (request_differs or remedy(job.error) in FIXED_ON_THE_ACCOUNT)


def _is_gone(read: Result) -> bool:
    """Only on Sume's own word: a gateway's 404 says nothing about the job."""
    return isinstance(read, Reply) and read.not_found
