"""Journals that released versions wrote, put back as if they had been written a moment ago."""

import json
import re
import sqlite3
import time
from contextlib import closing
from pathlib import Path

from .text_store import TextStore

HERE = Path(__file__).parent
COMMITS = {"0.1.0": "cf5c4cb", "0.2.0": "e30ee98"}
PHOTO = b"\x89PNG\r\n\x1a\n one photo"  # as in stories.py, which an old version runs by itself
A_YEAR = 365 * 86400


def load(store, version="0.1.0", new_job_ids=()):
    """The dump of "sqlite", "redis" or "own", with its times moved up and its jobs renamed."""
    text = (HERE / f"{version}-{store}.json").read_text()
    made_at = json.loads(text)["made_at"]
    shift = int(time.time()) - made_at - 1

    def moved_up(seconds):
        is_a_time = abs(int(seconds[0]) - made_at) < A_YEAR
        return str(int(seconds[0]) + shift) if is_a_time else seconds[0]

    text = re.sub(r"\d{10}(?=\.\d)", moved_up, text)
    text = re.sub(r"job_[0-9a-f-]{36}", lambda old: dict(new_job_ids).get(old[0], old[0]), text)
    return json.loads(text)


def stored_records(dump):
    if "texts" in dump:
        return [json.loads(text) for text in dump["texts"].values()]
    if "rows" in dump:
        return [json.loads(row[-1]) for row in dump["rows"]]
    return [json.loads(value["json"]) for key, _, value in dump["keys"] if ":record:" in key]


def restore_sqlite(dump, path):
    with closing(sqlite3.connect(path)) as db, db:
        db.executescript(";".join(dump["schema"]))
        db.executemany("INSERT INTO records VALUES (?, ?, ?, ?, ?, ?, ?, ?)", dump["rows"])


def restore_redis(dump, client):
    commands = client.pipeline(transaction=False)
    for key, milliseconds, value in dump["keys"]:
        if isinstance(value, dict):
            commands.hset(key, mapping=value)
        elif isinstance(value, list):
            commands.zadd(key, dict.fromkeys(value, 0))
        else:
            commands.set(key, value)
        if milliseconds > 0:
            commands.pexpire(key, milliseconds)
    commands.execute()


def restore(dump, folder, redis_server=None):
    """Puts a dump in a store of its kind, and returns the `journal` setting for that store."""
    if "keys" in dump:
        restore_redis(dump, redis_server.client)
        return redis_server.url
    if "rows" in dump:
        restore_sqlite(dump, folder / "old.sqlite3")
        return folder / "old.sqlite3"
    (folder / "old.json").write_text(json.dumps(dump["texts"]))
    return TextStore(folder / "old.json")
