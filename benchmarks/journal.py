"""Whether a claim slows down as the journal fills."""

import shutil
from dataclasses import replace
from functools import partial

import sume_transport
from sume_transport.journals._open import open_journal
from tests.redis_server import RedisServer

from . import canned
from .contenders import FOX, VIDEO
from .processes import in_fresh_process
from .report import Row, ratio_row
from .timing import compare, timer

MANY, FEW = 100_000, 1_000
MOST_SLOWDOWN = 1.5


def measure(folder):
    name = f"A submit at {MANY:,} records, against {FEW:,}"
    files = folder / "many.sqlite3", folder / "few.sqlite3"
    yield ratio_row(f"{name}: SQLite", in_fresh_process(claims, *files), MOST_SLOWDOWN)
    if not shutil.which("redis-server"):
        yield Row(f"{name}: Redis", {"Result": "skipped: redis-server is not on PATH"})
        return
    with RedisServer(folder) as many, RedisServer(folder) as few:
        name += f": Redis {many.client.info()['redis_version']}"
        yield ratio_row(name, in_fresh_process(claims, many.url, few.url), MOST_SLOWDOWN)


def claims(many, few):
    return compare(submit_timer(many, MANY), submit_timer(few, FEW), rounds=200)


def submit_timer(place, records):
    fill(place, records)
    # Each timed key closes at once, so that the journal keeps its size.
    client = sume_transport.enable(canned.client(), journal=place, resume=False)
    return timer(partial(client.post, VIDEO, json=FOX), 5)


def fill(place, records):
    """Copies of a real record: half are other requests' orphans, and half are the hard case,
    takes of the timed request that a living process is waiting for.
    """
    sume_transport.enable(canned.client(), journal=place).post(VIDEO, json=FOX)
    journal = open_journal(place)
    [real] = journal.records()
    for number in range(1, records):
        name = f"{number:032x}"[::-1]
        if number % 2:
            kind = {"state": "abandoned", "owner": None, "fingerprint": name, "label": name}
        else:
            kind = {"state": "waiting", "label": real.fingerprint}
        stored = journal.swap(None, replace(real, id=name, key=name, job_id=f"job_{name}", **kind))
        assert stored
