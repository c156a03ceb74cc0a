"""Writes sqlite.json and redis.json: what version 0.1.0 really leaves in a journal.

    git archive cf5c4cb --prefix=0.1.0/ | tar -x
    PYTHONPATH=0.1.0 python tests/journals/released/make.py

It plays one story for each state of a record, through the public API and 0.1.0's own sandbox. Each
story's prompt is its name. The files are evidence, so never edit them by hand.
"""

import json
import math
import socket
import sqlite3
import time
from contextlib import closing, suppress
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx

import sume_transport
from sume_transport import SumeError, operation
from sume_transport.testing import Sandbox, faults
from tests.redis_server import RedisServer

VIDEO = "/v1/video-router/generate"
HEADER = "Written by 0.1.0 (cf5c4cb), and dumped by make.py, which says how. Never edit it."


class Killed(httpx.BaseTransport):
    """Reports and hangs once Sume has the request, so that the process can be killed there."""

    def __init__(self, inner, report):
        self.inner, self.report = inner, report

    def handle_request(self, request):
        self.inner.handle_request(request)
        self.report()
        time.sleep(60)


def play(story, journal, pipe):
    socket.gethostname = lambda: "example"
    sandbox = Sandbox(job_seconds=math.inf)
    client = sume_transport.enable(sandbox.client(), journal=journal, max_attempts=1)

    def submit(prompt, through=client, **fields):
        with suppress(httpx.TransportError):
            return through.post(VIDEO, json={"prompt": prompt, **fields})

    def wait(reply, **options):
        with suppress(SumeError):
            sume_transport.wait(client, reply, **options)

    def report():
        pipe.send([[job.id, job.key, job.body] for job in sandbox.ledger if job.key])

    if story == "hand off":
        submit("accepted")
        submit("handed_off", webhook_url="https://example.com/hook")
        report()
        return
    for _ in range(2):  # or this sandbox would give the ids that the other one gave
        sandbox.client().post(VIDEO, json={"prompt": "unused id"})
    sandbox.play(faults.drop_reply())
    submit("unanswered")
    wait(submit("abandoned"), timeout=0.01)
    submit("waiting")
    sandbox.fail_next("queue")
    reply = submit("failed")
    sandbox.finish(sandbox.ledger[-1].id)
    wait(reply)
    with operation("closed"):
        reply = submit("closed")
    sandbox.finish(sandbox.ledger[-1].id)
    wait(reply)
    with operation("named and unanswered"):
        sandbox.play(faults.drop_reply())
        submit("named and unanswered")
    with operation("refused"):
        sandbox.play(faults.error("insufficient_credits"))
        submit("refused")
    with operation("unused"):
        sandbox.play(faults.reply(400, {"error": {"code": "invalid_request"}}))
        submit("unused")
    doomed = sandbox.client(transport=Killed(sandbox.transport(), report))
    submit("sending", sume_transport.enable(doomed, journal=journal))


def write(journal):
    """Give the jobs that were bought, each as its id, its key and its request."""
    jobs = []
    context = get_context("spawn")
    for story in ("hand off", "wait"):
        pipe, far_end = context.Pipe()
        process = context.Process(target=play, args=(story, journal, far_end))
        process.start()
        far_end.close()
        jobs += pipe.recv()
        process.kill()
        process.join()
    return jobs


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


def save(name, jobs, contents):
    document = {"header": HEADER, "made_at": int(time.time()), "jobs": jobs, **contents}
    Path(__file__).with_name(name).write_text(json.dumps(document, indent=1) + "\n")


if __name__ == "__main__":
    with TemporaryDirectory() as folder, RedisServer(Path(folder)) as server:
        path = Path(folder, "journal.sqlite3")
        save("sqlite.json", write(path), dump_sqlite(path))
        save("redis.json", write(server.url), dump_redis(server.client))
