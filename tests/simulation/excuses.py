"""The cases in which promise 1 is not kept. Each event excuses one job, and no more."""

from collections import Counter, defaultdict
from typing import NamedTuple

from .schedule import VIDEO

# These two a client could avoid. The library prefers to send the same key, as Sume asks.
TRUSTED_FOR = 600  # seconds
_ON_TRUST = {
    "key forgotten": "assumed: a key lasts ten minutes",
    "failed key run again": "failed between the read and the resend",
}


class Purchase(NamedTuple):
    job: object
    call: object
    request: object

    @property
    def order(self):
        return self.call.client.take.order


class Excuses:
    def __init__(self, sandbox, purchases):
        self.for_merging = {}
        self._sandbox, self._purchases = sandbox, purchases
        self._for_job = {}  # which may be left behind
        self._for_client = {}  # whose job may be left behind
        self._looks_abandoned = {}
        self._decoys = {}  # failed jobs that looked abandoned, and drew a submit away from its own
        self._kept_ids = {}  # for each job that nobody will submit again, the processes it was in
        self._may_be_waiting = set()
        self._empty_handed = set()
        self._awaited = set()  # the jobs that a waiting process has had in hand
        self._in_hand = defaultdict(set)
        self._polls = Counter()
        self._unsaved = defaultdict(list)  # what each process knows, and has had no way to write
        self._saved = set()

    def for_charges(self, order):
        purchases = ((self._purchases[job_id], why) for job_id, why in self._for_job.items())
        return [
            *(
                why
                for bought, why in purchases
                if bought.order == order and not bought.job.refunded
            ),
            *(
                why
                for job_id, why in self._decoys.items()
                if self._purchases[job_id].order == order
            ),
            *(why for client, why in self._for_client.items() if client.take.order == order),
        ]

    # Sume does not recognise a key

    def taken_as_new(self, call, request):
        order, store = call.client.take.order, call.client.process.store
        for job, maker, first in self._purchases.values():
            same_journal = maker.client.process.store is store
            going_on = not (maker is call or maker.ended or maker.client.process.dead)
            if same_journal and going_on:
                continue  # it could have waited for the other call
            if job.key == request.key and (request.path == VIDEO or maker is not call):
                why = self._why_unrecognised(job, first, request)
            else:
                renewed = order.name and job.key[:-1] == request.key[:-1]
                why = renewed and not same_journal and "generation not shared"
            if ("id", (store, job.id)) in self._saved:  # it could have read the job instead
                recent = call.began < first.at + TRUSTED_FOR
                looked_well = call.shown.get(job.id, "failed") != "failed"
                why = recent and looked_well and _ON_TRUST.get(why)
            if why == "key of another credential":  # from now on, a 409 may name either job
                self._for_client.setdefault(call.client, why)
            elif why:
                self._for_job.setdefault(job.id, why)

    def _why_unrecognised(self, job, first, request):
        readings, age = self._sandbox.readings, request.at - first.at
        other_credential = request.credential != first.credential
        reasons = {
            "key ignored": request.path != VIDEO and not readings.dedupes_all_routes,
            "key forgotten": age >= readings.key_lifetime,
            "key of another credential": other_credential and readings.key_scope == "credential",
            "overlap duplicated": age < self._sandbox.latency and readings.overlap == "duplicate",
            "failed key run again": job.status == "failed" and readings.failed_key_reruns,
        }
        return next(filter(reasons.get, reasons), None)

    # The journal cannot show what the application wants

    def left_without(self, client):
        process = client.process
        self._empty_handed.add(client)
        if process in self._may_be_waiting:
            self._awaited |= self._in_hand[process] | ({client.job.id} if client.job else set())
        if client.collects:
            self._looks_abandoned.setdefault(client.job.id, "id kept, wait given up")
        elif process.dead and not client.take.order.name:
            if client.on_way_out:
                self._for_client[client] = "death on the way out"
            elif client.job and (process.behind or self._unsaved[process]):
                self._for_client[client] = "journal away"
            elif client.job and ("waiting", process) not in self._saved:
                self._for_client[client] = "death before waiting"

    def dies(self, process):
        self.catch_up(process)
        if process in self._may_be_waiting:
            self._awaited |= self._in_hand[process]
        for kind, client in self._unsaved[process]:
            if kind == "let go" and client in self._empty_handed and not client.take.order.name:
                self._for_client.setdefault(client, "journal away")
        for job_id, keepers in self._kept_ids.items():
            waited = process in self._may_be_waiting or job_id in self._awaited
            if process in keepers and waited:
                self._looks_abandoned[job_id] = "id kept, process dead"

    def may_claim(self, client):
        """Only how things look at this moment can excuse the key that a submit takes."""
        order, open_jobs = client.take.order, dict(self._looks_abandoned)
        if order.name:
            return
        for process in [process for process in self._unsaved if not process.dead]:
            self.catch_up(process)
        for process, facts in self._unsaved.items():
            for kind, subject in () if process is client.process else facts:
                if kind == "served":
                    open_jobs[subject] = "journal away"
                elif kind == "let go" and subject.take.order == order and not process.dead:
                    self._for_client[subject] = "journal away"
                    if subject in self._empty_handed:  # a write in doubt may open its key twice
                        bought = (
                            p.job for p in self._purchases.values() if p.call.client is subject
                        )
                        open_jobs |= {job.id: "journal away" for job in bought}
        for job_id, why in open_jobs.items():
            if self._purchases[job_id].order == order:
                self.for_merging.setdefault(job_id, why)

    # What each process knows

    def call_ended(self, call):
        client, process = call.client, call.client.process
        if call.is_submit:
            self.let_go(client)
            for job_id, status in call.shown.items():
                self._in_hand[process].add(job_id)
                if status == "failed" and job_id in self.for_merging:
                    self._decoys[job_id] = self.for_merging[job_id]
                if not self._purchases[job_id].job.inline:
                    self._learn(process, "id", (process.store, job_id))
        elif client.collects and call.shown and not (process.behind or process.dead):
            self._looks_abandoned.pop(client.job.id, None)

    def served(self, client, job):
        self._learn(client.process, "served", job.id)
        if client.collects:
            self._kept_ids.pop(job.id, None)
        elif client.take.style == "hand_off" and client.take.order.mode != "webhook":
            self.keeps_id(client.process, job)

    def keeps_id(self, process, job):
        self._kept_ids.setdefault(job.id, []).append(process)

    def polls(self, client):
        self._polls[client.process, client.job.id] += 1
        if self._polls[client.process, client.job.id] == 2:
            self.may_be_waiting(client.process)

    def may_be_waiting(self, process):
        self._may_be_waiting.add(process)

    def is_waiting(self, process):
        self._learn(process, "waiting", process)

    def let_go(self, client):
        self._learn(client.process, "let go", client)

    def catch_up(self, process):
        if not process.behind:
            self._saved.update(self._unsaved.pop(process, ()))

    def _learn(self, process, kind, subject):
        if not process.dead:
            self._unsaved[process].append((kind, subject))
            self.catch_up(process)
