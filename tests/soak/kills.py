"""The parent. It kills each task a few times, lets it finish, and asks the ledger."""

import itertools
import multiprocessing
import os
import signal
import tempfile
from collections import Counter, defaultdict
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from typing import NamedTuple

import httpx

import sume_transport
from sume_transport.testing import Sandbox

from ..support import PATIENCE
from .worker import TAKES, TalkingTransport, work

PROTECTIONS = ("replay", "resume", "operation", "step", "replay+step")
LATENCY = 0.02  # seconds, as are the next two
JOB_SECONDS = 0.06
FUSES = (0, 0.003, 0.05)  # the longest time from a worker's word to its death
WORDS_OF_A_JOB = 8  # roughly
MOST_KILLS = 3  # for one task

# Where a kill landed, by the worker's last word
PLACES = {
    "starting": "before an upload",
    "saved": "before an upload",
    "uploading": "mid-upload",
    "sending": "mid-submit",
    "answered": "between the submit and the first wait",
    "polling": "mid-wait",
    "completed": "between the job's end and the save",
}
EXCUSED = PLACES["completed"]  # with `resume=True` and no name, for the job in hand

_fork = multiprocessing.get_context("fork")


class Kill(NamedTuple):
    place: str
    job_id: str  # that the worker had just been shown


class Report(NamedTuple):
    landed: Counter  # by protection and place, as is the next
    excused: Counter
    jobs: int
    faults: list


def soak(kills, journal, seed=0, protections=PROTECTIONS):
    random, landed, tasks = Random(seed), Counter(), []
    kinds = itertools.cycle(itertools.product(("wait", "run"), protections))
    # Made and dropped, so that each worker is forked with its imports done.
    sume_transport.SumeTransport(TalkingTransport(None, waiting=False), journal=journal)
    with _sandbox() as url, tempfile.TemporaryDirectory() as root:
        while landed.total() < kills:
            (style, protection), folder = next(kinds), Path(tempfile.mkdtemp(dir=root))
            kind = SceneTask if "step" in protection else Task
            task = kind(f"task-{len(tasks)}", style, protection, folder)
            task.finish(url, journal, random, min(MOST_KILLS, kills - landed.total()))
            tasks.append(task)
            landed.update((task.protection, kill.place) for kill in task.kills)
        ledger = httpx.get(f"{url}/sandbox/ledger", trust_env=False).json()["ledger"]

    excused, faults = Counter(), []
    for task in tasks:
        bought = {job["id"] for job in ledger if job["input"]["prompt"].split()[0] == task.name}
        faults += (f"{task} {fault}" for fault in task.faults)
        if len(bought & set(task.results)) != task.wanted:
            faults.append(f"{task} did not end with {task.wanted} jobs of its own")
        for job_id in sorted(bought - set(task.results)):
            place = task.excuse_for(job_id)
            if place:
                excused[task.protection, place] += 1
            else:
                faults.append(f"{task} paid for {job_id}, and did not end with it")
    return Report(landed, excused, len(ledger), faults)


@dataclass
class Task:
    name: str
    style: str
    protection: str
    folder: Path = field(repr=False)
    kills: list = field(default_factory=list)
    results: list = field(default_factory=list)  # the ids of the jobs that it ended with
    faults: list = field(default_factory=list, repr=False)  # that show without the ledger

    @property
    def prompt(self):
        return self.name

    @property
    def wanted(self):
        return TAKES * 2 if self.protection == "replay" else TAKES

    def finish(self, url, journal, random, most_kills):
        """A run that outlives its fuse is run again too, so some reruns follow a success."""
        for _ in range(most_kills):
            self._run_to_kill(url, journal, random, self.wanted)
        self._run(url, journal, 0, PATIENCE)
        self.results = [
            job_id for saved in self.folder.glob("*.jobs") for job_id in saved.read_text().split()
        ]

    def excuse_for(self, job_id):
        places = [kill.place for kill in self.kills if kill.job_id == job_id]
        excused = self.protection == "resume" and places and places[-1] == EXCUSED
        return places[-1] if excused else None

    def _run_to_kill(self, url, journal, random, jobs):
        cue, fuse = random.randint(1, WORDS_OF_A_JOB * jobs), random.choice(FUSES)
        self._run(url, journal, cue, random.uniform(0, fuse), spares_child=random.random() < 0.3)

    def _run(self, url, journal, cue, fuse, *, spares_child=False):
        """Kill the worker `fuse` seconds after it has said `cue` words."""
        listen, speak = os.pipe()
        worker = _fork.Process(target=work, args=(self, url, journal, speak))
        worker.start()
        os.close(speak)
        with os.fdopen(listen) as pipe:
            said = "".join(pipe.readline() for _ in range(cue))
            worker.join(fuse)
            if worker.exitcode is None:
                with suppress(ProcessLookupError):
                    (os.kill if spares_child else os.killpg)(worker.pid, signal.SIGKILL)
            worker.join()
            lines = (said + pipe.read()).splitlines()
        if cue and worker.exitcode == -signal.SIGKILL:
            word, _, job_id = lines[-1].partition(" ")
            self.kills.append(Kill(PLACES[word], job_id))
        elif worker.exitcode:
            raise RuntimeError(f"{self} failed or hung after {lines}")


@dataclass
class SceneTask(Task):
    """Each request of its step must have one job, in every run, thread and process."""

    has_step: bool = False
    wording: str = "first"
    wordings: set = field(default_factory=set)  # all that it has had

    @property
    def prompt(self):
        return f"{self.name} {self.wording}"

    @property
    def wanted(self):
        return (TAKES + 1) * len(self.wordings)

    def finish(self, url, journal, random, most_kills):
        self.has_step = self.protection == "step"
        for _ in range(most_kills):
            self.wordings.add(self.wording)
            self._run_to_kill(url, journal, random, TAKES + 1)
            self.has_step, self.wording = True, random.choice(["first", "first", "second"])
        for wording in sorted(self.wordings):
            self.wording = wording
            self._run(url, journal, 0, PATIENCE)
        self._read_log()

    def _read_log(self):
        given = defaultdict(set)
        for line in (self.folder / "scene.log").read_text().splitlines():
            subject, news = line.split("\t")
            given[subject].add(news)
        self.faults += (f"raised {error}" for error in given.pop("error", ()))
        for subject, job_ids in given.items():
            self.results += job_ids
            if len(job_ids) > 1:
                self.faults.append(f"changed {subject}: {sorted(job_ids)}")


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
