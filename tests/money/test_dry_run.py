"""A dry run foretells what the real run then buys, and leaves everything as it was."""

import asyncio
import math
from contextlib import suppress
from decimal import Decimal
from pathlib import Path

import pytest

import sume_transport
from sume_transport import BudgetExceeded, JobFailed, _process, download, redo, replay, upload
from sume_transport.journals._store import AliasRecord, KeyRecord
from sume_transport.testing import Sandbox, faults

from ..steps import film
from ..steps.film import screenplay
from ..support import FOX, VIDEO, lose_a_submit


def files_in(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def takes_and_steps():
    records = _process.current().journal.records()
    return {each.id: each for each in records if isinstance(each, KeyRecord | AliasRecord)}


def rows(plan):
    return [" ".join(line.split()) for line in plan.splitlines() if line.startswith(" ")]


@pytest.fixture
def out(tmp_path, monkeypatch):
    folder = tmp_path / "out"
    folder.mkdir()
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def foretell(sandbox, out, capsys):
    """Makes a dry run of a program and then a real one. Returns the plan, once it has come true."""

    def foretell(program):
        before = (len(sandbox.submits), files_in(out), takes_and_steps())
        with replay("film", dry_run=True) as dry:
            program()
        assert (len(sandbox.submits), files_in(out), takes_and_steps()) == before
        plan, charges = capsys.readouterr().out, sandbox.charges
        with replay("film") as real:
            program()
        assert (dry.bought, dry.replayed) == (sandbox.charges - charges, real.replayed)
        assert dry.usd <= real.usd
        return plan

    return foretell


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded:DeprecationWarning")
@pytest.mark.parametrize("how", ["in turn", "threads", "asyncio", "fork"])
def test_a_rewording_an_insert_and_a_redo(sandbox, url, skipping, foretell, out, monkeypatch, how):
    monkeypatch.setenv("SUME_API_BASE_URL", url)
    monkeypatch.setenv("SUME_API_KEY", Sandbox.API_KEY)
    sandbox.prices = {"stills": 0.05, "motion": 1.5}
    scenes = screenplay(4)
    with replay("film"):
        film.make(scenes, how, out=out)
    old = {job.id for job in sandbox.ledger}

    scenes[0]["action"] = "a slower shot"
    scenes.insert(1, scenes[1] | {"id": "s01b"})
    redo("film/s03/video")
    plan = foretell(lambda: film.make(scenes, how, out=out))

    assert plan == (
        "Dry run of 'film': nothing was bought.\n"
        "Keeps 16 jobs (5.58 USD, paid earlier).\n"
        "Would buy 9 jobs, for about 4.65 USD:\n"
        "  film/s01/captions    changed  /v1/video-captions  no estimate\n"
        "  film/s01/video       changed  motion              1.50 USD\n"
        "  film/s01b/captions   new      /v1/video-captions  no estimate\n"
        "  film/s01b/keyframes  new      stills              3 x 0.05 USD\n"
        "  film/s01b/video      new      motion              1.50 USD\n"
        "  film/s03/captions    changed  /v1/video-captions  no estimate\n"
        "  film/s03/video       redone   motion              1.50 USD\n"
        "That sum leaves out 3 jobs with no estimate.\n"
    )
    bought = {job.name for job in sume_transport.jobs("film") if job.job_id not in old}
    assert bought == {row.split()[0] for row in rows(plan)}
    assert foretell(lambda: film.make(scenes, how, out=out)).endswith("Would buy nothing.\n")


def test_steps_that_would_adopt_takes_are_kept_and_adopt_nothing_yet(caller, foretell):
    with replay("film"):
        film.make(screenplay(2), steps=False, client=caller.client)
    plan = foretell(lambda: film.make(screenplay(2), client=caller.client))
    assert plan.endswith("Keeps 10 jobs (9.90 USD, paid earlier).\nWould buy nothing.\n")


def test_the_readmes_program(sandbox, caller, foretell, out):
    def program():
        for photo in sorted(Path("photos").glob("*.png")):
            video = {"model": "motion", "image_url": upload(caller.client, photo)}
            download(caller.client, caller.run(json=video), f"videos/{photo.stem}.mp4")

    Path("photos").mkdir()
    for name in "abc":
        Path(f"photos/{name}.png").write_text(name)
    assert "Would buy 3 jobs, for about 2.97 USD" in foretell(program)

    Path("photos/a.png").write_text("retouched")
    Path("photos/d.png").write_text("d")
    redo(sandbox.ledger[1].id)
    assert rows(foretell(program)) == [
        "film/take 1 (photos/a.png) changed motion 0.99 USD",
        "film/take 1 (photos/b.png) redone motion 0.99 USD",
        "film/take 1 (photos/d.png) new motion 0.99 USD",
    ]


@pytest.mark.parametrize("keeps_the_file", [True, False])
def test_a_program_that_downloads_a_result_and_uploads_it_again(caller, foretell, keeps_the_file):
    places = {"s01": "a harbour", "s02": "a market", "s03": "a station"}

    def program():
        for scene, place in places.items():
            still = caller.run(film.IMAGE, json={"prompt": place}, step=f"{scene}/still")
            file = download(caller.client, still.artifacts[0]["url"], "still.png")
            caller.run(json={"image_url": upload(caller.client, file)}, step=f"{scene}/video")
            if not keeps_the_file:
                file.unlink(missing_ok=True)

    assert "Would buy 6 jobs" in foretell(program)
    places["s02"] = "a night market"
    planned = [row.split()[:2] for row in rows(foretell(program))]
    assert planned == [["film/s02/still", "changed"], ["film/s02/video", "changed"]]


def test_the_same_with_tasks(sandbox, skipping, foretell):
    async def program():
        async with sume_transport.enable(sandbox.async_client()) as client:
            still = await sume_transport.run_async(client, film.IMAGE, json=FOX)
            file = await sume_transport.download_async(client, still, "still.png")
            link = await sume_transport.upload_async(client, file)
            await sume_transport.run_async(client, VIDEO, json={"image_url": link})

    assert "Would buy 2 jobs" in foretell(lambda: asyncio.run(program()))
    assert "Keeps 2 jobs" in foretell(lambda: asyncio.run(program()))


def test_a_placeholder_leads_nowhere_and_has_the_estimate(sandbox, caller):
    with replay("film", dry_run=True) as dry:
        job = caller.run(json={"model": "motion"})
    assert job.artifacts[0]["url"].startswith("https://dry-run.invalid/")
    assert (job.status, job.replayed, job.usd) == ("completed", False, Decimal("0.99"))
    assert (dry.bought, dry.usd, sandbox.submits) == (1, Decimal("0.99"), [])


def test_a_failure_that_is_worth_a_retry_would_be_bought_again(sandbox, caller, foretell):
    sandbox.fail_next("worker_timeout")
    with replay("film"), pytest.raises(JobFailed):
        caller.run(step="s01", resubmits=0)
    assert rows(foretell(lambda: caller.run(step="s01"))) == [
        f"film/s01 failed {VIDEO} no estimate"
    ]


@pytest.mark.parametrize(("fault", "bought"), [(faults.drop_reply, 0), (faults.drop_request, 1)])
def test_a_submit_that_had_no_answer_is_looked_for(sandbox, caller, foretell, fault, bought):
    with replay("film"):
        lose_a_submit(sandbox, caller, fault=fault)
    assert len(rows(foretell(caller.run))) == bought


def test_operations_and_fresh_submits_are_in_the_plan(caller, foretell):
    def program():
        for order in ("order-1", "order-2", "order-2"):
            with sume_transport.operation(order):
                caller.run()
        caller.run(extensions={"sume": {"fresh": True}})

    caller.submit(operation="order-1")
    assert [row.split()[:2] for row in rows(foretell(program))] == [
        ["-", "new"],
        ["order-2", "new"],
    ]


def test_a_plain_submit_raises_and_the_plan_says_that_the_program_stopped(sandbox, caller, capsys):
    with pytest.raises(BudgetExceeded, match="dry run"), replay("film", dry_run=True):
        caller.submit()
    plan = capsys.readouterr().out
    assert "Would buy 1 job" in plan
    assert plan.endswith("The program stopped early, so a real run may buy more.\n")
    assert sandbox.submits == []


def test_a_program_that_catches_that_error_is_warned_too(sandbox, caller, capsys):
    with replay("film", dry_run=True) as dry:
        for _ in range(3):
            with suppress(BudgetExceeded):
                caller.submit()
    assert capsys.readouterr().out.endswith("raised BudgetExceeded, so a real run may buy more.\n")
    assert (dry.bought, sandbox.submits) == (3, [])


def test_a_cap_does_not_stop_a_dry_run_and_the_plan_says_that_it_would(sandbox, caller, capsys):
    sandbox.job_seconds = math.inf
    with replay("film", dry_run=True, max_usd=2, max_jobs=3):
        for _ in range(3):
            caller.run(json={"model": "motion"})
    assert capsys.readouterr().out.endswith(" USD\nA real run would stop at max_usd=2.\n")
