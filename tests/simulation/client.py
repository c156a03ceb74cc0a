"""The library's flows, run step by step, with a chance of death or cancellation at each."""

from contextlib import closing
from dataclasses import dataclass, field
from functools import cache, partial

import httpx
from opentelemetry.metrics import NoOpMeterProvider
from sume_transport._httpx.guard import WATCH, Guard

from sume_transport import JournalError
from sume_transport._calls import process
from sume_transport._calls.call import Outcome
from sume_transport._calls.follow import Follower
from sume_transport._flow.steps import Ask, Lost, Pause, ReadBody, Send, Work
from sume_transport._settings import Settings

from .loop import sleep
from .oracle import require

MOST_STEPS = 200_000
LONGEST_TRIP = 0.05  # seconds, each way

_OPTIONS = {"journal": "memory", "redact_logs": False, "meter_provider": NoOpMeterProvider()}
_GUARD = Guard(Settings(), _OPTIONS, "transport")
_TIMEOUT = {"timeout": httpx.Timeout(5).as_dict()}
_url = cache(httpx.URL("https://api.sume.com").join)


class Cancelled(BaseException):
    pass


@dataclass(eq=False)
class Call:
    """One request to the transport, with all its attempts."""

    client: "Client"
    is_submit: bool
    began: float
    max_wait: float
    tried: set = field(default_factory=set)  # the kinds of request that would now be resent
    last_submit: object = None
    refused: list = field(default_factory=list)  # the keys that got a 402
    shown: dict = field(default_factory=dict)  # the status that Sume last gave each job
    ended: bool = False


class Client:
    """One try at a take, in one process. It stands in for httpx's client and for our drivers."""

    def __init__(self, take, host, credential, schedule, oracle):
        self.take, self.process, self.label = take, host, f"{take.label}@{host.name}"
        self.body, self.any_body = None, False
        self.job = None  # set once the caller has its id
        self.collects = self.on_way_out = False
        self.hints = {}
        self._schedule, self._oracle, self._excuses = schedule, oracle, oracle.excuses
        self._headers = {"x-api-key": credential}
        self._cancelled = False
        self._steps = 0

    def request(self, path, content=None):
        options = {"headers": self._headers, "content": content, "extensions": _TIMEOUT}
        return httpx.Request("POST" if content else "GET", _url(path), **options)

    async def send(self, request, **settings):
        response = await self._for_caller(self._call(request, **settings))
        response.read()
        return response.raise_for_status().json()

    async def follow(self, timeout, submit=None):
        """`run` the submit, or else `wait` for the job."""
        library = self.process.library
        trace = _GUARD.telemetry.start("wait", library.clock.monotonic)
        follower = Follower(library, library.keys(self.process), trace, timeout, resume=True)
        flow = follower.run(resubmits=2) if submit else follower.wait(self.job.id)
        self._excuses.may_be_waiting(self.process)
        try:
            return await self._for_caller(self._drive(flow, partial(self._ask, follower, submit)))
        finally:
            self._excuses.is_waiting(self.process)
            self._excuses.let_go(self)

    async def pause(self, seconds=0, bell=None, *, troubles=("death", "cancel")):
        """Let time pass, unless trouble cuts it short."""
        schedule = self._schedule
        trouble = next(filter(schedule.strikes, troubles), None)
        if trouble == "cancel" and self._cancelled:  # a task is cancelled only once
            trouble = None
        if seconds or bell:
            await sleep(seconds * schedule.random.random() if trouble else seconds, bell)
        if trouble == "death" or self.process.dead:
            self.process.die()
        if trouble == "cancel":
            self._cancelled, self.on_way_out = True, troubles == ("cancel",)
            schedule.tell(self.label, "is cancelled")
            raise Cancelled

    async def _for_caller(self, call):
        self.hints = {}
        try:
            return await call
        finally:
            if not self.process.dead and self._schedule.strikes("death"):
                self.on_way_out = True
                self.process.die()
            self.on_way_out &= self.process.dead

    async def _call(self, request, **settings):
        process.replace_current(self.process.library)
        request.extensions["sume"] = settings
        wire = _GUARD.admit(self._schedule.sandbox.transport(), request)
        call = Call(self, request.method == "POST", self._schedule.loop.time, settings["max_wait"])
        if call.is_submit:
            self.hints = {}
        try:
            return await self._drive(_GUARD.serve(wire), partial(self._exchange, call, wire), call)
        finally:
            call.ended = True
            self._excuses.call_ended(call)

    async def _drive(self, flow, perform, call=None):
        with closing(flow):
            resume, result = flow.send, None
            while True:
                try:
                    step = resume(result)
                except StopIteration as end:
                    return end.value
                self._steps += 1
                require(self._steps < MOST_STEPS, "endless call", self.label)
                if call and isinstance(step, Pause | Send):
                    self._oracle.starts(call, step)
                try:
                    resume, result = flow.send, await self._take(step, perform, call)
                except (Cancelled, JournalError) as error:
                    resume, result = flow.throw, error

    async def _take(self, step, perform, call):
        if call is None and isinstance(step, Pause | Ask):
            self._excuses.is_waiting(self.process)
        if isinstance(step, Pause):
            return await self.pause(step.seconds, step.bell)
        if not isinstance(step, Work):
            return await perform(step)
        await self.pause(troubles=("death",))  # a driver sees this work through a cancellation
        if call and call.is_submit:
            self._excuses.may_claim(self)
        result = self.process.work(step.task)
        await self.pause(troubles=("cancel",))  # death gets its chance at whatever comes next
        return result

    async def _ask(self, follower, submit, step):
        if not isinstance(step, Ask):
            return await self.pause()
        request = self.request(step.path) if step.path else submit
        request.extensions[WATCH] = follower.watch
        try:
            await self._call(request, raise_on="never", max_wait=step.max_wait)
        except httpx.TransportError as error:
            return Outcome(Lost(error, sent=True))
        await self.pause(troubles=("cancel",))  # as in a response hook
        return follower.watch.outcome

    async def _exchange(self, call, wire, step):
        if isinstance(step, ReadBody):
            return wire.perform(step)
        schedule, loop, left_at = self._schedule, self._schedule.loop, self._schedule.loop.time
        await self.pause(schedule.random.uniform(0, LONGEST_TRIP))
        fault, loop.reply_delay = schedule.prepare_sume(call.is_submit and not step.aside), 0.0
        result = wire.perform(step)
        request = schedule.sandbox.requests[-1]
        self._oracle.arrived(call, request, left_at, fault)
        await self.pause(loop.reply_delay + schedule.random.uniform(0, LONGEST_TRIP))
        if not isinstance(result, Lost):
            self._oracle.answered(call, request, left_at, result.body)
        return result
