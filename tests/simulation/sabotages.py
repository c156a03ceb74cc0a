"""Ways to break one rule of the library. Each takes pytest's `monkeypatch`."""

import dataclasses

from sume_transport._calls.patience import Patience
from sume_transport._keys.batch import Batch

from sume_transport._calls import call, claims, recover, submit, uploads
from sume_transport._keys import identity, lifecycle
from sume_transport._keys.lifecycle import Event
from sume_transport._retries import rules
from sume_transport._sume.replies import JobView, Reply

from .processes import Store

# Who gets a job


def _change_claims(patch, **fields):
    claim = claims.Claim
    patch.setattr(claims, "Claim", lambda *a, **k: dataclasses.replace(claim(*a, **k), **fields))


def _change_row(patch, event, old, new):
    rows = [row._replace(to=new) if row.to == old else row for row in lifecycle._ROWS[event]]
    patch.setitem(lifecycle._ROWS, event, rows)


def open_a_left_job_by_default(patch):
    _change_claims(patch, resumes=True)


def let_resume_ignore_a_left_job(patch):
    _change_claims(patch, resumes=False)


def open_a_job_whose_wait_was_cut_short(patch):
    _change_row(patch, Event.WAIT_CUT_SHORT, "abandoned", "interrupted")


def open_a_job_whose_caller_has_died(patch):
    patch.setitem(lifecycle._AFTER_DEATH, "accepted", "interrupted")


def open_a_resumed_job_after_a_death(patch):
    patch.setitem(lifecycle._AFTER_DEATH, "resuming", "unanswered")


def open_a_resumed_job_after_a_cancellation(patch):
    patch.setattr(submit, "_is_resumed", lambda _: False)


def leave_the_job_of_a_cancelled_run(patch):
    _change_row(patch, Event.INTERRUPTED, "interrupted", "abandoned")


def leave_the_job_of_a_run_that_died(patch):
    patch.setitem(lifecycle._AFTER_DEATH, "waiting", "abandoned")


def close_a_job_before_its_first_poll(patch):
    _change_row(patch, Event.ACCEPTED, "accepted", "handed_off")


def leave_a_webhooks_job_after_a_death(patch):
    _change_row(patch, Event.HANDED_OFF, "handed_off", "accepted")


def let_a_wait_not_take_its_job_back(patch):
    patch.setitem(lifecycle._ROWS, Event.WAIT_STARTED, [])


def give_a_callers_key_to_a_keyless_submit(patch):
    labels = lifecycle.labels
    patch.setattr(lifecycle, "labels", lambda text: labels(text)._replace(left=text, keyed=text))


def take_any_key_for_a_random_uuid(patch):
    for module in identity, lifecycle:
        patch.setattr(module, "is_random_uuid", lambda _: True)


def guess_that_a_retry_in_a_replay_is_another_take(patch):
    line = Batch._line

    def without_left_takes(batch, claim):
        hides = claim.numbered and not claim.resumes
        return [it for it in line(batch, claim) if not (hides and it.state == "abandoned")]

    patch.setattr(Batch, "_line", without_left_takes)


def never_take_over(patch):
    patch.setattr(Batch, "_candidates", lambda *_: ())


def rob_a_living_owner(patch):
    patch.setattr(Store, "living", lambda *_: set())


# Recovery, uploads and retries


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
    patch.setattr(Patience, "__init__", lambda self, _, *rest: start(self, 1800, *rest))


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
