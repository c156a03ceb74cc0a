"""Writes the JSON files here: what each released version really leaves in each kind of store.

    python -m tests.journals.released.make

It takes each version from git, and has it run the programs in stories.py. The files are evidence,
so never edit them by hand.
"""

import json
import os
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.redis_server import RedisServer

from . import COMMITS, HERE


def play(program, place, folder):
    """Returns the program's report. `folder` has the version that is to run it."""
    command = [sys.executable, HERE / "stories.py", program, place]
    environment = {**os.environ, "PYTHONPATH": str(folder)}
    with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE) as process:
        report = process.stdout.readline()
        process.kill()
    return json.loads(report)


def dump_sqlite(path):
    with closing(sqlite3.connect(path)) as db:
        schema = [sql for (sql,) in db.execute("SELECT sql FROM sqlite_master") if sql]
        for name in ("application_id", "user_version", "journal_mode"):
            schema.append(f"PRAGMA {name} = {db.execute(f'PRAGMA {name}').fetchone()[0]}")
        return {"schema": schema, "rows": db.execute("SELECT * FROM records").fetchall()}


def dump_redis(client):
    read = {"string": client.get, "hash": client.hgetall, "zset": lambda k: client.zrange(k, 0, -1)}
    keys = sorted(client.keys())
    return {"keys": [[key, client.pttl(key), read[client.type(key)](key)] for key in keys]}


def make(version, folder, redis_server):
    archive = subprocess.check_output(["git", "archive", COMMITS[version], "sume_transport"])
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    database, own = folder / "journal.sqlite3", folder / "journal.json"
    stores = {
        "sqlite": (database, lambda: dump_sqlite(database)),
        "redis": (redis_server.url, lambda: dump_redis(redis_server.client)),
        "own": (own, lambda: {"texts": json.loads(own.read_text())}),
    }
    for store, (place, dump) in stores.items():
        server, script = play("hand_off", place, folder), play("wait", place, folder)
        document = {
            "header": f"Written by {version} ({COMMITS[version]}), through make.py. Never edit it.",
            "made_at": int(time.time()),
            **script,
            "jobs": server["jobs"] + script["jobs"],
            **dump(),
        }
        if store != "own":
            document = play("stay_connected", place, folder) | document
        document = {"header": document["header"], **document}
        (HERE / f"{version}-{store}.json").write_text(json.dumps(document, indent=1) + "\n")


if __name__ == "__main__":
    for version in COMMITS:
        with TemporaryDirectory() as folder, RedisServer(Path(folder)) as server:
            make(version, Path(folder), server)
