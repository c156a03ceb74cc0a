"""Send the demo's trace to Jaeger, read it back, and take the docs' screenshot.

It needs jaeger-all-in-one and chromium on the path, and `pip install '.[jaeger]'`.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
from opentelemetry.exporter.zipkin.json import ZipkinExporter
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from playwright.sync_api import sync_playwright

from sume_transport._cli import demo
from sume_transport._cli.demo import Recording

PICTURE = Path(__file__).parent.parent / "docs/images/trace.png"
UI, ZIPKIN = "query.http-server.host-port", "collector.zipkin.host-port"
# Each of these listens on every interface unless it is given an address.
LISTENERS = (
    *(UI, ZIPKIN, "query.grpc-server.host-port", "admin.http.host-port", "http-server.host-port"),
    *(f"collector.{name}-server.host-port" for name in ("grpc", "http")),
    *(
        f"processor.{n}.server-host-port"
        for n in ("jaeger-binary", "jaeger-compact", "zipkin-compact")
    ),
)


@contextmanager
def jaeger():
    with ExitStack() as held:
        sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in LISTENERS]
        ports = [each.getsockname()[1] for each in sockets]
    places = {name: f"127.0.0.1:{port}" for name, port in zip(LISTENERS, ports, strict=True)}
    command = ["jaeger-all-in-one", *(f"--{name}={place}" for name, place in places.items())]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
        try:
            yield f"http://{places[UI]}", f"http://{places[ZIPKIN]}"
        finally:
            server.kill()


def ask_until(url, enough):
    for _ in range(100):
        with suppress(httpx.TransportError):
            if enough(data := httpx.get(url).json()["data"]):
                return data
        time.sleep(0.1)
    sys.exit(f"Jaeger did not give what was expected at {url}")


def screenshot(url):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1500, "height": 2400})
        page.goto(url)
        page.add_style_tag(content=".KeyValueTable { max-height: none !important }")

        def row(name):
            return page.locator(".span-row", has=page.get_by_text(name, exact=True))

        page.locator(".TimelineCollapser--btn").last.click()  # collapses every span
        for name in ("demo", "A failed job"):
            row(name).locator(".SpanTreeOffset").click()
        row("sume.wait").first.locator(".span-name").click()
        page.locator(".detail-row .AccordianKeyValues--header").first.click()
        page.mouse.move(0, 0)
        top = row("A failed job").bounding_box()["y"]
        last = page.locator("tr", has_text="sume.request_id").bounding_box()
        height = last["y"] + last["height"] - top
        page.screenshot(path=PICTURE, clip={"x": 0, "y": top, "width": 1500, "height": height})


def main():
    os.environ["NO_PROXY"] = os.environ["no_proxy"] = "127.0.0.1"
    with jaeger() as (ui, zipkin):
        ask_until(f"{ui}/api/services", lambda _: True)
        recording = Recording()
        exporter = ZipkinExporter(endpoint=f"{zipkin}/api/v2/spans")
        recording.provider.add_span_processor(BatchSpanProcessor(exporter))
        demo.play(recording)
        recording.provider.force_flush()

        sent = recording.spans()
        trace_id = f"{sent[0].context.trace_id:032x}"
        (trace,) = ask_until(
            f"{ui}/api/traces/{trace_id}", lambda data: data and len(data[0]["spans"]) == len(sent)
        )
        facts = ("sume.request_id", "sume.wait.reason", "rate_limited", "sume.error.action")
        if missing := [fact for fact in facts if fact not in json.dumps(trace)]:
            sys.exit(f"Jaeger's copy of the trace lacks {missing}")
        screenshot(f"{ui}/trace/{trace_id}")
    print(f"\nJaeger gave back all {len(sent)} spans. The screenshot is in {PICTURE}.")


if __name__ == "__main__":
    main()
