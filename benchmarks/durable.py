"""What a name costs, beside DBOS, which makes a call durable in the same way: a row in SQLite.

Both sides make the same mock request and sync their database, which has a write-ahead log. Times
are the processor's, for all threads, so the speed of the disk is left out.
"""

import logging
import os
import sqlite3
import time
from contextlib import closing
from importlib.util import find_spec
from itertools import count
from statistics import median

import sume_transport

from . import canned
from .contenders import FOX, VIDEO
from .processes import in_fresh_process
from .report import Row, ratio_row
from .timing import compare

CALLS, ROUNDS = 100, 9
REQUESTS, TAKES = 20_000, 2_000
FLAT = 1.5


def measure(folder):
    if find_spec("dbos"):
        for name, comparison, most in in_fresh_process(beside_dbos, folder):
            yield ratio_row(name, comparison, most)
    else:
        yield Row("Beside DBOS", {"Result": "skipped: install the extra `bench`"})
    name = f"A submit after {REQUESTS:,} different requests in one replay, against the first"
    yield ratio_row(name, in_fresh_process(late_in_a_replay, folder), FLAT)
    name = f"A new child's first submit after {TAKES:,} identical takes, against after one"
    yield ratio_row(name, in_fresh_process(in_a_new_child, folder), FLAT)


def processor_seconds(call, times=CALLS):
    began = time.process_time()
    for _ in range(times):
        call()
    return (time.process_time() - began) / times


class Submits:
    """Each submit is a new request, unless it is given one."""

    def __init__(self, journal):
        logging.disable()
        self.client = sume_transport.enable(
            canned.client(canned.transport("completed")), journal=journal
        )
        self._numbers = count()

    def post(self, json=None, **settings):
        json = json or {"prompt": f"fox {next(self._numbers)}"}
        return self.client.post(VIDEO, json=json, extensions={"sume": settings})

    def in_a_step(self):
        with sume_transport.step(f"scene {next(self._numbers)}"):
            self.post()

    def named(self):
        self.post(operation=f"order {next(self._numbers)}")


def beside_dbos(folder):
    from dbos import DBOS, SetWorkflowID

    database, bare, ours = folder / "dbos.sqlite3", canned.client(), Submits(folder / "journal")
    with closing(sqlite3.connect(database)) as db:
        db.execute("PRAGMA journal_mode = WAL")
    # It exports nothing and connects to nothing unless it is told to.
    options = {"enable_otlp": False, "log_level": "ERROR"}
    DBOS(config={"name": "benchmark", "system_database_url": f"sqlite:///{database}", **options})

    @DBOS.step()
    def submit():
        return bare.post(VIDEO, json=FOX).json()

    @DBOS.workflow()
    def many_steps():
        return processor_seconds(submit)

    @DBOS.workflow()
    def one_order():
        return submit()

    def order(name):
        with SetWorkflowID(name):
            one_order()

    def in_a_replay(call):
        with sume_transport.replay("film"):
            return processor_seconds(call)

    def each(call):
        return lambda: processor_seconds(call)

    DBOS.launch()
    sume_transport.wait(ours.client, ours.post(FOX, operation="again"))  # as DBOS's has finished
    names = map(str, count())
    pairs = [
        ("A submit in `replay`, over a DBOS step", lambda: in_a_replay(ours.post), many_steps, 1.2),
        ("The same in a `step`", lambda: in_a_replay(ours.in_a_step), many_steps, 1.2),
        (
            "A named submit, over a DBOS workflow",
            each(ours.named),
            each(lambda: order(next(names))),
            0.5,
        ),
        (
            "A named hit, which reads its job, over a DBOS workflow's",
            each(lambda: ours.post(FOX, operation="again")),
            each(lambda: order("again")),
            1.2,
        ),
    ]
    try:
        return [(name, compare(us, it, rounds=ROUNDS), most) for name, us, it, most in pairs]
    finally:
        DBOS.destroy()


def late_in_a_replay(folder):
    ours = Submits(folder / "long")
    with sume_transport.replay("warm-up"):
        processor_seconds(ours.post)
    with sume_transport.replay("film"):
        first = median(processor_seconds(ours.post) for _ in range(ROUNDS))
        processor_seconds(ours.post, REQUESTS - CALLS * ROUNDS)
        late = median(processor_seconds(ours.post) for _ in range(ROUNDS))
    return late / first, late, first


def in_a_new_child(folder):
    ours, result = Submits(folder / "takes"), folder / "seconds"

    def first_submit():
        child = os.fork()
        if child == 0:
            result.write_text(str(processor_seconds(lambda: ours.post(FOX), 1)))
            os._exit(0)
        os.waitpid(child, 0)
        return float(result.read_text())

    with sume_transport.replay("film"):
        ours.post(FOX)
        first = median(first_submit() for _ in range(ROUNDS))
        processor_seconds(lambda: ours.post(FOX), TAKES)
        late = median(first_submit() for _ in range(ROUNDS))
    return late / first, late, first
