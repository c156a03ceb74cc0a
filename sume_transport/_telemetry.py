"""Spans and metrics, through the OpenTelemetry API alone."""

import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from decimal import Decimal
from functools import lru_cache
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from opentelemetry import context, trace

from ._log import logger
from ._recent import Recent
from ._redaction.text import printable, redact_text
from ._sume.advice import BY_CATEGORY
from ._sume.replies import JobView, Reply
from ._version import VERSION

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider

_SCOPE = "sume_transport"
_SILENCE = context._SUPPRESS_HTTP_INSTRUMENTATION_KEY  # which every HTTP instrumentor obeys
_NO_SDK = (trace.ProxyTracerProvider, trace.NoOpTracerProvider)
_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "CONNECT", "TRACE")
_DURATION_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10)
_NO_SPAN: Any = trace.INVALID_SPAN  # which needs no shield

# By the providers' ids, since some cannot be hashed. Each value keeps its providers alive.
_shared: Recent[tuple[int, ...], tuple["Telemetry", object]] = Recent(8)
_failed_methods: set[str] = set()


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


class _Shield:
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
                _warn_once(name, error)
                return getattr(self._no_op, name)(*args, **kwargs)

        setattr(self, name, method)  # so that the next use is an ordinary attribute
        return method


def _warn_once(method: str, error: Exception) -> None:
    if method not in _failed_methods:
        _failed_methods.add(method)
        logger.warning(
            "OpenTelemetry's %s() raised %s. Calls to Sume go on, but some spans or metrics will"
            " be missing.",
            method,
            printable(repr(error)),
        )


class Telemetry:
    """The instruments of one pair of providers. None stands for the global one."""

    def __init__(
        self, tracers: trace.TracerProvider | None, meters: "MeterProvider | None"
    ) -> None:
        from opentelemetry import metrics  # slow to import

        self._tracers = tracers
        tracing = _Shield(trace if tracers is None else tracers, trace.NoOpTracerProvider())
        self._tracer = tracing.get_tracer(_SCOPE, VERSION)
        metering = _Shield(metrics if meters is None else meters, metrics.NoOpMeterProvider())
        meter = _Shield(metering.get_meter(_SCOPE, VERSION), metrics.NoOpMeter(_SCOPE))

        def counter(name: str, unit: str, description: str) -> _Shield:
            real = meter.create_counter(name, unit, description)
            return _Shield(real, metrics.NoOpCounter(name))

        duration = ("http.client.request.duration", "s", "Duration of HTTP client requests.")
        try:
            buckets = {"explicit_bucket_boundaries_advisory": _DURATION_BUCKETS}
            histogram = meter.real.create_histogram(*duration, **buckets)
        except Exception:  # a meter that was written for an older API takes no buckets
            histogram = meter.create_histogram(*duration)
        self.duration = _Shield(histogram, metrics.NoOpHistogram(*duration))
        self.retries = counter("sume.retries", "{retry}", "Requests sent again.")
        self.waited = counter("sume.wait.time", "s", "Time spent waiting to send.")
        self.takeovers = counter("sume.takeovers", "{key}", "Open keys taken over.")
        self.failures = counter("sume.job.failures", "{job}", "Jobs seen to fail.")
        self.cost = counter("sume.cost", "USD", "Cost of the jobs seen to complete.")

    def start(
        self,
        name: str,
        now: Callable[[], float],
        *,
        for_caller: bool = True,
        parent: str | None = None,
    ) -> "Trace":
        """`for_caller` is False under wait and run, which report what reaches the caller.

        `parent` is another call's `reference`, whose trace this one is to join.
        """
        if not self._is_tracing():
            return self.untraced(now)
        joined = trace.set_span_in_context(trace.NonRecordingSpan(_ids(parent))) if parent else None
        span = _start_span(self._tracer, f"sume.{name}", joined)
        return Trace(self, self._tracer, span, now, for_caller)

    def untraced(self, now: Callable[[], float]) -> "Trace":
        """A trace with no span, whose metrics still count."""
        return Trace(self, None, _NO_SPAN, now, for_caller=False)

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

    __slots__ = ("_for_caller", "_has_cost", "_now", "_span", "_telemetry", "_tracer", "recording")

    def __init__(
        self,
        telemetry: Telemetry,
        tracer: trace.Tracer | None,
        span: _Shield,
        now: Callable[[], float],
        for_caller: bool,
    ) -> None:
        self._has_cost = False
        self._now = now
        self._for_caller = for_caller
        self._telemetry = telemetry
        self._tracer = tracer
        self._span = span
        self.recording = tracer is not None and span.is_recording()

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
        token = context.attach(parent)
        try:
            yield
        finally:
            context.detach(token)

    def hiding_urls(self) -> AbstractContextManager[None]:
        """Keep other tracers from exporting a request of our own, whose URL is a secret."""
        return _others_silenced()

    def describe(self, **facts: Any) -> None:
        if self.recording:
            self._span.set_attributes(_attributes(facts))

    @contextmanager
    def waiting(self, reason: str) -> Iterator[None]:
        timestamp, began = time.time_ns(), self._now()
        try:
            yield
        finally:
            seconds = self._now() - began
            facts = _attributes({"reason": reason, "seconds": round(seconds, 3)}, "sume.wait.")
            self._span.add_event("sume.wait", facts, timestamp)
            self._telemetry.waited.add(seconds, {"sume.wait.reason": reason})

    def retried(self, reason: str) -> None:
        self._telemetry.retries.add(1, {"sume.retry.reason": reason})

    def took_over(self, key: str, state: str, reference: str | None) -> None:
        self.link(reference)
        self._span.add_event("sume.takeover", _attributes({"idempotency_key": key, "state": state}))
        self._telemetry.takeovers.add(1, {"sume.state": state})

    def spent(self, key: str) -> None:
        self._span.add_event("sume.key_spent", _attributes({"idempotency_key": key}))

    def count_failure(self, job: JobView) -> None:
        category = str(job.error.get("category"))
        facts = {"category": category if category in BY_CATEGORY else "other", "action": job.action}
        self._telemetry.failures.add(1, _attributes(facts, "sume.error."))

    def count_cost(self, usd: Decimal, operation: str | None) -> None:
        self._telemetry.cost.add(float(usd))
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
        labels = _labels(method, origin).copy()
        attempt = Attempt(self._telemetry, labels)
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

    __slots__ = ("_labels", "_span", "_telemetry", "_token", "headers")

    def __init__(self, telemetry: Telemetry, labels: dict[str, Any]) -> None:
        self._telemetry = telemetry
        self._labels = labels
        self._span: _Shield | None = None
        self._token: Any = None
        self.headers: dict[str, str] | None = None

    def enter(self, span: _Shield | None) -> None:
        """An instrumentor under us would add a second span, with the whole URL."""
        current = trace.set_span_in_context(span.real) if span else None
        self._token = context.attach(context.set_value(_SILENCE, True, current))
        self._span = span

    def end(
        self, seconds: float, result: Reply | BaseException, protocol: str | None = None
    ) -> None:
        if self._token is not None:
            context.detach(self._token)
        labels, span = self._labels, self._span
        if protocol:
            labels["network.protocol.version"] = protocol
        if isinstance(result, Reply):
            labels["http.response.status_code"] = result.status
            if result.status >= 400:
                labels["error.type"] = str(result.status)
        elif isinstance(result, Exception):  # a cancellation or Ctrl-C is no fault of the request
            labels["error.type"] = type(result).__name__
        self._telemetry.duration.record(seconds, labels)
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


@contextmanager
def _others_silenced() -> Iterator[None]:
    token = context.attach(context.set_value(_SILENCE, True))
    try:
        yield
    finally:
        context.detach(token)


def _start_span(tracer: trace.Tracer, *args: Any, **kwargs: Any) -> _Shield:
    try:
        span = tracer.start_span(*args, **kwargs)
    except Exception as error:
        _warn_once("start_span", error)
        span = trace.INVALID_SPAN
    return _Shield(span, trace.INVALID_SPAN)


def _traceparent(span: _Shield) -> dict[str, str] | None:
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
