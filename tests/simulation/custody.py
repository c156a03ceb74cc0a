"""The excuses for a journal that cannot show who wants a job. A name or a replay never has one.

Identical takes may trade keys, so this follows each key from take to take. An event can leave one
key *hidden*, so that its take buys again, or *exposed*, so that another take gets its job too. The
excuse stays with that key until it is next claimed.

It is told which key the journal gives to which caller. It never reads the state of a record.
"""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field

LAST_MINUTES = 600  # seconds before a crash


@dataclass(eq=False)
class Key:
    client: object = None  # that claimed it last
    hidden: str | None = None  # why its take may not find it again
    exposed: str | None = None  # why it may look open, though its job has been given out
    stage: str = "claimed"  # then "shown", "ended", "result due" and "asked", as its client goes on
    since: tuple = (0, 0)  # the time, and how many writes its process had made, at that stage
    let_go: bool = False  # the library knows that its client has gone without the job
    failed: bool = False  # a caller has heard that its job is worth a retry
    lost_polls: dict = field(default_factory=dict)  # by process, when it had been given the job
    awaited: bool = False  # it has been in a process that may have been waiting
    keepers: tuple = ()  # the processes that have looked after it since it was given


class Custody:
    def __init__(self, schedule):
        self.for_merging = defaultdict(list)  # by key: an excuse for each time that it was retaken
        self.claimers = defaultdict(list)  # by key
        self._loop = schedule.loop
        self._keys = defaultdict(Key)
        self._held = {}  # the key that each take is using, or will come back for
        self._polls = Counter()
        self._unfinished_polls = Counter()
        self._may_be_waiting = set()
        self._unsaved = defaultdict(list)  # what each process knows, and has had no way to write
        self._saved = set()

    def for_key(self, text):
        """The excuse, if there is one, for leaving this key's job behind."""
        hidden = self._keys[text].hidden
        return [hidden] if hidden else []

    def could_know(self, store, job):
        return ("id", (store, job.id)) in self._saved

    # A key changes hands

    def claimed(self, client, text):
        take, key = client.take, self._keys[text]
        self.claimers[text].append(client)
        if not take.inferred or key.client is client:
            key.stage = "claimed"
            return
        self._miss_unsaved_keys(client, key)
        own = self._held.get(take)
        other = next((each for each in self._held if self._held[each] is key), None)
        if key.exposed:
            self.for_merging[text].append(key.exposed)
        if other:
            self._held[other] = own
        elif own:  # a key that nobody was coming back for has drawn this take from its own
            own.hidden = own.hidden or _why_drawn_away(own, key)
        self._held[take] = key
        key.client, key.stage, key.let_go = client, "claimed", False
        key.hidden = key.exposed = None

    def _miss_unsaved_keys(self, claimer, claimed):
        for process, facts in self._unsaved.items():
            if process is claimer.process:
                continue  # its own news goes before its claims
            if ("given", claimed) in facts:
                claimed.exposed = claimed.exposed or "journal away"
            let_go = [key for kind, key in facts if kind == "let go" and key.client]
            for key in () if process.dead else let_go:
                if key.client.take.order == claimer.take.order:
                    why = "journal away" if process.troubled else "cancelled, retried elsewhere"
                    key.hidden = key.hidden or why

    def stops(self, take):
        self._held.pop(take, None)

    # What a caller learns

    def shown(self, client, job, status):
        key = self._keys[job.key]
        if key.client is not client:
            return
        key.failed &= status == "failed"
        if status in ("completed", "failed") or client.take.order.mode == "webhook":
            if key.stage != "ended":
                self._reach(key, "ended")
        elif key.stage != "shown":
            self._reach(key, "shown")

    def _reach(self, key, stage):
        key.stage, key.since = stage, (self._loop.time, key.client.process.writes)

    def submit_ended(self, client, jobs):
        process = client.process
        for job in jobs:
            self._learn(process, "id", (process.store, job.id), in_doubt=True)

    def given(self, client, job):
        """A caller has had the last word on the job, or has its id and will never submit again."""
        key, take = self._keys[job.key], client.take
        if not take.inferred:
            return
        self.stops(take)
        hands_off = take.style == "hand_off" and not client.collects and key.stage == "shown"
        key.keepers = (client.process,) if hands_off else ()
        if key.client is client:
            key.client = None
        self._learn(client.process, "given", key)

    def left_without(self, client, polling, poll_was_lost):
        process = client.process
        if process.dead or not client.take.inferred:
            return
        if client.collects:
            self._keys[client.job.key].exposed = "id kept, wait given up"
            return
        for key in self._keys.values():
            if key.client is not client:
                continue
            if not polling:
                key.let_go = True
                key.awaited |= process in self._may_be_waiting
                self._learn(process, "let go", key, in_doubt=client.cancelled)
            elif poll_was_lost:
                key.lost_polls[process] = key.since[0]
            else:
                key.hidden = "poll loop gave up"

    def heard_passing_failure(self, client, job):
        key = self._keys[job.key]
        key.failed = True
        if key.client is client:
            key.let_go = True
            self._learn(client.process, "let go", key)

    # Waiting

    def begins_to_wait(self, client):
        self._may_be_waiting.add(client.process)
        self._looks_after(client)
        self._unsaved[client.process].append(("waiting", client.process))

    def polls(self, client):
        self._keys[client.job.key].lost_polls.clear()
        self._looks_after(client)
        self._polls[client.process, client.job.id] += 1
        if self._polls[client.process, client.job.id] == 2:
            self._may_be_waiting.add(client.process)

    def polled(self, client, status):
        process, key = client.process, self._keys[client.job.key]
        if status == "completed" and key.client is client:
            self._reach(key, "result due")
        elif status == "completed":
            key.awaited = True
        elif status in ("queued", "processing"):
            self._unfinished_polls[process, client.job.id] += 1
            if self._unfinished_polls[process, client.job.id] == 2:
                self._learn(process, "waiting", process)
            if key.exposed == "id kept, process dead" and not process.troubled:
                key.exposed = None

    def asked_for_result(self, client):
        key = self._keys[client.job.key]
        if key.client is client and not client.process.troubled:
            key.stage = "asked"

    def _looks_after(self, client):
        if client.collects:
            key = self._keys[client.job.key]
            key.keepers += (client.process,)
            key.awaited |= key.stage == "ended"  # to ask for a result is to wait for it

    # Death

    def dies(self, process, *, crashed):
        waited = process in self._may_be_waiting
        for key in self._keys.values():
            if process in key.keepers and (waited or crashed or key.awaited):
                key.exposed = key.exposed or "id kept, process dead"
            if key.client and key.client.process is process:
                key.awaited |= waited or crashed
                key.hidden = key.hidden or self._lost_in_death(key, process, crashed)

    def _lost_in_death(self, key, process, crashed):
        owed = ("let go", key) in self._unsaved[process]
        waiting = ("waiting", process) in self._saved
        rescued_since = self._loop.time - LAST_MINUTES if crashed else math.inf
        if key.lost_polls.get(process, math.inf) < rescued_since and not waiting:
            return "death before waiting"  # only the task that lost the poll could have had it
        if key.stage == "claimed" or (key.let_go and not owed):
            return None
        at, writes = key.since
        if key.stage == "result due":
            return "death before asking for the result"
        if key.stage == "ended" and process.writes > writes:
            return "death on the way out"
        if process.troubled:
            return "journal away"
        if key.stage == "asked" or at > rescued_since or waiting:
            return None
        return "death before waiting"

    # What each process has written

    def caught_up(self, process):
        self._saved.update(self._unsaved.pop(process, ()))

    def _learn(self, process, kind, subject, *, in_doubt=False):
        """A call that returns has been written, unless it was cut short or the journal failed."""
        if process.dead:
            return
        if process.behind and (process.troubled or in_doubt):
            self._unsaved[process].append((kind, subject))
        else:
            self._saved.add((kind, subject))


def _why_drawn_away(own, spare):
    if spare.hidden:
        return spare.hidden  # the spare key's job is used after all, and this one takes its place
    if spare.exposed:
        return "passed over for a merge"
    return "retry took another take's failure" if own.failed and spare.failed else None
