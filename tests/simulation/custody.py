"""Who may be given a job that has no name, and the excuses when that goes wrong.

By default a job goes to one caller, once. `resume=True` may also take a job that was left. A key of
the caller's own decides for itself.

Identical takes may trade keys, so this follows each key from take to take. An event can *hide* a
key, so that its take buys again. That excuse stays with the key until it is next claimed. An excuse
for a merge is decided at the claim.

It is told which key the journal gives to which caller, and when a wait is given up. It never reads
a record.
"""

from collections import defaultdict
from dataclasses import dataclass, field


@dataclass(eq=False)
class Key:
    order: object = None
    client: object = None  # that claimed it last, until that client goes without it
    given: bool = False  # its job's id has reached a program
    failed: bool = False  # its job was last seen to have failed
    left: bool = False  # its wait was cut short, or a process that looked after it has died
    keepers: set = field(default_factory=set)  # the processes that have looked after it
    stored_by: set = field(default_factory=set)  # the takes whose stored UUID stands for it
    outcomes: dict = field(default_factory=dict)  # by process: its writes before that of an outcome
    hidden: str | None = None  # why its take may not find it again


class Custody:
    def __init__(self):
        self.for_merging = defaultdict(list)  # by key: an excuse for each time that it was retaken
        self.claimers = defaultdict(list)  # by key
        self.given_twice = []  # the claims that broke the default rule
        self._keys = defaultdict(Key)
        self._first_keys = {}  # by their place in the journal
        self._held = {}  # the key that each take is using, or will come back for
        self._unsaved = defaultdict(list)  # what each process knows, and has had no way to write
        self._saved = set()

    def for_key(self, text):
        """The excuse, if there is one, for leaving this key's job behind."""
        hidden = self._keys[text].hidden
        return [hidden] if hidden else []

    def could_know(self, store, job):
        return ("id", (store, job.id)) in self._saved

    # A key changes hands

    def claimed(self, client, text, place):
        """A key that replaces a spent one has its `place`, so a stored UUID stands for it."""
        take, key, first = client.take, self._keys[text], self._first_keys.setdefault(place, text)
        if first != text and self._keys[first].stored_by:
            key.stored_by = self._keys[first].stored_by
            self.for_merging[text] = self.for_merging[first]
        self.claimers[text].append(client)
        if not take.unnamed or key.client is client:
            return
        why_shared = self._why_shared(client, key)
        if why_shared:
            self.for_merging[text].append(why_shared)
        elif key.given and not (key.failed or take.resume or take.key):
            self.given_twice.append(f"{take.label} took {text[-6:]}")
        self._miss_unsaved_keys(client)
        self._trade(take, key, why_shared)
        if take.may_trade and take.key:
            key.stored_by.add(take)
        key.order, key.client, key.hidden, key.left = take.order, client, None, False
        key.given &= not key.failed
        key.keepers.add(client.process)

    def _why_shared(self, client, key):
        """The excuse, if the take that had this key should end with its job too."""
        take = client.take
        if not take.may_trade:
            return None
        others = (facts for host, facts in self._unsaved.items() if host is not client.process)
        if any(("given", key) in facts for facts in others):
            return "journal away"
        if take.resume and key.left and key.given:
            return "resumed, though its id was kept"
        if key.stored_by - {take} and (take in key.stored_by or key.client is None):
            return "resumed, though its UUID was stored"
        return None

    def _miss_unsaved_keys(self, claimer):
        """A process writes its own news before its claims, but cannot see another's."""
        for process, facts in self._unsaved.items():
            if process is claimer.process or process.dead:
                continue
            for kind, key in facts:
                if kind == "let go" and key.order == claimer.take.order:
                    why = "journal away" if process.troubled else "cancelled, retried elsewhere"
                    key.hidden = key.hidden or why

    def _trade(self, take, key, why_shared):
        """If a take gets another key than its own, whoever had that key is owed the take's."""
        own = self._held.get(take)
        other = next((each for each in self._held if self._held[each] is key), None)
        self._held[take] = key
        if own is key:
            return
        if other and not why_shared:
            self._held[other] = own
        if own is None or own.hidden:
            return
        if why_shared:
            own.hidden = "passed over for a merge"
        elif other and own.left and not other.resume:
            own.hidden = "resume=True took another's open key"
        elif key.hidden:
            own.hidden = key.hidden  # that job is used after all, and this one takes its place
        elif own.failed and key.failed and not other:
            own.hidden = "retry took another take's failure"

    # What a process learns

    def shown(self, client, job, status):
        """Sume has shown the job. Note if the process's next write puts it out of a retry's reach.

        That is its end, and by default also the reply to a plain submit.
        """
        key, take, process = self._keys[job.key], client.take, client.process
        key.failed = status == "failed"
        if key.failed or status == "completed" or not (take.resume or take.style == "run"):
            key.outcomes.setdefault(process, process.writes)
        if client.waits and key.client in (None, client) and not process.troubled:
            key.left = False

    def gives_up(self, process, text):
        """It has written that a wait is over, and the error that names the job is on its way."""
        key = self._keys[text]
        if key.client and key.client.process is process and not key.client.take.resume:
            key.outcomes.setdefault(process, process.writes - 1)

    def submit_ended(self, client, jobs):
        process = client.process
        for job in jobs:
            self._learn(process, "id", (process.store, job.id), in_doubt=True)

    # What a caller learns

    def given(self, client, job):
        """The job's id has reached the program."""
        key = self._keys[job.key]
        key.given = True
        if client.take.order.mode == "webhook" and client.take.style == "hand_off":
            key.keepers.clear()
        self._learn(client.process, "given", key)

    def stops(self, take):
        """It will never submit again."""
        self._held.pop(take, None)

    def begins_to_wait(self, client):
        client.waits = True
        if client.job:
            self._keys[client.job.key].keepers.add(client.process)

    def goes_without(self, client):
        """Its submit, `run` or `wait` has ended in an exception."""
        process = client.process
        if process.dead or (client.job and not client.waits):
            return
        for text, key in self._keys.items():
            if key.client is client or (client.job and client.job.key == text):
                key.left |= key.given
                if key.client is client:
                    key.client = None
                if self._learn(process, "let go", key, in_doubt=client.cancelled):
                    key.outcomes.pop(process, None)

    def loses_id(self, take, job):
        if take.unnamed and not (take.resume or take.key):
            self._keys[job.key].hidden = "id lost in a death"

    def dies(self, process):
        for key in self._keys.values():
            key.left |= process in key.keepers
            if key.client and key.client.process is process:
                key.client = None
            if process.writes > key.outcomes.get(process, process.writes):
                key.hidden = key.hidden or "death on the way out"

    # What each process has written

    def caught_up(self, process):
        for kind, subject in self._unsaved.pop(process, ()):
            self._saved.add((kind, subject))
            if kind == "let go":
                subject.outcomes.pop(process, None)

    def _learn(self, process, kind, subject, *, in_doubt=False):
        """Returns whether it is written: it is, unless a cancellation or the journal came first."""
        if process.dead:
            return False
        if process.behind and (process.troubled or in_doubt):
            self._unsaved[process].append((kind, subject))
            return False
        self._saved.add((kind, subject))
        return True
