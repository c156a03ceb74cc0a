"""A handful of real kills on each journal."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from . import kills as real

KILLS = 15


def soak(kills, journal, **options):
    """In a process of its own, since it forks, and this one has threads."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(real.soak, kills, journal, **options).result()


@pytest.mark.slow
def test_kills_on_sqlite_buy_no_job_twice(journal_path):
    report = soak(KILLS, journal_path)

    assert (report.landed.total(), report.faults) == (KILLS, [])


@pytest.mark.slow
@pytest.mark.parametrize("server", ["empty_redis", "empty_postgres"])
def test_kills_on_a_server_buy_no_job_twice(server, request):
    report = soak(KILLS, request.getfixturevalue(server).url)

    assert (report.landed.total(), report.faults) == (KILLS, [])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("protection", "fault"), [("resume", "did not end with it"), ("replay+step", "changed image")]
)
def test_a_journal_that_dies_with_its_process_is_caught(protection, fault):
    assert fault in str(soak(KILLS, "memory", protections=[protection]).faults)
