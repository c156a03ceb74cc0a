"""The live line, as a terminal emulator shows it, and what a run says when it is stopped."""

import asyncio
import fcntl
import math
import os
import pty
import select
import signal
import struct
import subprocess
import sys
import termios
import textwrap
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

import sume_transport
from sume_transport import replay

from ..support import VIDEO, lose_a_submit, now, until

ROWS, COLUMNS = 8, 100
ONE_VIDEO = Path(__file__).parent.parent / "cli" / "unchanged" / "one_video.py"
WITH_A_TERMINAL = (
    "import fcntl, os, sys, termios; fcntl.ioctl(0, termios.TIOCSCTTY);"
    " os.execv(sys.argv[1], sys.argv[1:])"
)


class Terminal:
    def __init__(self, descriptor, process):
        pyte = pytest.importorskip("pyte")
        self.process = process
        self.screen = pyte.HistoryScreen(COLUMNS, ROWS, history=10_000)
        self.received = b""
        self._descriptor = descriptor
        self._stream = pyte.ByteStream(self.screen)

    def type(self, keys):
        os.write(self._descriptor, keys.encode())

    def read(self):
        waiting = select.poll()  # select() refuses the high descriptors of a long test run
        waiting.register(self._descriptor, select.POLLIN)
        while waiting.poll(0):
            chunk = os.read(self._descriptor, 65536)
            self.received += chunk
            self._stream.feed(chunk)

    def shows(self, text):
        """Whether the cursor's row has it."""
        self.read()
        return text in self.screen.display[self.screen.cursor.y]

    def has_ended(self):
        has_ended = self.process.poll() is not None
        self.read()
        return has_ended

    def lines(self):
        """All that a person could scroll back to, less the blank rows."""
        gone = ["".join(row[x].data for x in range(COLUMNS)) for row in self.screen.history.top]
        lines = (line.rstrip() for line in (*gone, *self.screen.display))
        return [line for line in lines if line]


@pytest.fixture
def on_terminal(sandbox, scripts):
    sandbox.poll_after = 0.05

    @contextmanager
    def on_terminal(*arguments):
        ours, its = pty.openpty()
        fcntl.ioctl(its, termios.TIOCSWINSZ, struct.pack("4H", ROWS, COLUMNS, 0, 0))
        command = [sys.executable, "-Sc", WITH_A_TERMINAL, sys.executable, *map(str, arguments)]
        options = dict.fromkeys(("stdin", "stdout", "stderr"), its)
        options |= {"env": {**scripts.environment, "TERM": "xterm"}, "start_new_session": True}
        with subprocess.Popen(command, **options) as process:
            try:
                yield Terminal(ours, process)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                os.close(ours)
                os.close(its)

    return on_terminal


def script(code):
    prelude = """
        import logging, multiprocessing, os, subprocess, sys, time, httpx, sume_transport
        def make(prompt):
            headers = {"x-api-key": os.environ["SUME_API_KEY"]}
            options = dict(base_url=os.environ["SUME_API_BASE_URL"], headers=headers, verify=False)
            client = sume_transport.enable(httpx.Client(**options))
            sume_transport.run(client, "/v1/video-router/generate", json={"prompt": prompt})
        """
    return "-c", textwrap.dedent(prelude) + textwrap.dedent(code)


def test_it_counts_the_work_of_children_and_tears_nobodys_lines(sandbox, on_terminal):
    program = script("""
        logging.basicConfig(format="%(message)s")
        outputs = (sys.stdout, sys.stderr, *logging.root.handlers)
        set_up = lambda: [vars(output).copy() for output in outputs]
        before = set_up()
        with sume_transport.replay("film"):
            assert multiprocessing.get_start_method(allow_none=True) is None
            with multiprocessing.get_context("fork").Pool(2) as pool:
                pool.map(make, ["a", "b"])
            for number in range(3):
                logging.warning("log %s", number)
                print("half", end="", flush=True)
                make(f"take {number}")
                print(" and half")
            if os.fork() == 0:
                print("a fork")
                sys.exit()
            os.wait()
        assert set_up() == before
        print("after")
        """)
    sandbox.job_seconds = math.inf
    with on_terminal("-Wignore", *program) as terminal:
        until(lambda: terminal.shows("film: 0 replayed, 0 done, 2 running, 0 waiting, 0 failed"))
        sandbox.job_seconds = 0
        sandbox.finish()
        until(terminal.has_ended)

    assert terminal.lines() == [
        *(line for number in range(3) for line in (f"log {number}", "half and half")),
        "a fork",
        "film: 0 replayed, 5 done, 0 running, 0 waiting, 0 failed, 4.95 USD",
        "after",
    ]


def test_a_prompt_and_another_programs_output_get_rows_of_their_own(on_terminal):
    program = script("""
        with sume_transport.replay("film"):
            make("a")
            subprocess.run(["echo", "child"])
            make("b")
            input("go on? ")
        """)
    with on_terminal(*program) as terminal:
        until(lambda: terminal.shows("go on?"))
        terminal.type("yes\n")
        until(terminal.has_ended)

    others = [line for line in terminal.lines() if not line.endswith(" USD")]
    assert others == ["child", "go on? yes"]


@pytest.mark.parametrize("pool", ["ThreadPoolExecutor", "ProcessPoolExecutor"])
def test_a_job_that_ends_in_the_background_leaves_a_prompt_alone(
    sandbox, on_terminal, tmp_path, pool
):
    program = script(f"""
        import builtins, concurrent.futures, pathlib
        before = builtins.input
        with sume_transport.replay("film"), concurrent.futures.{pool}(1) as pool:
            ended = pathlib.Path(sys.argv[1])
            pool.submit(make, "a").add_done_callback(lambda _: ended.touch())
            sys.stdin.readline()
            print("picked", input("which? "))
        assert builtins.input is before
        """)
    sandbox.job_seconds = math.inf
    with on_terminal(*program, tmp_path / "ended") as terminal:
        until(lambda: terminal.shows("1 running"))
        terminal.type("\n")
        until(lambda: terminal.shows("which?"))
        terminal.type("1")
        sandbox.finish()
        until((tmp_path / "ended").exists)
        terminal.type("2\n")
        until(terminal.has_ended)

    assert terminal.process.returncode == 0
    assert terminal.lines()[-3:] == [
        "which? 12",
        "picked 12",
        "film: 0 replayed, 1 done, 0 running, 0 waiting, 0 failed, 0.99 USD",
    ]


def test_a_job_that_ends_in_the_background_leaves_a_password_prompt_alone(
    sandbox, on_terminal, tmp_path
):
    program = script("""
        import concurrent.futures, getpass, pathlib
        with sume_transport.replay("film"), concurrent.futures.ThreadPoolExecutor(1) as pool:
            ended = pathlib.Path(sys.argv[1])
            pool.submit(make, "a").add_done_callback(lambda _: ended.touch())
            sys.stdin.readline()
            getpass.getpass("password? ")
        """)
    sandbox.job_seconds = math.inf
    with on_terminal(*program, tmp_path / "ended") as terminal:
        until(lambda: terminal.shows("1 running"))
        terminal.type("\n")
        until(lambda: terminal.shows("password?"))
        sandbox.finish()
        until((tmp_path / "ended").exists)
        assert terminal.shows("password?")
        terminal.type("secret\n")
        until(terminal.has_ended)

    assert terminal.lines()[-1].startswith("film: 0 replayed, 1 done")


def test_ctrl_c_under_the_command_says_what_is_still_billing(sandbox, on_terminal):
    sandbox.job_seconds = math.inf
    command = ("-m", "sume_transport", "run", "--replay", "my film", "--", sys.executable)
    with on_terminal(*command, ONE_VIDEO) as terminal:
        until(lambda: terminal.shows("1 running, 0 waiting, 0 failed, 0.99 USD"))
        terminal.type("\x03")
        until(terminal.has_ended)

    assert terminal.process.returncode == -signal.SIGINT
    assert terminal.received.decode().endswith(
        "Replay 'my film' ended with 1 job still running and billing. Run it again to get them back"
        " at no charge, or stop those that have not started with:"
        " sume-transport cancel 'my film'\r\n"
    )


def test_nothing_is_drawn_if_it_is_switched_off_or_stderr_is_no_terminal(on_terminal, tmp_path):
    program = script("""
        with sume_transport.replay("film", progress=False):
            make("a")
        os.dup2(os.open(sys.argv[1], os.O_WRONLY | os.O_CREAT), 2)
        with sume_transport.replay("film", progress=True):
            make("b")
        """)
    with on_terminal(*program, tmp_path / "log") as terminal:
        until(terminal.has_ended)
    assert (terminal.process.returncode, terminal.received) == (0, b"")
    assert (tmp_path / "log").read_bytes() == b""


@pytest.mark.slow
def test_a_notebook_gets_one_output_that_is_replaced_in_place(sandbox, scripts):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    sandbox.job_seconds, sandbox.poll_after = 0.6, 0.05
    _, code = script("""
        with sume_transport.replay("film"):
            make("a")
            logging.warning("between")
            make("b")
        """)
    cell = nbformat.v4.new_code_cell(code)
    nbclient.NotebookClient(nbformat.v4.new_notebook(cells=[cell])).execute(env=scripts.environment)

    line, log = cell.outputs
    assert line.data["text/plain"].startswith("film: 0 replayed, 2 done, 0 running, 0 waiting,")
    assert log.text == "WARNING:root:between\n"


def test_a_run_that_ends_early_counts_its_jobs_and_its_lost_replies(sandbox, caller, caplog):
    with pytest.raises(KeyboardInterrupt) as caught, replay("film"):
        caller.run()
        sandbox.job_seconds = math.inf
        caller.submit(), caller.submit()
        lose_a_submit(sandbox, caller)
        raise KeyboardInterrupt
    [warning] = caplog.messages
    assert caught.value.__notes__ == [warning]
    assert "2 jobs still running and billing and 1 job unconfirmed, which may bill" in warning


@pytest.mark.slow
def test_500_products_through_12_places_with_the_default_timeout(sandbox, monkeypatch, caplog):
    # In real time, since a clock that skips each task's waits would race ahead of the line.
    monkeypatch.setattr("sume_transport._clients.client.RUN_TIMEOUT", 10.0)
    sandbox.queue_places, sandbox.job_seconds, sandbox.poll_after = 12, 0.4, 0.1

    async def main():
        async with sume_transport.enable(sandbox.async_client()) as client:
            videos = ({"model": "motion", "prompt": f"product {n}"} for n in range(500))
            await asyncio.gather(*(sume_transport.run_async(client, VIDEO, json=v) for v in videos))

    began = now()
    with replay("catalogue") as catalogue:
        asyncio.run(main())

    assert now() - began > 1.5 * 10.0
    assert catalogue.bought == sandbox.charges == 500
    reasons = [message.rpartition("Reason: ")[2] for message in caplog.messages]
    assert reasons == ["queue_full."]
