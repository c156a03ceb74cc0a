"""A handful of real kills on each journal."""

from .soak import soak

KILLS = 12


def test_kills_on_sqlite_buy_no_job_twice(journal_path):
    report = soak(KILLS, journal_path)

    assert (report.landed.total(), report.faults) == (KILLS, [])


def test_kills_on_redis_buy_no_job_twice(empty_redis):
    report = soak(KILLS, empty_redis.url)

    assert (report.landed.total(), report.faults) == (KILLS, [])


def test_a_journal_that_dies_with_its_process_is_caught():
    assert soak(KILLS, "memory").faults
