"""A script that tells `sume-transport run` whether a signal went to its whole process group.

It runs in that group with the relayed signals blocked, so one that was sent to the group stays
pending. It reads the command's process id, and then signal numbers, and answers whether it has had
each. If its input ends, `sume-transport run` has been killed, and so it kills the command too.
"""

import os
import signal
import sys
from contextlib import suppress


def main() -> None:
    numbers = map(int, sys.stdin)
    command = next(numbers, None)
    if command is None:
        return
    with suppress(BrokenPipeError):
        for number in numbers:
            had_it = number in signal.sigpending()
            if had_it:
                signal.sigwait([number])
            print(had_it, flush=True)
    with suppress(ProcessLookupError):
        os.kill(command, signal.SIGKILL)


if __name__ == "__main__":
    main()
