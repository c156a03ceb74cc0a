"""Whether a claim slows down as the journal fills, and whether threads share a round trip."""

import logging
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import count

import sume_transport
from sume_transport.journals._open import open_journal
from tests.postgres_server import PostgresServer, postgres_programs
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
DISTANCE = f"{ROUND_TRIP * 1000:.0f} ms"
THREADS = 32
LEAST_SPEEDUP = 5

_prompts = count()


def measure(folder):
    yield from claims_in("SQLite", folder.joinpath)
    if not shutil.which("redis-server") or not postgres_programs():
        yield Row("Redis and Postgres", {"Result": "skipped: one of them is not installed"})
        return
    with RedisServer(folder) as redis, PostgresServer() as postgres:
        databases = count(1)
        store = f"Redis {redis.client.info()['redis_version']}"
        yield from claims_in(store, lambda _: f"redis://127.0.0.1:{redis.port}/{next(databases)}")
        store = f"Postgres {postgres.sql('SHOW server_version')[0][0].split()[0]}"
        yield from claims_in(store, lambda name: f"{postgres.url}?schema={name}")
        with delayed(redis.port, ROUND_TRIP) as port, delayed(postgres.port, ROUND_TRIP) as other:
            far_redis = f"redis://127.0.0.1:{port}"
            far_postgres = postgres.url.replace(f":{postgres.port}/", f":{other}/")
            yield speedup_row("Redis", in_fresh_process(threads, far_redis))
            yield speedup_row("Postgres", in_fresh_process(threads, far_postgres))
            name = f"A submit on {THREADS} threads, {DISTANCE} away: Postgres against Redis"
            yield ratio_row(name, in_fresh_process(stores, far_postgres, far_redis), 1)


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
    with ThreadPoolExecutor(THREADS) as pool:
        return compare(timer(submitter(url), 20), crowd_timer(pool, url), rounds=5)


def stores(first, second):
    with ThreadPoolExecutor(THREADS) as pool:
        return compare(crowd_timer(pool, first), crowd_timer(pool, second), rounds=15)


def submitter(url):
    client = sume_transport.enable(canned.client(), journal=url)
    return lambda _=None: client.post(VIDEO, json={"prompt": f"fox {next(_prompts)}"})


def crowd_timer(pool, url):
    """Times one submit's share, when every thread of the pool is submitting."""
    submit, submits = submitter(url), range(10 * THREADS)
    all_threads = timer(lambda: list(pool.map(submit, submits)))
    return lambda: all_threads() / len(submits)


def speedup_row(store, comparison):
    speedup, alone, together = comparison
    return Row(
        f"{store} {DISTANCE} away, submits a second on {THREADS} threads over 1 thread",
        {"Result": f"{speedup:.2f} times ({1 / together:,.0f} against {1 / alone:,.0f})"},
        f"at least {LEAST_SPEEDUP} times",
        speedup >= LEAST_SPEEDUP,
    )
