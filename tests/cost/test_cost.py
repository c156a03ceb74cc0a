"""`sume.cost` and `sume.cost.usd`, against the sandbox's ledger."""

import math
import random
import runpy
from contextlib import ExitStack, suppress
from decimal import Decimal

import pytest

import sume_transport
from sume_transport.journals._sqlite import MemoryJournal
from sume_transport.testing import Readings, Sandbox, faults, isolated

from ..meter import costs
from ..support import API, AUTH, BOTH, FOX, ROOT, VIDEO, http, job_id, readings, skip, slow

PRICE = Decimal("0.99")
HOOKED = {**FOX, "webhook_url": "https://example.com/hook"}


@pytest.fixture
def caller(connect, providers):
    return connect(**providers)


def deliver(sandbox, job, meter):
    options = {"secret": sandbox.webhook_secret, "meter_provider": meter.provider}
    return sume_transport.read_webhook(*sandbox.webhook(job), **options)


@pytest.mark.parametrize("first", ["status", "job", "result", "events", "list"])
def test_a_job_is_counted_by_the_read_that_first_sees_it_complete(
    sandbox, caller, meter, spans, first
):
    sandbox.job_seconds = math.inf
    job = job_id(caller.submit())
    paths = {part: f"/v1/jobs/{job}/{part}" for part in ("status", "result", "events")}
    paths |= {"job": f"/v1/jobs/{job}", "list": "/v1/jobs"}
    caller.get(paths[first])
    assert meter.usd == 0

    sandbox.finish()
    for path in (paths[first], *paths.values()):
        caller.get(path)
    caller.wait(job)

    assert meter.usd == sandbox.spent_usd == PRICE
    assert costs(spans) == [(f"sume.{first}", 0.99)]


@readings(status_has_job=BOTH, usage_has_cents=BOTH)
def test_run_pays_once_through_a_lost_reply_a_refund_and_a_replay(sandbox, caller, meter, spans):
    sandbox.job_seconds = 10
    sandbox.play(faults.drop_reply())
    sandbox.fail_next("queue")
    jobs = [caller.run(operation="order-1") for _ in range(2)]

    assert len(sandbox.ledger) == 2 and jobs[1].replayed
    assert meter.usd == sandbox.spent_usd == PRICE
    assert [usd for _, usd in costs(spans)] == [0.99]


def test_a_submit_that_brings_back_its_finished_job_counts_it(sandbox, caller, meter, spans):
    caller.submit(json={**FOX, "mode": "sync"})
    sandbox.play(faults.drop_reply())
    caller.submit()
    assert meter.usd == sandbox.spent_usd == 2 * PRICE
    assert costs(spans) == [("sume.submit", 0.99)] * 2


def test_a_result_with_no_job_is_counted_when_it_is_bought(sandbox, caller, meter):
    sandbox.play(faults.drop_reply())
    for _ in range(2):
        with suppress(http.TransportError):
            caller.run("/v1/images", operation="logo")
    caller.run("/v1/images", operation="logo")
    assert meter.usd == sandbox.spent_usd == PRICE


def test_a_page_of_the_list_counts_our_jobs_and_nobody_elses(sandbox, caller, meter, spans):
    sandbox.job_seconds = math.inf
    theirs = sandbox.client().post(VIDEO, json=FOX).json()["data"]["job"]["id"]
    caller.submit()
    caller.submit()
    sandbox.finish()

    caller.get("/v1/jobs")
    caller.wait(theirs)
    deliver(sandbox, theirs, meter)

    assert meter.usd == sandbox.spent_usd - PRICE == 2 * PRICE
    assert costs(spans) == [("sume.cost", 0.99), ("sume.list", 0.99)]


@pytest.mark.parametrize(("captured", "counted"), [(71, "0.71"), (0, "0")])
@readings(status_has_job=(False,))
def test_what_was_captured_outranks_the_hold(sandbox, caller, meter, captured, counted):
    sandbox.job_seconds = math.inf
    job = job_id(caller.submit())
    sandbox.finish()
    body = sandbox.client().get(f"/v1/jobs/{job}").json()
    body["data"]["job"]["usage_summary"]["captured_usd_cents"] = captured
    sandbox.play(faults.reply(200, body), on="job")
    caller.wait(job)
    assert meter.usd == Decimal(counted)


@readings(replay_has_usage=BOTH)
def test_a_webhook_counts_the_hold_after_a_lost_reply(sandbox, caller, meter):
    sandbox.job_seconds = math.inf
    sandbox.play(faults.drop_reply())
    job = job_id(caller.submit(json=HOOKED))
    sandbox.finish()
    assert [deliver(sandbox, job, meter).usd for _ in range(2)] == [PRICE] * 2
    assert meter.usd == sandbox.spent_usd == PRICE


def test_a_replay_adds_nothing_weeks_later_or_on_another_journal(sandbox, caller, meter):
    for _ in range(3):
        caller.run(operation="order-1")
        skip(20 * 24 * 3600)
    with isolated():
        assert caller.run(operation="order-1").replayed
    assert meter.usd == sandbox.spent_usd == PRICE


def test_polls_leave_the_journal_alone(sandbox, meter):
    class Counting(MemoryJournal):
        look_ups = 0

        def look_up(self, *questions):
            self.look_ups += 1
            return super().look_up(*questions)

    sandbox.job_seconds, journal = math.inf, Counting()
    with isolated(journal), sandbox.client() as client:
        sume_transport.enable(client, meter_provider=meter.provider)
        path = f"/v1/jobs/{job_id(client.post(VIDEO, json=FOX))}/status"
        client.get(path), client.get(path)
        before = journal.look_ups
        for _ in range(20):
            client.get(path)
        assert journal.look_ups == before
    assert meter.usd == 0


@pytest.mark.parametrize("seed", range(8))
def test_the_counter_agrees_with_the_ledger_whatever_happens(seed, journal_path, meter):
    """Each step is a new process on the same journal."""
    chance = random.Random(seed)
    unknowns = ("replay_has_usage", "status_has_job", "list_has_usage", "failed_key_reruns")
    chosen = Readings(**{name: chance.choice(BOTH) for name in unknowns})
    sandbox = Sandbox(job_seconds=math.inf, readings=chosen)
    client = http.Client(transport=sandbox.transport(http), base_url=API, headers=AUTH)
    sume_transport.enable(client, meter_provider=meter.provider, max_attempts=2, raise_on="never")

    def order(number, lost_replies=0):
        sandbox.play(*[faults.drop_reply()] * lost_replies)
        with suppress(http.TransportError), sume_transport.operation(number):
            client.post(VIDEO, json=HOOKED)

    def see(job):
        way = chance.choice(["webhook", "list", "", "/status", "/result"])
        if way == "webhook" and job.ended:
            deliver(sandbox, job.id, meter)
        elif way != "webhook":
            client.get("/v1/jobs" if way == "list" else f"/v1/jobs/{job.id}{way}")

    for _ in range(60):
        with isolated(journal_path):
            step = chance.choice(["order", "order", "fail", "finish", "see", "see"])
            if step == "order" or not sandbox.ledger:
                order(chance.randrange(6), lost_replies=chance.randrange(3))
            elif step == "fail":
                sandbox.fail_next(chance.choice(["queue", "validation"]))
            elif step == "finish":
                sandbox.finish(chance.choice(sandbox.ledger).id)
            else:
                see(chance.choice(sandbox.ledger))
            assert meter.usd <= sandbox.spent_usd
    with isolated(journal_path):
        for number in [*range(6)] * 4:  # enough to use up the lost replies that are left
            order(number)
        sandbox.finish()
        for job in sandbox.ledger:
            deliver(sandbox, job.id, meter)
    assert meter.usd == sandbox.spent_usd > 0


@pytest.mark.parametrize("store", ["sqlite", slow("redis")])
def test_processes_that_see_the_same_jobs_at_once_count_each_once(request, sandbox, scripts, store):
    if store == "redis":
        scripts.environment["SUME_TRANSPORT_JOURNAL"] = request.getfixturevalue("empty_redis").url
    sandbox.job_seconds = math.inf
    scripts.run("[client.post(VIDEO, json=FOX) for _ in range(30)]")
    sandbox.finish()
    reader = """
        from tests.meter import Meter
        meter = Meter()
        sume_transport.enable(client, meter_provider=meter.provider)
        print("ready", flush=True)
        input()
        for job in sys.argv[1:]:
            client.get(f"/v1/jobs/{job}/status")
        print(meter.usd)
        """
    reader = f"\n        sys.path.insert(0, {str(ROOT)!r}){reader}"
    jobs = [job.id for job in sandbox.ledger]
    with ExitStack() as stack:
        readers = [stack.enter_context(scripts.started(reader, *jobs)) for _ in range(2)]
        assert [each.stdout.readline() for each in readers] == ["ready\n"] * 2
        for each in readers:
            print(file=each.stdin, flush=True)
        counted = sum(Decimal(each.stdout.readline()) for each in readers)
    assert counted == sandbox.spent_usd == 30 * PRICE


def test_the_example_sums_the_spend_of_each_tenant(sandbox, skipping, capsys):
    example = runpy.run_path(ROOT / "examples/spend_by_tenant.py")
    sandbox.job_seconds = 10
    with sandbox.client() as client:
        example["main"](client)
    assert capsys.readouterr().out == "{'acme': 1.98, 'zenith': 0.99}\n"
    assert sandbox.spent_usd == 3 * PRICE
