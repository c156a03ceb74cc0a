"""`sume-transport demo`: a real client and a real socket, and the sandbox in Sume's place."""

import logging
import subprocess
import sys
import tempfile
import textwrap
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx
from opentelemetry import trace

from .. import InsufficientCredits, JobFailed, enable, wait
from ..testing import Sandbox, faults
from .console import Failure, print_table
from .traces import Recording

VIDEO = "/v1/video-router/generate"

_SCRIPT = f"""
import sys, httpx, sume_transport
url, api_key, journal, prompt = sys.argv[1:]
client = httpx.Client(base_url=url, headers={{"x-api-key": api_key}}, trust_env=False)
sume_transport.enable(client, base_url=url, journal=journal)
client.post("{VIDEO}", json={{"prompt": prompt}})
"""

_PRODUCTS = 8
_KILLED_AT = (3, 8, 13)  # jobs bought so far
_PIPELINE = f"""
import logging, sys, httpx, sume_transport
url, api_key, journal, prompt, folder = sys.argv[1:]
client = httpx.Client(base_url=url, headers={{"x-api-key": api_key}}, trust_env=False)
sume_transport.enable(client, base_url=url, journal=journal)
logging.basicConfig(stream=sys.stdout, format="%(message)s")
logging.getLogger("sume_transport").setLevel(logging.INFO)

def make(path, link):
    return sume_transport.run(client, path, json={{"prompt": prompt, "image_url": link}})

with sume_transport.replay("catalogue"):
    for product in range({_PRODUCTS}):
        photo = sume_transport.upload(client, b"photo %d" % product, content_type="image/png")
        image = make("/v1/image-router/generate", photo)
        video = make("{VIDEO}", image.artifacts[0]["url"])
        sume_transport.download(client, video, f"{{folder}}/{{product}}.mp4")
"""


def demo() -> None:
    """Show the library at work against a local stand-in. It needs no key and no network."""
    play(Recording())


def play(recording: Recording) -> None:
    sandbox = Sandbox(job_seconds=0.3, poll_after=0.2)
    with tempfile.TemporaryDirectory() as folder, sandbox.serve() as url:
        print(f"Sume is played by a local sandbox at {url}. Nothing here costs money.")
        show = _Show(sandbox, url, Path(folder, "journal.sqlite3"), recording.provider)
        with show.client, show.tracer.start_as_current_span("demo"), _logging("sume_transport"):
            show.lost_reply()
            show.killed_process()
            show.rate_limit()
            show.no_funds()
            show.failed_job()
            show.redacted_log()
            show.pipeline(Path(folder, "videos"))
    print("\nThe trace")
    recording.print_and_send()
    print("\nThe sandbox's ledger")
    rows = [(title, wanted, show.charged(title)) for title, wanted in show.wanted.items()]
    print_table([("", "WANTED", "CHARGED"), *rows], indent="   ")
    wanted = sum(show.wanted.values())
    print(f"   {wanted} jobs wanted, {sandbox.charges} charged.")
    if sandbox.charges != wanted or any(row[1] != row[2] for row in rows):
        raise Failure("The jobs charged are not the jobs wanted.")


class _Show:
    def __init__(
        self, sandbox: Sandbox, url: str, journal: Path, tracers: trace.TracerProvider | None
    ) -> None:
        self.sandbox = sandbox
        self.wanted: dict[str, int] = {}
        self.tracer = trace.get_tracer("demo", tracer_provider=tracers)
        self._script_arguments = [url, Sandbox.API_KEY, str(journal)]
        self._title = ""
        client = httpx.Client(base_url=url, headers={"x-api-key": Sandbox.API_KEY}, trust_env=False)
        self.client = enable(client, base_url=url, journal=journal, tracer_provider=tracers)

    def charged(self, title: str) -> int:
        jobs = self.sandbox.ledger
        return sum(job.body["prompt"] == title and not job.refunded for job in jobs)

    def lost_reply(self) -> None:
        with self._scene("A lost reply", "Sume makes the job, and the connection drops."):
            self.sandbox.play(faults.drop_reply())
            info = self._submit().extensions["sume"]
            _say(f"Attempt {info.attempts} had the same key, and got the same {info.job_id}.")

    def killed_process(self) -> None:
        with self._scene("kill -9", "A script is killed in mid-submit, and the submit is rerun."):
            self.sandbox.play(faults.hang())
            pid = self._kill_at_job(1, self._command(_SCRIPT))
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

    def pipeline(self, videos: Path) -> None:
        story = f"For {_PRODUCTS} products: upload a photo, make an image, then a video; download."
        with self._scene("A pipeline", story, jobs=2 * _PRODUCTS):
            self.sandbox.job_seconds = self.sandbox.poll_after = 0
            self.sandbox.balance_usd = None
            command = self._command(_PIPELINE, str(videos))
            for bought in _KILLED_AT:
                self._kill_at_job(bought, command)
                _say(f"Killed at job {self.charged(self._title)}, and started again from the top.")
            last_run = subprocess.run(command, stdout=subprocess.PIPE, text=True)
            if last_run.returncode:
                raise Failure("The pipeline did not finish.")
            _say(f"log: {last_run.stdout.splitlines()[-1]}")
            different = {video.read_bytes() for video in videos.iterdir()}
            _say(f"{len(different)} different videos were saved.")

    def _command(self, script: str, *arguments: str) -> list[str]:
        return [sys.executable, "-c", script, *self._script_arguments, self._title, *arguments]

    def _kill_at_job(self, number: int, command: list[str]) -> int:
        """Run a script until this scene has bought so many jobs. Gives its process id."""
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as script:
            while self.charged(self._title) < number and script.poll() is None:
                time.sleep(0.005)
            script.kill()
        return script.pid

    @contextmanager
    def _scene(self, title: str, story: str, jobs: int = 1) -> Iterator[None]:
        self._title = title
        self.wanted[title] = jobs
        print(f"\n{len(self.wanted)}. {title}. {story}")
        with self.tracer.start_as_current_span(title):
            yield

    def _submit(self) -> httpx.Response:
        return self.client.post(VIDEO, json={"prompt": self._title})


class _Narrator(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _say(f"log: {record.getMessage()}")


@contextmanager
def _logging(name: str) -> Iterator[logging.Logger]:
    logger, handler = logging.getLogger(name), _Narrator()
    logger.addHandler(handler)
    try:
        yield logger
    finally:
        logger.removeHandler(handler)


def _say(text: str) -> None:
    lines = textwrap.wrap(text, 95, break_long_words=False, break_on_hyphens=False)
    print("   " + "\n     ".join(lines), flush=True)
