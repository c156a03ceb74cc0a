"""Running a command as though nothing stood between it and its caller.

We must outlive the command in order to close its replay, so signals have to be relayed. But one
that went to the whole process group, as Ctrl-C does, has reached the command already, and a second
would interrupt its clean-up. A process cannot tell which kind it got, so we ask `witness`.
"""

import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import SimpleQueue
from typing import NoReturn

if sys.platform == "win32":

    def supervise(command: Sequence[str], environment: Mapping[str, str]) -> int:
        signal.signal(signal.SIGINT, lambda *_: None)  # the console tells the command itself
        # Windows looks beside the running python.exe before it looks on PATH. In a virtual
        # environment, that would find the base Python, which lacks the script's packages.
        program = shutil.which(command[0], path=environment.get("PATH")) or command[0]
        return subprocess.call([program, *command[1:]], env=environment)

    def exit_as(code: int) -> NoReturn:
        sys.exit(code)

else:
    import resource

    _RELAYED = (
        *(signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM),
        *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM),
    )

    def supervise(command: Sequence[str], environment: Mapping[str, str]) -> int:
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

    def exit_as(code: int) -> NoReturn:
        """End as the command did. A shell's loop stops at Ctrl-C only if it sees the signal."""
        if code < 0:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours must not replace its core file
            if -code != signal.SIGKILL:
                signal.signal(-code, signal.SIG_DFL)
            os.kill(os.getpid(), -code)
        sys.exit(128 - code if code < 0 else code)  # process 1 of a container outlives the signal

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
