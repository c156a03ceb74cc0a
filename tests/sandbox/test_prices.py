"""What the sandbox says that a job will cost, and what it then charges."""

from decimal import Decimal

import httpx
import pytest

from .plain import data, refusal, submit

ESTIMATE = "/v1/open/estimate"


def by_the_second(fields):
    return fields["duration"] * (0.157 if fields.get("resolution") == "720p" else 0.235)


@pytest.fixture
def stranger(sandbox):
    """A client with no API key."""
    return httpx.Client(transport=sandbox.transport(), base_url="https://api.sume.com")


@pytest.mark.parametrize(
    ("model", "estimate", "hold"),
    [("clip", "0.7850", "0.79"), ("image", "0.0700", "0.07"), ("any other", "0.9900", "0.99")],
)
def test_the_hold_is_the_estimate_rounded_up(sandbox, client, stranger, model, estimate, hold):
    sandbox.prices, sandbox.balance_usd = {"clip": by_the_second, "image": 0.07}, 1
    fields = {"duration": 5, "resolution": "720p"}

    assert data(stranger.post(ESTIMATE, json={"model": model, "input": fields}))["usd"] == estimate
    assert sandbox.ledger == []

    accepted = data(submit(client, model=model, **fields))
    usage = data(client.get(accepted["status_url"]))["job"]["usage_summary"]
    assert (accepted["usage"]["usd"], usage["captured_usd_cents"]) == (hold, int(hold[2:]))
    assert sandbox.spent_usd == Decimal(hold)
    assert data(client.get("/v1/open/balance"))["balance"] == float(1 - Decimal(hold))


def test_a_flat_estimate_overlooks_the_resolution(sandbox, stranger):
    sandbox.prices["clip"] = by_the_second
    flat = {"model": "clip", "duration": 5, "resolution": "720p"}
    assert data(stranger.post(ESTIMATE, json=flat))["usd"] == "1.1750"


def test_a_model_with_no_estimate_still_runs_and_costs(sandbox, client):
    sandbox.prices["new/model"] = 2
    sandbox.unpriceable.add("new/model")

    assert refusal(client.post(ESTIMATE, json={"model": "new/model"})) == (404, "model_not_found")
    assert refusal(client.post(ESTIMATE, json={})) == (400, "invalid_request")
    assert data(submit(client, path="/v1/models/new/model/runs"))["usage"]["usd"] == "2.00"


def test_a_402_and_a_refund_go_by_the_models_own_price(sandbox, client):
    sandbox.prices, sandbox.balance_usd = {"dear": 2.5, "cheap": 0.1}, 0.1
    sandbox.fail_next("queue")

    assert submit(client, model="dear").json()["error"]["details"]["required_usd"] == "2.50"
    assert submit(client, model="cheap").status_code == 202
    assert (sandbox.charges, sandbox.balance_usd) == (0, 0.1)


def test_the_catalog_is_public_and_the_routers_and_the_balance_are_not(sandbox, client, stranger):
    def ids(response):
        return [model["id"] for model in data(response)["models"]]

    sandbox.prices, sandbox.unpriceable = {"clip": by_the_second}, {"sandbox-video"}

    assert ids(stranger.get("/v1/open/catalog")) == ["sandbox-image", "clip"]
    assert ids(client.get("/v1/video-router/models")) == ["clip"]
    assert ids(client.get("/v1/image-router/models")) == ["sandbox-image"]
    assert data(stranger.get("/v1/open/catalog/a%2Fimage"))["pricing"]["from_usd"] == "0.9900"
    assert data(client.get("/v1/video-router/models/clip"))["kind"] == "video"
    assert data(client.get("/v1/open/balance"))["balance"] > 1000
    for path in ("/v1/video-router/models", "/v1/open/balance", ESTIMATE):
        assert refusal(stranger.get(path)) == (401, "unauthorized")
