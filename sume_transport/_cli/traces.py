"""The demo's trace: printed, and sent by OTLP if the standard variables ask for that."""

import os
from collections import defaultdict
from typing import Any

_INSTALL = "install the otel extra"
_ENDPOINTS = ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")
_SHOWN = ("http.response.status_code", "error.type", "sume.error.category", "sume.error.action")


class Recording:
    def __init__(self) -> None:
        self.provider: Any = None
        try:
            from opentelemetry.sdk.resources import Resource
            from opentelemetry.sdk.trace import TracerProvider
            from opentelemetry.sdk.trace.export import SimpleSpanProcessor
            from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
        except ImportError:
            return
        self._spans = InMemorySpanExporter()
        service = os.environ.get("OTEL_SERVICE_NAME") or "sume-transport-demo"
        self.provider = TracerProvider(resource=Resource.create({"service.name": service}))
        self.provider.add_span_processor(SimpleSpanProcessor(self._spans))

    def spans(self) -> list[Any]:
        return sorted(self._spans.get_finished_spans(), key=lambda span: span.start_time or 0)

    def print_and_send(self) -> None:
        if self.provider is None:
            print(f"   To see it, {_INSTALL}, which brings the OpenTelemetry SDK.")
            return
        spans, children = self.spans(), defaultdict(list)
        for span in spans:
            children[span.parent and span.parent.span_id].append(span)
        for scene in (span for root in children[None] for span in children[root.context.span_id]):
            if scene.name in ("A lost reply", "A rate limit", "A failed job"):
                _print_tree(scene, children, depth=1)
        if any(map(os.environ.get, _ENDPOINTS)):
            print(f"   {_send(spans)}")


def _print_tree(span: Any, children: dict[Any, list[Any]], depth: int) -> None:
    facts = dict.fromkeys(str(span.attributes[name]) for name in _SHOWN if name in span.attributes)
    notes = [*facts, *filter(None, map(_note, span.events))]
    if "sume.error.action" in span.attributes:
        notes.append(span.attributes.get("sume.request_id", ""))
    milliseconds = (span.end_time - span.start_time) / 1e6
    print(f"{'   ' * depth + span.name:<24}{milliseconds:5.0f} ms  {', '.join(notes)}".rstrip())
    if span.name != "sume.wait":  # its polls would fill the screen
        for child in children[span.context.span_id]:
            _print_tree(child, children, depth + 1)


def _note(event: Any) -> str | None:
    facts = event.attributes
    if event.name == "sume.wait":
        return f"waited {facts['sume.wait.seconds']:.2f} s after {facts['sume.wait.reason']}"
    return {"sume.takeover": "took over a key", "sume.key_spent": "key spent"}.get(event.name)


def _send(spans: Any) -> str:
    try:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    except ImportError:
        return f"To send it by OTLP, {_INSTALL}."
    sent = OTLPSpanExporter(timeout=3).export(spans).name == "SUCCESS"
    return f"Sent {len(spans)} spans by OTLP." if sent else "The OTLP endpoint did not take it."
