"""Getting the answer for a claimed key, without buying its job twice.

Sume may forget a key, ignore it on some routes, tie it to a credential, or run a failed job again
when it sees the key. So a key is sent only when nothing better can be done:

1. If its job is known, the job is read. The key follows only if that job is gone, or refunded.
2. If it may have a job that we never heard of, and Sume may not recognise it, the job is looked for
   in the account's list.
3. Otherwise it is sent, and Sume's answer may in turn name a job to read.

A key is *spent* if it has cost nothing and can only ever bring back the same failure or 402, or if
it can only ever bring back a 409 that names a job which is gone. The submit then goes on with
another.
"""

from typing import Any, NamedTuple

from .._errors import explain
from .._keys import lifecycle
from .._keys.entries import Claim, Lookup, Report
from .._keys.identity import Fingerprint, Submission, first_use_note
from .._keys.lifecycle import Cause, Event
from .._log import logger
from .._sume import synthetic_replies
from .._sume.advice import MENDED_ON_THE_ACCOUNT, WORTH_A_RETRY, remedy
from .._sume.replies import JobView, Lost, Reply, Result
from .._sume.routes import Route, list_page
from .call import Call, job_in

SURE_KEY_LIFETIME = 600.0  # seconds, as are the next two; for which Sume is trusted to keep a key
CLOCK_MARGIN = 300.0  # by which its clock and ours may differ
SECOND_LOOK = 2.0  # between two reads of a job that has timed out
MOST_LISTED = 5000  # jobs that are searched for a key

_NOTHING_TO_READ = (
    "An earlier submit paid for this request, but Sume has no job to read for it, so it is bought"
    ' again. If this route answers with its result, add mode: "async" to the request.'
)


class Spent(NamedTuple):
    answer: Result  # what the key brings back


class Recovery:
    def __init__(
        self, call: Call, what: Submission, claim: Claim, *, renewed: bool, new_take: bool
    ) -> None:
        """`renewed`: this call has already replaced a spent key.

        `new_take`: it is inside `replay`, and any job that its key has is from an earlier run.
        """
        assert claim.record
        self.learned: dict[str, Any] = {}  # of the key's job; however the call ends, it is written
        self._call = call
        self._what = what
        self._claim = claim
        self._renewed = renewed
        self._new_take = new_take
        self._key = claim.record.key
        self._created = claim.record.created
        self._inherited = lifecycle.was_sent(claim.previous_state)
        self._unanswered = lifecycle.was_unanswered(claim.previous_state)
        # Who has sent the key before this call, and with which requests.
        earlier = claim.previous.fingerprint if claim.previous and self._inherited else ""
        self._earlier = Fingerprint.parse(earlier)
        self._job_id = claim.record.job_id
        self._changed = not self._made_it(self._earlier.request)  # another request made that job
        self._searched = False
        self._refunded_job_id: str | None = None  # for which the key went again

    async def send_or_recover(self) -> Result | Spent:
        await self._search_if_in_doubt()
        while True:
            if self._job_id:
                answer = await self._recover(self._job_id)
                if answer:
                    return answer
                await self._forget_job()
            used = self._inherited or self._claim.by_name
            result = await self._call.send_key(
                self._key, used=used, still_needed=self._search_if_in_doubt
            )
            if result:
                return await self._judge(result)

    # A job that is known

    async def _recover(self, job_id: str) -> Result | Spent | None:
        """The answer that a read of the job gives, or None if the key should be sent."""
        read = await self._confirmed(await self._read(job_id))
        job = job_in(read)
        if _is_gone(read):
            return None
        if job and job.failed and job.refunded and self._what.callers_key:
            return None
        if job and job.failed and self._is_worth_replacing(job) and not self._differs_from(job):
            self._refunded_job_id = job_id  # Sume asks for the same key, and may run it again
            return None
        return self._answer(read)

    async def _forget_job(self) -> None:
        """The key may now buy another job. A rerun must not take the old one for its last."""
        self._created = self._call.clock.now()
        self._job_id, self._earlier, self._unanswered = None, Fingerprint.parse(""), False
        self.learned.clear()
        facts = {
            "job_id": None,
            "request_id": None,
            "created": self._created,
            "fingerprint": str(self._what.fingerprint),
            "trace": self._call.trace.reference,
        }
        report = Report(Cause(Event.RESENDING, self._claim.caller, facts), claim=self._claim)
        await self._call.patience.commit(self._call.writer, report)

    async def _read(self, job_id: str) -> Result:
        return await self._call.read_job(job_id, attempts=self._call.settings.max_attempts)

    async def _confirmed(self, read: Result) -> Result:
        """A timeout is not proof that the work was lost, so it is read again before we act."""
        job, patience = job_in(read), self._call.patience
        if not (job and job.id and job.action == "poll_first" and self._is_worth_replacing(job)):
            return read
        if patience.left:
            pause = min(SECOND_LOOK, patience.left)
            await patience.traced_sleep(self._call.trace, "confirm_failure", pause)
        return await self._read(job.id)

    def _answer(self, read: Result, conflict: Reply | None = None) -> Result | Spent:
        """What Sume would answer to the key, given a read of its job."""
        if isinstance(read, Lost) or (read.status >= 400 and read.status != 404):
            return read
        job = read.job
        if job is None:  # a 404 too, which a submit's caller would take for a wrong path
            return synthetic_replies.unreadable_job()
        if self._conflicts:
            answer = conflict or synthetic_replies.conflict(job.id)
        else:
            answer = synthetic_replies.replay(read, self._call.target.root, self._call.target.path)
        if self._is_worth_replacing(job):
            return Spent(answer)
        if self._changed and not self._conflicts and self._what.name:
            logger.warning("%s", explain.another_bodys_job(self._what.name.shown, job.id))
        return answer

    @property
    def _conflicts(self) -> bool:
        """Whether the key's job must be withheld from this request."""
        name, request = self._what.name, self._what.fingerprint.request
        if name and name.served.get(self._call.target.path, request) != request:
            return True  # two requests in one block are two jobs, whatever `any_body` says
        return self._changed and not (name and name.any_body)

    # A job that may exist

    async def _search_if_in_doubt(self) -> bool:
        """Gives False if the search finds the key's job, so that the key must not be sent."""
        may_have_job = self._unanswered or self._call.unsure
        if self._job_id or self._searched or not may_have_job or self._sume_knows_the_key():
            return True
        self._searched = True
        job_id = await self._search_list()
        if job_id is None or not (await self._is_keys_first_request()):
            return True
        makers = self._earlier | self._what.fingerprint if self._call.unsure else self._earlier
        self._learn_of(job_id, makers.request)
        return False

    def _sume_knows_the_key(self) -> bool:
        target = self._call.target
        recent = self._call.clock.now() < self._created + SURE_KEY_LIFETIME
        same_credential = not self._unanswered or self._earlier.credential == target.credential
        return target.route.repeatable and recent and same_credential

    async def _search_list(self) -> str | None:
        """The id of the newest job with our key. None too if the list cannot be had."""
        call, cursor, seen = self._call, None, 0
        while True:
            path, attempts = list_page(cursor), call.settings.max_attempts
            page = await call.read(Route("list", True), path, attempts)
            jobs = page.listed_jobs if isinstance(page, Reply) else []
            for job in jobs:
                if job.raw.get("idempotency_key") == self._key:
                    return job.id
            if isinstance(page, Lost) or not (jobs and page.next_cursor):
                return None
            cursor, seen, oldest = page.next_cursor, seen + len(jobs), jobs[-1].created
            far_enough = oldest is not None and oldest < self._created - CLOCK_MARGIN
            if far_enough or seen >= MOST_LISTED or not call.patience.left:
                return None

    async def _is_keys_first_request(self) -> bool:
        """A caller may have sent its own key with another body, whose job this would then be."""
        if not self._what.callers_key:
            return True
        note_id = first_use_note(self._key, self._what.fingerprint)
        lookup = await self._call.patience.ask(self._call.writer, Lookup([note_id]))
        note = lookup.notes.get(note_id)
        return note is not None and note.key == self._what.fingerprint.request

    def _learn_of(self, job_id: str, maker: str) -> None:
        """`maker` is the request that made it, if we can tell. Only an operation leaves doubt."""
        fingerprint = self._what.fingerprint
        if self._what.name and not self._what.name.from_replay:
            fingerprint = fingerprint._replace(request=maker)
        self._job_id = job_id
        self._changed = not self._made_it(fingerprint.request)
        self.learned.update(job_id=job_id, fingerprint=str(fingerprint))

    def _made_it(self, maker: str) -> bool:
        return self._what.whole and maker == self._what.fingerprint.request

    # Sume's answer to the key

    async def _judge(self, result: Result) -> Result | Spent:
        if isinstance(result, Lost):
            return result
        job = result.job
        if job and job.id:
            self._learn_of(job.id, self._what.fingerprint.request)
            self._changed = False  # on Sume's own word
        if self._what.callers_key:
            return result
        if result.out_of_funds:
            remembered = self._inherited and not self._call.unsure and self._may_be_spent
            return Spent(result) if remembered else result
        if result.conflict and result.named_job_id:
            return await self._after_conflict(result, result.named_job_id)
        if job and job.id and job.status in ("failed", "canceled"):
            return await self._after_failure(result, job.id)
        return result

    async def _after_conflict(self, conflict: Reply, job_id: str) -> Result | Spent:
        """Bytes may differ between two sends of one request, as a link or the order of keys can.

        So a conflict does not show that this request did not make the job.
        """
        what = self._what
        if not (what.name or self._inherited or self._call.unsure):
            return conflict
        self._learn_of(job_id, self._earlier.request)
        read = await self._confirmed(await self._read(job_id))
        if _is_gone(read) and self._may_buy_again:
            logger.warning("%s", _NOTHING_TO_READ)
            return Spent(conflict)
        stands = _is_gone(read) or self._conflicts
        if stands and not job_in(read):
            return conflict
        return self._answer(read, conflict)

    async def _after_failure(self, reply: Reply, job_id: str) -> Result | Spent:
        if job_id == self._refunded_job_id:
            return Spent(reply)
        if not (reply.replayed and self._may_be_spent):
            return reply
        read = await self._call.read_job(job_id)  # a submit's reply never shows a refund
        if not job_in(read):
            return reply
        return self._answer(await self._confirmed(read))

    # When a key may be replaced

    @property
    def _may_be_spent(self) -> bool:
        """Only by an earlier call: this call's own failure is for its caller to hear."""
        if self._what.name is None:
            return self._inherited and not self._what.callers_key
        # With no record of it here, a name's key may still have been used on another machine.
        return not self._renewed and (self._inherited or not self._call.unsure)

    @property
    def _may_buy_again(self) -> bool:
        """Of a result that nobody can have. An operation never does: one name, one job."""
        name = self._what.name
        return self._may_be_spent and not self._conflicts and (name is None or name.from_replay)

    def _is_worth_replacing(self, job: JobView) -> bool:
        if not (job.refunded and self._may_be_spent):
            return False
        if not job.failed:
            return job.status == "canceled" and self._new_take
        if job.action in WORTH_A_RETRY:
            return True
        # A name keeps its key after any failure, so it must move on if the cause may have gone.
        mended = self._differs_from(job) or remedy(job.error) in MENDED_ON_THE_ACCOUNT
        return mended and self._what.name is not None

    def _differs_from(self, job: JobView) -> bool:
        """A new link to the same bytes counts here, for the old link may be why the job failed."""
        links_then = str(job.raw.get("input"))
        return self._changed or any(link not in links_then for link in self._what.uploads)


def _is_gone(read: Result) -> bool:
    """Only on Sume's own word: a gateway's 404 says nothing about the job."""
    return isinstance(read, Reply) and read.not_found
