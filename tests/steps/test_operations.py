"""An operation's name is a path, and it finds its job from a container with an empty journal."""

from contextlib import ExitStack

import pytest

import sume_transport
from sume_transport import IdempotencyConflict, InsufficientCredits, JobFailed, operation
from sume_transport._io import Clock
from sume_transport.testing import faults, isolated

from ..support import BOTH, FOX, http, job_id, keys_sent, readings

SPELLINGS = [["a/b/c"], ["a", "b/c"], ["a/b", "c"], ["a", "b", "c"]]


def submit_as(caller, *parts):
    with ExitStack() as blocks:
        for part in parts[:-1]:
            blocks.enter_context(operation(part))
        return job_id(caller.submit(operation=parts[-1]))


@pytest.mark.parametrize("first", SPELLINGS, ids=" ".join)
def test_every_spelling_finds_one_job(sandbox, caller, first):
    job = submit_as(caller, *first)
    assert [submit_as(caller, *parts) for parts in SPELLINGS] == [job] * 4
    assert len(sandbox.submits) == 1


def test_so_it_does_for_a_long_path(sandbox, caller):
    assert submit_as(caller, *"abcdefghij") == submit_as(caller, "a/b/c", "d/e/f/g/h/i/j")


def test_another_spelling_takes_over_a_lost_submit(sandbox, caller):
    sandbox.play(faults.drop_reply())
    with pytest.raises(http.TransportError), operation("order-42"), operation("scene-1"):
        caller.submit(max_attempts=1)
    caller.submit(operation="order-42/scene-1")
    assert sandbox.charges == len(set(keys_sent(sandbox))) == 1


def test_a_reworded_prompt_is_told_of_step_and_of_a_new_name(sandbox, caller):
    caller.run(operation="order-42")
    with pytest.raises(IdempotencyConflict, match=r"'order-42'.*step\(\).*new name") as raised:
        caller.run(json={"prompt": "an owl"}, operation="order-42")
    assert "change the input" not in str(raised.value)
    assert sandbox.charges == 1


# Each delivery of a task goes to a new container


@pytest.fixture
def deliver(sandbox, connect_in_real_time):
    sandbox.clock = Clock()  # each container has a clock of its own

    def deliver(photo=None, journal=None, prompt="a fox", **options):
        with isolated(journal):
            caller = connect_in_real_time()
            links = {"image_url": sume_transport.upload(caller.client, photo)} if photo else {}
            body = FOX | {"prompt": prompt} | links
            return caller.run(json=body, operation="order-42", **options).id

    return deliver


with_an_upload_or_not = pytest.mark.parametrize("photo", [None, b"a cat"], ids=["plain", "upload"])


@readings(compares_bytes=BOTH, replay_status=(200, 202))
def test_an_upload_is_known_by_the_earlier_link_in_sumes_record(sandbox, deliver):
    assert deliver(b"a cat") == deliver(b"a cat") == deliver(b"a cat")
    assert sandbox.charges == 1


@pytest.mark.parametrize(
    "other", [{"photo": b"a dog"}, {"photo": b"a cat", "prompt": "an owl"}, {}]
)
def test_another_request_is_not_given_that_job(sandbox, deliver, other):
    deliver(b"a cat")
    with pytest.raises(IdempotencyConflict, match="'order-42'"):
        deliver(**other)
    assert sandbox.charges == 1


def test_nor_is_any_if_the_earlier_link_has_expired_since_nothing_shows_its_bytes(sandbox, deliver):
    job = deliver(b"a cat")
    sandbox.expire_uploads()
    with pytest.raises(IdempotencyConflict) as raised:
        deliver(b"a cat")
    assert (raised.value.job_id, sandbox.charges) == (job, 1)


@with_an_upload_or_not
@readings(failed_key_reruns=BOTH)
def test_after_two_refunded_failures_in_one_container(sandbox, deliver, photo):
    for _ in range(2):
        sandbox.fail_next("generation_unavailable")
    assert deliver(photo) == deliver(photo) == deliver(photo) == sandbox.ledger[2].id
    assert sandbox.charges == 1


@with_an_upload_or_not
@readings(failed_key_reruns=BOTH)
def test_after_a_refunded_failure_in_each_of_two(sandbox, deliver, photo):
    for n in range(2):
        sandbox.fail_next("generation_unavailable")
        with pytest.raises(JobFailed) as raised:
            deliver(photo, resubmits=0)
        assert raised.value.job_id == sandbox.ledger[n].id
    assert deliver(photo, resubmits=0) == deliver(photo, resubmits=0) == sandbox.ledger[2].id
    assert sandbox.charges == 1


@with_an_upload_or_not
@readings(remembers_402=BOTH)
@pytest.mark.parametrize("kept", ["", "first", "first second"])
def test_after_a_402_and_a_top_up(sandbox, deliver, photo, tmp_path, kept):
    """`kept` says which deliveries go to one container that keeps its journal."""
    first, second = (tmp_path / "kept" if it in kept else None for it in ("first", "second"))
    sandbox.balance_usd = 0
    for _ in range(2):
        with pytest.raises(InsufficientCredits):
            deliver(photo, first)
    sandbox.top_up(10)
    assert deliver(photo, second) == deliver(photo) == deliver(photo, first) == deliver(photo)
    assert sandbox.charges == 1


@readings(remembers_402=BOTH)
def test_the_paid_job_comes_back_when_the_balance_is_empty_again(sandbox, deliver):
    sandbox.balance_usd = 0
    with pytest.raises(InsufficientCredits):
        deliver()
    sandbox.top_up(1)
    assert deliver() == deliver()
    assert sandbox.charges == 1


@with_an_upload_or_not
@readings(remembers_402=BOTH, failed_key_reruns=BOTH)
@pytest.mark.parametrize("order", ["402, failure", "failure, 402", "402, failure, 402"])
def test_after_both(sandbox, deliver, photo, order):
    for trouble in order.split(", "):
        sandbox.balance_usd = 0 if trouble == "402" else 10
        if trouble == "failure":
            sandbox.fail_next("generation_unavailable")
        with pytest.raises(InsufficientCredits if trouble == "402" else JobFailed):
            deliver(photo, resubmits=0)
    sandbox.balance_usd = 10
    assert deliver(photo) == deliver(photo) == deliver(photo)
    assert sandbox.charges == 1


@readings(remembers_402=[True])
def test_no_spare_key_is_sent_while_the_list_cannot_be_read(sandbox, deliver):
    sandbox.balance_usd = 0
    with pytest.raises(InsufficientCredits):
        deliver()
    sandbox.top_up(10)
    job = deliver()
    sandbox.play(faults.error("unauthorized"), on="list")
    with pytest.raises(InsufficientCredits):
        deliver()
    assert (deliver(), sandbox.charges) == (job, 1)
