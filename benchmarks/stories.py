"""The fault stories. Each sets the sandbox up, runs programs, and gives the last one's outcome."""

import asyncio
import itertools
import math
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import httpx

from sume_transport.testing import faults

from .contenders import FOX, IMAGE, REFUSALS, TRIES, Ours, OursWithReplay, OursWithResume, prompts

PRODUCTS = 8
KILLED_AT = (4, 10, 14)  # jobs into each of the pipeline's first three runs

# Programs. Each is the same on every contender, and gives the last status of each of its jobs.


def one_job(sume):
    return [sume.wait(sume.submit(FOX))]


def four_takes(sume):
    return [sume.wait(job_id) for job_id in [sume.submit(FOX) for _ in range(4)]]


def five_jobs(sume):
    return [sume.wait(job_id) for job_id in [sume.submit(body) for body in prompts(5)]]


def one_job_with_own_retries(sume):
    for _ in range(TRIES):
        with suppress(*REFUSALS):
            return one_job(sume)
    return one_job(sume)


def one_job_after_a_cancelled_submit(sume):
    async def cancel_and_submit_again():
        task = asyncio.create_task(sume.submit_async(FOX))
        async with httpx.AsyncClient(base_url=sume.url) as onlooker:
            while not (await onlooker.get("/sandbox/ledger")).json()["charges"]:
                await asyncio.sleep(0.02)
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task
        return await sume.submit_async(FOX)

    return [sume.wait(asyncio.run(cancel_and_submit_again()))]


def submit_and_linger(sume):
    sume.status(sume.submit(FOX))
    time.sleep(60)


def submit_and_look_twice(sume):
    job_id = sume.submit(FOX)
    return [sume.status(job_id) for _ in range(2)]


def pipeline(sume):
    statuses, videos = [], set()
    for product in range(PRODUCTS):
        photo = sume.upload(b"photo %d" % product)
        still = {"model": "gpt-image-2", "prompt": "On a white table", "image_url": photo}
        image = sume.submit(still, IMAGE)
        statuses.append(sume.wait(image))
        video = sume.submit({**FOX, "image_url": sume.link_of(image)})
        statuses.append(sume.wait(video))
        videos.add(sume.download(sume.link_of(video)))
    assert len(videos) == PRODUCTS
    return statuses


# Stories


def meets(*script, program=one_job):
    def play(stage):
        stage.sandbox.play(*script)
        outcome = stage.run(program)
        resends = itertools.pairwise(stage.sandbox.submits)
        early = any(later.at < first.at + (first.retry_after or 0) for first, later in resends)
        return "resent too early" if early else outcome

    return play


def killed_in_mid_submit(stage):
    stage.sandbox.play(faults.hang())
    stage.kill_when(lambda: stage.sandbox.charges, one_job)
    return stage.run(one_job)


def killed_after_polls(polls, program, rerun, stage):
    sandbox = stage.sandbox
    sandbox.job_seconds = math.inf
    stage.kill_when(
        lambda: sum(seen.kind == "status" for seen in sandbox.requests) >= polls, program
    )
    sandbox.job_seconds = 0
    sandbox.finish()
    return stage.run(rerun)


def killed_three_times(stage):
    """Each kill comes as the program first polls a job, so all contenders stop at one place."""
    sandbox = stage.sandbox

    def polls():
        return sum(seen.kind == "status" for seen in sandbox.requests)

    for jobs in KILLED_AT:
        sandbox.play(*[faults.ok()] * (jobs - 1), faults.hang(), on="status")
        stop_at = polls() + jobs
        stage.kill_when(lambda stop_at=stop_at: polls() >= stop_at, pipeline)
    return stage.run(pipeline)


def run_four_times(stage):
    return " and ".join(sorted({stage.run(one_job) for _ in range(4)}))


def second_customer(stage):
    stage.sandbox.job_seconds = math.inf
    stage.run(submit_and_look_twice)
    stage.sandbox.job_seconds = 0
    stage.sandbox.finish()
    return stage.run(one_job)


def topped_up(stage):
    stage.sandbox.balance_usd = 0
    stage.run(one_job)
    stage.sandbox.top_up(10)
    return stage.run(one_job)


def final_503(stage):
    stage.sandbox.play(*[faults.error("provider_not_configured")] * TRIES)
    outcome = stage.run(one_job)
    return f"sent {len(stage.sandbox.submits)}, {outcome}"


def failed_job(stage):
    stage.sandbox.fail_next("validation")
    return stage.run(one_job)


def failed_and_submitted_again(stage):
    stage.sandbox.fail_next("generation_unavailable")
    stage.run(one_job)
    return stage.run(one_job)


class Story(NamedTuple):
    name: str
    play: Callable
    jobs: int = 1  # that the program means to pay for
    outcome: str = "done"  # how the wanted outcome begins
    promised_by: tuple = (Ours, OursWithResume, OursWithReplay)


OUTAGE = [faults.drop_reply(), *[faults.drop_request()] * (TRIES - 1)]

STORIES = [
    Story("A dropped reply", meets(faults.drop_reply())),
    Story("A reply cut short", meets(faults.cut_reply())),
    Story(
        "An outage outlasts the retries; the program retries",
        meets(*OUTAGE, program=one_job_with_own_retries),
    ),
    Story(
        "A task is cancelled in mid-submit; the program retries",
        meets(faults.hang(), program=one_job_after_a_cancelled_submit),
    ),
    Story("`kill -9` in mid-submit; a rerun", killed_in_mid_submit),
    Story(
        "Five submits, `kill -9` while polling; a rerun",
        partial(killed_after_polls, 3, five_jobs, five_jobs),
        jobs=5,
        promised_by=(OursWithResume, OursWithReplay),
    ),
    Story(
        "`kill -9` after the first poll; a rerun",
        partial(killed_after_polls, 1, submit_and_linger, one_job),
        promised_by=(OursWithResume, OursWithReplay),
    ),
    Story(
        "Eight products: upload, image, video, download; `kill -9` three times; reruns",
        killed_three_times,
        jobs=2 * PRODUCTS,
        promised_by=(OursWithReplay,),
    ),
    Story("One prompt four times in a row", meets(program=four_takes), jobs=4),
    Story(
        "One prompt, in a program run four times",
        run_four_times,
        jobs=4,
        promised_by=(Ours, OursWithResume),
    ),
    Story(
        "A server keeps a job's id and restarts; a second customer sends the same prompt",
        second_customer,
        jobs=2,
        promised_by=(Ours,),
    ),
    Story("A 402, a top-up; a rerun", topped_up),
    Story("A rate limit", meets(faults.error("rate_limited", retry_after=1))),
    Story("A full queue, as 429", meets(faults.error("queue_full", retry_after=1))),
    Story("A full queue, as 400", meets(faults.error("concurrency_limit_reached", retry_after=1))),
    Story("A final 503", final_503, jobs=0, outcome="sent 1, raised"),
    Story("A failed job", failed_job, jobs=0, outcome="raised"),
    Story("A job fails in a way worth a retry; a rerun", failed_and_submitted_again),
]
