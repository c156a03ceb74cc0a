"""The hook of `sume-transport run`: it loads the library late, and yet always in time."""

import os
import pkgutil
import runpy
import shutil
import signal
import subprocess
import sys
import sysconfig
import textwrap
import venv
from pathlib import Path

import pytest

from sume_transport._bootstrap import HOOK, VARIABLE, environment_for
from sume_transport._cli import run
from sume_transport._redaction.hooks import HOOKS
from sume_transport.testing import Sandbox, faults

from ..support import PATIENCE, ROOT, VIDEO

pytestmark = pytest.mark.plain_python

BOOTSTRAP = Path(HOOK).parent
SECRET = "sume_live_Zk3vQ8mW1xT5aB7cD9eF2gH4"
SUBMIT = f"""
import urllib.request
headers = {{"authorization": "Bearer {Sandbox.API_KEY}", "content-type": "application/json"}}
request = urllib.request.Request(sys.argv[1] + {VIDEO!r}, b'{{"prompt": "a fox"}}', headers)
urllib.request.urlopen(request)
"""


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project").mkdir()
    return tmp_path / "project"


@pytest.fixture
def under_hook(project, tmp_path, url, monkeypatch):
    """Runs a script in the environment that the command gives it."""
    monkeypatch.setenv("SUME_API_BASE_URL", url)

    def run(*parts):
        script = project / "main.py"
        script.write_text("\n".join(["import os, sys", *map(textwrap.dedent, parts)]))
        environment = environment_for(tmp_path, resume=False)
        options = {"capture_output": True, "text": True, "timeout": PATIENCE, "cwd": tmp_path}
        return subprocess.run([sys.executable, script, url], env=environment, **options)

    return run


@pytest.fixture
def assert_protected(sandbox, under_hook):
    """After this code, a submit whose reply is lost must be retried with its key."""

    def check(code, afterwards=""):
        sandbox.play(faults.drop_reply())
        done = under_hook(code, SUBMIT, afterwards)
        assert (done.returncode, done.stderr) == (0, "")
        assert (len(sandbox.submits), sandbox.charges) == (2, 1)

    return check


def test_a_tool_that_makes_no_request_never_loads_the_library(under_hook, tmp_path):
    done = under_hook("""
        import asyncio, importlib.util, logging, subprocess, threading, traceback, warnings
        logging.getLogger("tool").debug("not written")
        assert importlib.util.find_spec("httpx").origin.endswith("__init__.py")
        assert sys.excepthook is sys.__excepthook__
        assert type(logging.__spec__.loader).__name__ == "SourceFileLoader"
        print("sume_transport" in sys.modules)
    """)

    assert (done.stdout, done.stderr) == ("False\n", "")
    assert (tmp_path / "protected").exists()


@pytest.mark.parametrize(
    "library", sorted({name.split(".")[0] for name in HOOKS} - sys.stdlib_module_names)
)
def test_it_loads_before_each_library_that_it_masks(under_hook, project, library):
    (project / f"{library}.py").write_text("import sys; print('sume_transport' in sys.modules)")

    assert under_hook(f"import {library}").stdout == "True\n"


@pytest.mark.parametrize(
    "writing",
    [
        "import logging; logging.error('%s', secret)",
        "import warnings; warnings.warn(secret)",
        "import traceback; traceback.print_exception(OSError(secret))",
        "import threading; threading.Thread(target=open, args=[secret]).start()",
        "type('Thing', (), {'__del__': lambda self: open(secret)})()",
        "open(secret)",
        "earlier = sys.excepthook; sys.excepthook = lambda *error: earlier(*error); open(secret)",
    ],
)
def test_the_very_first_thing_that_is_written_is_masked(under_hook, writing):
    said = under_hook(f"secret = {SECRET!r}", writing).stderr

    assert "sume_live_[redacted]" in said
    assert SECRET not in said


def test_a_program_that_ctrl_c_ends_is_masked_and_still_dies_of_the_signal(under_hook):
    done = under_hook(f"raise KeyboardInterrupt({SECRET!r})")

    assert done.returncode == -signal.SIGINT
    assert done.stderr.endswith("KeyboardInterrupt: sume_live_[redacted]\n")


@pytest.mark.parametrize("library", ["httpx", "requests", "sentry_sdk", "sume_transport"])
def test_whichever_library_comes_first_is_imported_once(assert_protected, library):
    assert_protected(f"import {library}", f"assert {library} is sys.modules[{library!r}]")


def test_threads_that_import_at_once_are_protected(assert_protected):
    assert_protected("""
        from concurrent.futures import ThreadPoolExecutor
        list(ThreadPoolExecutor().map(__import__, ["urllib.request", "sume_transport", "requests"]))
    """)


def test_the_scripts_own_modules_neither_hide_ours_nor_are_hidden(assert_protected, project):
    for name in ("secrets", "sqlite3", "platformdirs"):
        (project / f"{name}.py").write_text("OWN = True")

    assert_protected(
        "import secrets as early",
        "import platformdirs, secrets; assert secrets is early and platformdirs.OWN",
    )


def test_settings_are_those_that_python_started_with(assert_protected, tmp_path, monkeypatch):
    monkeypatch.setenv("SUME_TRANSPORT_JOURNAL", "relative.sqlite3")

    assert_protected(
        "os.environ.clear(); os.environ['OWN'] = '1'; os.chdir('project')",
        "assert dict(os.environ) == {'OWN': '1'} and os.getcwd().endswith('project')",
    )

    assert (tmp_path / "relative.sqlite3").exists()


@pytest.mark.parametrize(("line", "exit_code"), [("import", 0), ("# import", 2)])
def test_a_pth_file_counts_only_if_python_obeys_it(tmp_path, line, exit_code):
    venv.create(tmp_path / "venv", symlinks=True)
    python = tmp_path / "venv/bin/python"
    [packages] = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "_library.pth").write_text(f"{ROOT}\n{sysconfig.get_path('purelib')}")
    shutil.copy(BOOTSTRAP / "_sume_transport_start.py", packages)
    pth = (BOOTSTRAP / "sume_transport.pth").read_text()
    (packages / "sume_transport.pth").write_text(pth.replace("\nimport", f"\n{line}"))
    starts_another = f"import subprocess; subprocess.run([{str(python)!r}, '-I', '-c', ''])"

    done = subprocess.run(
        [python, "-m", "sume_transport", "run", python, "-I", "-c", starts_another],
        capture_output=True,
        text=True,
    )

    assert done.returncode == exit_code
    assert "Leave out -I" in done.stderr if exit_code else done.stderr == ""


@pytest.mark.parametrize("under_the_command", [False, True])
def test_the_start_file_names_a_function_that_adds_the_hook(monkeypatch, under_the_command):
    monkeypatch.syspath_prepend(BOOTSTRAP)
    if under_the_command:
        monkeypatch.setenv(VARIABLE, "reports")

    pkgutil.resolve_name((BOOTSTRAP / "sume_transport.start").read_text().strip())()

    assert (sys.path[0] == HOOK) == under_the_command


def test_on_windows_the_command_is_looked_up_on_the_path_first(monkeypatch):
    with monkeypatch.context() as windows:
        windows.setattr(sys, "platform", "win32")
        supervise = runpy.run_path(run.__file__, run_name=run.__name__)["_supervise"]
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr(subprocess, "call", lambda command, env: command)
    folder, name = os.path.split(sys.executable)

    assert supervise([name, "make.py"], {"PATH": folder}) == [sys.executable, "make.py"]
