"""A quick set of schedules, and proof that the simulation notices a broken rule."""

from functools import partial

import pytest

from . import sabotages
from .__main__ import play
from .schedule import CHANCES, MIXED

QUICK = 100  # schedules
MOST_SEEDS = 2000


@pytest.mark.parametrize(
    "seeds", [range(QUICK), pytest.param(range(QUICK, 1000), marks=pytest.mark.slow)], ids=str
)
def test_the_promises_hold(seeds):
    for verdict in map(play, seeds):
        assert not verdict.broken, verdict.story


@pytest.mark.parametrize(
    ("seed", "likeliest"),
    [
        pytest.param(15243, False, id="a take is given out while the journal is unavailable"),
        pytest.param(
            16432, False, id="another account takes the record of an unanswered spare key"
        ),
        pytest.param(5747, True, id="an outage follows the finding of another machine's spare key"),
        pytest.param(6510, True, id="two entries of a step poll one job, and see it fail"),
        pytest.param(7823, True, id="another account replaces a key whose inline result was lost"),
        pytest.param(2206, False, id="a rotated key meets a spare that has had no answer"),
        pytest.param(3863, False, id="the other account's key has a 402 for this one"),
        pytest.param(11947, False, id="one call searches the list twice, and the first fails"),
    ],
)
def test_so_they_do_in_rare_schedules(seed, likeliest):
    verdict = play(seed, likeliest)
    assert not verdict.broken, verdict.story


def test_a_seed_always_tells_the_same_story():
    assert [play(seed) for seed in range(20)] == [play(seed) for seed in range(20)]


# Where a rule is seldom put to the test, the search is told what kind of trouble to bring.
CALM = {**dict.fromkeys(CHANCES, 0), "program": "service", "resume": False, "key": None}
DEATHS = {**CALM, "death": 0.06, "crash": 0.2}
CANCELLATIONS = {**CALM, "cancel": 0.06}
FAULTS = {**CALM, "fault": 0.5}
KEYS_IGNORED = {**FAULTS, "dedupes_all_routes": False}
CROWDED = {"resume": MIXED, "callers": "ABCD", "job_seconds": 200}
OWN_KEYS = {"program": "service", "fault": 0.5, "death": 0.06}
STEPS = {**CALM, "program": "film", "began_with_steps": True, "inline_images": False}
ADDED_STEPS = {**STEPS, "began_with_steps": False}

SABOTAGES = {  # the rule that each must be seen to break, and in which schedules
    "open_a_left_job_by_default": ("merged", DEATHS),
    "let_resume_ignore_a_left_job": ("second charge", {**DEATHS, "resume": True}),
    "open_a_job_whose_wait_was_cut_short": ("merged", CALM),
    "open_a_job_whose_caller_has_died": ("given twice", DEATHS),
    "open_a_resumed_job_after_a_death": ("given twice", {**DEATHS, **CROWDED}),
    "open_a_resumed_job_after_a_cancellation": ("given twice", {**CANCELLATIONS, **CROWDED}),
    "leave_the_job_of_a_cancelled_run": ("second charge", {**CANCELLATIONS, "style": "run"}),
    "leave_the_job_of_a_run_that_died": ("second charge", {**DEATHS, "style": "run"}),
    "close_a_job_before_its_first_poll": ("second charge", {**DEATHS, "resume": True}),
    "leave_a_webhooks_job_after_a_death": ("merged", {**DEATHS, **CROWDED}),
    "let_a_wait_not_take_its_job_back": (
        "merged",
        {**CALM, **CROWDED, "resume": True, "style": "wait"},
    ),
    "give_a_callers_key_to_a_keyless_submit": ("merged", {**OWN_KEYS, "resume": False}),
    "take_any_key_for_a_random_uuid": ("merged", {**OWN_KEYS, "resume": True, "key": "other"}),
    "guess_that_a_retry_in_a_replay_is_another_take": (
        "second charge",
        {**CALM, "program": "pipeline"},
    ),
    "never_take_over": ("second charge", FAULTS),
    "rob_a_living_owner": ("merged", CALM),
    "share_a_names_record_between_accounts": ("never served", {**CALM, "two_accounts": True}),
    "ignore_a_steps_name": ("merged", STEPS),
    "let_a_step_ignore_its_content": ("merged", STEPS),
    "give_a_steps_alike_requests_one_number": ("merged", STEPS),
    "count_all_entries_of_a_step_together": ("step changed", STEPS),
    "tell_every_entry_what_one_has_heard": ("step changed", {**STEPS, "entries": 3}),
    "let_two_entries_send_at_once": ("second charge", {**STEPS, "dedupes_all_routes": False}),
    "ignore_the_step_of_one_request": ("step changed", STEPS),
    "leave_the_replay_out_of_a_steps_name": ("step changed", STEPS),
    "never_adopt_a_take": ("second charge", ADDED_STEPS),
    "let_every_step_adopt_the_first_take": ("merged", ADDED_STEPS),
    "let_a_refusal_close_a_key_of_unknown_outcome": (
        "second charge",
        {**FAULTS, "faults": ["reply dropped", "unauthorized"]},
    ),
    "renew_a_key_whose_job_is_not_refunded": (
        "second charge",
        {**CALM, "failure": 0.4, "refunds": False},
    ),
    "send_the_key_of_a_known_job": ("second charge", {}),
    "never_search_the_list": ("second charge", {**KEYS_IGNORED, "faults": ["reply cut"]}),
    "take_a_408_for_not_started": (
        "second charge",
        {**KEYS_IGNORED, "faults": ["gateway timeout, though carried out"]},
    ),
    "know_an_upload_by_its_link": ("second charge", {}),
    "know_an_upload_by_its_size": ("merged", {}),
    "give_alike_takes_one_number": ("merged", {}),
    "ignore_the_hint": ("hint cut short", {}),
    "ignore_max_wait": ("after max_wait", {}),
    "retry_a_402": ("402 resent", {}),
    "resend_with_a_new_key": ("resend differs", {}),
}
# Where a long search may as well begin. If the schedules change, it goes on from there.
FIRST_SEEDS = {
    "open_a_resumed_job_after_a_cancellation": 585,
    "tell_every_entry_what_one_has_heard": 284,
}


@pytest.mark.slow
@pytest.mark.parametrize("sabotage", SABOTAGES)
def test_a_broken_rule_is_caught(sabotage, monkeypatch):
    rule, focus = SABOTAGES[sabotage]
    play_one = partial(play, **focus)
    seeds = range(FIRST_SEEDS.get(sabotage, 0), MOST_SEEDS)
    with monkeypatch.context() as patch:
        getattr(sabotages, sabotage)(patch)
        caught = next((v for v in map(play_one, seeds) if v.broken == rule), None)

    assert caught
    assert not play_one(caught.seed).broken, "the schedule fails without the sabotage too"
