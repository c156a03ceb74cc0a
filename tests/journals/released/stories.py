"""The programs that make.py has a released version run, each in a process that is then killed.

    python stories.py PROGRAM JOURNAL

They use that version's public API and its own sandbox. Each story's prompt is its name. A program
ends by printing a report and hanging.
"""

import hashlib
import json
import math
import socket
import sqlite3
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import httpx
import redis
from text_store import TextStore

import sume_transport
from sume_transport import SumeError, operation
from sume_transport.journals import _redis_scripts
from sume_transport.journals._open import open_journal
from sume_transport.testing import Sandbox, faults

VIDEO = "/v1/video-router/generate"
HOOK = "https://example.com/hook"
PHOTO = b"\x89PNG\r\n\x1a\n one photo"
CALLERS_UUID = "3f2b8c1e-7a4d-4e6f-9b0a-5c1d2e3f4a5b"
IS_0_2 = hasattr(sume_transport, "replay")


class Hanging(httpx.BaseTransport):
    """Calls `end` once Sume has the request, so that the process can be killed there."""

    def __init__(self, inner, end):
        self.inner, self.end = inner, end

    def handle_request(self, request):
        self.inner.handle_request(request)
        self.end()


class Program:
    def __init__(self, journal):
        self.journal = journal
        self.sandbox = Sandbox(job_seconds=math.inf)
        self.client = self.enabled()
        self.report = {}

    def enabled(self, **options):
        client = self.sandbox.client(**options)
        return sume_transport.enable(client, journal=self.journal, max_attempts=1)

    def submit(self, prompt, key=None, settings=(), **fields):
        headers = {"idempotency-key": key} if key else {}
        body, extensions = {"prompt": prompt, **fields}, {"sume": dict(settings)}
        with suppress(httpx.TransportError):
            return self.client.post(VIDEO, json=body, headers=headers, extensions=extensions)

    def wait(self, reply, **options):
        with suppress(SumeError):
            sume_transport.wait(self.client, reply, **options)

    def see_through(self, prompt, **fields):
        reply = self.submit(prompt, **fields)
        self.sandbox.finish(self.sandbox.ledger[-1].id)
        self.wait(reply)

    def deliver(self):
        """Ends the latest job, and reads its webhook."""
        job_id, secret = self.sandbox.ledger[-1].id, self.sandbox.webhook_secret
        self.sandbox.finish(job_id)
        body, headers = self.sandbox.webhook(job_id)
        sume_transport.read_webhook(body, headers, secret=secret, journal=self.journal)

    def die_sending(self, prompt):
        self.client = self.enabled(transport=Hanging(self.sandbox.transport(), self.end))
        self.submit(prompt)

    def end(self):
        jobs = [[job.id, job.key, job.body] for job in self.sandbox.ledger if job.key]
        print(json.dumps({"jobs": jobs, **self.report}, default=bytes.decode), flush=True)
        time.sleep(60)


def hand_off(program):
    """A server, which never waits for a job."""
    program.submit("accepted")
    program.submit("handed_off", webhook_url=HOOK)
    if IS_0_2:
        program.submit("delivered", webhook_url=HOOK)
        program.deliver()
        program.sandbox.fail_next("queue")
        program.submit("delivered a failure", webhook_url=HOOK)
        program.deliver()
        program.sandbox.client().post(VIDEO, json={"prompt": "not ours", "webhook_url": HOOK})
        program.deliver()
    program.end()


def wait(program):
    """A script, which leaves a key in each of the other states."""
    sandbox, submit = program.sandbox, program.submit
    for _ in range(10):  # or this sandbox would give the ids that the other one gave
        sandbox.client().post(VIDEO, json={"prompt": "unused id"})
    sandbox.play(faults.drop_reply())
    submit("unanswered")
    program.wait(submit("abandoned"), timeout=0.01)
    submit("waiting")
    sandbox.fail_next("queue")
    program.see_through("failed")

    with operation("closed"):
        program.see_through("closed")
    with operation("shoot"), operation("nested"):
        program.see_through("nested")
    with operation("shoot/flat"):
        program.see_through("flat")
    with operation("named and unanswered"):
        sandbox.play(faults.drop_reply())
        submit("named and unanswered")
    with operation("refused"):
        sandbox.play(faults.error("insufficient_credits"))
        submit("refused")
    with operation("unused"):
        sandbox.play(faults.reply(400, {"error": {"code": "invalid_request"}}))
        submit("unused")

    submit("caller's key", key="order-7")
    submit("caller's UUID", key=CALLERS_UUID)
    if IS_0_2:
        submit("replaced key", key="order-8", settings={"caller_keys": "replace"})
        catalogue(program)
    program.die_sending("sending")


def catalogue(program):
    """Two takes of one prompt, and one take for each of two copies of a photo."""
    program.report["links"] = links = {}
    with sume_transport.replay("catalogue"):
        for _ in range(2):
            program.see_through("take")
        for name in ("front.png", "copy.png"):
            Path(name).write_bytes(PHOTO)
            links[name] = sume_transport.upload(program.client, name)
            program.see_through("photo", image_url=links[name])


def stay_connected(program):
    """Reports what this version says to its store in order to connect, and then to claim a key."""
    said = []
    sources = [each for each in vars(_redis_scripts).values() if isinstance(each, str)]
    scripts = {hashlib.sha1(each.encode()).hexdigest(): each for each in sources}
    send_command = redis.Connection.send_command

    def noting_scripts(connection, *command, **options):
        if command[0] in ("EVAL", "EVALSHA"):
            said.append([scripts.get(command[1], command[1]), *command[2:]])
        send_command(connection, *command, **options)

    class NotingStatements(sqlite3.Connection):
        def execute(self, statement, parameters=()):
            said.append([statement, parameters])
            return super().execute(statement, parameters)

        def executescript(self, script):
            said.append([script, None])
            return super().executescript(script)

    redis.Connection.send_command = noting_scripts
    sqlite3.connect = partial(sqlite3.connect, factory=NotingStatements)
    open_journal(program.journal).owner()
    if "://" not in program.journal:  # a Redis connection has no state of its own
        program.report["to_connect"] = said.copy()
    said.clear()
    program.report["to_claim"] = said
    program.die_sending("one more")


if __name__ == "__main__":
    name, place = sys.argv[1:]
    socket.gethostname = lambda: "example"
    globals()[name](Program(TextStore(place) if place.endswith(".json") else place))
