"""A name, or a caller's key, is right or loud."""

import contextvars
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from fastapi import FastAPI
from fastapi.responses import StreamingResponse
from fastapi.testclient import TestClient

import sume_transport
from sume_transport import IdempotencyConflict, JobFailed, enable, operation

from ..support import API, AUTH, FOX, VIDEO, http, job_id


@pytest.fixture
def client(sandbox, skipping):
    return enable(http.Client(transport=sandbox.transport(http), base_url=API, headers=AUTH))


def run(client, prompt="a fox", **options):
    return sume_transport.run(client, VIDEO, json={"prompt": prompt}, **options)


def test_a_second_prompt_in_one_block_is_a_conflict_even_with_any_body(sandbox, client):
    with operation("order-42", any_body=True):
        first = run(client, "a fox")
        for prompt in ("a wolf", "a bear"):
            with pytest.raises(IdempotencyConflict, match="use a new name"):
                run(client, prompt)
        assert run(client, "a fox").id == first.id
    assert sandbox.charges == 1


def test_unless_the_first_job_failed_and_was_refunded(sandbox, client):
    sandbox.fail_next("validation")
    with operation("order-42"):
        with pytest.raises(JobFailed):
            run(client, "a fox")
        assert run(client, "a wolf").id == sandbox.ledger[1].id


def test_any_body_warns_when_it_brings_back_another_requests_job(sandbox, client, caplog):
    for prompt in ("a fox", "a fox", "a wolf"):
        with operation("order-42", any_body=True):
            run(client, prompt)
    assert (sandbox.charges, caplog.text.count("any_body=True")) == (1, 1)
    assert caplog.messages[0].startswith(f"Operation 'order-42' gets {sandbox.ledger[0].id} back")


def stream_of(client, order):
    with operation(order):
        yield "started"
        yield run(client).id


def test_a_block_round_a_yield_in_a_streamed_response_is_loud(client):
    app = FastAPI()
    app.get("/")(lambda: StreamingResponse(stream_of(client, "order-42")))
    with pytest.raises(RuntimeError, match="operation="):
        TestClient(app).get("/")


def test_two_generators_stepped_in_turn_never_swap_jobs(sandbox, client):
    def step_in_turn():
        first, second = stream_of(client, "order-1"), stream_of(client, "order-2")
        next(first)
        with pytest.raises(RuntimeError, match="operation="):
            next(second)
        return list(first)

    assert contextvars.copy_context().run(step_in_turn) == [run(client, operation="order-1").id]


def test_a_generator_that_is_simply_iterated_keeps_its_name(client):
    assert list(stream_of(client, "order-42"))[1] == run(client, operation="order-42").id


def test_a_context_manager_may_lend_its_name(sandbox, client):
    @contextmanager
    def named(name):
        with operation(name):
            yield

    for _ in range(2):
        with named("shop"), named("order-42"):
            run(client)
    assert sandbox.charges == 1


def test_operation_as_an_argument_crosses_into_a_thread_pool(sandbox, client):
    with ThreadPoolExecutor() as pool:
        jobs = list(pool.map(lambda n: run(client, operation=f"order-{n % 2}").id, range(6)))
    assert len(set(jobs)) == sandbox.charges == 2


def test_a_replaced_key_sent_twice_is_one_job_and_another_key_is_another(sandbox, connect):
    caller = connect(caller_keys="replace")
    jobs = [job_id(caller.submit(json=FOX, headers={"idempotency-key": key})) for key in "aab"]
    assert jobs[0] == jobs[1] != jobs[2]
