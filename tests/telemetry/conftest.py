import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

import sume_transport


class Series:
    """What the library has counted, by the values of each series' attributes."""

    def __init__(self):
        self._reader = InMemoryMetricReader()
        self.provider = MeterProvider([self._reader], shutdown_on_exit=False)

    def points(self, name):
        data = self._reader.get_metrics_data()
        scopes = data.resource_metrics[0].scope_metrics if data else []
        metrics = [metric for scope in scopes for metric in scope.metrics if metric.name == name]
        points = [point for metric in metrics for point in metric.data.data_points]
        return {" ".join(map(str, point.attributes.values())): point for point in points}

    def __getitem__(self, name):
        return {labels: point.value for labels, point in self.points(name).items()}


@pytest.fixture
def series():
    return Series()


@pytest.fixture
def providers(spans, series):
    return {"tracer_provider": spans.provider, "meter_provider": series.provider}


@pytest.fixture
def caller(connect, providers):
    return connect(**providers)


@pytest.fixture
def deliver(sandbox, providers):
    def deliver(job_id, **settings):
        sandbox.finish(job_id)
        options = {"secret": sandbox.webhook_secret, **providers, **settings}
        return sume_transport.read_webhook(*sandbox.webhook(job_id), **options)

    return deliver
