"""`sume-transport demo`."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from sume_transport import enable
from sume_transport._cli import demo, main
from sume_transport.testing import Sandbox


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        self.server.exports.append((self.path, ExportTraceServiceRequest.FromString(body)))
        self.send_response_only(200)
        self.send_header("content-length", "0")
        self.end_headers()


@pytest.mark.slow
def test_the_demo_shows_each_story_and_exports_its_trace(sandbox, scripts, journal_path):
    with HTTPServer(("127.0.0.1", 0), Receiver) as receiver:
        receiver.exports = []
        threading.Thread(target=receiver.handle_request, daemon=True).start()
        scripts.environment["OTEL_EXPORTER_OTLP_ENDPOINT"] = (
            f"http://127.0.0.1:{receiver.server_port}"
        )
        shown = scripts.python("-m", "sume_transport", "demo").stdout

    for words in ("replayed=True", "top_up", "retry_later", "req_", "[redacted]", "sume.submit"):
        assert words in shown
    assert "23 jobs wanted, 23 charged." in shown
    assert shown.count("started again from the top") == 3
    assert "8 different videos" in shown
    redo = shown.partition("A redo.")[2]
    assert ["catalogue/3/video", "redone"] in [line.split()[:2] for line in redo.splitlines()]
    assert "Would buy 1 job, for about 0.99 USD" in redo
    assert "got 15 back free, and bought 1 for 0.99 USD" in redo and "have changed: 1." in redo
    assert Sandbox.API_KEY not in shown
    assert not journal_path.exists() and sandbox.requests == []  # the user's own were left alone

    ((path, export),) = receiver.exports
    spans = [span for scope in export.resource_spans[0].scope_spans for span in scope.spans]
    assert path == "/v1/traces"
    assert f"Sent {len(spans)} spans" in shown
    assert {"demo", "sume.submit", "sume.wait", "POST"} <= {span.name for span in spans}


@pytest.mark.slow
def test_the_demo_needs_no_sdk(scripts):
    script = """
        import sys
        sys.modules["opentelemetry.sdk"] = None
        from sume_transport._cli import main
        sys.exit(main(["demo"]))
        """
    assert "otel extra" in scripts.run_plain(script).stdout


@pytest.mark.slow
def test_the_demo_fails_if_a_job_is_bought_twice(monkeypatch, capsys):
    def with_another_journal(client, **settings):
        return enable(client, **settings | {"journal": "memory"})

    monkeypatch.setattr(demo, "enable", with_another_journal)
    assert main(["demo"]) == 1
    assert "23 jobs wanted, 24 charged." in capsys.readouterr().out
