"""`download` leaves a file alone if it already is the job's result."""

import os

import pytest

import sume_transport
from sume_transport._transfers.download import _draft_path

from ..support import FOX, VIDEO


@pytest.fixture(params=[1024, 2**20 + 1], ids=["with a checksum", "with none"])
def job(request, sandbox, shop):
    sandbox.media_bytes = request.param
    job = sume_transport.run(shop.client, VIDEO, json=FOX)
    assert bool(job.artifacts[0]["checksum_sha256"]) == (request.param == 1024)
    return job


@pytest.fixture
def clip(shop, job, tmp_path):
    return sume_transport.download(shop.client, job, tmp_path / "clips" / "clip.mp4")


def test_the_result_is_left_alone_and_a_killed_downloads_draft_is_not(shop, job, clip):
    before = clip.stat()
    _draft_path(clip, 0).write_bytes(b"half")
    assert sume_transport.download(shop.client, job, clip) == clip
    assert (clip.stat().st_ino, clip.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)
    assert list(clip.parent.iterdir()) == [clip]
    assert shop.traffic["download"] == 1


def test_an_edit_that_keeps_the_size_and_the_time_is_noticed(shop, job, clip):
    content, before = clip.read_bytes(), clip.stat()
    clip.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    os.utime(clip, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert sume_transport.download(shop.client, job, clip).read_bytes() == content


def test_another_jobs_result_is_replaced_each_way(shop, job, clip):
    content, other = clip.read_bytes(), sume_transport.run(shop.client, VIDEO, json=FOX)
    assert sume_transport.download(shop.client, other, clip).read_bytes() != content
    assert sume_transport.download(shop.client, job, clip).read_bytes() == content


def test_a_bare_link_is_always_fetched(shop, job, clip):
    sume_transport.download(shop.client, job.artifacts[0]["url"], clip)
    assert shop.traffic["download"] == 2
