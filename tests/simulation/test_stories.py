"""What the simulation has found, and rules that it cannot see, each as one direct story."""

from contextvars import Context
from functools import partial
from random import Random
from uuid import uuid4

import pytest

from sume_transport import (
    IdempotencyConflict,
    JobFailed,
    WaitTimeout,
    _process,
    enable,
    replay,
    run,
    step,
)
from sume_transport.testing import Readings, faults

from ..support import API, AUTH, FOX, VIDEO, http, job_id
from ..uploads import directly
from .schedule import IMAGES, MUSIC


def edit_a_photo(caller, **overrides):
    body = {"prompt": "a fox", "image_url": directly(caller, b"photo")}
    return caller.submit(IMAGES, body, **overrides).raise_for_status()


def test_a_replay_gets_past_a_result_that_cannot_be_read_back(sandbox, caller, caplog):
    for _ in range(3):
        with replay("catalogue"):
            assert edit_a_photo(caller).json()["data"]["artifacts"]

    assert sandbox.charges == 3
    assert caplog.text.count("so it is bought again") == 2


def test_so_does_the_retry_of_one_whose_reply_was_lost(sandbox, caller):
    sandbox.play(faults.drop_reply())
    with pytest.raises(http.TransportError):
        edit_a_photo(caller)

    assert edit_a_photo(caller).json()["data"]["artifacts"]
    assert sandbox.charges == 2


def test_but_an_operation_never_buys_it_again(sandbox, caller):
    edit_a_photo(caller, operation="order-42")

    with pytest.raises(IdempotencyConflict):
        edit_a_photo(caller, operation="order-42")
    assert sandbox.charges == 1


def test_a_conflict_over_a_new_link_does_not_give_the_job_to_another_body(sandbox, caller):
    def submit_a(animal):
        body = {"prompt": animal, "image_url": directly(caller, b"photo")}
        return caller.submit(json=body, operation="order-42", max_attempts=1)

    for animal, fault in ("fox", faults.drop_request()), ("owl", faults.drop_reply()):
        sandbox.play(fault)
        with pytest.raises(http.TransportError):
            submit_a(animal)
    submit_a("owl")

    assert submit_a("fox").status_code == 409
    assert [job.body["prompt"] for job in sandbox.ledger] == ["owl"]


def test_a_key_that_got_a_401_is_not_lent_to_the_clients_next_request(sandbox, skipping):
    client = enable(http.Client(transport=sandbox.transport(http), base_url=API, headers=AUTH))
    sandbox.play(faults.drop_reply(), faults.error("unauthorized"))
    assert client.post(VIDEO, json=FOX).status_code == 401

    owl = run(client, VIDEO, json={"prompt": "an owl"})
    fox = run(client, VIDEO, json=FOX)

    assert [job.id for job in sandbox.ledger] == [fox.id, owl.id]


def test_a_failed_jobs_key_that_is_sent_again_and_lost_is_looked_for_in_the_list(sandbox, caller):
    sandbox.readings = Readings(dedupes_all_routes=False)
    sandbox.fail_next("queue")
    caller.submit(MUSIC, operation="order-42")
    sandbox.finish()
    sandbox.play(faults.drop_reply())
    with pytest.raises(http.TransportError):
        caller.submit(MUSIC, operation="order-42", max_attempts=1)

    caller.submit(MUSIC, operation="order-42")

    assert sandbox.charges == 1


def test_a_new_uuid_does_not_inherit_the_402_of_the_key_that_it_resumes(sandbox, skipping):
    def submit():
        return client.post(VIDEO, json=FOX, headers={"idempotency-key": str(uuid4())})

    sandbox.readings, sandbox.balance_usd = Readings(remembers_402=True), 0
    client = http.Client(transport=sandbox.transport(http), base_url=API, headers=AUTH)
    enable(client, resume=True, max_attempts=1)
    sandbox.play(faults.drop_reply())
    with pytest.raises(http.TransportError):
        submit()
    sandbox.top_up(100)

    assert [submit().status_code for _ in range(3)][-1] == 202


def test_two_takes_with_their_own_uuids_are_two_jobs_in_a_replay(sandbox, skipping):
    def submit(key):
        return client.post(VIDEO, json=FOX, headers={"idempotency-key": key})

    client = http.Client(transport=sandbox.transport(http), base_url=API, headers=AUTH)
    enable(client, max_attempts=1)
    first, second = str(uuid4()), str(uuid4())
    sandbox.play(faults.error("rate_limited", retry_after=1))
    with replay("catalogue"):
        assert submit(first).status_code == 429
        assert job_id(submit(second)) != job_id(submit(first))

    assert sandbox.charges == 2


def test_calls_that_fail_alike_do_not_come_back_together(sandbox, caller):
    _process.current().random = Random(0)
    last_pauses = []
    for _ in range(6):
        sandbox.play(*[faults.error("internal_error")] * 5)
        caller.submit()
        last_pauses.append(sandbox.submits[-1].at - sandbox.submits[-2].at)

    assert max(last_pauses) - min(last_pauses) > 1
    assert sandbox.charges == 6


def test_a_new_step_adopts_a_take_behind_one_that_is_free_for_a_retry(sandbox, caller):
    with replay("film"):
        caller.run()
        second = caller.run()

    with replay("film"):
        sandbox.play(faults.drop_reply(), on="any")
        with pytest.raises(http.TransportError):
            caller.submit(max_attempts=1)
        assert caller.run(step="scene").id == second.id

    assert sandbox.charges == 2


def test_a_request_with_step_does_not_end_the_wait_of_a_block(sandbox, connect):
    caller, sandbox.job_seconds = connect(resume=True), 60
    with step("scene"):
        with pytest.raises(WaitTimeout):
            caller.run(timeout=5)
        elsewhere = Context().run(caller.run, step="scene")

        assert caller.run().id == elsewhere.id
    assert sandbox.charges == 1


@pytest.mark.parametrize("sandbox", [{"remembers_402": True}], indirect=True)
def test_a_result_with_no_job_is_not_taken_for_another_accounts(sandbox, caller):
    def submit(prompt, credential):
        headers = {"authorization": f"Bearer {credential}"}
        return caller.submit(IMAGES, {"prompt": prompt}, headers, operation="order-42")

    sandbox.balance_usd = 0
    assert submit("a fox", "old").status_code == 402
    sandbox.top_up(100)
    assert submit("a fox", "old").status_code == 200
    assert submit("an owl", "old").status_code == 409

    assert submit("a fox", "new").is_success
    assert sandbox.charges == 1


@pytest.mark.parametrize("sandbox", [{"compares_bytes": True}], indirect=True)
def test_a_stored_uuid_hears_of_the_failure_of_a_submit_that_resumed_it(sandbox, connect):
    caller, own_key = connect(resume=True, max_attempts=1), {"idempotency-key": str(uuid4())}
    body = {"prompt": "a fox", "duration": 5}
    sandbox.play(faults.drop_request())
    with pytest.raises(http.TransportError):
        caller.submit(json=body, headers=own_key)
    sandbox.fail_next("queue")
    with pytest.raises(JobFailed):
        caller.wait(caller.submit(json=dict(reversed(body.items()))))

    with pytest.raises(JobFailed):
        caller.wait(caller.submit(json=body, headers=own_key))
    assert len(sandbox.ledger) == 1


@pytest.mark.parametrize("sandbox", [{"dedupes_all_routes": False}], indirect=True)
def test_a_402_brings_no_spare_key_while_the_first_may_have_a_job(sandbox, caller):
    submit = partial(caller.submit, MUSIC, operation="order-42", max_attempts=1)
    sandbox.play(faults.drop_reply())
    with pytest.raises(http.TransportError):
        submit()
    sandbox.play(faults.error("internal_error"), faults.error("insufficient_credits"), on="any")

    assert submit().status_code == 402
    assert job_id(submit()) == sandbox.ledger[0].id
    assert sandbox.charges == 1


@pytest.mark.parametrize("sandbox", [{"key_scope": "credential"}], indirect=True)
def test_a_second_account_finds_its_lost_job_after_a_refusal(sandbox, caller):
    def submit(credential):
        headers = {"authorization": f"Bearer {credential}"}
        return caller.submit(headers=headers, operation="order-42", max_attempts=1)

    sandbox.play(faults.drop_reply())
    with pytest.raises(http.TransportError):
        submit("old")
    submit(sandbox.OTHER_API_KEY)
    sandbox.play(faults.error("internal_error"), on="list")
    sandbox.play(faults.error("invalid_request"))
    assert submit("old").status_code == 400

    assert job_id(submit("new")) == sandbox.ledger[0].id
    assert sandbox.charges == 2
