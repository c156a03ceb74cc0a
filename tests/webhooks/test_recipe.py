"""The service in examples/studio.py, under uvicorn with two workers and Redis."""

import json
import math
import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import httpx
import pytest

import sume_transport
from sume_transport.testing import Sandbox

from ..redis_server import RedisServer
from ..service import free_port
from ..support import PATIENCE, ROOT, until

RECIPE = (ROOT / "examples/studio.py").read_text()

# The recipe as it is, with an exporter that writes each worker's spans to a file of its own.
WATCHED = """
import os
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor
from studio import app, tracing

file = open(f"{os.getpid()}.spans", "w")
exporter = ConsoleSpanExporter(out=file, formatter=lambda span: span.to_json(None) + "\\n")
tracing.add_span_processor(SimpleSpanProcessor(exporter))
"""


class Studio:
    def __init__(self, folder, sandbox, redis, url):
        self.folder, self.sandbox, self.redis, self.url = folder, sandbox, redis, url

    def order(self, path):
        """Gives the order's job."""
        response = httpx.post(self.url + path, params={"prompt": "a fox"}, verify=False, timeout=30)
        assert response.status_code == 202
        return self.sandbox.ledger[-1].id

    def ending(self, path):
        def shown():
            return httpx.get(self.url + path, verify=False, timeout=30).json()

        until(lambda: shown()["status"] != "running")
        return shown()

    def spans(self, name, job_id):
        return [
            {**span, "worker": int(file.stem)}
            for file in self.folder.glob("*.spans")
            for span in map(json.loads, file.read_text().split("\n")[:-1])
            if span["name"] == name and span["attributes"].get("sume.job_id") == job_id
        ]

    def spend(self, tenant):
        return float(self.redis.client.hget("spend", tenant) or 0)

    def states(self, tenant):
        keys = sume_transport.pending(self.redis.url)
        return [key.state for key in keys if key.operation.startswith(tenant)]

    def deliveries(self, job_id):
        return [each.status for each in self.sandbox.deliveries if each.job_id == job_id]


@pytest.fixture(scope="module")
def studio(tmp_path_factory):
    folder, sandbox, port = tmp_path_factory.mktemp("studio"), Sandbox(), free_port()
    (folder / "studio.py").write_text(RECIPE)
    (folder / "watched.py").write_text(WATCHED)
    log = folder / "log"
    with RedisServer(folder) as redis, sandbox.serve() as sume_url, log.open("w") as output:
        ours = {
            "SUME_API_BASE_URL": sume_url,
            "SUME_API_KEY": sandbox.API_KEY,
            "SUME_WEBHOOK_SECRET": sandbox.webhook_secret,
            "PUBLIC_URL": f"http://127.0.0.1:{port}",
            "REDIS_URL": redis.url,
        }
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not (name.lower().endswith("_proxy") or name.startswith("OTEL_"))
        }
        options = f"--port {port} --workers 2 --timeout-worker-healthcheck {PATIENCE}".split()
        command = [sys.executable, "-m", "uvicorn", "watched:app", *options]
        server = subprocess.Popen(
            command, cwd=folder, env=inherited | ours, stdout=output, stderr=output
        )
        try:
            until(lambda: log.read_text().count("Application startup complete") == 2)
            yield Studio(folder, sandbox, redis, ours["PUBLIC_URL"])
        finally:
            server.terminate()
            server.wait(PATIENCE)
    assert "Traceback" not in log.read_text()


@pytest.fixture(autouse=True)
def jobs_end_when_told(studio):
    studio.sandbox.job_seconds, studio.sandbox.latency = math.inf, 0


@contextmanager
def stopped(worker):
    os.kill(worker, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(worker, signal.SIGCONT)


def test_a_failure_in_the_other_worker_is_in_the_submits_trace_and_its_retry_is_one_charge(studio):
    sandbox, order = studio.sandbox, "/acme/orders/7"
    charges = sandbox.charges
    sandbox.fail_next("queue")
    failed = studio.order(order)
    (submit,) = studio.spans("sume.submit", failed)
    assert studio.states("acme") == ["handed_off"]

    with stopped(submit["worker"]):
        sandbox.finish()
        assert studio.ending(order) == {"status": "failed", "files": [], "next_step": "retry_later"}

    (webhook,) = studio.spans("sume.webhook", failed)
    assert webhook["worker"] != submit["worker"]
    assert webhook["context"]["trace_id"] == submit["context"]["trace_id"]
    shown = webhook["attributes"]
    assert (shown["sume.error.category"], shown["sume.error.action"]) == ("queue", "retry_later")
    assert shown["sume.request_id"] == submit["attributes"]["sume.request_id"]
    assert (studio.states("acme"), studio.spend("acme")) == (["failed"], 0)

    second = studio.order(order)
    assert studio.order(order) == second != failed  # a double click
    sandbox.finish()
    assert sandbox.ledger[-1].artifact_id in studio.ending(order)["files"][0]
    sandbox.client().post(f"/v1/jobs/{second}/webhook/redeliver")
    until(lambda: studio.deliveries(second) == [204, 204])
    assert (studio.states("acme"), studio.spend("acme")) == ([], 0.99)
    assert sandbox.charges == charges + 1


@pytest.mark.slow
@pytest.mark.parametrize("failure", [None, "quota"])
def test_a_delivery_that_outruns_the_submits_reply_loses_nothing(studio, failure):
    sandbox, tenant = studio.sandbox, f"early-{failure}"
    sandbox.job_seconds, sandbox.latency = 0.05, 1
    if failure:
        sandbox.fail_next(failure)
    job = studio.order(f"/{tenant}/orders/1")

    assert studio.ending(f"/{tenant}/orders/1")["status"] == ("failed" if failure else "completed")
    (submit,) = studio.spans("sume.submit", job)
    in_its_trace = [
        span["attributes"].get("sume.error.category")
        for span in (submit, *studio.spans("sume.webhook", job))
        if span["context"]["trace_id"] == submit["context"]["trace_id"]
    ]
    assert failure in in_its_trace
    assert (studio.states(tenant), studio.spend(tenant)) == ([], 0 if failure else 0.99)


def test_a_delivery_with_a_changed_body_gets_a_400(studio):
    job = studio.order("/zenith/orders/1")
    studio.sandbox.finish()
    body, headers = studio.sandbox.webhook(job)
    changed = body.replace(b"job.completed", b"job.failed")
    response = httpx.post(f"{studio.url}/hooks/sume", content=changed, headers=headers)
    assert response.status_code == 400
    assert studio.ending("/zenith/orders/1")["status"] == "completed"
