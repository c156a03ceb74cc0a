"""A rerun's `upload` returns the link that its file already has, if that is safe."""

import pytest
import requests

import sume_transport
from sume_transport import JobFailed, SumeError, replay
from sume_transport.testing import Sandbox, faults

from ..support import AUTH, BOTH, http, readings
from .conftest import IMAGE, PNG


@pytest.fixture
def mug(shop):
    """A photo that an earlier run has made its product from."""
    photo = shop.photo("mug")
    shop.run(photo)
    return photo


@readings(serves_ranges=BOTH, status_has_job=BOTH)
def test_a_rerun_moves_no_media(sandbox, shop, mug):
    [video] = shop.run(mug)
    assert shop.traffic == {"job": 2, "check": 1}
    assert (video.id, sandbox.charges) == (sandbox.ledger[1].id, 2)


def test_so_does_one_on_a_session_over_a_socket(sandbox, skipping, url):
    with sume_transport.enable(requests.Session(), base_url=url) as session:
        session.headers.update(AUTH)
        for prompt in ("a beach", "a beach", "a hill"):
            with replay("shop"):
                link = sume_transport.upload(session, PNG + b"mug")
                sume_transport.run(session, url + IMAGE, json={"prompt": prompt, "image_url": link})
    assert (len(sandbox.uploads), sandbox.charges) == (1, 2)


def test_the_journal_holds_no_link(sandbox, shop, mug, journal_path):
    shop.run(mug)
    stored = b"".join(file.read_bytes() for file in journal_path.parent.glob("journal.sqlite3*"))
    assert b"reused_as" in stored
    assert sandbox.uploads[0].url.split("/")[-2].encode() not in stored


def test_outside_a_replay_every_upload_is_sent(sandbox, shop, mug):
    assert shop.upload(mug) != sandbox.uploads[0].url


def test_a_changed_photo_of_the_same_size_is_sent_and_bought(sandbox, shop, mug):
    shop.run(shop.photo("mug", "jug"))
    assert (len(sandbox.uploads), sandbox.charges) == (2, 4)


def test_the_same_bytes_as_another_type_are_sent(sandbox, shop):
    with replay("shop"):
        shop.image(shop.upload(b"1234", content_type="image/png"))
        shop.upload(b"1234", content_type="image/webp")
    assert [each.content_type for each in sandbox.uploads] == ["image/png", "image/webp"]


def test_copies_of_one_photo_keep_their_own_links_and_takes(sandbox, shop):
    red, blue = shop.photo("red", "mug"), shop.photo("blue", "mug")
    first = [job.id for job in shop.run(red, blue)]
    assert [job.id for job in shop.run(blue, red)] == first[::-1]
    assert len(sandbox.uploads) == 2
    green, *_ = shop.run(shop.photo("green", "mug"), red, blue)
    assert green.id not in first
    assert sandbox.charges == 6


def test_another_account_gets_a_link_of_its_own(sandbox, shop, mug):
    other = shop.connect({"x-api-key": Sandbox.OTHER_API_KEY})
    with replay("shop"):
        assert shop.upload(mug) == sandbox.uploads[0].url
        assert sume_transport.upload(other, mug) == sandbox.uploads[1].url


@pytest.mark.parametrize(
    "mishap",
    [
        lambda sandbox: sandbox.expire_uploads(),
        lambda sandbox: sandbox.forget_job(sandbox.ledger[0].id),
        lambda sandbox: sandbox.play(faults.reply(503), on="job"),
        lambda sandbox: sandbox.play(faults.drop_request(), on="download"),
        lambda sandbox: sandbox.play(faults.reply(200, "<html>Sign in"), on="download"),
    ],
    ids=["expired", "job gone", "job unreadable", "link unreachable", "a filter's page"],
)
def test_in_any_doubt_the_file_is_sent(sandbox, shop, mug, mishap):
    mishap(sandbox)
    with replay("shop"):
        link = shop.upload(mug)
        assert shop.image(link, "on a hill").status == "completed"
    assert link == sandbox.uploads[1].url


def test_expired_links_cost_a_rerun_nothing(sandbox, shop, mug):
    sandbox.expire_uploads()
    shop.run(mug)
    assert len(sandbox.ledger) == 2


def test_a_new_job_is_bought_with_a_link_that_still_serves(sandbox, shop, mug):
    sandbox.requests.clear()
    with replay("shop"):
        shop.image(shop.upload(mug), "on a hill")
    assert sandbox.ledger[2].input["image_url"] == sandbox.uploads[0].url
    assert (shop.traffic["check"], shop.traffic["upload"]) == (2, 0)


def test_no_job_is_bought_with_a_link_that_has_expired_since(sandbox, shop, mug):
    with replay("shop"):
        link = shop.upload(mug)
        sandbox.expire_uploads()
        assert shop.image(link).replayed
        with pytest.raises(SumeError, match="no longer serves its file") as raised:
            shop.image(link, "on a hill")
        assert len(sandbox.ledger) == 2
        assert "asset_" not in str(raised.value)
        shop.image(shop.upload(mug), "on a hill")
    assert len(sandbox.ledger) == sandbox.charges == 3
    assert sume_transport.pending() == []


def test_nor_if_it_expires_while_the_submit_waits_for_room(sandbox, shop, mug, monkeypatch):
    begin = sandbox.begin

    def expire_after_a_submit(method, *rest, **options):
        exchange = begin(method, *rest, **options)
        if exchange.request.kind == "submit":
            sandbox.expire_uploads()
        return exchange

    monkeypatch.setattr(sandbox, "begin", expire_after_a_submit)
    sandbox.play(faults.error("queue_full", retry_after=30))
    with replay("shop"), pytest.raises(SumeError, match="no longer serves its file"):
        shop.image(shop.upload(mug), "on a hill")
    assert len(sandbox.ledger) == 2


def test_nor_by_another_process_outside_the_replay(sandbox, url, scripts):
    with sume_transport.enable(http.Client(base_url=url, headers=AUTH), base_url=url) as client:
        for _ in range(2):
            with replay("shop"):
                link = sume_transport.upload(client, PNG + b"mug")
                client.post(IMAGE, json={"image_url": link, "mode": "sync"})
    sandbox.expire_uploads()
    code = "client.post(VIDEO, json={'image_url': sys.argv[1]})"
    assert "no longer serves its file" in scripts.run(code, link, exit_code=1).stderr
    assert len(sandbox.ledger) == 1


def test_a_check_outlasts_transient_trouble_and_never_guesses(sandbox, shop, mug):
    with replay("shop"):
        link = shop.upload(mug)
        sandbox.play(*[faults.reply(503)] * 7, on="download")
        with pytest.raises(SumeError, match="could not be reached"):
            shop.image(link, "on a hill")
        assert len(sandbox.ledger) == 2
        shop.image(link, "on a hill")
    assert sandbox.charges == 3


def test_a_failure_that_may_be_the_links_fault_gets_a_new_upload(sandbox, shop):
    photo = shop.photo("mug")
    sandbox.fail_next("validation", public_reason="input_media_unreachable")
    with replay("shop"):
        link = shop.upload(photo)
        with pytest.raises(JobFailed):
            shop.image(link, "on a hill")
        shop.image(link, "on a beach")
    for _ in range(2):
        with replay("shop"):
            link = shop.upload(photo)
            shop.image(link, "on a hill")
            shop.image(link, "on a beach")
    assert link == sandbox.uploads[1].url == sandbox.ledger[2].input["image_url"]
    assert (len(sandbox.uploads), sandbox.charges) == (2, 2)
