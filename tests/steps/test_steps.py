"""The nth identical request in one entry of a step gets the job that the nth got before."""

import asyncio
import contextvars
import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from functools import partial
from uuid import uuid4

import pytest

import sume_transport
from sume_transport import JobCanceled, JobFailed, SumeError, WaitTimeout, operation, replay, step
from sume_transport.testing import faults

from ..replay.days import pass_days
from ..support import AUTH, BOTH, FOX, VIDEO, http, job_id, lose_a_submit, readings

OWL = {"prompt": "an owl"}

in_a_run_or_not = pytest.mark.parametrize(
    "run", [nullcontext, lambda: replay("film")], ids=["alone", "in a replay"]
)


def enter(caller, name, *bodies, **settings):
    with step(name):
        return [job_id(caller.submit(json=body, **settings)) for body in bodies or [FOX]]


def takes(caller, count):
    return [job_id(caller.submit()) for _ in range(count)]


def names():
    return sorted(job.name for job in sume_transport.jobs("film"))


# A step has its own count


@in_a_run_or_not
@pytest.mark.parametrize("portal", ["sync", "asyncio", "trio"], indirect=True)
def test_three_candidates_are_three_jobs_and_a_retry_of_them_is_free(sandbox, caller, run):
    with run():
        first = enter(caller, "s01", FOX, FOX, FOX)
        assert enter(caller, "s01", FOX, FOX, FOX, FOX)[:3] == first
    assert sandbox.charges == len(set(first)) + 1 == 4


def test_a_changed_request_is_bought_and_the_earlier_one_is_kept(sandbox, caller):
    [fox], [owl] = enter(caller, "s01", FOX), enter(caller, "s01", OWL)
    assert enter(caller, "s01", OWL, FOX) == [owl, fox]
    assert sandbox.charges == 2


@in_a_run_or_not
def test_steps_with_one_request_keep_their_own_jobs_in_any_order(sandbox, caller, run, caplog):
    def make(order):
        with run(), ThreadPoolExecutor(4) as pool:
            jobs = pool.map(lambda name: enter(caller, name, FOX, FOX), order)
            return dict(zip(order, jobs, strict=True))

    assert make("abcd") == make("dcba") == make("cadb")
    assert sandbox.charges == 8
    assert "Put step() around" not in caplog.text


def test_entries_of_one_step_that_run_at_once_share_its_jobs(sandbox, connect_in_real_time):
    caller, sandbox.latency = connect_in_real_time(), 0.02
    with ThreadPoolExecutor(4) as pool:
        entries = list(pool.map(lambda _: enter(caller, "s01", FOX, FOX), range(4)))
    assert entries == [[job.id for job in sandbox.ledger]] * 4
    assert sandbox.charges == 2


def test_a_second_read_of_a_job_tells_no_other_entry_of_its_end(sandbox, caller):
    def first_entry():
        with step("s01"):
            job = job_id(caller.submit())
            yield
            caller.get(f"/v1/jobs/{job}")
        caller.get(f"/v1/jobs/{job}/result")
        yield

    sandbox.job_seconds = 100
    go_on = partial(contextvars.Context().run, next, first_entry())
    go_on()
    with step("s01"):
        with pytest.raises(sume_transport.WaitTimeout):
            caller.run(timeout=5)
        sandbox.finish()
        go_on()
        caller.run(extensions={"sume": {"resume": True}})
    assert sandbox.charges == 1


def test_a_step_on_one_request_is_an_entry_by_itself(sandbox, caller):
    [first] = enter(caller, "s01/video")
    with step("s01"):
        assert caller.run(step="video").id == job_id(caller.submit(step="video")) == first
    assert sandbox.charges == 1


def test_one_step_object_may_be_entered_again(sandbox, caller):
    scene = step("s01")
    for _ in range(2):
        with scene:
            caller.submit()
    assert sandbox.charges == 1


def test_an_upload_counts_by_its_bytes(sandbox, caller):
    def animate(photo):
        return enter(caller, "s01", {"image_url": sume_transport.upload(caller.client, photo)})

    assert animate(b"a cat") == animate(b"a cat") != animate(b"a dog")
    assert sandbox.charges == 2


def test_another_journal_gets_the_same_jobs(sandbox, connect_in_real_time, tmp_path):
    here, there = (connect_in_real_time(journal=tmp_path / name) for name in "ab")
    assert enter(here, "film/s01", FOX, FOX) == enter(there, "film/s01", FOX, FOX)
    assert sandbox.charges == 2


@readings(key_lifetime=[0])
@pytest.mark.parametrize(("name", "days"), [("step", 365), ("operation", 30)])
def test_a_name_lasts_from_its_last_use(sandbox, caller, name, days):
    for _ in range(3):
        caller.submit(**{name: "s01"})
        pass_days(days - 1)
    assert sandbox.charges == 1
    pass_days(2)
    caller.submit(**{name: "s01"})
    assert sandbox.charges == 2


# Names are paths


def test_every_spelling_of_a_step_is_one_name_inside_a_replay_and_outside(sandbox, caller):
    with replay("film"):
        with step("s03"):
            first = enter(caller, "video")
        assert enter(caller, "s03/video") == enter(caller, "film/s03/video") == first
    with step("film"), step("s03"):
        assert enter(caller, "video") == first
    assert enter(caller, "film/s03/video") == first
    assert names() == ["film/s03/video"]


def test_a_step_that_only_begins_like_its_replay_is_under_it(caller):
    with replay("film"):
        for name in ("film", "filming", 3):
            enter(caller, name)
    assert names() == ["film/3", "film/film", "film/filming"]


def test_an_inner_step_leaves_the_outer_ones_count_alone(sandbox, caller):
    with step("s01"):
        first, [inner], second = takes(caller, 1), enter(caller, "video"), takes(caller, 1)
    assert enter(caller, "s01", FOX, FOX) == first + second
    assert inner not in first + second


def test_long_names_that_differ_only_at_the_end_are_two_steps(sandbox, caller):
    for _ in range(2):
        for end in "ab":
            enter(caller, "scene " * 200 + end)
    assert sandbox.charges == 2


def test_an_operation_outranks_a_step_inside_it_or_around_it(sandbox, caller):
    with operation("order-42"):
        first = enter(caller, "s01")
    assert enter(caller, "s02", operation="order-42") == first
    assert sandbox.charges == 1


def test_fresh_buys_and_takes_no_number(sandbox, caller):
    first = enter(caller, "s01")
    with step("s01"):
        caller.submit(fresh=True)
        assert takes(caller, 1) == first
    assert sandbox.charges == 2


def test_a_random_uuid_gives_way_to_a_step(sandbox, caller):
    for _ in range(2):
        enter(caller, "s01", headers={"idempotency-key": str(uuid4())})
    assert sandbox.charges == 1


# Who inherits a step


def test_a_task_does_and_shares_its_count(sandbox, skipping, url):
    async def candidates():
        async with http.AsyncClient(base_url=url, headers=AUTH, verify=False) as client:
            sume_transport.enable(client, base_url=url)
            with step("s01"):
                replies = await asyncio.gather(*(client.post(VIDEO, json=FOX) for _ in range(3)))
        return list(map(job_id, replies))

    assert asyncio.run(candidates()) == asyncio.run(candidates())
    assert sandbox.charges == 3


def test_a_new_thread_does_not(caller):
    with replay("film"), step("s01"), ThreadPoolExecutor() as pool:
        pool.submit(caller.submit).result()
        pool.submit(enter, caller, "s02").result()
    assert names() == ["film/s02", "film/take 1"]


def test_nor_does_a_forked_worker(scripts):
    script = """
        import multiprocessing

        def work(name):
            with sume_transport.step(name):
                client.post(VIDEO, json=FOX)

        with sume_transport.replay("film"), sume_transport.step("s01"):
            with multiprocessing.get_context("fork").Pool(1) as pool:
                pool.apply(work, ["s02"])
        print([job.name for job in sume_transport.jobs("film")])
        """
    assert scripts.run(script).stdout == "['film/s02']\n"


# A number that is free again


@in_a_run_or_not
def test_a_retry_after_a_lost_reply_is_the_same_number(sandbox, caller, run):
    with run(), step("s01"):
        lose_a_submit(sandbox, caller)
        first = takes(caller, 2)
    with run():
        assert enter(caller, "s01", FOX, FOX) == first
    assert sandbox.charges == 2


def test_after_a_timeout_the_same_entry_must_say_whether_it_retries(sandbox, caller):
    sandbox.job_seconds = math.inf
    with step("s01"):
        with pytest.raises(WaitTimeout) as timeout:
            caller.run(timeout=10)
        with pytest.raises(SumeError, match=r"Nothing was sent.*resume=True.*step\(\)"):
            caller.submit()
        assert job_id(caller.submit(resume=True)) == timeout.value.job_id
    assert sandbox.charges == 1


def test_a_new_entry_need_not(sandbox, caller):
    sandbox.job_seconds = 100
    with pytest.raises(WaitTimeout) as timeout, step("s01"):
        caller.run(timeout=10)
    with step("s01"):
        assert caller.run().id == timeout.value.job_id != caller.run().id


# Jobs that did not complete, with each entry as a run


def entry(caller, how, **options):
    if how == "on the request":
        return caller.run(step="s01", **options)
    with step("s01"):
        return caller.run(**options)


either_way = pytest.mark.parametrize("how", ["as a block", "on the request"])


@either_way
@readings(failed_key_reruns=BOTH)
@pytest.mark.parametrize("resubmits", [0, 1])
def test_a_refunded_failure_is_tried_again_and_its_successor_is_kept(
    sandbox, caller, how, resubmits
):
    sandbox.fail_next("generation_unavailable")
    with suppress(JobFailed):
        entry(caller, how, resubmits=resubmits)
    assert entry(caller, how).id == entry(caller, how).id == sandbox.ledger[1].id
    assert sandbox.charges == 1


@either_way
def test_any_other_failure_comes_back_for_nothing(sandbox, caller, how):
    sandbox.fail_next("validation")
    for _ in range(2):
        with pytest.raises(JobFailed):
            entry(caller, how)
    assert len(sandbox.ledger) == 1


@either_way
def test_a_job_that_was_canceled_in_an_earlier_entry_is_bought_afresh(sandbox, caller, how):
    sandbox.job_seconds = 100
    with step("s01"):
        [job] = takes(caller, 1)
        caller.post(f"/v1/jobs/{job}/cancel")
        with pytest.raises(JobCanceled):
            caller.wait(job)
    assert entry(caller, how).id == entry(caller, how).id != job
    assert sandbox.charges == 1


@either_way
@readings(remembers_402=BOTH)
def test_a_step_goes_on_after_a_top_up(sandbox, caller, how):
    sandbox.balance_usd = 0
    for _ in range(2):
        with pytest.raises(sume_transport.InsufficientCredits):
            entry(caller, how)
    sandbox.top_up(10)
    assert entry(caller, how).id == entry(caller, how).id
    assert sandbox.charges == 1


# A new step adopts a take


def test_it_gets_the_take_that_its_request_would_have_got(sandbox, caller):
    with replay("film"):
        a, b, c = takes(caller, 3)
    for _ in range(2):
        with replay("film"):
            assert takes(caller, 1) + enter(caller, "s02") + takes(caller, 1) == [a, b, c]
    assert enter(caller, "film/s02") == [b]
    assert sandbox.charges == 3


def test_the_take_is_then_retired(sandbox, caller):
    with replay("film"):
        first = takes(caller, 1)
    with replay("film"):
        assert enter(caller, "s01") == first
    with replay("film"):
        assert first not in (takes(caller, 1), enter(caller, "s02"))
    assert sandbox.charges == 3


def test_a_take_that_this_run_has_used_is_not_adopted(sandbox, caller):
    for _ in range(2):
        with replay("film"):
            assert takes(caller, 1) != enter(caller, "s01")
    assert sandbox.charges == 2


def test_nor_is_one_whose_reply_this_run_has_lost(sandbox, caller):
    with replay("film"):
        lose_a_submit(sandbox, caller)
        stepped, retried = enter(caller, "s01"), takes(caller, 1)
    assert retried + stepped == [job.id for job in sandbox.ledger]


def test_a_take_whose_reply_an_earlier_run_lost_is(sandbox, caller):
    with replay("film"):
        lose_a_submit(sandbox, caller)
    with replay("film"):
        assert enter(caller, "s01") == [sandbox.ledger[0].id]
    assert sandbox.charges == 1


def test_steps_that_are_added_a_few_at_a_time_buy_nothing(sandbox, caller):
    def run(stepped):
        with replay("film"):
            return [enter(caller, n) if n in stepped else takes(caller, 1) for n in range(4)]

    assert run([]) == run([2]) == run([0, 2]) == run([0, 1, 2, 3])
    assert sandbox.charges == 4


def test_copies_of_a_photo_each_bring_their_own_take_in_any_order(sandbox, caller, tmp_path):
    def run(order, block):
        jobs = {}
        with replay("film"):
            for name in order:
                (photo := tmp_path / f"{name}.png").write_bytes(b"a stock photo")
                body = {"image_url": sume_transport.upload(caller.client, photo)}
                with block(name):
                    jobs[name] = job_id(caller.submit(json=body))
        return jobs

    assert run("abc", nullcontext).items() < run("xcab", step).items()
    assert sandbox.charges == 4


def test_an_adopted_job_is_listed_under_its_step(caller):
    with replay("film"):
        takes(caller, 1)
    with replay("film"):
        enter(caller, "s01")
    assert names() == ["film/s01"]


@readings(key_lifetime=[0])
def test_an_adopted_job_lasts_as_long_as_its_step_is_used(sandbox, caller):
    with replay("film"):
        first = takes(caller, 1)
    for _ in range(3):
        pass_days(300)
        with replay("film"):
            assert enter(caller, "s01") == first


def test_a_step_whose_adopted_take_failed_keeps_the_next_job(sandbox, caller):
    sandbox.fail_next("generation_unavailable")
    with replay("film"), pytest.raises(JobFailed):
        caller.run(resubmits=0)
    for _ in range(2):
        with replay("film"):
            assert caller.run(step="s01").id == sandbox.ledger[1].id
    assert sandbox.charges == 1


def test_a_step_whose_first_read_is_refused_keeps_the_take_for_its_retry(sandbox, caller):
    with replay("film"):
        first = takes(caller, 2)
    sandbox.play(faults.error("unauthorized"), on="read")
    with replay("film"):
        with pytest.raises(sume_transport.APIError):
            caller.run(step="s01")
        assert enter(caller, "s01") + enter(caller, "s02") == first
    assert sandbox.charges == 2


@in_a_run_or_not
def test_a_name_is_one_step_however_its_accents_are_encoded(sandbox, caller, run):
    with run():
        assert enter(caller, "caf\u00e9.png") == enter(caller, "cafe\u0301.png")
    assert sandbox.charges == 1


def test_a_step_is_found_however_its_accents_are_encoded(caller):
    [job] = enter(caller, "caf\u00e9.png")
    assert [entry.job_id for entry in sume_transport.jobs("cafe\u0301.png")] == [job]
