"""The application: each caller tries, in any process, until it has what it wants."""

import itertools
import json
from contextlib import nullcontext

import httpx

import sume_transport as sume

from .client import Cancelled, Client
from .loop import sleep
from .oracle import require, status_in
from .processes import Died, Process, Store
from .schedule import PASSING_FAILURES

MOST_TRIES = 40
HASTY_TRIES = 4  # later ones give the library all the time that it needs
TROUBLE = (Cancelled, sume.SumeError, httpx.HTTPError, json.JSONDecodeError)


class Application:
    def __init__(self, schedule, oracle):
        self._schedule, self._pick, self._oracle = schedule, schedule.pick, oracle
        self._store = Store()
        self._names = (f"p{number}" for number in itertools.count(1))
        self._hosts = {}

    def run(self):
        for take in self._schedule.takes:
            self._schedule.loop.spawn(self._pursue(take))
        self._schedule.loop.run()

    async def _pursue(self, take):
        await sleep(self._pick(0, 0, 1, 15, 300))
        failures_to_retry = self._pick(0, 1, 2)
        for tries in range(MOST_TRIES):
            client, hasty = self._client(take), tries < HASTY_TRIES
            try:
                job = await self._try(client, hasty)
            except sume.JobFailed as failure:
                self._oracle.heard_failure(client, failure)
                if failure.category not in PASSING_FAILURES or not failures_to_retry:
                    return
                failures_to_retry -= 1
            except (Died, *TROUBLE) as error:
                self._oracle.left_without(client, error)
                if take.order.name and isinstance(error, sume.IdempotencyConflict) and error.job_id:
                    return
                if isinstance(error, sume.InsufficientCredits):
                    self._schedule.sandbox.top_up(self._pick(0, 1, 10))
            else:
                self._oracle.served(client, job)
                if take.style == "hand_off" and not job.inline and self._pick(False, True):
                    await self._collect(take, job)
                return
            await sleep(self._pick(0, 0, 1, 1, 20, 20, 400, 7200) if hasty else 60)
        require(False, "never served", f"{take.label} tried {MOST_TRIES} times")

    async def _try(self, client, hasty):
        pick, order, style = self._pick, client.take.order, client.take.style
        timeout = pick(1, 12, 1800, 1800) if hasty else 1800
        fields = [("prompt", order.prompt), ("mode", order.mode)]
        if order.name:
            fields.append(("upload", pick(1, 1, 1, 2)))
            client.any_body = pick(False, True)
        client.body = dict(pick(fields, fields, fields[::-1]))
        content = json.dumps(client.body).encode()
        submit = client.request(order.path, pick(content, iter([content])))
        plan = f"{style} within {timeout} s: {client.body} {'any_body' * client.any_body}"
        self._schedule.tell(client.label, f"tries {plan}")
        with sume.operation(order.name, any_body=client.any_body) if order.name else nullcontext():
            if style == "run":
                return self._oracle.job_in((await client.follow(timeout, submit)).raw)
            limits = {"max_wait": min(timeout, 600), "max_attempts": pick(1, 2, 6)}
            answer = await client.send(submit, **limits)
        job = self._oracle.job_in(answer)
        if style != "hand_off" and status_in(answer) != "completed":
            client.job = job
            await (self._poll(client) if style == "poll" else client.follow(timeout))
        return job

    async def _poll(self, client):
        """The application's own loop. It has the job's id, so only death makes it submit again."""
        path, unfinished = f"/v1/jobs/{client.job.id}{self._pick('', '/status')}", 0
        while True:
            self._oracle.excuses.polls(client)
            try:
                if status_in(await client.send(client.request(path), max_wait=30)) == "completed":
                    return
                unfinished += 1
            except sume.JobFailed:
                raise
            except TROUBLE:
                pass
            if unfinished == 2:
                self._oracle.excuses.is_waiting(client.process)
            await client.pause(self._schedule.sandbox.poll_after, troubles=("death",))

    async def _collect(self, take, job):
        """Someone else follows a job that was handed off, by its id, and never submits."""
        await sleep(self._pick(0, 1, 20))
        client, timeout = self._client(take), self._pick(None, 1, 1800)
        client.job, client.collects = job, True
        self._schedule.tell(client.label, f"collects {job.id[:8]}")
        self._oracle.excuses.keeps_id(client.process, job)
        try:
            await (client.follow(timeout) if timeout else self._poll(client))
        except sume.JobFailed as failure:
            self._oracle.heard_failure(client, failure)
        except (Died, *TROUBLE) as error:
            self._oracle.left_without(client, error)
        else:
            self._oracle.served(client, job)

    def _client(self, take):
        schedule, slot = self._schedule, self._pick(*range(self._schedule.hosts))
        if slot not in self._hosts or self._hosts[slot].dead:
            name, store = next(self._names), self._store if schedule.shared_journal else Store()
            self._hosts[slot] = Process(name, store, schedule, self._oracle.excuses)
        # Only a name outlasts a change of credential.
        credential = self._pick("old", "old", "old", "new") if take.order.name else "old"
        return Client(take, self._hosts[slot], credential, schedule, self._oracle)
