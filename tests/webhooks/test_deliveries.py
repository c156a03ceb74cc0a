"""What a delivery does to the key, the trace and the counters."""

import math
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from functools import partial

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF
from opentelemetry.trace import StatusCode

import sume_transport
from sume_transport import _process as process
from sume_transport.journals._open import open_journal
from sume_transport.journals._sqlite import MemoryJournal
from sume_transport.testing import faults, isolated

from ..meter import costs
from ..support import API, AUTH, BOTH, FOX, PATIENCE, VIDEO, http, job_id, readings, states, until
from ..unreliable import Unreliable

HOOKED = {**FOX, "webhook_url": "https://example.com/hook"}
PRICE = Decimal("0.99")


@pytest.fixture(autouse=True)
def jobs_end_when_told(sandbox):
    sandbox.job_seconds = math.inf


@pytest.fixture
def caller(connect, providers):
    return connect(**providers)


def named(spans, name):
    return [span for span in spans.get_finished_spans() if span.name == name]


def test_a_completed_job_closes_its_key_and_is_counted(sandbox, caller, deliver, meter, spans):
    submitted = job_id(caller.submit(json=HOOKED))
    assert states() == ["handed_off"]

    job = deliver(submitted).raise_for_status()

    assert (job.id, job.usd, job.error) == (submitted, PRICE, None)
    assert sandbox.ledger[0].artifact_id in job.artifacts[0]["url"]
    assert "artf_" not in repr(job) + named(spans, "sume.webhook")[0].to_json()
    assert states() == []
    assert costs(spans) == [("sume.webhook", 0.99)]
    assert meter.usd == sandbox.spent_usd == PRICE


def test_a_failure_lands_in_the_submits_trace_from_another_process(
    sandbox, caller, deliver, spans, journal_path
):
    sandbox.fail_next("quota")
    info = caller.submit(json=HOOKED, operation="order-1").extensions["sume"]
    with isolated(journal_path):
        job = deliver(info.job_id)

    (submit,), (span,) = named(spans, "sume.submit"), named(spans, "sume.webhook")
    assert (span.context.trace_id, span.parent.span_id) == submit.context[:2]
    assert span.status.status_code is StatusCode.ERROR
    facts = ("error.category", "error.action", "request_id", "operation")
    shown = [span.attributes[f"sume.{fact}"] for fact in facts]
    assert shown == ["quota", "top_up", info.request_id, "order-1"]
    with pytest.raises(sume_transport.JobFailed, match=info.request_id) as raised:
        job.raise_for_status()
    assert raised.value.idempotency_key == info.idempotency_key
    assert (job.error["category"], job.usd, states()) == ("quota", None, [])


@readings(failed_key_reruns=BOTH)
def test_a_failure_goes_to_the_submit_that_made_the_job_and_not_to_a_second_click(
    sandbox, caller, deliver, spans
):
    for _ in range(2):  # the second time, a job is bought in place of the failed one
        spans.clear()
        sandbox.fail_next("queue")
        paid = caller.submit(json=HOOKED, operation="order-1").extensions["sume"]
        caller.submit(json=HOOKED, operation="order-1")
        deliver(paid.job_id)

        (submit, _), (span,) = named(spans, "sume.submit"), named(spans, "sume.webhook")
        assert span.parent.span_id == submit.context.span_id
        assert span.attributes["sume.request_id"] == paid.request_id


def test_a_canceled_job_is_no_failure(sandbox, caller, deliver, spans):
    submitted = job_id(caller.submit(json=HOOKED))
    sandbox.client().post(f"/v1/jobs/{submitted}/cancel")
    job = deliver(submitted)
    assert (job.status, job.error, states()) == ("canceled", None, [])
    assert named(spans, "sume.webhook")[0].status.status_code is StatusCode.UNSET
    with pytest.raises(sume_transport.JobCanceled):
        job.raise_for_status()


@readings(failed_key_reruns=BOTH)
@pytest.mark.parametrize("name", [{}, {"operation": "order-1"}], ids=["unnamed", "named"])
def test_the_resubmit_of_a_failure_is_one_charge(sandbox, caller, deliver, meter, name):
    sandbox.fail_next("queue")
    first = job_id(caller.submit(json=HOOKED, **name))
    deliver(first)
    assert states() == ["failed"]

    second = job_id(caller.submit(json=HOOKED, **name))
    deliver(first)  # late, and about a job that the key has left behind
    assert states() == ["handed_off"]
    assert deliver(second).status == "completed"
    assert (sandbox.charges, meter.usd, states()) == (1, PRICE, [])


@pytest.mark.parametrize("failure", [None, "queue", "validation"])
def test_a_second_delivery_changes_nothing(
    sandbox, caller, deliver, meter, spans, journal_path, failure
):
    if failure:
        sandbox.fail_next(failure)
    submitted = job_id(caller.submit(json=HOOKED))
    first = deliver(submitted)
    records = set(open_journal(journal_path).records())
    with isolated(journal_path):
        assert deliver(submitted) == first

    assert set(open_journal(journal_path).records()) == records
    again = named(spans, "sume.webhook")[1]
    assert again.attributes["sume.redelivered"] and again.status.status_code is StatusCode.UNSET
    assert (meter.total("sume.job.failures"), meter.usd) == (bool(failure), sandbox.spent_usd)


def test_a_job_that_timed_out_may_yet_complete(sandbox, caller, deliver, meter):
    sandbox.fail_next("worker_timeout", recovers_after=60)
    submitted = job_id(caller.submit(json=HOOKED))
    assert deliver(submitted).status == "failed"
    process.current().clock.real_wait(61)
    assert deliver(submitted).status == "completed"
    assert (states(), meter.usd) == ([], PRICE)


@pytest.mark.parametrize(("failure", "left"), [(None, []), ("queue", ["failed"]), ("quota", [])])
def test_a_delivery_before_the_submits_reply_loses_nothing(
    sandbox, skipping, providers, meter, spans, journal_path, failure, left
):
    def reply_after_the_webhook(request):
        response = sandbox.transport(http).handle_request(request)
        sandbox.finish()
        with isolated(journal_path):
            webhook = sandbox.webhook(sandbox.ledger[0].id)
            sume_transport.read_webhook(*webhook, secret=sandbox.webhook_secret, **providers)
        return response

    if failure:
        sandbox.fail_next(failure, public_reason="no fox today")
    client = http.Client(transport=http.MockTransport(reply_after_the_webhook), headers=AUTH)
    response = sume_transport.enable(client, **providers).post(f"{API}{VIDEO}", json=HOOKED)

    assert (response.status_code, states()) == (202, left)
    submit = named(spans, "sume.submit")[0].attributes
    assert submit.get("sume.error.category") == failure
    assert submit["sume.request_id"] == response.extensions["sume"].request_id
    assert submit.get("sume.cost.usd", 0) == float(meter.usd) == float(sandbox.spent_usd)
    assert meter.total("sume.job.failures") == bool(failure)
    assert "fox" not in str(open_journal(journal_path).records())


def test_a_submit_that_ends_in_the_middle_of_a_delivery_loses_nothing(sandbox, spans, providers):
    """The delivery has found no record, and has not yet left its note for the submit to find."""
    sandbox.fail_next("queue")
    journal, reply = MemoryJournal(), sandbox.client().post(VIDEO, json=HOOKED).json()
    client = http.Client(transport=http.MockTransport(lambda _: http.Response(202, json=reply)))
    sume_transport.enable(client, journal=journal, **providers)
    meanwhile = [partial(client.post, f"{API}{VIDEO}", json=HOOKED, headers=AUTH)]

    class Overtaken:
        owner, living = journal.owner, journal.living
        look_up, records = journal.look_up, journal.records

        def swap_all(self, swaps):
            if meanwhile:
                meanwhile.pop()()
            return journal.swap_all(swaps)

    sandbox.finish()
    options = {"secret": sandbox.webhook_secret, "journal": Overtaken(), **providers}
    sume_transport.pending(options["journal"])  # a writer that is running takes both in one batch
    sume_transport.read_webhook(*sandbox.webhook(sandbox.ledger[0].id), **options)

    assert [key.state for key in sume_transport.pending(journal)] == ["failed"]
    (submit,), (span,) = named(spans, "sume.submit"), named(spans, "sume.webhook")
    assert span.parent.span_id == submit.context.span_id


def test_a_delivery_for_a_submit_that_never_heard_is_counted_on_the_retry(
    sandbox, caller, deliver, meter
):
    sandbox.play(faults.drop_reply())
    with pytest.raises(http.TransportError):
        caller.submit(json=HOOKED, max_attempts=1)
    assert deliver(sandbox.ledger[0].id).status == "completed"
    caller.submit(json=HOOKED)
    assert (sandbox.charges, meter.usd, states()) == (1, PRICE, [])


def test_a_delivery_frees_a_place_in_the_line(sandbox, connect_in_real_time, deliver):
    sandbox.queue_places, sandbox.queue_retry_after = 1, PATIENCE * 10
    caller = connect_in_real_time(max_wait=PATIENCE * 11)
    first = job_id(caller.submit(json=HOOKED))
    with ThreadPoolExecutor() as pool:
        second = pool.submit(caller.submit, json=HOOKED)
        until(lambda: sandbox.submits[-1].status == 429)
        deliver(first)
        assert second.result(PATIENCE).status_code == 202


@pytest.mark.slow
@pytest.mark.parametrize("portal", [None])
@pytest.mark.parametrize("trouble", ["fails", "hangs"])
def test_journal_trouble_costs_neither_the_event_nor_the_count(
    sandbox, connect_in_real_time, deliver, meter, spans, trouble
):
    journal = Unreliable(sume_transport.JournalError("The journal is away."))
    caller = connect_in_real_time(journal=journal)
    submitted = job_id(caller.submit(json=HOOKED, operation="acme/order 1"))
    journal.broken = trouble == "fails"
    if trouble == "hangs":
        journal.answering.clear()

    assert deliver(submitted, journal=journal, max_wait=0).artifacts
    assert meter.usd == 0

    journal.broken = False
    journal.answering.set()
    assert sume_transport.pending(journal) == []
    assert meter.usd == sandbox.spent_usd == PRICE
    (late,) = named(spans, "sume.cost")
    assert dict(late.attributes) == {"sume.cost.usd": 0.99, "sume.operation": "acme/order 1"}


def test_a_file_that_is_no_journal_does_not_cost_the_event(sandbox, deliver, journal_path, caplog):
    journal_path.write_text("my notes")
    sandbox.client().post(VIDEO, json=HOOKED)
    assert deliver(sandbox.ledger[0].id).status == "completed"
    until(lambda: "not a sume_transport journal" in caplog.text)


def test_the_settings_of_install_are_the_defaults(sandbox, scripts, tmp_path):
    script = """
        import math, sume_transport
        from sume_transport.testing import Sandbox

        sume_transport.install(journal={journal!r})
        sandbox = Sandbox(job_seconds=math.inf)
        job = sandbox.client().post({route!r}, json={body!r}).extensions["sume"].job_id
        print(len(sume_transport.pending({journal!r})))
        sandbox.finish(job)
        sume_transport.read_webhook(*sandbox.webhook(job), secret=sandbox.webhook_secret)
        print(len(sume_transport.pending({journal!r})))
        """.format(journal=str(tmp_path / "other"), route=VIDEO, body=HOOKED)

    assert scripts.run_plain(script).stdout.split() == ["1", "0"]


def test_a_delivery_does_not_join_a_trace_that_was_not_sampled(connect, deliver, spans):
    caller = connect(tracer_provider=TracerProvider(ALWAYS_OFF))
    deliver(job_id(caller.submit(json=HOOKED)))

    (span,) = named(spans, "sume.webhook")
    assert span.parent is None
