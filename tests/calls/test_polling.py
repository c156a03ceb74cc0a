"""The gaps between a wait's polls."""

import itertools
import math

import pytest

import sume_transport
from sume_transport import WaitTimeout
from sume_transport import _process as process
from sume_transport._retries.pacing import ReadBudget, Schedule
from sume_transport.testing import Sandbox, faults

from ..support import API, AUTH, FOX, VIDEO, http, now, skip

SLACK = 0.9  # seconds; the skipping clock also counts the real time that a request takes


@pytest.fixture
def connect(sandbox, skipping):
    def connect(headers=AUTH):
        client = http.Client(transport=sandbox.transport(http), base_url=API, headers=headers)
        return sume_transport.enable(client, max_attempts=1)

    return connect


def gaps(sandbox, job=-1):
    """From the job's submit to its first poll, and from each poll to the next."""
    job = sandbox.ledger[job]
    polls = [each.at for each in sandbox.requests if each.kind == "status" and job.id in each.path]
    return [later - earlier for earlier, later in itertools.pairwise([job.created_at, *polls])]


def all_near(values, wanted):
    return bool(values) and all(wanted <= value < wanted + SLACK for value in values)


@pytest.mark.parametrize("hint", [2, 5, 45])
def test_a_long_job_is_polled_at_the_hint_to_its_end(sandbox, connect, hint):
    sandbox.job_seconds, sandbox.poll_after, sandbox.rate_limit = 350, hint, 120
    sume_transport.run(connect(), VIDEO, json=FOX)
    assert all_near(gaps(sandbox), hint)
    assert now() - sandbox.ledger[0].ended_at < hint + SLACK


def test_with_no_hint_the_gap_grows_to_30_s(sandbox, connect):
    sandbox.job_seconds, sandbox.poll_after = 1000, None
    sume_transport.run(connect(), VIDEO, json=FOX)
    assert all_near(gaps(sandbox)[:3], 2)
    assert all_near(gaps(sandbox)[-3:], 30)


def test_failing_reads_stretch_the_gap_until_one_succeeds(sandbox, connect):
    sandbox.job_seconds, sandbox.poll_after = 600, 5
    sandbox.play(*[faults.reply(503), faults.drop_request()] * 15, on="status")
    sume_transport.run(connect(), VIDEO, json=FOX)
    assert min(gaps(sandbox)) >= 5
    assert gaps(sandbox)[30] > 20
    assert all_near(gaps(sandbox)[31:], 5)


def test_waits_share_half_of_the_read_limit_and_get_it_back(sandbox, connect):
    """One write a minute is 40 reads, and 20 of those allow one poll in 3 s."""
    client, other_account = connect(), connect({"x-api-key": Sandbox.OTHER_API_KEY})
    sandbox.job_seconds, sandbox.rate_limit = 120, 1

    def meanwhile(status):
        if status == "processing":
            skip(60)  # to the next write
            sume_transport.run(client, VIDEO, json={"prompt": "a hare"})
            sume_transport.run(other_account, VIDEO, json=FOX)

    sume_transport.run(client, VIDEO, json=FOX, on_status=meanwhile)
    assert all_near(gaps(sandbox, 0)[1:10], 3)
    assert all_near(gaps(sandbox, 1), 6)
    assert all_near(gaps(sandbox, 2)[1:], 3)

    sandbox.job_seconds = math.inf
    with pytest.raises(WaitTimeout):
        sume_transport.run(client, VIDEO, json=FOX, timeout=100)
    sandbox.job_seconds = 30
    sume_transport.run(client, VIDEO, json={"prompt": "an owl"})
    assert all_near(gaps(sandbox), 3)


def test_jobs_with_long_hints_use_little_of_the_budget(skipping):
    budget, clock = ReadBudget(), process.current().clock
    budget.limit = 4800
    assert {Schedule(clock).next_gap(30, budget) for _ in range(200)} == {30}
    assert {Schedule(clock).next_gap(2, budget) for _ in range(66)} == {2}
    assert Schedule(clock).next_gap(2, budget) > 2


def test_a_wait_whose_token_is_renewed_leaves_the_old_budget(skipping):
    old, new, clock = ReadBudget(), ReadBudget(), process.current().clock
    old.limit = 60
    renewed = Schedule(clock)
    renewed.next_gap(2, old)
    renewed.next_gap(2, new)
    assert Schedule(clock).next_gap(2, old) == 2
