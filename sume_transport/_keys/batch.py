"""Applying a batch of entries to a journal: read once, decide in memory, write once.

No lock is held in between. Each write names the revision that it replaces, and an entry that loses
a race with another process is simply run again.
"""

import itertools
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from ..journals import BatchJournal, CorruptRecord, Found, Orphans, Record
from . import lifecycle
from .entries import Claim, Entry, Listing, Lookup, Note, Report, Series, Waiting
from .identity import Fingerprint
from .lifecycle import Cause, Event, Owners

PAGE = 16  # notes of a series that are read at once

_CLAIMED_FIELDS = ("fingerprint", "machine", "created", "expires", "trace")

# A note is a closed record, so that any store can hold it and no claim can take it.
_NOTE = Record(
    id="",
    key="",
    state="closed",
    fingerprint="",
    origin="",
    route="",
    machine="",
    created=0,
    updated=0,
    expires=0,
)


@dataclass(slots=True)
class Author:
    """What a writer carries from one batch to the next."""

    name: str  # stands for the caller where an entry has none
    waiting: bool
    longest_hold: float = 0.0  # of the records whose fate depends on its "waiting" note
    numbers: Counter[str] = field(default_factory=Counter)  # below which all are taken
    revisions: "itertools.count[int]" = field(default_factory=itertools.count)


class Batch:
    def __init__(self, store: BatchJournal, author: Author, now: float) -> None:
        self._store = store
        self._author = author
        self._now = now
        self._found = Found({}, {}, {})
        self._stored: dict[str, Record] = {}  # what the journal holds
        self._changed: dict[str, Record] = {}  # what it is to hold
        self._given_jobs: dict[str, list[str]] = {}  # the changed records of each job
        self._questions: dict[tuple[str, float], list[Orphans]] = {}
        self._lines: dict[tuple[str, float], deque[Record]] = {}
        self._series: dict[str, dict[int, str]] = {}
        self._numbers_tried: Counter[str] = Counter()
        self._owners = Owners("", (), ())

    def commit(self, entries: Sequence[Entry]) -> list[Entry]:
        """Gives the entries that lost a race, in order."""
        self._read(entries)
        relied_on = [self._apply(entry) for entry in entries]
        lost = self._write()
        self._author.numbers += self._numbers_tried
        pairs = zip(entries, relied_on, strict=True)
        losers = [entry for entry, record_ids in pairs if not lost.isdisjoint(record_ids)]
        for entry in losers:
            if isinstance(entry, Claim):
                entry.record = entry.previous = entry.previous_state = None
        for note in (entry for entry in entries if isinstance(entry, Note)):
            if note.on_written and note.written and note.id not in lost:
                note.on_written(note.standing or "")
        return losers

    # Reading

    def _read(self, entries: Sequence[Entry]) -> None:
        me = self._store.owner()
        ids: set[str | None] = set()
        job_ids: set[str | None] = set()
        wanted: Counter[tuple[str, float]] = Counter()
        for entry in entries:
            match entry:
                case Claim():
                    ids.add(entry.draft.id if entry.by_name else entry.continues)
                    job_ids.update(entry.lost_polls)
                    if not entry.draft.operation:
                        wanted[_line_of(entry)] += 1
                case Report():
                    ids.add(_record_id(entry))
                    job_ids.add(entry.job_id)
                case Lookup():
                    ids.update(entry.note_ids)
                case Series():
                    ids.update(_page(entry.prefix, 0))
                case Note():
                    ids.update((entry.id, entry.copies))
                case Waiting():
                    ids.add(_waiting_note(me))
        for (fingerprint, window), count in wanted.items():
            self._questions[fingerprint, window] = [
                Orphans(label, count, self._now - window, self._now)
                for label in lifecycle.labels(fingerprint)
            ]
        questions = [question for line in self._questions.values() for question in line]
        found = self._store.look_up(set(filter(None, ids)), set(filter(None, job_ids)), questions)
        records = itertools.chain(
            found.by_id.values(), *found.by_job.values(), *found.orphans.values()
        )
        self._found = found
        self._stored = {record.id: record for record in records if isinstance(record, Record)}
        self._owners = self._look_up_owners(me, self._stored.values())

    def _look_up_owners(self, me: str, records: Iterable[Record]) -> Owners:
        others = [record for record in records if record.owner not in (None, me)]
        names = {record.owner for record in others if record.owner}
        living = self._store.living(names) if names else set()
        # Asked after their fate, so that an owner found dead has written its last note.
        holders = {record.owner for record in others if record.state == "accepted"}
        note_ids = {_waiting_note(owner): owner for owner in holders if owner}
        notes = self._store.look_up(note_ids, (), ()).by_id if note_ids else {}
        waiting = {note_ids[note_id] for note_id in notes}
        return Owners(me, living | {me}, waiting | {me} if self._author.waiting else waiting)

    def _read_series(self, prefix: str) -> dict[int, str]:
        values: dict[int, str] = {}
        for first in itertools.count(0, PAGE):
            page = _page(prefix, first)
            found = self._store.look_up(page, (), ()) if first else self._found
            notes = [note for note in map(found.by_id.get, page) if isinstance(note, Record)]
            values |= {page[note.id]: note.key for note in notes if note.expires > self._now}
            if len(notes) < PAGE // 2:
                break
        return values

    def _current(self, record_id: str) -> Record | None:
        return self._changed.get(record_id) or self._stored.get(record_id)

    # Deciding. Each gives the ids of the records on which its answer depends.

    def _apply(self, entry: Entry) -> Collection[str]:
        match entry:
            case Claim():
                return self._claim(entry)
            case Report():
                return self._report(entry)
            case Note():
                return self._note(entry)
            case Waiting():
                return self._begin_waiting()
            case Lookup():
                notes = filter(None, map(self._fresh_note, entry.note_ids))
                entry.notes = {note.id: note for note in notes}
            case Series():
                if entry.prefix not in self._series:
                    self._series[entry.prefix] = self._read_series(entry.prefix)
                entry.values = self._series[entry.prefix]
            case Listing():
                records = [record for record in self._store.records() if record.expires > self._now]
                owners = self._look_up_owners(self._owners.me, records)
                entry.records = [(record, lifecycle.state_of(record, owners)) for record in records]
        return ()

    def _claim(self, claim: Claim) -> Collection[str]:
        draft = claim.draft
        if isinstance(corrupt := self._found.by_id.get(draft.id), CorruptRecord):
            claim.problem = f"{corrupt} It is this name's, so its job is unknown: use a new name."
            return ()
        named = self._current(draft.id) if claim.by_name else None
        facts = {name: getattr(draft, name) for name in _CLAIMED_FIELDS}
        cause = Cause(Event.CLAIMED, claim.caller, facts, None, named is not None, claim.lost_polls)
        for previous in [named] if named else self._candidates(claim):
            if taken := lifecycle.advance(previous, cause, self._owners, self._now):
                claim.previous = previous
                claim.previous_state = lifecycle.state_of(previous, self._owners)
                claim.record = self._put(taken, claim.caller)
                return [taken.id]
        if named:
            return ()
        if claim.numbered:
            draft = self._numbered(claim)
        claim.record = self._put(lifecycle.begin(draft, self._owners, self._now), claim.caller)
        return [draft.id]

    def _numbered(self, claim: Claim) -> Record:
        """If another process has this number, the write loses its race and the next is tried."""
        claim.races_lost = 0
        numbers = itertools.chain(claim.usual_numbers, self._lowest_numbers(claim))
        drafts = (_with_number(claim.draft, number) for number in numbers)
        return next(draft for draft in drafts if not self._current(draft.id))

    def _lowest_numbers(self, claim: Claim) -> Iterator[int]:
        request = Fingerprint.parse(claim.draft.fingerprint).request
        while True:
            number = self._author.numbers[request] + self._numbers_tried[request]
            self._numbers_tried[request] += 1
            yield number

    def _candidates(self, claim: Claim) -> Iterable[Record]:
        """The keys that a claim might take, best first."""
        own = self._current(claim.continues) if claim.continues else None
        if own and own.revision.startswith(claim.caller):
            yield own
        for job_id in claim.lost_polls if claim.takes_over else ():
            for record in self._of_job(job_id):
                if record.fingerprint == claim.draft.fingerprint and not record.operation:
                    yield record
        line = self._line(claim)
        claim.passed_over = bool(line) and not claim.takes_over
        while line and claim.takes_over:
            orphan = line.popleft()
            if orphan.id not in self._changed:
                yield orphan

    def _line(self, claim: Claim) -> deque[Record]:
        """An identical request's open keys: oldest first, and those of failed jobs last."""
        which = _line_of(claim)
        if which not in self._lines:
            answers = (self._found.orphans.get(each, ()) for each in self._questions.get(which, ()))
            orphans = []
            for record in itertools.chain(*answers):
                # One that was handed off loses its label here, so that no claim meets it again.
                if not self._advance(record.id, Cause(Event.OWNER_GONE, self._author.name)):
                    orphans.append(record)
            orphans.sort(key=lambda record: (record.state == "failed", record.created))
            self._lines[which] = deque(orphans)
        return self._lines[which]

    def _report(self, report: Report) -> Collection[str]:
        claim, cause = report.claim, report.cause
        if claim and lifecycle.was_sent(claim.previous_state):
            cause.before_claim = claim.previous
        records = self._subjects(report)
        if report.only_if_ours:
            records = [record for record in records if record.owner == self._owners.me]
        for record in records:
            report.record = record
            report.held_elsewhere = (
                record.owner != self._owners.me and record.owner in self._owners.living
            )
            self._advance(record.id, cause)
        return [record.id for record in records]

    def _subjects(self, report: Report) -> list[Record]:
        if report.job_id:
            return self._of_job(report.job_id)
        record = self._current(_record_id(report) or "")
        return [record] if record else []

    def _of_job(self, job_id: str) -> list[Record]:
        ids = [record.id for record in self._found.by_job.get(job_id, ())]
        ids += self._given_jobs.get(job_id, ())
        records = map(self._current, dict.fromkeys(ids))
        return [record for record in records if record and record.job_id == job_id]

    def _advance(self, record_id: str, cause: Cause) -> bool:
        record = self._current(record_id)
        after = record and lifecycle.advance(record, cause, self._owners, self._now)
        if after:
            self._put(after, cause.caller)
        return after is not None

    def _begin_waiting(self) -> Collection[str]:
        me, living, waiting = self._owners
        self._owners = Owners(me, living, {*waiting, me})
        self._author.waiting = True
        if not self._author.longest_hold:
            return ()
        return self._note(Note(_waiting_note(me), "", self._author.longest_hold))

    def _note(self, note: Note) -> Collection[str]:
        earlier = self._fresh_note(note.id) if note.first_wins else None
        source = self._fresh_note(note.copies) if note.copies else None
        value = source.key if source else note.value
        note.standing = earlier.key if earlier else value
        corrupt = isinstance(self._found.by_id.get(note.id), CorruptRecord)
        note.written = not (earlier or corrupt or (note.copies and not source))
        if note.written:
            self._put(_as_record(note.id, value, self._now, note.lifetime), self._author.name)
        return [note.id]

    def _fresh_note(self, note_id: str) -> Record | None:
        note = self._current(note_id)
        return note if note and note.expires > self._now else None

    # Writing

    def _put(self, record: Record, caller: str) -> Record:
        author = self._author
        record = changed(record, revision=f"{caller}{next(author.revisions):04x}")
        self._changed[record.id] = record
        if record.job_id:
            self._given_jobs.setdefault(record.job_id, []).append(record.id)
        if record.state == "accepted":
            author.longest_hold = max(author.longest_hold, record.expires - record.updated)
        return record

    def _write(self) -> set[str]:
        """Gives the ids of the records that another process changed first."""
        swaps = [(self._stored.get(record.id), record) for record in self._changed.values()]
        results = self._store.swap_all(swaps) if swaps else []
        return {record.id for (_, record), won in zip(swaps, results, strict=True) if not won}


def _line_of(claim: Claim) -> tuple[str, float]:
    """Claims for one request share a line of open keys, if they have one `recovery_window`."""
    draft = claim.draft
    return draft.fingerprint, round(draft.expires - draft.updated, 3)


def _with_number(draft: Record, number: int) -> Record:
    """All who send one request draw on the same numbers."""
    request = Fingerprint.parse(draft.fingerprint).request
    return changed(draft, id=f"{request}-{number}", key=str(number))


def _page(prefix: str, first: int) -> dict[str, int]:
    return {f"{prefix}{number}": number for number in range(first, first + PAGE)}


def _record_id(report: Report) -> str | None:
    claimed = report.claim.record if report.claim else None
    return claimed.id if claimed else report.record_id


def _as_record(note_id: str, value: str, now: float, lifetime: float) -> Record:
    return changed(_NOTE, id=note_id, key=value, created=now, updated=now, expires=now + lifetime)


def _waiting_note(owner: str) -> str:
    return f"waiting-{owner}"
