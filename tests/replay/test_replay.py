"""The nth identical submit of a run gets the job that the nth got before."""

import logging
import math
from contextlib import suppress
from uuid import uuid1, uuid4

import pytest

from sume_transport import (
    APIError,
    JobCanceled,
    JobFailed,
    SumeError,
    WaitTimeout,
    operation,
    replay,
)
from sume_transport.testing import Readings, faults

from ..support import BOTH, FOX, http, job_id, keys_sent, readings
from .days import pass_days


def takes(caller, count, name="catalogue", **options):
    with replay(name):
        return [job_id(caller.submit(**options)) for _ in range(count)]


def notes(caplog):
    return [record.message for record in caplog.records if record.levelno == logging.INFO]


@readings(key_lifetime=(0, math.inf))
def test_a_rerun_gets_its_takes_in_order_and_buys_only_the_new_one(sandbox, caller):
    first = takes(caller, 3)
    pass_days(364)
    assert takes(caller, 4, headers={"authorization": "Bearer rotated"})[:3] == first
    assert sandbox.charges == len(set(first)) + 1 == 4


def test_a_new_name_is_new_takes(sandbox, caller):
    assert takes(caller, 1, "monday") != takes(caller, 1, "tuesday")


def test_another_journal_gets_the_same_takes(sandbox, connect_in_real_time, tmp_path):
    here, there = (connect_in_real_time(journal=tmp_path / name) for name in "ab")
    assert takes(here, 2) == takes(there, 2)


def test_the_takes_of_one_run_share_no_job_across_journals(sandbox, connect_in_real_time, tmp_path):
    with replay("catalogue"):
        for name in "ab":
            connect_in_real_time(journal=tmp_path / name).submit()
    assert sandbox.charges == 2


def test_a_job_says_whether_it_was_replayed_and_what_it_cost(caller):
    jobs = []
    for _ in range(2):
        with replay("catalogue"):
            jobs.append(caller.run())
    assert [(job.replayed, str(job.usd)) for job in jobs] == [(False, "0.99"), (True, "0.99")]


def test_it_ends_with_one_line_of_what_was_replayed_and_bought(sandbox, caller, caplog):
    takes(caller, 2)
    sandbox.play(faults.drop_reply())
    with caplog.at_level(logging.INFO, "sume_transport"):
        takes(caller, 5)
    assert notes(caplog) == [
        "Replay 'catalogue': 2 replayed (1.98 USD, paid earlier), 3 bought (2.97 USD)."
    ]


def test_that_line_counts_the_jobs_that_the_run_does_not_name(caller, caplog):
    for _ in range(2):
        with caplog.at_level(logging.INFO, "sume_transport"), replay("catalogue"):
            caller.submit(operation="order-42")
            caller.submit(headers={"idempotency-key": "order-43"})
            caller.submit(fresh=True)
    assert notes(caplog) == [
        "Replay 'catalogue': 0 replayed (0.00 USD, paid earlier), 3 bought (2.97 USD).",
        "Replay 'catalogue': 2 replayed (1.98 USD, paid earlier), 1 bought (0.99 USD).",
    ]


# The program's own retry is the same take


@pytest.mark.parametrize(
    "fault",
    [faults.drop_reply(), faults.error("invalid_request"), faults.error("insufficient_funds")],
    ids=["lost", "refused", "no funds"],
)
def test_a_retry_after_a_submit_that_gave_no_job(sandbox, caller, fault):
    sandbox.play(fault)
    with replay("catalogue"):
        with suppress(http.TransportError):
            caller.submit(max_attempts=1)
        first = [job_id(caller.submit()) for _ in range(2)]
    assert takes(caller, 2) == first
    assert sandbox.charges == 2


def test_a_retry_after_a_timeout(sandbox, connect):
    caller = connect(resume=True)
    sandbox.job_seconds = 100
    with replay("catalogue"):
        with pytest.raises(WaitTimeout):
            caller.run(timeout=10)
        first = [caller.run().id for _ in range(2)]
    assert (takes(caller, 2), sandbox.charges) == (first, 2)


def test_without_resume_the_submit_after_a_timeout_raises_with_both_remedies(sandbox, caller):
    sandbox.job_seconds = 100
    with replay("catalogue"):
        with pytest.raises(WaitTimeout) as timeout:
            caller.run(timeout=10)
        with pytest.raises(SumeError, match=r"resume=True.*step\(\)") as refusal:
            caller.run()
    assert refusal.value.job_id == timeout.value.job_id
    assert len(sandbox.submits) == 1


def test_waiting_again_reclaims_the_take(sandbox, caller):
    sandbox.job_seconds = 100
    with replay("catalogue"):
        with pytest.raises(WaitTimeout) as timeout:
            caller.run(timeout=10)
        assert caller.wait(timeout.value.job_id).id != caller.run().id


# Jobs that did not complete


@readings(failed_key_reruns=BOTH)
def test_a_refunded_failure_is_tried_again_and_its_successor_is_kept(sandbox, caller):
    sandbox.fail_next("generation_unavailable")
    with replay("catalogue"), pytest.raises(JobFailed):
        caller.run(resubmits=0)
    assert takes(caller, 1) == takes(caller, 1) == [sandbox.ledger[1].id]


def test_so_it_is_after_a_401_and_a_new_token(sandbox, caller):
    sandbox.play(faults.error("unauthorized"))
    sandbox.fail_next("generation_unavailable")
    with replay("catalogue"):
        with pytest.raises(APIError):
            caller.run()
        caller.client.headers["authorization"] = "Bearer renewed"
        job = caller.run()
    with replay("catalogue"):
        assert caller.run().id == job.id
    assert sandbox.charges == 1


def test_any_other_failure_comes_back_for_nothing(sandbox, caller):
    sandbox.fail_next("validation")
    for _ in range(2):
        with replay("catalogue"), pytest.raises(JobFailed):
            caller.run()
    assert len(sandbox.ledger) == 1


def test_a_job_that_an_earlier_run_canceled_is_bought_afresh(sandbox, caller):
    sandbox.job_seconds = 100
    with replay("catalogue"):
        job = job_id(caller.submit())
        caller.post(f"/v1/jobs/{job}/cancel")
        with pytest.raises(JobCanceled):
            caller.wait(job)
    with replay("catalogue"):
        assert caller.run().id != job
    assert sandbox.charges == 1


def test_a_result_with_no_job_gets_one_warning(sandbox, caller, caplog):
    sandbox.play(*[faults.reply(200, {"data": {"image_url": "https://a.example/1.png"}})] * 2)
    takes(caller, 2, path="/v1/images")
    assert caplog.text.count('mode: "async"') == 1
    assert len(set(keys_sent(sandbox))) == 2


# What wins over it


def test_an_operation_wins_and_fresh_buys(sandbox, caller):
    for _ in range(2):
        with replay("catalogue"):
            for _ in range(2):
                with operation("order-42"):
                    caller.submit()
            caller.submit(fresh=True)
    assert sandbox.charges == 1 + 2


@pytest.mark.parametrize("new_key", [lambda: str(uuid4()), lambda: uuid4().hex])
def test_a_random_uuid_is_replaced_and_twice_is_still_one_job(sandbox, caller, new_key):
    for _ in range(2):
        with replay("catalogue"):
            for key in (new_key(), new_key()):
                jobs = {job_id(caller.submit(headers={"idempotency-key": key})) for _ in range(2)}
                assert len(jobs) == 1
    assert sandbox.charges == 2


@pytest.mark.parametrize(
    ("key", "warnings"), [("order-42", 0), (str(uuid1()), 0), (f"video-{uuid4()}", 1)], ids=range(3)
)
def test_any_other_key_is_kept_with_a_warning_if_it_looks_random(
    sandbox, caller, caplog, key, warnings
):
    takes(caller, 2, headers={"idempotency-key": key})
    assert (set(keys_sent(sandbox)), sandbox.charges) == ({key}, 1)
    assert caplog.text.count("each run pays again") == warnings


# The bounds of a run


def test_runs_do_not_nest():
    with replay("outer"), pytest.raises(RuntimeError, match="do not nest"), replay("inner"):
        pass


def test_a_run_leaves_no_folder_behind(scripts, tmp_path):
    (temporary := tmp_path / "tmp").mkdir()
    scripts.environment["TMPDIR"] = str(temporary)
    scripts.run("with sume_transport.replay('catalogue'): client.post(VIDEO)")
    assert list(temporary.iterdir()) == []


def test_two_runs_at_once_agree_on_their_jobs(sandbox, scripts):
    script = """
        with sume_transport.replay("catalogue"):
            print("ready", flush=True); input()
            print([client.post(VIDEO, json=FOX).extensions["sume"].job_id for _ in range(10)])
        """
    sandbox.readings, sandbox.latency = Readings(overlap="duplicate"), 0.01
    with scripts.started(script) as one, scripts.started(script) as other:
        assert one.stdout.readline() == other.stdout.readline() == "ready\n"
        for run in (one, other):
            print(file=run.stdin, flush=True)
        assert one.stdout.read() == other.stdout.read()
    assert sandbox.charges == 10


def test_a_takeover_points_to_replay_once(sandbox, caller, caplog):
    for body in (FOX, {}):
        sandbox.play(faults.drop_reply())
        with suppress(http.TransportError):
            caller.submit(json=body, max_attempts=1)
        caller.submit(json=body)
    assert ["replay(name)" in message for message in caplog.messages] == [True, False]
