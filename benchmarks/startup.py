"""What `sume-transport run` adds to the start of each Python under it, in processor time."""

import os
import resource
import subprocess
import sys

from sume_transport._bootstrap import environment_for

from .report import ratio_row
from .timing import compare

PROGRAMS = [
    ("A Python that does nothing", "pass", 2),
    ("A tool that never makes a request", "import argparse, json, logging, subprocess", 2),
    ("A tool that logs a line, which is masked", "import logging; logging.error('x')", None),
    ("A program that imports httpx", "import httpx", None),
]


def measure(folder):
    bare = {**os.environ, "PYTHONPYCACHEPREFIX": str(folder / "compiled")}
    bare.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed library has been compiled
    under = {**bare, **environment_for(folder, resume=False), "PYTHONDONTWRITEBYTECODE": ""}
    under["SUME_TRANSPORT_JOURNAL"] = str(folder / "journal.sqlite3")
    for name, code, most in PROGRAMS:
        yield ratio_row(name, compare(python(code, under), python(code, bare), rounds=21), most)


def python(code, environment):
    def side():
        before = children_seconds()
        command = [sys.executable, "-c", code]
        subprocess.run(command, env=environment, check=True, capture_output=True)
        return children_seconds() - before

    return side


def children_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
