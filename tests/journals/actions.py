"""What a user of a journal does with it."""

import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from sume_transport.journals import Orphans
from sume_transport.journals._store import KeyRecord

LABEL = "one request"
STRANGER = "0123456789abcde"  # the name of an owner that is long gone


def record(**fields):
    now = time.time()
    defaults = {
        "id": secrets.token_hex(8),
        "key": secrets.token_hex(8),
        "revision": secrets.token_hex(8),
        "source": "random",
        "state": "sending",
        "fingerprint": "f" * 64,
        "origin": "https://api.sume.com",
        "route": "/v1/video-router/generate",
        "machine": "test",
        "created": now,
        "updated": now,
        "expires": now + 3600,
        "label": LABEL,
    }
    return KeyRecord(**defaults | fields)


def revised(old, **fields):
    return replace(old, revision=secrets.token_hex(8), **fields)


def swap(journal, old, new):
    [won] = journal.swap_all([(old, new)])
    return won


def get(journal, record_id):
    return journal.look_up([record_id], [], []).by_id.get(record_id)


def find(journal, job_id):
    return journal.look_up([], [job_id], []).by_job.get(job_id, [None])[0]


def orphans(journal, label=LABEL, limit=1, since=0.0, now=0.0):
    question = Orphans(label, limit, since, now)
    return journal.look_up([], [], [question]).orphans.get(question, [])


def first_orphan(journal, label):
    return next(iter(orphans(journal, label)), None)


def add_all(journal, records):
    assert all(journal.swap_all([(None, new) for new in records]))
    return records


def add(journal, **fields):
    new = record(**fields)
    assert swap(journal, None, new)
    return new


def write_in_passing(journal):
    """Write a record that the next purge will drop."""
    add(journal, label=None, state="closed", expires=0.0)


def name(journal):
    return journal.owner()


def sees_alive(journal, owner):
    return owner in journal.living([owner])


def claim(journal, count=1):
    """Open new keys in this process's name."""
    return [add(journal, owner=journal.owner()) for _ in range(count)]


def take_over(journal):
    """Take orphans until none is left, and give their ids."""
    taken = []
    while orphan := first_orphan(journal, LABEL):
        if swap(journal, orphan, revised(orphan, owner=journal.owner(), state="sending")):
            taken.append(orphan.id)
    return taken


def submit_from_threads(journal, threads, each):
    def submit(_):
        assert first_orphan(journal, LABEL) is None
        [sending] = claim(journal)
        accepted = revised(sending, state="accepted", job_id=f"job_{sending.id}")
        assert swap(journal, sending, accepted)
        return accepted

    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(submit, range(threads * each)))


def eventually(condition):
    give_up = time.monotonic() + 20
    while not condition():
        if time.monotonic() > give_up:
            return False
        time.sleep(0.01)
    return True
