"""The caller's client, as `wait`, `run`, `upload` and `download` use it.

Each call goes through the client's own methods, so that it is what the user's call would be: a
subclass, an auth flow or a hook has its say, and a key that is replaced meanwhile is used.
"""

import copy
import inspect
import math
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AsyncExitStack, contextmanager
from typing import Any, TypeVar
from urllib.parse import parse_qs, urlencode, urlsplit

from .. import _errors, _process
from .._calls.call import Outcome, Watch
from .._calls.wait import Follower, as_job, finished_without_job
from .._io import ASYNC, IO
from .._job import Job, finished
from .._keys.ledger import Ledger
from .._keys.lifecycle import Cause, Event
from .._process import Deadline
from .._redaction.text import printable
from .._settings import count, seconds
from .._sume import routes
from .._sume.replies import Lost, Reply, as_id, parse_json
from .._sume.routes import KEY_HEADER, Route
from .admission import Guard
from .bodies import inspectable
from .errors import Errors
from .wire import BODY_HEADERS, WATCH

E = TypeVar("E", bound=BaseException)

SUBMITTED = "sume.submitted"  # a response's extension, which holds a `Submitted`

RUN_TIMEOUT = 1800.0  # seconds, from when the job is accepted
# Seconds, for a transfer on a client that has no timeout of its own choosing.
CONNECT_TIMEOUT = 5.0
STALL_TIMEOUT = 60.0

_BODY_OPTIONS = ("content", "data", "files", "json")
_NOT_FOR_POLLS = (
    *(*BODY_HEADERS, KEY_HEADER, "accept", "expect", "prefer"),
    *("traceparent", "tracestate", "baggage"),
)


class Client(ABC):
    """One face over an httpx client or a requests session, made for one call of ours."""

    io: IO
    errors: Errors
    response_type: type
    content_option: str  # the argument of `post` that takes bytes
    base_url = ""

    def __init__(self, own: Any, function: str) -> None:
        self.own = own
        self.function = function  # the name of ours that was called, such as "run"
        self._open_response = AsyncExitStack()

    def guard(self, url: str) -> Guard:
        """Returns the guard that a request for this URL would meet."""
        guard = self._guard(url)
        if guard is None:
            raise TypeError(
                f"{self.function}() needs a client that has been through enable(client)"
            )
        return guard

    async def call(self, method: str, url: Any, **options: Any) -> Any:
        """Returns the response of the client's "get" or "post"."""
        response = getattr(self.own, method)(url, **options)
        return await response if self.io is ASYNC else response

    async def watched_call(
        self, method: str, url: Any, options: Mapping[str, Any], watch: Watch
    ) -> Outcome:
        """The watch goes down through the client with the request, and brings the outcome back."""
        options = _overriding(options, raise_on="never")
        options["extensions"][WATCH], watch.outcome = watch, None
        try:
            await self.call(method, url, **options)
        except self.errors.status:  # from a hook; we judge the reply ourselves
            if watch.outcome is None:
                raise
        except Exception as error:
            if self.errors.transient(error) is None:
                raise
            watch.outcome = Outcome(Lost(error, sent=True))
        if watch.outcome is None:
            raise RuntimeError("The request was replaced on its way, and lost its extensions")
        return watch.outcome

    async def close(self) -> None:
        """Give up the connection of the response that `open` returned."""
        await self._open_response.aclose()

    @abstractmethod
    def _guard(self, url: str) -> Guard | None:
        """None unless the client is enabled."""

    # For `wait` and `run`

    @abstractmethod
    def whole_url(self, url: Any) -> str:
        """Returns the URL that the client would ask for, or "" if it has no base for a path."""

    @abstractmethod
    def for_submit(self, url: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Returns the URL and the arguments of `post`, for those that `run` was given."""

    @abstractmethod
    def for_poll(self, submit_url: Any, options: dict[str, Any]) -> dict[str, Any]:
        """Returns the arguments of `get`, with the submit's query if its URL is given."""

    def options_in(self, request: Any) -> dict[str, Any]:
        """Returns the arguments, other than headers and query, that a sent request still shows."""
        return {}

    # For `upload` and `download`

    @abstractmethod
    async def post_json(self, url: str, json: Mapping[str, object]) -> Any:
        """Call the API as the caller would, and return the response."""

    @abstractmethod
    async def open(
        self, method: str, url: str, headers: Mapping[str, str], body: Any, *, as_caller: bool
    ) -> Any:
        """Send a request, follow no redirect, and return a response whose body is still unread.

        Unless `as_caller`, the request has none of the client's auth, headers, cookies or query.
        A refusal is returned too, even if a hook or `raise_on` has raised it.
        """

    @abstractmethod
    async def read(self) -> bytes | Lost | None:
        """Returns the open response's next decoded bytes, None at its end, or `Lost` if cut."""


class Submitted:
    """How a submit was made, so that `wait` can make its polls the same way."""

    def __init__(self, client: Any, options: Mapping[str, Any]) -> None:
        """`options` are the arguments of the call that its request does not show."""
        self.client = weakref.ref(client)
        self.options = options
        self._clients_headers = client.headers.copy()
        self._clients_params = copy.copy(client.params)
        self._had_cookies = bool(client.cookies)

    def headers_inherited_by(self, request: Any) -> set[str]:
        """The headers that came from the client, which may have changed them by the next poll."""
        own, sent = self._clients_headers, request.headers
        names = {name.lower() for name, value in own.items() if sent.get(name) == value}
        return names | {"cookie"} if self._had_cookies else names

    def params_inherited_by(self, request: Any) -> set[str]:
        """Likewise, the parameters of its query."""
        params = self._clients_params or ""
        query = params.decode() if isinstance(params, bytes) else params  # as requests allows
        own = params_of(f"?{query if isinstance(query, str) else urlencode(dict(query), True)}")
        sent = params_of(request.url)
        return {name for name, values in sent.items() if own.get(name, [])[:1] == values[:1]}


class JobRequester:
    """One `wait` or `run`: it starts a `Follower`, and makes the requests that this asks for.

    A poll must get through wherever its submit did. So it has the submit's headers, query, proxies
    and so on, less all that describes a body.
    """

    def __init__(
        self, client: Client, timeout: object, on_status: Callable[[str], object] | None
    ) -> None:
        name = client.function
        if on_status is not None and not callable(on_status):
            raise TypeError("on_status must be a function that takes the status, such as print")
        if client.io is not ASYNC and inspect.iscoroutinefunction(on_status):
            raise TypeError(f"{name}() cannot await on_status. Use {name}_async() for that.")
        self.io = client.io
        self._client = client
        self._has_default_timeout = timeout is ...
        timeout = RUN_TIMEOUT if timeout is ... else timeout
        self._timeout = seconds("timeout", math.inf if timeout is None else timeout)
        self._on_status = on_status
        self._root = ""  # of the API that polls go to
        self._url: Any = None  # of the submit, if it is ours to make
        self._options: dict[str, Any] = {}  # of the submit

    async def wait(self, job: Any) -> Job:
        """`job` is a job, its id, or the response to its submit."""
        info = None
        if isinstance(job, self._client.response_type):
            response: Any = job
            url, info = str(response.request.url), getattr(job, "extensions", {}).get("sume")
            self._options = self._options_of(response)
            body = parse_json(inspectable(response.content, "") or b"")
            reply = Reply(Route("submit", True), response.status_code, {}, body)
            job_id = (info and info.job_id) or (reply.job and reply.job.id)
            if not job_id:
                response.raise_for_status()
                return as_job(finished_without_job(reply, info and info.idempotency_key), info)
            if reply.job and reply.job.status == "completed" and reply.job.tells_its_end:
                # Its key has closed, so no poll that might fail may come before we return it.
                await self.notify(reply.job.status)
                return as_job(reply.job, info)
        else:
            url, job_id = self._client.whole_url("/"), _job_id(job)
        with self._following(url) as follower:
            return await follower.wait(job_id, info)

    async def run(self, url: Any, resubmits: int, options: dict[str, Any], **names: object) -> Job:
        """`names` are its `operation` and its `step`."""
        count("resubmits", resubmits, least=0)
        client = self._client
        if given := {kind: name for kind, name in names.items() if name is not None}:
            options = _overriding(options, **given)
        self._url, self._options = client.for_submit(url, options)
        whole_url = client.whole_url(url)
        if not whole_url:
            raise ValueError("run() needs a whole URL, or a client with a base_url")
        with self._following(whole_url) as follower:
            origin, path = routes.split_url(whole_url)
            place = client.guard(whole_url).origins.locate("POST", origin, path)
            if not (place and place.route.paid):
                raise ValueError(
                    f"run() needs a path under {self._root}/v1 that makes a job, not"
                    f" {printable(path)}"
                )
            return await follower.run(resubmits)

    @contextmanager
    def _following(self, url: str) -> Iterator[Follower]:
        here, guard = _process.current(), self._client.guard(url)
        # Polls go to the submit's origin, never to a status_url, which could name any host.
        self._root = api_root(guard, url)
        trace = guard.telemetry.start(self._client.function, here.clock.monotonic)
        with trace, trace.as_parent():
            yield Follower(
                self,
                here,
                guard.journal,
                trace,
                self._timeout,
                from_acceptance=self._has_default_timeout,
            )

    # What the follower asks for

    async def submit(self, watch: Watch, max_wait: float) -> Outcome:
        options = self._options
        if watch.body:  # a resubmit sends the first one's bytes, since its streams are used up
            options = _without_body(options, ("content-type",))
            options[self._client.content_option] = watch.body.content
            if watch.body.content_type:
                options["headers"]["content-type"] = watch.body.content_type
        options = _overriding(options, max_wait=max_wait)
        return await self._client.watched_call("post", self._url, options, watch)

    async def get(self, path: str, watch: Watch, max_wait: float) -> Outcome:
        options = self._client.for_poll(self._url, _without_body(self._options, _NOT_FOR_POLLS))
        options = _overriding(options, max_wait=max_wait)
        return await self._client.watched_call("get", self._root + path, options, watch)

    async def notify(self, status: str) -> None:
        told = self._on_status(status) if self._on_status else None
        if self.io is ASYNC and inspect.isawaitable(told):
            await told

    def with_response(self, error: E, response: Any) -> E:
        return self._client.errors.with_response(error, response)

    def _options_of(self, response: Any) -> dict[str, Any]:
        """Returns the arguments that set a submit apart from its client's other calls."""
        request, own = response.request, self._client.own
        submitted = getattr(response, "extensions", {}).get(SUBMITTED) or Submitted(own, {})
        # What came from the client is left out, since it adds that again, as it is by then.
        same_client = submitted.client() is own
        inherited_headers = submitted.headers_inherited_by(request) if same_client else ()
        inherited_params = submitted.params_inherited_by(request) if same_client else ()
        sent = params_of(request.url)
        params = {name: values for name, values in sent.items() if name not in inherited_params}
        return {
            **submitted.options,
            **self._client.options_in(request),
            "headers": _without(request.headers, inherited_headers),
            "params": params or None,
        }


def api_root(guard: Guard, url: str) -> str:
    """Returns the root of the API that a URL is under, or the default root for an empty URL."""
    if not url:
        return guard.origins.default_root
    origin, path = routes.split_url(url)
    root = guard.origins.root_of(origin, path)
    if root is None:
        raise ValueError(
            f"{origin} is not known as Sume. If it is, name it in base_url= or SUME_API_BASE_URL."
        )
    return root


def params_of(url: object) -> dict[str, list[str]]:
    """Not a list of pairs, to which requests would not add its session's parameters."""
    return parse_qs(urlsplit(str(url)).query, keep_blank_values=True)


def _job_id(job: object) -> str:
    given = job.id if isinstance(job, Job) else job
    job_id = as_id(given.strip() if isinstance(given, str) else None)
    if not job_id:
        shown = printable(repr(given), 80)
        raise ValueError(f"job must be a job id or a submit's response, not {shown}")
    return job_id


def _overriding(options: Mapping[str, Any], **settings: object) -> dict[str, Any]:
    """Returns the arguments of a call, with these settings of ours for that one request."""
    extensions = options.get("extensions") or {}
    overrides = {**(extensions.get("sume") or {}), **settings}
    return {**options, "extensions": {**extensions, "sume": overrides}}


def _without_body(options: Mapping[str, Any], header_names: Any) -> dict[str, Any]:
    kept = {name: value for name, value in options.items() if name not in _BODY_OPTIONS}
    return {**kept, "headers": _without(options.get("headers"), header_names)}


def _without(headers: Any, names: Any) -> dict[Any, Any]:
    def text(name: str | bytes) -> str:
        return name.decode("latin-1") if isinstance(name, bytes) else name

    pairs = dict(headers or {}).items()
    return {name: value for name, value in pairs if text(name).lower() not in names}


# `cancel`
#
# We ask Sume to cancel the job, and then read it. The read decides, since a cancel's own reply need
# not show the status or the refund, and one that is sent again may be refused for a job that it has
# just canceled.
#
# Its calls carry a `Watch`, so they record the job's status and cost, and leave its key to us. Only
# a cancellation closes the key. A job that has completed is paid for, and stays open to the rerun
# that has yet to get it.


async def cancel_job(client: Client, given: object) -> Job:
    job_id = as_id(given.strip() if isinstance(given, str) else None)
    if not job_id:
        raise ValueError(f"job_id must be an id such as job_1a2b, not {printable(repr(given), 80)}")
    process, base_url = _process.current(), client.whole_url("/")
    guard = client.guard(base_url)
    url = f"{api_root(guard, base_url)}/v1/jobs/{job_id}"
    with guard.telemetry.start("cancel", process.clock.monotonic) as trace, trace.as_parent():
        trace.describe(job_id=job_id)
        answer = await _ask(client, "post", f"{url}/cancel", may_refuse=True)
        read = await _ask(client, "get", url, may_refuse=False)
        view = read.job or answer.job
        if view is None:
            raise _errors.cancel_unconfirmed(job_id, read.request_id)
        trace.describe(job_status=view.status)

        deadline = Deadline(guard.settings.max_wait, process, client.io)
        ledger = Ledger(guard.journal, deadline, trace)
        if view.status == "canceled":
            ledger.report_job(job_id, Cause(Event.ENDED, process.new_id()))
        ledger.job_seen(view)
        await ledger.flush()

        if view.status not in ("canceled", "failed"):
            raise client.errors.with_response(_errors.not_canceled(view, answer), answer.response)
        return finished(view, replayed=False, hold=None)


async def _ask(client: Client, method: str, url: str, *, may_refuse: bool) -> Reply:
    """Returns Sume's reply. An error raises, but for the 409 of a cancel that comes too late."""
    outcome = await client.watched_call(method, url, {}, Watch(_process.current().new_id()))
    reply = outcome.result
    if isinstance(reply, Lost):
        raise reply.error
    if outcome.error and not (may_refuse and reply.status == 409):
        raise client.errors.with_response(outcome.error, reply.response)
    return reply
