"""`show`, `redo` and `cancel`, as commands and as functions, against the sandbox's ledger."""

import io
import json
import math
import sys
from contextlib import suppress
from decimal import Decimal

import httpx
import pytest
import requests

import sume_transport
from sume_transport import APIError, SumeError, _history, jobs, redo, replay
from sume_transport._cli import main
from sume_transport.testing import faults

from ..journals import released
from ..steps import film
from ..support import AUTH, BOTH, FOX, VIDEO, http, job_id, readings, skip, states

HOOK = "https://example.invalid/hook"


@pytest.fixture
def answering(monkeypatch, capsys):
    """Runs a command at a terminal, at which somebody types this."""

    def run(typed, *arguments):
        keyboard = io.StringIO(typed)
        keyboard.isatty = lambda: True
        monkeypatch.setattr(sys, "stdin", keyboard)
        return main(arguments), "".join(capsys.readouterr())

    return run


def shoot(client, scenes=3, **options):
    with replay("film"):
        return film.make(film.screenplay(scenes), client=client, **options)


def order(client, name, body=FOX, **settings):
    return client.post(VIDEO, json=body, extensions={"sume": {"operation": name, **settings}})


def rows(text):
    return [line.split() for line in text.splitlines()]


# redo


def test_a_redone_video_is_bought_once_with_its_captions(sandbox, client, command):
    first = shoot(client)
    said = command("redo", "film/s03/video")
    assert first["s03"]["video"] in said and "Dropped 1 job." in said
    assert sandbox.charges == 15

    second = shoot(client)
    video, captions = sandbox.ledger[15:]
    assert (video.path, captions.path) == (film.VIDEO, film.CAPTIONS)
    assert second == first | {"s03": first["s03"] | {"video": video.id, "captions": captions.id}}
    assert shoot(client) == second
    assert sandbox.charges == 17


def test_a_take_is_redone_by_its_jobs_id(sandbox, client, command):
    first = shoot(client, 1, steps=False)["s01"]
    disliked = first["keyframes"][1]
    command("redo", disliked)
    second = shoot(client, 1, steps=False)["s01"]
    assert second["keyframes"] == [
        first["keyframes"][0],
        sandbox.ledger[5].id,
        first["keyframes"][2],
    ]

    assert "Nothing to drop" in command("redo", disliked)  # and least of all its replacement
    assert shoot(client, 1, steps=False)["s01"] == second
    assert sandbox.charges == 6


def test_an_operation_is_redone_and_may_then_ask_for_something_else(sandbox, client):
    first = sume_transport.run(client, VIDEO, json=FOX, operation=42)
    order(client, "420")
    assert [(job.job_id, job.dropped) for job in redo(42)] == [(first.id, True)]
    assert redo(42) == []
    second, again = (job_id(order(client, "42", {"prompt": "an owl"})) for _ in range(2))
    assert first.id != second == again
    assert [(job.job_id, job.dropped) for job in jobs(42)] == [(first.id, True), (second, False)]
    assert sandbox.charges == 3


def test_a_replayed_job_whose_file_is_gone_names_redo(sandbox, client, tmp_path):
    video = shoot(client, 1)["s01"]["video"]
    sandbox.play(faults.reply(404, b"gone"), on="download")
    with pytest.raises(http.HTTPStatusError, match=f"sume-transport redo {video}"):
        shoot(client, 1, out=tmp_path)
    redo(video)
    shoot(client, 1, out=tmp_path)
    assert (tmp_path / "s01.mp4").exists() and sandbox.charges == 7


def test_redo_asks_before_it_drops_several(sandbox, client, command, answering):
    shoot(client, 1)
    assert "Add --yes" in command("redo", "film/s01", exit_code=2)
    for typed in ("n\n", "\n", ""):
        code, said = answering(typed, "redo", "film/s01")
        assert code == 1 and "Drop these 5 jobs, which cost 4.95 USD? [y/N]" in said
    assert not any(job.dropped for job in jobs())

    assert answering(" Yes\n", "redo", "film/s01/keyframes/")[0] == 0
    assert "Dropped 2 jobs" in command("redo", "--yes", "film")
    shoot(client, 1)
    assert sandbox.charges == 10


def test_redo_refuses_a_submit_that_is_under_way(sandbox, client):
    order(client, "shop/1")
    sandbox.job_seconds = math.inf

    def while_it_waits(_status):
        with pytest.raises(SumeError, match="'shop/2' is under way"):
            redo("shop")
        sandbox.finish()

    sume_transport.run(client, VIDEO, json=FOX, operation="shop/2", on_status=while_it_waits)
    assert [job.dropped for job in jobs("shop")] == [False, False]


def test_a_submit_that_begins_while_redo_asks_keeps_its_job(sandbox):
    listed = []

    def sume(request):
        if request.method == "GET":  # the second submit is reading its job back
            with pytest.raises(SumeError, match="under way"):
                _history.drop([listed.pop()], None)
        return sandbox.transport().handle_request(request)

    client = sume_transport.enable(sandbox.client(transport=httpx.MockTransport(sume)))
    first = job_id(order(client, "order-42"))
    listed += _history.to_redo("order-42", None).keys
    assert job_id(order(client, "order-42")) == first
    assert (listed, [job.dropped for job in jobs()], sandbox.charges) == ([], [False], 1)


def test_redo_says_that_a_dropped_job_still_bills(sandbox, client, command):
    sandbox.job_seconds = math.inf
    order(client, "my order")
    assert "sume-transport cancel 'my order'" in command("redo", "my order")
    assert sandbox.charges == 1
    command("cancel", "my order")
    assert sandbox.charges == 0


def test_a_job_with_no_name_cannot_be_redone(client, command):
    job = sume_transport.run(client, VIDEO, json=FOX)
    assert "has no name" in command("redo", job.id, exit_code=1)
    assert "must not be empty" in command("redo", " ", exit_code=2)


def test_redo_drops_more_keys_than_one_batch_holds(sandbox, client, monkeypatch):
    monkeypatch.setattr(_history, "BATCH_SIZE", 2)
    shoot(client, 1)
    assert len(redo("film")) == 5
    shoot(client, 1)
    assert sandbox.charges == 10


# show


@readings(refunds=BOTH)
def test_the_totals_are_the_ledgers_through_refunds_webhooks_and_redos(sandbox, client, command):
    sandbox.prices = {"stills": 0.04, "motion": 2.5}
    shoot(client, 1)
    redo("film/s01/video")
    sandbox.fail_next("queue")
    with suppress(sume_transport.JobFailed):  # as it is, where Sume keeps the charge
        shoot(client, 1)
    sandbox.job_seconds = math.inf
    sume_transport.cancel(client, job_id(order(client, "film/poster")))
    hooked = job_id(order(client, "film/trailer", {"webhook_url": HOOK}))

    def totals():
        return json.loads(command("show", "film", "--json"))["totals"]

    assert (Decimal(totals()["cost_usd"]), totals()["held_usd"]) == (sandbox.spent_usd, "0.99")
    sandbox.finish()
    sume_transport.read_webhook(*sandbox.webhook(hooked), secret=sandbox.webhook_secret)
    requests_made = len(sandbox.requests)

    assert totals() == {
        "jobs": len(sandbox.ledger),
        "cost_usd": str(sandbox.spent_usd),
        "held_usd": "0.00",
        "dropped_usd": "2.50",
        "refunded_jobs": sum(job.refunded for job in sandbox.ledger),
        "unpriced_jobs": 0,
        "unanswered_submits": 0,
    }
    assert {job.job_id: (job.status, job.usd) for job in jobs("film")} == {
        job.id: (job.status, 0 if job.refunded else job.usd) for job in sandbox.ledger
    }
    assert f"Cost: {sandbox.spent_usd} USD" in command("show", "film")
    assert len(sandbox.requests) == requests_made


def test_a_failure_that_only_a_webhook_told_of_costs_nothing(sandbox, client, command):
    sandbox.job_seconds = math.inf
    sandbox.fail_next("queue")
    hooked = job_id(order(client, "order-42", {"webhook_url": HOOK}))
    sandbox.finish()
    sume_transport.read_webhook(*sandbox.webhook(hooked), secret=sandbox.webhook_secret)
    said = command("show", "order-42")
    assert f"Cost: {sandbox.spent_usd:.2f} USD" in said and "at no cost: 1" in said


def test_it_lists_a_name_with_no_prompt_or_link(sandbox, client, command):
    made = shoot(client, 2)
    head, *lines = rows(command("show", "film/s02"))
    assert head == ["NAME", "JOB", "ID", "MODEL", "STATUS", "USD", "CREATED"]
    assert lines[4][:5] == ["film/s02/video", made["s02"]["video"], "motion", "completed", "0.99"]
    assert lines[5:] == [[], "5 jobs. Cost: 4.95 USD".split()]
    everything = command("show", "film") + command("show", "film", "--json") + command("show")
    assert not any(word in everything for word in ("harbour", "shot", "http", "artf_"))


def test_takes_are_shown_in_order_with_their_files(client, command, tmp_path):
    photo = tmp_path / "fox.png"
    photo.write_bytes(released.PHOTO)
    with replay("shop"):
        link = sume_transport.upload(client, photo)
        for _ in range(10):
            client.post(VIDEO, json={"image_url": link})
    lines = rows(command("show", "shop"))[1:11]
    assert [line[:2] for line in lines] == [["shop/take", str(n)] for n in range(1, 11)]
    assert all(line[-1].endswith("fox.png") for line in lines)


def test_with_no_name_it_lists_the_top_names_and_the_latest_other_jobs(
    sandbox, client, command, monkeypatch
):
    monkeypatch.setattr("sume_transport._cli.jobs.LATEST", 2)
    shoot(client, 1)
    for name in ("order-1", "order-2", None, None, None):
        sume_transport.run(client, VIDEO, json=FOX, operation=name)

    shown = json.loads(command("show", "--json"))
    names = [(name["name"], name["jobs"], name["cost_usd"]) for name in shown["names"]]
    assert names == [("order-2", 1, "0.99"), ("order-1", 1, "0.99"), ("film", 5, "4.95")]
    assert [job["job_id"] for job in shown["jobs"]] == [job.id for job in sandbox.ledger[:-3:-1]]
    text = command("show")
    assert "which --json lists: 1" in text and f"10 jobs. Cost: {sandbox.spent_usd} USD" in text


@pytest.mark.parametrize(
    ("typed", "nearest"),
    [("flim", "film"), ("film/s01/vidoe", "film/s01/video"), ("s01/video", "film/s01/video")],
)
def test_a_name_that_is_not_there_gets_the_nearest(client, command, typed, nearest):
    shoot(client, 1)
    assert jobs(typed) == []
    for name in ("show", "redo", "cancel"):
        assert f"The nearest: {nearest!r}" in command(name, typed, exit_code=1)


def test_names_stay_text_on_a_terminal(sandbox, client, command):
    sandbox.job_seconds = math.inf
    name = "a\x1b[2J\x9b\N{RIGHT-TO-LEFT OVERRIDE}b\r\n9 jobs.\N{LINE SEPARATOR}/狐"
    order(client, name, {"model": "m\x1b]0;x\x07"})
    said = [
        command("show"),
        command("show", name),
        command("show", name[1:], exit_code=1),
        command("report", name),
        command("audit"),
        command("redo", name),
        command("cancel", name),
    ]
    lines = "".join(said).split("\n")
    assert all(line.isprintable() and not line.startswith("9 jobs") for line in lines)
    assert "狐" in said[1] and sandbox.charges == 0


def test_links_recover_a_result_that_the_log_masked(sandbox, client, command):
    sandbox.job_seconds = math.inf
    with suppress(sume_transport.WaitTimeout):
        sume_transport.run(client, VIDEO, json=FOX, timeout=0)
    sandbox.finish()
    (job,) = sandbox.ledger

    said = command("show", job.id, "--links")

    link, poster = (line[1] for line in rows(said)[-2:])
    assert sume_transport.redact(link) != link and "completed" in said
    assert len(http.get(link).content) == sandbox.media_bytes
    (shown,) = json.loads(command("show", job.id, "--links", "--json"))["jobs"]
    assert shown["links"] == [link, poster]
    assert states() == ["abandoned"]  # so a rerun still gets it back


def test_links_need_no_journal(sandbox, command, journal_path):
    sandbox.client().post(VIDEO, json=FOX)
    assert "/artifacts/" in command("show", sandbox.ledger[0].id, "--links")
    assert "Sume has no job job_1" in command("show", "job_1", "--links", exit_code=1)
    assert "no journal at" in command("show", sandbox.ledger[0].id, exit_code=2)
    assert not journal_path.exists()


@pytest.mark.parametrize("version", released.COMMITS)
def test_a_migrated_journal_says_which_old_jobs_have_no_cost(command, tmp_path, version):
    dump = released.load("sqlite", version)
    journal = released.restore(dump, tmp_path)
    prompts = {job_id: body["prompt"] for job_id, _, body in dump["jobs"]}

    totals = json.loads(command("show", "--json", "--journal", journal))["totals"]

    unpriced = [prompts[job.job_id] for job in jobs(journal=journal) if job.usd is None]
    if version == "0.1.0":  # which kept no prices
        assert (totals["cost_usd"], totals["jobs"], len(unpriced)) == ("0.00", 10, 10)
    else:  # which kept no word of whether a failure was refunded
        assert (totals["cost_usd"], totals["held_usd"], unpriced) == ("7.92", "6.93", ["failed"])
        assert [job.usd for job in jobs("catalogue/take 2", journal)] == [Decimal("0.99")] * 2
    assert f"and in no sum: {len(unpriced)}" in command("show", "--journal", journal)
    before = [(job.name, job.job_id, job.usd, True) for job in jobs("shoot", journal)]
    assert [(it.name, it.job_id, it.usd, it.dropped) for it in redo("shoot", journal)] == before
    assert [name for name, *_ in before] == ["shoot/flat", "shoot/nested"]


# cancel


def test_a_queued_job_is_canceled_and_the_journal_learns_of_the_refund(sandbox, caller):
    sandbox.job_seconds = math.inf
    queued = job_id(caller.submit())
    cancel = sume_transport.cancel_async if caller._portal else sume_transport.cancel
    for _ in range(2):
        job = caller._call(cancel, caller.client, queued)
        assert (job.id, job.status, job.usd) == (queued, "canceled", 0)
    assert [(job.status, job.usd) for job in jobs()] == [("canceled", 0)]
    assert (states(), sandbox.charges) == ([], 0)


def test_a_session_cancels_through_a_lost_reply_and_a_hook_that_raises(sandbox, url, skipping):
    sandbox.job_seconds = math.inf
    with sume_transport.enable(requests.Session(), base_url=url) as session:
        session.headers.update(AUTH)
        session.hooks["response"].append(lambda response, **_: response.raise_for_status())
        queued, done = (job_id(session.post(url + VIDEO, json=FOX)) for _ in range(2))
        sandbox.finish(done)
        sandbox.play(faults.drop_reply(), on="cancel")
        assert sume_transport.cancel(session, queued).status == "canceled"
        with pytest.raises(requests.HTTPError, match=r"has completed.* is billed"):
            sume_transport.cancel(session, done)
    assert sandbox.charges == 1


def test_a_job_that_has_started_will_still_bill(sandbox, client, command):
    sandbox.job_seconds = 3000
    started = job_id(order(client, "order-42"))
    skip(1500)
    with pytest.raises(APIError, match=r"has started.* will still bill") as refusal:
        sume_transport.cancel(client, started)
    assert (refusal.value.job_id, refusal.value.job_status) == (started, "processing")
    assert refusal.value.request_id in str(refusal.value)
    assert "will still bill" in command("cancel", "order-42", exit_code=1)
    assert (states(), sandbox.charges) == (["accepted"], 1)


def test_a_job_that_completed_unseen_stays_open_to_the_rerun(sandbox, client, command):
    sandbox.job_seconds = math.inf
    with suppress(sume_transport.WaitTimeout):
        sume_transport.run(client, VIDEO, json=FOX, timeout=0)
    sandbox.finish()
    assert "is billed" in command("cancel", sandbox.ledger[0].id, exit_code=1)
    sume_transport.run(client, VIDEO, json=FOX, extensions={"sume": {"resume": True}})
    assert sandbox.charges == 1


def test_cancel_says_what_is_wrong_with_an_id(client, command):
    with pytest.raises(ValueError, match="must be an id"):
        sume_transport.cancel(client, "../keys")
    with pytest.raises(APIError, match="check the job id"):
        sume_transport.cancel(client, "job_1")
    assert "not known to Sume" in command("cancel", "job_1", exit_code=1)


def test_the_command_cancels_each_unfinished_job_and_asks_first(
    sandbox, client, command, answering
):
    def submit_all():
        with replay("shop"):
            return [job_id(client.post(VIDEO, json={"n": n})) for n in range(3)]

    sandbox.job_seconds = math.inf
    done, *queued = submit_all()
    order(client, "shopping")
    sandbox.finish(done)
    sume_transport.wait(client, done)

    assert "Add --yes" in command("cancel", "shop", exit_code=2)
    code, said = answering("no\n", "cancel", "shop")
    assert (code, sandbox.charges) == (1, 4) and "Cancel these 2 jobs? [y/N]" in said
    assert "Canceled 2 of 2 jobs" in command("cancel", "shop", "--yes")
    assert [job.id for job in sandbox.ledger if job.refunded] == queued
    assert "Nothing to cancel" in command("cancel", "shop")
    assert submit_all()[0] == done
    assert sandbox.charges == 4


def test_the_command_finds_the_job_of_an_unanswered_submit(sandbox, client, command):
    sandbox.job_seconds = math.inf
    sandbox.play(faults.drop_reply(), faults.drop_request())
    for name in ("shop/lost reply", "shop/lost request"):
        with pytest.raises(http.TransportError):
            order(client, name, max_attempts=1)
    assert "(see pending --check): 2" in command("show", "shop")

    said = command("cancel", "shop")

    assert f"{sandbox.ledger[0].id} (shop/lost reply): canceled" in said
    assert "shop/lost request: its submit has no answer" in said
    assert [(job.status, job.usd) for job in jobs("shop")] == [("canceled", 0)]
    assert (states(), sandbox.charges) == (["unanswered"], 0)


def test_the_command_stops_if_sume_cannot_be_asked(sandbox, client, command):
    sandbox.job_seconds = math.inf
    order(client, "order-42")
    sandbox.outage(faults.error("unauthorized"))
    assert "fix_auth" in command("cancel", "order-42", exit_code=1)
    assert [job.status for job in jobs()] == ["queued"]
