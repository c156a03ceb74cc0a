"""Eight products, two of them alike on purpose, want sixteen jobs."""

import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from ..support import PATIENCE, Scripts, slow, until

SCRIPT = Path(__file__).with_name("pipeline.py")
REQUESTS_OF_A_RUN = 8 * 9  # at least


class Pipeline:
    def __init__(self, sandbox, environment, folder):
        self.folder = folder
        self._sandbox = sandbox
        self._environment = environment
        folder.mkdir()
        for n in range(8):
            (folder / f"{n}.png").write_bytes(b"photo %d" % max(n, 1))

    def run(self, how, prompt="push in", killed_after=None):
        """`killed_after` is a number of requests. The kill takes its pool's workers too."""
        command = [sys.executable, SCRIPT, self.folder, how, prompt]
        requests = self._sandbox.requests
        last = len(requests) + (killed_after or 0)
        with subprocess.Popen(command, env=self._environment, start_new_session=True) as script:
            try:
                if killed_after:
                    until(lambda: len(requests) >= last)
                else:
                    assert script.wait(PATIENCE * 2) == 0
            finally:
                if script.poll() is None:
                    os.killpg(script.pid, signal.SIGKILL)

    def results(self):
        files = [*self.folder.glob("*.still"), *self.folder.glob("*.mp4")]
        return sorted(file.read_bytes() for file in files)


@pytest.fixture(params=["sqlite", "redis", "postgres"])
def pipeline(request, sandbox, url, journal_path, tmp_path):
    server = request.param != "sqlite" and request.getfixturevalue(f"empty_{request.param}")
    environment = Scripts(url, server.url if server else journal_path).environment
    sandbox.job_seconds = 0.03
    return Pipeline(sandbox, environment | {"TMPDIR": str(tmp_path)}, tmp_path / "products")


@pytest.mark.slow
@pytest.mark.parametrize("how", ["in turn", "threads", "asyncio", "fork", "spawn"])
def test_three_kills_and_a_rerun_after_success_cost_nothing(sandbox, pipeline, how):
    chance = random.Random(how)
    for moment in sorted(chance.sample(range(3, REQUESTS_OF_A_RUN), 3)):
        pipeline.run(how, killed_after=moment)
    pipeline.run(how)
    results = pipeline.results()
    assert (sandbox.charges, len(set(results))) == (16, 16)
    pipeline.run(how)
    assert (sandbox.charges, pipeline.results()) == (16, results)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["threads", "asyncio", "fork"])
def test_products_with_one_photo_keep_their_own_images_in_any_order(sandbox, pipeline, how):
    for photo in pipeline.folder.iterdir():
        photo.write_bytes(b"a stock photo")
    for _ in range(3):
        pipeline.run(how, prompt="product {product}, turning")
        assert (sandbox.charges, len(set(pipeline.results()))) == (16, 16)


@pytest.mark.parametrize("pipeline", ["sqlite", slow("redis"), slow("postgres")], indirect=True)
def test_only_what_has_changed_is_bought_again(sandbox, pipeline):
    pipeline.run("forkserver")
    pipeline.run("in turn", prompt="pull out")
    assert [job.path for job in sandbox.ledger[16:]] == ["/v1/video-router/generate"] * 8
    (pipeline.folder / "5.png").write_bytes(b"retaken")
    pipeline.run("threads", prompt="pull out")
    assert sandbox.charges == 16 + 8 + 2
