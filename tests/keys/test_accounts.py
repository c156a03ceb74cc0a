"""Two accounts use one name on one journal. Each keeps its own job."""

import math
from contextlib import suppress
from functools import partial

import pytest

from sume_transport import SumeError, jobs, operation, redo, replay, step
from sume_transport.testing import Sandbox, faults

from ..support import http, job_id, lose_a_submit, readings, skip

ANN, BOB = Sandbox.API_KEY, Sandbox.OTHER_API_KEY
NAMES = {
    "operation": partial(operation, "film"),
    "step": partial(step, "film"),
    "take": partial(replay, "film"),
}
DAY = 86400


@pytest.fixture(params=NAMES)
def name(request):
    return NAMES[request.param]


@pytest.fixture
def portal():
    """Whose job it is does not depend on whether the client is async."""


def using(api_key):
    return {"headers": {"authorization": f"Bearer {api_key}"}}


@pytest.fixture
def make(caller, name):
    def make(api_key):
        with name():
            return caller.run(**using(api_key)).id

    return make


@readings(key_lifetime=(math.inf, DAY))
def test_each_account_keeps_its_job(sandbox, make):
    anns, bobs = make(ANN), make(BOB)
    for _ in range(2):
        skip(2 * DAY)
        assert [make(key) for key in (ANN, BOB, BOB, ANN)] == [anns, bobs, bobs, anns]
    assert {entry.job_id for entry in jobs("film")} == {anns, bobs}
    assert sandbox.charges == 2


@readings(key_lifetime=(DAY,))
def test_a_rotated_key_finds_its_own_accounts_job(sandbox, make):
    sandbox.accounts["bobs-new-key"] = sandbox.accounts[BOB]
    anns, bobs = make(ANN), make(BOB)
    skip(2 * DAY)
    keys = ("bobs-new-key", "anns-new-key", BOB, ANN)
    assert [make(key) for key in keys] == [bobs, anns, bobs, anns]
    assert sandbox.charges == 2


@readings(key_lifetime=(DAY,))
def test_an_account_that_lost_its_reply_keeps_its_job_too(sandbox, caller, make, name):
    with name():
        lose_a_submit(sandbox, caller, **using(ANN))
    anns, bobs = sandbox.ledger[0].id, make(BOB)
    skip(2 * DAY)
    assert [make(ANN), make(BOB)] == [anns, bobs]
    assert sandbox.charges == 2


@readings(key_lifetime=(DAY,))
def test_an_account_that_is_refused_does_not_cost_the_other_its_job(sandbox, caller, make, name):
    anns = make(ANN)
    sandbox.play(faults.error("invalid_request"))
    with name():
        assert job_id(caller.submit(**using(BOB))) is None
    skip(2 * DAY)
    assert make(ANN) == anns
    assert sandbox.charges == 1


@pytest.mark.parametrize("finisher", [None, BOB, "bobs-new-key"])
def test_a_lost_job_comes_back_after_another_account_has_replaced_the_key(
    sandbox, caller, make, name, finisher
):
    sandbox.accounts["bobs-new-key"] = sandbox.accounts[BOB]
    with name():
        lose_a_submit(sandbox, caller, **using(ANN))
    sandbox.balance_usd = 0
    with name():
        assert caller.submit(**using(BOB)).status_code == 402
    sandbox.top_up(10)
    sandbox.play(faults.ok())  # the 402 that Sume remembers. The spare key's reply is lost
    with name():
        lose_a_submit(sandbox, caller, **using(BOB))
    if finisher:
        make(finisher)

    assert [make(ANN), make(BOB)] == [job.id for job in sandbox.ledger]
    assert sandbox.charges == 2


@pytest.mark.parametrize("name", ["operation"], indirect=True)
@pytest.mark.parametrize("spare", [faults.ok, faults.drop_reply])
def test_with_no_job_to_show_whose_key_it_is_nothing_is_sent(sandbox, caller, name, spare):
    def image(api_key):
        with name():
            return caller.submit("/v1/images", max_attempts=1, **using(api_key))

    sandbox.inline_images = True
    with name():
        lose_a_submit(sandbox, caller, "/v1/images", **using(ANN))
    sandbox.balance_usd = 0
    assert image(BOB).status_code == 402
    sandbox.top_up(10)
    sandbox.play(faults.ok(), spare())
    with suppress(http.TransportError):
        image(BOB)

    with pytest.raises(SumeError, match="sent with several API keys"):
        image(ANN)
    assert (image(BOB).status_code, sandbox.charges) == (200, 2)
    redo("film")
    assert (image(ANN).status_code, sandbox.charges) == (200, 3)
