"""Thousands of asyncio tasks on one SQLite journal. The sandbox is in process."""

import asyncio
import time
from functools import partial
from tempfile import mkdtemp

import httpx
from httpx_retries import RetryTransport
from opentelemetry.instrumentation.httpx import AsyncOpenTelemetryTransport

import sume_transport
from sume_transport.testing import Sandbox

from .contenders import AUTHORIZATION, VIDEO, data, prompts
from .processes import in_fresh_process
from .report import ratio_row
from .timing import compare

LATENCY = 0.1  # seconds a submit


def measure(folder):
    def against(other, work):
        sides = (partial(in_fresh_process, work, kind, folder) for kind in (ours, other))
        return compare(*sides, rounds=5)

    name = "2,000 jobs: processor time, against httpx-retries plus OpenTelemetry's httpx layer"
    yield ratio_row(name, against(peer, processor_time), 2.0)
    name = "20,000 tasks: time until the first has its reply, against httpx"
    yield ratio_row(name, against(bare, time_to_first_reply), 2)


def bare(_folder, wrap=lambda transport: transport):
    transport = wrap(Sandbox(latency=LATENCY).transport())
    options = {"base_url": "https://api.sume.com", "headers": AUTHORIZATION, "timeout": 90}
    return httpx.AsyncClient(transport=transport, **options)


def peer(folder):
    return bare(folder, lambda transport: RetryTransport(AsyncOpenTelemetryTransport(transport)))


def ours(folder):
    return sume_transport.enable(bare(folder), journal=f"{mkdtemp(dir=folder)}/journal")


def processor_time(make_client, folder):
    """Of all threads, the journal's writer included."""

    async def job(client, body):
        status_url = data(await client.post(VIDEO, json=body))["status_url"]
        assert data(await client.get(status_url))["terminal"]

    async def jobs(count):
        client = make_client(folder)
        await asyncio.gather(*(job(client, body) for body in prompts(count)))

    asyncio.run(jobs(10))  # to warm up
    began = time.process_time()
    asyncio.run(jobs(2000))
    return time.process_time() - began


def time_to_first_reply(make_client, folder):
    async def first_of(count):
        client, bodies, first = make_client(folder), prompts(count), asyncio.Future()

        async def submit(body):
            await client.post(VIDEO, json=body)
            if not first.done():
                first.set_result(time.perf_counter())

        began = time.perf_counter()
        tasks = [asyncio.create_task(submit(body)) for body in bodies]
        seconds = await first - began
        for task in tasks:
            task.cancel()
        return seconds

    asyncio.run(first_of(10))  # to warm up
    return asyncio.run(first_of(20_000))
