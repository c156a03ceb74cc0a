"""python -m tests.soak KILLS, for each of SQLite, Redis and Postgres."""

import argparse
import shutil
import sys
import tempfile
import time
from pathlib import Path

from ..postgres_server import PostgresServer, postgres_programs
from ..redis_server import RedisServer
from ..support import positive
from .kills import soak


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak")
    parser.add_argument("kills", type=positive, nargs="?", default=500, help="for each journal")
    parser.add_argument("--seed", type=int, default=0)
    arguments, failed = parser.parse_args(), False
    if not shutil.which("redis-server") or not postgres_programs():
        return "The soak needs Redis and Postgres to be installed."
    with (
        tempfile.TemporaryDirectory() as folder,
        RedisServer(Path(folder)) as redis,
        PostgresServer() as postgres,
    ):
        file = Path(folder, "journal.sqlite3")
        for name, journal in {"SQLite": file, "Redis": redis.url, "Postgres": postgres.url}.items():
            began = time.monotonic()
            landed, excused, jobs, faults = soak(arguments.kills, journal, arguments.seed)
            totals = f"{landed.total()} kills, {jobs} jobs, {len(faults)} faults"
            print(f"{name}: {totals}, {time.monotonic() - began:.0f} s")
            for (protection, place), count in sorted(landed.items()):
                again = excused[protection, place]
                print(f"{count:5} {protection}: {place}", f"({again} bought again)" * bool(again))
            print(*faults, sep="\n")
            failed |= bool(faults)
    return failed


if __name__ == "__main__":
    sys.exit(main())
