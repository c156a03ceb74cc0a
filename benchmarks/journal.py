"""Whether a claim slows down as the journal fills, and whether threads share a round trip."""

import logging
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import count

import sume_transport
from sume_transport.journals._open import open_journal
from tests.redis_server import RedisServer

from . import canned
from .contenders import FOX, VIDEO
from .delay import delayed
from .processes import in_fresh_process
from .report import Row, ratio_row
from .timing import compare, timer

MANY, FEW = 100_000, 1_000
MOST_SLOWDOWN = 1.5
DEAD_OWNER = "0" * 15

ROUND_TRIP = 0.002  # seconds
THREADS = 32
LEAST_SPEEDUP = 5


def measure(folder):
    yield from claims_in("SQLite", folder.joinpath)
    if not shutil.which("redis-server"):
        yield Row("Redis", {"Result": "skipped: redis-server is not on PATH"})
        return
    with RedisServer(folder) as server:
        databases = count(1)
        store = f"Redis {server.client.info()['redis_version']}"
        yield from claims_in(store, lambda _: f"redis://127.0.0.1:{server.port}/{next(databases)}")
        with delayed(server.port, ROUND_TRIP) as port:
            yield speedup_row(in_fresh_process(threads, f"redis://127.0.0.1:{port}"))


def claims_in(store, new_place):
    for holder in ("living", "dead"):
        name = f"A submit at {MANY:,} records, against {FEW:,}, with a {holder} owner: {store}"
        places = new_place(f"many-{holder}"), new_place(f"few-{holder}")
        yield ratio_row(name, in_fresh_process(claims, *places, holder), MOST_SLOWDOWN)


def claims(many, few, holder):
    logging.disable()  # each takeover says so
    # So few rounds that the small journal's dead owner does not run out of keys.
    return compare(submit_timer(many, MANY, holder), submit_timer(few, FEW, holder), rounds=90)


def submit_timer(place, records, holder):
    fill(place, records, holder)
    client = sume_transport.enable(canned.client(), journal=place)
    return timer(partial(client.post, VIDEO, json=FOX), 5)


def fill(place, records, holder):
    """Copies of a real record: half are other requests' orphans, and half are the hard case,
    takes of the timed request that one process was sending.
    """
    sume_transport.enable(canned.client(), journal=place).post(VIDEO, json=FOX)
    journal = open_journal(place)
    real = next(record for record in journal.records() if record.job_id)
    owner = journal.owner() if holder == "living" else DEAD_OWNER

    def copy(number):
        name = f"{number:032x}"[::-1]
        if number % 2:
            kind = {"state": "abandoned", "owner": None, "fingerprint": name, "label": name}
            return replace(real, id=name, key=name, job_id=f"job_{name}", **kind)
        kind = {"state": "sending", "owner": owner, "label": real.fingerprint}
        return replace(real, id=name, key=name, job_id=None, **kind)

    for start in range(0, records, 500):
        stored = journal.swap_all([(None, copy(start + offset)) for offset in range(500)])
        assert all(stored)


def threads(url):
    client = sume_transport.enable(canned.client(), journal=url)
    prompts = count()

    def submit(_=None):
        client.post(VIDEO, json={"prompt": f"fox {next(prompts)}"})

    with ThreadPoolExecutor(THREADS) as pool:
        submits = range(10 * THREADS)
        all_threads = timer(lambda: list(pool.map(submit, submits)))
        return compare(timer(submit, 20), lambda: all_threads() / len(submits), rounds=5)


def speedup_row(comparison):
    speedup, alone, together = comparison
    distance = f"{ROUND_TRIP * 1000:.0f} ms"
    return Row(
        f"Redis {distance} away, submits a second on {THREADS} threads over 1 thread",
        {"Result": f"{speedup:.2f} times ({1 / together:,.0f} against {1 / alone:,.0f})"},
        f"at least {LEAST_SPEEDUP} times",
        speedup >= LEAST_SPEEDUP,
    )
