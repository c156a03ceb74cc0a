"""A process that stands beside the command, in its process group. `supervise` starts it.

It begins with the relayed signals blocked, so one that was sent to the whole group stays pending.
It reads the command's process id, and then signal numbers, and answers whether it has had each.
If its input ends, the supervisor has been killed, and so the command is killed too.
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
