"""`sume-transport run`: start a command under our hook, wait for it, and end as it did.

`_bootstrap` says how the hook reaches each Python process under the command.
"""

import logging
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from queue import SimpleQueue
from typing import NoReturn

from .._about import logger
from .._bootstrap import environment_for, show_log, why_unprotected
from .._keys.runs import replay
from .._keys.spending import Cap
from .._redaction.text import printable
from .._settings import amount
from ..journals._open import VARIABLE, full_location
from .console import Failure

_NONE_PROTECTED = (
    "no Python process under this command started our hook. Only Python programs can be protected,"
    " and they must inherit the environment and run without -S."
)
_CAP_WITHOUT_REPLAY = (
    "--max-usd and --max-jobs need --replay NAME, so that the next run can go on from where the cap"
    " stopped this one."
)


def run(
    words: list[str],
    journal: str | None,
    replay_name: str | None,
    resume: bool,
    max_usd: str | None,
    max_jobs: str | None,
) -> None:
    """Run a command with its calls to Sume protected, and no change to its code.

    It covers httpx, requests and urllib, in every Python process that the command starts.
    """
    command = words[1:] if words[:1] == ["--"] else words
    if not command:
        raise Failure("Name a command, as in: sume-transport run -- python script.py", 2)
    cap = _read_cap(max_usd, max_jobs)
    if cap != Cap() and replay_name is None:
        raise Failure(_CAP_WITHOUT_REPLAY, 2)
    if journal:
        os.environ[VARIABLE] = full_location(journal)
    show_log()
    with ExitStack() as stack:
        reports = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="sume-run-")))
        problem = why_unprotected(command, environment_for(reports, resume=resume))
        if problem:
            raise Failure(f"Not run, for it would be unprotected: {problem}", 2)
        if replay_name is not None:
            _enter_replay(stack, replay_name, cap)
        code = _start(command, environment_for(reports, resume=resume))
        logger.setLevel(logging.INFO)  # for the replay's closing line
        _warn_of_unprotected(reports, killed=code < 0)
    _exit_as(code)


def _read_cap(usd: str | None, jobs: str | None) -> Cap:
    if jobs is not None and not jobs.strip().isdecimal():
        raise Failure(f"--max-jobs must be a whole number from zero up, not {jobs!r}", 2)
    return Cap(
        None if usd is None else amount("--max-usd", usd), None if jobs is None else int(jobs)
    )


def _enter_replay(stack: ExitStack, name: str, cap: Cap) -> None:
    try:
        stack.enter_context(replay(name, max_usd=cap.usd, max_jobs=cap.jobs))
    except RuntimeError as nested:
        raise Failure(str(nested), 2) from None


def _start(command: list[str], environment: dict[str, str]) -> int:
    name = shlex.quote(command[0])
    hint = f". For a script, put python first: -- python {name}" if name.endswith(".py") else ""
    try:
        return _supervise(command, environment)
    except FileNotFoundError:
        if shutil.which(command[0]):
            raise Failure(f"{name}: the program on its #! line was not found{hint}", 126) from None
        raise Failure(f"{name}: command not found{hint}", 127) from None
    except OSError as error:
        raise Failure(f"{name}: {error.strerror}{hint}", 126) from None


def _warn_of_unprotected(reports: Path, *, killed: bool) -> None:
    problems = {os.fsdecode(report.read_bytes()) for report in reports.glob("unprotected-*")}
    if not (problems or killed or Path(reports, "protected").exists()):
        problems = {_NONE_PROTECTED}
    for problem in sorted(problems):
        print(f"sume-transport: NOT PROTECTED: {printable(problem, 1000)}", file=sys.stderr)


# Starting the command, and passing signals on to it
#
# We must outlive the command in order to close its replay, so signals have to be relayed. But one
# that went to the whole process group, as Ctrl-C does, has reached the command already, and a
# second would interrupt its clean-up. A process cannot tell which kind it got, so we ask another
# member of the group, which runs `witness.py`.


if sys.platform == "win32":

    def _supervise(command: Sequence[str], environment: Mapping[str, str]) -> int:
        signal.signal(signal.SIGINT, lambda *_: None)  # the console tells the command itself
        # Windows looks beside the running python.exe before it looks on PATH. In a virtual
        # environment, that would find the base Python, which lacks the script's packages.
        program = shutil.which(command[0], path=environment.get("PATH")) or command[0]
        return subprocess.call([program, *command[1:]], env=environment)

    def _exit_as(code: int) -> NoReturn:
        sys.exit(code)

else:
    import resource

    _RELAYED = (
        *(signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM),
        *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM),
    )

    def _supervise(command: Sequence[str], environment: Mapping[str, str]) -> int:
        """Returns the command's exit code, or minus the signal that ended it."""
        received: SimpleQueue[int] = SimpleQueue()
        for relayed in (*_RELAYED, signal.SIGCHLD):
            # What nohup has ignored must stay so, for the command to inherit.
            if relayed == signal.SIGCHLD or signal.getsignal(relayed) != signal.SIG_IGN:
                signal.signal(relayed, lambda number, _frame: received.put(number))
        with _witness() as witness:
            # Open descriptors pass through, as for the shell's <(...).
            child = subprocess.Popen(command, env=environment, close_fds=False)
            _tell(witness, child.pid)
            while child.poll() is None:
                number = received.get()
                if number != signal.SIGCHLD and not _went_to_group(witness, number):
                    child.send_signal(number)
        return child.returncode

    def _exit_as(code: int) -> NoReturn:
        """End as the command did. A shell's loop stops at Ctrl-C only if it sees the signal."""
        if code < 0:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # or we would overwrite its core file
            if -code != signal.SIGKILL:
                signal.signal(-code, signal.SIG_DFL)
            os.kill(os.getpid(), -code)
        # Process 1 of a container survives its own signal, and exits with the shell's code for it.
        sys.exit(128 - code if code < 0 else code)

    @contextmanager
    def _witness() -> Iterator["subprocess.Popen[bytes]"]:
        command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("witness.py"))]
        earlier = signal.pthread_sigmask(signal.SIG_BLOCK, _RELAYED)
        try:
            witness = subprocess.Popen(
                command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, earlier)
        with witness:
            try:
                yield witness
            finally:
                witness.kill()

    def _tell(witness: "subprocess.Popen[bytes]", number: int) -> None:
        assert witness.stdin
        with suppress(BrokenPipeError):  # with no witness, every signal is relayed
            witness.stdin.write(b"%d\n" % number)

    def _went_to_group(witness: "subprocess.Popen[bytes]", number: int) -> bool:
        assert witness.stdout
        _tell(witness, number)
        return witness.stdout.readline() == b"True\n"
