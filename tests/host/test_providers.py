"""No oddity of the application's OpenTelemetry SDK may fail a call."""

import signal
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
from opentelemetry.sdk import metrics, trace
from opentelemetry.sdk.metrics._internal.instrument import Counter, Histogram
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

import sume_transport
from sume_transport import _telemetry
from sume_transport.testing import faults


def fail(*_args, **_kwargs):
    raise OSError("the collector is on fire")


@pytest.fixture
def portal():
    """Sync alone will do, since async calls report through the same code."""


@pytest.fixture
def reader():
    return InMemoryMetricReader()


@pytest.fixture
def day_of_work(sandbox, connect, spans, reader, monkeypatch):
    """A retry, a job that completes, its webhook, and a job that fails."""
    monkeypatch.setattr(_telemetry, "_failed_methods", set())
    meters = metrics.MeterProvider([reader], shutdown_on_exit=False)
    providers = {"tracer_provider": spans.provider, "meter_provider": meters}

    def work():
        caller = connect(**providers)
        sandbox.play(faults.drop_reply())
        job = caller.run()
        body, headers = sandbox.webhook(job.id)
        told = sume_transport.read_webhook(
            body, headers, secret=sandbox.webhook_secret, **providers
        )
        sandbox.fail_next("validation")
        with pytest.raises(sume_transport.JobFailed):
            caller.run(json={"prompt": "a hen"})
        assert (job.status, told.id, len(sandbox.ledger)) == ("completed", job.id, 2)

    return work


def metric_names(reader):
    [scope] = reader.get_metrics_data().resource_metrics[0].scope_metrics
    return {metric.name for metric in scope.metrics}


@pytest.mark.parametrize(
    ("owner", "method"),
    [
        (trace.TracerProvider, "get_tracer"),
        (trace.Tracer, "start_span"),
        *[(trace.Span, name) for name in ("is_recording", "set_attributes", "add_event")],
        *[(trace.Span, name) for name in ("set_status", "get_span_context", "end")],
        (metrics.MeterProvider, "get_meter"),
        (metrics.Meter, "create_counter"),
        (metrics.Meter, "create_histogram"),
        (Counter, "add"),
        (Histogram, "record"),
    ],
)
def test_a_method_that_raises_costs_one_warning(day_of_work, monkeypatch, caplog, owner, method):
    monkeypatch.setattr(owner, method, fail)

    day_of_work()

    assert caplog.text.count(f"OpenTelemetry's {method}() raised OSError") == 1


@pytest.mark.parametrize("moment", ["on_start", "on_end"])
def test_a_span_processor_that_raises_leaves_the_metrics(day_of_work, spans, reader, moment):
    spans.provider.add_span_processor(type("Faulty", (trace.SpanProcessor,), {moment: fail})())

    day_of_work()

    assert "sume.cost" in metric_names(reader)


def test_providers_that_cannot_be_hashed_get_everything(day_of_work, spans, reader, monkeypatch):
    for provider in (trace.TracerProvider, metrics.MeterProvider):
        monkeypatch.setattr(provider, "__hash__", None, raising=False)

    day_of_work()

    assert "sume.submit" in {span.name for span in spans.get_finished_spans()}
    assert "sume.cost" in metric_names(reader)


def test_a_meter_that_takes_no_buckets_still_gets_durations(day_of_work, reader, monkeypatch):
    create = metrics.Meter.create_histogram

    def as_of_old(self, name, unit="", description=""):
        return create(self, name, unit, description)

    monkeypatch.setattr(metrics.Meter, "create_histogram", as_of_old)

    day_of_work()

    assert "http.client.request.duration" in metric_names(reader)


@pytest.mark.parametrize("kind", ["TRACER", "METER"])
def test_the_environment_may_name_a_provider_that_is_missing(scripts, sandbox, kind):
    scripts.environment[f"OTEL_PYTHON_{kind}_PROVIDER"] = "not_installed"

    scripts.run("client.post(VIDEO, json=FOX)")

    assert sandbox.charges == 1


@pytest.mark.skipif(not find_spec("logfire"), reason="`make matrix` runs this with Logfire")
@pytest.mark.plain_python
def test_logfire_gets_our_spans(scripts, sandbox):
    done = scripts.run_plain("""
        import os, httpx, logfire, sume_transport
        from logfire.testing import TestExporter
        from opentelemetry.sdk.trace.export import SimpleSpanProcessor
        from sume_transport.testing import Sandbox

        exporter = TestExporter()
        processors = [SimpleSpanProcessor(exporter)]
        logfire.configure(
            send_to_logfire=False, console=False, additional_span_processors=processors
        )

        url = os.environ["SUME_API_BASE_URL"] + "/v1/video-router/generate"
        auth = {"authorization": "Bearer " + Sandbox.API_KEY}
        sume_transport.enable(httpx.Client()).post(url, json={"prompt": "a fox"}, headers=auth)
        sume_transport.install()
        httpx.post(url, json={"prompt": "a hen"}, headers=auth)
        sume_transport.uninstall()
        other = Sandbox()  # for a signed webhook
        with other.serve() as address:
            httpx.post(address + "/v1/video-router/generate", json={"prompt": "x"}, headers=auth)
        sume_transport.read_webhook(*other.webhook(other.ledger[0].id), secret=other.webhook_secret)

        print(*(span.name for span in exporter.exported_spans if span.end_time > span.start_time))
    """)

    assert done.stdout.split() == ["POST", "sume.submit"] * 2 + ["sume.webhook"]
    assert (done.stderr, sandbox.charges) == ("", 2)


def test_a_signal_handlers_exception_is_not_taken_for_the_sdks():
    class TimeLimit(Exception):
        pass

    def handler(*_):
        raise TimeLimit

    span = SimpleNamespace(end=lambda: signal.raise_signal(signal.SIGUSR1))
    earlier = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(TimeLimit):
            _telemetry.Shield(span, no_op=None).end()
    finally:
        signal.signal(signal.SIGUSR1, earlier)
