"""Spans and metrics, through the OpenTelemetry API alone.

Each call has an INTERNAL span, and each of its attempts a CLIENT span. `run`, `wait`, `upload` and
`download` have a span too, and the calls that they make are its parts. A whole and its parts share
one `sume.operation`, whichever of them learns it, so that a search for a name finds the span that
failed.
"""

import re
import signal
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from decimal import Decimal
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Literal
from urllib.parse import urlsplit

from opentelemetry import context, trace

from ._about import NAME, VERSION, logger
from ._recent import Recent
from ._redaction.text import printable, redact_text
from ._sume.replies import BY_CATEGORY, Action, JobView, Reply, as_text

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider


# The application's SDK


_failed_methods: set[str] = set()


class Shield:
    """Stands in for an object of the application's SDK, so that its faults never fail a call.

    When a method raises, the API's no-op object of the same kind answers in its place.
    """

    def __init__(self, real: Any, no_op: Any) -> None:
        self.real = real
        self._no_op = no_op

    def __getattr__(self, name: str) -> Any:
        def method(*args: Any, **kwargs: Any) -> Any:
            try:
                return getattr(self.real, name)(*args, **kwargs)
            except Exception as error:
                _absorb(name, error)
                return getattr(self._no_op, name)(*args, **kwargs)

        setattr(self, name, method)  # so that the next use is an ordinary attribute
        return method


def _absorb(method: str, error: Exception) -> None:
    """Warn once of an SDK's error. A signal handler's, such as a task's time limit, is raised."""
    handlers = {getattr(signal.getsignal(each), "__code__", None) for each in signal.Signals}
    if any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__)):
        raise error
    if method not in _failed_methods:
        _failed_methods.add(method)
        logger.warning(
            "OpenTelemetry's %s() raised %s. Calls to Sume go on, but some spans or metrics will"
            " be missing.",
            method,
            printable(repr(error)),
        )


# Metrics
#
# Each new value of an attribute is a new series, which a backend keeps and bills for. So every
# value here comes from a short list, or from a set that stops growing. A metric always has the same
# attributes, with "none" where one does not apply, since Prometheus expects that.


MOST_MODELS = 100  # that get a series of their own
MOST_UNPROVEN_MODELS = 20  # after so many, only a model that has had a job gets one

SubmitOutcome = Literal["bought", "replayed", "refused", "unanswered"]
JournalCause = Literal["unavailable", "timeout", "damaged"]
WebhookRefusal = Literal["unsigned", "bad_signature", "bad_timestamp", "bad_body"]
WebhookOutcome = (
    Literal["accepted", "redelivered", "ignored", "early", "unknown_job"] | WebhookRefusal
)

_MODEL = re.compile(r"\w[\w./:@+-]{0,79}", re.ASCII)
_REQUEST_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10)
_JOB_BUCKETS = (1, 2.5, 5, 10, 20, 30, 60, 120, 180, 300, 600, 1200, 1800, 3600)


class Metrics:
    """The instruments of one provider. None stands for the global one."""

    def __init__(self, meters: "MeterProvider | None") -> None:
        from opentelemetry import metrics  # slow to import

        self._meters = meters
        self._api = getattr(metrics, "_internal", None)
        self._models: set[str] = set()
        metering = Shield(metrics if meters is None else meters, metrics.NoOpMeterProvider())
        meter = Shield(metering.get_meter(NAME, VERSION), metrics.NoOpMeter(NAME))

        def counter(name: str, unit: str, description: str) -> Shield:
            real = meter.create_counter(name, unit, description)
            return Shield(real, metrics.NoOpCounter(name))

        def histogram(name: str, buckets: tuple[float, ...], description: str) -> Shield:
            try:
                advice = {"explicit_bucket_boundaries_advisory": buckets}
                real = meter.real.create_histogram(name, "s", description, **advice)
            except Exception:  # a meter that was written for an older API takes no buckets
                real = meter.create_histogram(name, "s", description)
            return Shield(real, metrics.NoOpHistogram(name))

        self.request_duration = histogram(
            "http.client.request.duration", _REQUEST_BUCKETS, "Duration of HTTP client requests."
        )
        self.retries = counter("sume.retries", "{retry}", "Requests sent again.")
        self.waited = counter("sume.wait.time", "s", "Time spent waiting to send.")
        self.takeovers = counter("sume.takeovers", "{key}", "Open keys taken over.")
        self._submits = counter("sume.submits", "{submit}", "Submits, by what they came to.")
        self._jobs = counter("sume.jobs", "{job}", "Jobs that have ended, once for a journal.")
        self._job_duration = histogram(
            "sume.job.duration", _JOB_BUCKETS, "Time that jobs were queued, and that they ran."
        )
        self._failures = counter("sume.job.failures", "{job}", "Jobs seen to fail.")
        self._cost = counter("sume.cost", "USD", "Cost of the jobs seen to complete.")
        self._journal_errors = counter(
            "sume.journal.errors", "{call}", "Calls that met trouble with the journal."
        )
        self._webhooks = counter("sume.webhooks", "{delivery}", "Webhook deliveries.")

    @property
    def are_collected(self) -> bool:
        """False until the application has set up an SDK, which it may do at any time."""
        # With no provider set, the public function searches the environment at each call.
        return self._meters is not None or getattr(self._api, "_METER_PROVIDER", "?") is not None

    def submit_ended(
        self, model: str | None, outcome: SubmitOutcome, action: Action | None
    ) -> None:
        facts = {
            "sume.model": self._label(model, has_job=outcome in ("bought", "replayed")),
            "sume.submit.outcome": outcome,
            "sume.error.action": action or "none",
        }
        self._submits.add(1, facts)

    def job_ended(self, model: str | None, job: JobView) -> None:
        facts = {
            "sume.model": self._label(model),
            "sume.job_status": job.status,
            "sume.error.category": _category(job) if job.failed else "none",
        }
        self._jobs.add(1, facts)

    def job_took(self, model: str | None, phases: Mapping[str, float]) -> None:
        for phase, seconds in phases.items():
            facts = {"sume.model": self._label(model), "sume.job.phase": phase}
            self._job_duration.record(seconds, facts)

    def job_cost(self, model: str | None, usd: Decimal) -> None:
        self._cost.add(float(usd), {"sume.model": self._label(model)})

    def failure_seen(self, job: JobView) -> None:
        facts = {"sume.error.category": _category(job), "sume.error.action": job.action}
        self._failures.add(1, facts)

    def journal_failed(self, cause: JournalCause) -> None:
        self._journal_errors.add(1, {"sume.journal.cause": cause})

    def webhook_read(self, outcome: WebhookOutcome) -> None:
        self._webhooks.add(1, {"sume.webhook.outcome": outcome})

    def _label(self, model: str | None, *, has_job: bool = True) -> str:
        """A request may name anything, so made-up models must leave room for the real ones."""
        if model is None:
            return "none"
        room = MOST_MODELS if has_job else MOST_UNPROVEN_MODELS
        if model not in self._models and len(self._models) < room and _is_a_models_name(model):
            self._models.add(model)
        return model if model in self._models else "other"


def _is_a_models_name(text: str) -> bool:
    """Not a prompt, a link or a key that was put in the wrong field."""
    return bool(_MODEL.fullmatch(text)) and "://" not in text and redact_text(text) == text


def _category(job: JobView) -> str:
    category = str(job.error.get("category"))
    return category if category in BY_CATEGORY else "other"


# Spans

_SILENCE = context._SUPPRESS_HTTP_INSTRUMENTATION_KEY  # which every HTTP instrumentor obeys
_NO_SDK = (trace.ProxyTracerProvider, trace.NoOpTracerProvider)
_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "CONNECT", "TRACE")
_NO_SPAN: Any = trace.INVALID_SPAN  # which needs no shield

# The trace that calls are now parts of. Not in OpenTelemetry's context, since ddtrace's drops keys.
_whole: ContextVar["Trace | None"] = ContextVar("sume_transport.whole", default=None)
# By the providers' ids, since some cannot be hashed. Each value keeps its providers alive.
_shared: Recent[tuple[int, ...], tuple["Telemetry", object]] = Recent(8)


def telemetry_for(
    tracers: trace.TracerProvider | None, meters: "MeterProvider | None"
) -> "Telemetry":
    """Clients share instruments, since OpenTelemetry keeps every one that it has given out."""
    from opentelemetry import metrics  # slow to import

    providers = [tracers, meters]
    with suppress(Exception):  # the environment may name a provider that is not installed
        providers += trace.get_tracer_provider(), metrics.get_meter_provider()
    identity = tuple(map(id, providers))
    return _shared.ensure(identity, lambda: (Telemetry(tracers, meters), providers))[0]


class Telemetry:
    """The instruments of one pair of providers. None stands for the global one."""

    def __init__(
        self, tracers: trace.TracerProvider | None, meters: "MeterProvider | None"
    ) -> None:
        self.metrics = Metrics(meters)
        self._tracers = tracers
        self._untraced: Trace | None = None
        tracing = Shield(trace if tracers is None else tracers, trace.NoOpTracerProvider())
        self._tracer = tracing.get_tracer(NAME, VERSION)

    def start(
        self,
        name: str,
        now: Callable[[], float],
        *,
        for_caller: bool = True,
        is_part: bool = False,
        parent: str | None = None,
    ) -> "Trace":
        """`for_caller` is False under wait and run, which report what reaches the caller.

        `is_part` says that the trace which is now `as_parent`, if any, has made this call.
        `parent` is another call's `reference`, whose trace this one is to join.
        """
        if not self._is_tracing():
            return self.untraced(now)
        joined = trace.set_span_in_context(trace.NonRecordingSpan(_ids(parent))) if parent else None
        span = _start_span(self._tracer, f"sume.{name}", joined)
        whole = _whole.get() if is_part else None
        return Trace(self.metrics, self._tracer, span, now, for_caller, whole)

    def untraced(self, now: Callable[[], float]) -> "Trace":
        """A trace with no span, whose metrics still count."""
        shared = self._untraced  # it has no state, so all the calls on one clock can have it
        if shared is None or shared.now != now:
            shared = self._untraced = Trace(self.metrics, None, _NO_SPAN, now, False, None)
        return shared

    def alone(self, *, private: bool) -> AbstractContextManager[None]:
        """Silence tracers that stand above us, if our spans say it all or the URL is a secret."""
        return _others_silenced() if private or self._is_tracing() else nullcontext()

    def _is_tracing(self) -> bool:
        # With no provider set, the public function searches the environment at each call.
        if self._tracers is None and getattr(trace, "_TRACER_PROVIDER", "unknown") is None:
            return False
        return type(self._tracers or trace.get_tracer_provider()) not in _NO_SDK


class Trace:
    """The INTERNAL span of one call, and all that is reported under it."""

    __slots__ = (
        "_for_caller",
        "_has_cost",
        "_operation",
        "_span",
        "_tracer",
        "_whole",
        "metrics",
        "now",
        "recording",
    )

    def __init__(
        self,
        metrics: Metrics,
        tracer: trace.Tracer | None,
        span: Shield,
        now: Callable[[], float],
        for_caller: bool,
        whole: "Trace | None",
    ) -> None:
        self.metrics = metrics
        self.recording = tracer is not None and span.is_recording()
        self._has_cost = False
        self.now = now
        self._for_caller = for_caller
        self._operation: str | None = None
        self._tracer = tracer
        self._span = span
        self._whole = whole
        if whole:
            self.describe(operation=whole._operation)

    def __enter__(self) -> "Trace":
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if error is not None:
            self.fail(error)
        self._span.end()

    @property
    def reference(self) -> str | None:
        """How another call, in any process, can link to this one. None if it is not exported."""
        ids = self._span.get_span_context()
        return f"{ids.trace_id:032x}-{ids.span_id:016x}" if ids.trace_flags.sampled else None

    def link(self, reference: str | None) -> None:
        if reference and self.recording:
            self._span.add_link(_ids(reference))

    @contextmanager
    def as_parent(self) -> Iterator[None]:
        parent = context.get_current()
        if self._tracer:
            parent = trace.set_span_in_context(self._span.real)
        token, outer = context.attach(parent), _whole.get()
        _whole.set(self)
        try:
            yield
        finally:
            _whole.set(outer)  # not reset(), which raises if a task is closed from another context
            context.detach(token)

    def hiding_urls(self) -> AbstractContextManager[None]:
        """Keep other tracers from exporting a request of our own, whose URL is a secret."""
        return _others_silenced()

    def describe(self, **facts: Any) -> None:
        if not self.recording:
            return
        self._span.set_attributes(_attributes(facts))
        self._operation = facts.get("operation") or self._operation
        if self._whole and self._whole._operation != self._operation:
            self._whole.describe(operation=self._operation)

    def describe_generation(self, model: str | None, job: JobView | None) -> None:
        """Set the GenAI attributes, on the span of the `run` if there is one.

        Backends take each span that has them for a use of the model, so a poll must not.
        """
        whole = self._whole or self
        if not whole.recording:
            return
        models = {"request.model": model, "response.model": job and as_text(job.raw.get("model"))}
        facts = {
            "operation.name": "generate_content",
            "provider.name": "sume",
            "response.id": job and job.id,
            **{name: text for name, text in models.items() if text and _is_a_models_name(text)},
        }
        whole._span.set_attributes(_attributes(facts, "gen_ai."))

    @contextmanager
    def waiting(self, reason: str) -> Iterator[None]:
        began = self.now()
        try:
            yield
        finally:
            seconds = self.now() - began
            facts = _attributes({"reason": reason, "seconds": round(seconds, 3)}, "sume.wait.")
            self._span.add_event("sume.wait", facts)  # ddtrace would misread a timestamp of ours
            self.metrics.waited.add(seconds, {"sume.wait.reason": reason})

    def retried(self, reason: str) -> None:
        self.metrics.retries.add(1, {"sume.retry.reason": reason})

    def took_over(self, key: str, state: str, reference: str | None) -> None:
        self.link(reference)
        self._span.add_event("sume.takeover", _attributes({"idempotency_key": key, "state": state}))
        self.metrics.takeovers.add(1, {"sume.state": state})

    def spent(self, key: str) -> None:
        self._span.add_event("sume.key_spent", _attributes({"idempotency_key": key}))

    def count_cost(self, usd: Decimal, model: str | None, operation: str | None) -> None:
        if self.metrics.are_collected:
            self.metrics.job_cost(model, usd)
        self.show_cost(usd, operation)

    def show_cost(self, usd: Decimal, operation: str | None) -> None:
        """Each job's cost is on one span, beside its name."""
        if not (self._tracer and self.recording):
            return
        facts = _attributes({"cost.usd": float(usd), "operation": operation})
        if self._span.is_recording() and not self._has_cost:
            self._has_cost = True
            self._span.set_attributes(facts)
        else:  # the journal's word came after the call was over, or a list showed many jobs
            parent = trace.set_span_in_context(self._span.real)
            _start_span(self._tracer, "sume.cost", parent, attributes=facts).end()

    def fail(self, error: BaseException, action: str | None = None) -> None:
        """`action` is the next step for an error that is not ours, and so has none."""
        span = self._span
        if not self.recording:
            return
        if not isinstance(error, Exception):  # a cancellation or Ctrl-C is no fault of the call
            span.set_attribute("sume.interrupted_by", type(error).__name__)
            return
        facts = {"action": action, **vars(error)}
        self.describe(**{name: facts.get(name) for name in ("request_id", "job_id")})
        named = {name: facts.get(name) for name in ("code", "category", "stage", "action")}
        span.set_attributes(_attributes(named, "sume.error."))
        span.set_attribute("error.type", type(error).__name__)
        message = printable(" ".join([str(error), *getattr(error, "__notes__", ())]), 1000)
        span.set_status(trace.StatusCode.ERROR, message)
        if self._for_caller:  # not record_exception, which would export the raw text
            event = {
                "exception.type": f"{type(error).__module__}.{type(error).__qualname__}",
                "exception.message": message,
                "exception.stacktrace": redact_text("".join(traceback.format_exception(error))),
            }
            span.add_event("exception", event)

    def attempt(
        self, method: str, origin: str, path: str, resends: int, private: bool
    ) -> "Attempt":
        """Start a request's CLIENT span. A `private` URL is hidden from other tracers too."""
        if not (self._tracer or private or self.metrics.are_collected):
            return _UNOBSERVED
        labels = _labels(method, origin).copy()
        attempt = Attempt(self.metrics, labels, self.now)
        if self._tracer:
            url = f"{origin}/[redacted]" if private else printable(origin + path)
            facts = {**labels, "url.full": url}
            if resends:
                facts["http.request.resend_count"] = resends
            parent = trace.set_span_in_context(self._span.real)
            name = method if method in _METHODS else "HTTP"
            span = _start_span(self._tracer, name, parent, trace.SpanKind.CLIENT, facts)
            attempt.enter(span)
            if not private:  # a storage host has no part in the trace
                attempt.headers = _traceparent(span)
        elif private:
            attempt.enter(None)
        return attempt


class Attempt:
    """One request on the wire. `headers` carries the trace to the server."""

    __slots__ = ("_began", "_labels", "_metrics", "_now", "_span", "_token", "headers")

    def __init__(
        self, metrics: Metrics | None, labels: dict[str, Any], now: Callable[[], float]
    ) -> None:
        self._metrics = metrics
        self._labels = labels
        self._now = now
        self._began = now()
        self._span: Shield | None = None
        self._token: Any = None
        self.headers: dict[str, str] | None = None

    def enter(self, span: Shield | None) -> None:
        """An instrumentor under us would add a second span, with the whole URL."""
        current = trace.set_span_in_context(span.real) if span else None
        self._token = context.attach(context.set_value(_SILENCE, True, current))
        self._span = span

    def end(self, result: Reply | BaseException) -> None:
        if self._metrics is None:
            return
        if self._token is not None:
            context.detach(self._token)
        labels, span = self._labels, self._span
        if isinstance(result, Reply):
            if result.protocol:
                labels["network.protocol.version"] = result.protocol
            labels["http.response.status_code"] = result.status
            if result.status >= 400:
                labels["error.type"] = str(result.status)
        elif isinstance(result, Exception):  # a cancellation or Ctrl-C is no fault of the request
            labels["error.type"] = type(result).__name__
        self._metrics.request_duration.record(self._now() - self._began, labels)
        if span is None:
            return
        if span.is_recording():
            span.set_attributes(labels)
            if isinstance(result, Reply):
                facts = {"request_id": result.request_id, "error.code": result.code}
                span.set_attributes(_attributes(facts))
            if "error.type" in labels:
                span.set_status(trace.StatusCode.ERROR)
        span.end()


_UNOBSERVED = Attempt(None, {}, float)  # for a program with no SDK, which most are


@contextmanager
def _others_silenced() -> Iterator[None]:
    token = context.attach(context.set_value(_SILENCE, True))
    try:
        yield
    finally:
        context.detach(token)


def _start_span(tracer: trace.Tracer, *args: Any, **kwargs: Any) -> Shield:
    try:
        span = tracer.start_span(*args, **kwargs)
    except Exception as error:
        _absorb("start_span", error)
        span = trace.INVALID_SPAN
    return Shield(span, trace.INVALID_SPAN)


def _traceparent(span: Shield) -> dict[str, str] | None:
    """Not the application's propagators, which would also send its baggage."""
    ids = span.get_span_context()
    if not ids.is_valid:
        return None
    return {"traceparent": f"00-{ids.trace_id:032x}-{ids.span_id:016x}-{ids.trace_flags:02x}"}


def _ids(reference: str) -> trace.SpanContext:
    trace_id, span_id = (int(part, 16) for part in reference.split("-"))
    sampled = trace.TraceFlags(trace.TraceFlags.SAMPLED)
    return trace.SpanContext(trace_id, span_id, is_remote=True, trace_flags=sampled)


@lru_cache(64)
def _labels(method: str, origin: str) -> dict[str, Any]:
    server = urlsplit(origin)
    return {
        "http.request.method": method if method in _METHODS else "_OTHER",
        "server.address": server.hostname,
        "server.port": server.port or (443 if server.scheme == "https" else 80),
    }


def _attributes(facts: dict[str, Any], prefix: str = "sume.") -> dict[str, Any]:
    return {
        prefix + name: value if isinstance(value, int | float) else printable(value)
        for name, value in facts.items()
        if value is not None
    }
