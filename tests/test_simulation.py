"""A quick set of schedules, and proof that the simulation notices a broken rule."""

import pytest

from sume_transport._calls import call
from sume_transport._httpx.wire import Wire
from sume_transport._keys.lifecycle import Keys
from sume_transport._retries import rules as retries
from sume_transport._sume.replies import Job, Reply

from .simulation.__main__ import play
from .simulation.processes import Store

BATCH = 500
MOST_SEEDS = 5000


@pytest.mark.parametrize("first", range(0, 4 * BATCH, BATCH))
def test_the_promises_hold(first):
    for verdict in map(play, range(first, first + BATCH)):
        assert not verdict.broken, verdict.story


def test_a_seed_always_tells_the_same_story():
    assert [play(seed) for seed in range(30)] == [play(seed) for seed in range(30)]


def never_take_over(patch):
    patch(Keys, "_orphan", lambda *_: None)


def rob_a_living_owner(patch):
    orphan = Store.orphan

    def robbing(store, label):
        return orphan(store, label) or next((r for r in store.records() if r.label == label), None)

    patch(Store, "orphan", robbing)


def let_a_refusal_close_a_key_of_unknown_outcome(patch):
    attempt = call.Call._attempt

    def forgetful(self, *args):
        self.unsure = False
        return attempt(self, *args)

    patch(call.Call, "_attempt", forgetful)


def renew_a_key_whose_job_is_not_refunded(patch):
    patch(Job, "refunded", True)


def ignore_the_hint(patch):
    patch(Reply, "retry_after", lambda *_: None)


def ignore_max_wait(patch):
    patch(call.Call, "left", 600)


def retry_a_402(patch):
    def judge(result, **facts):
        broke = isinstance(result, Reply) and result.status == 402
        return (
            retries.Verdict(retries.Retry.WITH_BACKOFF) if broke else retries.judge(result, **facts)
        )

    patch(call, "judge", judge)


def resend_a_stream_that_is_used_up(patch):
    hold = Wire._body

    def lend_once(wire, held, chunks):
        body = hold(wire, held, chunks)
        wire.request.stream = iter([body.content])
        return body

    patch(Wire, "_body", lend_once)


@pytest.mark.parametrize(
    ("sabotage", "rule"),
    [
        (never_take_over, "second charge"),
        (rob_a_living_owner, "merged"),
        (let_a_refusal_close_a_key_of_unknown_outcome, "second charge"),
        (renew_a_key_whose_job_is_not_refunded, "second charge"),
        (ignore_the_hint, "hint cut short"),
        (ignore_max_wait, "after max_wait"),
        (retry_a_402, "402 resent"),
        (resend_a_stream_that_is_used_up, "resend differs"),
    ],
)
def test_a_broken_rule_is_caught(sabotage, rule, monkeypatch):
    with monkeypatch.context() as patching:
        sabotage(patching.setattr)
        caught = next((v for v in map(play, range(MOST_SEEDS)) if v.broken == rule), None)

    assert caught
    assert not play(caught.seed).broken, "the schedule fails without the sabotage too"
