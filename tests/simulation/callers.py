"""Programs that try until they have what they want: a service, and a replayed pipeline."""

import itertools
from contextlib import nullcontext, suppress

import sume_transport as sume

from .client import Cancelled, Client, NotJSON
from .loop import sleep
from .oracle import require, status_in
from .processes import Died, Process, Run, Store
from .schedule import PASSING_FAILURES, PHOTOS, VIDEO, Order, Take
from .wire import API, MEDIA, Request

MOST_TRIES = 40
HASTY_TRIES = 4  # later ones give the library all the time that it needs
TROUBLE = (Cancelled, sume.SumeError, ConnectionError, NotJSON)
PAUSES = (0, 0, 1, 1, 20, 20, 400, 7200)  # seconds before another try


class GaveUp(Exception):
    """A program's own poll loop has stopped, with the job unfinished."""


class PollLost(GaveUp):
    """It has stopped because a poll raised a network error."""


class Program:
    """One try at a take, in each of the ways that people write it."""

    def __init__(self, schedule, oracle):
        self._schedule, self._pick, self._oracle = schedule, schedule.pick, oracle
        self._store = Store()
        self._names = (f"p{number}" for number in itertools.count(1))
        self._hosts = {}

    def _host(self):
        schedule, slot = self._schedule, self._pick(*range(self._schedule.hosts))
        if slot not in self._hosts or self._hosts[slot].dead:
            store = self._store if schedule.shared_journal else Store()
            self._hosts[slot] = Process(next(self._names), store, schedule, self._oracle.custody)
        return self._hosts[slot]

    def _client(self, take, host):
        # Only a name outlasts a change of credential.
        credential = "old" if take.inferred else self._pick("old", "old", "old", "new")
        return Client(take, host, credential, self._schedule, self._oracle)

    def _left_without(self, client, error):
        self._schedule.tell(client.label, f"gets {type(error).__name__}")
        polling = isinstance(error, GaveUp)
        self._oracle.custody.left_without(client, polling, isinstance(error, PollLost))
        if isinstance(error, sume.InsufficientCredits):
            self._schedule.sandbox.top_up(self._pick(0, 1, 100))

    async def _try(self, client, hasty):
        pick, order, style = self._pick, client.take.order, client.take.style
        timeout = pick(1, 12, 1800, 1800) if hasty else 1800
        fields = [("prompt", order.prompt), ("mode", order.mode)]
        if order.name:
            fields.append(("draft", pick(1, 1, 1, 2)))
            client.any_body = pick(False, True)
        if order.photo:
            fields.append(("image_url", await self._upload(client, order.photo)))
        client.body = dict(pick(fields, fields, fields[::-1]))
        submit = client.request(order.path, client.body)
        plan = f"{style} within {timeout} s: {order} {client.body.get('draft', '')}"
        self._schedule.tell(client.label, f"tries {plan} {'any_body' * client.any_body}")
        with sume.operation(order.name, any_body=client.any_body) if order.name else nullcontext():
            if style == "run":
                return self._oracle.job_in((await client.follow(timeout, submit)).raw)
            limits = {"max_wait": min(timeout, 600), "max_attempts": pick(1, 2, 6)}
            answer = await client.send(submit, **limits)
        job = self._oracle.job_in(answer)
        if style != "hand_off" and status_in(answer) != "completed":
            client.job = job
            await client.pause(pick(0, 0, 2), troubles=("death", "crash"))
            await (self._poll(client, hasty) if style == "poll" else client.follow(timeout))
        return job

    async def _upload(self, client, photo):
        """By any of Sume's three ways. A replay may also PUT past the library."""
        way, kind = self._pick("ticket", "asset", "direct"), {"content-type": "image/png"}
        size = {"size_bytes": len(photo)}

        async def ask(request):
            return (await client.send(request, max_wait=600))["data"]

        if way == "direct":
            headers = {"x-api-key": client.credential, **kind}
            stored = await ask(Request("POST", f"{API}/v1/files/upload", headers, photo))
            return stored["public_url"]
        path = "/v1/files/generate-upload-url" if way == "ticket" else "/v1/assets/upload-url"
        ticket = await ask(client.request(path, {"content_type": "image/png", **size}))
        url = ticket["upload_url"] if way == "ticket" else ticket["upload"]["url"]
        put = Request("PUT", url, {**kind, "content-length": str(len(photo))}, photo)
        if client.take.run and self._pick(False, False, True):
            self._schedule.sandbox.begin(*put)
        else:
            await client.send(put, max_wait=600)
        if way == "ticket":
            return ticket["public_url"]
        done = await ask(client.request(f"/v1/assets/{ticket['asset']['id']}/complete", size))
        return done["asset"]["url"]

    async def _poll(self, client, hasty):
        """The program's own loop, which may give up, and may go on to ask for the result."""
        pick, custody, job = self._pick, self._oracle.custody, f"/v1/jobs/{client.job.id}"
        path, wants_result = pick((job, False), (f"{job}/status", False), (f"{job}/status", True))
        patience = pick(1, 3, None, None, None) if hasty else None
        stops_at_errors = hasty and pick(False, True)
        for polls in itertools.count(1):
            custody.polls(client)
            try:
                limits = {"max_wait": 30, "max_attempts": pick(1, 6)}
                status = status_in(await client.send(client.request(path), **limits))
            except sume.JobFailed:
                raise
            except TROUBLE as error:
                if stops_at_errors:
                    raise (PollLost if isinstance(error, ConnectionError) else GaveUp) from error
                status = None
            if status == "completed" and not wants_result:
                return
            custody.polled(client, status)
            if status == "completed":
                path, wants_result = f"{job}/result", False
            elif polls == patience:
                raise GaveUp
            pause = 0 if status == "completed" else self._schedule.sandbox.poll_after
            await client.pause(pause, troubles=("death", "crash"))


class Service(Program):
    """Callers that each try, in any process, until they are served."""

    def start(self):
        orders = [self._order(number) for number in range(self._pick(1, 1, 2))]
        for label in self._pick("A", "AB", "ABC", "ABCD"):
            order = self._pick(*orders)
            style = self._schedule.pick_style("poll", "wait", "run", "hand_off")
            take = Take(label, order, "hand_off" if order.mode == "webhook" else style)
            self._oracle.wants(take)
            self._schedule.loop.spawn(self._pursue(take))

    def _order(self, number):
        pick, schedule = self._pick, self._schedule
        named = not schedule.shared_journal or schedule.random.random() < 0.3
        mode = pick("async", "async", "async", "async", "sync", "webhook")
        photo = pick(None, None, None, PHOTOS[number])
        prompt = "fox" if named or photo else ("fox", "owl")[number]
        return Order(schedule.pick_path(), prompt, mode, photo, f"order-{number}" * named or None)

    async def _pursue(self, take):
        await sleep(self._pick(0, 0, 1, 15, 300))
        failures_to_retry = self._pick(0, 1, 2)
        stays_in = None  # a function that retries after a lost poll is still in its process
        for tries in range(MOST_TRIES):
            host = stays_in if stays_in and not stays_in.dead else self._host()
            client, hasty = self._client(take, host), tries < HASTY_TRIES
            try:
                job = await self._try(client, hasty)
            except sume.JobFailed as failure:
                self._oracle.heard_failure(client, failure)
                if failure.category not in PASSING_FAILURES or not failures_to_retry:
                    self._oracle.custody.stops(take)
                    return
                failures_to_retry -= 1
            except (Died, GaveUp, *TROUBLE) as error:
                self._left_without(client, error)
                if take.order.name and isinstance(error, sume.IdempotencyConflict) and error.job_id:
                    return
                if isinstance(error, PollLost):
                    stays_in = host
            else:
                self._oracle.served(client, job)
                if take.style == "hand_off" and not job.inline:
                    await self._hand_off(client, job)
                return
            await sleep(self._pick(*PAUSES) if hasty else 60)
        require(False, "never served", f"{take.label} tried {MOST_TRIES} times")

    async def _hand_off(self, submitter, job):
        """Someone else may follow the job by its id, and never submits."""
        with suppress(Died):
            await submitter.pause(self._pick(0, 1, 20), troubles=("death", "crash"))
        if self._pick(False, True):
            return
        client, timeout = self._client(submitter.take, self._host()), self._pick(None, 1, 1800)
        client.job, client.collects = job, True
        self._schedule.tell(client.label, f"collects {job.id[:8]}")
        try:
            await (client.follow(timeout) if timeout else self._poll(client, hasty=False))
        except sume.JobFailed as failure:
            self._oracle.heard_failure(client, failure)
        except (Died, *TROUBLE) as error:
            self._left_without(client, error)
        else:
            self._oracle.served(client, job)


class Pipeline(Program):
    """Inside `replay`: for each product, upload a photo, make an image, and make a clip of that.

    The products go to a pool of processes. The program starts from the top until a run succeeds.
    """

    def start(self):
        pick = self._pick
        path, mode = self._schedule.pick_path(), pick("async", "async", "sync")
        photos = pick(PHOTOS[:1], PHOTOS[:1] * 2, PHOTOS[:1] * 2, (*PHOTOS, PHOTOS[0]))
        self._products = [Order(path, "image", mode, photo) for photo in photos]
        self._style = self._schedule.pick_style("poll", "wait", "run")
        self._schedule.loop.spawn(self._run_until_done(pick(1, 2)))

    async def _run_until_done(self, successes):
        loop = self._schedule.loop
        for runs in range(MOST_TRIES):
            run, made, hasty = Run(loop.now()), [], runs < HASTY_TRIES
            self._schedule.tell("", f"run {runs + 1} starts")
            in_turn, tasks = self._pick(False, True), []
            for label, order in zip("ABC", self._products, strict=False):
                tasks.append(loop.spawn(self._make(label, order, run, made, hasty)))
                if in_turn:
                    await tasks[-1].join()
            for task in tasks:
                await task.join()
            succeeded = len(made) == len(self._products)
            self._end(run, succeeded)
            successes -= succeeded
            if not successes:
                return
            await sleep(self._pick(*PAUSES) if hasty else 60)
        require(False, "never served", f"the pipeline ran {MOST_TRIES} times")

    def _end(self, run, succeeded):
        run.ended, in_a_notebook = True, self._pick(False, False, True)
        for host in self._hosts.values():
            host.run = None
            if not in_a_notebook:
                with suppress(Died):
                    host.exit(by_exception=not succeeded)

    async def _make(self, label, order, run, made, hasty):
        host = self._host()
        host.run = run
        with suppress(Died, GaveUp, *TROUBLE):
            image = await self._stage(Take(label, order, self._style, run), host, hasty)
            if image:
                clip = Order(VIDEO, f"clip of {MEDIA}/artifacts/{image.artifact_id}", "async")
                await self._stage(Take(label.lower(), clip, self._style, run), host, hasty)
            made.append(label)

    async def _stage(self, take, host, hasty):
        """Gives the job, or None if it has failed. The program may retry before it gives up."""
        self._oracle.wants(take)
        for retries_left in reversed(range(self._pick(1, 1, 3))):
            client = self._client(take, host)
            try:
                job = await self._try(client, hasty)
            except sume.JobFailed as failure:
                self._oracle.heard_failure(client, failure)
                if failure.category not in PASSING_FAILURES:
                    break
            except (Died, GaveUp, *TROUBLE) as error:
                self._left_without(client, error)
                # A loop that just stops polling tells us nothing, so only a new run is free.
                if not (retries_left and isinstance(error, (PollLost, *TROUBLE))):
                    raise
            else:
                self._oracle.served(client, job)
                return job
            await client.pause(self._pick(0, 1, 20), troubles=("death", "crash"))
        return None
