"""`wait` and `run`, on a client."""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any
from uuid import UUID

from .._calls import process
from .._calls.follow import Follower, as_job, finished_without_job
from .._calls.guard import Guard
from .._calls.outcome import Outcome
from .._flow.drivers import drive, drive_async
from .._flow.steps import Ask, Flow, Lost, Notify, Step
from .._job import Job
from .._redaction.text import printable
from .._settings import count, seconds
from .._sume.replies import Reply
from .._sume.routes import CREDENTIAL_HEADERS, Route
from .._sume.values import as_id, parse_json
from .attach import guard_of
from .errors import library_of, with_response
from .exchange import WATCH, origin_of
from .wire import transient_errors

Timeout = float | timedelta | None
OnStatus = Callable[[str], object] | None

_SEND_OPTIONS = ("auth", "follow_redirects")


def wait(client: Any, job: Any, *, timeout: Timeout = 1800, on_status: OnStatus = None) -> Job:
    """Poll a job until it ends, and return it. `job` is its id, or the submit's response.

    `on_status` is called with each new status. Raises `JobFailed`, `JobCanceled` or `WaitTimeout`.
    """
    calls = _ClientCalls(client, "wait", timeout, on_status)
    return drive(calls.wait(job), calls.clock, calls.perform)


async def wait_async(
    client: Any, job: Any, *, timeout: Timeout = 1800, on_status: OnStatus = None
) -> Job:
    """`wait` for an `AsyncClient`. `on_status` may be a coroutine function."""
    calls = _ClientCalls(client, "wait_async", timeout, on_status)
    return await drive_async(calls.wait(job), calls.clock, calls.perform_async)


def run(
    client: Any,
    url: Any,
    *,
    timeout: Timeout = 1800,
    resubmits: int = 2,
    on_status: OnStatus = None,
    operation: str | int | UUID | None = None,
    **request: Any,
) -> Job:
    """Submit a job and wait for it, both within `timeout`. Other arguments are `client.post`'s.

    A job that fails in a way worth a retry is submitted again, at most `resubmits` times.
    `operation` names the job, as a `with operation(...)` round the call would.
    """
    calls = _ClientCalls(client, "run", timeout, on_status)
    return drive(calls.run(url, resubmits, operation, request), calls.clock, calls.perform)


async def run_async(
    client: Any,
    url: Any,
    *,
    timeout: Timeout = 1800,
    resubmits: int = 2,
    on_status: OnStatus = None,
    operation: str | int | UUID | None = None,
    **request: Any,
) -> Job:
    """`run` for an `AsyncClient`. `on_status` may be a coroutine function."""
    calls = _ClientCalls(client, "run_async", timeout, on_status)
    return await drive_async(
        calls.run(url, resubmits, operation, request), calls.clock, calls.perform_async
    )


class _ClientCalls:
    """Makes a follower's calls through the client, so that its auth, headers and hooks apply."""

    def __init__(self, client: Any, name: str, timeout: Timeout, on_status: OnStatus) -> None:
        self._library = library = library_of(client)
        self._name = name.removesuffix("_async")
        kind = "Client" if name == self._name else "AsyncClient"
        if library is None or not isinstance(client, getattr(library, kind)):
            raise TypeError(
                f"{name}() takes an httpx {kind}, not {type(client).__name__}."
                f" Use {self._name}() with a Client and {self._name}_async() with an AsyncClient."
            )
        if on_status is not None and not callable(on_status):
            raise TypeError("on_status must be a function that takes the status, such as print")
        if kind == "Client" and inspect.iscoroutinefunction(on_status):
            raise TypeError(f"{name}() cannot await on_status. Use {name}_async() for that.")
        self._client = client
        self._timeout = seconds("timeout", math.inf if timeout is None else timeout)
        self._on_status = on_status or (lambda _status: None)
        self._process = process.current()
        self.clock = self._process.clock
        self._submit: Any = None
        self._send_options: dict[str, Any] = {}

    def wait(self, job: Any) -> Flow[Job]:
        if isinstance(job, self._library.Response):
            self._submit = job.request
            reply = Reply(Route("submit", True), job.status_code, {}, parse_json(job.content))
            info = job.extensions.get("sume")
            job_id = (info and info.job_id) or (reply.job and reply.job.id)
            if not job_id:
                job.raise_for_status()
                return as_job(finished_without_job(reply, info and info.idempotency_key), info)
            if reply.job and reply.job.status == "completed" and reply.job.tells_its_end:
                yield Notify(reply.job.status)
                # Its key has closed, so nothing may come between us and it.
                return as_job(reply.job, info)
        else:
            info = None
            given = job.id if isinstance(job, Job) else job
            job_id = as_id(given.strip() if isinstance(given, str) else None)
            if not job_id:
                shown = printable(repr(given), 80)
                raise ValueError(f"job must be a job id or a submit's response, not {shown}")
        with self._following(self._submit.url if self._submit else self._client.base_url):
            return (yield from self._follower.wait(job_id, info))

    def run(
        self, url: Any, resubmits: int, operation: object, request: dict[str, Any]
    ) -> Flow[Job]:
        count("resubmits", resubmits, least=0)
        self._send_options = {name: request.pop(name) for name in _SEND_OPTIONS if name in request}
        self._submit = self._client.build_request("POST", url, **request)
        if operation is not None:
            overrides = self._submit.extensions.get("sume") or {}
            self._submit.extensions["sume"] = {**overrides, "operation": operation}
        if not self._submit.url.host:
            raise ValueError(f"{self._name}() needs a whole URL, or a client with a base_url")
        with self._following(self._submit.url) as guard:
            place = guard.origins.locate("POST", origin_of(self._submit.url), self._submit.url.path)
            if not (place and place.route.paid):
                raise ValueError(
                    f"{self._name}() needs a path under {self._root}/v1 that makes a job, not"
                    f" {printable(self._submit.url.path)}"
                )
            return (yield from self._follower.run(resubmits))

    def perform(self, step: Step) -> object:
        if isinstance(step, Notify):
            return self._on_status(step.status)
        with self._asking(step) as request:
            self._client.send(request, **self._send_options)
        return self._follower.watch.outcome

    async def perform_async(self, step: Step) -> object:
        if isinstance(step, Notify):
            told = self._on_status(step.status)
            return await told if inspect.isawaitable(told) else told
        with self._asking(step) as request:
            await self._client.send(request, **self._send_options)
        return self._follower.watch.outcome

    @contextmanager
    def _following(self, url: Any) -> Iterator[Guard]:
        guard = guard_of(self._client, url)
        if guard is None:
            raise TypeError(f"{self._name}() needs a client that has been through enable(client)")
        # Polls go to the submit's origin, never to a status_url, which could name any host.
        self._root = (
            guard.origins.root_of(origin_of(url)) if url.host else guard.origins.default_root
        )
        if self._root is None:
            raise ValueError(
                f"{origin_of(url)} is not known as Sume. If it is, name it in base_url= or"
                " SUME_API_BASE_URL."
            )
        overrides = self._submit.extensions.get("sume") if self._submit else None
        resume = guard.settings.for_request(overrides).resume
        writer = self._process.writer(guard.journal)
        with guard.telemetry.start(self._name, self.clock.monotonic) as trace, trace.as_parent():
            self._follower = Follower(
                self._process, writer, trace, self._timeout, with_response, resume=resume
            )
            yield guard

    @contextmanager
    def _asking(self, ask: Step) -> Iterator[Any]:
        assert isinstance(ask, Ask)
        request, watch = self._submit, self._follower.watch
        if ask.path:
            known = self._submit.headers if self._submit else {}
            headers = {name: known[name] for name in CREDENTIAL_HEADERS if name in known}
            request = self._client.build_request("GET", f"{self._root}{ask.path}", headers=headers)
        overrides = {"raise_on": "never", "max_wait": ask.max_wait}
        request.extensions["sume"] = {**(request.extensions.get("sume") or {}), **overrides}
        request.extensions[WATCH], watch.outcome = watch, None
        try:
            yield request
        except transient_errors(self._library) as error:
            watch.outcome = Outcome(Lost(error, sent=True))
        except self._library.HTTPStatusError:  # from a hook; the follower judges the reply itself
            if watch.outcome is None:
                raise
        if watch.outcome is None:
            raise RuntimeError("The request was replaced on its way, and lost its extensions")
