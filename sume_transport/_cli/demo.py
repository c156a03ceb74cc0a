"""The two commands that put the sandbox in Sume's place: `demo` and `sandbox`.

`demo` plays one scene for each kind of trouble, prints their trace, and fails unless each scene was
charged for exactly the jobs that it wanted. `sandbox` serves the stand-in to other programs.
"""

import logging
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
from opentelemetry import trace

from .. import InsufficientCredits, JobFailed, enable, redo, wait
from ..testing import Sandbox, faults
from .console import Failure, print_table

_VIDEO = "/v1/video-router/generate"

_PRODUCTS = 8
_KILLED_AT = (3, 8, 13)  # jobs bought so far
_DISLIKED = "catalogue/3/video"

# The scenes that need a process of their own. Each script follows the prelude.
_PRELUDE = """
import sys, httpx, sume_transport
url, api_key, journal, *arguments = sys.argv[1:]
client = httpx.Client(base_url=url, headers={"x-api-key": api_key}, trust_env=False)
sume_transport.enable(client, base_url=url, journal=journal)
"""
_ONE_SUBMIT = f'client.post("{_VIDEO}", json={{"prompt": arguments[0]}})'
_PIPELINE = f"""
def make(step, link):
    body = {{"model": f"sandbox-{{step}}", "prompt": "on a table", "image_url": link}}
    return sume_transport.run(client, f"/v1/{{step}}-router/generate", json=body, step=step)

with sume_transport.replay("catalogue", dry_run="dry" in arguments, progress=False) as run:
    for product in range({_PRODUCTS}):
        with sume_transport.step(product):
            photo = sume_transport.upload(client, b"photo %d" % product, content_type="image/png")
            video = make("video", make("image", photo).artifacts[0]["url"])
        sume_transport.download(client, video, f"{{arguments[0]}}/{{product}}.mp4")
if "dry" not in arguments:
    print(f"The run got {{run.replayed}} back free, and bought {{run.bought}} for {{run.usd}} USD.")
"""

_INSTALL = "install the otel extra"
_OTLP_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")
_SHOWN_ATTRIBUTES = (
    "http.response.status_code",
    "error.type",
    "sume.error.category",
    "sume.error.action",
)

# The words that `sandbox --faults` takes, besides Sume's error codes.
BREAKS = {
    "ok": faults.ok,
    "drop_request": faults.drop_request,
    "drop_reply": faults.drop_reply,
    "cut_reply": faults.cut_reply,
    "hang": faults.hang,
}


# demo


def demo() -> None:
    """Show the library at work against a local stand-in. It needs no key and no network."""
    play(Recording())


def play(recording: "Recording") -> None:
    sandbox = Sandbox(job_seconds=0.3, poll_after=0.2)
    with tempfile.TemporaryDirectory() as folder, sandbox.serve() as url:
        print(f"Sume is played by a local sandbox at {url}. Nothing here costs money.")
        scenes = _Scenes(sandbox, url, Path(folder), recording.provider)
        with scenes.client, scenes.tracer.start_as_current_span("demo"), _logging("sume_transport"):
            scenes.lost_reply()
            scenes.killed_process()
            scenes.rate_limit()
            scenes.no_funds()
            scenes.failed_job()
            scenes.redacted_log()
            scenes.pipeline()
            scenes.redo()
    print("\nThe trace")
    recording.print_and_send()
    print("\nThe sandbox's ledger")
    print_table([("", "WANTED", "CHARGED"), *scenes.ledger], indent="   ")
    wanted = sum(wanted for _, wanted, _ in scenes.ledger)
    print(f"   {wanted} jobs wanted, {sandbox.charges} charged.")
    if sandbox.charges != wanted or any(row[1] != row[2] for row in scenes.ledger):
        raise Failure("The jobs charged are not the jobs wanted.")


class _Scenes:
    """Each public method plays a scene, and adds a row to `ledger`."""

    def __init__(
        self, sandbox: Sandbox, url: str, folder: Path, tracers: trace.TracerProvider | None
    ) -> None:
        self.sandbox = sandbox
        self.ledger: list[tuple[str, int, int]] = []  # each scene, its jobs wanted, and its charges
        self.tracer = trace.get_tracer("demo", tracer_provider=tracers)
        self._url, self._journal, self._videos = url, folder / "journal.sqlite3", folder / "videos"
        self._title = ""
        client = httpx.Client(base_url=url, headers={"x-api-key": Sandbox.API_KEY}, trust_env=False)
        self.client = enable(client, base_url=url, journal=self._journal, tracer_provider=tracers)

    def lost_reply(self) -> None:
        with self._scene("A lost reply", "Sume makes the job, and the connection drops."):
            self.sandbox.play(faults.drop_reply())
            info = self._submit().extensions["sume"]
            _say(f"Attempt {info.attempts} had the same key, and got the same {info.job_id}.")

    def killed_process(self) -> None:
        with self._scene("kill -9", "A script is killed in mid-submit, and the submit is rerun."):
            self.sandbox.play(faults.hang())
            pid = self._kill_at_job(1, self._command(_ONE_SUBMIT, self._title))
            _say(f"Process {pid} is dead, and never learned its job's id.")
            info = self._submit().extensions["sume"]
            _say(f"The rerun got {info.job_id} back (replayed={info.replayed}).")

    def rate_limit(self) -> None:
        with self._scene("A rate limit", "Sume answers 429 with retry-after: 1."):
            self.sandbox.play(faults.error("rate_limited", retry_after=1))
            response = self._submit()
            refused, accepted = self.sandbox.submits[-2:]
            _say(f"Sent again {accepted.at - refused.at:.2f} s later: {response.status_code}.")

    def no_funds(self) -> None:
        with self._scene("A 402", "The balance is empty, and is then topped up."):
            self.sandbox.balance_usd = 0
            try:
                self._submit().raise_for_status()
            except InsufficientCredits as error:
                _say(f"InsufficientCredits: {error}")
                _say(f"Attempts: {error.response.extensions['sume'].attempts}.")
            self.sandbox.top_up(10)
            _say(f"After the top-up, the same request: {self._submit().status_code}.")

    def failed_job(self) -> None:
        with self._scene("A failed job", "It fails inside an HTTP 200, and is then retried."):
            self.sandbox.fail_next("generation_unavailable")
            try:
                wait(self.client, self._submit())
            except JobFailed as error:
                _say(f"JobFailed: {error}")
            _say(f"The retry is {wait(self.client, self._submit()).status}; the failure, refunded.")

    def redacted_log(self) -> None:
        with self._scene("A log line", "The program logs its key and a media link."):
            link = wait(self.client, self._submit()).artifacts[0]["url"]
            with _logging("app") as logger:
                logger.warning("fetching %s with %s", link, Sandbox.API_KEY)

    def pipeline(self) -> None:
        story = f"For {_PRODUCTS} products: upload a photo, make an image, then a video; download."
        with self._scene("A pipeline", story, jobs=2 * _PRODUCTS):
            self.sandbox.job_seconds = self.sandbox.poll_after = 0
            self.sandbox.balance_usd = None
            for bought in _KILLED_AT:
                self._kill_at_job(bought, self._command(_PIPELINE, self._videos))
                _say(f"Killed at job {self._bought}, and started again from the top.")
            self._run_pipeline()
            _say(f"{len(self._saved())} different videos were saved.")

    def redo(self) -> None:
        with self._scene("A redo", "One of those videos is no good. A dry run comes first."):
            before = self._saved()
            _say(f"$ sume-transport redo {_DISLIKED}")
            (dropped,) = redo(_DISLIKED, self._journal)
            _say(f"Dropped {dropped.job_id}.")
            self._run_pipeline("dry")
            self._run_pipeline()
            _say(f"Videos that have changed: {len(self._saved() - before)}.")

    def _run_pipeline(self, *arguments: str) -> None:
        command = self._command(_PIPELINE, self._videos, *arguments)
        script = subprocess.run(command, stdout=subprocess.PIPE, text=True)
        if script.returncode:
            raise Failure("The pipeline did not finish.")
        print(textwrap.indent(script.stdout, "   "), end="", flush=True)

    def _saved(self) -> set[bytes]:
        return {video.read_bytes() for video in self._videos.glob("*.mp4")}

    def _command(self, script: str, *arguments: object) -> list[str]:
        arguments = (self._url, Sandbox.API_KEY, self._journal, *arguments)
        return [sys.executable, "-c", _PRELUDE + script, *map(str, arguments)]

    def _kill_at_job(self, number: int, command: list[str]) -> int:
        """Run a script until this scene has bought so many jobs. Returns its process id."""
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as script:
            while self._bought < number and script.poll() is None:
                time.sleep(0.005)
            script.kill()
        return script.pid

    @property
    def _bought(self) -> int:
        """The charges that the sandbox has made during this scene."""
        return self.sandbox.charges - sum(charged for _, _, charged in self.ledger)

    @contextmanager
    def _scene(self, title: str, story: str, jobs: int = 1) -> Iterator[None]:
        self._title = title
        print(f"\n{len(self.ledger) + 1}. {title}. {story}")
        with self.tracer.start_as_current_span(title):
            yield
        self.ledger.append((title, jobs, self._bought))

    def _submit(self) -> httpx.Response:
        return self.client.post(_VIDEO, json={"prompt": self._title})


class _Narrator(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _say(f"log: {record.getMessage()}")


@contextmanager
def _logging(name: str) -> Iterator[logging.Logger]:
    """Print that logger's records as part of the story."""
    logger, handler = logging.getLogger(name), _Narrator()
    logger.addHandler(handler)
    try:
        yield logger
    finally:
        logger.removeHandler(handler)


def _say(text: str) -> None:
    lines = textwrap.wrap(text, 95, break_long_words=False, break_on_hyphens=False)
    print("   " + "\n     ".join(lines), flush=True)


# The demo's trace: printed, and sent by OTLP if the standard variables ask for that


class Recording:
    """The demo's spans. `provider` is None if the OpenTelemetry SDK is not installed."""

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
        if any(map(os.environ.get, _OTLP_VARIABLES)):
            print(f"   {_send(spans)}")


def _print_tree(span: Any, children: dict[Any, list[Any]], depth: int) -> None:
    facts = dict.fromkeys(
        str(span.attributes[name]) for name in _SHOWN_ATTRIBUTES if name in span.attributes
    )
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


# sandbox


def serve(port: int, script: str, failures: str, **settings: Any) -> None:
    """Serve a stand-in for Sume on 127.0.0.1, until Ctrl-C.

    It signs webhooks with SUME_WEBHOOK_SECRET, or else with a pretend secret that it prints.
    """
    for name, value in {"port": port, **settings}.items():
        if value is not None and not value >= 0:
            raise Failure(f"--{name.replace('_', '-')} must be zero or more, not {value}", 2)
    sandbox = Sandbox(**settings)
    secret = os.environ.get("SUME_WEBHOOK_SECRET", "").strip()
    if secret:
        sandbox.webhook_secret = _words(secret)
    sandbox.play(*map(_named_fault, _words(script)))
    for category in _words(failures):
        sandbox.fail_next(category)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with ExitStack() as stack, suppress(KeyboardInterrupt):
        try:
            url = stack.enter_context(sandbox.serve(port))
        except (OSError, OverflowError) as error:
            raise Failure(f"Cannot listen on port {port} ({error}). Try --port 0.", 2) from None
        print("A stand-in for Sume is running. Any API key works, and nothing costs money.")
        print(f"  export SUME_API_BASE_URL={url}")
        if not secret:
            print(f"  export SUME_WEBHOOK_SECRET={sandbox.webhook_secret}")
        print(f"  curl {url}/sandbox/ledger", flush=True)
        threading.Event().wait()
    print(f"Jobs made: {len(sandbox.ledger)}. Charged: {sandbox.charges}.")


def _named_fault(word: str) -> faults.Fault:
    try:
        return BREAKS[word]() if word in BREAKS else faults.error(word)
    except ValueError:
        raise Failure(f"--faults has no {word!r}. See sandbox --help.", 2) from None


def _words(text: str) -> list[str]:
    return text.replace(",", " ").split()
