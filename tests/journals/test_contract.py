"""What every journal must do."""

import math
import time
from concurrent.futures import ThreadPoolExecutor
from typing import get_args

import pytest

from sume_transport.journals import BatchJournal, Found, Orphans, State
from sume_transport.journals._open import adapted, open_journal
from sume_transport.journals._store import AliasRecord, JobRecord, UploadRecord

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
    write_in_passing,
)
from .own_store import OwnStore
from .workers import write_in_background


@pytest.fixture(params=["memory", "sqlite", "redis", "postgres", "a user's own"])
def journal(request, tmp_path):
    if request.param in ("redis", "postgres"):
        return open_journal(request.getfixturevalue(f"empty_{request.param}").url)
    places = {"memory": "memory", "sqlite": tmp_path / "journal", "a user's own": OwnStore()}
    return adapted(open_journal(places[request.param]))


def test_a_new_journal_is_empty(journal):
    assert isinstance(journal, BatchJournal)
    assert journal.look_up(["id"], ["job_1"], [Orphans(LABEL, 1, 0, 0)]) == Found({}, {}, {})
    assert journal.look_up([], [], []) == Found({}, {}, {})
    assert journal.swap_all([]) == []
    assert journal.living([]) == set()
    assert get(journal, "id") is find(journal, "job_1") is first_orphan(journal, LABEL) is None
    assert journal.records() == journal.named("a") == journal.unfinished() == []


@pytest.mark.parametrize("text", ["plain", "a|b|c", "naïve 注文 🎬", "*?[%d'\"\\\n"])
def test_a_record_comes_back_whole_by_every_route(journal, text):
    stored = add(journal, id=text, label=text, job_id=text, name=text, generation=3)
    assert get(journal, text) == find(journal, text) == first_orphan(journal, text) == stored
    assert journal.records() == journal.named(text) == journal.unfinished() == [stored]


@pytest.mark.parametrize("revision", ["", "r1"])
def test_an_id_is_added_once(journal, revision):
    first = add(journal, revision=revision)
    assert not swap(journal, None, first)
    assert not swap(journal, None, revised(first))
    assert get(journal, first.id) == first


def test_a_stale_revision_replaces_nothing(journal):
    first = add(journal)
    second = revised(first, state="unanswered")
    assert swap(journal, first, second)
    assert not swap(journal, first, revised(first))
    assert get(journal, first.id) == second


def test_a_record_that_is_gone_is_not_brought_back(journal):
    gone = record()
    assert not swap(journal, gone, revised(gone))
    assert get(journal, gone.id) is None


def test_every_kind_of_record_comes_back_whole(journal):
    times = {"created": 1.5, "updated": time.time(), "expires": math.inf, "revision": "r1"}
    job = JobRecord(id="j", job="job_1", name="a", cost="0.99", files=("ü.png",), **times)
    upload = UploadRecord(id="u", sha256="0" * 64, **times)
    alias = AliasRecord(id="a", target="k", **times)
    add_all(journal, [job, upload, alias])
    assert journal.look_up(["j", "u", "a"], [], []).by_id == {"j": job, "u": upload, "a": alias}
    assert (journal.named("a"), journal.unfinished()) == ([job], [])


@pytest.mark.parametrize("name", ["order", "注文 %_*\\", "nul\0 \ud800", "long" * 2000], ids=len)
def test_a_name_lists_its_own_records_and_those_beneath_it(journal, name):
    inside = [name, f"{name}/", f"{name}/step", f"{name}/step/take 1", f"{name}/🎬"]
    outside = [None, name[:-1], f"{name}-2", f"{name}.", f"{name}0", f"{name}s/step", f"x/{name}"]
    add_all(journal, [record(name=each) for each in inside + outside])
    assert sorted(each.name for each in journal.named(name)) == inside
    assert sorted(each.name for each in journal.named(f"{name}/step")) == inside[2:4]


def test_the_unfinished_are_listed_until_they_finish(journal):
    stored = add_all(journal, [record(state=state) for state in get_args(State)])
    unfinished = {each for each in stored if each.state not in ("closed", "refused", "unused")}
    assert set(journal.unfinished()) == unfinished
    assert all(journal.swap_all([(each, revised(each, state="closed")) for each in unfinished]))
    assert journal.unfinished() == []


def test_listings_beside_writes_show_each_record_once(journal):
    stored = add_all(journal, [record(name="a") for _ in range(600)])
    ids = sorted(each.id for each in stored)

    def rewrite():
        for each in stored[:100]:
            assert swap(journal, each, revised(each))

    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(rewrite)
        for listing in (journal.records, journal.unfinished, lambda: journal.named("a")):
            assert sorted(each.id for each in listing()) == ids
        writing.result()


def test_lookups_follow_a_change(journal):
    old = add(journal, job_id="job_1")
    new = revised(old, job_id="job_2", label="another")
    assert swap(journal, old, new)
    assert find(journal, "job_1") is first_orphan(journal, LABEL) is None
    assert find(journal, "job_2") == first_orphan(journal, "another") == new


def test_a_job_is_found_until_its_last_record_lets_go(journal):
    both = {add(journal, job_id="job_1"), add(journal, job_id="job_1")}
    found = set()
    while stored := find(journal, "job_1"):
        found.add(stored)
        swap(journal, stored, revised(stored, job_id=None))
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
    changed, taken, stale = add_all(journal, [record() for _ in range(3)])
    new, gone, successor = record(), record(), revised(changed, state="accepted")
    swaps = [
        (None, revised(taken)),
        (changed, successor),
        (revised(stale), revised(stale)),
        (gone, revised(gone)),
        (None, new),
    ]
    assert journal.swap_all(swaps) == [False, True, False, False, True]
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
        write_in_passing(journal)
        return [each for each in journal.records() if each.expires] == [kept]

    assert eventually(only_the_kept_one_is_left)
    assert first_orphan(journal, LABEL) is find(journal, "job_1") is None


def test_purging_keeps_up_with_full_batches(journal):
    for _ in range(8):
        now = time.time()
        add_all(journal, [record(state="closed", updated=now, expires=now) for _ in range(256)])
        time.sleep(0.002)  # Redis's clock counts milliseconds
    assert len(journal.records()) <= 2 * 256


def test_a_record_that_is_born_expired_is_accepted(journal):
    assert swap(journal, None, record(expires=0.0))


def test_a_forked_child_is_another_owner_and_robs_nobody(place, start_worker):
    parent = start_worker(place)
    parent.do(claim, 2)
    parents_name = parent.do(name)
    parent.do(write_in_background, write_in_passing)

    child = parent.fork()

    assert child.do(name) != parents_name == parent.do(name)
    assert child.do(sees_alive, parents_name)
    assert child.do(take_over) == []
    assert len(child.do(claim, 1)) == 1
