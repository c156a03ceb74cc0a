"""What every journal must do."""

import math
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from sume_transport.journals import BatchJournal, Found, Orphans
from sume_transport.journals._open import open_journal
from sume_transport.journals._store import adapted

from .actions import (
    LABEL,
    STRANGER,
    add,
    add_all,
    claim,
    eventually,
    find,
    first_orphan,
    get,
    name,
    orphans,
    record,
    revised,
    sees_alive,
    swap,
    take_over,
    write_and_delete,
)
from .own_store import OwnStore
from .workers import write_in_background


@pytest.fixture(params=["memory", "sqlite", "redis", "a user's own"])
def journal(request, tmp_path):
    if request.param == "redis":
        return open_journal(request.getfixturevalue("empty_redis").url)
    places = {"memory": "memory", "sqlite": tmp_path / "journal", "a user's own": OwnStore()}
    return adapted(open_journal(places[request.param]))


def test_a_new_journal_is_empty(journal):
    assert isinstance(journal, BatchJournal)
    assert journal.look_up(["id"], ["job_1"], [Orphans(LABEL, 1, 0, 0)]) == Found({}, {}, {})
    assert journal.look_up([], [], []) == Found({}, {}, {})
    assert journal.swap_all([]) == []
    assert journal.living([]) == set()
    assert get(journal, "id") is find(journal, "job_1") is first_orphan(journal, LABEL) is None
    assert list(journal.records()) == []


@pytest.mark.parametrize("text", ["plain", "a|b|c", "naïve 注文 🎬", "*?[%d'\"\\\n"])
def test_a_record_comes_back_whole_by_every_route(journal, text):
    stored = add(journal, id=text, label=text, job_id=text, operation=text, generation=3)
    assert get(journal, text) == find(journal, text) == first_orphan(journal, text) == stored
    assert list(journal.records()) == [stored]


@pytest.mark.parametrize("revision", ["", "r1"])
def test_an_id_is_added_once(journal, revision):
    first = add(journal, revision=revision)
    assert not swap(journal, None, first)
    assert not swap(journal, None, revised(first))
    assert get(journal, first.id) == first


def test_a_stale_revision_neither_replaces_nor_deletes(journal):
    first = add(journal)
    second = revised(first, state="unanswered")
    assert swap(journal, first, second)
    assert not swap(journal, first, revised(first))
    assert not swap(journal, first, None)
    assert get(journal, first.id) == second


def test_a_deleted_record_is_gone_by_every_route_and_stays_gone(journal):
    stored = add(journal, job_id="job_1")
    assert swap(journal, stored, None)
    assert not swap(journal, stored, None)
    assert not swap(journal, stored, revised(stored))
    assert get(journal, stored.id) is find(journal, "job_1") is first_orphan(journal, LABEL) is None


def test_lookups_follow_a_change(journal):
    old = add(journal, job_id="job_1")
    new = revised(old, job_id="job_2", label="another")
    assert swap(journal, old, new)
    assert find(journal, "job_1") is first_orphan(journal, LABEL) is None
    assert find(journal, "job_2") == first_orphan(journal, "another") == new


def test_a_job_is_found_until_its_last_record_goes(journal):
    both = {add(journal, job_id="job_1"), add(journal, job_id="job_1")}
    found = set()
    while stored := find(journal, "job_1"):
        found.add(stored)
        swap(journal, stored, None)
    assert found == both


def test_one_of_many_threads_wins_a_swap(journal):
    old = add(journal)
    rivals = [revised(old) for _ in range(16)]
    with ThreadPoolExecutor(16) as pool:
        won = list(pool.map(lambda new: swap(journal, old, new), rivals))
    assert won.count(True) == 1
    assert get(journal, old.id) == rivals[won.index(True)]


def test_this_process_keeps_its_name_and_is_alive(journal):
    assert journal.owner() == journal.owner()
    assert sees_alive(journal, journal.owner())
    assert not sees_alive(journal, STRANGER)


def test_what_is_owned_or_has_no_label_is_no_orphan(journal):
    claim(journal)
    add(journal, label=None)
    assert first_orphan(journal, LABEL) is None


@pytest.mark.parametrize("owner", [None, "0" * 15, "f" * 15])
def test_orphans_come_oldest_first_from_among_the_living(journal, owner):
    claim(journal, 3)
    for created in (1000.5, 999.25, 10_000.0):
        add(journal, id=str(created), owner=owner, created=created)
    assert take_over(journal) == ["999.25", "1000.5", "10000.0"]


def test_each_swap_of_a_batch_wins_or_loses_by_itself(journal):
    changed, deleted, taken, stale = add_all(journal, [record() for _ in range(4)])
    new, successor = record(), revised(changed, state="accepted")
    swaps = [
        (None, revised(taken)),
        (changed, successor),
        (revised(stale), None),
        (deleted, None),
        (record(), None),
        (None, new),
    ]
    assert journal.swap_all(swaps) == [False, True, False, True, False, True]
    assert set(journal.records()) == {successor, taken, stale, new}


def test_one_look_up_answers_hundreds_of_questions_of_every_kind(journal):
    stored = add_all(journal, [record(label=f"l{n}", job_id=f"job_{n}") for n in range(256)])
    questions = [Orphans(f"l{n}", 1, -math.inf, time.time()) for n in range(300)]
    ids, job_ids = [each.id for each in stored], [f"job_{n}" for n in range(300)]
    assert journal.look_up([*ids, "no such id", ids[0]], [*job_ids, "job_0"], questions) == Found(
        {each.id: each for each in stored},
        {each.job_id: [each] for each in stored},
        {question: [each] for question, each in zip(questions, stored, strict=False)},
    )


def test_orphans_are_the_oldest_few_of_each_owner_that_is_gone(journal):
    for owner in (None, STRANGER, journal.owner()):
        add_all(journal, [record(id=f"{owner} {n}", owner=owner, created=n) for n in (3, 1, 2)])
    two, many = Orphans(LABEL, 2, 0, 0), Orphans(LABEL, 9, 0, 0)
    found = journal.look_up([], [], [two, many]).orphans
    assert {each.id for each in found[two]} == {
        f"{owner} {n}" for owner in (None, STRANGER) for n in (1, 2)
    }
    assert [each.created for each in found[many]] == [1, 1, 2, 2, 3, 3]


def test_what_is_too_old_or_expired_is_passed_over_and_kept(journal):
    now = time.time()
    too_old = [record(created=n, updated=now - 100) for n in range(150)]
    expiring = [record(created=n, expires=now + 60) for n in range(150)]
    wanted = record(updated=now - 10, expires=math.inf)
    add_all(journal, [*too_old, *expiring, wanted, record(created=now + 1)])
    assert orphans(journal, since=now - 10, now=now + 60) == [wanted]
    assert len(journal.records()) == 302


def test_only_the_living_among_many_owners_are_named(journal):
    assert journal.living([STRANGER, journal.owner(), "no name of ours"]) == {journal.owner()}


def test_every_record_is_listed_once(journal):
    stored = add_all(journal, [record() for _ in range(2100)])
    assert sorted(each.id for each in journal.records()) == sorted(each.id for each in stored)


def test_expired_records_go_and_the_rest_stay(journal):
    kept = add(journal, label=None, expires=math.inf)
    for _ in range(10):
        add(journal, job_id="job_1", expires=time.time() + 0.01)

    def only_the_kept_one_is_left():
        write_and_delete(journal)
        return list(journal.records()) == [kept]

    assert eventually(only_the_kept_one_is_left)
    assert first_orphan(journal, LABEL) is find(journal, "job_1") is None


def test_purging_keeps_up_with_full_batches(journal):
    for _ in range(8):
        now = time.time()
        add_all(journal, [record(state="closed", updated=now, expires=now) for _ in range(256)])
        time.sleep(0.002)  # Redis's clock counts milliseconds
    assert len(journal.records()) <= 256


def test_a_record_that_is_born_expired_is_accepted(journal):
    assert swap(journal, None, record(expires=0.0))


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
