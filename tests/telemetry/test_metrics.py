"""The metrics agree with the sandbox's ledger, and their series are bounded."""

import math
import sqlite3
from contextlib import closing, suppress

import pytest

import sume_transport
from sume_transport._telemetry import MOST_MODELS
from sume_transport.testing import Sandbox, faults, isolated

from ..support import FOX, http, job_id, lose_a_submit, readings, skip, until
from ..unreliable import Unreliable

KLING = {**FOX, "model": "kling-4"}
VEO = {**FOX, "model": "veo-4"}


@pytest.fixture
def portal():
    """Sync alone will do, since async calls count through the same code."""


def test_retries_waits_takeovers_and_failures(sandbox, caller, meter):
    sandbox.fail_next("made up by the server")
    sandbox.play(faults.error("rate_limited", retry_after=7), faults.drop_reply())
    with pytest.raises(http.TransportError):
        caller.submit(max_attempts=2)
    job = job_id(caller.submit(raise_on="never"))
    caller.get(f"/v1/jobs/{job}", extensions={"sume": {"raise_on": "never"}})

    def counts(name):
        return [(dict(point.attributes), point.value) for point in meter.points(name).values()]

    assert counts("sume.retries") == [({"sume.retry.reason": "rate_limited"}, 1)]
    assert counts("sume.wait.time") == [
        ({"sume.wait.reason": "rate_limited"}, pytest.approx(7, abs=1))
    ]
    assert counts("sume.takeovers") == [({"sume.state": "unanswered"}, 1)]
    assert counts("sume.job.failures") == [
        ({"sume.error.category": "other", "sume.error.action": "support"}, 1)
    ]
    requests = meter.points("http.client.request.duration").values()
    assert sum(point.count for point in requests) == len(sandbox.requests)


def test_an_sdk_that_is_set_up_after_enable_gets_what_follows(sandbox, scripts):
    done = scripts.run("""
        from opentelemetry import metrics
        from tests.meter import Meter

        client.post(VIDEO, json=FOX)
        meter = Meter()
        metrics.set_meter_provider(meter.provider)
        client.post(VIDEO, json={**FOX, "model": "kling-4"})
        print(meter["sume.submits"])
    """)
    assert (done.stdout, sandbox.charges) == ("{'kling-4 bought none': 1}\n", 2)


# Jobs


def test_jobs_and_cost_are_counted_by_model(sandbox, caller, meter):
    sandbox.job_seconds, sandbox.prices = 30, {"veo-4": 2.5}
    caller.run(json=KLING)
    caller.run(json=VEO)
    caller.run("/v1/models/veo-4/runs", json={"input": FOX})
    sandbox.fail_next("validation")
    with pytest.raises(sume_transport.JobFailed):
        caller.run(json=KLING)
    caller.post(f"/v1/jobs/{job_id(caller.submit(json=VEO))}/cancel")

    assert meter["sume.jobs"] == {
        "kling-4 completed none": 1,
        "kling-4 failed validation": 1,
        "veo-4 completed none": 2,
        "veo-4 canceled none": 1,
    }
    assert meter["sume.cost"] == {"kling-4": 0.99, "veo-4": 5}
    assert float(sandbox.spent_usd) == 5.99


def test_a_result_that_comes_with_no_job_counts_as_a_completed_one(sandbox, caller, meter):
    """Or the failures of a model that answers at once would be all of its jobs."""
    assert caller.run("/v1/images", json=KLING).id is None
    caller.post("/v1/images", json=KLING)
    assert (meter["sume.jobs"], sandbox.charges) == ({"kling-4 completed none": 2}, 2)


@readings(status_has_job=(False, True))
@pytest.mark.parametrize("first", ["webhook", "status", "list", "wait"])
def test_a_jobs_end_counts_once_however_it_is_seen(
    sandbox, caller, deliver, meter, journal_path, first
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

    assert meter["sume.jobs"] == {"kling-4 failed queue": 1}
    durations = meter.points("sume.job.duration")
    assert {labels: (point.count, round(point.sum)) for labels, point in durations.items()} == {
        "kling-4 queued": (1, 100),
        "kling-4 running": (1, 200),
    }
    assert durations["kling-4 queued"].explicit_bounds[-1] == 3600


def test_a_job_from_another_journal_is_left_to_that_one(sandbox, caller, meter):
    sandbox.job_seconds = math.inf
    job = job_id(caller.submit(json=KLING))
    sandbox.finish()
    with isolated():
        caller.wait(job)
    assert meter["sume.jobs"] == meter["sume.cost"] == {}
    caller.wait(job)
    assert meter["sume.jobs"] == {"kling-4 completed none": 1}


# Submits


def test_each_submit_has_one_outcome(sandbox, caller, meter):
    sandbox.play(faults.drop_reply())
    caller.submit(json=KLING, operation="order-1")  # in two attempts
    caller.submit(json=KLING, operation="order-1")
    lose_a_submit(sandbox, caller, json=VEO)
    caller.submit(json=VEO)
    sandbox.balance_usd = 0
    caller.submit(json=VEO, raise_on="never")

    assert meter["sume.submits"] == {
        "kling-4 bought none": 1,
        "kling-4 replayed none": 1,
        "veo-4 unanswered none": 1,
        "veo-4 replayed none": 1,
        "veo-4 refused top_up": 1,
    }
    assert sandbox.charges == 2


def test_a_runs_cap_is_no_empty_balance_and_a_dry_run_is_no_submit(sandbox, caller, meter):
    with sume_transport.replay("film", dry_run=True):
        caller.run(json=KLING)
    with pytest.raises(sume_transport.BudgetExceeded), sume_transport.replay("film", max_usd=0.5):
        caller.run(json=KLING)
    assert (meter["sume.submits"], sandbox.charges) == ({"kling-4 refused none": 1}, 0)


# Bounds


@pytest.mark.parametrize(
    "model", ["a fox in the snow", "x" * 101, Sandbox.API_KEY, "https://cdn.example/a", "a\nb"]
)
def test_text_that_is_no_models_name_is_never_exported(caller, meter, spans, model):
    caller.run(json={**FOX, "model": model})
    assert meter["sume.submits"] == {"other bought none": 1}
    assert meter["sume.jobs"] == {"other completed none": 1}
    run = spans.get_finished_spans()[-1]
    assert [name for name in run.attributes if name.endswith("model")] == []


def test_made_up_models_leave_room_for_real_ones(sandbox, connect, meter):
    caller = connect(meter_provider=meter.provider, raise_on="never")
    for number in range(MOST_MODELS):
        sandbox.play(faults.error("model_not_found"))
        caller.submit(json={**FOX, "model": f"made-up-{number}"})
    for number in range(MOST_MODELS):
        caller.submit(json={**FOX, "model": f"real-{number}"})

    submits = meter["sume.submits"]
    assert submits["real-0 bought none"] == 1
    assert len({labels.split()[0] for labels in submits} - {"other"}) == MOST_MODELS
    assert sum(submits.values()) == 2 * MOST_MODELS


# The journal


def test_journal_trouble_is_counted_once_a_call_and_only_while_it_lasts(
    sandbox, connect_in_real_time, providers, meter
):
    sandbox.job_seconds, journal = math.inf, Unreliable(OSError("the disk is full"))
    caller = connect_in_real_time(journal=journal, **providers)
    first, second = job_id(caller.submit(json=KLING)), job_id(caller.submit(json=KLING))
    sandbox.finish()

    journal.broken = True
    with pytest.raises(sume_transport.JournalError):
        caller.submit(json=KLING)
    assert caller.get(f"/v1/jobs/{first}").is_success
    until(lambda: meter["sume.journal.errors"] == {"unavailable": 2})

    journal.broken = False
    caller.get(f"/v1/jobs/{second}")
    assert sume_transport.pending(journal) == []
    assert meter["sume.journal.errors"] == {"unavailable": 2}
    assert meter["sume.jobs"] == {"kling-4 completed none": 2}
    assert (meter["sume.submits"]["kling-4 refused none"], sandbox.charges) == (1, 2)


def test_a_journal_that_hangs_is_a_timeout(
    sandbox, connect_in_real_time, providers, meter, monkeypatch
):
    monkeypatch.setattr("sume_transport._keys.ledger.LAST_CHANCE", 0.05)
    journal = Unreliable()
    journal.answering.clear()
    with pytest.raises(sume_transport.JournalError):
        connect_in_real_time(journal=journal, max_wait=0, **providers).submit()
    journal.answering.set()
    assert (meter["sume.journal.errors"], sandbox.charges) == ({"timeout": 1}, 0)


def test_a_corrupt_record_is_damage(sandbox, caller, meter, journal_path):
    caller.submit(operation="order-1")
    with closing(sqlite3.connect(journal_path)) as database, database:
        database.execute("UPDATE sume_journal SET record = '{'")
    with pytest.raises(sume_transport.JournalError):
        caller.submit(operation="order-1")
    assert (meter["sume.journal.errors"], sandbox.charges) == ({"damaged": 1}, 1)
