"""Reading back what the library has counted."""

from decimal import Decimal

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader


class Meter:
    def __init__(self):
        self._reader = InMemoryMetricReader()
        self.provider = MeterProvider([self._reader], shutdown_on_exit=False)

    def points(self, name):
        """Each series of an instrument, by the values of its attributes."""
        data = self._reader.get_metrics_data()
        scopes = data.resource_metrics[0].scope_metrics if data else []
        metrics = [metric for scope in scopes for metric in scope.metrics if metric.name == name]
        points = [point for metric in metrics for point in metric.data.data_points]
        return {" ".join(map(str, point.attributes.values())): point for point in points}

    def __getitem__(self, name):
        return {labels: point.value for labels, point in self.points(name).items()}

    def total(self, name):
        return sum(self[name].values())

    @property
    def usd(self):
        return Decimal(f"{self.total('sume.cost'):.6f}")


def costs(spans):
    """The name and cost of each span that has one."""
    priced = [span for span in spans.get_finished_spans() if "sume.cost.usd" in span.attributes]
    return [(span.name, span.attributes["sume.cost.usd"]) for span in priced]
