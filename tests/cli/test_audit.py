"""`sume-transport audit`, against the sandbox's ledger."""

import json
import math
import sys
import time
import tracemalloc
from contextlib import closing
from datetime import UTC, datetime

import pytest

import sume_transport
from sume_transport._cli import main
from sume_transport._cli.audit import Tally
from sume_transport._sume.replies import JobView
from sume_transport.journals._open import open_journal
from sume_transport.testing import Sandbox, faults

from ..steps import film
from ..support import AUTH, BOTH, FOX, ROOT, VIDEO, http, now, readings, skip

DAY = 24 * 3600


@pytest.fixture
def audit(capsys, monkeypatch, url, skipping_clock):
    monkeypatch.setenv("SUME_API_BASE_URL", url)
    monkeypatch.setenv("SUME_API_KEY", Sandbox.API_KEY)

    def run(*arguments, exit_code=0):
        assert main(["audit", *map(str, arguments)]) == exit_code
        out, error = capsys.readouterr()
        assert not (exit_code and out)
        return json.loads(out) if "--json" in arguments and not exit_code else out + error

    return run


@pytest.fixture
def buy(sandbox, audit):
    """As a program that has never used this library does."""
    client = sandbox.client()

    def buy(body=FOX, key=None):
        client.post(VIDEO, json=body, headers={"idempotency-key": key} if key else {})
        return sandbox.ledger[-1].id

    return buy


def grouped(found):
    return [[job["job_id"] for job in group["jobs"]] for group in found["groups"]]


@readings(list_has_usage=BOTH)
def test_it_totals_the_account_and_finds_what_was_bought_twice(sandbox, buy, audit, journal_path):
    sandbox.fail_next("queue")
    buy()  # refunded, so the next is no second purchase
    foxes = [buy(key="first"), buy(dict(reversed(FOX.items())), key="second"), buy()]
    buy({**FOX, "model": "another"})
    owls = [buy({"prompt": "an owl"})]
    sandbox.job_seconds = math.inf
    owls.append(buy({"prompt": "an owl"}))
    before = len(sandbox.requests)

    found = audit("--json")

    assert (found["jobs"], found["cost_usd"]) == (7, str(sandbox.spent_usd))
    assert (found["refunded_usd"], found["held_usd"], found["extra_usd"]) == (
        "0.99",
        "0.99",
        "2.97",
    )
    assert grouped(found) == [foxes, owls]
    assert [job["key"] for job in found["groups"][0]["jobs"]] == ["first", "second", None]
    assert {request.method for request in sandbox.requests[before:]} == {"GET"}
    assert not journal_path.exists()
    page = (ROOT / "docs/deployment.md").read_text()
    assert [field for field in found if f"`{field}`" not in page] == []


def test_the_text_has_ids_keys_and_times_and_no_prompt_or_link(sandbox, buy, audit):
    body = {**FOX, "image_url": "https://example.com/fox.png"}
    jobs = [buy(body, "key-1"), buy(body, "key-2")]
    text = audit()
    assert "Cost: 1.98 USD" in text and "Bought 2 times, for 0.99 USD extra" in text
    assert "may be takes that were wanted" in text
    created = sandbox.client().get(f"/v1/jobs/{jobs[1]}").json()["data"]["job"]["created_at"]
    row = [jobs[1], "-", "key-2", f"{created[:19]}Z", "completed", "0.99"]
    assert row in [line.split() for line in text.splitlines()]
    assert not any(word in text + str(audit("--json")) for word in ("fox", "http", "artf_", "\r"))


def test_an_empty_account(audit):
    assert "No request was seen to be bought more than once" in audit()
    assert (audit("--json")["jobs"], audit("--json")["groups"]) == (0, [])


@readings(refunds=[False])
def test_a_failure_that_was_charged_is_a_purchase(sandbox, buy, audit):
    sandbox.fail_next("queue")
    jobs = [buy(), buy()]
    found = audit("--json")
    assert (found["cost_usd"], grouped(found)) == (str(sandbox.spent_usd), [jobs])


@readings(usage_has_cents=[False])
def test_a_job_with_no_price_is_not_passed_off_as_free(buy, audit):
    buy()
    assert "Sume gives no price, and in no sum: 1" in audit()


def test_jobs_whose_request_is_not_shown_are_not_taken_for_identical(sandbox, buy, audit):
    buy({}), buy({})
    found = audit("--json")
    assert (found["uncompared_jobs"], found["groups"]) == (2, [])


def test_uploads_count_by_content_where_the_journal_knows_them(
    sandbox, url, buy, audit, journal_path
):
    with sume_transport.enable(http.Client(base_url=url, headers=AUTH)) as client:
        headers = {"content-type": "image/png"}
        uploads = [
            client.post("/v1/files/upload", content=content, headers=headers).json()["data"]
            for content in (b"a photo", b"a photo", b"another photo")
        ]
        jobs = [buy({"image_url": upload["public_url"]}) for upload in uploads]
        client.post(VIDEO, json=FOX)  # an open key, which a read of the list would settle
    records = set(open_journal(journal_path).records())

    assert grouped(audit("--json")) == [jobs[:2]]
    assert set(open_journal(journal_path).records()) == records
    assert "no journal at" in audit("--journal", journal_path.with_name("other"), exit_code=2)


def test_orders_steps_takes_and_a_redo_are_no_double_purchase(sandbox, client, audit):
    for name, steps in (("film", True), ("draft", False)):
        with sume_transport.replay(name):
            film.make(film.screenplay(1), client=client, steps=steps)
    for order in ("order-1", "order-2"):
        sume_transport.run(client, VIDEO, json=FOX, operation=order)
    for _ in range(2):
        sume_transport.redo("order-2")
        sume_transport.run(client, VIDEO, json=FOX, operation="order-2")

    found = audit("--json")

    assert (found["jobs"], found["groups"], found["extra_usd"]) == (sandbox.charges, [], "0.00")
    totals = {name["name"]: (name["jobs"], name["usd"]) for name in found["names"]}
    five = (5, "4.95")
    assert totals == {"film": five, "draft": five, "order-1": (1, "0.99"), "order-2": (3, "2.97")}
    assert ["order-2", "3", "2.97"] in [line.split() for line in audit().splitlines()]


def test_names_are_told_apart_with_no_journal(sandbox, client, audit, monkeypatch, tmp_path):
    for order in ("order-1", "order-2"):
        sume_transport.run(client, VIDEO, json=FOX, operation=order)
    monkeypatch.setenv("SUME_TRANSPORT_JOURNAL", str(tmp_path / "elsewhere.sqlite3"))
    found = audit("--json")
    assert (found["jobs"], found["groups"], found["names"]) == (2, [], [])


@readings(key_lifetime=[60])
def test_an_order_that_was_really_bought_twice_is_named(sandbox, client, buy, audit):
    first = sume_transport.run(client, VIDEO, json=FOX, operation="order-1").id
    sume_transport.run(client, VIDEO, json=FOX, operation="order-2")
    skip(61)
    with_its_key, with_none = buy(key=sandbox.ledger[0].key), buy()

    found = audit("--json")

    assert (grouped(found), found["extra_usd"]) == ([[first, with_its_key, with_none]], "1.98")
    assert [job["name"] for job in found["groups"][0]["jobs"]] == ["order-1", "order-1", None]


def test_it_pages_back_to_the_time_and_no_further(sandbox, buy, audit):
    for number in range(250):
        buy({"n": number})
    skip(2 * DAY)
    for number in range(130):
        buy({"n": number % 129})

    found = audit("--json")
    assert (found["jobs"], len(found["groups"])) == (130, 1)
    assert sum(request.kind == "list" for request in sandbox.requests) == 2
    found = audit("--json", "--since", " 7D")
    assert (found["jobs"], found["cost_usd"]) == (380, str(sandbox.spent_usd))
    assert audit("--json", "--since", "999999999d")["jobs"] == 380


def test_a_date_is_in_local_time_unless_it_says_otherwise(audit, monkeypatch):
    try:
        with monkeypatch.context() as abroad:
            abroad.setenv("TZ", "JST-9")
            time.tzset()
            assert audit("--json", "--since", "2026-01-02")["since"] == "2026-01-01T15:00:00Z"
            printed = "2026-01-02T03:04:05Z"
            assert audit("--json", "--since", printed)["since"] == printed
    finally:
        time.tzset()


@pytest.mark.parametrize("since", ["yesterday", "24", "1.5h", "2026-13-01", "12/01/2026", ""])
def test_any_other_time_gets_a_message(sandbox, audit, since):
    assert "such as 24h, 7d or" in audit("--since", since, exit_code=2)
    assert sandbox.requests == []


def test_a_date_in_the_future_gets_a_message(audit):
    assert "in the future" in audit("--since", f"{datetime.now(UTC).year + 2}-01-01", exit_code=2)


@readings(list_has_usage=[False])
def test_it_waits_out_the_rate_limit(sandbox, buy, audit):
    for number in range(90):
        buy({"n": number})
    sandbox.rate_limit, began = 1, now()  # 40 reads a minute
    assert audit("--json")["cost_usd"] == str(sandbox.spent_usd)
    assert sum(request.status == 429 for request in sandbox.requests) == 2
    assert now() - began >= 120


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (faults.error("unauthorized"), "fix_auth"),
        (faults.error("not_found"), "no list of jobs"),
        (faults.reply(200, b"<html>Sign in</html>"), "no list of jobs"),
        (faults.reply(200, {"data": {"jobs": [], "next_cursor": "again"}}), "circle"),
    ],
)
def test_a_list_that_cannot_be_had_is_not_a_clean_bill(sandbox, audit, fault, said):
    sandbox.outage(fault)
    assert said in audit(exit_code=1)


def test_a_job_on_two_pages_is_not_a_double_charge(sandbox, buy, audit):
    buy()
    rows = sandbox.client().get("/v1/jobs").json()["data"]["jobs"]
    page = {"data": {"jobs": rows, "next_cursor": "cursor_1"}}
    sandbox.play(faults.reply(200, page), on="list")
    found = audit("--json")
    assert (found["jobs"], found["cost_usd"], found["groups"]) == (1, "0.99", [])


def test_a_terminal_shows_progress(buy, audit, monkeypatch):
    buy()
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "\rRead 1 jobs, back to 20" in audit()


def test_the_jobs_are_not_kept_in_memory():
    tally = Tally()
    tracemalloc.start()
    try:
        for number in range(5000):
            tally.add(JobView(f"job_{number}", "completed"), str(number // 2))
        assert sum(len(group) for group in tally.groups()) == 5000
        assert tracemalloc.get_traced_memory()[1] < 100_000
    finally:
        tracemalloc.stop()
        tally.close()


def test_the_work_of_grouping_grows_in_step_with_the_jobs():
    def steps(jobs):
        taken = []
        with closing(Tally()) as tally:
            for number in range(jobs):
                tally.add(JobView(f"job_{number}", "completed"), str(number // 2))
            tally._database.set_progress_handler(lambda: taken.append(None), 100)
            assert len(list(tally.groups())) == jobs // 2
        return len(taken)

    assert 0 < steps(2000) < 12 * steps(200)
