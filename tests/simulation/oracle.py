"""The promises, judged by what callers wanted and heard, by the wire, and by the ledger."""

import re
from collections import Counter, defaultdict

from .custody import Custody
from .repeats import Purchase, Repeats
from .schedule import FULL_QUEUE, PASSING_FAILURES

INSTANT = 1e-6  # seconds
_ID = re.compile(r"job_[-0-9a-f]{36}|artf_\w{32}")


class Violation(BaseException):
    """Its arguments are the rule that was broken, and how. The library cannot swallow it."""


def require(holds, rule, detail):
    if not holds:
        raise Violation(rule, detail)


def status_in(body):
    data = body.get("data", {}) if isinstance(body, dict) else {}
    finished = "completed" if "artifacts" in data or "result" in data else None
    return data.get("job", {}).get("status") or data.get("sume_status") or finished


class Oracle:
    def __init__(self, schedule):
        self._schedule, self._loop, self._tell = schedule, schedule.loop, schedule.tell
        self._takes = []
        self._purchases = {}
        self._jobs = {}  # by job id and by artifact id
        self._last_word = {}  # the job that each take heard of last
        self._holders = defaultdict(set)  # the takes that count each job as theirs
        self._step_jobs = defaultdict(list)  # those that each slot has been served, in order
        self._other_bodies = 0  # how often a name gave the job of a body that was not asked for
        self._saw_an_end = defaultdict(lambda: -1)  # when each process last did
        self.custody = Custody()
        self._repeats = Repeats(schedule.sandbox, self._purchases, self.custody)

    def wants(self, take):
        self._takes.append(take)

    def job_in(self, body):
        found = _ID.search(str(body))
        return found and self._jobs[found[0]]

    # On the wire

    def sleeps(self, call, seconds):
        late = self._loop.time + seconds - call.deadline
        require(late < INSTANT, "after max_wait", f"a sleep, by {late:.2f} s")

    def sends(self, call, route):
        """However late it is, a request may have its first attempt."""
        late, resent = self._loop.time - call.deadline, route in call.unanswered
        require(late < INSTANT or not resent, "after max_wait", f"a resend, by {late:.2f} s")
        call.unanswered.add(route)

    def arrived(self, call, request, left_at, fault):
        client, ledger = call.client, self._schedule.sandbox.ledger
        job = ledger[-1] if len(ledger) > len(self._purchases) else None
        path = re.sub(r"(job_....|asset_....)[^/]*", r"\1", request.path)
        subject = f"{request.key[-6:]} as {request.credential}" if request.key else path
        news = filter(None, (request.status, fault, job and f"MAKES {job.id[:8]}"))
        self._tell(client.label, f"{request.method} {subject}: {', '.join(map(str, news))}")

        not_before, full_since = client.hints.pop(request.path, (0, None))
        has_room = full_since is not None and self._saw_an_end[client.process] >= full_since
        early = not_before - left_at
        require(early < INSTANT or has_room, "hint cut short", f"by {early:.2f} s")
        if request.kind == "list":
            call.listed = request.at, False
        if request.kind == "submit":
            last, call.last_submit = call.last_submit or request, request
            unreadable = any(self._jobs[job_id].inline for job_id in call.shown)
            spent = last.key in call.refused or "failed" in call.shown.values() or unreadable
            require(request.key == last.key or spent, "resend differs", "another key")
            require(request.key not in call.refused, "402 resent", request.key)
        if job or request.status == 402:
            self._repeats.taken_as_new(call, request)
        if job:
            self._jobs[job.id] = self._jobs[job.artifact_id] = job
            self._purchases[job.id] = Purchase(job, call, request)

    def answered(self, call, request, left_at, body):
        client, now, status = call.client, self._loop.time, status_in(body)
        if request.retry_after:
            full_since = left_at if body["error"]["code"] in FULL_QUEUE else None
            client.hints[request.path] = (now + request.retry_after, full_since)
        if request.status == 402:
            call.refused.append(request.key)
        if body and request.status in (200, 202, 402, 404):
            call.unanswered.discard(request.kind)
        if request.kind == "list":
            call.listed = request.at, request.status == 200 and body is not None
            return
        job = self.job_in(body)
        if job:
            call.shown[job.id] = status
        if job and request.status == 409:
            self._repeats.named_by_a_conflict(call, job)
        if job and status:
            self.custody.shown(client, job, status)
        if status in ("completed", "failed"):
            self._saw_an_end[client.process] = now

    def call_ended(self, call):
        if call.is_submit:
            self.custody.submit_ended(call.client, map(self._jobs.get, call.shown))

    # What callers hear

    def served(self, client, job):
        take = client.take
        self._tell(client.label, f"has {job.id[:8]}")
        same_order = self._purchases[job.id].order == take.order
        require(same_order, "merged", f"{job.id[:8]} is another order's")
        if not (client.collects or client.any_body or self._same(job.body, client.body)):
            require(self._was_misled(client, job), "merged", f"{job.id[:8]} is another body's")
            self._other_bodies += 1
        self._last_word[take], take.is_served = job, True
        self._holders[job.id, take.run].add(str(take.slot or take.label))
        if take.slot and job not in self._step_jobs[take.slot]:
            self._step_jobs[take.slot].append(job)
        self.custody.given(client, job)
        self.custody.stops(take)

    def heard_failure(self, client, failure):
        job = self._jobs[failure.job_id]
        self._tell(client.label, f"hears that {job.id[:8]} failed: {failure.category}")
        if failure.category in (*PASSING_FAILURES, None):
            self._last_word[client.take] = job
            # Whoever submits next is taken to be trying again.
            self._holders[job.id, client.take.run].clear()
            self.custody.goes_without(client)
        else:
            self.served(client, job)

    def _same(self, body, other):
        """Whether two bodies differ at most in their links to the same bytes."""
        hashes = {upload.url: upload.sha256 for upload in self._schedule.sandbox.uploads}
        values = ((value, other[name]) for name, value in body.items())
        return all(hashes.get(one, one) == hashes.get(two, two) for one, two in values)

    def _was_misled(self, client, job):
        """Its journal had the name's key with this body, and the job was made on another."""
        store = client.process.store
        earlier = (each for each in self.custody.claimers[job.key] if each is not client)
        recorded = any(
            e.process.store is store and self._same(e.body, client.body) for e in earlier
        )
        return recorded and self._purchases[job.id].call.client.process.store is not store

    # The ledger

    def audit(self):
        """Every take has been served by now. Counts the excuse of each job that needs one."""
        self._schedule.sandbox.finish()
        needed = Counter(self._merges())
        needed.update(self._changes_of_steps())
        for order in dict.fromkeys(take.order for take in self._takes):
            takes = [take for take in self._takes if take.order == order]
            jobs = [bought.job for bought in self._purchases.values() if bought.order == order]
            charged = [job for job in jobs if not job.refunded]
            judge = self._unnamed_charges if takes[0].unnamed else self._named_charges
            needed.update(judge(takes, charged))
        require(not self.custody.given_twice, "given twice", self.custody.given_twice)
        return needed

    def _merges(self):
        yield from ["merge: one name, two bodies, two journals"] * self._other_bodies
        for (job_id, run), holders in self._holders.items():
            job, order, extra = self._jobs[job_id], self._purchases[job_id].order, len(holders) - 1
            if extra > 0 and not order.name:
                excuses = [] if run else self.custody.for_merging[job.key]
                require(len(excuses) >= extra, "merged", f"{sorted(holders)} share {job_id[:8]}")
                for _ in range(extra):
                    yield f"merge: {excuses.pop(0)}"

    def _changes_of_steps(self):
        """A slot has one job, which no other slot has. Only a refund lets it move on.

        Steps have no excuse of their own. A slot can have had two jobs only where Sume has run its
        key twice, while no journal could have had the first job's id.
        """
        slots = {}
        for slot, jobs in self._step_jobs.items():
            for job in jobs:
                first = slots.setdefault(job.id, slot)
                require(first == slot, "merged", f"{first} and {slot} share {job.id[:8]}")
            kept = [job for job in jobs if not (job.refunded or job.inline)]
            excuses = [self._repeats.excuses.get(job.id) for job in kept]
            ids = [job.id[:8] for job in kept]
            require(excuses.count(None) <= 1, "step changed", f"{slot} had {ids}")
            yield from [f"step changed: {excuse}" for excuse in excuses if excuse][: len(kept) - 1]

    def _unnamed_charges(self, takes, charged):
        """Each take accounts for the one job that it ended with."""
        wanted = {self._last_word[take].id for take in takes}
        excuses = {
            job.key: [*self._repeats.for_key(job.key), *self.custody.for_key(job.key)]
            for job in charged
        }
        for job in charged:
            if job.id not in wanted:
                require(excuses[job.key], "second charge", f"no take ended with {job.id[:8]}")
                yield f"charge: {excuses[job.key].pop(0)}"

    def _named_charges(self, takes, charged):
        wanted = 1 if takes[0].order.name else _most_wanted(takes)
        excuses = [self._repeats.excuses.get(job.id) for job in charged]
        ids = [job.id[:8] for job in charged]
        require(excuses.count(None) <= wanted, "second charge", f"{ids}, for {wanted} wanted")
        surplus = max(0, len(charged) - wanted)
        return [f"charge: {excuse}" for excuse in excuses if excuse][:surplus]


def _most_wanted(takes):
    """The most jobs that were wanted at once: one for each slot so far, and for each of the takes
    in one run that have no step. So a step that is added to a take wants nothing new.
    """
    slots, unstepped, most = set(), Counter(), 0
    for take in takes:
        if take.slot:
            slots.add(take.slot)
        else:
            unstepped[take.run] += 1
        most = max(most, len(slots) + unstepped[take.run])
    return most
