"""Big batches against Sume's limits, beside the peers. The sandbox is in process."""

import asyncio
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from tempfile import mkdtemp
from threading import Barrier

from sume_transport.testing import Sandbox, faults

from .contenders import FOX, REFUSALS, TRIES, Ours, RandomKey, SumeClient, prompts
from .processes import in_fresh_process
from .report import Row

CONTENDERS = (Ours, RandomKey, SumeClient)
LATENCY = 0.1  # seconds a submit
AMPLE_TRIES = 30  # so that no peer drops a job for want of them
MOST_FOR_TEN_TIMES_THE_JOBS = 15  # proportion gives 10


def measure(folder):
    def play(work):
        """Each contender's figures, from a process and a journal of its own."""
        return {
            kind.name: in_fresh_process(work, kind, f"{mkdtemp(dir=folder)}/journal")
            for kind in CONTENDERS
        }

    queue = play(full_queue)
    yield row("60 jobs, 12 queue places: time over the ideal 10 s", queue, "time", 1.15)
    yield row("The same: refusals", queue, "refusals", 6)
    rate = play(rate_limit)
    yield row("100 submits, 20 a second: time over the ideal 4 s", rate, "time", 1.45)
    yield row("The same: refusals", rate, "refusals", 10)
    tasks, most = play(many_tasks), MOST_FOR_TEN_TIMES_THE_JOBS
    yield row("2,000 jobs from asyncio tasks: seconds", tasks, "seconds")
    yield row("The same: processor time over that of 200", tasks, "processor", most)
    yield row("The same: peak memory over that of 200", tasks, "memory", most)
    down = play(outage)
    yield row("A total outage under 200 calls: requests a call", down, "requests", 1.5)
    yield row("The next 200 calls, 20 of which meet a 503: failures", down, "failures", 0)


def row(name, figures, which, most=None):
    results = {contender: figure(own[which]) for contender, own in figures.items()}
    if most is None:
        return Row(name, results)
    return Row(name, results, f"at most {most}", figures[Ours.name][which] <= most)


def figure(value):
    return f"{value:.2f}" if isinstance(value, float) else str(value)


def full_queue(kind, journal):
    sandbox = Sandbox(latency=LATENCY, job_seconds=2, queue_places=12, queue_retry_after=3)
    sume = connect(kind, journal, sandbox, AMPLE_TRIES)
    return batch(sandbox, lambda body: sume.wait(sume.submit(body)), jobs=60, ideal=10)


def rate_limit(kind, journal):
    sandbox = Sandbox(latency=LATENCY, rate_limit=20, rate_window=1)
    return batch(sandbox, connect(kind, journal, sandbox, AMPLE_TRIES).submit, jobs=100, ideal=4)


def batch(sandbox, call, jobs, ideal):
    seconds, failures = all_at_once(call, jobs)
    assert (failures, sandbox.charges) == (0, jobs), "A time counts only if every job was done."
    refusals = sum(request.status >= 400 for request in sandbox.requests)
    return {"time": seconds / ideal, "refusals": refusals}


def many_tasks(kind, journal):
    async def job(sume, body):
        status = await sume.status_async(await sume.submit_async(body))
        assert status == "completed"

    async def jobs(count, host):
        # A host for each batch, so that none gains by what an earlier one has learnt.
        sume = connect(kind, journal, Sandbox(latency=LATENCY), host=f"{host}-{count}")
        await asyncio.gather(*(job(sume, body) for body in prompts(count)))

    def seconds(count):
        wall, processor = time.perf_counter(), time.process_time()
        asyncio.run(jobs(count, "timed"))
        return time.perf_counter() - wall, time.process_time() - processor

    def peak_bytes(count):
        tracemalloc.start()
        asyncio.run(jobs(count, "traced"))
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak

    seconds(10)  # to warm up
    (_, few), (wall, many) = seconds(200), seconds(2000)
    return {"seconds": wall, "processor": many / few, "memory": peak_bytes(2000) / peak_bytes(200)}


def outage(kind, journal):
    calls, unavailable = 200, replace(faults.reply(503), delay=LATENCY)
    sandbox = Sandbox(latency=LATENCY)
    sume = connect(kind, journal, sandbox)
    sume.submit(FOX)  # sume-client looks its model up once, and could not in the outage
    before = len(sandbox.requests)
    sandbox.outage(unavailable)
    all_at_once(sume.submit, calls)
    requests = len(sandbox.requests) - before
    sandbox.outage(None)
    sandbox.play(*[unavailable, *[faults.ok()] * 9] * 20)
    _, failures = all_at_once(sume.submit, calls)
    return {"requests": requests / calls, "failures": failures}


def connect(kind, journal, sandbox, tries=TRIES, host="sandbox"):
    return kind(f"http://{host}.invalid", journal, sandbox.transport(), tries)


def all_at_once(call, count):
    """Make each call from a thread of its own. Gives the seconds taken, and how many failed."""
    start = Barrier(count + 1)

    def fails(body):
        start.wait()
        try:
            call(body)
        except REFUSALS:
            return True
        return False

    with ThreadPoolExecutor(count) as pool:
        outcomes = pool.map(fails, prompts(count))
        began = time.perf_counter()
        start.wait()
        failures = sum(outcomes)
        return time.perf_counter() - began, failures
