"""How late a caller hears that a long job has ended.

The clock is virtual: every sleep is skipped and counted, so an hour of jobs takes a moment. The
sandbox is in process and hints 2 s, as Sume does. Each read takes a round trip on that clock.
"""

from random import Random
from statistics import mean
from unittest.mock import patch

import httpx

import sume_transport
from sume_transport import _process
from sume_transport.testing import Sandbox, isolated

from .contenders import Ours, SumeClient, prompts
from .processes import in_fresh_process
from .report import Row

JOBS = 100
ROUND_TRIP = 0.05  # seconds
MOST_DELAY = 1.2


def measure(_folder):
    figures = {kind.name: in_fresh_process(long_jobs, kind) for kind in (Ours, SumeClient)}
    yield Row(
        "Mean delay until a job of 300 to 400 s is known to have ended, on a virtual clock",
        {name: f"{delay:.2f} s" for name, (delay, _) in figures.items()},
        f"at most {MOST_DELAY} s",
        figures[Ours.name][0] <= MOST_DELAY,
    )
    yield Row("The same: reads a job", {name: f"{n:.0f}" for name, (_, n) in figures.items()})


def long_jobs(kind):
    """Returns the mean delay, and the mean number of reads."""
    sandbox, lengths, delays = Sandbox(), Random(0), []
    with isolated():
        clock = _process.current().clock
        sume = kind("http://sandbox.invalid", "memory", far_away(sandbox, clock))
        for body in prompts(JOBS):
            sandbox.job_seconds = lengths.uniform(300, 400)
            with patch("time.sleep", clock.real_wait):  # sume-client has no clock to replace
                job_id = follow(sume, body)
            job = sandbox.ledger[-1]
            assert (job.id, job.status) == (job_id, "completed")
            delays.append(clock.monotonic() - job.ended_at)
    reads = sum(request.kind in ("status", "job", "result") for request in sandbox.requests)
    return mean(delays), reads / JOBS


def follow(sume, body):
    """Submit, and return once the result is in hand, as each library's manual has it."""
    if isinstance(sume, Ours):
        return sume_transport.wait(sume.client, sume.submit(body)).id
    handle = sume.sdk.submit(body["model"], body)
    handle.get()
    return handle.request_id


def far_away(sandbox, clock):
    transport = sandbox.transport()

    def answer(request):
        clock.real_wait(ROUND_TRIP / 2)
        response = transport.handle_request(request)
        clock.real_wait(ROUND_TRIP / 2)
        return response

    return httpx.MockTransport(answer)
