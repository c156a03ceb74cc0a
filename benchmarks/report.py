"""Results as Markdown."""

import os
import platform
import re
import sqlite3
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

PACKAGES = ("sume-transport", "httpx", "httpx-retries", "sume-client", "opentelemetry-sdk", "redis")


class Row(NamedTuple):
    name: str
    results: dict[str, str]  # by column
    target: str = ""
    holds: bool | None = None  # None: there is no target


def ratio_row(name, comparison, most=None):
    ratio, first, second = comparison
    results = {"Result": f"{ratio:.2f} times ({duration(first)} against {duration(second)})"}
    if most is None:
        return Row(name, results)
    return Row(name, results, f"at most {most} times", ratio <= most)


def duration(seconds):
    if abs(seconds) < 1e-3:
        return f"{seconds * 1e6:.1f} µs"
    return f"{seconds * 1e3:.2f} ms" if seconds < 1 else f"{seconds:.2f} s"


def table(rows):
    verdicts = {True: "yes", False: "**no**", None: ""}
    header = ["Measure", *rows[0].results, "Target", "Holds"]
    body = [[row.name, *row.results.values(), row.target, verdicts[row.holds]] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in [header, ["---"] * len(header), *body])


def machine():
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    packages = ", ".join(f"{name} {version(name)}" for name in PACKAGES)
    return (
        f"{processor()}, {os.cpu_count()} cores, {memory:.0f} GiB, {platform.system()}."
        f" Python {platform.python_version()}, SQLite {sqlite3.sqlite_version}, {packages}."
    )


def processor():
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", cpuinfo.read_text() if cpuinfo.exists() else "")
    return model[1] if model else platform.machine()
