"""Spans and metrics, through the OpenTelemetry API alone.

spans     one INTERNAL span for each call, and one CLIENT span for each attempt
metrics   the instruments, and the bounds on their attributes
shield    keeps a fault in the application's SDK from failing a call
"""

from .spans import Telemetry, Trace, telemetry_for

__all__ = ["Telemetry", "Trace", "telemetry_for"]
