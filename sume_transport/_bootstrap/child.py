"""What the hook does in a Python that has the library, once it is needed."""

import logging
import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import wrapt

from .._api import install_for_unchanged_script
from .._log import logger
from .._redaction.text import printable
from .launch import RESUME, VARIABLE, why_unprotected


def protect() -> None:
    install_for_unchanged_script(resume=RESUME in os.environ)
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
    command = args[0] if args else kwargs.get("args")
    if isinstance(command, list | tuple):
        given = kwargs.get("env")
        environment = os.environ if given is None else given
        problem = why_unprotected([os.fsdecode(word) for word in command], environment)
        if problem:
            print(f"sume-transport: NOT PROTECTED: {printable(problem)}", file=sys.stderr)
            _report(f"unprotected-{os.getpid()}", problem)
    start(*args, **kwargs)


def _report(name: str, text: str) -> None:
    with suppress(KeyError, OSError):  # the command may have ended
        Path(os.environ[VARIABLE], name).write_bytes(os.fsencode(text))
