"""Add up what each tenant has spent, from the spans. It uses the sandbox, and so costs nothing.

    python examples/spend_by_tenant.py

Each job's cost is on exactly one span, beside the job's name, such as "acme/order-1". The sum needs
every span, so it is right only if you do not sample.
"""

from collections import Counter

from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

import sume_transport
from sume_transport.testing import Sandbox, isolated


class SpendByTenant(SpanProcessor):
    def __init__(self):
        self.usd = Counter()

    def on_end(self, span):
        if usd := span.attributes.get("sume.cost.usd"):
            tenant = span.attributes.get("sume.operation", "unnamed").partition("/")[0]
            self.usd[tenant] += usd


def main(client):
    spend, tracing = SpendByTenant(), TracerProvider()
    tracing.add_span_processor(spend)
    sume_transport.enable(client, tracer_provider=tracing)

    video = {"prompt": "a fox"}
    for name in ("acme/order-1", "acme/order-2", "acme/order-2", "zenith/order-1"):
        sume_transport.run(client, "/v1/video-router/generate", json=video, operation=name)
    print(dict(spend.usd))


if __name__ == "__main__":
    with isolated(), Sandbox().client() as client:
        main(client)
