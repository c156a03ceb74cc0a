"""ddtrace and Logfire, each in a real process that exports to a server of the test's own.

Both are heavy, so only `make matrix` has them. Their own telemetry is off, and every address that
they are given is the test's.
"""

import gzip
import re
import socket
import textwrap
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec

import pytest

from .planted import SECRET

pytestmark = pytest.mark.slow

PRELUDE = """
import logging, os, httpx, requests, sume_transport
from tests.redaction.planted import KEY, MEDIA_URL, OPAQUE, SECRET, SIGNED_URL

SUME, BACKEND = os.environ["SUME_API_BASE_URL"], os.environ["BACKEND"]
AUTH = {"Authorization": f"Bearer {os.environ['SUME_API_KEY']}"}
UNKNOWN_STORE = f"{BACKEND}/in.png?zz={SECRET}"

def enable(**settings):
    global clients
    session = requests.Session()
    session.headers.update(AUTH)
    clients = [httpx.Client(base_url=SUME, headers=AUTH), session]
    for client in clients:
        sume_transport.enable(client, base_url=SUME, **settings)

def make_a_video(client):
    body = {"prompt": "a fox", "image_url": sume_transport.upload(client, b"a photo")}
    job = sume_transport.run(client, f"{SUME}/v1/video-router/generate", json=body)
    sume_transport.download(client, job, os.environ["VIDEO_FILE"])
"""

# The ids in the sandbox's links. Whoever has one has the file.
LINK_ID = re.compile(r"(?:artf|asset)_[\w-]{16}")
SIGNATURE = re.compile(r"X-Amz-Signature=\w")

either_order = pytest.mark.parametrize("order", [1, -1], ids=["tracer first", "tracer last"])


def needs(package):
    return pytest.mark.skipif(not find_spec(package), reason=f"`make matrix` has {package}")


class Backend(BaseHTTPRequestHandler):
    """Stands in for Datadog's agent and for Logfire's API, and keeps what it is sent."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        is_zipped = self.headers.get("Content-Encoding") == "gzip"
        self.server.posts.append((self.path, gzip.decompress(body) if is_zipped else body))
        self.do_GET()

    do_PUT = do_POST

    def do_GET(self):
        answer = b'{"project_name": "test", "project_url": "test", "rate_by_service": {}}'
        self.send_response(200)
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    def log_message(self, *_):
        pass


@pytest.fixture
def exported(scripts, tmp_path):
    """Runs the parts as one script, and returns what it exported and what it printed.

    Both msgpack and protobuf keep strings as they are, so the raw bytes can be searched.
    """
    server = ThreadingHTTPServer(("127.0.0.1", 0), Backend)
    server.posts = []
    address = f"http://127.0.0.1:{server.server_port}"
    statsd = socket.socket(type=socket.SOCK_DGRAM)
    statsd.bind(("127.0.0.1", 0))
    environment = scripts.environment
    for name in [name for name in environment if name.startswith(("DD_", "LOGFIRE_"))]:
        del environment[name]
    environment |= {
        "PYTHONPATH": ":".join([".", environment.get("PYTHONPATH", "")]),
        "BACKEND": address,
        "VIDEO_FILE": str(tmp_path / "video.mp4"),
        "DD_TRACE_AGENT_URL": address,
        "DD_DOGSTATSD_URL": f"udp://127.0.0.1:{statsd.getsockname()[1]}",
        "DD_INSTRUMENTATION_TELEMETRY_ENABLED": "false",
        "DD_REMOTE_CONFIGURATION_ENABLED": "false",
        "DD_CRASHTRACKING_ENABLED": "false",
        "LOGFIRE_BASE_URL": address,
        "LOGFIRE_TOKEN": "pretend",
        "LOGFIRE_SEND_TO_LOGFIRE": "true",  # which it would not under pytest
        "LOGFIRE_CREDENTIALS_DIR": str(tmp_path),
    }

    def exported(*parts):
        script = tmp_path / "script.py"
        script.write_text("\n".join(map(textwrap.dedent, parts)))
        done = scripts.python(script)
        assert "to attach to" not in done.stderr
        sent = b"".join(body for _, body in server.posts)
        return sent.decode("latin-1"), done.stdout + done.stderr

    exported.posts = server.posts

    with server, statsd:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield exported
        server.shutdown()


def assert_no_secret(text):
    assert not LINK_ID.search(text)
    assert not SIGNATURE.search(text)
    assert SECRET[:7] not in text and SECRET[-7:] not in text  # Logfire shortens long values


DDTRACE = """
import ddtrace
ddtrace.patch(httpx=True, requests=True)
"""
TRANSFERS = "for client in clients: make_a_video(client)"


@needs("ddtrace")
@pytest.mark.parametrize(
    "set_up",
    [
        [PRELUDE, DDTRACE, "enable()"],
        [PRELUDE, "enable()", DDTRACE],
        ["import ddtrace.auto", PRELUDE, "enable()"],
    ],
    ids=["tracer first", "tracer last", "as under ddtrace-run"],
)
def test_ddtrace_sends_our_transfers_without_their_links(exported, sandbox, set_up):
    sent, _ = exported(*set_up, TRANSFERS)
    assert "/artifacts/artf_[redacted]" in sent
    assert "/v1/video-router/generate" in sent
    assert_no_secret(sent)
    assert sandbox.charges == 2


@needs("ddtrace")
def test_with_redaction_off_ddtrace_sends_the_links(exported):
    sent, _ = exported(PRELUDE, DDTRACE, "enable(redact_logs=False)", TRANSFERS)
    assert {found[:4] for found in LINK_ID.findall(sent)} == {"artf", "asse"}


@needs("ddtrace")
def test_ddtrace_sends_the_applications_own_spans_masked(exported):
    sent, _ = exported(
        PRELUDE,
        DDTRACE,
        """
        from ddtrace.trace import TraceFilter, tracer

        class AddsALink(TraceFilter):
            def process_trace(self, trace):
                trace[0].set_tag("added", MEDIA_URL)
                return trace

        tracer.configure(trace_processors=[AddsALink()])
        ddtrace.config.httpx.http.trace_query_string = True
        enable()
        try:
            with tracer.trace("render", resource=MEDIA_URL) as span:
                span.set_tags({"job": "job_42", "x-api-key": OPAQUE, MEDIA_URL: "seen"})
                span.record_exception(ValueError(f"refused {KEY}"))
                httpx.get(UNKNOWN_STORE)
                httpx.get(f"{BACKEND}/search?q=cats")
                raise ValueError(f"{SIGNED_URL} is gone")
        except ValueError:
            pass
        """,
    )
    kept = ["job_42", "added", "http.query.string", "/search?q=cats"]
    masked = ["refused sume_live_[redacted]", "in.png?[redacted] is gone"]
    assert [text for text in kept + masked if text not in sent] == []
    assert_no_secret(sent)


LOGFIRE = """
import logfire
logfire.configure(console=logfire.ConsoleOptions(verbose=True))
"""
LOGGING = """
from opentelemetry import _logs, trace

logfire.info("job_42 is at {link}", link=MEDIA_URL, headers={"x-api-key": OPAQUE})
long_link = SIGNED_URL.replace("in.png", "folder/" * 20 + "in.png") + SECRET * 2
logfire.info(f"too long for a message: {long_link}")
try:
    with logfire.span("saving {link}", link=SIGNED_URL):
        raise ValueError(f"{MEDIA_URL} is gone")
except ValueError:
    logfire.exception("failed")

with trace.get_tracer("app").start_as_current_span("GET") as span:
    path, _, query = UNKNOWN_STORE.partition("?")
    span.set_attributes({"http.method": "GET", "http.url": UNKNOWN_STORE, "url.query": query})
    span.add_event(f"redirected to {MEDIA_URL}")
    span.add_link(span.get_span_context(), {"from": MEDIA_URL})
_logs.get_logger("app").emit(body=f"emitted {MEDIA_URL}", attributes={"link": SIGNED_URL})

log = logging.getLogger("app")
log.addHandler(logfire.LogfireLoggingHandler())
log.warning("handled %s", MEDIA_URL)
"""


@needs("logfire")
@either_order
def test_logfire_exports_and_prints_no_link(exported, sandbox, order):
    sent, printed = exported(PRELUDE, *[LOGFIRE, "enable()"][::order], LOGGING, TRANSFERS)
    for text in (sent, printed):
        for lead in ("job_42 is at", "emitted", "handled"):
            assert f"{lead} https://media.sume.com/[redacted]" in text
        assert "saving https://r2.example/in.png?[redacted]" in text
        assert "https://media.sume.com/[redacted] is gone" in text
        assert_no_secret(text)
    assert "sume.download" in sent
    assert sandbox.charges == 2


@needs("logfire")
def test_with_redaction_off_logfire_exports_the_link(exported):
    sent, _ = exported(PRELUDE, LOGFIRE, "enable(redact_logs=False)", LOGGING)
    assert f"job_42 is at https://media.sume.com/artifacts/artf_{SECRET}" in sent
