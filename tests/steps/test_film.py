"""A film of twelve scenes wants sixty jobs, and each scene wants to keep its own five."""

import json
import os
import random
import signal
import subprocess
import sys

import pytest

from sume_transport import replay

from ..support import PATIENCE, Scripts, until
from . import film, page
from .film import JOBS_IN_A_SCENE, screenplay

JOBS = 12 * JOBS_IN_A_SCENE


def every_job(made):
    return [
        job for its in made.values() for job in (*its["keyframes"], its["video"], its["captions"])
    ]


# In this process


@pytest.fixture
def make(caller):
    def make(scenes, how="in turn", **options):
        with replay("film"):
            return film.make(scenes, how, client=caller.client, **options)

    return make


def test_another_pick_buys_only_its_video_and_captions_and_the_first_is_kept(sandbox, make):
    scenes = screenplay(2)
    first = make(scenes)
    second = make([scenes[0], scenes[1] | {"pick": 2}])
    assert (second["s01"], second["s02"]["keyframes"]) == (first["s01"], first["s02"]["keyframes"])
    assert [job.path for job in sandbox.ledger[10:]] == [film.VIDEO, film.CAPTIONS]
    assert make(scenes) == first
    assert sandbox.charges == 12


def test_steps_that_are_added_to_a_half_made_film_buy_only_the_rest(sandbox, make):
    scenes = screenplay(6)
    before = make(scenes[:3], steps=False)
    after = make(scenes)
    assert before.items() <= after.items()
    assert make(scenes[::-1], "threads") == after
    assert sandbox.charges == len(set(every_job(after))) == 30


def test_so_do_steps_that_are_added_on_threads_where_no_two_scenes_share_a_request(sandbox, make):
    scenes = [scene | {"place": scene["id"]} for scene in screenplay(4)]
    assert make(scenes, "threads", steps=False) == make(scenes[::-1], "threads")
    assert sandbox.charges == 20


# As a program


class Studio:
    def __init__(self, sandbox, environment, folder):
        self._sandbox = sandbox
        self._environment = environment
        self._file = folder / "scenes.json"

    def make(self, scenes, how, *options):
        with self._start(scenes, how, *options) as script:
            try:
                printed, _ = script.communicate(timeout=PATIENCE * 4)
            finally:
                if script.poll() is None:
                    os.killpg(script.pid, signal.SIGKILL)
        assert script.returncode == 0
        return json.loads(printed)

    def kill(self, scenes, how, *, at_job):
        """`kill -9` to the program and its workers, once the ledger has so many jobs."""
        with self._start(scenes, how) as script:
            try:
                until(lambda: len(self._sandbox.ledger) >= at_job)
            finally:
                os.killpg(script.pid, signal.SIGKILL)
        assert script.returncode == -signal.SIGKILL

    def _start(self, scenes, how, *options):
        self._file.write_text(json.dumps(scenes))
        command = [sys.executable, film.__file__, self._file, "--how", how, *options]
        return subprocess.Popen(
            command, env=self._environment, stdout=subprocess.PIPE, start_new_session=True
        )


@pytest.fixture
def studio(request, store, sandbox, url, journal_path, tmp_path):
    journal = journal_path if store == "sqlite" else request.getfixturevalue(f"empty_{store}").url
    sandbox.job_seconds, sandbox.poll_after, sandbox.latency = 0.02, 0, 0.01
    environment = Scripts(url, journal).environment | {"TMPDIR": str(tmp_path)}
    return Studio(sandbox, environment, tmp_path)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "store"),
    [
        ("threads", "sqlite"),
        slow("asyncio", "redis"),
        slow("spawn", "postgres"),
        slow("fork", "redis"),
    ],
)
def test_a_film_that_is_killed_at_random_gives_each_scene_the_same_jobs(
    sandbox, studio, how, store
):
    scenes, chance = screenplay(), random.Random(how + store)
    for moment in sorted(chance.sample(range(1, JOBS - 10), 2)):
        studio.kill(scenes, how, at_job=moment)
    made = studio.make(scenes, how)
    assert sandbox.charges == len(set(every_job(made))) == JOBS

    chance.shuffle(scenes)
    assert studio.make(scenes, how) == made
    assert sandbox.charges == JOBS


@pytest.mark.parametrize(
    ("how", "store"),
    [slow("threads", "postgres"), slow("asyncio", "sqlite"), slow("forkserver", "redis")],
)
def test_a_week_of_edits_buys_only_what_is_new(sandbox, studio, how, store):
    scenes = screenplay()
    without_steps = studio.make(scenes, "in turn", "--no-steps")
    made = studio.make(scenes, "in turn")
    assert (made, sandbox.charges) == (without_steps, JOBS)

    scenes[2]["place"] = "a harbour at dusk"
    reworded = studio.make(scenes, how)
    assert [scene for scene in made if made[scene] != reworded[scene]] == ["s03"]
    assert sandbox.charges == JOBS + JOBS_IN_A_SCENE

    # It is set where three others are, so without steps it would get the first one's keyframes.
    prologue = scenes[0] | {"id": "s00"}
    longer = studio.make([prologue, *reversed(scenes)], how)
    assert reworded.items() <= longer.items()
    assert len(set(every_job(longer))) == JOBS + JOBS_IN_A_SCENE
    assert sandbox.charges == JOBS + 2 * JOBS_IN_A_SCENE


def test_the_film_in_the_docs_is_free_to_run_again(sandbox, scripts, tmp_path, monkeypatch):
    page.write_files(tmp_path)
    monkeypatch.chdir(tmp_path)
    sandbox.poll_after, videos = 0, []
    for _ in range(2):
        assert scripts.python("film.py").stderr == ""
        videos.append([(tmp_path / f"{scene}.mp4").read_bytes() for scene in ("s01", "s02")])
    assert videos[0] == videos[1] != videos[1][::-1]
    assert sandbox.charges == 8
