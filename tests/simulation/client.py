"""The library's calls on a virtual clock, with a chance of death or cancellation at each wait."""

from dataclasses import dataclass, field
from functools import cache

from opentelemetry.metrics import NoOpMeterProvider
from opentelemetry.trace import NoOpTracerProvider

from sume_transport._calls.call import Target
from sume_transport._calls.wait import Follower
from sume_transport._clients.admission import Guard
from sume_transport._keys.identity import Body
from sume_transport._settings import Settings
from sume_transport._sume import routes
from sume_transport._sume.replies import Lost

from . import wire
from .loop import Delay, sleep
from .oracle import require
from .wire import Request

MOST_STEPS = 200_000
LONGEST_TRIP = 0.05  # seconds, each way

_GUARD = Guard(
    Settings(),
    {
        "journal": "memory",
        "redact_logs": False,
        "meter_provider": NoOpMeterProvider(),
        "tracer_provider": NoOpTracerProvider(),
    },
    "transport",
)
_split = cache(routes.split_url)


class NotJSON(Exception):
    """A gateway has answered with a page of its own."""


class Cancelled(BaseException):
    pass


@dataclass(eq=False)
class Call:
    """One request to the transport, with all its attempts."""

    client: "Client"
    is_submit: bool
    deadline: float
    unanswered: set = field(default_factory=set)  # the paths that would now be resent
    last_submit: object = None
    refused: list = field(default_factory=list)  # the keys that got a 402
    shown: dict = field(default_factory=dict)  # the status that Sume last gave each job
    listed: tuple | None = None  # when it last asked for the list, and whether it got it


class Client:
    """One try at a take, in one process. It stands in for a client library."""

    def __init__(self, take, host, credential, schedule, oracle):
        self.take, self.process, self.label = take, host, f"{take.label}@{host.name}"
        self.credential = credential
        self.body, self.any_body = None, False
        self.job = None  # set once the caller has its id
        self.collects = self.waits = self.cancelled = False
        self.hints = {}
        self._schedule, self._oracle, self._custody = schedule, oracle, oracle.custody
        self._steps = 0

    def request(self, path, body=None):
        return Request.to_api(path, self.credential, body)

    async def send(self, request, **settings):
        """Gives the body of a success, and raises anything else."""
        outcome = await self._for_caller(self.call(request, settings))
        if isinstance(outcome.result, Lost):
            raise outcome.result.error
        if outcome.raises or outcome.error:
            raise outcome.raises or outcome.error
        if outcome.result.body is None and request.method != "PUT":
            raise NotJSON
        return outcome.result.body

    async def follow(self, timeout, submit=None):
        """`run` the submit, or else `wait` for the job."""
        library = self.process.library
        trace = _GUARD.telemetry.start("wait", library.clock.monotonic)
        follower = Follower(Requester(self, submit), library, library.journal, trace, timeout)
        self._custody.begins_to_wait(self)
        self.process.activate(self)
        following = follower.run(resubmits=2) if submit else follower.wait(self.job.id, None)
        return await self._for_caller(following)

    async def pause(self, seconds=0, wakeup=None, *, troubles=("death", "cancel")):
        """Let time pass, unless trouble cuts it short."""
        schedule = self._schedule
        self._steps += 1
        require(self._steps < MOST_STEPS, "endless call", self.label)
        trouble = next(filter(schedule.strikes, troubles), None)
        if trouble == "cancel" and self.cancelled:  # a task is cancelled only once
            trouble = None
        if seconds or wakeup:
            early = schedule.random.random() * schedule.pick(seconds, min(seconds, LONGEST_TRIP))
            try:
                await sleep(early if trouble else seconds, wakeup)
            finally:
                self.process.activate(self)  # other processes have run meanwhile
        if trouble == "death" or self.process.dead:
            self.process.die()
        if trouble == "crash":
            self.process.exit()
        if trouble == "cancel":
            self.cancelled = True
            schedule.tell(self.label, "is cancelled")
            raise Cancelled

    async def _for_caller(self, call):
        self.hints = {}
        result = await call
        await self.pause(troubles=("death",))
        return result

    async def call(self, request, settings, watch=None):
        origin, path = _split(request.url)
        place = _GUARD.origins.locate(
            request.method, origin, path, self.process.library.upload_urls
        )
        target = Target(
            request.method,
            *place,
            credential=self.credential,
            headers={"idempotency-key": self.take.key} if place.route.paid else {},
            senders=lambda: [self.process],
            upload_url=origin + path,
        )
        call = Call(self, place.route.paid, self._schedule.loop.time + settings["max_wait"])
        if call.is_submit:
            self.hints = {}
        try:
            self.process.activate(self)
            connection = Connection(self, call, request, target, self._schedule, self._oracle)
            settings = {**settings, "resume": self.take.resume}
            if call.is_submit and self.take.step_option:
                settings["step"] = self.take.step_option
            return await _GUARD.serve(connection, settings, watch)
        finally:
            self._oracle.call_ended(call)


class Requester:
    """What `wait` and `run` see of a client. It is its own `IO`."""

    def __init__(self, client, submit):
        self.io, self._client, self._submit = self, client, submit

    async def sleep(self, seconds, wakeup=None):
        await self._client.pause(seconds, wakeup)

    async def submit(self, watch, max_wait):
        return await self._call(self._submit, watch, max_wait)

    async def get(self, path, watch, max_wait):
        return await self._call(self._client.request(path), watch, max_wait)

    async def notify(self, _status):
        await self._client.pause()

    def with_response(self, error, _response):
        return error

    async def _call(self, request, watch, max_wait):
        settings = {"raise_on": "never", "max_wait": max_wait}
        outcome = await self._client.call(request, settings, watch)
        await self._client.pause(troubles=("cancel",))  # as in a response hook
        return outcome


class Connection:
    """What one call sees of a client. It is its own `IO`."""

    def __init__(self, client, call, request, target, schedule, oracle):
        self.io, self.target = self, target
        self._client, self._call, self._request = client, call, request
        self._schedule, self._oracle = schedule, oracle

    async def sleep(self, seconds, wakeup=None):
        if isinstance(seconds, Delay):
            self._oracle.sleeps(self._call, seconds)
        await self._client.pause(seconds, wakeup)

    async def read_body(self):
        return Body(self._request.content, "application/json")

    async def hash_link(self, link, _most_bytes):
        await self._travel()
        return wire.hash_link(self._schedule.sandbox, link)

    async def send(self, send):
        schedule, call, left_at = self._schedule, self._call, self._schedule.loop.time
        self._oracle.sends(call, send.route.name)
        await self._travel()
        fault = schedule.prepare_sume(send.route.paid)
        seen, result, delay = wire.carry_out(schedule.sandbox, self._request, send)
        self._oracle.arrived(call, seen, left_at, fault)
        await self._travel(delay)
        if not isinstance(result, Lost):
            self._oracle.answered(call, seen, left_at, result.body)
        return result

    async def _travel(self, delay=0):
        await self._client.pause(delay + self._schedule.random.uniform(0, LONGEST_TRIP))
