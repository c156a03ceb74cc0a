"""`sume-transport run`, around real processes that have never heard of this library."""

import math
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import venv
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

import sume_transport
from sume_transport._bootstrap import HOOK, why_unprotected
from sume_transport.testing import faults

from ..support import PATIENCE, ROOT, until

UNCHANGED = Path(__file__).with_name("unchanged")
PYTHON = sys.executable
ONE_VIDEO = (PYTHON, UNCHANGED / "one_video.py")
REPLAY = ("--replay", "catalogue", "--")
LOUD = "sume-transport: NOT PROTECTED: "


class Command:
    def __init__(self, environment):
        self.environment = environment

    @contextmanager
    def started(self, *words, **options):
        """In a process group of its own, which gets `kill -9` when the block ends."""
        command = [PYTHON, "-m", "sume_transport", "run", *map(str, words)]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        options |= {"env": self.environment, "text": True, "process_group": 0, **pipes}
        with subprocess.Popen(command, **options) as process:
            try:
                yield process
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)

    def __call__(self, *words, stdin="", exit_code=0, **options):
        """Returns its stdout and its stderr."""
        with self.started(*words, **options) as process:
            out, err = process.communicate(stdin, PATIENCE)
        assert process.returncode == exit_code, err
        return out, err

    def kill_when(self, condition, *words):
        with self.started(*words) as process:
            until(lambda: condition() or process.poll() is not None)
            assert process.poll() is None, process.communicate()


@pytest.fixture
def run(scripts, tmp_path):
    return Command({**scripts.environment, "TMPDIR": str(tmp_path)})


def make_python(folder):
    """A virtual environment with nothing in it. Returns its Python and its site-packages."""
    venv.create(folder, symlinks=True)
    [packages] = folder.glob("lib/*/site-packages")
    return folder / "bin" / "python", packages


# What it saves


@pytest.mark.slow
@pytest.mark.parametrize("library", ["requests", "urllib"])
def test_a_pipeline_pays_for_16_of_16_through_three_kills(sandbox, run, tmp_path, library):
    photos, videos = tmp_path / "photos", tmp_path / "videos"
    photos.mkdir()
    videos.mkdir()
    for product in range(8):
        (photos / f"{product}.png").write_text(f"photo {min(product, 6)}")  # two are alike
    script = UNCHANGED / f"catalogue_{library}.py"
    assert "sume_transport" not in script.read_text()
    command = (*REPLAY, PYTHON, script, photos, videos)
    sandbox.job_seconds = 0.03

    def downloads():
        return sum(request.kind == "download" for request in sandbox.requests)

    sandbox.play(faults.ok(), faults.ok(), faults.hang())
    run.kill_when(lambda: sandbox.charges == 3, *command)  # in mid-submit
    run.kill_when(lambda: sandbox.charges >= 8, *command)
    sandbox.play(*[faults.ok()] * 6, faults.hang(), on="download")
    last_download = downloads() + 7
    run.kill_when(lambda: downloads() == last_download, *command)  # with the job delivered
    _, said = run(*command)

    assert "14 replayed (13.86 USD, paid earlier), 2 bought (1.98 USD)" in said.splitlines()[-1]
    assert len({video.read_bytes() for video in videos.iterdir()}) == 8
    assert sandbox.charges == 16

    _, said = run(*command)

    closing = "Replay 'catalogue': 16 replayed (15.84 USD, paid earlier), 0 bought (0.00 USD)."
    assert said == f"sume-transport: {closing}\n"
    assert sandbox.charges == 16


@pytest.mark.slow
def test_a_shell_loop_is_three_takes_and_free_on_a_rerun(sandbox, run):
    loop = (*REPLAY, "sh", "-c", 'for take in 1 2 3; do "$@"; done', "sh", *ONE_VIDEO)

    (first, _), (second, _) = run(*loop), run(*loop)

    assert len(set(first.splitlines())) == 3
    assert second == first
    assert sandbox.charges == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    "cap", [("--max-usd", "$1.98"), pytest.param(("--max-jobs", "2"), marks=pytest.mark.slow)]
)
def test_a_cap_stops_a_shell_loop_and_the_next_run_goes_on(sandbox, run, cap):
    loop = (*cap, *REPLAY, "sh", "-c", 'for take in 1 2 3; do "$@"; done', "sh", *ONE_VIDEO)

    first, said = run(*loop, exit_code=1)

    assert "HTTP Error 402" in said
    assert "run the program again to go on from here" in said
    assert "add funds" not in said
    assert len(sandbox.submits) == sandbox.charges == 2

    second, _ = run(*loop)

    assert second.startswith(first)
    assert sandbox.charges == 3


@pytest.mark.slow
def test_resume_gets_back_an_unfinished_job_and_no_finished_one(sandbox, run):
    sandbox.job_seconds = math.inf
    sandbox.play(faults.drop_reply())
    run.kill_when(lambda: any(each.kind == "job" for each in sandbox.requests), *ONE_VIDEO)
    sandbox.job_seconds = 0
    sandbox.finish()

    out, said = run("--resume", "--", *ONE_VIDEO)
    assert out == f"{sandbox.ledger[0].id} completed\n"
    assert said.startswith("sume-transport: Taking over")
    assert sandbox.charges == 1

    run("--resume", "--", *ONE_VIDEO)
    assert sandbox.charges == 2


@pytest.mark.parametrize(
    "setup", ["", "logging.basicConfig()", "logging.basicConfig(filename='x')"]
)
def test_a_failed_job_is_said_once_on_stderr_and_not_raised(sandbox, run, tmp_path, setup):
    sandbox.fail_next("validation")
    script = f"import logging, runpy, sys\n{setup}\nrunpy.run_path(sys.argv[1])"

    out, said = run(PYTHON, "-c", script, ONE_VIDEO[1], cwd=tmp_path)

    assert out.endswith(" failed\n")
    assert said.count("Sume job failed with validation") == said.count("Next step") == 1


# What passes through


def test_arguments_streams_descriptors_and_the_exit_code(run, tmp_path):
    script = "import sys; print(sys.argv[1:], input(), open(int(sys.argv[1])).read()); sys.exit(7)"
    (tmp_path / "extra").write_text("from a descriptor")
    with (tmp_path / "extra").open() as extra:
        arguments = [str(extra.fileno()), "--replay", "--", "-h", "a b", "", "$HOME", "猫"]
        options = {"stdin": "typed\n", "exit_code": 7, "pass_fds": [extra.fileno()]}
        out, said = run("--", PYTHON, "-c", script, *arguments, **options)

    assert (out, said) == (f"{arguments} typed from a descriptor\n", "")
    assert not list(tmp_path.glob("sume-*"))


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_arrives_once_whether_it_is_sent_to_us_or_to_the_group(run, send):
    script = """if True:
        import signal
        awaited = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1}
        signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
        print("ready", flush=True)
        while True:
            print(signal.sigwait(awaited).name, flush=True)
        """
    with run.started(PYTHON, "-c", script) as process:
        assert process.stdout.readline() == "ready\n"
        for name in ("SIGINT", "SIGTERM", "SIGINT", "SIGHUP"):
            send(process.pid, signal.Signals[name])
            assert process.stdout.readline() == f"{name}\n"
            process.send_signal(signal.SIGUSR1)  # a second copy would come before this
            assert process.stdout.readline() == "SIGUSR1\n"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_that_ends_one_ends_both(run, number):
    with run.started(*REPLAY, PYTHON, "-uc", "import time; print(); time.sleep(600)") as process:
        process.stdout.readline()
        process.send_signal(number)
        _, said = process.communicate(timeout=PATIENCE)  # its pipes close once all have ended

    assert process.returncode == -number
    assert ("Replay 'catalogue'" in said) == (number != signal.SIGKILL)


@pytest.mark.slow
def test_a_signal_that_nohup_ignores_stays_ignored(run):
    script = "import signal; print(signal.getsignal(signal.SIGHUP).name)"
    out, _ = run(
        PYTHON, "-c", script, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN)
    )
    assert out == "SIG_IGN\n"


@pytest.mark.parametrize("ending", ["", "import a_missing_module"])
def test_the_users_own_sitecustomize_runs_too(sandbox, run, tmp_path, ending):
    own = tmp_path / "own"
    own.mkdir()
    (own / "sitecustomize.py").write_text(f"import sys; sys.customized = True\n{ending}")
    path = run.environment.get("PYTHONPATH", str(ROOT))
    run.environment["PYTHONPATH"] = os.pathsep.join([str(own), path])
    script = f"import runpy, sys; assert sys.customized and {HOOK!r} not in sys.path; "
    sandbox.play(faults.drop_reply())

    _, said = run(PYTHON, "-c", script + "runpy.run_path(sys.argv[1])", ONE_VIDEO[1])

    assert said.count("a_missing_module") == (2 if ending else 0)  # in our process and the script's
    assert sandbox.charges == 1


@pytest.mark.parametrize("start", [["project/main.py"], ["-m", "main"]])
def test_a_script_still_gets_its_own_module_that_has_a_standard_name(run, tmp_path, start):
    project = tmp_path / "project"
    project.mkdir()
    for name in ("secrets", "sqlite3"):
        (project / f"{name}.py").write_text("OWN = True")
    (project / "main.py").write_text("import secrets, sqlite3; print(secrets.OWN, sqlite3.OWN)")

    command = ("sh", "-c", 'cd "$0" && "$@"', project if "-m" in start else tmp_path, PYTHON)
    assert run(*command, *start) == ("True True\n", "")


# A Python that cannot be protected


def test_a_python_without_the_library_says_so_and_buys_nothing(sandbox, run, tmp_path):
    python, _ = make_python(tmp_path / "other")

    out, said = run(python, "-c", "print('a tool that has no use for Sume')")
    assert out == "a tool that has no use for Sume\n"
    assert said.startswith(f"{LOUD}{python} cannot import sume_transport")

    _, said = run("sh", "-c", '"$@" 2>/dev/null', "sh", python, ONE_VIDEO[1], exit_code=1)
    assert said.startswith(f"{LOUD}{python} cannot import sume_transport")

    lookup = "import sys; sys.audit('socket.getaddrinfo', 'api.sume.com', 443, 0, 0, 0)"
    _, said = run(python, "-c", lookup, exit_code=1)
    assert "stopped an unprotected call to Sume" in said
    assert sandbox.requests == []


def test_a_journal_is_found_from_whatever_folder_the_script_moves_to(sandbox, run, tmp_path):
    (tmp_path / "below").mkdir()
    moving = ("sh", "-c", 'cd below && "$@"', "sh", *ONE_VIDEO)
    run("--journal", "mine.db", *REPLAY, *moving, cwd=tmp_path)
    assert (
        len(sume_transport.jobs("catalogue", journal=tmp_path / "mine.db")) == sandbox.charges == 1
    )


def test_a_journal_that_cannot_be_used_buys_nothing(sandbox, run):
    run.environment["SUME_TRANSPORT_JOURNAL"] = "nonsense://journal"
    _, said = run(*ONE_VIDEO, exit_code=1)
    assert "journal" in said
    assert sandbox.requests == []


def test_a_python_that_would_skip_the_hook_is_not_run(sandbox, run):
    _, said = run(PYTHON, "-uS", ONE_VIDEO[1], exit_code=2)
    assert said.endswith("-S skips the start-up hook. Leave out -S.\n")
    assert sandbox.requests == []


def test_a_child_that_is_started_without_the_environment_is_reported(run):
    script = "import subprocess, sys; subprocess.run([sys.executable, '-c', ''], env={})"
    _, said = run(PYTHON, "-c", script)
    assert said.startswith(f"{LOUD}{PYTHON} is given an environment without our PYTHONPATH")


def test_a_command_with_no_protected_python_under_it_is_reported(run):
    _, said = run("sh", "-c", '"$0" -S -c pass', PYTHON)
    assert said.startswith(f"{LOUD}no Python process under this command")


@pytest.mark.slow
@pytest.mark.parametrize("start", ['PYTHONPATH=src "$0" "$1"', '"$0" -I "$1"'])
def test_the_wheels_pth_file_protects_a_python_that_ignores_our_path(sandbox, run, tmp_path, start):
    python, packages = make_python(tmp_path / "installed")
    (packages / "_library.pth").write_text(f"{ROOT}\n{sysconfig.get_path('purelib')}")
    for name in ("sume_transport.pth", "_sume_transport_start.py"):
        shutil.copy(Path(HOOK).with_name(name), packages)
    sandbox.play(faults.drop_reply())

    _, said = run("sh", "-c", start, python, ONE_VIDEO[1])

    assert (said, sandbox.charges) == ("", 1)
    outside = "import sys; assert not any('sume' in name for name in sys.modules)"
    assert subprocess.run([python, "-c", outside], capture_output=True).stderr == b""


@pytest.mark.parametrize(
    ("command", "flag"),
    [
        ("/other/python3.12 -I x.py", "-I"),
        ("/other/python -uE x.py", "-E"),
        ("/other/python -W error -X dev -S x.py", "-S"),
        ("/other/python -Im tool", "-I"),
        ("/other/python -Wignore::ImportWarning x.py", None),
        ("/other/python x.py -I", None),
        ("/other/python -m tool -S", None),
        ("/other/python - -S", None),
        ("grep -E python", None),
    ],
)
def test_only_the_interpreters_own_flags_count(command, flag):
    problem = why_unprotected(command.split(), {"PYTHONPATH": HOOK})
    assert problem.endswith(f"Leave out {flag}.") if flag else problem is None


# Wrong usage


@pytest.mark.parametrize(
    ("words", "exit_code", "complaint"),
    [
        (["--", "no-such-command"], 127, "no-such-command: command not found"),
        (["one_video.py"], 127, "put python first: -- python one_video.py"),
        ([ONE_VIDEO[1]], 126, "Permission denied"),
        (["--replay", "catalogue"], 2, "Name a command"),
        (["--replay", " ", "--", "true"], 2, "name must not be empty"),
        ([*REPLAY, "no-such-command"], 127, "command not found"),
        (["--max-jobs", "5", "--", *ONE_VIDEO], 2, "need --replay NAME"),
        (["--max-usd", "-5", *REPLAY, *ONE_VIDEO], 2, "--max-usd must be an amount in USD"),
        (["--max-usd", "", *REPLAY, *ONE_VIDEO], 2, "such as 25 or 0.50, not ''"),
        (["--max-jobs", "2.5", *REPLAY, *ONE_VIDEO], 2, "--max-jobs must be a whole number"),
    ],
)
def test_wrong_usage_is_one_line(sandbox, run, words, exit_code, complaint):
    _, said = run(*words, exit_code=exit_code)
    [line] = said.splitlines()
    assert complaint in line
    assert sandbox.requests == []


def test_a_script_whose_interpreter_is_missing_is_not_called_missing_itself(run, tmp_path):
    script = tmp_path / "make"
    script.write_text("#!/no/such/python")
    script.chmod(0o755)
    _, said = run(script, exit_code=126)
    assert said.endswith("the program on its #! line was not found\n")


def test_replays_do_not_nest(run):
    _, said = run(*REPLAY, PYTHON, "-m", "sume_transport", "run", *REPLAY, "true", exit_code=2)
    assert "runs do not nest" in said.splitlines()[0]


def test_help(run):
    out, _ = run("--help")
    assert "[--resume] [--replay NAME [--max-usd N] [--max-jobs N]]" in out
