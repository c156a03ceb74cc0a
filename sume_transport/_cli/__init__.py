"""The `sume-transport` command."""

import argparse
import os
import sys
from collections.abc import Sequence

from .. import JournalError, SumeError
from .._about import VERSION
from . import audit, demo, jobs, run
from .console import Failure

_NAME = "NAME|JOB_ID"
_EXIT_CODES = (
    "Exit codes: 0 done; 1 not found, not done, or Sume could not be asked; 2 wrong usage, or the"
    " journal or SUME_API_KEY is missing."
)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = vars(_parser().parse_args(argv))
    try:
        arguments.pop("command")(**arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # as from `| head`; Python would flush again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (Failure, SumeError, ValueError) as error:
        print(f"sume-transport: {error}", file=sys.stderr)
        if isinstance(error, Failure):
            return error.exit_code
        return 2 if isinstance(error, JournalError | ValueError) else 1
    except KeyboardInterrupt:
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="sume-transport", epilog=_EXIT_CODES)
    parser.add_argument("--version", action="version", version=VERSION)
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")

    def command(name: str, action: object, *, journal: bool = False) -> argparse.ArgumentParser:
        summary = (action.__doc__ or "").partition("\n")[0]
        sub = commands.add_parser(name, help=summary, description=action.__doc__)
        sub.set_defaults(command=action)
        if journal:
            sub.epilog = _EXIT_CODES
            default = "SUME_TRANSPORT_JOURNAL, else this user's journal"
            places = "a path, or a Postgres or Redis URL"
            sub.add_argument("--journal", help=f"{places} (default: {default})")
        return sub

    run.add_arguments(command("run", run.run, journal=True))
    show = command("show", jobs.show, journal=True)
    show.add_argument("name", nargs="?", metavar=_NAME)
    show.add_argument("--json", action="store_true", dest="as_json", help="print JSON")
    show.add_argument(
        "--links", action="store_true", help="ask Sume for each job's links; needs SUME_API_KEY"
    )
    for name, action in (("redo", jobs.redo), ("cancel", jobs.cancel)):
        sub = command(name, action, journal=True)
        sub.add_argument("name", metavar=_NAME)
        sub.add_argument("--yes", action="store_true", help="do not ask, even if there are several")
    audit.add_arguments(command("audit", audit.audit, journal=True))
    command("demo", demo.demo)

    sandbox = command("sandbox", demo.serve)
    sandbox.add_argument("--port", type=int, default=8787, help="0 picks one (default: 8787)")
    for option, kind, default, meaning in (
        ("--job-seconds", float, 5.0, "how long a job takes (default: 5)"),
        ("--latency", float, 0.0, "seconds from making a job to replying"),
        ("--queue-places", int, None, "unfinished jobs allowed"),
        ("--rate-limit", int, None, "writes allowed a minute"),
        ("--balance-usd", float, None, "funds; a job costs 0.99"),
        ("--redelivery-seconds", float, 20.0, "the first wait to resend a webhook (default: 20)"),
    ):
        sandbox.add_argument(option, type=kind, default=default, metavar="N", help=meaning)
    faults = f"{', '.join(demo.BREAKS)}, or an error code such as queue_full"
    for option, name, meaning in (
        ("--faults", "script", f"one for each of the first submits: {faults}"),
        ("--fail", "failures", "one category for each of the first jobs, such as worker_timeout"),
    ):
        sandbox.add_argument(option, dest=name, default="", metavar="A,B", help=meaning)

    pending = command("pending", jobs.pending, journal=True)
    pending.add_argument("--json", action="store_true", dest="as_json", help="print JSON")
    pending.add_argument(
        "--check", action="store_true", help="ask Sume what became of each; needs SUME_API_KEY"
    )
    command("forget", jobs.forget, journal=True).add_argument("key", metavar="KEY")
    command("report", jobs.report, journal=True).add_argument("name", metavar=_NAME)
    return parser
