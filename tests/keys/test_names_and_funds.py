"""A name keeps the right job when money runs out, and when another account uses the name too."""

import httpx
import pytest

import sume_transport
from sume_transport import InsufficientCredits, JobFailed, redo
from sume_transport.testing import Sandbox, faults

from ..support import FOX, VIDEO

pytestmark = pytest.mark.usefixtures("skipping")
each_name = pytest.mark.parametrize("name", [{"operation": "order"}, {"step": "order"}], ids=min)


def client_of(sandbox, api_key=Sandbox.API_KEY, **settings):
    client = sume_transport.enable(sandbox.client(), **settings)
    client.headers["Authorization"] = f"Bearer {api_key}"
    return client


def buy(client, name):
    return sume_transport.run(client, VIDEO, json=FOX, resubmits=0, **name).id


def fail_with_a_refund(sandbox, client, name):
    sandbox.fail_next("provider", retryable=True, next_action="retry_later")
    with pytest.raises(JobFailed):
        buy(client, name)


@each_name
def test_an_empty_balance_does_not_bring_back_the_job_that_redo_dropped(sandbox, name):
    client = client_of(sandbox)
    dropped = buy(client, name)
    redo("order")

    sandbox.balance_usd = 0.0
    with pytest.raises(InsufficientCredits):
        buy(client, name)
    sandbox.top_up(10)

    assert buy(client, name) == buy(client, name) != dropped
    assert sandbox.charges == 2


@each_name
def test_a_top_up_ends_a_402_that_followed_two_refunded_failures(sandbox, name):
    client = client_of(sandbox)
    for _ in range(2):
        fail_with_a_refund(sandbox, client, name)

    sandbox.balance_usd = 0.0
    with pytest.raises(InsufficientCredits):
        buy(client, name)
    sandbox.top_up(10)

    assert buy(client, name) == buy(client, name)
    assert sandbox.charges == 1


@each_name
def test_one_accounts_redo_leaves_the_other_its_job(sandbox, name):
    ours, theirs = client_of(sandbox), client_of(sandbox, Sandbox.OTHER_API_KEY)
    our_job, their_job = buy(ours, name), buy(theirs, name)

    redo(our_job)

    assert buy(theirs, name) == their_job != our_job
    assert sandbox.charges == 2


@each_name
def test_so_does_one_accounts_failure_and_lost_retry(sandbox, name):
    ours, theirs = client_of(sandbox, max_attempts=1), client_of(sandbox, Sandbox.OTHER_API_KEY)
    fail_with_a_refund(sandbox, ours, name)
    their_job = buy(theirs, name)

    sandbox.play(faults.ok(), faults.drop_request())
    with pytest.raises(httpx.TransportError):
        buy(ours, name)

    assert buy(theirs, name) == their_job
    assert sandbox.charges == 1
