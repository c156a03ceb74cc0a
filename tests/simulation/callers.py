"""Programs that try until they have what they want: a service, a pipeline and a film."""

import itertools
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass
from functools import partial

import sume_transport as sume
from sume_transport.testing import Sandbox

from .client import Cancelled, Client, NotJSON
from .loop import sleep
from .oracle import require, status_in
from .processes import Died, Process, Store, new_run
from .schedule import MIXED, PASSING_FAILURES, PHOTOS, VIDEO, Order, Slot, Take
from .wire import API, MEDIA, Request

REPLAY = "film"
MOST_TRIES = 40
HASTY_TRIES = 4  # later ones give the library all the time that it needs
TROUBLE = (Cancelled, sume.SumeError, ConnectionError, NotJSON)
PAUSES = (0, 0, 1, 1, 20, 20, 400, 7200)  # seconds before another try


class GaveUp(Exception):
    """A program's own poll loop has stopped, with the job unfinished. It still has the id."""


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

    def _client(self, take, host, job=None):
        """With a `job`, it goes on with that job's id and submits nothing."""
        # Only a name outlasts a change of credential.
        credential = "old" if take.unnamed else self._pick("old", "old", "old", "new")
        credential = take.order.account or credential
        client = Client(take, host, credential, self._schedule, self._oracle)
        client.job, client.collects = job, job is not None
        return client

    def _take(self, label, order, style, resume, key_kinds, run=None):
        kind = self._schedule.choose("key", *key_kinds)
        return Take(label, order, style, resume, run, kind, self._schedule.new_key(kind))

    def _goes_without(self, client, error):
        self._schedule.tell(client.label, f"gets {type(error).__name__}")
        said = " ".join([str(error), *getattr(error, "__notes__", ())])
        # An error may also name a job that has failed, or in a replay another take's.
        is_its_own = "had failed" not in said and "Nothing was sent" not in said
        named = self._oracle.job_in(said)
        if named and is_its_own and client.waits and not client.job:
            self._has_id(client, named)
        self._oracle.custody.goes_without(client)
        if isinstance(error, sume.InsufficientCredits):
            self._schedule.sandbox.top_up(self._pick(0, 1, 100))
            client.take.key = self._schedule.new_key(client.take.key_kind)  # Sume may keep the 402

    def _has_id(self, client, job):
        client.job = job
        self._oracle.custody.given(client, job)

    async def _try(self, client, hasty):
        pick, order, style = self._pick, client.take.order, client.take.style
        timeout = pick(1, 12, 1800, 1800) if hasty else 1800
        if client.job:
            self._schedule.tell(client.label, f"goes on with {client.job.id[:8]}")
            return await self._finish(client, timeout, hasty)
        fields = [("prompt", order.prompt), ("mode", order.mode)]
        if order.name:
            fields.append(("draft", pick(1, 1, 1, 2)))
            client.any_body = pick(False, True)
        if order.photo:
            fields.append(("image_url", await self._upload(client, order.photo)))
        client.body = dict(fields if client.take.key else pick(fields, fields, fields[::-1]))
        submit = client.request(order.path, client.body)
        plan = f"{style} within {timeout} s: {order} {client.body.get('draft', '')}"
        options = ("any_body" * client.any_body, "resume" * client.take.resume, client.take.key)
        self._schedule.tell(client.label, " ".join(["tries", plan, *filter(None, options)]))
        with sume.operation(order.name, any_body=client.any_body) if order.name else nullcontext():
            if style == "run":
                return self._oracle.job_in((await client.follow(timeout, submit)).raw)
            limits = {"max_wait": min(timeout, 600), "max_attempts": pick(1, 2, 6)}
            answer = await client.send(submit, **limits)
        job = self._oracle.job_in(answer)
        if style == "hand_off" or status_in(answer) == "completed":
            return job
        self._has_id(client, job)
        await client.pause(pick(0, 0, 2), troubles=("death", "crash"))
        return await self._finish(client, timeout, hasty)

    async def _finish(self, client, timeout, hasty):
        style = client.take.style
        polls = style == "poll" or (style == "hand_off" and self._pick(False, True))
        await (self._poll(client, hasty) if polls else client.follow(timeout))
        return client.job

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
        pick, job = self._pick, f"/v1/jobs/{client.job.id}"
        path, wants_result = pick((job, False), (f"{job}/status", False), (f"{job}/status", True))
        patience = pick(1, 3, None, None, None) if hasty else None
        stops_at_errors = hasty and pick(False, True)
        for polls in itertools.count(1):
            try:
                limits = {"max_wait": 30, "max_attempts": pick(1, 6)}
                status = status_in(await client.send(client.request(path), **limits))
            except sume.JobFailed:
                raise
            except TROUBLE as error:
                if stops_at_errors:
                    raise GaveUp from error
                status = None
            if status == "completed" and not wants_result:
                return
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
        if orders[0].name and self._schedule.choose("two_accounts", False, False, True):
            orders.append(orders[0]._replace(account=Sandbox.OTHER_API_KEY))
        for label in self._schedule.choose("callers", "A", "AB", "ABC", "ABCD"):
            take = self._caller(label, self._pick(*orders))
            self._oracle.wants(take)
            self._schedule.loop.spawn(self._pursue(take))

    def _caller(self, label, order):
        schedule = self._schedule
        mixed = schedule.resume == MIXED
        resume = self._pick(False, True) if mixed else schedule.resume
        if order.mode == "webhook":
            style = "run" if resume else "hand_off"
        else:  # `resume=True` is a promise to wait
            style = schedule.choose("style", "poll", "wait", "run", *["hand_off"] * (not resume))
        if order.name:
            key_kinds = (None, None, "uuid")  # which gives way to the name
        elif order.photo or mixed:
            key_kinds = (None,)  # Sume would refuse a stored key with a new link
        else:
            key_kinds = (None, None, None, "uuid", "other")
        return self._take(label, order, style, resume, key_kinds)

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
        stores_id = self._pick(False, False, True)  # where it outlasts the process
        job = host = None
        for tries in range(MOST_TRIES):
            if job and host.dead and not stores_id:
                self._oracle.custody.loses_id(take, job)
                job = None
            if stores_id or not job:
                host = self._host()
            client, hasty = self._client(take, host, job), tries < HASTY_TRIES
            try:
                job = await self._try(client, hasty)
            except sume.JobFailed as failure:
                self._oracle.heard_failure(client, failure)
                if failure.category not in PASSING_FAILURES or not failures_to_retry:
                    self._oracle.custody.stops(take)
                    return
                job, failures_to_retry = None, failures_to_retry - 1
            except (Died, GaveUp, *TROUBLE) as error:
                self._goes_without(client, error)
                if take.order.name and isinstance(error, sume.IdempotencyConflict) and error.job_id:
                    return
                if "has been sent with several API keys" in str(error):  # which a person resolves
                    return
                may_resubmit = take.key or take.order.name or (take.resume and client.waits)
                job = None if may_resubmit and self._pick(False, True) else client.job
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
        client = self._client(submitter.take, self._host(), job)
        self._schedule.tell(client.label, f"collects {job.id[:8]}")
        try:
            await self._finish(client, self._pick(1, 1800), hasty=False)
        except sume.JobFailed as failure:
            self._oracle.heard_failure(client, failure)
        except (Died, *TROUBLE) as error:
            self._goes_without(client, error)
        else:
            self._oracle.served(client, job)


class Pipeline(Program):
    """Inside `replay`: for each product, upload a photo, make an image, and make a clip of that.

    The products go to a pool of processes. The program starts from the top until a run succeeds.
    """

    def start(self):
        pick = self._pick
        path, mode = self._schedule.pick_path(), pick("async", "async", "sync")
        self._plan(Order(path, "image", mode))
        self._style = self._schedule.choose("style", "poll", "wait", "run")
        self._key_kinds = [pick(None, None, "uuid")]  # which gives way to the name
        self._schedule.loop.spawn(self._run_until_done(self._successes))

    def _plan(self, image):
        photos = self._pick(PHOTOS[:1], PHOTOS[:1] * 2, PHOTOS[:1] * 2, (*PHOTOS, PHOTOS[0]))
        self._products = [image._replace(photo=photo) for photo in photos]
        self._successes = self._pick(1, 2)

    def _next_run(self):
        """Returns the run, and its pieces of work."""
        products = zip("ABC", self._products, strict=False)
        pieces = [partial(self._make, label, order) for label, order in products]
        return new_run(REPLAY, self._schedule.loop.now()), pieces

    async def _run_until_done(self, successes):
        loop = self._schedule.loop
        for runs in range(MOST_TRIES):
            self._schedule.tell("", f"run {runs + 1} starts")
            (run, pieces), made, hasty = self._next_run(), [], runs < HASTY_TRIES
            in_turn, tasks = self._pick(False, True), []
            for piece in pieces:
                tasks.append(loop.spawn(self._work_on(piece, run, made, hasty)))
                if in_turn:
                    await tasks[-1].join()
            for task in tasks:
                await task.join()
            self._end_run()
            successes -= len(made) == len(pieces)
            if not successes:
                return
            await sleep(self._pick(*PAUSES) if hasty else 60)
        require(False, "never served", f"the program ran {MOST_TRIES} times")

    def _end_run(self):
        in_a_notebook = self._pick(False, False, True)
        for host in self._hosts.values():
            host.run = None
            if not in_a_notebook:
                with suppress(Died):
                    host.exit()

    async def _work_on(self, piece, run, made, hasty):
        await sleep(self._pick(0, 0, 0, 1, 15))
        host = self._host()
        host.run = run
        with suppress(Died, GaveUp, *TROUBLE):
            await piece(host, hasty)
            made.append(piece)

    async def _make(self, label, order, host, hasty):
        image = await self._stage(self._take_in(host, label, order), host, hasty)
        if image:
            await self._stage(self._take_in(host, label.lower(), _clip_of(image)), host, hasty)

    def _take_in(self, host, label, order):
        resume = self._schedule.resume
        return self._take(label, order, self._style, resume, self._key_kinds, host.run)

    async def _stage(self, take, host, hasty):
        """Returns the job, or None if it has failed. The program may retry before it gives up."""
        self._oracle.wants(take)
        job = cut_short = None
        for retries_left in reversed(range(self._pick(1, 1, 4))):
            client = self._client(take, host, job)
            try:
                job = await self._try(client, hasty)
            except sume.JobFailed as failure:
                self._oracle.heard_failure(client, failure)
                if failure.category not in PASSING_FAILURES:
                    break
                job = None
            except (Died, GaveUp, *TROUBLE) as error:
                self._goes_without(client, error)
                if isinstance(error, Died) or not retries_left:
                    raise
                job = client.job
                if job and client.waits and (take.resume or self._pick(False, True)):
                    # The same submit again is a retry with `resume=True`, and raises without.
                    job, cut_short = None, job
                elif cut_short and getattr(error, "job_id", None) == cut_short.id:
                    job = cut_short
            else:
                self._oracle.served(client, job)
                return job
            await client.pause(self._pick(0, 1, 20), troubles=("death", "crash"))
        return None


@dataclass
class Scene:
    name: str
    order: Order
    candidates: int
    has_step: bool


class Film(Pipeline):
    """For each scene, make some candidates from one request, and a clip of the first.

    A scene's step may be entered several times at once, as when a queue delivers a task twice.
    Between runs a scene may be reworded, or given the step that it was made without.
    """

    def _plan(self, image):
        pick = self._pick
        self._began_with_steps = steps = self._schedule.choose("began_with_steps", False, True)
        image = image._replace(photo=pick(None, None, PHOTOS[0]))
        self._scenes = [Scene(name, image, pick(1, 2, 2, 3), steps) for name in pick("A", "AB")]
        self._successes, self._is_first_run = pick(1, 2) + (not steps), True

    def _next_run(self):
        pick, pieces = self._pick, []
        for scene in self._scenes:
            if not self._is_first_run:
                scene.has_step |= pick(False, True, True)
                scene.order = scene.order._replace(prompt=pick(*["image"] * 4, "reworded"))
            entries = self._schedule.choose("entries", 1, 1, 2, 3) if scene.has_step else 1
            pieces += [partial(self._shoot, scene, entry) for entry in range(entries)]
        self._schedule.random.shuffle(pieces)
        self._is_first_run = False
        # Only inside the replay can a new step adopt a take.
        in_replay = not self._began_with_steps or pick(False, True)
        return new_run(REPLAY, self._schedule.loop.now()) if in_replay else None, pieces

    async def _shoot(self, scene, entry, host, hasty):
        whole_name = f"{REPLAY}/{scene.name}"
        spellings = [[whole_name], [REPLAY, scene.name], *[[scene.name]] * bool(host.run)]
        blocks = self._pick(*spellings) if scene.has_step else []
        on_request = blocks and self._schedule.choose("step_option", False, False, True)
        option = blocks.pop() if on_request else None

        takes = []

        async def make(label, order):
            take = self._take_in(host, f"{label}{len(takes) + 1}" + "'" * entry, order)
            # After a failure that is worth a retry, the next identical request is that retry.
            number = sum(earlier.order == order and earlier.is_served for earlier in takes)
            if scene.has_step:
                take.slot, take.step_option = Slot(scene.name, order, number), option
            takes.append(take)
            return await self._stage(take, host, hasty)

        how = f"steps {blocks}, step={option}, {'in the' if host.run else 'with no'} replay"
        self._schedule.tell(scene.name + "'" * entry + f"@{host.name}", f"begins: {how}")
        with ExitStack() as stack:
            for name in blocks:
                stack.enter_context(sume.step(name))
            count = 1 if option else scene.candidates  # each `step=` is an entry by itself
            images = [await make(scene.name, scene.order) for _ in range(count)]
            if images[0]:
                await make(scene.name.lower(), _clip_of(images[0]))


def _clip_of(image):
    return Order(VIDEO, f"clip of {MEDIA}/artifacts/{image.artifact_id}", "async")
