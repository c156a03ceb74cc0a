"""What must be true of the table as a whole."""

from dataclasses import replace
from itertools import product

import pytest

from sume_transport._keys.lifecycle import (
    ANY,
    DONE,
    OPEN,
    TABLE,
    Cause,
    Event,
    Owners,
    advance,
    is_followed,
    is_pending,
    labels,
    state_of,
    was_awaited,
    was_sent,
)
from sume_transport.journals import Record

OWNERS = Owners("me", living={"me", "living", "living waiter"}, waiting={"living waiter", "waiter"})
RECORD = Record(
    id="id",
    key="key",
    state="sending",
    fingerprint="credential.request",
    origin="",
    route="",
    machine="",
    created=0,
    updated=0,
    expires=100,
    revision="first-0001",
    job_id="job",
)
OWNED = list(product(("sending", "accepted", "waiting", "closed"), ("me", "living", "dead")))


def claim(record):
    cause = Cause(Event.CLAIMED, "second", {"fingerprint": record.fingerprint})
    return advance(record, cause, OWNERS, 1)


def test_every_event_has_a_row_and_every_state_is_reached():
    assert {row.event for row in TABLE} == set(Event)
    assert {row.to for row in TABLE} == set(ANY)


@pytest.mark.parametrize(
    ("state", "owner"), [*OWNED, ("accepted", "waiter"), ("accepted", "living waiter")]
)
def test_an_owned_key_is_taken_only_if_its_owner_died_sending_or_waiting(state, owner):
    left_open = [("sending", "dead"), ("waiting", "dead"), ("accepted", "waiter")]
    assert bool(claim(replace(RECORD, state=state, owner=owner))) == ((state, owner) in left_open)


@pytest.mark.parametrize("state", ["handed_off", "closed", "refused", "unused", *OPEN])
def test_a_key_with_no_owner_is_taken_only_if_it_is_open(state):
    assert bool(claim(replace(RECORD, state=state))) == (state in OPEN)


@pytest.mark.parametrize("event", [event for event in Event if event is not Event.FORGOTTEN])
def test_no_one_else_moves_a_key_that_is_being_sent(event):
    cause = Cause(event, "second", knows_name=True, lost_polls=["job"])
    assert advance(replace(RECORD, owner="living"), cause, OWNERS, 1) is None


def test_a_key_that_a_death_would_open_can_be_found_by_its_label():
    for event, (state, owner) in product(Event, OWNED):
        cause = Cause(event, "first", {"fingerprint": RECORD.fingerprint})
        after = advance(replace(RECORD, state=state, owner=owner), cause, OWNERS, 1)
        if after and state_of(after, Owners("other", (), {"me"})) in OPEN:
            assert after.label in labels(RECORD.fingerprint)


@pytest.mark.parametrize(
    ("event", "before", "after"),
    [
        (Event.CRASHED, ("accepted", "me"), ("abandoned", "me")),
        (Event.CRASHED, ("accepted", "living"), None),
        (Event.RESULT_ASKED, ("closed", "me"), ("waiting", "me")),
        (Event.RESULT_ASKED, ("closed", "living"), None),
        (Event.READ, ("waiting", "dead"), ("accepted", "me")),
        (Event.READ, ("abandoned", "dead"), ("accepted", "me")),
        (Event.READ, ("abandoned", "living"), None),
        (Event.READ, ("abandoned", None), None),  # its caller gave up, and a retry may be coming
        (Event.WAIT_STARTED, ("accepted", "living"), ("waiting", "me")),
        (Event.WAIT_STARTED, ("waiting", "living"), None),
        (Event.WAIT_CUT_SHORT, ("waiting", "me"), ("abandoned", None)),
        (Event.WAIT_CUT_SHORT, ("waiting", "dead"), ("abandoned", None)),
        (Event.WAIT_CUT_SHORT, ("waiting", "living"), None),
        (Event.OWNER_GONE, ("accepted", "dead"), ("accepted", None)),
        (Event.OWNER_GONE, ("accepted", None), None),
    ],
)
def test_whose_key_it_is_decides_what_an_event_does(event, before, after):
    record = replace(RECORD, state=before[0], owner=before[1])
    moved = advance(record, Cause(event, "second"), OWNERS, 1)
    assert (moved and (moved.state, moved.owner)) == after


@pytest.mark.parametrize("event", [Event.ENDED, Event.HANDED_OFF, Event.SPENT])
def test_a_key_that_no_submit_can_take_has_no_label(event):
    assert advance(replace(RECORD, owner="me"), Cause(event, "first"), OWNERS, 1).label is None


def test_a_key_is_labelled_for_the_credential_that_claimed_it_last():
    cause = Cause(Event.CLAIMED, "second", {"fingerprint": "renewed.request"})
    taken = advance(replace(RECORD, state="unanswered"), cause, OWNERS, 1)
    assert taken.label in labels("renewed.request")


def test_a_spent_key_is_followed_by_the_next_which_has_no_past():
    """Sume remembers these keys, so a machine with no record must derive the same one."""
    named = replace(RECORD, owner="me", operation="order-42", request_id="req")
    spent = advance(named, Cause(Event.SPENT, "first"), OWNERS, 1)
    assert (spent.key, spent.generation, spent.job_id, spent.request_id) == ("id-1", 1, None, None)

    facts = {"fingerprint": "another.body", "created": 2}
    taken = advance(spent, Cause(Event.CLAIMED, "second", facts, knows_name=True), OWNERS, 2)
    assert (taken.fingerprint, taken.created) == ("another.body", 2)


@pytest.mark.parametrize(
    ("state", "owner", "job_id", "stage"),
    [
        ("sending", "dead", None, "unanswered"),
        ("sending", "dead", "job", "abandoned"),
        ("accepted", "dead", "job", "passed_on"),
        ("abandoned", "dead", "job", "crashed"),
    ],
)
def test_a_death_is_read_into_the_record(state, owner, job_id, stage):
    assert state_of(replace(RECORD, state=state, owner=owner, job_id=job_id), OWNERS) == stage


def test_what_the_flows_may_ask_of_a_stage():
    assert set(filter(was_awaited, ANY)) == {"waiting", "abandoned"}
    assert set(ANY) - set(filter(was_sent, ANY)) == {"unused"}
    assert set(ANY) - set(filter(is_pending, ANY)) == {*DONE, "passed_on"}
    assert set(ANY) - set(filter(is_followed, ANY)) == {*DONE, "sending", "unanswered"}


def test_a_process_that_waits_writes_that_into_each_new_record():
    waiter = OWNERS._replace(waiting={"me"})
    accepted = advance(replace(RECORD, owner="me"), Cause(Event.ACCEPTED, "first"), waiter, 1)
    assert accepted.state == "waiting"


def test_a_name_is_never_in_line_for_an_identical_submit():
    named = replace(RECORD, owner="me", operation="order-42")
    assert advance(named, Cause(Event.NO_ANSWER, "first"), OWNERS, 1).label is None


def test_a_name_remembers_each_request_that_may_have_made_its_job():
    named = replace(RECORD, state="unanswered", operation="order-42", job_id=None)
    cause = Cause(Event.CLAIMED, "second", {"fingerprint": "credential.other"})
    assert advance(named, cause, OWNERS, 1).fingerprint == "credential.other+request"
