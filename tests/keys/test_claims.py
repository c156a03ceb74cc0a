"""Which record a submit gets, and what is written in it."""

import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from uuid import UUID, uuid4

import pytest

from sume_transport import IdempotencyConflict, pending, replay
from sume_transport.testing import faults

from ..support import FOX, VIDEO, job_id, keys_sent, states, until

WOLF = {"prompt": "a wolf"}

pytestmark = pytest.mark.parametrize("portal", ["sync"], indirect=True)


def test_a_key_with_no_name_is_a_random_uuid(sandbox, caller):
    for _ in range(8):
        caller.submit()
    assert {UUID(key).version for key in keys_sent(sandbox)} == {4}


def test_the_record_has_the_route_and_the_name(caller):
    caller.submit(operation="order-42")
    assert [(key.route, key.operation) for key in pending()] == [(VIDEO, "order-42")]


def test_a_replay_counts_each_request_apart(sandbox, caller):
    for bodies in ((FOX, WOLF), (WOLF, FOX)):
        with replay("catalogue"):
            for body in bodies:
                caller.submit(json=body)
    assert sandbox.charges == 2


def test_a_replaced_key_binds_to_one_request_and_leaves_no_spare_claim(sandbox, connect):
    sandbox.job_seconds = math.inf
    caller, headers = connect(caller_keys="replace"), {"idempotency-key": "mine"}
    jobs = [job_id(caller.submit(json=body, headers=headers)) for body in (FOX, WOLF, FOX)]
    assert jobs[0] == jobs[2] != jobs[1]
    assert states() == ["accepted"] * 2


@pytest.mark.slow
@pytest.mark.parametrize("run", [nullcontext, replay])
def test_a_second_call_with_a_replaced_key_waits_for_the_first(
    sandbox, connect_in_real_time, spans, run
):
    caller = connect_in_real_time(caller_keys="replace", tracer_provider=spans.provider)
    headers = {"idempotency-key": str(uuid4())}
    sandbox.play(faults.hang(1))
    with run("catalogue"), ThreadPoolExecutor(1) as pool:
        first = pool.submit(caller.submit, headers=headers)
        until(lambda: sandbox.ledger)
        with pytest.raises(IdempotencyConflict, match="still sending"):
            caller.submit(headers=headers, max_wait=0)
        assert job_id(caller.submit(headers=headers)) == job_id(first.result())

    assert len(sandbox.submits) == 1
    events = [event for span in spans.get_finished_spans() for event in span.events]
    assert "operation_in_use" in [event.attributes.get("sume.wait.reason") for event in events]
