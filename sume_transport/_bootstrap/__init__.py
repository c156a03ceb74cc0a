"""How `sume-transport run` gets into each Python process under its command.

The command puts the folder `hook` on PYTHONPATH, so each Python imports our `sitecustomize` as it
starts. That runs the user's own `sitecustomize`, and calls `protect` once it is needed.

A Python that is given another PYTHONPATH, or -E or -I, would miss the hook. So the wheel also has
`sume_transport.pth`, and `sume_transport.start` for Python 3.15 on (PEP 829). Both call
`_sume_transport_start`, which puts the folder on `sys.path` if the command's variable is set.

That variable names a scratch folder, where each Python leaves a file that says whether it is
protected. The command reads those at the end, because a child's stderr may never be seen.
"""

import logging
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import wrapt

from .._about import logger
from .._api import install_for_unchanged_script
from .._redaction.text import printable

VARIABLE = "SUME_TRANSPORT_COMMAND"  # repeated in the hook and the start-up files
_RESUME = "SUME_TRANSPORT_COMMAND_RESUMES"  # set by --resume
HOOK = str(Path(__file__).with_name("hook"))

# The command that `_hook_starts_unaided` runs, which must not be checked in its turn.
_TRIAL = [sys.executable, "-I", "-c", "pass  # sume-transport"]
_PYTHON = re.compile(r"(python|pypy)[\d.]*[tw]?(\.exe)?", re.IGNORECASE)
# A cluster of flags, and then perhaps an option whose value follows, at once or as the next word.
_OPTIONS = re.compile(r"-(?P<flags>[^-cmWX]*)(?P<option>[cmWX]?)(?P<value>.*)", re.DOTALL)


# What the hook does in a Python that has the library


def protect() -> None:
    install_for_unchanged_script(resume=_RESUME in os.environ)
    show_log()
    wrapt.wrap_function_wrapper(subprocess.Popen, "__init__", _check_child)


@cache
def show_log() -> None:
    """Put our log on stderr, unless the program's own logging already does."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("sume-transport: %(message)s"))
    handler.addFilter(lambda record: not _shown_by_root(record))
    logger.addHandler(handler)


def _shown_by_root(record: logging.LogRecord) -> bool:
    return any(
        getattr(handler, "stream", None) is sys.stderr and record.levelno >= handler.level
        for handler in logging.root.handlers
    )


def _check_child(start: Callable[..., None], _popen: object, args: Any, kwargs: Any) -> None:
    """Wraps `Popen`, to warn of a Python that would miss the hook. It is started all the same."""
    command = args[0] if args else kwargs.get("args")
    if isinstance(command, list | tuple):
        given = kwargs.get("env")
        environment = os.environ if given is None else given
        problem = why_unprotected([os.fsdecode(word) for word in command], environment)
        if problem:
            print(f"sume-transport: NOT PROTECTED: {printable(problem)}", file=sys.stderr)
            with suppress(KeyError, OSError):  # the command may have ended
                report = Path(os.environ[VARIABLE], f"unprotected-{os.getpid()}")
                report.write_bytes(os.fsencode(problem))
    start(*args, **kwargs)


# The environment that brings the hook, and the ways of starting Python that would miss it


def environment_for(reports: Path, *, resume: bool) -> dict[str, str]:
    path = os.pathsep.join(filter(None, [HOOK, os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, VARIABLE: str(reports)}
    return {**environment, _RESUME: "1"} if resume else environment


def why_unprotected(command: Sequence[str], environment: Mapping[str, str]) -> str | None:
    """What would make this command skip the hook, if it is a Python and anything would."""
    if command == _TRIAL or not (command and _PYTHON.fullmatch(Path(command[0]).name)):
        return None
    python, flags = command[0], _flags(command[1:])
    if "S" in flags:
        return f"{python} -S skips the start-up hook. Leave out -S."
    problem = _why_no_pythonpath(python, flags, environment)
    if problem and VARIABLE in environment and _is_ours(python) and _hook_starts_unaided():
        return None
    return problem


def _why_no_pythonpath(python: str, flags: str, environment: Mapping[str, str]) -> str | None:
    for flag in "IE":
        if flag in flags:
            return f"{python} -{flag} skips the start-up hook. Leave out -{flag}."
    if HOOK not in environment.get("PYTHONPATH", "").split(os.pathsep):
        return f"{python} is given an environment without our PYTHONPATH. Pass os.environ on."
    return None


def _flags(arguments: Sequence[str]) -> str:
    """Returns the letters of Python's own flags, which end at the script, at -m or at -c."""
    flags, words = "", iter(arguments)
    for word in words:
        options = _OPTIONS.fullmatch(word)
        if options is None or word in ("-", "--"):
            break
        flags += options["flags"]
        if options["option"] in ("c", "m"):
            break
        if options["option"] and not options["value"]:
            next(words, None)
    return flags


def _is_ours(python: str) -> bool:
    """Whether it is in the same environment as this Python, and so has our start-up files."""
    found = shutil.which(python)
    return found is not None and Path(found).absolute().parent == Path(sys.executable).parent


@cache
def _hook_starts_unaided() -> bool:
    """Whether our own Python starts the hook with no help from PYTHONPATH.

    We try it, since the wheel's start-up files may be there and yet be ignored.
    """
    with tempfile.TemporaryDirectory(prefix="sume-trial-") as reports:
        subprocess.run(_TRIAL, env={**os.environ, VARIABLE: reports}, capture_output=True)
        return Path(reports, "protected").exists()
