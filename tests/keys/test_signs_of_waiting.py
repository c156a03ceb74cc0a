"""A crash and a lost poll show that a program meant to wait. Nothing else does."""

import math
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from sume_transport import pending
from sume_transport.testing import faults

from ..support import AUTH, Scripts, http, job_id

JOURNAL = "SUME_TRANSPORT_JOURNAL"
TEN = "for n in range(10): client.post(VIDEO, json=n)\n"


@pytest.fixture(params=["sqlite", "redis"])
def anywhere(request, sandbox, url, journal_path):
    sandbox.job_seconds = math.inf
    redis = request.param == "redis" and request.getfixturevalue("empty_redis")
    return Scripts(url, redis.url if redis else journal_path)


@pytest.mark.parametrize(
    "script",
    [
        "client.post(VIDEO, json=FOX); print(flush=True); time.sleep(60)",
        """
        async def main():
            await sume_transport.enable(httpx.AsyncClient(**OPTIONS)).post(VIDEO, json=FOX)
            print(flush=True)
            await asyncio.sleep(60)
        asyncio.run(main())
        """,
    ],
    ids=["sync", "async"],
)
def test_ctrl_c_in_the_first_sleep_before_any_poll(sandbox, anywhere, script):
    for _ in range(3):
        with anywhere.started(script) as run:
            run.stdout.readline()
            run.send_signal(signal.SIGINT)
            run.wait()
    assert sandbox.charges == 1


def test_ten_submits_and_then_an_uncaught_exception(sandbox, anywhere):
    anywhere.run(TEN + "raise KeyError('a bug')", exit_code=1)
    assert [key.state for key in pending(anywhere.environment[JOURNAL])] == ["abandoned"] * 10
    anywhere.run(TEN)
    assert sandbox.charges == 10
    anywhere.run(TEN)  # the second run ended normally, and so had handed its jobs off
    assert sandbox.charges == 20


@pytest.mark.parametrize(
    ("end", "exit_code"),
    [
        ("sys.exit(1)", 1),
        ("os._exit(1)", 1),
        ("os.kill(os.getpid(), 15); time.sleep(60)", -15),
        ("import code; code.InteractiveConsole().push('1 / 0')", 0),
        ("import threading; threading.Thread(target=lambda: 1 / 0).start()", 0),
    ],
)
def test_these_ends_say_nothing(sandbox, scripts, end, exit_code):
    sandbox.job_seconds = math.inf
    for _ in range(2):
        scripts.run(TEN + end, exit_code=exit_code)
    assert sandbox.charges == 20


def test_an_error_at_a_prompt_says_nothing(sandbox, scripts, url):
    typed = f"""
import httpx, sume_transport
client = sume_transport.enable(httpx.Client(base_url={url!r}, headers={AUTH!r}))
client.post("/v1/video-router/generate")
1 / 0
"""
    sandbox.job_seconds = math.inf
    for _ in range(2):
        command = [sys.executable, "-i"]
        subprocess.run(command, input=typed, text=True, env=scripts.environment, check=True)
    assert sandbox.charges == 2


def test_a_server_that_crashes_leaves_only_its_last_ten_minutes_open(sandbox, scripts):
    script = """
        from sume_transport._calls import process
        from sume_transport.testing._isolation import SkippingClock
        process.replace_current(process.Process(clock := SkippingClock()))
        client.post(VIDEO, json="old")
        clock.real_wait(601)
        client.post(VIDEO, json="new")
        raise KeyError
        """
    sandbox.job_seconds = math.inf
    for _ in range(2):
        scripts.run(script, exit_code=1)
    assert len(sandbox.ledger) == 3
    assert sandbox.ledger[2].body == sandbox.ledger[0].body


RETRIES_THE_WHOLE_FUNCTION = """
def make_video():
    job = client.post(VIDEO, json=FOX).json()["data"]
    client.get(job["status_url"], extensions={"sume": {"max_attempts": 1}})
try:
    make_video()
except httpx.TransportError:
    make_video()
"""


def test_a_poll_that_raises_and_a_retry_of_the_whole_function(sandbox, anywhere):
    sandbox.play(faults.drop_reply(), on="status")
    anywhere.run(RETRIES_THE_WHOLE_FUNCTION)
    assert (sandbox.charges, sandbox.requests[-1].status) == (1, 200)


@pytest.mark.parametrize("portal", ["sync"], indirect=True)
class TestAfterALostPoll:
    @pytest.fixture
    def lost(self, sandbox, caller):
        sandbox.job_seconds = math.inf
        job = job_id(caller.submit())
        sandbox.play(faults.drop_reply(), on="status")
        with pytest.raises(http.TransportError):
            caller.get(f"/v1/jobs/{job}/status", extensions={"sume": {"max_attempts": 1}})
        return job

    def test_another_thread_gets_a_job_of_its_own(self, caller, lost):
        assert job_id(ThreadPoolExecutor().submit(caller.submit).result()) != lost
        assert job_id(caller.submit()) == lost

    def test_the_log_says_why_the_retry_got_that_job(self, caller, lost, caplog):
        caller.submit()
        assert f"whose last poll raised a network error ({lost})" in caplog.text

    def test_so_does_another_request(self, caller, lost):
        assert job_id(caller.submit(json={})) != lost

    def test_the_job_serves_one_retry(self, caller, lost):
        assert [job_id(caller.submit()) == lost for _ in range(2)] == [True, False]

    def test_reading_the_job_again_closes_it(self, caller, lost):
        caller.get(f"/v1/jobs/{lost}/status")
        assert job_id(caller.submit()) != lost
