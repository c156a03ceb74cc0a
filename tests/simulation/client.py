"""The library's flows, run step by step, with a chance of death or cancellation at each."""

from dataclasses import dataclass, field
from functools import cache, partial

from opentelemetry.metrics import NoOpMeterProvider
from opentelemetry.trace import NoOpTracerProvider

from sume_transport import JournalError
from sume_transport._calls import origins
from sume_transport._calls.call import Target
from sume_transport._calls.follow import Follower
from sume_transport._calls.guard import Guard
from sume_transport._flow.steps import Ask, HashLink, Lost, Pause, ReadBody
from sume_transport._keys.identity import Body
from sume_transport._settings import Settings

from . import wire
from .loop import sleep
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
_split = cache(origins.split)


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
    """One try at a take, in one process. It stands in for a client library and for our drivers."""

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
        outcome = await self._for_caller(self._call(request, settings))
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
        writer = library.writer(_GUARD.journal)
        follower = Follower(library, writer, trace, timeout, lambda error, _: error)
        flow = follower.run(resubmits=2) if submit else follower.wait(self.job.id, None)
        self._custody.begins_to_wait(self)
        return await self._for_caller(self._drive(flow, partial(self._ask, follower, submit)))

    async def pause(self, seconds=0, wakeup=None, *, troubles=("death", "cancel")):
        """Let time pass, unless trouble cuts it short."""
        schedule = self._schedule
        trouble = next(filter(schedule.strikes, troubles), None)
        if trouble == "cancel" and self.cancelled:  # a task is cancelled only once
            trouble = None
        if seconds or wakeup:
            early = schedule.random.random() * schedule.pick(seconds, min(seconds, LONGEST_TRIP))
            await sleep(early if trouble else seconds, wakeup)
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

    async def _call(self, request, settings, watch=None):
        origin, path = _split(request.url)
        place = _GUARD.origins.locate(
            request.method, origin, path, self.process.library.upload_urls
        )
        target = Target(
            request.method,
            *place,
            credential=self.credential,
            callers_key=self.take.key if place.route.paid else None,
            senders=lambda: [self.process],
            upload_url=origin + path,
        )
        call = Call(self, place.route.paid, self._schedule.loop.time + settings["max_wait"])
        if call.is_submit:
            self.hints = {}
        try:
            flow = _GUARD.serve(target, {**settings, "resume": self.take.resume}, watch)
            return await self._drive(flow, partial(self._exchange, call, request), call)
        finally:
            self._oracle.call_ended(call)

    async def _drive(self, flow, perform, call=None):
        resume, result = flow.send, None
        try:
            while True:
                self.process.activate(self)
                try:
                    step = resume(result)
                except StopIteration as end:
                    return end.value
                self._steps += 1
                require(self._steps < MOST_STEPS, "endless call", self.label)
                if call and isinstance(step, Pause) and not step.on_others:
                    self._oracle.sleeps(call, step.seconds)
                try:
                    if isinstance(step, Pause):
                        result = await self.pause(step.seconds, step.wakeup)
                    else:
                        result = await perform(step)
                    resume = flow.send
                except (Cancelled, JournalError) as error:
                    resume, result = flow.throw, error
        finally:
            self.process.activate(self)
            flow.close()

    async def _ask(self, follower, submit, step):
        if not isinstance(step, Ask):
            return await self.pause()
        request = self.request(step.path) if step.path else submit
        settings = {"raise_on": "never", "max_wait": step.max_wait}
        outcome = await self._call(request, settings, follower.watch)
        await self.pause(troubles=("cancel",))  # as in a response hook
        return outcome

    async def _exchange(self, call, request, step):
        schedule, left_at = self._schedule, self._schedule.loop.time
        if isinstance(step, ReadBody):
            return Body(request.content, "application/json")
        if not isinstance(step, HashLink):
            self._oracle.sends(call, step.route.name)
        await self.pause(schedule.random.uniform(0, LONGEST_TRIP))
        if isinstance(step, HashLink):
            return wire.hash_link(schedule.sandbox, step.link)
        fault = schedule.prepare_sume(step.route.paid)
        seen, result, delay = wire.carry_out(schedule.sandbox, request, step)
        self._oracle.arrived(call, seen, left_at, fault)
        await self.pause(delay + schedule.random.uniform(0, LONGEST_TRIP))
        if not isinstance(result, Lost):
            self._oracle.answered(call, seen, left_at, result.body)
        return result
