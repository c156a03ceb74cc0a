"""The sandbox's jobs, and its list of them."""

import math

import httpx
import pytest

from sume_transport import next_step
from sume_transport.testing import Readings, Sandbox

from .plain import GENERATE, data, new_job, refusal, submit


def test_a_job_is_queued_then_processing_then_completed(sandbox, either_door, clock):
    sandbox.job_seconds = 9
    accepted = data(submit(either_door, "k", prompt="a fox"))
    assert accepted["job"]["usage_summary"] is None
    assert refusal(either_door.get(accepted["result_url"])) == (409, "job_not_completed")

    seen = []
    for clock.elapsed in (0, 5, 9):
        seen.append(data(either_door.get(accepted["status_url"]))["status"])

    assert seen == ["IN_QUEUE", "IN_PROGRESS", "COMPLETED"]
    artifact, _poster = data(either_door.get(accepted["result_url"]))["result"]["artifacts"]
    assert len(either_door.get(artifact["url"]).content) == 1024
    assert data(either_door.get(accepted["events_url"]))["events"][-1]["type"] == "job.completed"
    assert data(either_door.get(accepted["status_url"]))["next_action"] == "fetch_result"
    [job] = sandbox.ledger
    assert (job.key, job.path, job.body) == ("k", GENERATE, {"prompt": "a fox"})


@pytest.mark.parametrize(("seconds", "ended", "held"), [(12, True, 12), (31, False, 30)])
def test_a_sync_submit_is_held_for_up_to_thirty_seconds(
    sandbox, client, clock, seconds, ended, held
):
    sandbox.job_seconds = seconds
    response = client.post(GENERATE, json={"mode": "sync"}, timeout=None)
    assert (data(response)["terminal"], clock.elapsed) == (ended, held)


def test_an_image_is_charged_for_but_has_no_job(sandbox, client):
    image = data(submit(client, path="/v1/images"))
    assert "job" not in image
    assert image["artifacts"][0]["type"] == "image"
    assert (sandbox.charges, data(client.get("/v1/jobs"))["jobs"]) == (1, [])


@pytest.mark.parametrize(
    ("category", "action"),
    [
        ("validation", "stop"),
        ("auth", "fix_auth"),
        ("quota", "top_up"),
        ("queue", "retry_later"),
        ("generation_unavailable", "retry_later"),
        ("generation_rejected", "stop"),
        ("generation_timeout", "poll_first"),
        ("runtime_unavailable", "retry_slowly"),
        ("worker_timeout", "poll_first"),
        ("internal", "support"),
        ("brand_new", "support"),
    ],
)
def test_a_failed_job_is_refunded_and_says_what_to_do(sandbox, client, category, action):
    sandbox.balance_usd = 1
    sandbox.fail_next(category)
    url = new_job(client)

    job = data(client.get(url))["job"]

    assert next_step(job["error"]) == action
    assert (job["usage_summary"]["final"], job["usage_summary"]["captured_usd_cents"]) == (True, 0)
    assert refusal(client.get(f"{url}/result")) == (409, "job_failed")
    assert (sandbox.charges, sandbox.balance_usd) == (0, 1)


def test_a_job_can_fail_in_its_own_submit_and_stay_captured(sandbox, client):
    sandbox.readings = Readings(refunds=False)
    sandbox.fail_next("queue", at_once=True, retryable=False)
    job = data(submit(client))["job"]
    assert (job["status"], job["started_at"], job["error"]["retryable"]) == ("failed", None, False)
    assert sandbox.charges == 1


def test_a_job_that_looks_failed_can_turn_out_completed(sandbox, client, clock):
    sandbox.fail_next("worker_timeout", recovers_after=20)
    url = new_job(client)
    job = data(client.get(url))["job"]
    assert (job["status"], job["usage_summary"]["final"]) == ("failed", False)

    clock.elapsed += 20

    job = data(client.get(url))["job"]
    assert (job["status"], job["error"], sandbox.charges) == ("completed", None, 1)


def test_only_a_queued_job_can_be_canceled(sandbox, client, clock):
    sandbox.job_seconds = 9
    early, late = new_job(client), new_job(client)
    assert data(client.post(f"{early}/cancel"))["job"]["status"] == "canceled"
    clock.elapsed = 5
    assert refusal(client.post(f"{late}/cancel")) == (409, "job_generation_already_started")
    clock.elapsed = 9
    assert refusal(client.post(f"{late}/cancel")) == (409, "job_not_cancelable")
    assert [job.refunded for job in sandbox.ledger] == [True, False]


def test_an_image_that_takes_time_is_a_202_with_a_job(sandbox, client):
    sandbox.job_seconds = math.inf
    first, again = submit(client, "k", "/v1/images"), submit(client, "k", "/v1/images")
    assert (first.status_code, again.status_code) == (202, 202)
    sandbox.finish()
    assert data(client.get(data(first)["result_url"]))["result"]["artifacts"][0]["type"] == "image"

    sandbox.inline_images = True
    image = submit(client, path="/v1/images")
    assert (image.status_code, "job" in data(image), sandbox.charges) == (200, False, 2)


def test_a_status_holds_the_job_with_its_input_model_and_times(sandbox, client, clock):
    sandbox.job_seconds = 9
    url = data(submit(client, model="fox-2", prompt="a fox"))["status_url"]
    times = []
    for clock.elapsed in (0, 5, 9):
        job = data(client.get(url))["job"]
        times.append([job[name] and job[name][17:19] for name in ("started_at", "completed_at")])

    assert times == [[None, None], ["03", None], ["03", "09"]]
    assert (job["model"], job["input"]["prompt"]) == ("fox-2", "a fox")
    sandbox.readings = Readings(status_has_job=False)
    assert "job" not in data(client.get(url))


@pytest.mark.parametrize("key_scope", ["account", "route"])
def test_another_account_has_its_own_keys_jobs_and_list(sandbox, client, key_scope):
    sandbox.job_seconds, sandbox.readings = math.inf, Readings(key_scope=key_scope)
    sandbox.accounts["their next key"] = sandbox.accounts[Sandbox.OTHER_API_KEY]
    rotated, other, other_rotated = (
        sandbox.client(headers={"x-api-key": key})
        for key in ("our next key", Sandbox.OTHER_API_KEY, "their next key")
    )
    everyone = (client, rotated, other, other_rotated)

    ids = [data(submit(each, "k"))["job"]["id"] for each in everyone]

    assert ids[0] == ids[1] != ids[2] == ids[3]
    lists = [[job["id"] for job in data(each.get("/v1/jobs"))["jobs"]] for each in everyone]
    assert lists == [[job_id] for job_id in ids]
    ours = f"/v1/jobs/{ids[0]}"
    for end in ("", "/status", "/result", "/events"):
        assert refusal(other.get(ours + end)) == (404, "not_found")
    for end in ("/cancel", "/webhook/redeliver"):
        assert refusal(other.post(ours + end)) == (404, "not_found")
    assert data(rotated.get(ours))["job"]["status"] == "queued"
    assert sandbox.charges == 2


@pytest.mark.parametrize("path", [GENERATE, "/v1/images"])
def test_a_job_with_an_expired_link_fails_and_is_refunded(sandbox, client, path):
    def upload():
        sent = client.post("/v1/files/upload", content=b"?", headers={"content-type": "image/png"})
        return data(sent)["public_url"]

    first, second = upload(), upload()
    sandbox.expire_uploads(first)
    assert [client.get(link).status_code for link in (first, second)] == [404, 200]
    sandbox.expire_uploads()
    third = upload()
    assert [client.get(link).status_code for link in (second, third)] == [404, 200]

    nested = {"input_references": [{"image_url": {"url": second}}]}
    job = data(client.get(data(submit(client, path=path, **nested))["status_url"]))["job"]
    submit(client, path=path, image_url=third)

    assert (job["error"]["category"], job["usage_summary"]["status"]) == ("validation", "refunded")
    estimate = client.post("/v1/open/estimate", json={"model": "fox-2", "input": nested})
    assert refusal(estimate) == (400, "media_unreadable")
    assert ([job.status for job in sandbox.ledger], sandbox.charges) == (["failed", "completed"], 1)


def test_an_image_asked_for_as_async_is_a_usual_job(client):
    job = data(submit(client, path="/v1/images", mode="async"))["job"]
    assert data(client.get(f"/v1/jobs/{job['id']}"))["job"]["type"] == "image_generation"


def test_the_mode_may_be_nested(client):
    job = data(submit(client, communication={"mode": "webhook"}))["job"]
    assert job["communication_mode"] == "webhook"


@pytest.mark.parametrize(("has_cents", "cents"), [(True, 99), (False, None)])
def test_a_refund_is_both_refunded_and_released(sandbox, client, has_cents, cents):
    sandbox.readings = Readings(usage_has_cents=has_cents)
    sandbox.fail_next("queue")
    usage = data(client.get(new_job(client)))["job"]["usage_summary"]
    assert usage["refunded_credits"] == usage["released_credits"] == usage["reserved_credits"] > 0
    assert usage.get("refunded_usd_cents") == usage.get("released_usd_cents") == cents


def test_a_forgotten_job_is_still_charged_for_and_its_key_may_outlast_it(sandbox, client, clock):
    sandbox.readings = Readings(key_lifetime=10)
    job_id = data(submit(client, "k"))["job"]["id"]

    sandbox.forget_job(job_id)

    assert refusal(client.get(f"/v1/jobs/{job_id}")) == (404, "not_found")
    assert pages(client) == [""]
    assert data(submit(client, "k"))["job"]["id"] == job_id
    clock.elapsed += 10
    submit(client, "k")
    assert sandbox.charges == 2


def pages(client, **query):
    """The keys on each page of the list."""
    page = data(client.get("/v1/jobs", params=query))
    keys = "".join(job["idempotency_key"] for job in page["jobs"])
    if "next_cursor" not in page:
        return [keys]
    return [keys, *pages(client, **query | {"starting_after": page["next_cursor"]})]


def test_the_list_is_paged_and_filtered_newest_first(sandbox, client):
    sandbox.fail_next("queue")
    for key in "abc":
        submit(client, key)
    submit(client, "d", "/v1/image-router/generate")
    assert pages(client, limit=2) == ["dc", "ba"]
    assert pages(client, limit=100) == ["dcba"]
    assert pages(client, limit=2, status="completed") == ["dc", "b"]
    assert pages(client, status="completed", type="video_generation") == ["cb"]


def test_a_new_job_does_not_shift_the_next_page(client):
    for key in "abc":
        submit(client, key)
    cursor = data(client.get("/v1/jobs?limit=1"))["next_cursor"]
    submit(client, "d")
    assert pages(client, starting_after=cursor) == ["ba"]


@pytest.mark.parametrize(
    "query", ["limit=many", "limit=0", "limit=101", "key=a", "status=done", "starting_after=job_1"]
)
def test_the_list_refuses_a_parameter_by_name(client, query):
    response = client.get(f"/v1/jobs?{query}")
    assert refusal(response) == (400, "invalid_request")
    assert response.json()["error"]["details"]["errors"][0]["path"] == query.partition("=")[0]


def test_the_list_may_lag_and_lack_usage(sandbox, client, clock):
    sandbox.readings = Readings(list_lag=5, list_has_usage=False)
    submit(client, "a")
    assert pages(client) == [""]
    clock.elapsed += 5
    [row] = data(client.get("/v1/jobs"))["jobs"]
    assert "usage_summary" not in row


@pytest.mark.parametrize("path", ["assets", "workspaces/select", "webhooks"])
def test_a_free_route_makes_no_job(sandbox, client, path):
    assert client.post(f"/v1/{path}", json={}).status_code == 200
    assert sandbox.ledger == []


def test_what_does_not_exist_is_not_found(client):
    assert refusal(client.get("/v1/jobs/job_1/status")) == (404, "not_found")
    assert refusal(client.get("/v1/nothing")) == (404, "not_found")
    assert refusal(client.post("/mcp")) == (404, "not_found")


@pytest.mark.parametrize("headers", [{}, {"x-api-key": "a", "authorization": "Bearer b"}])
def test_exactly_one_credential_is_needed(sandbox, headers):
    client = httpx.Client(transport=sandbox.transport(), headers=headers)
    response = client.post(f"https://api.sume.com{GENERATE}")
    assert refusal(response) == (401, "unauthorized")
    assert response.json()["error"]["request_id"] == response.headers["x-sume-request-id"]
