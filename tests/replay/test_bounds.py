"""Which threads, tasks and processes are in a run, and what becomes of those that outlive it."""

import asyncio
import shutil
import tempfile
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import sume_transport
from sume_transport import JournalError, replay, step
from sume_transport.testing import faults

from ..support import AUTH, FOX, PATIENCE, VIDEO, http, job_id, until

ENDED = r"replay\('film'\) has ended"


def shot(n):
    return {"prompt": f"shot {n}"}


@pytest.fixture
def portal():
    """Blocking clients only."""


@pytest.fixture
def program(sandbox, scripts, tmp_path, tmp_path_factory):
    """Runs a file, which a spawned worker can import, and returns the lines that it printed."""
    sandbox.poll_after = 0
    temporary = tmp_path_factory.mktemp("t")  # short, since a fork server's socket goes there
    scripts.environment["TMPDIR"] = str(temporary)

    def program(code, *arguments):
        file = tmp_path / "program.py"
        file.write_text(_PRELUDE + textwrap.dedent(code))
        return scripts.python(file, *arguments).stdout.splitlines()

    return program


_PRELUDE = f"""
import multiprocessing, os, shutil, subprocess, sys, tempfile, time
from concurrent.futures import ProcessPoolExecutor
import {http.__name__} as httpx
import sume_transport
from sume_transport import replay

def connect():
    options = dict(base_url=os.environ["SUME_API_BASE_URL"], headers={AUTH!r}, verify=False)
    return sume_transport.enable(httpx.Client(**options))

def submit(prompt="a fox", **settings):
    try:
        reply = connect().post({VIDEO!r}, json=dict(prompt=prompt), extensions=dict(sume=settings))
    except Exception as error:
        return str(error)
    return reply.extensions["sume"].job_id
"""


# Order


def test_tasks_get_takes_in_the_order_of_their_calls(sandbox, skipping, url, caplog):
    async def gather(client, sizes):
        # The same JSON, but a long body is hashed on a thread, and so is ready later.
        bodies = [b'{"prompt": "a fox"}' + b" " * size for size in sizes]
        headers = {"content-type": "application/json"}
        posts = [client.post(VIDEO, content=body, headers=headers) for body in bodies]
        return list(map(job_id, await asyncio.gather(*posts)))

    async def run(*sizes):
        async with http.AsyncClient(base_url=url, headers=AUTH, verify=False) as client:
            with replay("film"):
                return await gather(sume_transport.enable(client, base_url=url), sizes)

    assert asyncio.run(run(0, 0, 0)) == asyncio.run(run(1_000_000, 100_000, 0))
    assert sandbox.charges == 3
    assert "step()" not in caplog.text


@pytest.mark.parametrize(("prompts", "warnings"), [("aaaa", 1), ("abcd", 0)])
def test_threads_that_share_a_requests_takes_get_one_warning(caller, caplog, prompts, warnings):
    together = threading.Barrier(4)

    def submit(prompt):
        together.wait(PATIENCE)
        return caller.submit(json=shot(prompt))

    with replay("film"), ThreadPoolExecutor(4) as pool:
        assert len(set(map(job_id, pool.map(submit, prompts)))) == 4
    assert caplog.text.count("Put step() around") == warnings


# Threads and tasks that outlive the run


@pytest.mark.parametrize("stop", [ValueError, KeyboardInterrupt])
def test_work_that_is_still_queued_on_threads_raises_and_is_bought_once(sandbox, caller, stop):
    ended = threading.Event()

    def work(n):
        assert n < 3 or ended.wait(PATIENCE)
        return caller.run(json=shot(n))

    with ThreadPoolExecutor(2) as pool:
        with pytest.raises(stop), replay("film"):
            futures = [pool.submit(work, n) for n in range(20)]
            [future.result() for future in futures[:3]]
            raise stop
        ended.set()
    for future in futures[3:]:
        with pytest.raises(RuntimeError, match=ENDED):
            future.result()

    with ThreadPoolExecutor(2) as pool, replay("film"):
        list(pool.map(work, range(20)))
    assert sandbox.charges == 20


def test_so_do_the_tasks_of_a_gather_on_a_loop_that_lives_on(sandbox, skipping, url):
    async def film(client, breaks_at):
        places = asyncio.Semaphore(2)

        async def work(n):
            async with places:
                if n == breaks_at:
                    raise ValueError
                await sume_transport.run_async(client, VIDEO, json=shot(n))

        with replay("film"):
            await asyncio.gather(*map(work, range(20)))

    async def notebook():
        async with http.AsyncClient(base_url=url, headers=AUTH, verify=False) as client:
            sume_transport.enable(client, base_url=url)
            with pytest.raises(ValueError):
                await film(client, breaks_at=3)
            await asyncio.wait(asyncio.all_tasks() - {asyncio.current_task()})
            assert sandbox.charges < 6
            await film(client, breaks_at=None)

    asyncio.run(notebook())
    assert sandbox.charges == 20


def test_a_submit_that_is_in_flight_at_the_end_gets_its_job_and_so_does_the_next_run(
    sandbox, connect_in_real_time
):
    caller = connect_in_real_time(max_wait=2)
    sandbox.play(faults.hang(0.5))
    with ThreadPoolExecutor() as pool, replay("film"):
        late = pool.submit(caller.submit)
        until(lambda: sandbox.ledger)
    with replay("film"):
        assert job_id(caller.submit()) == job_id(late.result())
    assert len(sandbox.submits) == 1


def test_a_submit_that_has_no_number_yet_at_the_end_says_that_the_run_has_ended(sandbox, caller):
    began, ended = threading.Event(), threading.Event()

    def body():
        began.set()
        assert ended.wait(PATIENCE)
        yield b"{}"

    with ThreadPoolExecutor() as pool:
        with replay("film"):
            late = pool.submit(caller.post, VIDEO, content=body())
            assert began.wait(PATIENCE)
        ended.set()
    with pytest.raises(RuntimeError, match=ENDED):
        late.result()
    assert sandbox.charges == 0


def test_a_step_does_not_excuse_such_work_and_an_operation_does(sandbox, caller):
    with ThreadPoolExecutor(1) as pool:
        with replay("film"):
            pool.submit(caller.submit).result()
        with pytest.raises(RuntimeError, match=ENDED):
            pool.submit(caller.submit, step="s01").result()
        pool.submit(caller.submit, operation="order-42").result()
    assert sandbox.charges == 2


def test_the_program_itself_and_its_new_threads_go_on_as_before(sandbox, caller):
    with replay("film"):
        caller.submit()
    caller.submit()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(caller.submit).result()
    assert sandbox.charges == 3


def test_a_kept_thread_is_in_the_next_run(sandbox, caller):
    with ThreadPoolExecutor(1) as pool:
        for _ in range(2):
            with replay("film"):
                pool.submit(caller.submit).result()
    assert sandbox.charges == 1


# Processes


@pytest.mark.parametrize(
    "method",
    ["fork", *(pytest.param(each, marks=pytest.mark.slow) for each in ("spawn", "forkserver"))],
)
def test_workers_are_in_each_run_whenever_they_were_started(sandbox, program, method):
    first, late, second, new_pool = program(
        """
        if __name__ == "__main__":
            context = multiprocessing.get_context(sys.argv[1])
            with ProcessPoolExecutor(1, context) as pool:
                pool.submit(os.getpid).result()
                with replay("film"):
                    print(list(pool.map(submit, "aab")))
                print(pool.submit(submit).result())
                with replay("film"):
                    print(list(pool.map(submit, "aab")))
            with ProcessPoolExecutor(1, context) as pool:
                print(pool.submit(submit).result())
        """,
        method,
    )
    assert first == second
    assert "replay('film') has ended, and this worker" in late
    assert new_pool == sandbox.ledger[3].id
    assert sandbox.charges == 4


@pytest.mark.parametrize(
    "method",
    ["fork", *(pytest.param(each, marks=pytest.mark.slow) for each in ("spawn", "forkserver"))],
)
def test_a_worker_that_replaces_one_of_the_runs_raises_too(sandbox, program, method):
    lines = program(
        """
        if __name__ == "__main__":
            with multiprocessing.get_context(sys.argv[1]).Pool(1, maxtasksperchild=1) as pool:
                with replay("film"):
                    pool.apply(submit)
                for _ in range(2):
                    print(pool.apply(submit))
        """,
        method,
    )
    assert ["has ended" in line for line in lines] == [True, True]
    assert sandbox.charges == 1


def test_a_child_that_submits_after_its_run_raises(sandbox, program):
    [said] = program(
        """
        ended, tell = os.pipe()
        with replay("film"):
            if os.fork() == 0:
                os.read(ended, 1)
                print(submit(), flush=True)
                os._exit(0)
        os.write(tell, b".")
        os.wait()
        """
    )
    assert "replay('film') has ended, and this process" in said
    assert sandbox.charges == 0


def test_a_command_that_the_run_starts_shares_its_count(sandbox, program):
    script = """
        if sys.argv[1:]:
            sys.exit(print(submit()))
        with replay("film"):
            print(submit(), flush=True)
            subprocess.run([sys.executable, __file__, "child"], check=True)
        with replay("film"):
            print(submit(), submit(), sep="\\n")
        """
    assert program(script) == [job.id for job in sandbox.ledger] * 2
    assert sandbox.charges == 2


@pytest.mark.slow
@pytest.mark.parametrize("resume", [False, True])
def test_recycled_workers_that_each_wait_for_one_job_and_hand_one_off(sandbox, program, resume):
    """`resume=True` says that the program waits for each job, unless it reports to a webhook."""
    first, second = program(
        f"""
        def work(_):
            client = sume_transport.enable(connect(), resume={resume})
            body = {FOX!r} | ({{"mode": "webhook"}} if {resume} else {{}})
            waited_for = sume_transport.run(client, {VIDEO!r}, json=body)
            return waited_for.id, client.post({VIDEO!r}, json=body).extensions["sume"].job_id

        for _ in range(2):
            recycling = multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1)
            with recycling as pool, replay("film"):
                print(pool.map(work, range(2), chunksize=1), flush=True)
        """
    )
    assert first == second
    assert sandbox.charges == 4


# The run's temporary files


@pytest.mark.parametrize("what", ["everything", "owners", "run.sqlite3"])
def test_if_they_are_cleaned_away_the_next_submit_says_so(
    sandbox, caller, tmp_path, monkeypatch, what
):
    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    with replay("film"):
        first = job_id(caller.submit())
        [folder] = filter(Path.is_dir, temporary.iterdir())
        shutil.rmtree(folder) if what == "everything" else (folder / what).unlink()
        with pytest.raises(JournalError, match=r"temporary files .* have been deleted"):
            caller.submit()
        with pytest.raises(JournalError, match="have been deleted"), step("s01"):
            caller.submit()
        assert caller.wait(first).id == first
    with replay("film"):
        assert caller.run().id == first != caller.run().id
    assert sandbox.charges == 2


def test_so_does_a_workers(sandbox, program):
    _, *errors = program(
        """
        context = multiprocessing.get_context("fork")
        with replay("film"), context.Pool(1) as pool:
            print(pool.apply(submit), flush=True)
            shutil.rmtree(tempfile.gettempdir())
            print(pool.apply(submit), flush=True)
            with context.Pool(1) as new_pool:
                print(new_pool.apply(submit))
        """
    )
    assert ["temporary files" in error and "cleaned" in error for error in errors] == [True, True]
    assert sandbox.charges == 1
