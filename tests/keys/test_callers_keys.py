"""A caller's key is sent, and it decides. Only a bare random UUID is ever overruled."""

import math
import sys
from contextlib import nullcontext
from functools import partial
from uuid import uuid1, uuid4

import pytest

from sume_transport import WaitTimeout, operation, replay
from sume_transport.testing import faults

from ..support import AUTH, BOTH, FOX, VIDEO, job_id, keys_sent, lose_a_submit, readings

ANN, BOB = "3f2b8c1e-7a4d-4e9b-9c55-0d1e2f3a4b5c", "a81d4c70-52e6-4b03-8f19-6c7d8e9f0a1b"
OTHER_KINDS = ["order-42", f"order-{ANN}", str(uuid1(node=1, clock_seq=1))]
NAMES = {"operation": partial(operation, "order-42"), "replay": partial(replay, "film")}

other_kinds = pytest.mark.parametrize("key", OTHER_KINDS, ids=["plain", "prefixed", "uuid1"])
names = pytest.mark.parametrize("name", NAMES.values(), ids=NAMES)

# A program that has never heard of us. It stops while the order's job is still running.
ORDER = f"""
import json, os, sys
from urllib.request import Request, urlopen
api = os.environ["SUME_API_BASE_URL"]
headers = {{**{AUTH!r}, "Content-Type": "application/json", "Idempotency-Key": sys.argv[1]}}
submit = Request(api + {VIDEO!r}, json.dumps({FOX!r}).encode(), headers)
job = json.load(urlopen(submit))["data"]["job"]["id"]
for _ in range(2):
    urlopen(Request(f"{{api}}/v1/jobs/{{job}}/status", headers={AUTH!r})).read()
print(job)
"""


@pytest.fixture
def portal():
    """Which key is sent does not depend on whether the client is async."""


@pytest.fixture(autouse=True)
def slow_jobs(sandbox):
    sandbox.job_seconds = math.inf


def keyed(key):
    return {"headers": {"Idempotency-Key": key} if key else None}


def lose(sandbox, caller, key=None):
    """Leaves a job open. Returns its id."""
    lose_a_submit(sandbox, caller, **keyed(key))
    return sandbox.ledger[-1].id


def leave(sandbox, caller, key=None):
    """Leaves a job whose wait was cut short. Returns its id."""
    with pytest.raises(WaitTimeout) as raised:
        caller.run(timeout=5, **keyed(key))
    return raised.value.job_id


open_or_left = pytest.mark.parametrize("stop", [lose, leave])


@pytest.fixture
def order(scripts):
    def order(key, *command):
        """`command` is what follows `sume-transport`. With none, the program runs unprotected."""
        before = ["-m", "sume_transport", *command, "--", sys.executable] if command else []
        return scripts.python(*before, "-c", ORDER, key).stdout.strip()

    return order


# By default


@open_or_left
@pytest.mark.parametrize("keys", [(ANN, BOB), ("order-1", "order-2")], ids=["uuid", "plain"])
def test_one_key_is_one_job_and_two_keys_are_two(sandbox, caller, stop, keys):
    first = stop(sandbox, caller, keys[0])
    second, again = (job_id(caller.submit(**keyed(key))) for key in keys[::-1])
    assert first == again != second
    assert tuple(job.key for job in sandbox.ledger) == keys


def test_under_the_command_two_orders_with_stored_uuids_are_two_jobs(sandbox, order):
    jobs = [order(key, "run") for key in (ANN, BOB, ANN)]
    assert jobs[0] == jobs[2] != jobs[1]
    assert [job.key for job in sandbox.ledger] == [ANN, BOB]


@pytest.mark.parametrize("flags", [[], ["--resume"]], ids=["default", "resume"])
def test_an_order_that_is_resumed_without_the_command_is_charged_once(sandbox, order, flags):
    assert order(ANN, "run", *flags) == order(ANN)
    assert sandbox.charges == 1


# Under a name


@names
@pytest.mark.parametrize("spell", [str, lambda key: key.hex, lambda key: str(key).upper()])
def test_a_uuid_gives_way_to_a_name(sandbox, caller, caplog, name, spell):
    sandbox.job_seconds = 0
    keys = [spell(uuid4()) for _ in range(2)]
    for key in keys:
        with name():
            assert caller.run(**keyed(key)).id == sandbox.ledger[0].id
    assert not set(keys) & set(keys_sent(sandbox))
    assert (sandbox.charges, caplog.messages) == (1, [])


@names
@open_or_left
def test_unless_the_journal_has_a_job_under_that_very_key(sandbox, caller, name, stop):
    job = stop(sandbox, caller, ANN)
    with name():
        assert job_id(caller.submit(**keyed(ANN))) == job
    assert sandbox.charges == 1


@names
def test_a_finished_job_counts_too(sandbox, caller, name):
    job = caller.run(on_status=lambda _: sandbox.finish(), **keyed(ANN))
    with name():
        assert job_id(caller.submit(**keyed(ANN))) == job.id
    assert sandbox.charges == 1


@names
@pytest.mark.parametrize("refusal", ["invalid_request", "insufficient_funds"])
def test_a_uuid_that_was_only_refused_has_no_job_and_gives_way(sandbox, caller, name, refusal):
    sandbox.play(faults.error(refusal))
    assert not caller.submit(**keyed(ANN)).is_success
    for key in (ANN, BOB):
        with name():
            caller.submit(**keyed(key))
    assert sandbox.charges == 1


@names
@other_kinds
def test_any_other_key_outranks_a_name(sandbox, caller, name, key):
    for each in (None, key):
        with name():
            caller.submit(**keyed(each))
    assert (keys_sent(sandbox)[1], sandbox.charges) == (key, 2)


@names
def test_a_uuid_that_gave_way_gets_the_same_job_outside_the_name(sandbox, caller, name):
    with name():
        job = job_id(caller.submit(**keyed(ANN)))
    assert job_id(caller.submit(**keyed(ANN))) == job
    assert sandbox.charges == 1


# With resume=True


@open_or_left
@pytest.mark.parametrize("earlier_key", [None, ANN], ids=["keyless", "uuid"])
def test_a_uuid_may_get_an_open_or_left_job(sandbox, caller, stop, earlier_key):
    job = stop(sandbox, caller, earlier_key)
    assert job_id(caller.submit(resume=True, **keyed(BOB))) == job
    assert sandbox.charges == 1


@readings(key_lifetime=(0, math.inf))
@pytest.mark.parametrize("earlier_key", [None, ANN], ids=["keyless", "uuid"])
@pytest.mark.parametrize("resume", BOTH)
def test_it_stands_for_that_job_from_then_on(sandbox, caller, earlier_key, resume):
    job = leave(sandbox, caller, earlier_key)
    caller.submit(resume=True, **keyed(BOB))
    assert job_id(caller.submit(resume=resume, **keyed(BOB))) == job
    sandbox.finish()
    caller.wait(job)
    assert job_id(caller.submit(resume=resume, **keyed(BOB))) == job
    assert sandbox.charges == 1


@names
def test_it_stands_for_that_job_under_a_name_too(sandbox, caller, name):
    job = leave(sandbox, caller)
    caller.submit(resume=True, **keyed(BOB))
    with name():
        assert job_id(caller.submit(**keyed(BOB))) == job


def test_otherwise_it_is_the_key_that_is_sent(sandbox, connect):
    caller = connect(resume=True)
    jobs = [job_id(caller.submit(**keyed(key))) for key in (ANN, BOB, ANN)]
    assert jobs[0] == jobs[2] != jobs[1]
    assert [job.key for job in sandbox.ledger] == [ANN, BOB]


def test_a_uuid_that_has_a_job_takes_no_other(sandbox, caller):
    own = job_id(caller.submit(**keyed(ANN)))
    left = leave(sandbox, caller)
    assert job_id(caller.submit(resume=True, **keyed(ANN))) == own
    assert job_id(caller.submit(resume=True)) == left


def test_the_commands_resume_lets_a_new_uuid_get_a_left_job(sandbox, order):
    assert order(ANN, "run") == order(BOB, "run", "--resume")
    assert sandbox.charges == 1


@open_or_left
@other_kinds
def test_any_other_key_gets_its_own_job(sandbox, caller, stop, key):
    stop(sandbox, caller)
    assert job_id(caller.submit(resume=True, **keyed(key))) == sandbox.ledger[1].id
    assert sandbox.ledger[1].key == key


# Who else may have the job of a caller's key


@open_or_left
@other_kinds
@pytest.mark.parametrize("later_key", [None, BOB], ids=["keyless", "uuid"])
def test_nobody_if_the_key_is_no_bare_uuid(sandbox, caller, stop, key, later_key):
    job = stop(sandbox, caller, key)
    assert job_id(caller.submit(resume=True, **keyed(later_key))) != job
    assert job_id(caller.submit()) != job
    assert job_id(caller.submit(**keyed(key))) == job


@open_or_left
def test_a_keyless_submit_takes_a_uuids_job_only_with_resume(sandbox, caller, stop):
    job = stop(sandbox, caller, ANN)
    assert job_id(caller.submit()) != job
    assert job_id(caller.submit(resume=True)) == job
    assert sandbox.charges == 2


# caller_keys= outranks all of this


@pytest.mark.parametrize("name", [nullcontext, *NAMES.values()], ids=["resume", *NAMES])
def test_keep_sends_a_uuid_whatever_the_program_is(sandbox, connect, name):
    caller = connect(caller_keys="keep", resume=True)
    for key in (ANN, BOB):
        with name():
            leave(sandbox, caller, key)
    assert [job.key for job in sandbox.ledger] == [ANN, BOB]


def test_replace_treats_any_key_as_none_and_still_binds_it(sandbox, connect):
    caller = connect(caller_keys="replace")
    lost = lose(sandbox, caller, "order-1")
    assert job_id(caller.submit(**keyed("order-2"))) == lost
    left = leave(sandbox, caller, "order-3")
    assert job_id(caller.submit(**keyed("order-4"))) != left
    assert job_id(caller.submit(**keyed("order-3"))) == left
    assert sandbox.charges == 3
    assert not any(key.startswith("order") for key in keys_sent(sandbox))
