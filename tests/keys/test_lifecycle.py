"""What must be true of the table as a whole."""

from dataclasses import replace
from itertools import product

import pytest

from sume_transport._keys.lifecycle import (
    ANY,
    OPEN,
    TABLE,
    Cause,
    Event,
    Owners,
    advance,
    labels,
    state_of,
)
from sume_transport.journals import Record

OWNERS = Owners("me", living={"me", "living"})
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
    assert {row.event for row in TABLE} == set(Event) - {Event.READ}
    assert {row.to for row in TABLE} == set(ANY)


@pytest.mark.parametrize("state", ["handed_off", "closed", "refused", "unused", *OPEN])
def test_a_key_with_no_owner_is_taken_only_if_it_is_open(state):
    assert bool(claim(replace(RECORD, state=state))) == (state in OPEN)


@pytest.mark.parametrize("event", [event for event in Event if event is not Event.FORGOTTEN])
def test_no_one_else_moves_a_key_that_is_being_sent(event):
    cause = Cause(event, "second", knows_name=True)
    assert advance(replace(RECORD, owner="living"), cause, OWNERS, 1) is None


def test_a_key_that_a_death_would_open_can_be_found_by_its_label():
    for event, (state, owner) in product(Event, OWNED):
        cause = Cause(event, "first", {"fingerprint": RECORD.fingerprint})
        after = advance(replace(RECORD, state=state, owner=owner), cause, OWNERS, 1)
        if after and state_of(after, Owners("other", ())) in OPEN:
            assert after.label in labels(RECORD.fingerprint)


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


def test_a_name_is_never_in_line_for_an_identical_submit():
    named = replace(RECORD, owner="me", operation="order-42")
    assert advance(named, Cause(Event.NO_ANSWER, "first"), OWNERS, 1).label is None


def test_a_name_remembers_each_request_that_may_have_made_its_job():
    named = replace(RECORD, state="unanswered", operation="order-42", job_id=None)
    cause = Cause(Event.CLAIMED, "second", {"fingerprint": "credential.other"})
    assert advance(named, cause, OWNERS, 1).fingerprint == "credential.other+request"
