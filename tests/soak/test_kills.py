"""A handful of real kills on each journal."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from . import kills as real

KILLS = 15


def soak(kills, journal, **options):
    """In a process of its own, since it forks, and this one has threads."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(real.soak, kills, journal, **options).result()


def test_kills_on_sqlite_buy_no_job_twice(journal_path):
    report = soak(KILLS, journal_path)

    assert (report.landed.total(), report.faults) == (KILLS, [])


def test_kills_on_redis_buy_no_job_twice(empty_redis):
    report = soak(KILLS, empty_redis.url)

    assert (report.landed.total(), report.faults) == (KILLS, [])


def test_kills_on_postgres_buy_no_job_twice(empty_postgres):
    report = soak(KILLS, empty_postgres.url)

    assert (report.landed.total(), report.faults) == (KILLS, [])


def test_a_journal_that_dies_with_its_process_is_caught():
    assert soak(KILLS, "memory", protections=["resume"]).faults
