"""Sume's own SDK, unmodified, under `install`."""

import asyncio
import inspect
import logging
import math
from urllib.parse import urlsplit

import pytest
import sume_client

import sume_transport
from sume_transport.testing import faults

from ..support import FOX, states, until

MODEL = "seedance-2.5"
FOR_THE_SDK = {"raise_on": "never"}


@pytest.fixture(params=["SyncClient", "AsyncClient"])
def kind(request):
    return request.param


@pytest.fixture
def sdk(kind, sandbox, url, skipping, spans):
    """Calls a method of the SDK's client by name, and blocks until it is done."""
    sume_transport.install(base_url=url, tracer_provider=spans.provider, **FOR_THE_SDK)
    client = getattr(sume_client, kind)(base_url=url, api_key=sandbox.API_KEY)

    def call(method, *arguments):
        result = getattr(client, method)(*arguments)
        return runner.run(result) if inspect.iscoroutine(result) else result

    with asyncio.Runner() as runner:
        yield call


def subscriber(kind="SyncClient", settings=FOR_THE_SDK, times=1):
    """A program that subscribes, and prints each status and then the job's id."""
    return f"""
        import sume_client
        sume_transport.install(**{settings})
        sume = sume_client.{kind}(base_url=os.environ["SUME_API_BASE_URL"])
        show = lambda status: print(type(status).__name__, flush=True)
        for _ in range({times}):
            result = sume.subscribe({MODEL!r}, FOX, on_queue_update=show)
            print((asyncio.run(result) if asyncio.iscoroutine(result) else result)["job_id"])
    """


def kill_after_polls(polls, program, scripts, sandbox):
    sandbox.job_seconds = math.inf
    with scripts.started(program) as running:
        for _ in range(polls):
            assert running.stdout.readline() == "Queued\n"
    sandbox.job_seconds = 0
    sandbox.finish()


def kill_in_mid_submit(program, scripts, sandbox):
    sandbox.play(faults.hang())
    with scripts.started(program):
        until(lambda: sandbox.ledger)


def test_killed_in_subscribe_and_rerun_with_resume_it_pays_once(kind, scripts, sandbox):
    program = subscriber(kind, settings={**FOR_THE_SDK, "resume": True})
    kill_after_polls(1, program, scripts, sandbox)

    rerun = scripts.run(program)

    assert rerun.stdout.split()[-1] == sandbox.ledger[0].id
    assert states() == []
    assert sandbox.charges == 1


def test_killed_in_mid_submit_and_rerun_it_pays_once(kind, scripts, sandbox):
    kill_in_mid_submit(subscriber(kind), scripts, sandbox)

    rerun = scripts.run(subscriber(kind))

    assert rerun.stdout.split()[-1] == sandbox.ledger[0].id
    assert sandbox.charges == 1


@pytest.mark.slow
def test_by_default_a_job_that_the_sdk_was_given_goes_to_nobody_else(scripts, sandbox):
    kill_after_polls(2, subscriber(), scripts, sandbox)

    scripts.run(subscriber())

    assert sandbox.charges == 2


def test_with_its_own_keys_kept_it_pays_again_and_one_warning_names_the_setting(scripts, sandbox):
    keeping = {"caller_keys": "keep", "raise_on": "never"}
    kill_in_mid_submit(subscriber(settings=keeping), scripts, sandbox)

    rerun = scripts.run(subscriber(settings=keeping, times=2))

    [warning] = rerun.stderr.splitlines()
    assert 'caller_keys="replace"' in warning
    assert sandbox.charges == 3


@pytest.mark.slow
def test_with_resume_alone_a_rerun_with_a_new_upload_pays_once(scripts, sandbox):
    program = f"""
        import sume_client
        sume_transport.install(resume=True)
        sume = sume_client.SyncClient(base_url=os.environ["SUME_API_BASE_URL"])
        video = {{**FOX, "image_url": sume.upload(b"a fox", "image/png")}}
        show = lambda status: print(type(status).__name__, flush=True)
        print(sume.subscribe({MODEL!r}, video, on_queue_update=show)["job_id"])
    """
    kill_after_polls(2, program, scripts, sandbox)

    rerun = scripts.run(program)

    assert len({upload.url for upload in sandbox.uploads}) == 2
    assert rerun.stdout.split()[-1] == sandbox.ledger[0].id
    assert len(sandbox.ledger) == sandbox.charges == 1


def test_a_key_that_we_replace_still_means_one_job_when_it_is_sent_twice(scripts, sandbox):
    program = """
        sume_transport.enable(client, caller_keys="replace")
        response = client.post(VIDEO, json=FOX, headers={"idempotency-key": sys.argv[1]})
        print(sume_transport.wait(client, response).id)
    """
    sandbox.poll_after = 0.05

    first, again = (scripts.run(program, "order-42").stdout.strip() for _ in range(2))

    assert first == again == sandbox.ledger[0].id
    assert sandbox.ledger[0].key != "order-42"
    assert sandbox.charges == 1
    scripts.run(program, "order-43")
    assert sandbox.charges == 2


def test_two_wanted_takes_are_two_jobs(sdk, sandbox):
    takes = [sdk("subscribe", MODEL, FOX)["job_id"] for _ in range(2)]

    assert takes == [job.id for job in sandbox.ledger]
    assert sandbox.charges == 2


def test_its_own_retry_after_ours_are_used_up_keeps_the_key(sdk, sandbox):
    sandbox.play(*[faults.drop_reply()] * 7)

    result = sdk("subscribe", MODEL, FOX)

    assert result["job_id"] == sandbox.ledger[0].id
    assert len(sandbox.submits) == 8
    assert sandbox.charges == 1


def test_a_refusal_is_still_its_own_error_and_a_top_up_mends_it(sdk, sandbox):
    sandbox.balance_usd = 0
    with pytest.raises(sume_client.SumeClientError) as caught:
        sdk("subscribe", MODEL, FOX)
    assert (caught.value.status_code, caught.value.code) == (402, "insufficient_funds")
    assert caught.value.request_id.startswith("req_")

    sandbox.top_up(10)
    sdk("subscribe", MODEL, FOX)

    assert sandbox.charges == 1


def test_a_refused_upload_is_still_its_own_error(sdk, sandbox):
    sandbox.play(faults.reply(403, "<Error><Code>AccessDenied</Code></Error>"), on="upload")

    with pytest.raises(sume_client.SumeClientError) as caught:
        sdk("upload", b"a fox", "image/png")

    assert caught.value.code == "AccessDenied"


def test_a_failed_job_is_still_returned_and_its_span_has_the_next_step(sdk, sandbox, spans):
    sandbox.fail_next("validation")

    result = sdk("subscribe", MODEL, FOX)

    assert result["status"] == "FAILED"
    [poll] = [span for span in spans.get_finished_spans() if span.name == "sume.status"]
    assert poll.attributes["sume.error.action"] == "stop"
    assert sandbox.charges == 0


def test_each_of_its_calls_has_our_span(sdk, sandbox, spans):
    sdk("subscribe", MODEL, FOX)

    [job] = sandbox.ledger
    calls = {span.name: span.attributes for span in spans.get_finished_spans()}
    for name in ("sume.submit", "sume.status", "sume.result"):
        assert calls[name]["sume.job_id"] == job.id
        assert calls[name]["sume.idempotency_key"] == job.key
        assert calls[name]["sume.request_id"].startswith("req_")


def test_an_upload_leaves_no_secret_in_debug_logs_or_spans(sdk, sandbox, spans, caplog, tmp_path):
    (image := tmp_path / "fox.png").write_bytes(b"a fox")
    sandbox.play(faults.drop_reply(), on="upload")
    caplog.set_level(logging.DEBUG)

    link = sdk("upload_file", image)
    logging.debug("Uploaded to %s with %s", link, sandbox.API_KEY)

    assert "HTTP Request: PUT" in caplog.text
    assert "Uploaded to" in caplog.text
    exported = "".join(span.to_json() for span in spans.get_finished_spans())
    assert "sume.upload" in exported
    signature = sandbox.requests[-1].query["X-Amz-Signature"]
    asset_id = urlsplit(link).path.split("/")[2]
    for secret in (signature, asset_id, sandbox.API_KEY):
        assert secret not in caplog.text + exported
