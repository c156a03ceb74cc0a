"""The code in docs/recipes.md, taken from the page and run against the sandbox."""

import datetime
import importlib
import math
import os
import pickle
import re
import runpy
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from fastapi.testclient import TestClient

import sume_transport
from sume_transport.testing import faults

from ..support import PATIENCE, ROOT, Scripts, skip, states, until

PAGE = (ROOT / "docs" / "recipes.md").read_text(encoding="utf-8")
BLOCKS = re.findall(r"^```(python|diff)\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)


def new_side(diff):
    return "".join(line[1:] or "\n" for line in diff.splitlines(True) if line[0] != "-")


# Each block starts with its file's name. tests/steps and tests/frameworks run those with steps.
PROGRAMS = [new_side(code) if language == "diff" else code for language, code in BLOCKS]
FILES = {re.match(r"# (\w+)\.py\n", code)[1]: code for code in PROGRAMS}


class Programs(Scripts):
    def _command(self, module, arguments):
        return [sys.executable, "-m", module, *arguments]


@pytest.fixture(autouse=True)
def recipes(clean_slate, sandbox, url, tmp_path, monkeypatch):
    """The page's files are in the current folder, and all of them point at the sandbox."""
    for name, code in FILES.items():
        (tmp_path / f"{name}.py").write_text(code, encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("SUME_API_BASE_URL", f"{url}/v1")
    monkeypatch.setenv("SUME_API_KEY", sandbox.API_KEY)
    sandbox.poll_after = 0
    yield
    for name in FILES:
        sys.modules.pop(name, None)


@pytest.fixture
def programs(url, journal_path):
    return Programs(url, journal_path)


def polled(sandbox):
    return any(request.kind == "status" for request in sandbox.requests)


# A script


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_the_script_outlives_a_lost_reply_and_a_stop(programs, sandbox, stop):
    sandbox.job_seconds = math.inf
    sandbox.play(faults.drop_reply())
    with programs.started("script", "a fox") as script:
        until(lambda: polled(sandbox))
        script.send_signal(stop)
        script.wait(PATIENCE)
    sandbox.finish()

    rerun = programs.run("script", "a fox")

    assert sandbox.ledger[0].artifact_id in rerun.stdout
    assert sandbox.charges == 1


def test_the_script_picks_up_the_job_of_a_run_that_ended_with_an_error(programs, sandbox):
    sandbox.play(faults.error("unauthorized"), on="status")
    failed = programs.run("script", "a fox", exit_code=1)

    rerun = programs.run("script", "a fox")

    assert sandbox.ledger[0].id in failed.stderr
    assert sandbox.ledger[0].artifact_id in rerun.stdout
    assert sandbox.charges == 1


def test_the_script_buys_a_second_take_once_it_has_finished(programs, sandbox):
    takes = {programs.run("script", "a fox").stdout for _ in range(2)}

    assert len(takes) == sandbox.charges == 2


# Cron


def test_the_daily_job_buys_once_each_day(skipping, sandbox, monkeypatch, tmp_path):
    monkeypatch.setattr(datetime, "date", Calendar)
    for day in (1, 1, 2):
        monkeypatch.setattr(Calendar, "day_of_month", day)
        runpy.run_path("daily.py")
    sys.modules["studio"].client.close()

    assert sorted(file.stem for file in tmp_path.glob("*.png")) == ["2027-01-01", "2027-01-02"]
    assert sandbox.charges == 2


class Calendar(datetime.date):
    day_of_month = 1

    @classmethod
    def today(cls):
        return cls(2027, 1, cls.day_of_month)


# FastAPI


@pytest.fixture
def order(skipping):
    with TestClient(importlib.import_module("shop").app) as browser:
        yield lambda number, prompt="a fox": browser.post(
            f"/orders/{number}/video", params={"prompt": prompt}
        )


def test_the_shop_gives_every_click_on_an_order_the_same_job(order, sandbox):
    sandbox.play(faults.drop_reply())

    with ThreadPoolExecutor() as clicks:
        answers = list(clicks.map(order, [1, 1, 1]))

    assert [answer.json() for answer in answers] == [{"job_id": sandbox.ledger[0].id}] * 3
    assert order(1, "a wolf").status_code == 409
    assert order(2).status_code == 202
    assert sandbox.charges == 2


def test_the_shop_says_when_to_come_back_while_the_queue_is_full(order, sandbox):
    sandbox.queue_places, sandbox.job_seconds = 1, math.inf
    order(1)

    busy = order(2)
    assert busy.status_code == 503
    assert 0 < int(busy.headers["retry-after"]) <= sandbox.queue_retry_after

    sandbox.finish()
    skip(int(busy.headers["retry-after"]))
    assert order(2).status_code == 202
    assert sandbox.charges == 2


def test_the_shop_passes_on_the_wait_of_a_rate_limit(order, sandbox):
    sandbox.play(faults.error("rate_limited", retry_after=40))

    busy = order(1)
    assert (busy.status_code, busy.headers["retry-after"]) == (503, "40")

    skip(40)
    assert order(1).status_code == 202
    assert sandbox.charges == 1


def test_the_shop_raises_the_alarm_at_an_empty_balance_until_a_top_up(order, sandbox, caplog):
    sandbox.balance_usd = 0

    closed = order(1)
    assert closed.status_code == 503
    assert "retry-after" not in closed.headers
    assert "Next step, top_up" in caplog.text

    sandbox.top_up(10)
    assert order(1).status_code == 202
    assert sandbox.charges == 1


def test_the_shop_is_right_that_it_is_safe_to_try_again(order, sandbox):
    sandbox.outage(faults.drop_reply())
    assert order(1).status_code == 502

    sandbox.outage(None)
    assert order(1).json() == {"job_id": sandbox.ledger[0].id}
    assert sandbox.charges == 1


# A Celery task


@pytest.fixture
def eager_task(skipping):
    tasks = importlib.import_module("tasks")
    with tasks.app, tasks.client:
        yield lambda *arguments: tasks.make_video.apply(arguments)


@pytest.fixture
def tasks_with_a_worker(redis_server, monkeypatch):
    monkeypatch.setenv("CELERY_BROKER_URL", redis_server.url)
    monkeypatch.setenv("CELERY_RESULT_BACKEND", redis_server.url)
    tasks = importlib.import_module("tasks")
    command = [sys.executable, "-m", "celery", "-A", "tasks", "worker", "--concurrency=1"]
    quick_start = ["--without-mingle", "--without-gossip"]
    with tasks.app, subprocess.Popen(command + quick_start, start_new_session=True) as worker:
        try:
            yield tasks
        finally:
            os.killpg(worker.pid, signal.SIGKILL)


@pytest.mark.slow
def test_a_real_worker_buys_one_job_through_a_kill_and_a_redelivery(tasks_with_a_worker, sandbox):
    app, make_video = tasks_with_a_worker.app, tasks_with_a_worker.make_video
    sandbox.job_seconds = math.inf
    task = make_video.delay(1, "a fox")
    until(lambda: polled(sandbox))
    [[running]] = app.control.inspect(timeout=PATIENCE, limit=1).active().values()
    os.kill(running["worker_pid"], signal.SIGKILL)
    sandbox.job_seconds = 0
    sandbox.finish()

    assert task.get(PATIENCE) == sandbox.ledger[0].id
    assert make_video.delay(1, "a fox").get(PATIENCE) == sandbox.ledger[0].id

    sandbox.fail_next("validation")
    with pytest.raises(sume_transport.JobFailed, match="change the input"):
        make_video.delay(2, "a wolf").get(PATIENCE)
    assert sandbox.charges == 1


def test_the_tasks_retries_outlast_an_outage_and_a_slow_job(eager_task, sandbox):
    sandbox.play(*[faults.drop_reply()] * 6, *[faults.reply(502)] * 6)
    sandbox.job_seconds, sandbox.poll_after = 1500, 30

    assert eager_task(1, "a fox").get() == sandbox.ledger[0].id

    assert len(sandbox.submits) > 12
    assert sandbox.charges == 1


def test_the_task_gives_up_on_an_empty_balance_with_an_error_that_pickles(eager_task, sandbox):
    sandbox.balance_usd = 0

    error = eager_task(1, "a fox").result

    pickled = pickle.dumps(error)
    copy = pickle.loads(pickled)
    assert isinstance(copy, sume_transport.InsufficientCredits)
    assert (copy.action, copy.request_id) == ("top_up", error.request_id)
    assert sandbox.API_KEY.encode() not in pickled
    assert sandbox.charges == 0


# Sume's SDK


def test_the_sdk_under_a_name_pays_once_even_if_killed_at_its_first_poll(programs, sandbox):
    sandbox.play(faults.hang(), on="status")
    with programs.started("with_sdk", "1", "a fox"):
        until(lambda: polled(sandbox))

    rerun = programs.run("with_sdk", "1", "a fox")

    assert sandbox.ledger[0].artifact_id in rerun.stdout
    assert sandbox.charges == 1


# A requests script


def test_the_old_poll_loop_outlives_lost_replies(skipping, sandbox, capsys):
    sandbox.play(faults.drop_reply())
    sandbox.play(faults.reply(502), faults.cut_reply(), on="status")

    importlib.import_module("from_requests").session.close()

    assert sandbox.ledger[0].artifact_id in capsys.readouterr().out
    assert states() == []
    assert sandbox.charges == 1


def test_the_old_poll_loop_pays_once_if_killed_at_its_first_poll(programs, sandbox):
    sandbox.play(faults.hang(), on="status")
    with programs.started("from_requests"):
        until(lambda: polled(sandbox))

    rerun = programs.run("from_requests")

    assert sandbox.ledger[0].artifact_id in rerun.stdout
    assert sandbox.charges == 1


def test_the_old_poll_loop_raises_for_a_failed_job(skipping, sandbox):
    sandbox.fail_next("validation")

    with pytest.raises(sume_transport.JobFailed, match="change the input"):
        importlib.import_module("from_requests")

    assert sandbox.charges == 0
