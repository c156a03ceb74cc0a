"""Real processes, killed and rerun on one journal file."""

import math

import pytest

from sume_transport.testing import faults

from ..support import states, until

SUBMIT = "print(client.post(VIDEO, json=FOX).json()['data']['job']['id'])"
SUBMIT_ASYNC = """
async def main():
    client = sume_transport.enable(httpx.AsyncClient(**OPTIONS))
    print((await client.post(VIDEO, json=FOX)).json()['data']['job']['id'])
asyncio.run(main())
"""
POLL_FIVE = """
sume_transport.enable(client, resume=True)
jobs = [client.post(VIDEO, json=FOX).json()["data"]["status_url"] for _ in range(5)]
for _ in range(int(sys.argv[1])):
    if all([client.get(job).json()["data"]["terminal"] for job in jobs]):
        sys.exit(0)
    time.sleep(0.01)
sys.exit(3)
"""
POLL_FIVE_ASYNC = """
async def main():
    client = sume_transport.enable(httpx.AsyncClient(**OPTIONS), resume=True)
    replies = await asyncio.gather(*(client.post(VIDEO, json=FOX) for _ in range(5)))
    for _ in range(int(sys.argv[1])):
        polls = [await client.get(reply.json()["data"]["status_url"]) for reply in replies]
        if all(poll.json()["data"]["terminal"] for poll in polls):
            return 0
        await asyncio.sleep(0.01)
    return 3
sys.exit(asyncio.run(main()))
"""
FOR_EVER = 10**6


def polls(sandbox):
    return sum(request.kind == "status" for request in sandbox.requests)


@pytest.mark.parametrize(
    ("script", "sandbox"),
    [(SUBMIT, {"replay_status": 200}), (SUBMIT_ASYNC, {"replay_status": 202})],
    indirect=["sandbox"],
    ids=["sync", "async"],
)
def test_killed_in_mid_submit_and_rerun(sandbox, scripts, script):
    sandbox.play(faults.hang())
    with scripts.started(script):
        until(lambda: sandbox.ledger)
        assert states() == ["sending"]
    assert states() == ["unanswered"]
    rerun = scripts.run(script)
    assert rerun.stdout.strip() == sandbox.ledger[0].id
    assert "Taking over" in rerun.stderr
    assert sandbox.charges == 1


@pytest.mark.parametrize(
    ("script", "end", "sandbox"),
    [
        (POLL_FIVE, "killed", {"status_has_job": True}),
        (POLL_FIVE_ASYNC, "gives up", {"status_has_job": False}),
    ],
    indirect=["sandbox"],
    ids=["sync, killed", "async, gives up"],
)
def test_five_jobs_left_while_polling_serve_the_rerun(sandbox, scripts, script, end):
    sandbox.job_seconds = math.inf
    if end == "killed":
        with scripts.started(script, FOR_EVER):
            until(lambda: polls(sandbox) > 10)
    else:
        scripts.run(script, 3, exit_code=3)
    assert states() == ["abandoned"] * 5
    sandbox.finish()
    scripts.run(script, FOR_EVER)
    assert sandbox.charges == 5
    assert states() == []


@pytest.mark.slow
def test_a_rerun_that_dies_before_it_polls_does_not_lose_the_jobs(sandbox, scripts):
    sandbox.job_seconds = math.inf
    for polls_before_the_end in (3, 0, 1, 0):
        scripts.run(POLL_FIVE, polls_before_the_end, exit_code=3)
    assert (sandbox.charges, states()) == (5, ["abandoned"] * 5)


@pytest.mark.parametrize(
    "script",
    [
        SUBMIT,
        SUBMIT + "; os._exit(1 - 1)",
        "client.get(client.post(VIDEO, json=FOX).json()['data']['status_url'])",
        "sume_transport.run(client, VIDEO, json=FOX)",
        "import random; random.seed(0); " + SUBMIT,
    ],
    ids=["hands off", "os._exit", "looks once", "waits to the end", "seeded"],
)
def test_a_script_run_twice_to_its_end_is_two_jobs(sandbox, scripts, script):
    sandbox.poll_after, sandbox.job_seconds = 0.01, 0.1
    for _ in range(2):
        scripts.run(script)
    assert sandbox.charges == 2


def test_recycled_pool_workers_make_four_jobs(sandbox, scripts):
    sandbox.poll_after, sandbox.job_seconds = 0.01, 0.1
    scripts.run(
        """
        import multiprocessing
        sume_transport.run(client, VIDEO, json={"prompt": "first"})
        def take(_):
            with sume_transport.enable(httpx.Client(**OPTIONS)) as own:
                own.post(VIDEO, json=FOX).raise_for_status()
        with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
            pool.map(take, range(4), chunksize=1)
        """
    )
    assert sandbox.charges == 1 + 4


def test_a_list_of_jobs_does_not_settle_those_of_another_process(sandbox, scripts):
    sandbox.job_seconds, sandbox.poll_after = math.inf, 0.01
    with scripts.started("sume_transport.run(client, VIDEO, json=FOX)"):
        until(lambda: polls(sandbox))
    sandbox.finish()
    scripts.run(f"client.get('/v1/jobs'); {SUBMIT}")
    assert sandbox.charges == 1
