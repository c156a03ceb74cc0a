"""`wait` and `run` on a client of any library.

Each call goes through the client's own `get` or `post`, so that it is what the user's call would
be: a subclass, an auth flow or a hook has its say, and a key that is replaced meanwhile is used.
"""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from .._calls import origins, process
from .._calls.follow import Follower, as_job, finished_without_job
from .._calls.guard import Guard
from .._calls.outcome import Outcome
from .._flow.steps import Ask, Flow, Lost, Notify, Step
from .._job import Job
from .._redaction.text import printable
from .._settings import count, seconds
from .._sume.replies import Reply
from .._sume.routes import KEY_HEADER, Route
from .._sume.values import as_id, parse_json
from .bodies import inspectable
from .errors import Errors
from .submitted import SUBMITTED, Submitted, params_of
from .wire import BODY_HEADERS, WATCH

_BODY_OPTIONS = ("content", "data", "files", "json")
_NOT_FOR_POLLS = (
    *(*BODY_HEADERS, KEY_HEADER, "accept", "expect", "prefer"),
    *("traceparent", "tracestate", "baggage"),
)


class ClientCalls(ABC):
    """Carries out a follower's steps."""

    errors: Errors
    _content_option: str  # the argument of `post` that takes bytes

    def __init__(
        self, client: Any, name: str, timeout: object, on_status: Callable[[str], object] | None
    ) -> None:
        if on_status is not None and not callable(on_status):
            raise TypeError("on_status must be a function that takes the status, such as print")
        self._name = name.removesuffix("_async")
        if name == self._name and inspect.iscoroutinefunction(on_status):
            raise TypeError(f"{name}() cannot await on_status. Use {name}_async() for that.")
        self._client = client
        self._timeout = seconds("timeout", math.inf if timeout is None else timeout)
        self._on_status = on_status or (lambda _status: None)
        self._process = process.current()
        self.clock = self._process.clock
        self._url: Any = None  # of the submit, if it is ours to make
        self._options: dict[str, Any] = {}  # of the submit

    # What an adapter supplies

    @abstractmethod
    def _guard(self, url: str) -> Guard | None:
        """None unless the client is enabled."""

    @abstractmethod
    def _whole_url(self, url: Any) -> str:
        """The URL that the client would ask for, or "" if it has no base to put before a path."""

    @abstractmethod
    def _is_response(self, job: object) -> bool:
        """Whether it is this library's response, and not a job id."""

    @abstractmethod
    def _is_passing(self, error: Exception) -> bool:
        """Whether it is a fault of the connection."""

    # The flows

    def wait(self, job: Any) -> Flow[Job]:
        info = None
        if self._is_response(job):
            url, info = str(job.request.url), getattr(job, "extensions", {}).get("sume")
            self._options = self._options_of(job)
            body = parse_json(inspectable(job.content, "") or b"")
            reply = Reply(Route("submit", True), job.status_code, {}, body)
            job_id = (info and info.job_id) or (reply.job and reply.job.id)
            if not job_id:
                job.raise_for_status()
                return as_job(finished_without_job(reply, info and info.idempotency_key), info)
            if reply.job and reply.job.status == "completed" and reply.job.tells_its_end:
                yield Notify(reply.job.status)
                # Its key has closed, so nothing may come between us and it.
                return as_job(reply.job, info)
        else:
            url, job_id = self._whole_url("/"), _job_id(job)
        with self._following(url):
            return (yield from self._follower.wait(job_id, info))

    def run(
        self, url: Any, resubmits: int, operation: object, options: dict[str, Any]
    ) -> Flow[Job]:
        count("resubmits", resubmits, least=0)
        self._url = url
        self._options = options if operation is None else _overriding(options, operation=operation)
        whole_url = self._whole_url(url)
        if not whole_url:
            raise ValueError(f"{self._name}() needs a whole URL, or a client with a base_url")
        with self._following(whole_url) as guard:
            origin, path = origins.split(whole_url)
            place = guard.origins.locate("POST", origin, path)
            if not (place and place.route.paid):
                raise ValueError(
                    f"{self._name}() needs a path under {self._root}/v1 that makes a job, not"
                    f" {printable(path)}"
                )
            return (yield from self._follower.run(resubmits))

    @contextmanager
    def _following(self, url: str) -> Iterator[Guard]:
        guard = self._guard(url)
        if guard is None:
            raise TypeError(f"{self._name}() needs a client that has been through enable(client)")
        # Polls go to the submit's origin, never to a status_url, which could name any host.
        origin, path = origins.split(url) if url else ("", "")
        self._root = guard.origins.root_of(origin, path) if origin else guard.origins.default_root
        if self._root is None:
            raise ValueError(
                f"{origin} is not known as Sume. If it is, name it in base_url= or"
                " SUME_API_BASE_URL."
            )
        writer = self._process.writer(guard.journal)
        with guard.telemetry.start(self._name, self.clock.monotonic) as trace, trace.as_parent():
            self._follower = Follower(
                self._process,
                writer,
                trace,
                self._timeout,
                self.errors.with_response,
            )
            yield guard

    # Their steps

    def perform(self, step: Step) -> object:
        if isinstance(step, Notify):
            return self._on_status(step.status)
        with self._asking(step) as call:
            call()
        return self._follower.watch.outcome

    async def perform_async(self, step: Step) -> object:
        if isinstance(step, Notify):
            told = self._on_status(step.status)
            return await told if inspect.isawaitable(told) else told
        with self._asking(step) as call:
            await call()
        return self._follower.watch.outcome

    @contextmanager
    def _asking(self, ask: Step) -> Iterator[Callable[[], Any]]:
        assert isinstance(ask, Ask)
        watch = self._follower.watch
        if ask.path:
            method, url, options = self._client.get, f"{self._root}{ask.path}", self._for_a_poll()
        else:
            method, url, options = self._client.post, self._url, self._for_a_submit()
        options = _overriding(options, raise_on="never", max_wait=ask.max_wait)
        options["extensions"][WATCH], watch.outcome = watch, None
        try:
            yield lambda: method(url, **options)
        except self.errors.status:  # from a hook; the follower judges the reply itself
            if watch.outcome is None:
                raise
        except Exception as error:
            if not self._is_passing(error):
                raise
            watch.outcome = Outcome(Lost(error, sent=True))
        if watch.outcome is None:
            raise RuntimeError("The request was replaced on its way, and lost its extensions")

    def _for_a_poll(self) -> dict[str, Any]:
        """All that the submit needed to get through, and nothing that describes its body."""
        options = {name: it for name, it in self._options.items() if name not in _BODY_OPTIONS}
        options["headers"] = _without(options.get("headers"), _NOT_FOR_POLLS)
        if self._url and not options.get("params"):
            options["params"] = params_of(self._url) or None
        return options

    def _for_a_submit(self) -> dict[str, Any]:
        """A resubmit sends the bytes that the first did, for its files and streams are used up."""
        body = self._follower.watch.body
        if body is None:
            return self._options
        options = {name: it for name, it in self._options.items() if name not in _BODY_OPTIONS}
        headers = _without(options.get("headers"), ("content-type",))
        if body.content_type:
            headers["content-type"] = body.content_type
        return {**options, "headers": headers, self._content_option: body.content}

    def _options_of(self, response: Any) -> dict[str, Any]:
        """The arguments that set a submit apart from its client's other calls."""
        request = response.request
        submitted = getattr(response, "extensions", {}).get(SUBMITTED)
        submitted = submitted or Submitted(self._client, {})
        same_client = submitted.client() is self._client
        # The client adds its own again, as they are by then.
        inherited_headers = submitted.headers_inherited_by(request) if same_client else ()
        inherited_params = submitted.params_inherited_by(request) if same_client else ()
        sent = params_of(request.url)
        params = {name: values for name, values in sent.items() if name not in inherited_params}
        return {
            **submitted.options,
            "headers": _without(request.headers, inherited_headers),
            "params": params or None,
        }


def _job_id(job: object) -> str:
    given = job.id if isinstance(job, Job) else job
    job_id = as_id(given.strip() if isinstance(given, str) else None)
    if not job_id:
        shown = printable(repr(given), 80)
        raise ValueError(f"job must be a job id or a submit's response, not {shown}")
    return job_id


def _overriding(options: Mapping[str, Any], **settings: object) -> dict[str, Any]:
    extensions = options.get("extensions") or {}
    overrides = {**(extensions.get("sume") or {}), **settings}
    return {**options, "extensions": {**extensions, "sume": overrides}}


def _without(headers: Any, names: Any) -> dict[Any, Any]:
    def text(name: str | bytes) -> str:
        return name.decode("latin-1") if isinstance(name, bytes) else name

    pairs = dict(headers or {}).items()
    return {name: value for name, value in pairs if text(name).lower() not in names}
