"""What batching adds for a store of the seven methods. The contract's tests run on one too."""

import time

import pytest

from sume_transport.journals import CorruptRecord, Orphans, Record
from sume_transport.journals._open import adapted

from .actions import LABEL, add, orphans, record, revised
from .own_store import OwnStore


@pytest.fixture
def store():
    return OwnStore()


@pytest.fixture
def journal(store):
    return adapted(store)


def test_the_usual_questions_need_no_scan(store, journal):
    stored = add(journal)
    assert orphans(journal) == [stored]
    assert orphans(journal, "another", limit=5) == []
    assert store.scans == 0


def test_one_scan_serves_every_question_that_needs_it(store, journal):
    too_old, recent = add(journal, updated=time.time() - 100), add(journal)
    several, only_recent = Orphans(LABEL, 5, 0, 0), Orphans(LABEL, 1, time.time() - 10, 0)
    found = journal.look_up([], [], [several, only_recent])
    assert found.orphans == {several: [too_old, recent], only_recent: [recent]}
    assert store.scans == 1


def test_a_corrupt_record_spoils_only_its_own_answers(store, journal, monkeypatch):
    def corrupt_for(bad, method):
        return lambda argument: Record.from_json("{") if argument == bad else method(argument)

    good = add(journal, job_id="job_1")
    for name, bad in {"get": "bad", "find": "job_2", "orphan": LABEL}.items():
        monkeypatch.setattr(store, name, corrupt_for(bad, getattr(store, name)))

    found = journal.look_up(["bad", good.id], ["job_2", "job_1"], [])
    assert isinstance(found.by_id["bad"], CorruptRecord)
    assert (found.by_id[good.id], found.by_job) == (good, {"job_1": [good]})
    assert orphans(journal) == [good]
    assert journal.swap_all([(None, record(id="bad")), (good, revised(good))]) == [False, True]
