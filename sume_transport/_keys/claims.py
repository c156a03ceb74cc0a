"""Which key a submit gets. There is one class for each way of knowing a submit.

    The submit has            Its key is
    an operation              the name's, which every call with that name takes in turn
    a step                    that of the step, the request and its number in this entry
    neither, inside `replay`  that of the replay, the request and its number in this run
    a key of the caller's     that key
    none of these             an identical request's open one, or else a new random one

A class only finds the record. `Claim` then takes it by the table in `lifecycle`, and tells the
table what becomes of it. All methods that take a `Transaction` run on the writer's thread.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from .. import _errors
from .._errors import JournalError
from .._redaction.text import printable
from ..journals._store import AliasRecord, KeyRecord, Record, State
from . import identity, lifecycle
from .identity import Fingerprint, Submission
from .lifecycle import Cause, Event
from .names import DAY, OPERATION_LIFETIME, REPLAY_LIFETIME, Operation
from .runs import Run
from .takes import Count, Drawn, Take, Wish
from .writer import Query, Refusal, Transaction

MOST_SPELLED = 6  # parts of an operation's name, up to which every way to nest it is looked for
RENEW_AFTER = 3600.0  # seconds, after which using an alias or a finished key writes it again
PAGE = 16  # takes that are read at once, until a whole page has none


class Claimant(NamedTuple):
    """A submit, as far as a claim needs to know it."""

    submission: Submission
    path: str  # as it was sent; the draft has it as it may be shown
    draft: KeyRecord  # a new random key, with this submit's facts and its `recovery_window`
    resumes: bool
    dry: bool  # it is in a dry run
    thread: str
    replaced_key: str | None = None  # a key of the caller's that is not sent
    continues: "Claim | None" = None  # an earlier claim of the same call, such as before a 401


class Claim(ABC):
    """One submit's hold on a key. `key` stays None while another call is sending it."""

    is_named = False

    def __init__(self, claimant: Claimant) -> None:
        self.claimant = claimant
        self.submission = claimant.submission
        self.caller = claimant.draft.caller
        self.key: KeyRecord | None = None
        self.previous: KeyRecord | None = None  # what the claim replaced
        self.previous_state: State | None = None
        self.passed_over: KeyRecord | None = None  # an identical request's key that it may not have
        self.only_reads = False  # the key is left as it is, since its job is only to be read
        self.must_write = False  # which rules that out, the next time that the claim is taken
        self.count: Count | None = None
        self.drawn: Drawn | None = None  # its number in `count`
        self._window = round(claimant.draft.expires - claimant.draft.updated, 3)
        self._replaced_key_id = claimant.replaced_key and identity.replaced_key_id(
            claimant.replaced_key, claimant.submission.literal_fingerprint
        )

    @abstractmethod
    def query(self) -> Query: ...

    @abstractmethod
    def _find(self, tx: Transaction, held: KeyRecord | None) -> KeyRecord | None:
        """The stored record that is this submit's, or else a new one. None to ask again later.

        `held` is what an earlier run of this claim took, if the writer is running it again.
        """

    def _facts(self) -> dict[str, Any]:
        """What the record is to say of this submit, beyond the draft's own facts."""
        return {}

    @property
    def sends_callers_key(self) -> bool:
        """Such a key is never replaced."""
        return False

    @property
    def inherited(self) -> bool:
        """Whether an earlier call may have sent the key to Sume."""
        return self.previous_state not in (None, "unused")

    def take(self, tx: Transaction) -> bool:
        """Returns False if another call has the key to itself just now."""
        held = self.key and tx.get(self.key.id, KeyRecord)
        if not (held and held.caller == self.caller and held.state in lifecycle.IN_A_CALL):
            held = None
        found = self._find(tx, held)
        if held and found and held.id == found.id:
            return True
        if held:
            self.release(tx)
        self.key = self.previous = self.previous_state = None
        owners = tx.owners
        row = found and lifecycle.row_for(found, self._cause(Event.CLAIMED), owners)
        if not (found and row):
            return False
        if found.revision:
            self.previous, self.previous_state = found, lifecycle.state_of(found, owners)
        facts = {**self._facts(), "stands_for": self._replaced_key_id or ""}
        self.only_reads = not self.must_write and _is_settled(found, facts, tx.now)
        if self.only_reads:
            self.key = found
            return True
        facts = {**_claimed_facts(found, self.claimant.draft), **facts}
        self.key = tx.put(lifecycle.moved(found, row.to, self.caller, owners.me, tx.now, facts))
        self._bind_replaced_key(tx, self.key)
        return True

    def report_number(self, event: Event, job_id: str | None) -> None:
        """Apply what has happened to the submit to its number."""
        if self.count and self.drawn:
            self.count.report(self.drawn, self._cause(event), job_id)

    def release(self, tx: Transaction) -> None:
        self.report(tx, Event.REFUSED, {})

    def resend(self, tx: Transaction, facts: dict[str, Any]) -> None:
        """The key is about to buy a job, whatever it had before."""
        draft = self.claimant.draft
        anew = {"job_id": None, "request_id": None, "created": tx.now, "trace": draft.trace}
        facts = {**anew, "fingerprint": draft.fingerprint, **facts}
        self.key = self.report(tx, Event.RESENDING, facts) or self.key

    def report(self, tx: Transaction, event: Event, facts: dict[str, Any]) -> KeyRecord | None:
        """Apply what has happened to the submit to its key."""
        key = None if self.only_reads else self.key and tx.get(self.key.id, KeyRecord)
        row = key and lifecycle.row_for(key, self._cause(event), tx.owners)
        if not (key and row):
            return None
        if row.undoes_claim and self.previous and (self.inherited or row.to == "unused"):
            # This call has bought nothing, so the record goes back. A name keeps its new expiry.
            renewed = {"updated": key.updated, "expires": key.expires} if key.name else {}
            return tx.put(self.previous.replace(**renewed))
        return tx.put(lifecycle.moved(key, row.to, self.caller, tx.owners.me, tx.now, facts))

    def _cause(self, event: Event) -> Cause:
        took_back = self.key is not None and self.key.state == "resuming"
        return Cause(event, self.caller, by_name=True, took_back=took_back)

    def _stored(self, tx: Transaction, record_id: str) -> KeyRecord | None:
        """The key with this id, or the one that an alias with this id leads to."""
        alias = tx.get(record_id, AliasRecord)
        record_id = alias.target if alias else record_id
        key = tx.get(record_id, KeyRecord)
        if corruption := tx.corruption(record_id):
            advice = "It is this name's, so its job is unknown: use a new name."
            raise Refusal(JournalError(f"{corruption} {advice}"))
        return key

    def _bind_replaced_key(self, tx: Transaction, key: KeyRecord) -> None:
        """One key of the caller's is one job, even if it is later sent with no name around it."""
        if alias_id := self._replaced_key_id:
            point_alias(tx, alias_id, key.id, self._window)


def bound_key(tx: Transaction, alias_id: str | None) -> KeyRecord | None:
    """The key that was sent in place of a caller's, unless another submit has since taken it."""
    alias = tx.get(alias_id, AliasRecord) if alias_id else None
    key = tx.get(alias.target, KeyRecord) if alias else None
    is_still_its = key and (key.source == "operation" or key.stands_for in (None, alias_id))
    return key if is_still_its else None


def point_alias(tx: Transaction, alias_id: str, target: str, lifetime: float) -> None:
    """Make the alias, or renew it."""
    alias = tx.get(alias_id, AliasRecord)
    if not (alias and alias.target == target and alias.updated > tx.now - RENEW_AFTER):
        tx.put(AliasRecord.new(alias_id, tx.now, lifetime + RENEW_AFTER, target=target))


def renew(tx: Transaction, records: Iterable[Record]) -> None:
    """Keep a replay's records for a year from now. Once a day is often enough to write that."""
    for record in records:
        if record.updated < tx.now - DAY:
            tx.put(record.replace(updated=tx.now, expires=tx.now + REPLAY_LIFETIME))


def next_key(key: KeyRecord, generation: int) -> dict[str, Any]:
    """The facts that replace a key which can only bring back the same answer."""
    # A name's key may have another stem than its record's id, and must keep it.
    stem = identity.stem_of(key.key) if key.name else key.id
    facts = {"key": identity.numbered_key(stem, generation), "generation": generation}
    source = key.source if key.name else "random"
    return {**facts, "source": source, "job_id": None, "request_id": None}


def _is_settled(key: KeyRecord, facts: dict[str, Any], now: float) -> bool:
    """Whether a name's job has ended, and its record would gain nothing by being written again.

    That is so for most of a rerun, which then writes nothing and locks nobody out.
    """
    has_ended = key.name is not None and key.state == "closed" and key.job_id is not None
    is_current = all(getattr(key, name) == value for name, value in facts.items())
    return has_ended and is_current and key.updated > now - RENEW_AFTER


def _claimed_facts(key: KeyRecord, draft: KeyRecord) -> dict[str, Any]:
    """A claim brings the facts of its own request. Those of the key's past outrank them."""
    lifetime = draft.expires - draft.updated
    if key.name:
        lifetime = max(lifetime, key.expires - key.updated)
    facts: dict[str, Any] = {"machine": draft.machine, "expires": draft.updated + lifetime}
    if key.state == "unused":
        return facts | {name: getattr(draft, name) for name in ("fingerprint", "trace", "created")}
    if key.name and key.job_id:  # the job belongs to the request that made it
        return facts
    fingerprint = Fingerprint.parse(draft.fingerprint)
    if key.name:
        senders = Fingerprint.parse(key.fingerprint)
        if senders.credential != fingerprint.credential and key.state != "refused":
            facts["contested"] = tuple(dict.fromkeys([*key.contested, key.key]))
        fingerprint |= senders
    return facts | {"fingerprint": str(fingerprint), "trace": draft.trace}


# Submits with no name


class UnnamedClaim(Claim):
    """`fresh`: it wants a new job, whatever others have left."""

    def __init__(self, claimant: Claimant, *, fresh: bool = False) -> None:
        super().__init__(claimant)
        self._labels = lifecycle.labels(claimant.draft.fingerprint)
        self._fresh = fresh

    def query(self) -> Query:
        earlier = self.claimant.continues
        ids = [
            self.claimant.draft.id,
            self._replaced_key_id,
            earlier.key.id if earlier and earlier.key else None,
        ]
        labels = () if self._fresh else self._labels[:3]
        return Query(list(filter(None, ids)), labels=[(label, self._window) for label in labels])

    def _find(self, tx: Transaction, held: KeyRecord | None) -> KeyRecord | None:
        bound = bound_key(tx, self._replaced_key_id)
        return bound or held or self._continued(tx) or self._orphan(tx) or self.claimant.draft

    def _continued(self, tx: Transaction) -> KeyRecord | None:
        earlier = self.claimant.continues
        key = tx.get(earlier.key.id, KeyRecord) if earlier and earlier.key else None
        return key if key and key.caller == self.caller else None

    def _wanted_labels(self) -> tuple[str, ...]:
        labels = self._labels
        return labels[:3] if self.claimant.resumes else (labels.open, labels.failed)

    def _orphan(self, tx: Transaction) -> KeyRecord | None:
        """An identical request's key that this submit may have: the oldest, and failures last."""
        labels, resumes, wanted = self._labels, self.claimant.resumes, self._wanted_labels()
        others = (it for it in (labels.left, labels.keyed, labels.open) if it not in wanted)
        self.passed_over = next(self._orphans(tx, *others), None)
        cause = Cause(Event.CLAIMED, self.caller, resumes=resumes)
        keys = sorted(self._orphans(tx, *wanted), key=lambda it: (it.state == "failed", it.created))
        return next((key for key in keys if lifecycle.row_for(key, cause, tx.owners)), None)

    def _orphans(self, tx: Transaction, *labels: str) -> Iterator[KeyRecord]:
        return itertools.chain.from_iterable(tx.orphans(label, self._window) for label in labels)


class CallersKeyClaim(UnnamedClaim):
    """The key is sent, and it decides. A bare UUID may yet resume an identical request's job."""

    def __init__(self, claimant: Claimant, key: str, *, is_uuid: bool) -> None:
        fingerprint = claimant.submission.fingerprint
        draft = claimant.draft.replace(
            id=identity.callers_key_id(key, fingerprint),
            key=key,
            source="callers_uuid" if is_uuid else "callers_key",
        )
        # Only a UUID can have given way before, and so have an alias.
        resumes, replaced = claimant.resumes and is_uuid, key if is_uuid else None
        super().__init__(claimant._replace(draft=draft, resumes=resumes, replaced_key=replaced))
        self.first_request_id = identity.first_request_id(key, fingerprint)

    @property
    def sends_callers_key(self) -> bool:
        return self.key is None or self.key.key == self.claimant.draft.key

    def _wanted_labels(self) -> tuple[str, ...]:
        return super()._wanted_labels() if self.claimant.resumes else ()

    def query(self) -> Query:
        ids = [*super().query().ids, self.first_request_id]
        return Query(ids, labels=[(label, self._window) for label in self._labels])

    def _find(self, tx: Transaction, held: KeyRecord | None) -> KeyRecord | None:
        if not tx.get(self.first_request_id, AliasRecord):
            request = self.submission.fingerprint.request
            point_alias(tx, self.first_request_id, request, self._window)
        own = self._stored(tx, self.claimant.draft.id)
        if own and own.state not in ("unused", "refused"):
            return own
        found = super()._find(tx, held)
        return (own or found) if found is self.claimant.draft else found

    def _continued(self, tx: Transaction) -> KeyRecord | None:
        return None  # the key itself says which record it is

    def _bind_replaced_key(self, tx: Transaction, key: KeyRecord) -> None:
        if key.id != self.claimant.draft.id:
            super()._bind_replaced_key(tx, key)


# Submits with a name


class NamedClaim(Claim):
    """Its key is derived from its name, so that a machine with no journal derives the same one."""

    is_named = True

    def __init__(self, claimant: Claimant, name: str) -> None:
        super().__init__(claimant)
        self.name = name
        self._account = 0
        self._others_record: KeyRecord | None = None  # the last that proved another account's
        self._own_key: str | None = None  # what this account may have sent under that record

    def for_another_account(self, own_key: str | None) -> None:
        """The record is another account's, so look at the name's next one from now on."""
        self._account += 1
        self._others_record, self._own_key = self.previous, own_key

    def _go_to_own_account(self, tx: Transaction, record_id: str) -> None:
        """Start from a later record of the name, if this very credential has made one."""
        credential = self.submission.fingerprint.credential
        for number in () if self._account else itertools.count(1):
            key = self._stored(tx, f"{record_id}.{number}")
            if key is None:
                return
            if Fingerprint.parse(key.fingerprint).credential == credential:
                self._account = number
                return

    def _for_account(self, record_id: str) -> str:
        return f"{record_id}.{self._account}" if self._account else record_id

    def _new(
        self, tx: Transaction, record_id: str, stem: str, lifetime: float, **facts: Any
    ) -> KeyRecord:
        draft = self.claimant.draft
        key = draft.replace(
            id=self._for_account(record_id),
            key=identity.numbered_key(stem, 0),
            name=printable(self.name),
            expires=draft.updated + max(lifetime, self._window),
            **facts,
        )
        if self._others_record is None:
            return key
        # This account may have sent the name's key, with any request, before the other account took
        # its record. The new record is stored as unanswered, so that later calls look for that job.
        if own_key := self._own_key:
            generation = identity.generation_of(own_key, identity.stem_of(own_key))
            key = key.replace(key=own_key, generation=generation)
        senders, created = identity.UNKNOWN_SENDERS, self._others_record.created
        return tx.put(key.replace(state="unanswered", fingerprint=senders, created=created))


class OperationClaim(NamedClaim):
    """A name is a path, however its blocks were nested.

    The key comes from the name as it is spelled, as it always has. The record's id comes from the
    whole path, so that all spellings meet there. Format 1 has records under other spellings too.
    """

    def __init__(self, claimant: Claimant, operation: Operation) -> None:
        super().__init__(claimant, "/".join(operation.parts))
        self.operation = operation
        origin, path = claimant.draft.origin, claimant.path
        spellings = dict.fromkeys([operation.parts, *_spellings(self.name)])
        self._ids = [identity.operation_id(origin, path, parts) for parts in spellings]
        self._whole_path_id = identity.operation_id(origin, path, (self.name,))

    def query(self) -> Query:
        return Query([*map(self._for_account, self._ids), f"{self._whole_path_id}.1"])

    def _find(self, tx: Transaction, held: KeyRecord | None) -> KeyRecord | None:
        self._go_to_own_account(tx, self._whole_path_id)
        for record_id in self._ids:
            if key := self._stored(tx, self._for_account(record_id)):
                return key
        return self._new(
            tx, self._whole_path_id, self._ids[0], OPERATION_LIFETIME, source="operation"
        )


def _spellings(name: str) -> Iterator[tuple[str, ...]]:
    """The ways to write a path as nested blocks, beginning with a single one."""
    first, *rest = name.split("/")
    if len(rest) >= MOST_SPELLED:
        yield from ((name,), (first, *rest))
        return
    for nests in itertools.product((False, True), repeat=len(rest)):
        parts = [first]
        for nested, part in zip(nests, rest, strict=True):
            parts[-1:] = [parts[-1], part] if nested else [f"{parts[-1]}/{part}"]
        yield tuple(parts)


class NumberedClaim(NamedClaim):
    """What a take and a step share: the id of each holds the request, and a number."""

    @property
    def is_first_use(self) -> bool:
        """Whether any job that its key has comes from an earlier run, or entry of the step."""
        return self.drawn.is_first_use if self.drawn else self.claimant.continues is None

    def _draw(self, count: Count, *, has_files: bool) -> Drawn | Take | None:
        claimant, submission = self.claimant, self.submission
        earlier = claimant.continues
        wish = Wish(
            submission.fingerprint.request,
            submission.files if has_files else identity.Files({}),
            self.caller,
            claimant.resumes,
            claimant.thread,
            claimant.replaced_key,
            earlier.drawn.take.number if earlier and earlier.drawn else None,
        )
        return count.draw(wish)

    def _drawn_or_refused(self, drawn: Drawn | Take | None) -> Drawn | None:
        if isinstance(drawn, Take):
            raise Refusal(_errors.retry_or_take(drawn.job_id))
        return drawn

    def _with_inputs(self, tx: Transaction, record_id: str, literal_id: str) -> KeyRecord | None:
        """The key under an id, or the one that was made before its inputs' ETags were known.

        The first version of the inputs that is seen adopts that one, and later versions do not.
        """
        record_id, literal_id = self._for_account(record_id), self._for_account(literal_id)
        key = self._stored(tx, record_id)
        if key is None and literal_id != record_id:
            key = self._stored(tx, literal_id)
            if key and key.inputs not in (None, self.submission.fingerprint.request):
                return None
        return key

    def _facts(self) -> dict[str, Any]:
        request, files = self.submission.fingerprint.request, self.submission.files
        facts: dict[str, Any] = {"name": printable(self.name), "files": files.names}
        return facts | {"inputs": request} if request != self.submission.literal_request else facts

    def _lead_to(self, tx: Transaction, key: KeyRecord, *record_ids: str) -> None:
        """Let these ids find the key, so that its latest job is found with or without an ETag."""
        for alias_id in {self._for_account(each) for each in record_ids} - {key.id}:
            if not tx.get(alias_id, KeyRecord):
                point_alias(tx, alias_id, key.id, REPLAY_LIFETIME)

    def _take_id(self, run: Run, request: str, number: int) -> str:
        origin, path = self.claimant.draft.origin, self.claimant.path
        return identity.take_id(origin, path, run.name, request, number)

    def _stored_take(self, tx: Transaction, run: Run, number: int) -> KeyRecord | None:
        request, literal = self.submission.fingerprint.request, self.submission.literal_request
        return self._with_inputs(
            tx, self._take_id(run, request, number), self._take_id(run, literal, number)
        )

    def _draw_take(self, tx: Transaction, run: Run) -> Drawn | Take | None:
        """The run's next number for this request, past any take that a step has adopted."""
        request = self.submission.fingerprint.request
        if self.submission.files.hashes and not run.count.knows(request):
            run.count.learn(request, self._earlier_takes(tx, run))
        while isinstance(drawn := self._draw(run.count, has_files=True), Drawn):
            try:
                key = self._stored_take(tx, run, drawn.take.number)
            except BaseException:
                run.count.put_back(drawn)  # the claim does not have it yet, so cannot free it
                raise
            if key is None or key.adopted_by is None:
                break
            run.count.retire(drawn, key.adopted_by)
        return drawn

    def _earlier_takes(self, tx: Transaction, run: Run) -> list[KeyRecord]:
        """All of this request's takes. They are renewed together, so that none expires alone."""
        keys: list[KeyRecord] = []
        for first in itertools.count(0, PAGE):
            if not tx.has_any([self._for_account(each) for each in self._page(run, first)]):
                break
            page = (self._stored_take(tx, run, number) for number in range(first, first + PAGE))
            keys += filter(None, page)
        renew(tx, keys)
        return keys

    def _first_page(self, run: Run) -> list[str]:
        """Takes with no files are used in order, so the first shows whether there are any."""
        return self._page(run, 0, PAGE if self.submission.files.hashes else 1)

    def _page(self, run: Run, first: int, size: int = PAGE) -> list[str]:
        requests = dict.fromkeys(
            [self.submission.fingerprint.request, self.submission.literal_request]
        )
        numbers = range(first, first + size)
        return [self._take_id(run, request, number) for request in requests for number in numbers]


class TakeClaim(NumberedClaim):
    def __init__(self, claimant: Claimant, run: Run) -> None:
        super().__init__(claimant, run.name)
        self.count, self._run = run.count, run

    def query(self) -> Query:
        page = self._first_page(self._run)
        return Query([*page, f"{page[0]}.1"])

    def _find(self, tx: Transaction, held: KeyRecord | None) -> KeyRecord | None:
        run = self._run
        self.drawn = self.drawn or self._drawn_or_refused(self._draw_take(tx, run))
        if self.drawn is None:
            return None
        number = self.drawn.take.number
        self.name = f"{run.name}/take {number + 1}"
        record_id = self._take_id(run, self.submission.fingerprint.request, number)
        self._go_to_own_account(tx, record_id)
        key = self._stored_take(tx, run, number)
        key = key or self._new(
            tx, record_id, record_id, REPLAY_LIFETIME, source="take", take=number
        )
        literal_id = self._take_id(run, self.submission.literal_request, number)
        self._lead_to(tx, key, record_id, literal_id)
        return key

    def _facts(self) -> dict[str, Any]:
        assert self.drawn
        take = self.drawn.take
        digests = {
            "files_digest": take.files_digest,
            "former_files_digest": take.former_files_digest,
        }
        return super()._facts() | digests


class StepClaim(NumberedClaim):
    """`count` is None for `step=` on one request, which is always the first of its entry."""

    def __init__(self, claimant: Claimant, name: str, count: Count | None, run: Run | None) -> None:
        super().__init__(claimant, name)
        self.count, self._run = count, run

    def query(self) -> Query:
        return Query([*self._ids(0), f"{self._ids(0)[0]}.1"])

    def _find(self, tx: Transaction, held: KeyRecord | None) -> KeyRecord | None:
        if self.count:
            self.drawn = self.drawn or self._drawn_or_refused(
                self._draw(self.count, has_files=False)
            )
            if self.drawn is None:
                return None
        record_id, literal_id = self._ids(self.drawn.take.number if self.drawn else 0)
        self._go_to_own_account(tx, record_id)
        own_id = self._for_account(record_id)
        key = self._with_inputs(tx, record_id, literal_id)
        if key and key.name != printable(self.name):
            key = None  # the alias was written, and the adoption that went with it lost a race
        if key is None and self._run:
            key = self._adopt(tx, self._run, own_id)
        key = key or self._new(tx, record_id, record_id, REPLAY_LIFETIME, source="step")
        self._lead_to(tx, key, record_id, literal_id)
        return key

    def _adopt(self, tx: Transaction, run: Run, own_id: str) -> KeyRecord | None:
        """The take that this request would have got with no step, if that take exists."""
        request, takes = self.submission.fingerprint.request, self._earlier_takes(tx, run)
        numbers = [key.take or 0 for key in takes if key.adopted_by in (None, own_id)]
        if not numbers:
            return None
        if self.submission.files.hashes:
            run.count.learn(request, takes)
        number = run.count.adopt(request, self.submission.files, numbers, own_id)
        key = None if number is None else self._stored_take(tx, run, number)
        if key is None or key.adopted_by not in (None, own_id):
            return None
        self.must_write = True  # its job's record must be given the step's name too
        return tx.put(key.replace(adopted_by=own_id, source="step", name=printable(self.name)))

    def _ids(self, number: int) -> tuple[str, str]:
        """Of the step's record, and of the one that it would have if no ETag were known."""
        origin, path = self.claimant.draft.origin, self.claimant.path
        request, literal = self.submission.fingerprint.request, self.submission.literal_request
        return (
            identity.step_id(origin, path, self.name, request, number),
            identity.step_id(origin, path, self.name, literal, number),
        )
