"""python -m tests.soak KILLS: `kill -9` real workers, rerun them, and judge by the ledger.

A worker's task is two takes of one request, which must come to two jobs. It writes each step to a
pipe, so the parent knows where a kill landed and which takes are left for the rerun.
"""

import argparse
import logging
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from typing import NamedTuple

import httpx

import sume_transport
from sume_transport.testing import Sandbox

from .redis_server import RedisServer
from .support import AUTH, PATIENCE, VIDEO, positive

STYLES = ("run", "wait", "named run", "named wait")
TAKES = 2
LATENCY = 0.04  # seconds, as are the next two
JOB_SECONDS = 0.1
LONGEST_FUSE = 0.06  # from a worker's word to its death
MOST_WORDS = 11  # that it may say first
MOST_KILLS = 3  # for one task

# Where a kill landed, by the worker's last word
PLACES = {
    "take": "before the submit was sent",
    "sending": "mid-submit",
    "answered": "between the submit and the wait",
    "polling": "mid-wait",
    "completed": "on the way out",
    "job": "after a take",
}
EXCUSED = ("between the submit and the wait", "on the way out")

_fork = multiprocessing.get_context("fork")


class Report(NamedTuple):
    landed: Counter
    excused: Counter
    jobs: int
    faults: list


def soak(kills, journal, seed=0):
    random, landed, tasks = Random(seed), Counter(), []
    # Made and dropped, so that each worker is forked with its imports done.
    sume_transport.SumeTransport(_TalkingTransport(None), journal=journal)
    with _sandbox() as url:
        while landed.total() < kills:
            tasks.append(task := Task(f"task-{len(tasks)}", STYLES[len(tasks) % len(STYLES)]))
            while len(task.jobs) < TAKES:
                doomed = len(task.kills) < min(MOST_KILLS, kills - landed.total())
                doom = random.randint(1, MOST_WORDS), random.uniform(0, LONGEST_FUSE)
                task.attempt(url, journal, doom if doomed else None)
            landed.update(task.kills)
        ledger = httpx.get(f"{url}/sandbox/ledger", trust_env=False).json()

    bought, excused, faults = ledger["ledger"], Counter(), []
    for task in tasks:
        jobs = {job["id"] for job in bought if job["input"]["prompt"] == task.name}
        excuses = [] if "named" in task.style else [k for k in task.kills if k in EXCUSED]
        if len(set(task.jobs)) < TAKES or len(jobs) > TAKES + len(excuses):
            faults.append(f"{task}: bought {len(jobs)} jobs")
        excused.update(excuses[: len(jobs) - TAKES])
    return Report(landed, excused, len(bought), faults)


@dataclass
class Task:
    name: str
    style: str
    kills: list = field(default_factory=list)
    jobs: list = field(default_factory=list)

    def attempt(self, url, journal, doom):
        """Run the takes that are left. `doom` is a count of words, then seconds until the kill."""
        cue, fuse = doom or (0, PATIENCE)
        listen, speak = os.pipe()
        worker = _fork.Process(target=self._work, args=(url, journal, speak))
        worker.start()
        os.close(speak)
        with os.fdopen(listen) as pipe:
            said = "".join(pipe.readline() for _ in range(cue))
            worker.join(fuse)
            worker.kill()
            worker.join()
            words = (said + pipe.read()).split()
        self.jobs += [word for word in words if word.startswith("job_")]
        if doom and worker.exitcode == -signal.SIGKILL:
            self.kills.append(PLACES[words[-1].partition("_")[0]])
        elif worker.exitcode:
            raise RuntimeError(f"{self} failed or hung after {words}")

    def _work(self, url, journal, pipe):
        logging.disable(logging.WARNING)  # every takeover is one
        wire = _TalkingTransport(pipe)
        transport = sume_transport.SumeTransport(wire, base_url=url, journal=journal)
        client = httpx.Client(base_url=url, headers=AUTH, transport=transport)
        body, named = {"prompt": self.name}, "named" in self.style
        for take in range(len(self.jobs), TAKES):
            wire.begin_take(waits_apart="wait" in self.style)
            with sume_transport.operation(f"{self.name}/{take}") if named else nullcontext():
                if "run" in self.style:
                    job = sume_transport.run(client, VIDEO, json=body, on_status=wire.on_status)
                else:
                    response = client.post(VIDEO, json=body)
                    job = sume_transport.wait(client, response, on_status=wire.on_status)
            wire.say(job.id)


class _TalkingTransport(httpx.HTTPTransport):
    def __init__(self, pipe):
        super().__init__(verify=False)
        self._pipe = pipe

    def say(self, word):
        os.write(self._pipe, f"{word}\n".encode())

    def begin_take(self, waits_apart):
        self._submitted, self._waits_apart = False, waits_apart
        self.say("take")

    def on_status(self, status):
        if status == "completed":
            self.say(status)

    def handle_request(self, request):
        """A submit that takes a key over reads its job first, and ends with its POST."""
        self.say("polling" if self._submitted else "sending")
        response = super().handle_request(request)
        if request.method == "POST":
            self._submitted = True
            self.say("answered" if self._waits_apart else "polling")
        return response


@contextmanager
def _sandbox():
    """In a process of its own, so that workers are forked from one with no server threads."""
    ours, theirs = _fork.Pipe()

    def serve():
        with Sandbox(latency=LATENCY, job_seconds=JOB_SECONDS, poll_after=0).serve() as url:
            theirs.send(url)
            signal.pause()

    server = _fork.Process(target=serve, daemon=True)
    server.start()
    theirs.close()
    try:
        yield ours.recv()
    finally:
        server.kill()
        server.join()


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak")
    parser.add_argument("kills", type=positive, nargs="?", default=500, help="for each journal")
    parser.add_argument("--seed", type=int, default=0)
    arguments, failed = parser.parse_args(), False
    if not shutil.which("redis-server"):
        return "The soak needs redis-server on PATH."
    with tempfile.TemporaryDirectory() as folder, RedisServer(Path(folder)) as server:
        for name, journal in ("SQLite", Path(folder, "journal.sqlite3")), ("Redis", server.url):
            began = time.monotonic()
            landed, excused, jobs, faults = soak(arguments.kills, journal, arguments.seed)
            totals = f"{landed.total()} kills, {jobs} jobs, {len(faults)} faults"
            print(f"{name}: {totals}, {time.monotonic() - began:.0f} s")
            for place, count in landed.most_common():
                print(f"{count:5} {place}", f"({excused[place]} bought again)" * (place in EXCUSED))
            print(*faults, sep="\n")
            failed |= bool(faults)
    return failed


if __name__ == "__main__":
    sys.exit(main())
