"""A job goes to one caller, once, unless the program says `resume=True`."""

import math
import signal
import sys

import anyio
import pytest

import sume_transport
from sume_transport import JobFailed, SumeError, WaitTimeout, replay
from sume_transport._io import Clock
from sume_transport.testing import faults

from ..support import (
    AUTH,
    BOTH,
    FOX,
    PATIENCE,
    VIDEO,
    http,
    job_id,
    keys_sent,
    lose_a_submit,
    states,
    sync_only,
    until,
)

WITH_WEBHOOK = {**FOX, "webhook_url": "https://example.com/done"}

# Lines of a script
RESUMING = "client = sume_transport.enable(httpx.Client(**OPTIONS), resume=True)\n"
SUBMIT = "job = client.post(VIDEO, json=FOX).json()['data']['job']['id']; print(job, flush=True)\n"
READ = "client.get(f'/v1/jobs/{job}/status')\n"
WAIT = "sume_transport.wait(client, job)\n"
RUN = "sume_transport.run(client, VIDEO, json=FOX)\n"
LINGER = "input()\n"

either_setting = pytest.mark.parametrize("resume", BOTH, ids=["default", "resume"])


@pytest.fixture(autouse=True)
def slow_jobs(sandbox):
    """A job runs until the test finishes it."""
    sandbox.job_seconds, sandbox.poll_after = math.inf, 0.01


def count(sandbox, kind):
    return sum(request.kind == kind for request in sandbox.requests)


def hang_the_next(kind, sandbox):
    """Returns a function that waits for that request, so a program stops at a known place."""
    before = count(sandbox, kind)
    sandbox.clock = Clock()  # or the hang would be skipped
    sandbox.play(faults.hang(), on=kind)
    return lambda: until(lambda: count(sandbox, kind) > before and sandbox.ledger)


def kill_at_its_next(kind, sandbox, scripts, script):
    wait_for_it = hang_the_next(kind, sandbox)
    with scripts.started(script):
        wait_for_it()


def time_out(call, *arguments, **options):
    """Returns the id of the job that the error names."""
    with pytest.raises(WaitTimeout) as raised:
        call(*arguments, timeout=0.5, **options)
    return raised.value.job_id


async def cancel_at_its_next(kind, sandbox, call):
    wait_for_it = hang_the_next(kind, sandbox)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(call)
        await anyio.to_thread.run_sync(wait_for_it)
        tasks.cancel_scope.cancel()


@pytest.fixture
async def async_client(url):
    async with http.AsyncClient(base_url=url, headers=AUTH, verify=False) as client:
        yield sume_transport.enable(client, base_url=url)


# Programs that plain httpx gets right


def test_a_customer_who_timed_out_keeps_her_job_when_another_cancels_his(sandbox, caller):
    hers = time_out(caller.run)
    his = job_id(caller.submit())
    caller.post(f"/v1/jobs/{his}/cancel").raise_for_status()
    sandbox.finish()

    assert caller.wait(hers).status == "completed"
    assert [job.status for job in sandbox.ledger] == ["completed", "canceled"]


@sync_only
def test_so_does_one_whose_server_restarted_after_two_status_reads(sandbox, scripts, caller):
    hers = scripts.run(SUBMIT + READ + READ).stdout.strip()
    scripts.run(SUBMIT + "client.post(f'/v1/jobs/{job}/cancel').raise_for_status()")
    sandbox.finish()

    assert caller.wait(hers).status == "completed"
    assert [job.status for job in sandbox.ledger] == ["completed", "canceled"]


# Until its id has reached the program, an identical submit may take a job over


@either_setting
def test_after_a_lost_reply(sandbox, connect, resume):
    caller = connect(resume=resume)
    lose_a_submit(sandbox, caller)
    first, second = (job_id(caller.submit()) for _ in range(2))
    assert [first, second] == [job.id for job in sandbox.ledger]


@pytest.mark.anyio
@pytest.mark.parametrize(("kind", "state"), [("submit", "unanswered"), ("status", "interrupted")])
async def test_after_a_cancellation_inside_run(sandbox, async_client, kind, state):
    await cancel_at_its_next(
        kind, sandbox, lambda: sume_transport.run_async(async_client, VIDEO, json=FOX)
    )
    assert states() == [state]
    jobs = [job_id(await async_client.post(VIDEO, json=FOX)) for _ in range(2)]
    assert jobs == [job.id for job in sandbox.ledger]


@sync_only
@pytest.mark.parametrize(
    ("script", "kind", "state"),
    [(SUBMIT, "submit", "unanswered"), (RUN, "status", "interrupted")],
    ids=["in the submit", "inside run"],
)
def test_after_a_death(sandbox, scripts, caller, script, kind, state):
    kill_at_its_next(kind, sandbox, scripts, script)
    assert states() == [state]
    assert [job_id(caller.submit()) for _ in range(2)] == [job.id for job in sandbox.ledger]


@sync_only
def test_after_ctrl_c_inside_run_whose_note_names_no_job(sandbox, scripts, caller):
    script = f"try: {RUN}except KeyboardInterrupt as error: print(*error.__notes__)"
    with scripts.started(script) as program:
        until(lambda: count(sandbox, "status"))
        program.send_signal(signal.SIGINT)
        note, _ = program.communicate(timeout=PATIENCE)

    (job,) = sandbox.ledger
    assert "may still run and bill" in note
    assert job.id not in note
    assert states() == ["interrupted"]
    assert job_id(caller.submit()) == job.id


@pytest.mark.slow
@sync_only
def test_after_each_of_several_deaths_inside_run(sandbox, scripts, caller):
    for kind in ("status", "job", "status"):
        kill_at_its_next(kind, sandbox, scripts, RUN)
    sandbox.finish()
    assert caller.run().id == sandbox.ledger[0].id
    assert sandbox.charges == 1


@sync_only
@either_setting
def test_but_not_while_run_is_waiting_for_it(sandbox, scripts, caller, resume):
    with scripts.started(RUN):
        until(lambda: count(sandbox, "status"))
        assert states() == ["waiting"]
        assert job_id(caller.submit(resume=resume)) == sandbox.ledger[1].id


# From then on nobody else gets it


def a_response(sandbox, caller):
    caller.submit()


def a_response_and_polls(sandbox, caller):
    job = job_id(caller.submit())
    for _ in range(3):
        caller.get(f"/v1/jobs/{job}/status")


def a_response_and_a_lost_poll(sandbox, caller):
    job = job_id(caller.submit())
    sandbox.play(faults.drop_reply(), on="status")
    with pytest.raises(http.TransportError):
        caller.get(f"/v1/jobs/{job}/status", extensions={"sume": {"max_attempts": 1}})


def a_finished_job(sandbox, caller):
    caller.run(on_status=lambda _: sandbox.finish())


def a_poll_that_saw_it_complete(sandbox, caller):
    job = job_id(caller.submit())
    sandbox.finish()
    caller.get(f"/v1/jobs/{job}/status")


def a_timeout_of_run(sandbox, caller):
    assert time_out(caller.run) == sandbox.ledger[0].id


def a_timeout_of_wait(sandbox, caller):
    time_out(caller.wait, caller.submit())


def a_refused_poll_of_run(sandbox, caller):
    sandbox.play(faults.error("unauthorized"), on="status")
    with pytest.raises(sume_transport.APIError) as raised:
        caller.run()
    assert raised.value.job_id == sandbox.ledger[0].id


def the_programs_own_error_inside_run(sandbox, caller):
    with pytest.raises(ZeroDivisionError) as raised:
        caller.run(on_status=lambda _: 1 / 0)
    assert sandbox.ledger[0].id in raised.value.__notes__[0]


# How the id reached a program that lives on, and the state in which that leaves the job
WAYS = [
    (a_response, ["accepted"]),
    (a_response_and_polls, ["accepted"]),
    (a_response_and_a_lost_poll, ["accepted"]),
    (a_finished_job, []),
    (a_poll_that_saw_it_complete, []),
    (a_timeout_of_run, ["abandoned"]),
    (a_timeout_of_wait, ["abandoned"]),
    (a_refused_poll_of_run, ["abandoned"]),
    (the_programs_own_error_inside_run, ["abandoned"]),
]
each_way = pytest.mark.parametrize(("way", "state"), WAYS, ids=[way.__name__ for way, _ in WAYS])


@each_way
def test_by_default_a_job_whose_id_was_given_goes_to_nobody_else(sandbox, caller, way, state):
    way(sandbox, caller)
    assert states() == state
    assert job_id(caller.submit()) == sandbox.ledger[1].id


@each_way
def test_with_resume_it_goes_on_only_if_its_wait_was_cut_short(sandbox, connect, way, state):
    caller = connect(resume=True)
    way(sandbox, caller)
    assert states() == state
    assert job_id(caller.submit()) == sandbox.ledger[-1].id
    assert sandbox.charges == (1 if state == ["abandoned"] else 2)


@sync_only
@pytest.mark.parametrize("end", ["exit", "crash", "kill before a poll", "kill inside wait"])
def test_a_job_whose_process_is_gone_goes_only_to_resume(sandbox, scripts, caller, end):
    if end == "exit":
        scripts.run(SUBMIT)
    elif end == "crash":
        scripts.run(SUBMIT + "1 / 0", exit_code=1)
    elif end == "kill before a poll":
        with scripts.started(SUBMIT + LINGER) as program:
            program.stdout.readline()
    else:
        kill_at_its_next("status", sandbox, scripts, SUBMIT + WAIT)

    assert states() == ["abandoned"]
    assert job_id(caller.submit()) == sandbox.ledger[1].id
    assert job_id(caller.submit(resume=True)) == sandbox.ledger[0].id
    assert job_id(caller.submit(resume=True)) == sandbox.ledger[2].id


@pytest.mark.anyio
async def test_so_does_one_whose_wait_was_cancelled(sandbox, async_client):
    response = await async_client.post(VIDEO, json=FOX)
    await cancel_at_its_next(
        "status", sandbox, lambda: sume_transport.wait_async(async_client, response)
    )
    assert states() == ["abandoned"]
    for resume, job in (False, 1), (True, 0):
        response = await async_client.post(VIDEO, json=FOX, extensions={"sume": {"resume": resume}})
        assert job_id(response) == sandbox.ledger[job].id


@either_setting
def test_the_exception_is_a_failure_that_is_worth_a_retry(sandbox, connect, resume):
    caller = connect(resume=resume)
    sandbox.fail_next("generation_unavailable")
    job = job_id(caller.submit())
    sandbox.finish()
    with pytest.raises(JobFailed):
        caller.wait(job)
    assert states() == ["failed"]

    assert job_id(caller.submit()) == sandbox.ledger[1].id
    assert keys_sent(sandbox)[0] == keys_sent(sandbox)[1]
    assert sandbox.charges == 1


# What is left, for resume=True


@sync_only
def test_the_job_of_a_living_process_is_not_left(sandbox, scripts, caller):
    with scripts.started(SUBMIT + LINGER) as program:
        program.stdout.readline()
        assert states() == ["accepted"]
        assert job_id(caller.submit(resume=True)) == sandbox.ledger[1].id


def test_a_left_job_that_has_finished_unseen_is_still_left(sandbox, caller):
    left = time_out(caller.run)
    sandbox.finish()
    job = caller.run(extensions={"sume": {"resume": True}})
    assert (job.id, job.replayed, states()) == (left, True, [])
    assert sandbox.charges == 1


@sync_only
@pytest.mark.parametrize(
    ("then", "state", "charges"),
    [("", "handed_off", 2), (READ + READ, "handed_off", 2), (WAIT, "abandoned", 1)],
    ids=["handed off", "read", "waited for"],
)
def test_a_job_with_a_webhook_is_left_only_if_it_was_waited_for(
    sandbox, scripts, caller, then, state, charges
):
    script = f"FOX = {WITH_WEBHOOK!r}\n{SUBMIT}{then}"
    if then == WAIT:
        kill_at_its_next("status", sandbox, scripts, script)
    else:
        scripts.run(script)
    assert states() == [state]
    caller.submit(json=WITH_WEBHOOK, resume=True)
    assert sandbox.charges == charges


@sync_only
def test_a_wait_takes_a_left_job_back(sandbox, scripts, caller):
    left = time_out(caller.run)
    before = count(sandbox, "status")
    with scripts.started(f"job = {left!r}\n{WAIT}"):
        until(lambda: count(sandbox, "status") > before)
        assert states() == ["accepted"]
        assert job_id(caller.submit(resume=True)) == sandbox.ledger[1].id
    assert job_id(caller.submit(resume=True)) == left


@sync_only
def test_a_wait_shows_that_the_id_of_an_interrupted_job_is_known(sandbox, scripts, caller):
    kill_at_its_next("status", sandbox, scripts, RUN)
    (listed,) = sume_transport.pending()
    time_out(caller.wait, listed.job_id)
    assert job_id(caller.submit()) == sandbox.ledger[1].id


@pytest.mark.parametrize("path", ["/v1/jobs/{}", "/v1/jobs/{}/status", "/v1/jobs"])
def test_a_read_that_does_not_see_it_end_changes_nothing(sandbox, caller, path):
    left = time_out(caller.run)
    for _ in range(2):
        caller.get(path.format(left)).raise_for_status()
    assert states() == ["abandoned"]
    assert job_id(caller.submit(resume=True)) == left


@pytest.mark.parametrize("path", ["/v1/jobs/{}", "/v1/jobs/{}/status", "/v1/jobs/{}/result"])
def test_a_read_that_sees_it_end_settles_it(sandbox, caller, path):
    left = time_out(caller.run)
    sandbox.finish()
    caller.get(path.format(left)).raise_for_status()
    assert states() == []
    assert job_id(caller.submit(resume=True)) == sandbox.ledger[1].id


def test_fresh_buys_in_spite_of_resume(sandbox, caller):
    left = time_out(caller.run)
    assert job_id(caller.submit(resume=True, fresh=True)) == sandbox.ledger[1].id
    assert job_id(caller.submit(resume=True)) == left


@pytest.mark.parametrize(("settings", "charges"), [("", 2), ("resume=True", 1)])
def test_install_has_the_same_default(sandbox, scripts, settings, charges):
    script = f"sume_transport.install({settings})\nclient = httpx.Client(**OPTIONS)\n{SUBMIT}"
    for _ in range(2):
        scripts.run(script)
    assert sandbox.charges == charges


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "charges"), [([], 2), (["--resume"], 1)])
def test_and_so_has_the_command(sandbox, scripts, flags, charges):
    script = f"""if True:
        import os, {http.__name__} as httpx
        url = os.environ["SUME_API_BASE_URL"] + {VIDEO!r}
        httpx.post(url, json={FOX!r}, headers={AUTH!r}, verify=False).raise_for_status()
        """
    scripts.run(SUBMIT)
    scripts.python("-m", "sume_transport", "run", *flags, "--", sys.executable, "-c", script)
    assert sandbox.charges == charges


# A job whose id has once reached a program is never open by default again


def assert_still_left(sandbox, caller):
    assert states() == ["abandoned"]
    assert job_id(caller.submit()) == sandbox.ledger[1].id
    assert job_id(caller.submit(resume=True)) == sandbox.ledger[0].id


@pytest.mark.slow
@sync_only
@pytest.mark.parametrize(
    ("script", "kind"), [(SUBMIT, "job"), (RUN, "status")], ids=["in the submit", "inside run"]
)
def test_not_if_the_program_that_resumes_it_dies(sandbox, scripts, caller, script, kind):
    time_out(caller.run)
    kill_at_its_next(kind, sandbox, scripts, RESUMING + script)
    assert_still_left(sandbox, caller)


@pytest.mark.slow
@pytest.mark.anyio
@sync_only
@pytest.mark.parametrize("kind", ["job", "status"], ids=["in the submit", "inside run"])
async def test_nor_if_it_is_cancelled(sandbox, connect_in_real_time, async_client, kind):
    caller, options = connect_in_real_time(), {"extensions": {"sume": {"resume": True}}}
    time_out(caller.wait, caller.submit())
    await cancel_at_its_next(
        kind, sandbox, lambda: sume_transport.run_async(async_client, VIDEO, json=FOX, **options)
    )
    assert_still_left(sandbox, caller)


@sync_only
@pytest.mark.parametrize(
    "fault",
    [
        faults.drop_reply(),
        faults.reply(502),
        faults.error("unauthorized"),
    ],
    ids=["lost", "502", "401"],
)
def test_nor_if_it_cannot_read_the_job(sandbox, caller, fault):
    time_out(caller.run)
    sandbox.play(fault, on="job")
    with pytest.raises((http.TransportError, sume_transport.APIError)):
        caller.submit(resume=True, max_attempts=1).raise_for_status()
    assert_still_left(sandbox, caller)


# What the program is told


@either_setting
def test_pending_shows_the_same_under_either_setting(sandbox, scripts, resume):
    script = f"client.post(VIDEO, json={WITH_WEBHOOK!r})\n{SUBMIT}{RUN}"
    wait_for_its_poll = hang_the_next("status", sandbox)
    with scripts.started(RESUMING * resume + script):
        wait_for_its_poll()
        assert states() == ["handed_off", "accepted", "waiting"]
    assert states() == ["handed_off", "abandoned", "interrupted"]
    assert [key.job_id for key in sume_transport.pending()] == [job.id for job in sandbox.ledger]


def test_buying_beside_a_left_job_gets_one_warning_with_the_job_and_both_remedies(caller, caplog):
    left = time_out(caller.run)
    time_out(caller.run, json={"prompt": "an owl"})
    for body in (FOX, FOX, {"prompt": "an owl"}):
        caller.submit(json=body)
    (warning,) = caplog.records
    assert warning.levelname == "WARNING"
    assert all(words in warning.message for words in (left, "resume=True", "replay()"))
    assert "Do not set resume in a server" in warning.message


def test_no_other_purchase_gets_it(caller, caplog):
    for _ in range(2):
        caller.submit()
    time_out(caller.run)
    caller.submit(json={"prompt": "an owl"})
    caller.submit(fresh=True)
    assert caplog.messages == []


# Inside replay, a take is free again while its job would be handed over


def test_after_a_wait_was_cut_short_the_next_submit_raises_and_names_both_remedies(sandbox, caller):
    with replay("film"):
        left = time_out(caller.run)
        requests = len(sandbox.requests)
        for _ in range(2):
            with pytest.raises(SumeError, match=r"resume=True.*step") as raised:
                caller.submit()
        assert (raised.value.job_id, len(sandbox.requests)) == (left, requests)
        assert job_id(caller.submit(json={"prompt": "an owl"})) == sandbox.ledger[1].id


def test_with_resume_it_is_a_retry(sandbox, connect):
    caller = connect(resume=True)
    with replay("film"):
        left = time_out(caller.run)
        assert [job_id(caller.submit()) for _ in range(2)] == [left, sandbox.ledger[1].id]


def test_the_next_run_gets_that_job_by_default(sandbox, caller):
    for _ in range(2):
        with replay("film"):
            assert time_out(caller.run) == sandbox.ledger[0].id
    assert sandbox.charges == 1


@pytest.mark.anyio
async def test_after_a_cancellation_inside_run_it_is_a_retry_by_default(sandbox, async_client):
    with replay("film"):
        await cancel_at_its_next(
            "status", sandbox, lambda: sume_transport.run_async(async_client, VIDEO, json=FOX)
        )
        await async_client.post(VIDEO, json=FOX)
    assert sandbox.charges == 1


@pytest.mark.anyio
async def test_after_a_cancellation_inside_wait_it_raises(sandbox, async_client):
    with replay("film"):
        response = await async_client.post(VIDEO, json=FOX)
        await cancel_at_its_next(
            "status", sandbox, lambda: sume_transport.wait_async(async_client, response)
        )
        with pytest.raises(SumeError, match="Nothing was sent"):
            await async_client.post(VIDEO, json=FOX)
    assert sandbox.charges == 1


@pytest.mark.parametrize(
    "opening",
    [
        "film = sume_transport.replay('film'); film.__enter__()",
        "def film():\n    with sume_transport.replay('film'): yield\nnext(run := film())",
    ],
    ids=["entered", "in a generator"],
)
def test_a_replay_that_is_still_open_at_exit_ends_cleanly(sandbox, scripts, tmp_path, opening):
    (temporary := tmp_path / "tmp").mkdir()
    scripts.environment["TMPDIR"] = str(temporary)
    first, rerun = (scripts.run(f"{opening}\n{SUBMIT}") for _ in range(2))
    (said,) = first.stderr.splitlines()
    assert said.startswith("Replay 'film' ended with 1 job still running")
    assert first.stdout == rerun.stdout
    assert list(temporary.iterdir()) == []
    assert sandbox.charges == 1
