"""Ways to break one rule of the library. Each takes pytest's `monkeypatch`."""

from sume_transport._calls import call, inputs, recover, submit
from sume_transport._keys import claims, identity, lifecycle, names, takes
from sume_transport._keys.lifecycle import Event
from sume_transport._process import Deadline
from sume_transport._retries import rules
from sume_transport._sume.replies import JobView, Reply

from .processes import Store

# Who gets a job


def _change_claims(patch, **fields):
    def changed(*arguments, **options):
        return claims.Claimant(*arguments, **options)._replace(**fields)

    patch.setattr(submit, "Claimant", changed)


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
    patch.setitem(lifecycle.AFTER_DEATH, "accepted", "interrupted")


def open_a_resumed_job_after_a_death(patch):
    patch.setitem(lifecycle.AFTER_DEATH, "resuming", "unanswered")


def open_a_resumed_job_after_a_cancellation(patch):
    cause = claims.Claim._cause
    patch.setattr(claims.Claim, "_cause", lambda *a: cause(*a)._replace(took_back=False))


def leave_the_job_of_a_cancelled_run(patch):
    _change_row(patch, Event.INTERRUPTED, "interrupted", "abandoned")


def leave_the_job_of_a_run_that_died(patch):
    patch.setitem(lifecycle.AFTER_DEATH, "waiting", "abandoned")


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
    patch.setattr(identity, "is_random_uuid", lambda _: True)


def guess_that_a_retry_in_a_replay_is_another_take(patch):
    patch.delitem(takes._RANKS, "abandoned")


def never_take_over(patch):
    patch.setattr(claims.UnnamedClaim, "_orphan", lambda *_: None)


def rob_a_living_owner(patch):
    patch.setattr(Store, "living", lambda *_: set())


def share_a_names_record_between_accounts(patch):
    patch.setattr(claims.NamedClaim, "_for_account", lambda _, record_id: record_id)


# Steps


def _leave_out_of_a_steps_id(patch, **constants):
    def changed(origin, path, step, request, number):
        parts = {"step": step, "request": request, "number": number}
        return step_id(origin, path, **parts | constants)

    step_id = identity.step_id
    patch.setattr(identity, "step_id", changed)


def ignore_a_steps_name(patch):
    _leave_out_of_a_steps_id(patch, step="")
    patch.setattr(claims, "printable", lambda _: "")


def let_a_step_ignore_its_content(patch):
    _leave_out_of_a_steps_id(patch, request="")


def give_a_steps_alike_requests_one_number(patch):
    _leave_out_of_a_steps_id(patch, number=0)


def count_all_entries_of_a_step_together(patch):
    of = takes.StepCounts.of
    patch.setattr(takes.StepCounts, "of", lambda *a: takes.Count(of(*a).scratch, "all"))


def tell_every_entry_what_one_has_heard(patch):
    report_job = takes.report_job
    patch.setattr(takes, "report_job", lambda *arguments, **_: report_job(*arguments[:3]))


def let_two_entries_send_at_once(patch):
    row = lifecycle.Row(Event.CLAIMED, lifecycle.IN_A_CALL, lifecycle._by_name, "sending")
    patch.setitem(lifecycle._ROWS, Event.CLAIMED, [*lifecycle._ROWS[Event.CLAIMED], row])


def ignore_the_step_of_one_request(patch):
    current_step = names.current_step
    patch.setattr(names, "current_step", lambda _, replay: current_step(None, replay))


def leave_the_replay_out_of_a_steps_name(patch):
    current_step = names.current_step
    patch.setattr(names, "current_step", lambda step, _: current_step(step, None))


def never_adopt_a_take(patch):
    patch.setattr(claims.StepClaim, "_adopt", lambda *_: None)


def let_every_step_adopt_the_first_take(patch):
    def adopt(claim, tx, run, *_):
        return claim._stored_take(tx, run, 0)

    patch.setattr(claims.StepClaim, "_adopt", adopt)


# Recovery, uploads and retries


def let_a_refusal_close_a_key_of_unknown_outcome(patch):
    attempt = call.Call._attempt

    def forgetful(self, *args):
        self.outcome_unknown = False
        return attempt(self, *args)

    patch.setattr(call.Call, "_attempt", forgetful)


def renew_a_key_whose_job_is_not_refunded(patch):
    patch.setattr(JobView, "refunded", True)


def send_the_key_of_a_known_job(patch):
    async def send_it(*_):
        return None

    patch.setattr(recover.Recovery, "_recover", send_it)


def never_search_the_list(patch):
    patch.setattr(recover.Recovery, "_sume_knows_the_key", lambda _: True)


def take_a_408_for_not_started(patch):
    patch.setitem(rules._BY_STATUS, 408, rules._NOT_STARTED)


def know_an_upload_by_its_link(patch):
    files = inputs.uploaded_files
    patch.setattr(inputs, "uploaded_files", lambda call, _, run: files(call, {}, run))


def know_an_upload_by_its_size(patch):
    note_upload = inputs.note_upload

    def by_size(call, reply, file):
        reply.sent_sha256 = reply.sent_sha256 and "11 bytes"
        return note_upload(call, reply, file)

    patch.setattr(inputs, "note_upload", by_size)


def give_alike_takes_one_number(patch):
    take_id = identity.take_id
    patch.setattr(identity, "take_id", lambda *parts: take_id(*parts[:-1], parts[-1] // 4))


def ignore_the_hint(patch):
    patch.setattr(Reply, "retry_after", lambda *_: None)


def ignore_max_wait(patch):
    start = Deadline.__init__
    patch.setattr(Deadline, "__init__", lambda self, _, *rest: start(self, 1800, *rest))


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
