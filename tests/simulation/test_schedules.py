"""A quick set of schedules, and proof that the simulation notices a broken rule."""

import dataclasses
from functools import partial

import pytest

from sume_transport._calls import call, read, recover, signs, uploads
from sume_transport._calls.patience import Patience
from sume_transport._calls.process import Process
from sume_transport._keys.batch import Batch
from sume_transport._keys.lifecycle import Event
from sume_transport._retries import rules
from sume_transport._sume.replies import JobView, Reply

from .__main__ import play
from .processes import Store
from .schedule import CHANCES

BATCH = 200
MOST_SEEDS = 2000


@pytest.mark.parametrize("first", range(0, 4 * BATCH, BATCH))
def test_the_promises_hold(first):
    for verdict in map(play, range(first, first + BATCH)):
        assert not verdict.broken, verdict.story


def test_a_seed_always_tells_the_same_story():
    assert [play(seed) for seed in range(30)] == [play(seed) for seed in range(30)]


def never_take_over(patch):
    patch.setattr(Batch, "_candidates", lambda *_: ())


def rob_a_living_owner(patch):
    patch.setattr(Store, "living", lambda *_: set())


def let_a_refusal_close_a_key_of_unknown_outcome(patch):
    attempt = call.Call._attempt

    def forgetful(self, *args):
        self.unsure = False
        return attempt(self, *args)

    patch.setattr(call.Call, "_attempt", forgetful)


def renew_a_key_whose_job_is_not_refunded(patch):
    patch.setattr(JobView, "refunded", True)


def send_the_key_of_a_known_job(patch):
    patch.setattr(recover, "_is_gone", lambda _: True)


def never_search_the_list(patch):
    patch.setattr(recover.Recovery, "_sume_knows_the_key", lambda _: True)


def take_a_408_for_not_started(patch):
    patch.setitem(rules._BY_STATUS, 408, rules._NOT_STARTED)


def forget_a_lost_poll(patch):
    patch.setattr(signs.LostPolls, "add", lambda *_: None)


def take_a_crash_for_a_normal_exit(patch):
    patch.setattr(Process, "submitted", lambda *_: None)


def close_a_key_before_its_result_is_read(patch):
    tell_of_job = read.tell_of_job

    def deaf(writer, cause, *args, **options):
        if cause.event is Event.RESULT_ASKED:
            cause.event = Event.READ
        return tell_of_job(writer, cause, *args, **options)

    patch.setattr(read, "tell_of_job", deaf)


def know_an_upload_by_its_link(patch):
    recognise = uploads.recognise
    patch.setattr(uploads, "recognise", lambda call, _: recognise(call, {}))


def know_an_upload_by_its_size(patch):
    take_note = uploads.take_note

    def by_size(call, reply, source):
        reply.sent_sha256 = reply.sent_sha256 and "11 bytes"
        return take_note(call, reply, source)

    patch.setattr(uploads, "take_note", by_size)


def give_alike_takes_one_number(patch):
    numbered = Batch._numbered

    def always_the_first(batch, claim):
        draft = numbered(batch, claim)
        return dataclasses.replace(draft, key="0")

    patch.setattr(Batch, "_numbered", always_the_first)


def ignore_the_hint(patch):
    patch.setattr(Reply, "retry_after", lambda *_: None)


def ignore_max_wait(patch):
    start = Patience.__init__
    patch.setattr(Patience, "__init__", lambda self, _, clock: start(self, 1800, clock))


def retry_a_402(patch):
    def judge(result, **facts):
        broke = isinstance(result, Reply) and result.status == 402
        return rules._NOT_STARTED if broke else rules.judge(result, **facts)

    patch.setattr(call, "judge", judge)


def resend_with_a_new_key(patch):
    attempt = call.Call._attempt

    def renewing(self, send, resends, key_used):
        send.key = send.key and send.key + "+" * bool(resends)
        return attempt(self, send, resends, key_used)

    patch.setattr(call.Call, "_attempt", renewing)


# Where a rule is seldom put to the test, the search is told what kind of trouble to bring.
CALM = {**dict.fromkeys(CHANCES, 0), "replays": False}
FOCUS = {
    let_a_refusal_close_a_key_of_unknown_outcome: {
        "fault": 0.5,
        "faults": ["reply dropped", "unauthorized"],
    },
    take_a_408_for_not_started: {
        "fault": 0.5,
        "faults": ["gateway timeout, though carried out"],
        "dedupes_all_routes": False,
    },
    never_search_the_list: {"fault": 0.5, "faults": ["reply cut"], "dedupes_all_routes": False},
    forget_a_lost_poll: {"fault": 0.5, "faults": ["no connection"], "style": "poll"},
    take_a_crash_for_a_normal_exit: {"crash": 0.5},
    close_a_key_before_its_result_is_read: {"death": 0.06, "job_seconds": 0, "style": "poll"},
    renew_a_key_whose_job_is_not_refunded: {"failure": 0.4, "refunds": False},
}


@pytest.mark.parametrize(
    ("sabotage", "rule"),
    [
        (never_take_over, "second charge"),
        (rob_a_living_owner, "merged"),
        (let_a_refusal_close_a_key_of_unknown_outcome, "second charge"),
        (renew_a_key_whose_job_is_not_refunded, "second charge"),
        (send_the_key_of_a_known_job, "second charge"),
        (never_search_the_list, "second charge"),
        (take_a_408_for_not_started, "second charge"),
        (forget_a_lost_poll, "second charge"),
        (take_a_crash_for_a_normal_exit, "second charge"),
        (close_a_key_before_its_result_is_read, "second charge"),
        (know_an_upload_by_its_link, "second charge"),
        (know_an_upload_by_its_size, "merged"),
        (give_alike_takes_one_number, "merged"),
        (ignore_the_hint, "hint cut short"),
        (ignore_max_wait, "after max_wait"),
        (retry_a_402, "402 resent"),
        (resend_with_a_new_key, "resend differs"),
    ],
)
def test_a_broken_rule_is_caught(sabotage, rule, monkeypatch):
    play_one = partial(play, **CALM | FOCUS[sabotage]) if sabotage in FOCUS else play
    with monkeypatch.context() as patch:
        sabotage(patch)
        caught = next((v for v in map(play_one, range(MOST_SEEDS)) if v.broken == rule), None)

    assert caught
    assert not play_one(caught.seed).broken, "the schedule fails without the sabotage too"
