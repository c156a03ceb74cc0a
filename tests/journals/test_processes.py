"""The journals that processes share."""

import signal
from itertools import chain

import pytest

from .actions import (
    claim,
    name,
    sees_alive,
    submit_from_threads,
    take_over,
)
from .workers import at_once

pytestmark = pytest.mark.parametrize("place", ["sqlite", "redis", "postgres"], indirect=True)


def ids(records):
    return sorted(record.id for record in records)


def test_a_killed_workers_records_are_taken_once_each(place, start_worker):
    victim, *racers = (start_worker(place) for _ in range(4))
    left_open = victim.do(claim, 5)
    assert at_once(racers, take_over) == [[], [], []]

    victim.kill()

    assert sorted(chain(*at_once(racers, take_over))) == ids(left_open)


def test_a_suspended_worker_is_not_robbed(place, journal, start_worker):
    worker = start_worker(place)
    worker.do(claim)
    worker.send_signal(signal.SIGSTOP)
    assert take_over(journal) == []


def test_a_child_that_comes_and_goes_leaves_its_parent_alive(place, journal, start_worker):
    parent = start_worker(place)
    before = parent.do(claim)
    childs = parent.fork().do(claim)
    assert take_over(journal) == []

    parent.end_child()

    assert take_over(journal) == ids(childs)
    after = parent.do(claim)
    assert ids(journal.records()) == ids(before + childs + after)
    assert take_over(journal) == []


@pytest.mark.parametrize("childs_claims", [0, 1])
def test_a_parents_death_is_seen_while_its_child_lives(place, journal, start_worker, childs_claims):
    parent = start_worker(place)
    parents = parent.do(claim, 2)
    child = parent.fork()
    child.do(claim, childs_claims)

    parent.kill()

    assert sorted(take_over(journal)) == ids(parents)
    assert sees_alive(journal, child.do(name))
    assert not child.do(sees_alive, parents[0].owner)


def test_four_processes_of_sixteen_threads_lose_no_record(place, journal, start_worker):
    workers = [start_worker(place) for _ in range(4)]
    written = set(chain(*at_once(workers, submit_from_threads, 16, 3)))
    assert len(written) == 4 * 16 * 3
    assert set(journal.records()) == written
