"""The records of format 1 that the released journals lack, and a user's store that holds some."""

import secrets
import time

import pytest

from sume_transport.journals import Record
from sume_transport.journals._migrate import upgrade_all
from sume_transport.journals._open import adapted
from sume_transport.journals._store import Format1Record

from .actions import STRANGER, add, get, orphans, revised, swap
from .own_store import OwnStore

FINGERPRINT = "credential.request"
A_UUID = "3F2B8C1E-7A4D-4E6F-9B0A-5C1D2E3F4A5B"


def old_key(**fields):
    now, key = time.time(), secrets.token_hex(8)
    defaults = {
        "id": key,
        "key": key,
        "revision": "r1",
        "state": "unanswered",
        "label": FINGERPRINT,
        "fingerprint": FINGERPRINT,
        "origin": "o",
        "route": "/v1/videos",
        "machine": "m",
        "created": now,
        "updated": now,
        "expires": now + 3600,
    }
    return Format1Record(**defaults | fields)


def note(note_id, value, **fields):
    return old_key(id=note_id, key=value, state="closed", route="", label=None, **fields)


def upgraded(*records):
    [record] = upgrade_all(records)
    assert Record.from_json(record.to_json()) == record
    return record


@pytest.mark.parametrize(
    ("stored", "state", "owner", "suffix"),
    [
        ({"state": "sending", "owner": "a", "job_id": "job_1"}, "resuming", "a", ".left"),
        ({"state": "accepted"}, "handed_off", None, None),
        ({"state": "abandoned", "owner": "a"}, "abandoned", None, ".left"),
        ({"state": "closed", "owner": "a"}, "closed", None, None),
        ({"state": "failed", "key": A_UUID}, "failed", None, ".left"),
        ({"state": "failed", "key": f"order-{A_UUID}"}, "failed", None, ".keyed"),
        ({"id": "abc", "key": "abc-1"}, "unanswered", None, ""),
    ],
)
def test_a_state_that_hid_under_another_word_gets_its_own(stored, state, owner, suffix):
    key = upgraded(old_key(**stored))
    label = None if suffix is None else FINGERPRINT + suffix
    assert (key.state, key.owner, key.label) == (state, owner, label)


def test_a_take_that_has_expired_does_not_come_back():
    expired = old_key(id="rp-1", operation="run/take 3", expires=time.time() - 1)
    assert (upgraded(expired).take, upgraded(expired).expires) == (2, expired.expires)


def test_a_take_whose_name_was_cut_short_keeps_its_key():
    take = old_key(id="rp-1", operation="x" * 300 + "...")
    assert (upgraded(take).source, upgraded(take).key) == ("take", take.key)


def test_a_job_whose_key_has_gone_is_still_ours():
    job = upgraded(note("hold-job_1", "0 two words"))
    assert (job.job, job.key, job.hold, job.name) == ("job_1", "", None, "two words")


def test_deliveries_keep_their_order_and_make_one_job():
    job = upgraded(
        note("delivered-completed-job_a-b", '{"error": {}}', created=2.0),
        note("delivered-failed-job_a-b", '{"error": {"code": "timeout"}}', created=1.0),
    )
    assert (job.id, job.job, job.key) == ("hold-job_a-b", "job_a-b", None)
    assert (job.deliveries, job.status, job.error) == (("failed", "completed"), "completed", None)


def store_with(*records):
    store = OwnStore()
    store.rows = {record.id: record for record in records}
    return store


def test_old_keys_that_get_another_label_hide_none_and_answer_no_wrong_question():
    abandoned = [old_key(state="abandoned", job_id=f"job_{n}", created=n) for n in range(3)]
    callers, unanswered = old_key(key="order-7", created=5), old_key(created=6)
    held = old_key(state="accepted", owner=STRANGER, label=f"{FINGERPRINT}.held", created=7)
    journal = adapted(store_with(*abandoned, callers, unanswered, held))

    def found(suffix, limit=1):
        return [each.id for each in orphans(journal, FINGERPRINT + suffix, limit)]

    assert found("") == found("", limit=9) == [unanswered.id]
    assert found(".keyed") == [callers.id]
    assert found(".left", limit=2) == [abandoned[0].id, abandoned[1].id, held.id]
    assert found(".failed") == found(".held") == []


def test_a_store_is_asked_to_replace_the_record_that_it_gave():
    stored = old_key(state="abandoned", job_id="job_1")
    store, replaced = store_with(stored), []
    store.swap = lambda old, new: replaced.append(old) or True
    journal = adapted(store)
    key = get(journal, stored.id)
    assert swap(journal, key, revised(key))
    assert replaced == [stored]


def test_a_stores_own_listing_is_upgraded_too():
    store = store_with(old_key(state="accepted"), note("waiting-a", ""))
    store.unfinished = store.records
    assert [(each.kind, each.state) for each in adapted(store).unfinished()] == [
        ("key", "handed_off")
    ]


def test_a_store_with_no_old_records_is_not_scanned():
    store = OwnStore()
    journal = adapted(store)
    keys = [add(journal, label=FINGERPRINT + suffix) for suffix in ("", ".left", ".failed")]
    for key in keys:
        assert orphans(journal, key.label) == [get(journal, key.id)] == [key]
    assert store.scans == 0
