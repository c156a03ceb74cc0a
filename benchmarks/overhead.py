"""What the library costs when nothing goes wrong."""

import os
import subprocess
import sys
from functools import partial
from statistics import median

from httpx_retries import RetryTransport
from opentelemetry import metrics, trace
from opentelemetry.instrumentation.httpx import SyncOpenTelemetryTransport
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider

import sume_transport

from . import canned, transfers
from .contenders import FOX, VIDEO, data
from .processes import in_fresh_process
from .report import Row, duration, ratio_row
from .timing import compare, interleave, timer

MOST_FOR_A_SUBMIT = 1.5e-3  # seconds
FIRST_ENABLE = (
    "sume_transport.enable(httpx.Client(transport=httpx.MockTransport(id)), journal='memory')"
)


def measure(folder):
    peer = "against httpx-retries plus OpenTelemetry's httpx layer"
    yield ratio_row(f"A poll with no SDK, {peer}", in_fresh_process(poll, folder / "a"), 0.9)
    yield ratio_row("The same, with the SDK", in_fresh_process(poll_with_sdk, folder / "b"))
    yield ratio_row("Another host's request, against httpx", in_fresh_process(other_host), 1.1)
    yield in_fresh_process(submits, folder)
    yield from transfers.measure(folder)
    yield ratio_row("Import, against httpx, wrapt and opentelemetry.trace", imports(folder), 1.3)
    yield ratio_row("The same, with the first `enable`", imports(folder, FIRST_ENABLE))


def poll(journal):
    mock = canned.transport()
    ours = sume_transport.enable(canned.client(mock), journal=journal)
    peer = canned.client(RetryTransport(SyncOpenTelemetryTransport(mock)))
    url = data(ours.post(VIDEO, json=FOX))["status_url"]
    return compare(*(timer(partial(client.get, url), 20) for client in (ours, peer)), rounds=400)


def poll_with_sdk(journal):
    trace.set_tracer_provider(TracerProvider())
    metrics.set_meter_provider(MeterProvider([InMemoryMetricReader()]))
    return poll(journal)


def other_host():
    clients = sume_transport.enable(canned.client(), journal="memory"), canned.client()
    for client in clients:
        client.headers["authorization"] = "Bearer for-another-service"
    url = "https://api.example.com/v2/items/42"
    return compare(*(timer(partial(client.get, url), 20) for client in clients), rounds=400)


def submits(folder):
    extra, results = submit(folder, FOX, times=10, rounds=150)
    name = "A submit with a SQLite journal, against httpx, less the disk's sync"
    target = f"at most {duration(MOST_FOR_A_SUBMIT)} more"
    return Row(name, results, target, extra <= MOST_FOR_A_SUBMIT)


def submit(folder, body, times, rounds):
    clients = sume_transport.enable(canned.client(), journal=folder / "c"), canned.client()
    posts = [partial(client.post, VIDEO, json=body) for client in clients]
    with (folder / "page").open("wb") as file:
        calls = [*posts, partial(sync_one_page, file.fileno())]
        samples = interleave(*(timer(call, times) for call in calls), rounds=rounds)
    extra = median(ours - bare - sync for ours, bare, sync in samples)
    ours, bare, sync = (duration(median(side)) for side in zip(*samples, strict=True))
    return extra, {"Result": f"{duration(extra)} more ({ours} against {bare}; sync {sync})"}


def sync_one_page(descriptor):
    """The cheapest durable write there is, so that no more is taken off than the disk's due."""
    os.pwrite(descriptor, bytes(4096), 0)
    getattr(os, "fdatasync", os.fsync)(descriptor)


def imports(folder, then="pass"):
    def seconds_for(statements):
        # httpx imports its command line if click is there, which would pad both sides.
        code = (
            "import sys, time; sys.modules['click'] = None; began = time.perf_counter();"
            f" {statements}; print(time.perf_counter() - began)"
        )
        command = [sys.executable, "-I", "-X", f"pycache_prefix={folder}", "-c", code]
        return float(subprocess.check_output(command))

    sides = (f"import httpx, sume_transport; {then}", "import httpx, wrapt, opentelemetry.trace")
    return compare(*(partial(seconds_for, side) for side in sides), rounds=20)
