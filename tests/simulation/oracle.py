"""The promises, judged by what callers wanted and heard, and by what the ledger shows.

It never looks at a journal's records or at the library's state.
"""

import re
from collections import Counter, defaultdict

from sume_transport._flow.steps import Pause

from .excuses import Excuses, Purchase
from .schedule import FULL_QUEUE, PASSING_FAILURES

INSTANT = 1e-6  # seconds
_ID = re.compile(r"job_[-0-9a-f]{36}|artf_\w{32}")


class Violation(Exception):
    """Its arguments are the rule that was broken, and how."""


def require(holds, rule, detail):
    if not holds:
        raise Violation(rule, detail)


def status_in(body):
    data = body.get("data", {}) if isinstance(body, dict) else {}
    inline = "completed" if "artifacts" in data else None
    return data.get("job", {}).get("status") or data.get("sume_status") or inline


class Oracle:
    def __init__(self, schedule):
        self._schedule, self._loop, self._tell = schedule, schedule.loop, schedule.tell
        self._purchases = {}
        self._jobs = {}  # by job id and by artifact id
        self._holders = defaultdict(set)  # has each job of which a caller has had the last word
        self._saw_an_end = defaultdict(lambda: -1)  # when each process last did
        self.excuses = Excuses(schedule.sandbox, self._purchases)

    def job_in(self, body):
        found = _ID.search(str(body))
        return found and self._jobs[found[0]]

    # On the wire

    def starts(self, call, step):
        """However late it is, a request may have its first attempt."""
        what = "a sleep" if isinstance(step, Pause) else "a look" if step.aside else "a resend"
        late = self._loop.time - call.began - call.max_wait
        first = what != "a sleep" and what not in call.tried
        require(first or late < INSTANT, "after max_wait", f"{what}, by {late:.2f} s")
        call.tried.add(what)

    def arrived(self, call, request, left_at, fault):
        client, ledger = call.client, self._schedule.sandbox.ledger
        job = ledger[-1] if len(ledger) > len(self._purchases) else None
        subject = request.key[-6:] if request.key else request.path[9:17] + request.path[49:]
        news = filter(None, (request.status, fault, job and f"MAKES {job.id[:8]}"))
        self._tell(client.label, f"{request.method} {subject}: {', '.join(map(str, news))}")

        not_before, full_since = client.hints.pop(request.path, (0, None))
        has_room = full_since is not None and self._saw_an_end[client.process] >= full_since
        early = not_before - left_at
        require(early < INSTANT or has_room, "hint cut short", f"by {early:.2f} s")
        if request.kind == "submit":
            last, call.last_submit = call.last_submit or request, request
            spent = last.key in call.refused or "failed" in call.shown.values()
            require(request.key == last.key or spent, "resend differs", "another key")
            require(request.body == last.body, "resend differs", "other bytes")
            require(request.key not in call.refused, "402 resent", request.key)
        if job or request.status == 402:
            self.excuses.taken_as_new(call, request)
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
        if job := self.job_in(body):
            call.shown[job.id] = status
            call.tried.discard("a look")
        if status in ("completed", "failed"):
            self._saw_an_end[client.process] = now

    # What callers hear

    def served(self, client, job):
        self._tell(client.label, f"has {job.id[:8]}")
        asked_for = client.collects or client.any_body or job.body == client.body
        same_order = self._purchases[job.id].order == client.take.order
        require(asked_for and same_order, "merged", f"{job.id[:8]} is another request's")
        self._holders[job.id].add(client.take.label)
        self.excuses.served(client, job)

    def heard_failure(self, client, failure):
        job = self._jobs[failure.job_id]
        self._tell(client.label, f"hears that {job.id[:8]} failed: {failure.category}")
        if failure.category in (*PASSING_FAILURES, None):
            self._holders[job.id].clear()  # whoever submits next is taken to be trying again
        else:
            self.served(client, job)

    def left_without(self, client, error):
        self._tell(client.label, f"gets {type(error).__name__}")
        self.excuses.left_without(client)

    # The ledger

    def audit(self):
        """Every take has been served by now. Gives the excuses that the schedule needs."""
        self._schedule.sandbox.finish()
        needed = Counter()
        for order, takes in Counter(take.order for take in self._schedule.takes).items():
            jobs = [bought.job for bought in self._purchases.values() if bought.order == order]
            charged = [job.id for job in jobs if not job.refunded]
            unheard = [job_id for job_id in charged if job_id not in self._holders]
            surplus = len(charged) - 1 if order.name else max(len(charged) - takes, len(unheard))
            for job in () if order.name else jobs:
                if len(holders := self._holders.get(job.id, ())) > 1:
                    excuse = self.excuses.for_merging.get(job.id)
                    require(excuse, "merged", f"{sorted(holders)} share {job.id[:8]}")
                    needed[excuse] += 1
                    surplus -= 1  # one of them may have left its own job behind
            excuses = self.excuses.for_charges(order)
            detail = f"{[job_id[:8] for job_id in charged]} for {order}"
            require(surplus <= len(excuses), "second charge", detail)
            needed.update(excuses[: max(surplus, 0)])
        return needed
