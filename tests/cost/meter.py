"""Reading back what the library has counted."""

from decimal import Decimal

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader


class Meter:
    def __init__(self):
        self._reader = InMemoryMetricReader()
        self.provider = MeterProvider([self._reader], shutdown_on_exit=False)

    def total(self, name):
        data = self._reader.get_metrics_data()
        scopes = data.resource_metrics[0].scope_metrics if data else []
        metrics = [metric for scope in scopes for metric in scope.metrics if metric.name == name]
        return sum(point.value for metric in metrics for point in metric.data.data_points)

    @property
    def usd(self):
        return Decimal(f"{self.total('sume.cost'):.6f}")


def costs(spans):
    """The name and cost of each span that has one."""
    priced = [span for span in spans.get_finished_spans() if "sume.cost.usd" in span.attributes]
    return [(span.name, span.attributes["sume.cost.usd"]) for span in priced]
