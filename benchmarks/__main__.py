"""`python -m benchmarks [name ...]` prints Markdown tables, and fails if a target is missed."""

import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from . import (
    clients,
    comparison,
    crowds,
    durable,
    journal,
    large_bodies,
    overhead,
    pacing,
    polling,
    redaction,
    report,
    reruns,
    startup,
)

PARTS = {
    "overhead": overhead,
    "clients": clients,
    "large_bodies": large_bodies,
    "startup": startup,
    "redaction": redaction,
    "pacing": pacing,
    "polling": polling,
    "reruns": reruns,
    "crowds": crowds,
    "journal": journal,
    "durable": durable,
    "comparison": comparison,
}


def main(names):
    if {"-h", "--help"} & {*names}:
        print(f"{__doc__}\nThe names are {', '.join(PARTS)}.")
        return 0
    if unknown := [name for name in names if name not in PARTS]:
        return f"There is no benchmark {unknown[0]!r}. Choose from {', '.join(PARTS)}."
    ignore_the_users_settings()
    print(report.machine(), flush=True)
    missed = []
    for name in names or PARTS:
        with TemporaryDirectory(prefix="sume-benchmarks-") as folder:
            rows = list(PARTS[name].measure(Path(folder)))
        print(f"\n## {name}\n\n{report.table(rows)}", flush=True)
        missed += [row.name for row in rows if row.holds is False]
    return "\n- ".join(["\nMissed:", *missed]) if missed else 0


def ignore_the_users_settings():
    for name in list(os.environ):
        if name.startswith(("SUME_", "OTEL_")) or name.lower().endswith("_proxy"):
            del os.environ[name]
    os.environ["NO_PROXY"] = "*"  # macOS has proxies outside the environment too


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
