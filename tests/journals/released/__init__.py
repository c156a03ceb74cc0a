"""Journals that version 0.1.0 wrote, put back as if it had written them a moment ago."""

import json
import re
import sqlite3
import time
from contextlib import closing
from pathlib import Path

A_YEAR = 365 * 86400


def load(store, new_job_ids=()):
    """The dump of "sqlite" or "redis", with its times moved up and its jobs renamed."""
    text = Path(__file__).with_name(f"{store}.json").read_text()
    made_at = json.loads(text)["made_at"]
    shift = int(time.time()) - made_at - 1

    def moved_up(seconds):
        is_a_time = abs(int(seconds[0]) - made_at) < A_YEAR
        return str(int(seconds[0]) + shift) if is_a_time else seconds[0]

    text = re.sub(r"\d{10}(?=\.\d)", moved_up, text)
    text = re.sub(r"job_[0-9a-f-]{36}", lambda old: dict(new_job_ids).get(old[0], old[0]), text)
    return json.loads(text)


def stored_records(dump):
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
