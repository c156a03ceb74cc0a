"""The table of a key's life: each of its rows, and what must be true of it as a whole."""

from itertools import product
from typing import get_args

import pytest

from sume_transport._keys.lifecycle import (
    AFTER_DEATH,
    ANY,
    IN_A_CALL,
    LEFT,
    OPEN,
    TABLE,
    Cause,
    Event,
    Owners,
    labels,
    moved,
    row_for,
    state_of,
)
from sume_transport.journals._store import KeyRecord, State

OWNERS = Owners("me", is_alive=lambda owner: owner == "living")
KEY = KeyRecord(
    id="id",
    key="key",
    source="random",
    state="sending",
    fingerprint="credential.request",
    origin="",
    route="",
    machine="",
    created=0,
    updated=0,
    expires=100,
    caller="first",
    job_id="job",
)
LABELS = labels(KEY.fingerprint)

ITS_CALLER = {"caller": "first"}
TOOK_BACK = {"caller": "first", "took_back": True}
ANOTHER = {"caller": "second"}
RESUMER = {"caller": "second", "resumes": True}
BY_NAME = {"caller": "second", "by_name": True}

NEW_TO_A_JOB = "unanswered interrupted abandoned waiting accepted handed_off"
RUNNING = f"{NEW_TO_A_JOB} failed"
IDLE = f"{RUNNING} closed refused unused"
CALLING = "sending resuming"
EVERY = f"{CALLING} {IDLE}"

# For an event and who it happens to: where each state leads. No other state moves.
MOVES = [
    (Event.CLAIMED, ANOTHER, {"unanswered interrupted failed": "sending"}),
    (Event.CLAIMED, RESUMER, {"unanswered interrupted failed": "sending", "abandoned": "resuming"}),
    (Event.CLAIMED, ITS_CALLER, {IDLE: "sending"}),
    (
        Event.CLAIMED,
        BY_NAME,
        {
            "unanswered interrupted failed": "sending",
            "abandoned waiting accepted handed_off closed refused unused": "resuming",
        },
    ),
    (Event.RESENDING, ITS_CALLER, {CALLING: "sending"}),
    (Event.ACCEPTED, ITS_CALLER, {CALLING: "accepted"}),
    (Event.POLLING, ITS_CALLER, {"sending": "waiting", "resuming": "accepted"}),
    (Event.HANDED_OFF, ITS_CALLER, {CALLING: "handed_off"}),
    (Event.OUT_OF_FUNDS, ITS_CALLER, {CALLING: "refused"}),
    (Event.REFUSED, ITS_CALLER, {EVERY: "unused"}),
    (Event.DEFERRED, ITS_CALLER, {EVERY: "unanswered"}),
    (Event.NO_ANSWER, ITS_CALLER, {EVERY: "unanswered"}),
    (Event.NO_ANSWER, TOOK_BACK, {EVERY: "abandoned"}),
    (Event.INTERRUPTED, ITS_CALLER, {"waiting accepted abandoned closed": "interrupted"}),
    (Event.INTERRUPTED, TOOK_BACK, {"waiting accepted abandoned closed": "abandoned"}),
    (Event.WAIT_STARTED, ANOTHER, {RUNNING: "accepted"}),
    (Event.WAIT_CUT_SHORT, ITS_CALLER, {f"{RUNNING} closed": "abandoned"}),
    (Event.WAIT_CUT_SHORT, ANOTHER, {RUNNING: "abandoned"}),
    (Event.FAILED, ITS_CALLER, {f"{CALLING} {NEW_TO_A_JOB}": "failed"}),
    (Event.FAILED, ANOTHER, {NEW_TO_A_JOB: "failed"}),
    (Event.ENDED, ITS_CALLER, {f"{CALLING} {RUNNING}": "closed"}),
    (Event.ENDED, ANOTHER, {RUNNING: "closed"}),
    (Event.UNHEARD, ITS_CALLER, {"closed failed": "accepted"}),
    (Event.FORGOTTEN, ANOTHER, {EVERY: "closed"}),
    (Event.REDONE, ANOTHER, {IDLE: "unused"}),
]


def key_in(state, owner="me", **facts):
    return KEY.replace(state=state, owner=owner if state in AFTER_DEATH else None, **facts)


def after(key, event, who):
    row = row_for(key, Cause(event, **who), OWNERS)
    return row and row.to


def move(key, to, **facts):
    return moved(key, to, "second", "me", 1, facts)


# The rows


@pytest.mark.parametrize(("event", "who", "moves"), MOVES)
def test_where_an_event_leads(event, who, moves):
    expected = {state: to for states, to in moves.items() for state in states.split()}
    found = {state: to for state in ANY if (to := after(key_in(state), event, who))}
    assert found == expected


def test_every_event_has_a_row_and_every_state_is_reached():
    assert {row.event for row in TABLE} == {event for event, _, _ in MOVES} == set(Event)
    assert {row.to for row in TABLE} == set(ANY) == set(get_args(State))


def test_no_row_is_hidden_by_those_above_it():
    cases = product(MOVES, ANY, ["job", None])
    applied = {
        row_for(key_in(state, job_id=job), Cause(event, **who), OWNERS)
        for (event, who, _), state, job in cases
    }
    assert applied - {None} == set(TABLE)


def test_what_happens_to_a_submit_moves_only_its_own_key():
    events = {event for event, who, _ in MOVES if who is ITS_CALLER}
    events -= {event for event, who, _ in MOVES if who is ANOTHER}
    for event, state in product(events, ANY):
        assert after(key_in(state), event, {**TOOK_BACK, **BY_NAME}) is None


def test_a_name_with_no_job_is_sent_and_not_resumed():
    for state in IDLE.split():
        assert after(key_in(state, job_id=None), Event.CLAIMED, BY_NAME) == "sending"


def test_only_a_call_that_bought_nothing_puts_back_the_key_that_it_claimed():
    assert {(row.event, row.to) for row in TABLE if row.undoes_claim} == {
        (Event.OUT_OF_FUNDS, "refused"),
        (Event.REFUSED, "unused"),
        (Event.DEFERRED, "unanswered"),
        (Event.NO_ANSWER, "abandoned"),
    }


# Owners


def test_no_one_else_moves_a_key_that_is_in_a_call():
    for event, state in product(set(Event) - {Event.FORGOTTEN}, IN_A_CALL):
        assert after(key_in(state, "living"), event, {**RESUMER, **BY_NAME}) is None


@pytest.mark.parametrize(
    ("state", "by_default", "with_resume"),
    [
        ("sending", "sending", "sending"),
        ("waiting", "sending", "sending"),
        ("accepted", None, "resuming"),
        ("resuming", None, "resuming"),
    ],
)
def test_a_death_opens_a_key_only_if_the_program_never_had_its_job(state, by_default, with_resume):
    assert after(key_in(state, "living"), Event.CLAIMED, RESUMER) is None
    assert after(key_in(state, "dead"), Event.CLAIMED, ANOTHER) == by_default
    assert after(key_in(state, "dead"), Event.CLAIMED, RESUMER) == with_resume


def test_a_wait_that_is_cut_short_leaves_no_job_that_another_process_is_following():
    assert after(key_in("accepted", "living"), Event.WAIT_CUT_SHORT, ANOTHER) is None
    assert after(key_in("accepted", "dead"), Event.WAIT_CUT_SHORT, ANOTHER) == "abandoned"


def test_a_key_has_an_owner_only_while_a_process_is_using_it():
    owned = {state for state in ANY if move(KEY.replace(owner="dead"), state).owner}
    assert owned == {"sending", "resuming", "waiting", "accepted"}


# Labels


def test_a_key_has_a_label_exactly_if_a_submit_could_take_it_once_its_owner_is_dead():
    for state in ANY:
        key = move(KEY.replace(label=LABELS.left), state)
        assert (key.label in LABELS) == (state_of(key, Owners("other")) in OPEN + LEFT)


@pytest.mark.parametrize(
    ("source", "state", "label"),
    [
        ("random", "unanswered", LABELS.open),
        ("random", "failed", LABELS.failed),
        ("random", "accepted", LABELS.left),
        ("callers_uuid", "unanswered", LABELS.left),
        ("callers_key", "unanswered", LABELS.keyed),
        ("callers_key", "abandoned", LABELS.keyed),
    ],
)
def test_the_label_says_who_may_have_the_key(source, state, label):
    assert move(KEY.replace(source=source), state).label == label


def test_a_finished_job_that_is_read_again_is_not_left_if_its_reader_dies():
    assert move(key_in("closed"), "resuming").label is None


def test_a_key_is_labelled_for_the_credential_that_claimed_it_last():
    taken = move(key_in("unanswered"), "sending", fingerprint="renewed.request")
    assert taken.label == labels("renewed.request").open


def test_a_name_is_never_in_line_for_an_identical_submit():
    assert {move(KEY.replace(name="order-42"), state).label for state in ANY} == {None}


# What a move keeps


def test_a_move_renews_the_key_for_as_long_as_it_had():
    assert move(KEY, "closed").expires == 101


def test_a_key_remembers_each_job_that_it_has_had_once():
    key = KEY
    for job in ("job", None, "second", "job", "third"):
        key = move(key, "sending", job_id=job)
    assert key.earlier_jobs == ("job", "second")
