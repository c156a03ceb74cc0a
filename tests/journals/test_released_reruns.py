"""After the upgrade, the programs of released/stories.py run again, and buy nothing twice."""

import math
from contextlib import ExitStack

import pytest

import sume_transport
from sume_transport.journals import _owners
from sume_transport.testing import Sandbox
from tests.support import VIDEO, job_id

from . import released

# The journal never heard of these jobs, so only their keys can bring them back.
UNANSWERED = ("sending", "unanswered", "named and unanswered")
RUNNING = ("waiting", "abandoned", "caller's key", "caller's UUID", "replaced key", *UNANSWERED)

every_version = pytest.mark.parametrize("version", released.COMMITS)
only_0_2 = pytest.mark.parametrize("version", ["0.2.0"])
pytestmark = pytest.mark.parametrize("store", ["sqlite", "redis", "own"])


class Upgraded:
    """An old journal, and a Sume that has its jobs but has forgotten every key that it answered."""

    def __init__(self, store, version, folder, redis_server):
        self.sandbox = sandbox = Sandbox(job_seconds=math.inf)
        self.jobs, renamed = {}, {}
        with sandbox.client() as sume:
            for old_id, key, body in released.load(store, version)["jobs"]:
                prompt = body["prompt"]
                headers = {"idempotency-key": key} if prompt in UNANSWERED else {}
                sume.post(VIDEO, json=body, headers=headers).raise_for_status()
                renamed[old_id] = sandbox.ledger[-1].id
                self.jobs.setdefault(prompt, []).append(renamed[old_id])
                if prompt not in RUNNING:
                    sandbox.finish(renamed[old_id])
        self.dump = released.load(store, version, renamed)
        place = released.restore(self.dump, folder, redis_server)
        self.client = sume_transport.enable(sandbox.client(), journal=place, resume=True)
        self._charges_before = sandbox.charges

    @property
    def bought(self):
        return self.sandbox.charges - self._charges_before

    def submit(self, prompt, *names, key=None, settings=(), **fields):
        with ExitStack() as blocks:
            for name in names:
                blocks.enter_context(sume_transport.operation(name))
            reply = self.client.post(
                VIDEO,
                json={"prompt": prompt, **fields},
                headers={"idempotency-key": key} if key else {},
                extensions={"sume": dict(settings)},
            )
        return job_id(reply)


@pytest.fixture
def old(request, store, version, tmp_path, monkeypatch):
    monkeypatch.setattr(_owners, "RESTART_SECONDS", 0)
    server = request.getfixturevalue("empty_redis") if store == "redis" else None
    upgraded = Upgraded(store, version, tmp_path, server)
    with upgraded.client:
        yield upgraded


@every_version
def test_open_keys_bring_their_jobs_back(old):
    for story in ("sending", "unanswered", "waiting", "abandoned"):
        assert [old.submit(story)] == old.jobs[story]
    assert old.bought == 0


@every_version
def test_names_bring_their_jobs_back(old):
    for _ in range(2):
        for story in ("closed", "named and unanswered"):
            assert [old.submit(story, story)] == old.jobs[story]
        assert [old.submit("nested", "shoot", "nested")] == old.jobs["nested"]
        assert [old.submit("flat", "shoot/flat")] == old.jobs["flat"]
    assert old.bought == 0


@every_version
def test_a_name_that_had_no_job_buys_one(old):
    for story in ("refused", "unused"):
        assert old.submit(story, story) == old.submit(story, story)
    assert old.bought == 2


@every_version
def test_callers_keys_bring_their_jobs_back(old):
    for _, key, body in old.dump["jobs"]:
        if body["prompt"].startswith("caller's"):
            assert [old.submit(body["prompt"], key=key)] == old.jobs[body["prompt"]]
    assert old.bought == 0


@only_0_2
def test_a_replaced_key_brings_its_job_back(old):
    for _ in range(2):
        job = old.submit("replaced key", key="order-8", settings={"caller_keys": "replace"})
        assert [job] == old.jobs["replaced key"]
    assert old.bought == 0


@only_0_2
def test_a_replay_gets_its_takes_and_each_copy_of_a_photo_its_own(old, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    photos = {}
    with sume_transport.replay("catalogue"):
        assert [old.submit("take"), old.submit("take")] == old.jobs["take"]
        for name in ("copy.png", "front.png"):  # the other way around
            (tmp_path / name).write_bytes(released.PHOTO)
            link = sume_transport.upload(old.client, name)
            photos[name] = old.submit("photo", image_url=link)
    assert [photos["front.png"], photos["copy.png"]] == old.jobs["photo"]
    assert old.bought == 0


@only_0_2
def test_a_link_from_before_the_upgrade_is_known_by_its_content(old):
    with sume_transport.replay("catalogue"):
        jobs = [old.submit("photo", image_url=link) for link in old.dump["links"].values()]
    assert jobs == old.jobs["photo"]
    assert old.bought == 0
