"""examples/batch.py, as a real process against the sandbox on a socket."""

import math
import os
import signal
import sys

import pytest

from sume_transport.testing import faults

from ..support import PATIENCE, ROOT, Scripts, until

BATCH = ROOT / "examples" / "batch.py"


class Batch(Scripts):
    """Runs the example on a folder of images, with any further options."""

    def __init__(self, url, journal, home):
        super().__init__(url, journal)
        self.videos = home / "videos"

    def saved(self):
        return sorted(video.name for video in self.videos.iterdir())

    def _command(self, images, options):
        return [sys.executable, BATCH, images, self.videos, "--prompt", "zoom in", *options]


@pytest.fixture
def batch(url, journal_path, tmp_path, sandbox):
    sandbox.poll_after = 0
    return Batch(url, journal_path, tmp_path)


@pytest.fixture
def photos(tmp_path):
    return tmp_path / "photos"


def fill(folder, *names):
    folder.mkdir()
    for name in names:
        (folder / name).write_bytes(os.fsencode(folder / name))


@pytest.mark.slow
def test_300_images_killed_near_job_170_and_rerun_from_the_top_cost_300(sandbox, batch, photos):
    names = [f"{number:03}.jpg" for number in range(300)]
    fill(photos, *names)
    with batch.started(photos):
        until(lambda: len(sandbox.ledger) >= 170)
    assert len(batch.saved()) < len(sandbox.ledger) < 300

    done = batch.run(photos)

    assert done.stdout.count(": saved") == 300
    uploads = [request.path for request in sandbox.requests if request.kind == "upload"]
    assert 300 <= len(uploads) <= 300 + 8  # only those that were under way are sent again
    downloads = [each.path for each in sandbox.requests if each.kind == "download"]
    results = [path for path in downloads if "/asset_" not in path]  # a reused link is checked
    assert {path.split("/")[2] for path in results} == {job.artifact_id for job in sandbox.ledger}
    assert batch.saved() == [f"{name}.mp4" for name in names]
    assert len({video.read_bytes() for video in batch.videos.iterdir()}) == 300
    assert {video.stat().st_size for video in batch.videos.iterdir()} == {sandbox.media_bytes}
    assert sandbox.charges == 300


def test_ctrl_c_stops_it_while_jobs_run_and_a_rerun_collects_them(sandbox, batch, photos):
    fill(photos, "a.jpg", "b.jpg", "c.jpg")
    sandbox.job_seconds = math.inf
    with batch.started(photos) as running:
        until(lambda: len(sandbox.ledger) == 3)
        running.send_signal(signal.SIGINT)
        assert running.wait(PATIENCE) == -signal.SIGINT

    sandbox.job_seconds = 0
    sandbox.finish()
    batch.run(photos)

    assert len(batch.saved()) == sandbox.charges == 3


def test_a_failed_job_is_reported_with_its_next_step_and_the_rest_go_on(sandbox, batch, photos):
    fill(photos, "a.jpg", "b.jpg", "c.jpg")
    sandbox.fail_next("validation")

    done = batch.run(photos, exit_code=1)

    [report] = [line for line in done.stderr.splitlines() if ".jpg: JobFailed" in line]
    assert sandbox.ledger[0].id in report
    assert "change the input" in report
    assert len(batch.saved()) == 2
    assert f"{report.partition(':')[0]}.mp4" not in batch.saved()
    assert sandbox.charges == 2


def test_a_cut_download_is_mended_at_once_and_an_empty_balance_by_a_rerun(sandbox, batch, photos):
    fill(photos, "a.jpg", "b.jpg")
    sandbox.balance_usd = 1
    sandbox.play(faults.cut_reply(), on="download")
    done = batch.run(photos, exit_code=1)
    assert "Next step, top_up" in done.stderr
    assert [video.stat().st_size for video in batch.videos.iterdir()] == [sandbox.media_bytes]

    sandbox.top_up(10)
    batch.run(photos)

    assert batch.saved() == ["a.jpg.mp4", "b.jpg.mp4"]
    assert sandbox.charges == 2


@pytest.mark.slow
def test_only_a_new_image_prompt_or_take_is_a_new_job(sandbox, batch, photos):
    fill(photos, "a.jpg")
    batch.run(photos)
    batch.run(photos.rename(photos.with_name("moved")))
    assert sandbox.charges == 1

    fill(photos)
    (photos / "a.jpg").write_bytes(b"retouched")
    batch.run(photos)
    assert sandbox.charges == 2

    batch.run(photos, "--prompt", "zoom out")
    assert sandbox.charges == 3

    batch.run(photos, "--take", "2")
    assert sandbox.charges == 4


def test_a_copy_that_is_added_gets_its_own_video_and_the_original_keeps_its(sandbox, batch, photos):
    fill(photos, "b.jpg")
    batch.run(photos)
    original = (batch.videos / "b.jpg.mp4").read_bytes()

    (photos / "a.jpg").write_bytes((photos / "b.jpg").read_bytes())
    batch.run(photos)

    a, b = ((batch.videos / name).read_bytes() for name in batch.saved())
    assert a != b == original
    assert sandbox.charges == 2


def test_the_key_stays_off_the_store_and_the_apis_url_may_end_in_v1(sandbox, url, batch, photos):
    fill(photos, "a.jpg")
    batch.environment["SUME_API_BASE_URL"] = f"{url}/v1/"

    batch.run(photos)

    keyless = [each.kind for each in sandbox.requests if sandbox.API_KEY not in str(each.headers)]
    assert keyless == ["upload"]
    assert sandbox.charges == 1


def test_odd_file_names_each_get_their_own_video(sandbox, batch, photos):
    names = ["cat.jpg", "cat.png", "LOUD.JPEG", "a b#1?%20.webp", "猫 🦊.png", "-n.jpg", "a\nb.jpg"]
    fill(photos, *names, "._cat.jpg", "Thumbs.db", "notes.txt")

    batch.run(photos)

    assert batch.saved() == sorted(f"{name}.mp4" for name in names)
    assert sandbox.charges == len(names)


@pytest.mark.parametrize(
    ("environment", "files", "complaint"),
    [
        ({"SUME_API_KEY": ""}, ["a.jpg"], "Set SUME_API_KEY"),
        ({}, None, "no JPEG, PNG or WebP file in"),
        ({}, ["notes.txt"], "no JPEG, PNG or WebP file"),
    ],
)
def test_a_wrong_setting_or_folder_is_a_line(sandbox, batch, photos, environment, files, complaint):
    batch.environment |= environment
    if files:
        fill(photos, *files)

    [line] = batch.run(photos, exit_code=1).stderr.splitlines()

    assert complaint in line
    assert not sandbox.requests
