"""What every journal must do."""

import math
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from sume_transport.journals import Journal

from .actions import (
    LABEL,
    STRANGER,
    add,
    claim,
    eventually,
    name,
    record,
    revised,
    sees_alive,
    take_over,
    write_and_delete,
)
from .workers import write_in_background


def test_a_new_journal_is_empty(journal):
    assert isinstance(journal, Journal)
    assert journal.get("id") is journal.find("job_1") is journal.orphan(LABEL) is None
    assert list(journal.records()) == []


@pytest.mark.parametrize("text", ["plain", "a|b|c", "naïve 注文 🎬", "*?[%d'\"\\\n"])
def test_a_record_comes_back_whole_by_every_route(journal, text):
    stored = add(journal, id=text, label=text, job_id=text, operation=text, generation=3)
    assert journal.get(text) == journal.find(text) == journal.orphan(text) == stored
    assert list(journal.records()) == [stored]


@pytest.mark.parametrize("revision", ["", "r1"])
def test_an_id_is_added_once(journal, revision):
    first = add(journal, revision=revision)
    assert not journal.swap(None, first)
    assert not journal.swap(None, revised(first))
    assert journal.get(first.id) == first


def test_a_stale_revision_neither_replaces_nor_deletes(journal):
    first = add(journal)
    second = revised(first, state="unanswered")
    assert journal.swap(first, second)
    assert not journal.swap(first, revised(first))
    assert not journal.swap(first, None)
    assert journal.get(first.id) == second


def test_a_deleted_record_is_gone_by_every_route_and_stays_gone(journal):
    stored = add(journal, job_id="job_1")
    assert journal.swap(stored, None)
    assert not journal.swap(stored, None)
    assert not journal.swap(stored, revised(stored))
    assert journal.get(stored.id) is journal.find("job_1") is journal.orphan(LABEL) is None


def test_lookups_follow_a_change(journal):
    old = add(journal, job_id="job_1")
    new = revised(old, job_id="job_2", label="another")
    assert journal.swap(old, new)
    assert journal.find("job_1") is journal.orphan(LABEL) is None
    assert journal.find("job_2") == journal.orphan("another") == new


def test_a_job_is_found_until_its_last_record_goes(journal):
    both = {add(journal, job_id="job_1"), add(journal, job_id="job_1")}
    found = set()
    while stored := journal.find("job_1"):
        found.add(stored)
        journal.swap(stored, None)
    assert found == both


def test_one_of_many_threads_wins_a_swap(journal):
    old = add(journal)
    rivals = [revised(old) for _ in range(16)]
    with ThreadPoolExecutor(16) as pool:
        won = list(pool.map(lambda new: journal.swap(old, new), rivals))
    assert won.count(True) == 1
    assert journal.get(old.id) == rivals[won.index(True)]


def test_this_process_keeps_its_name_and_is_alive(journal):
    assert journal.owner() == journal.owner()
    assert journal.alive(journal.owner())
    assert not journal.alive(STRANGER)


def test_what_is_owned_or_has_no_label_is_no_orphan(journal):
    claim(journal)
    add(journal, label=None)
    assert journal.orphan(LABEL) is None


@pytest.mark.parametrize("owner", [None, "0" * 15, "f" * 15])
def test_orphans_come_oldest_first_from_among_the_living(journal, owner):
    claim(journal, 3)
    for created in (1000.5, 999.25, 10_000.0):
        add(journal, id=str(created), owner=owner, created=created)
    assert take_over(journal) == ["999.25", "1000.5", "10000.0"]


def test_every_record_is_listed_once(journal):
    stored = [add(journal, state="accepted") for _ in range(600)]
    assert sorted(each.id for each in journal.records()) == sorted(each.id for each in stored)


def test_expired_records_go_and_the_rest_stay(journal):
    kept = add(journal, label=None, expires=math.inf)
    for _ in range(10):
        add(journal, job_id="job_1", expires=time.time() + 0.01)

    def only_the_kept_one_is_left():
        write_and_delete(journal)
        return list(journal.records()) == [kept]

    assert eventually(only_the_kept_one_is_left)
    assert journal.orphan(LABEL) is journal.find("job_1") is None


def test_a_record_that_is_born_expired_is_accepted(journal):
    assert journal.swap(None, record(expires=0.0))


def test_a_forked_child_is_another_owner_and_robs_nobody(place, start_worker):
    parent = start_worker(place)
    parent.do(claim, 2)
    parents_name = parent.do(name)
    parent.do(write_in_background, write_and_delete)

    child = parent.fork()

    assert child.do(name) != parents_name == parent.do(name)
    assert child.do(sees_alive, parents_name)
    assert child.do(take_over) == []
    assert len(child.do(claim, 1)) == 1
