"""The excuses for a key that Sume runs twice. Each is for the one job that is superseded.

There is none if the journal could have had that job's id, or if the list would have shown the job
and there was reason to look there.
"""

from typing import NamedTuple

from .schedule import VIDEO

TRUSTED_FOR = 601  # seconds: ten minutes, and a request's trip


class Purchase(NamedTuple):
    job: object
    call: object
    request: object

    @property
    def order(self):
        return self.call.client.take.order


class Repeats:
    def __init__(self, sandbox, purchases, custody):
        self.excuses = {}  # by job id
        self._sandbox, self._purchases, self._custody = sandbox, purchases, custody

    def taken_as_new(self, call, request):
        """Sume has made a job for this request, or has refused it for lack of funds."""
        for earlier in reversed(self._purchases.values()):
            job = earlier.job
            if earlier.order != call.client.take.order or job.id in self.excuses or job.refunded:
                continue
            why = self._excuse(earlier, call, request)
            if why:
                self.excuses[job.id] = why
                return

    def named_by_a_conflict(self, call, job):
        """The result of its key can now never be had. Only an operation goes without it."""
        if job.inline and not call.client.take.order.name:
            jobs = [bought.job for bought in self._purchases.values() if bought.job.key == job.key]
            self.excuses.setdefault(jobs[-1].id, "result with no job")

    def for_key(self, key):
        """A take may end with either of two jobs that one key has made."""
        jobs = (bought.job for bought in self._purchases.values())
        return [self.excuses[job.id] for job in jobs if job.key == key and job.id in self.excuses]

    def _excuse(self, earlier, call, request):
        job, maker, first = earlier
        store = call.client.process.store
        if not job.inline and (job.id in call.shown or self._custody.could_know(store, job)):
            return None
        if store is not maker.client.process.store:
            return "no shared journal"
        if job.key != request.key:
            return None
        if job.inline:
            return "result with no job" if maker is not call else None
        trusted = request.path == VIDEO and request.credential == first.credential
        if trusted and request.at < first.at + TRUSTED_FOR:
            return self._why_unrecognised(job, request.at - first.at)
        if call.listed is None or call.listed[0] < first.at:
            return None
        asked_at, got_it = call.listed
        if not got_it:
            return "list away"
        return "not yet listed" if asked_at < first.at + self._sandbox.readings.list_lag else None

    def _why_unrecognised(self, job, age):
        readings = self._sandbox.readings
        if age >= readings.key_lifetime:
            return "key forgotten early"
        if age < self._sandbox.latency and readings.overlap == "duplicate":
            return "overlap duplicated"
        if job.status == "failed" and readings.failed_key_reruns:
            return "failed key run again"
        return None
