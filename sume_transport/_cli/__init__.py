"""The `sume-transport` command: its arguments, and its exit codes.

Each subcommand is a function, which is called with its arguments by name. Its docstring is its
--help, and it ends with a message by raising `Failure`.
"""

import os
import sys
from argparse import REMAINDER, ArgumentParser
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


def _parser() -> ArgumentParser:
    parser = ArgumentParser(prog="sume-transport", epilog=_EXIT_CODES)
    parser.add_argument("--version", action="version", version=VERSION)
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")

    def command(name: str, action: object, *, journal: bool = False) -> ArgumentParser:
        summary = (action.__doc__ or "").partition("\n")[0]
        sub = commands.add_parser(name, help=summary, description=action.__doc__)
        sub.set_defaults(command=action)
        if journal:
            sub.epilog = _EXIT_CODES
            default = "SUME_TRANSPORT_JOURNAL, else this user's journal"
            places = "a path, or a Postgres or Redis URL"
            sub.add_argument("--journal", help=f"{places} (default: {default})")
        return sub

    _run_arguments(command("run", run.run, journal=True))
    _show_arguments(command("show", jobs.show, journal=True))
    _name_and_yes(command("redo", jobs.redo, journal=True))
    _name_and_yes(command("cancel", jobs.cancel, journal=True))
    _audit_arguments(command("audit", audit.audit, journal=True))
    command("demo", demo.demo)
    _sandbox_arguments(command("sandbox", demo.serve))
    _pending_arguments(command("pending", jobs.pending, journal=True))
    command("forget", jobs.forget, journal=True).add_argument("key", metavar="KEY")
    command("report", jobs.report, journal=True).add_argument("name", metavar=_NAME)
    return parser


def _run_arguments(parser: ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s [-h] [--journal JOURNAL] [--resume]"
        " [--replay NAME [--max-usd N] [--max-jobs N]] -- COMMAND [ARGS ...]"
    )
    parser.epilog = (
        "The exit code is the command's own, or 127 if it is not found, 126 if it cannot be run,"
        " and 2 for wrong usage. Example: sume-transport run --replay catalogue -- python make.py"
    )
    parser.add_argument(
        "--resume",
        action="store_true",
        help="for a program that waits for each job that it submits: give back, free, a job that"
        " an earlier run stopped waiting for",
    )
    parser.add_argument(
        "--replay",
        dest="replay_name",
        metavar="NAME",
        help="for a program that starts from the top each time: give back, free, every job that"
        " earlier runs of this name made. Not for a program that skips its own finished takes",
    )
    parser.add_argument(
        "--max-usd",
        metavar="N",
        help="with --replay: the most that this run may spend. A submit that would pass it gets a"
        " 402, and is not sent. Jobs that come back from earlier runs do not count",
    )
    parser.add_argument(
        "--max-jobs", metavar="N", help="with --replay: the most jobs that this run may buy"
    )
    parser.add_argument(
        "words", nargs=REMAINDER, metavar="COMMAND", help="the program, and its arguments"
    )


def _show_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar=_NAME)
    _json_option(parser)
    parser.add_argument(
        "--links", action="store_true", help="ask Sume for each job's links; needs SUME_API_KEY"
    )


def _name_and_yes(parser: ArgumentParser) -> None:
    parser.add_argument("name", metavar=_NAME)
    parser.add_argument("--yes", action="store_true", help="do not ask, even if there are several")


def _audit_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--since",
        default="24h",
        metavar="WHEN",
        help="hours, days or a date in local time: 24h, 7d, 2026-12-01 (default: 24h)",
    )
    _json_option(parser)


def _sandbox_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--port", type=int, default=8787, help="0 picks one (default: 8787)")
    for option, kind, default, meaning in (
        ("--job-seconds", float, 5.0, "how long a job takes (default: 5)"),
        ("--latency", float, 0.0, "seconds from making a job to replying"),
        ("--queue-places", int, None, "unfinished jobs allowed"),
        ("--rate-limit", int, None, "writes allowed a minute"),
        ("--balance-usd", float, None, "funds; a job costs 0.99"),
        ("--redelivery-seconds", float, 20.0, "the first wait to resend a webhook (default: 20)"),
    ):
        parser.add_argument(option, type=kind, default=default, metavar="N", help=meaning)
    faults = f"{', '.join(demo.BREAKS)}, or an error code such as queue_full"
    for option, name, meaning in (
        ("--faults", "script", f"one for each of the first submits: {faults}"),
        ("--fail", "failures", "one category for each of the first jobs, such as worker_timeout"),
    ):
        parser.add_argument(option, dest=name, default="", metavar="A,B", help=meaning)


def _pending_arguments(parser: ArgumentParser) -> None:
    _json_option(parser)
    parser.add_argument(
        "--check", action="store_true", help="ask Sume what became of each; needs SUME_API_KEY"
    )


def _json_option(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", dest="as_json", help="print JSON")
