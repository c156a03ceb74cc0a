"""The metrics agree with the sandbox's ledger, and their series are bounded."""

import math
import sqlite3
import threading
from contextlib import closing, suppress

import pytest

import sume_transport
from sume_transport._telemetry import MOST_MODELS
from sume_transport.journals._sqlite import MemoryJournal
from sume_transport.testing import Sandbox, faults, isolated

from ..support import FOX, PATIENCE, http, job_id, lose_a_submit, readings, skip, until

KLING = {**FOX, "model": "kling-4"}
VEO = {**FOX, "model": "veo-4"}


@pytest.fixture
def portal():
    """Sync alone will do, since async calls count through the same code."""


def test_retries_waits_takeovers_and_failures(sandbox, caller, series):
    sandbox.fail_next("made up by the server")
    sandbox.play(faults.error("rate_limited", retry_after=7), faults.drop_reply())
    with pytest.raises(http.TransportError):
        caller.submit(max_attempts=2)
    job = job_id(caller.submit(raise_on="never"))
    caller.get(f"/v1/jobs/{job}", extensions={"sume": {"raise_on": "never"}})

    def counts(name):
        return [(dict(point.attributes), point.value) for point in series.points(name).values()]

    assert counts("sume.retries") == [({"sume.retry.reason": "rate_limited"}, 1)]
    assert counts("sume.wait.time") == [
        ({"sume.wait.reason": "rate_limited"}, pytest.approx(7, abs=1))
    ]
    assert counts("sume.takeovers") == [({"sume.state": "unanswered"}, 1)]
    assert counts("sume.job.failures") == [
        ({"sume.error.category": "other", "sume.error.action": "support"}, 1)
    ]
    requests = series.points("http.client.request.duration").values()
    assert sum(point.count for point in requests) == len(sandbox.requests)


def test_an_sdk_that_is_set_up_after_enable_gets_what_follows(sandbox, scripts):
    done = scripts.run("""
        from opentelemetry import metrics
        from tests.telemetry.conftest import Series

        client.post(VIDEO, json=FOX)
        series = Series()
        metrics.set_meter_provider(series.provider)
        client.post(VIDEO, json={**FOX, "model": "kling-4"})
        print(series["sume.submits"])
    """)
    assert (done.stdout, sandbox.charges) == ("{'kling-4 bought none': 1}\n", 2)


# Jobs


def test_jobs_and_cost_are_counted_by_model(sandbox, caller, series):
    sandbox.job_seconds, sandbox.prices = 30, {"veo-4": 2.5}
    caller.run(json=KLING)
    caller.run(json=VEO)
    caller.run("/v1/models/veo-4/runs", json={"input": FOX})
    sandbox.fail_next("validation")
    with pytest.raises(sume_transport.JobFailed):
        caller.run(json=KLING)
    caller.post(f"/v1/jobs/{job_id(caller.submit(json=VEO))}/cancel")

    assert series["sume.jobs"] == {
        "kling-4 completed none": 1,
        "kling-4 failed validation": 1,
        "veo-4 completed none": 2,
        "veo-4 canceled none": 1,
    }
    assert series["sume.cost"] == {"kling-4": 0.99, "veo-4": 5}
    assert float(sandbox.spent_usd) == 5.99


def test_a_result_that_comes_with_no_job_counts_as_a_completed_one(sandbox, caller, series):
    """Or the failures of a model that answers at once would be all of its jobs."""
    assert caller.run("/v1/images", json=KLING).id is None
    caller.post("/v1/images", json=KLING)
    assert (series["sume.jobs"], sandbox.charges) == ({"kling-4 completed none": 2}, 2)


@readings(status_has_job=(False, True))
@pytest.mark.parametrize("first", ["webhook", "status", "list", "wait"])
def test_a_jobs_end_counts_once_however_it_is_seen(
    sandbox, caller, deliver, series, journal_path, first
):
    sandbox.job_seconds = 300
    sandbox.fail_next("queue")
    job = job_id(caller.submit(json=KLING))
    skip(301)
    assert sandbox.ledger[0].status == "failed"
    ways = {
        "webhook": lambda: deliver(job),
        "status": lambda: caller.get(f"/v1/jobs/{job}/status"),
        "list": lambda: caller.get("/v1/jobs"),
        "wait": lambda: caller.wait(job),
    }
    for see in (ways[first], *ways.values()):
        with isolated(journal_path), suppress(sume_transport.JobFailed):  # as another process
            see()

    assert series["sume.jobs"] == {"kling-4 failed queue": 1}
    durations = series.points("sume.job.duration")
    assert {labels: (point.count, round(point.sum)) for labels, point in durations.items()} == {
        "kling-4 queued": (1, 100),
        "kling-4 running": (1, 200),
    }
    assert durations["kling-4 queued"].explicit_bounds[-1] == 3600


def test_a_job_from_another_journal_is_left_to_that_one(sandbox, caller, series):
    sandbox.job_seconds = math.inf
    job = job_id(caller.submit(json=KLING))
    sandbox.finish()
    with isolated():
        caller.wait(job)
    assert series["sume.jobs"] == series["sume.cost"] == {}
    caller.wait(job)
    assert series["sume.jobs"] == {"kling-4 completed none": 1}


# Submits


def test_each_submit_has_one_outcome(sandbox, caller, series):
    sandbox.play(faults.drop_reply())
    caller.submit(json=KLING, operation="order-1")  # in two attempts
    caller.submit(json=KLING, operation="order-1")
    lose_a_submit(sandbox, caller, json=VEO)
    caller.submit(json=VEO)
    sandbox.balance_usd = 0
    caller.submit(json=VEO, raise_on="never")

    assert series["sume.submits"] == {
        "kling-4 bought none": 1,
        "kling-4 replayed none": 1,
        "veo-4 unanswered none": 1,
        "veo-4 replayed none": 1,
        "veo-4 refused top_up": 1,
    }
    assert sandbox.charges == 2


def test_a_runs_cap_is_no_empty_balance_and_a_dry_run_is_no_submit(sandbox, caller, series):
    with sume_transport.replay("film", dry_run=True):
        caller.run(json=KLING)
    with pytest.raises(sume_transport.BudgetExceeded), sume_transport.replay("film", max_usd=0.5):
        caller.run(json=KLING)
    assert (series["sume.submits"], sandbox.charges) == ({"kling-4 refused none": 1}, 0)


# Bounds


@pytest.mark.parametrize(
    "model", ["a fox in the snow", "x" * 101, Sandbox.API_KEY, "https://cdn.example/a", "a\nb"]
)
def test_text_that_is_no_models_name_is_never_exported(caller, series, spans, model):
    caller.run(json={**FOX, "model": model})
    assert series["sume.submits"] == {"other bought none": 1}
    assert series["sume.jobs"] == {"other completed none": 1}
    run = spans.get_finished_spans()[-1]
    assert [name for name in run.attributes if name.endswith("model")] == []


def test_made_up_models_leave_room_for_real_ones(sandbox, connect, series):
    caller = connect(meter_provider=series.provider, raise_on="never")
    for number in range(MOST_MODELS):
        sandbox.play(faults.error("model_not_found"))
        caller.submit(json={**FOX, "model": f"made-up-{number}"})
    for number in range(MOST_MODELS):
        caller.submit(json={**FOX, "model": f"real-{number}"})

    submits = series["sume.submits"]
    assert submits["real-0 bought none"] == 1
    assert len({labels.split()[0] for labels in submits} - {"other"}) == MOST_MODELS
    assert sum(submits.values()) == 2 * MOST_MODELS


# The journal


class Unreliable(MemoryJournal):
    def __init__(self):
        super().__init__()
        self.broken = False
        self.answering = threading.Event()
        self.answering.set()

    def look_up(self, *questions):
        self.answering.wait(PATIENCE)
        if self.broken:
            raise OSError("the disk is full")
        return super().look_up(*questions)


def test_journal_trouble_is_counted_once_a_call_and_only_while_it_lasts(
    sandbox, connect_in_real_time, providers, series
):
    sandbox.job_seconds, journal = math.inf, Unreliable()
    caller = connect_in_real_time(journal=journal, **providers)
    first, second = job_id(caller.submit(json=KLING)), job_id(caller.submit(json=KLING))
    sandbox.finish()

    journal.broken = True
    with pytest.raises(sume_transport.JournalError):
        caller.submit(json=KLING)
    assert caller.get(f"/v1/jobs/{first}").is_success
    until(lambda: series["sume.journal.errors"] == {"unavailable": 2})

    journal.broken = False
    caller.get(f"/v1/jobs/{second}")
    assert sume_transport.pending(journal) == []
    assert series["sume.journal.errors"] == {"unavailable": 2}
    assert series["sume.jobs"] == {"kling-4 completed none": 2}
    assert (series["sume.submits"]["kling-4 refused none"], sandbox.charges) == (1, 2)


def test_a_journal_that_hangs_is_a_timeout(
    sandbox, connect_in_real_time, providers, series, monkeypatch
):
    monkeypatch.setattr("sume_transport._keys.ledger.LAST_CHANCE", 0.05)
    journal = Unreliable()
    journal.answering.clear()
    with pytest.raises(sume_transport.JournalError):
        connect_in_real_time(journal=journal, max_wait=0, **providers).submit()
    journal.answering.set()
    assert (series["sume.journal.errors"], sandbox.charges) == ({"timeout": 1}, 0)


def test_a_corrupt_record_is_damage(sandbox, caller, series, journal_path):
    caller.submit(operation="order-1")
    with closing(sqlite3.connect(journal_path)) as database, database:
        database.execute("UPDATE sume_journal SET record = '{'")
    with pytest.raises(sume_transport.JournalError):
        caller.submit(operation="order-1")
    assert (series["sume.journal.errors"], sandbox.charges) == ({"damaged": 1}, 1)
