"""Recipes in docs/recipes.md, each on its real framework. `make frameworks` installs them."""

import ast
import importlib.util
import math
import os
import subprocess
import sys

import pytest

from sume_transport.testing import faults

from ..steps import page
from ..support import PATIENCE, until

pytestmark = pytest.mark.plain_python

NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS": "false",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
}


def needs(*modules):
    is_missing = not all(map(importlib.util.find_spec, modules))
    may_skip = not os.environ.get("SUME_TEST_FRAMEWORKS")
    return pytest.mark.skipif(is_missing and may_skip, reason="`make frameworks` runs it")


@pytest.fixture(autouse=True)
def project(sandbox, scripts, tmp_path, monkeypatch):
    """The page's files are in the current folder, and no framework sees the machine's settings."""
    page.write_files(tmp_path)
    monkeypatch.chdir(tmp_path)
    sandbox.poll_after = 0
    theirs = ("PREFECT_", "LANGSMITH_", "LANGCHAIN_", "JUPYTER", "IPYTHON")
    kept = {name: it for name, it in scripts.environment.items() if not name.startswith(theirs)}
    scripts.environment = kept | NO_TELEMETRY | {"HOME": str(tmp_path), "TMPDIR": str(tmp_path)}


def jobs_in(printed):
    return ast.literal_eval(printed.splitlines()[-1])


def ledger(sandbox):
    return [job.id for job in sandbox.ledger]


def downloads(sandbox):
    return [request.status for request in sandbox.requests if request.kind == "download"]


@needs("tenacity")
def test_a_tenacity_retry_around_two_stages_costs_two_jobs(sandbox, scripts, tmp_path):
    sandbox.play(faults.ok(), faults.error("invalid_request"))  # the first attempt's second stage
    sandbox.play(faults.reply(403), on="download")  # the second attempt's download
    scripts.python("retried.py")
    assert downloads(sandbox) == [403, 200]
    assert (tmp_path / "s01.mp4").exists()
    assert sandbox.charges == 2


@needs("joblib")
def test_joblibs_kept_workers_join_each_run(sandbox, scripts):
    script = """
        import runpy
        from joblib import Parallel, delayed
        from multiprocessing import active_children
        from sume_transport import replay

        def take(_):
            import studio
            return studio.still("a fox").id

        def in_parallel(function, count):
            return Parallel(n_jobs=2)(delayed(function)(n) for n in range(count))

        in_parallel(abs, 2)
        workers = {child.pid for child in active_children()}
        for _ in range(2):
            runpy.run_path("parallel.py", run_name="__main__")
        for _ in range(2):
            with replay("takes"):
                print(sorted(in_parallel(take, 4)))
        assert workers and workers == {child.pid for child in active_children()}
        try:
            in_parallel(take, 1)
        except RuntimeError as error:
            print(error)
        """
    steps, steps_again, takes, takes_again, late = scripts.run_plain(script).stdout.splitlines()
    assert (steps, takes) == (steps_again, takes_again)
    assert jobs_in(takes) == sorted(ledger(sandbox)[4:])
    assert "replay('takes') has ended" in late
    assert sandbox.charges == 4 + 4


class Notebook:
    def __init__(self, manager):
        self.manager = manager
        self._connect()

    def _connect(self):
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(PATIENCE)

    def run(self, cell):
        """Returns what the cell printed."""
        messages = []
        reply = self.client.execute_interactive(cell, timeout=PATIENCE, output_hook=messages.append)
        assert reply["content"]["status"] == "ok", reply["content"]
        outputs = [message["content"] for message in messages]
        return "".join(each["text"] for each in outputs if each.get("name") == "stdout")

    def interrupt(self, cell, when):
        request = self.client.execute(cell, stop_on_error=False)
        until(when)
        self.manager.interrupt_kernel()
        replies = iter(lambda: self.client.get_shell_msg(timeout=PATIENCE), None)
        reply = next(each for each in replies if each["parent_header"]["msg_id"] == request)
        assert reply["content"]["ename"] == "KeyboardInterrupt"

    def restart(self, cell, when):
        """As after a crash, the kernel is killed in the middle of the cell."""
        self.client.execute(cell)
        until(when)
        self.client.stop_channels()
        self.manager.restart_kernel(now=True)
        self._connect()


@pytest.fixture
def notebook(project, scripts, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    from jupyter_client import KernelManager

    manager = KernelManager(ip="127.0.0.1", connection_file=str(tmp_path / "kernel.json"))
    manager.start_kernel(env=scripts.environment)
    try:
        notebook = Notebook(manager)
        yield notebook
        notebook.client.stop_channels()
    finally:
        manager.shutdown_kernel(now=True)


@needs("ipykernel", "jupyter_client")
def test_a_cell_is_interrupted_restarted_and_run_again_for_nothing(sandbox, notebook):
    cell = page.FILES["cell.py"]
    sandbox.job_seconds = math.inf
    notebook.interrupt(cell, when=lambda: len(sandbox.ledger) == 1)
    sandbox.finish()
    notebook.restart(cell, when=lambda: len(sandbox.ledger) == 2)
    sandbox.job_seconds = 0
    sandbox.finish()
    assert jobs_in(notebook.run(cell)) == jobs_in(notebook.run(cell)) == ledger(sandbox)
    assert sandbox.charges == 3


@needs("ipykernel", "jupyter_client")
def test_so_is_a_cell_that_holds_a_replay_and_a_pool(sandbox, notebook):
    cell = page.FILES["film.py"]
    sandbox.job_seconds = math.inf
    notebook.restart(cell, when=lambda: len(sandbox.ledger) == 2)
    sandbox.job_seconds = 0
    sandbox.finish()
    for _ in range(2):
        notebook.run(cell)
    assert sandbox.charges == 8
    notebook.run(page.FILES["cell.py"])  # the next cell is no part of the run that has ended
    assert sandbox.charges == 8 + 3


@needs("prefect")
def test_a_task_that_prefect_retries_buys_nothing_again(sandbox, scripts, tmp_path):
    sandbox.play(faults.reply(403), faults.reply(403), on="download")
    environment = scripts.environment | {
        "PREFECT_HOME": str(tmp_path / "prefect"),
        "PREFECT_SERVER_EPHEMERAL_ENABLED": "true",  # which listens on 127.0.0.1
        "PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS": str(PATIENCE * 6),
    }
    command = [sys.executable, "orchestrated.py"]
    done = subprocess.run(command, env=environment, capture_output=True, timeout=PATIENCE * 8)
    assert done.returncode == 0, done.stderr
    assert sorted(downloads(sandbox)) == [200, 200, 403, 403]
    assert (tmp_path / "s01.mp4").read_bytes() != (tmp_path / "s02.mp4").read_bytes()
    assert sandbox.charges == 4


@needs("langgraph")
def test_a_graph_that_resumes_from_its_checkpoint_gets_a_new_take_each_round(sandbox, scripts):
    for answer in ([], ["no"], ["no"], ["yes"]):
        takes = jobs_in(scripts.python("agent.py", *answer).stdout)
    assert takes == ledger(sandbox)
    assert sandbox.charges == 3
