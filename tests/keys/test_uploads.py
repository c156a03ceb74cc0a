"""An upload is known by its content, whatever its link."""

import json
import math

import pytest

from sume_transport import JobFailed, replay
from sume_transport.testing import faults

from ..support import VIDEO, Scripts, http, job_id, lose_a_submit, sync_only, until
from ..uploads import FACTS, WAYS, by_ticket, directly


def body(link):
    return {"prompt": f"Like {link}.", "input_references": [{"image_url": {"url": link}}]}


@pytest.mark.parametrize("upload", WAYS)
def test_the_same_bytes_are_the_same_request_and_a_name_and_size_are_not(sandbox, caller, upload):
    lose_a_submit(sandbox, caller, json=body(upload(caller, b"photo")))
    assert job_id(caller.submit(json=body(upload(caller, b"other")))) == sandbox.ledger[1].id
    assert job_id(caller.submit(json=body(by_ticket(caller, b"photo")))) == sandbox.ledger[0].id
    assert sandbox.charges == 2


@pytest.mark.parametrize("encoding", ["json", "data"])
@pytest.mark.parametrize(
    "text",
    [
        "{0}",
        "Like {0}, then {1}: slowly",
        "Like {0}... or {1}?",
        "{0},{1}",
        "{0}|{1}\nslowly",
        '["{0}", "{1}"]',
        "\u201c{0}\u201d and \u53c2\u8003{1}\u3002",
        "`{0}` and **![photo]({1})**",
        "{0}'s colours & {1}&more",
    ],
)
@sync_only
def test_a_link_is_known_whatever_is_written_around_it(sandbox, caller, encoding, text):
    for first in (b"photo", b"photo", b"other"):
        prompt = text.format(by_ticket(caller, first), by_ticket(caller, b"style"))
        with replay("catalogue"):
            caller.post(VIDEO, **{encoding: {"prompt": prompt}})
        assert sandbox.charges == (1 if first == b"photo" else 2)


@pytest.mark.parametrize("ending", ["/caf\u00e9 (1),2.png", "?token=a+b&v=1"])
def test_so_is_a_link_of_an_unusual_shape(sandbox, caller, ending):
    for number, content in enumerate((b"photo", b"photo", b"other")):
        link = f"https://media.sume.com/assets/asset_{number}{ending}"
        sandbox.play(faults.reply(200, {"data": {"public_url": link}}), on="upload")
        assert directly(caller, content) == link
        with replay("catalogue"):
            caller.submit(json=body(link))
    assert sandbox.charges == 2


def test_text_that_only_looks_like_a_link_is_sent_as_it_is(sandbox, caller):
    prompt = 'Show "https%3A%2F%2Fa.test=https://a.test", "https%3A%2F%2F%FF" and "http://."'
    assert job_id(caller.submit(json={"prompt": prompt, "image_url": by_ticket(caller, b"photo")}))
    assert json.loads(sandbox.submits[0].body)["prompt"] == prompt


def test_the_last_upload_that_succeeded_counts(sandbox, caller):
    ticket = caller.post("/v1/files/generate-upload-url", json=FACTS).json()["data"]
    for content in (b"first", b"photo", b"too long to be accepted"):
        headers = ticket["upload_headers"]
        caller.request("PUT", ticket["upload_url"], content=content, headers=headers)
    lose_a_submit(sandbox, caller, json=body(ticket["public_url"]))
    caller.submit(json=body(by_ticket(caller, b"photo")))
    assert sandbox.charges == 1


def test_an_operation_takes_a_new_link_to_the_same_bytes_for_no_change(sandbox, caller):
    def order(content):
        return caller.submit(json=body(by_ticket(caller, content)), operation="order-42")

    assert job_id(order(b"photo")) == job_id(order(b"photo"))
    assert order(b"other").status_code == 409


def test_a_refunded_failure_is_tried_again_with_a_new_link(sandbox, caller):
    sandbox.fail_next("validation")
    with replay("catalogue"), pytest.raises(JobFailed):
        caller.run(json=body(by_ticket(caller, b"photo")))
    with replay("catalogue"):
        assert caller.run(json=body(by_ticket(caller, b"photo"))).id == sandbox.ledger[1].id


def downloads(sandbox):
    return [request for request in sandbox.requests if request.kind == "download"]


def test_replay_fetches_an_upload_that_it_did_not_see_once_and_with_no_key(sandbox, caller):
    with http.Client(verify=False) as storage:
        caller.submit(json=body(by_ticket(caller, b"photo", storage)))
        for _ in range(2):
            with replay("catalogue"):
                link = by_ticket(caller, b"photo", storage)
                caller.submit(json=body(link))
                caller.submit(json=body(link))
    assert sandbox.charges == 1 + 2
    assert ["authorization" in request.headers for request in downloads(sandbox)] == [False] * 2


def test_replay_fetches_no_link_that_sume_did_not_issue(sandbox, caller, url):
    with replay("catalogue"):
        caller.submit(json=body(f"{url}/assets/asset_{'0' * 32}/source.png"))
    assert downloads(sandbox) == []


def test_one_warning_says_that_a_rerun_will_pay_if_the_fetch_fails(sandbox, caller, caplog):
    sandbox.play(*[faults.reply(503)] * 2, on="download")
    with http.Client(verify=False) as storage, replay("catalogue"):
        for _ in range(2):
            assert job_id(caller.submit(json=body(by_ticket(caller, b"photo", storage))))
    assert caplog.text.count("a rerun will pay again") == 1


SKIPS_WHAT_IS_DONE = f"""
from pathlib import Path
sume_transport.enable(client, resume=True)
for photo in sorted(Path(sys.argv[1]).glob("*.png")):
    video, stored = photo.with_suffix(".mp4"), photo.with_suffix(".link")
    if video.exists():
        continue
    if sys.argv[2] == "uploads again" or not stored.exists():
        ticket = client.post("/v1/files/generate-upload-url", json={FACTS}).json()["data"]
        headers = ticket["upload_headers"]
        client.put(ticket["upload_url"], content=photo.read_bytes(), headers=headers)
        stored.write_text(ticket["public_url"])
    job = client.post(VIDEO, json=dict(image_url=stored.read_text())).json()["data"]
    while not client.get(job["status_url"]).json()["data"]["terminal"]:
        time.sleep(0.01)
    video.write_text(client.get(job["result_url"]).text)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("journal", "rerun", "photo", "charges"),
    [
        ("sqlite", "uploads again", b"two..", 3),
        ("redis", "has the link", b"two..", 3),
        ("sqlite", "uploads again", b"other", 4),
    ],
)
def test_a_script_that_skips_its_finished_products_needs_only_resume(
    request, sandbox, url, tmp_path, journal, rerun, photo, charges
):
    def polls_of(number):
        job = sandbox.ledger[number].id if number < len(sandbox.ledger) else "none yet"
        return sum(job in each.path for each in sandbox.requests)

    redis = journal == "redis" and request.getfixturevalue("empty_redis")
    scripts = Scripts(url, redis.url if redis else tmp_path / "journal")
    for name, content in {"1": b"one..", "2": b"two..", "3": b"three"}.items():
        (tmp_path / f"{name}.png").write_bytes(content)
    sandbox.job_seconds = math.inf
    with scripts.started(SKIPS_WHAT_IS_DONE, tmp_path, "uploads again"):
        until(lambda: polls_of(0) > 2)
        sandbox.finish(sandbox.ledger[0].id)
        until(lambda: polls_of(1))
    (tmp_path / "2.png").write_bytes(photo)
    sandbox.job_seconds = 0
    sandbox.finish()
    scripts.run(SKIPS_WHAT_IS_DONE, tmp_path, rerun)
    assert (sandbox.charges, {job.path for job in sandbox.ledger}) == (charges, {VIDEO})
