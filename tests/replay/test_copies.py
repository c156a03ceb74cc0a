"""Copies of one file are takes of one request, and each keeps its own from run to run."""

import json
import random
import re
import tempfile
from pathlib import Path

import pytest

import sume_transport
from sume_transport import JobFailed, WaitTimeout, replay
from sume_transport import _process as process

from ..support import job_id, lose_a_submit, readings
from ..uploads import WAYS, by_ticket
from .days import pass_days


@pytest.fixture
def portal():
    """Blocking clients only."""


@pytest.fixture
def photo(tmp_path):
    def photo(product):
        """Each product has the same photo. A product's name may begin with a folder."""
        path = tmp_path / "photos" / f"{product}.png"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(b"a stock photo")
        return path

    return photo


@pytest.fixture
def move(photo):
    return lambda product, to: photo(product).replace(photo(to))


@pytest.fixture
def body_for(caller, photo):
    return lambda product: {"image_url": sume_transport.upload(caller.client, photo(product))}


@pytest.fixture
def run(caller, body_for):
    def run(*products):
        with replay("catalogue"):
            return [job_id(caller.submit(json=body_for(product))) for product in products]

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


def test_several_takes_of_each_stay_with_it_in_any_order(sandbox, run):
    a1, a2, b1, b2 = run(*"aabb")
    assert run(*"aabb") == [a1, a2, b1, b2]
    assert run(*"bbaa") == [b1, b2, a1, a2]
    assert run(*"baba") == [b1, a1, b2, a2]
    assert run(*"bb") == [b1, b2]
    assert sandbox.charges == 4


def test_so_do_more_takes_than_are_read_at_once(run):
    jobs = run(*"ab" * 20)
    assert run(*"b" * 20) == jobs[1::2]


def test_one_that_wants_more_takes_leaves_the_others_theirs(sandbox, run):
    a, b = run(*"ab")
    assert run(*"aabb")[::2] == [a, b]
    assert sandbox.charges == 4


@readings(key_lifetime=[0])
def test_a_copy_that_is_rerun_alone_keeps_the_others_takes_alive(sandbox, run):
    a1, a2, b1, b2 = run(*"aabb")
    for days in (20, 15, 300, 300):
        pass_days(days)
        assert run(*"bb") == [b1, b2]
    assert run(*"baba") == [b1, a1, b2, a2]
    assert sandbox.charges == 4


@pytest.mark.slow
def test_a_thousand_other_requests_in_between_change_nothing(sandbox, caller, body_for, run):
    a1, b1, b2, a2 = run(*"abba")
    with replay("catalogue"):
        firsts = [job_id(caller.submit(json=body_for(product))) for product in "ab"]
        link = sume_transport.upload(caller.client, b"another photo")
        for n in range(1030):
            caller.submit(json={"prompt": f"shot {n}", "image_url": link})
        seconds = [job_id(caller.submit(json=body_for(product))) for product in "ab"]
    assert firsts + seconds == [a1, b1, a2, b2]
    assert sandbox.charges == 4 + 1030


def test_on_a_process_pool_each_copy_keeps_both_its_takes(sandbox, scripts, photo):
    script = """
        import json, multiprocessing

        def take(path):
            link = sume_transport.upload(client, path)
            return client.post(VIDEO, json={"image_url": link}).extensions["sume"].job_id

        a, b = sys.argv[1:]
        for order in ([a, b, b, a], [b, a, a, b], [a, a, b, b]):
            recycling = multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1)
            with sume_transport.replay("catalogue"), recycling as pool:
                jobs = list(zip(order, pool.map(take, order, chunksize=1)))
            print(json.dumps(sorted(jobs, key=lambda pair: pair[0])))
        """
    first, second, third = scripts.run(script, photo("a"), photo("b")).stdout.splitlines()
    assert first == second == third
    assert sandbox.charges == len({job for _, job in json.loads(first)}) == 4


# A new name


def test_a_new_copy_does_not_get_the_originals_take(sandbox, run):
    [b] = run("b")
    a, b_again = run("a", "b")
    assert b_again == b != a
    assert run("b", "a") == [b, a]
    assert sandbox.charges == 2


def test_nor_does_it_when_it_runs_alone(sandbox, run):
    assert run("b") != run("a")
    assert sandbox.charges == 2


@pytest.mark.parametrize("new", ["x", "xy"])
def test_new_copies_at_the_front_shift_none_of_the_rest(sandbox, run, new):
    before = run(*"abcdef")
    after = run(*new, *"abcdef")
    assert after[len(new) :] == before
    assert sandbox.charges == len(set(after)) == len(after)


@pytest.mark.parametrize("to", ["renamed", "done/b"])
def test_a_file_that_is_moved_is_free_and_keeps_its_job_from_then_on(sandbox, run, move, to):
    a, b, c = run("a", "b", "c")
    move("b", to)
    assert run(to, "a", "c") == [b, a, c]
    assert run("c", "a", to) == [c, a, b]
    assert sandbox.charges == 3


def test_so_is_one_among_copies_with_several_takes(sandbox, run, move):
    a1, a2, b = run(*"aab")
    move("b", "c")
    assert run(*"caa") == [b, a1, a2]
    assert sandbox.charges == 3


def test_the_takes_of_a_moved_file_keep_their_order_through_a_stop(sandbox, run, move):
    jobs = run(*"aaaa")
    move("a", "b")
    assert run(*"bb") == jobs[:2]
    assert run(*"bbbb") == jobs


def test_a_file_that_is_moved_back_is_free(sandbox, run, move):
    jobs = run(*"aaa")
    move("a", "b")
    run("b")
    move("b", "a")
    assert sorted(run(*"aaa")) == sorted(jobs)
    assert sandbox.charges == 3


def test_photos_that_are_renumbered_each_keep_their_job(sandbox, run, photo):
    def number(*subjects):
        for n, subject in enumerate(subjects):
            photo(n).write_bytes(subject)
        return run(*range(len(subjects)))

    cat, dog = number(b"cat", b"dog")
    assert number(b"fox", b"cat", b"dog")[1:] == [cat, dog]
    assert sandbox.charges == 3


def test_a_copy_of_the_whole_project_is_free_and_each_file_keeps_its_job(sandbox, run):
    a, b, c = run("a", "b", "c")
    assert run("copy/c", "copy/a", "copy/b") == [c, a, b]
    assert run("b", "c", "a") == [b, c, a]
    assert sandbox.charges == 3


def test_a_new_copy_in_another_folder_leaves_the_original_its_take_if_that_comes_first(run):
    [b] = run("b")
    b_again, copy = run("b", "other/b")
    assert b_again == b != copy
    assert run("other/b", "b") == [copy, b]


def test_a_name_that_has_had_a_take_never_gets_a_strangers(sandbox, run, photo):
    a, b = run("a", "b")
    photo("b").unlink()
    assert b not in run("a", "a")
    assert run("b", "a") == [b, a]


def test_the_journal_keeps_the_names(run, photo):
    run("a", "b")
    keys = [each for each in process.current().journal.records() if each.kind == "key"]
    assert sorted(key.files for key in keys) == [(str(photo("a")),), (str(photo("b")),)]


# Stops and failures


@pytest.mark.parametrize("seed", range(5))
def test_whatever_came_before_a_run_is_free_to_repeat_in_any_order(sandbox, run, seed):
    def jobs_of(products):
        return sorted(zip(products, run(*products), strict=True))

    chance = random.Random(seed)
    for _ in range(6):
        products = chance.choices("abcde", k=chance.randint(1, 6))
        jobs, charges = jobs_of(products), sandbox.charges
        assert len({job for _, job in jobs}) == len(products)
        chance.shuffle(products)
        assert (jobs_of(products), sandbox.charges) == (jobs, charges)


def test_one_whose_wait_timed_out_keeps_its_job_from_the_next(sandbox, caller, body_for):
    def left_running(product):
        with pytest.raises(WaitTimeout) as raised:
            caller.run(json=body_for(product), timeout=30, extensions={"sume": {"resume": True}})
        return raised.value.job_id

    sandbox.job_seconds = 1000
    with replay("catalogue"):
        a, b, a_again = map(left_running, "aba")
    assert a == a_again != b
    assert sandbox.charges == 2


def test_one_whose_reply_was_lost_keeps_its_job_from_the_next(sandbox, caller, body_for):
    with replay("catalogue"):
        lose_a_submit(sandbox, caller, json=body_for("a"))
        b, a = (job_id(caller.submit(json=body_for(product))) for product in "ba")
    assert [a, b] == [job.id for job in sandbox.ledger]


def test_one_that_failed_moves_no_other_in_the_rerun(sandbox, caller, body_for, run):
    sandbox.fail_next("generation_unavailable")
    with replay("catalogue"):
        with pytest.raises(JobFailed):
            caller.run(json=body_for("a"), resubmits=0)
        others = [caller.run(json=body_for(product)).id for product in "bc"]
    assert run("a", "b", "c")[1:] == others
    assert sandbox.charges == 3


@pytest.mark.parametrize("how", ["file", "folder", "by hand"])
def test_a_retry_from_another_temporary_file_is_the_same_take(sandbox, caller, how):
    def body():
        affixes = {"prefix": "mug-", "suffix": "_small.png"} if how == "file" else {}
        with (
            tempfile.NamedTemporaryFile(buffering=0, **affixes) as file,
            tempfile.TemporaryDirectory(prefix="render-") as folder,
        ):
            path = Path(folder, "mug.png") if how == "folder" else Path(file.name)
            path.write_bytes(b"photo")
            if how == "by hand":
                return {"image_url": by_ticket(caller, b"photo", name=path.name)}
            return {"image_url": sume_transport.upload(caller.client, path)}

    with replay("catalogue"):
        lose_a_submit(sandbox, caller, json=body())
        caller.submit(json=body())
    assert sandbox.charges == 1


@pytest.mark.parametrize("upload", WAYS)
def test_so_is_a_retry_that_uploads_the_file_in_another_way(sandbox, caller, upload):
    with replay("catalogue"):
        lose_a_submit(sandbox, caller, json={"image_url": by_ticket(caller, b"photo", name="é 1")})
        caller.submit(json={"image_url": upload(caller, b"photo", name="é 1")})
    assert sandbox.charges == 1


@pytest.mark.parametrize("folder", ["", "work"])
def test_a_name_that_only_looks_temporary_is_kept(caller, tmp_path, monkeypatch, folder):
    def run(*names):
        with replay("catalogue"):
            links = [
                sume_transport.upload(caller.client, tmp_path / folder / name) for name in names
            ]
            return [job_id(caller.submit(json={"image_url": link})) for link in links]

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    names = "tmp_shoe_01.png", "tmp_shoe_02.png"
    (tmp_path / "work").mkdir()
    for name in names:
        (tmp_path / folder / name).write_bytes(b"photo")
    for path in tmp_path / "work", *tmp_path.glob("*.png"):
        path.chmod(0o755)
    assert run(*names) == run(*names[::-1])[::-1]


def test_sume_is_not_told_the_path(sandbox, run):
    run("secret-product")
    (ticket,) = [each for each in sandbox.requests if each.path.endswith("generate-upload-url")]
    assert re.fullmatch(r"[0-9a-f]+\.png", json.loads(ticket.body)["filename"])
