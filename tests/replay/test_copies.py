"""Copies of one file are takes of one request, and each keeps its own from run to run."""

import json
import re

import pytest

import sume_transport
from sume_transport import replay

from ..support import job_id
from ..uploads import WAYS

pytestmark = pytest.mark.parametrize("portal", ["sync"], indirect=True)


@pytest.fixture
def run(caller, tmp_path):
    def run(*products):
        """Each product has the same photo, in a folder of its own. Gives their jobs."""
        jobs = []
        with replay("catalogue"):
            for product in products:
                photo = tmp_path / product / "photo.png"
                photo.parent.mkdir(exist_ok=True)
                photo.write_bytes(b"a stock photo")
                link = sume_transport.upload(caller.client, photo)
                jobs.append(job_id(caller.submit(json={"image_url": link})))
        return jobs

    return run


def test_each_gets_its_own_job_in_any_order_and_alone(sandbox, run):
    a, b, c = run("a", "b", "c")
    assert run("c", "a", "b") == [c, a, b]
    assert run("b") == [b]
    assert sandbox.charges == 3


@pytest.mark.parametrize("upload", WAYS)
def test_a_programs_own_uploads_are_told_apart_by_their_names(sandbox, caller, upload):
    def run(*products):
        with replay("catalogue"):
            for product in products:
                link = upload(caller, b"photo", name=f"{product}.png")
                image = caller.run(json={"image_url": link}).artifacts[0]["url"]
                caller.run(json={"image_url": image, "prompt": f"product {product}, turning"})

    run("a", "b")
    run("b", "a")
    assert sandbox.charges == 4


def test_several_takes_of_each_stay_in_their_order(sandbox, run):
    assert run("a", "a", "b", "b") == run("a", "a", "b", "b")
    assert sandbox.charges == 4


def test_a_file_that_is_moved_is_free_and_keeps_its_job_from_then_on(sandbox, run):
    a, b = run("a", "b")
    assert run("a", "moved") == [a, b]
    assert run("moved", "a") == [b, a]
    assert sandbox.charges == 2


def test_two_that_have_each_had_one_take_never_share_it(sandbox, run):
    assert run("a") == run("b")
    first, second = run("a", "b")
    assert first != second
    assert run("b", "a") == [second, first]


def test_sume_is_not_told_the_path(sandbox, run):
    run("secret-product")
    (ticket,) = [each for each in sandbox.requests if each.path.endswith("generate-upload-url")]
    assert re.fullmatch(r"[0-9a-f]+\.png", json.loads(ticket.body)["filename"])
