import fcntl
import os
import resource
import shutil
import signal
import sqlite3
import stat
import time
from contextlib import closing
from itertools import chain
from operator import methodcaller
from pathlib import Path

import pytest

from sume_transport import JournalError
from sume_transport.journals import _sqlite
from sume_transport.journals._open import close_all, open_journal
from sume_transport.journals._owners import LocalOwners
from sume_transport.journals._sql import TIDY_WRITES

from .actions import (
    LABEL,
    STRANGER,
    add,
    add_all,
    claim,
    eventually,
    find,
    get,
    name,
    orphans,
    record,
    revised,
    sees_alive,
    swap,
    take_over,
)
from .format_1 import JOURNAL_1
from .workers import at_once


@pytest.fixture
def place(tmp_path):
    return tmp_path / "journal.sqlite3"


def run_sql(path, script):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(script)


def test_a_journal_of_format_1_opens_whole(place, journal):
    run_sql(place, JOURNAL_1)
    [stored] = journal.records()
    assert (stored.key, stored.name, stored.generation) == ("key1", "order-42", 2)
    assert get(journal, "id1") == find(journal, "job_1") == stored
    assert journal.named("order-42") == journal.unfinished() == [stored]
    assert swap(journal, stored, revised(stored))


def upgrade_slowly(journal):
    def slow(records):
        Path(f"{journal._path}-upgrading").touch()
        time.sleep(0.5)
        return upgrade_all(records)

    upgrade_all, _sqlite.upgrade_all = _sqlite.upgrade_all, slow
    return journal.records()


def test_an_upgrade_is_waited_for_longer_than_a_write(place, journal, start_worker, monkeypatch):
    monkeypatch.setattr(_sqlite, "BUSY_SECONDS", 0.05)
    run_sql(place, JOURNAL_1)
    first = start_worker(place)
    first.begin(upgrade_slowly)
    assert eventually(Path(f"{place}-upgrading").exists)
    assert journal.records() == first.result() != []


def test_many_processes_open_one_new_file_at_once(place, journal, start_worker):
    written = set(chain(*at_once([start_worker(place) for _ in range(12)], claim)))
    assert len(written) == 12
    assert set(journal.records()) == written


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda _: b"key,job\n1,2\n", id="text"),
        pytest.param(lambda _: b"\n", id="one byte"),
        pytest.param(lambda data: bytes(len(data)), id="zeroed"),
        pytest.param(lambda data: b"x" * 16 + data[16:], id="magic"),
        pytest.param(lambda data: data[:4096] + b"\xff" * 4096 + data[8192:], id="page"),
        pytest.param(lambda data: data[:80], id="cut in the header"),
        pytest.param(lambda data: data[:4096], id="cut at a page"),
        pytest.param(lambda data: data[:-1], id="cut at the end"),
    ],
)
def test_a_damaged_file_is_refused_untouched(place, journal, damage):
    run_sql(place, JOURNAL_1)
    place.write_bytes(damage(place.read_bytes()))
    assert "move it away" in refusal_leaving_untouched(journal, place)


@pytest.mark.parametrize(
    "pragma", ["journal_mode = DELETE", "journal_mode = WAL", "user_version = 1"]
)
def test_someone_elses_database_is_refused_untouched(place, journal, pragma):
    run_sql(place, f"PRAGMA {pragma}; CREATE TABLE records (id)")
    assert "not a sume_transport journal" in refusal_leaving_untouched(journal, place)


def test_damage_to_a_page_is_named_when_the_page_is_read(place, journal):
    claim(journal)
    journal.close()
    data = place.read_bytes()
    place.write_bytes(data[:4096] + b"\xff" * 4096 + data[8192:])
    for use in (add, methodcaller("records")):
        with pytest.raises(JournalError, match="move it away"):
            use(journal)


def test_a_newer_format_is_refused_untouched(place, journal):
    run_sql(place, f"{JOURNAL_1} PRAGMA user_version = 3")
    assert "Upgrade sume_transport" in refusal_leaving_untouched(journal, place)


def refusal_leaving_untouched(journal, path):
    before = path.read_bytes(), path.stat().st_mode
    for use in (name, add, take_over):
        with pytest.raises(JournalError) as refusal:
            use(journal)
    assert (path.read_bytes(), path.stat().st_mode) == before
    assert list(path.parent.iterdir()) == [path]
    assert str(path) in str(refusal.value)
    return str(refusal.value)


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo])
def test_what_is_no_file_is_refused(place, journal, make):
    make(place)
    with pytest.raises(JournalError, match="not a regular file"):
        claim(journal)


def test_an_unwritable_place_names_the_remedy_and_works_once_mended(tmp_path):
    (tmp_path / "state").touch()
    journal = open_journal(tmp_path / "state" / "journal.sqlite3")
    with pytest.raises(JournalError, match="SUME_TRANSPORT_JOURNAL"):
        claim(journal)
    (tmp_path / "state").unlink()
    assert claim(journal) == journal.records()


def refusal_of_a_sound_journal(use, *arguments):
    with pytest.raises(JournalError) as refusal:
        use(*arguments)
    assert "move it away" not in str(refusal.value)
    return str(refusal.value)


def begin_a_write(journal):
    with journal._database() as db:
        db.execute("BEGIN IMMEDIATE")


def test_a_stopped_process_with_the_lock_is_named_as_the_cause(
    place, journal, start_worker, monkeypatch
):
    monkeypatch.setattr(_sqlite, "BUSY_SECONDS", 0.05)
    worker = start_worker(place)
    before = worker.do(claim)
    worker.do(begin_a_write)
    worker.send_signal(signal.SIGSTOP)
    assert "may be stopped" in refusal_of_a_sound_journal(claim, journal)
    worker.kill()
    assert {*before, *claim(journal)} == set(journal.records())


def test_a_full_disk_is_named_and_refuses_a_batch_whole(journal):
    before = add(journal)
    swaps = [(before, revised(before)), *((None, record()) for _ in range(100))]
    with journal._database() as db:
        db.execute("PRAGMA max_page_count = 1")  # SQLite then fails as it does on ENOSPC
    assert "Free some space" in refusal_of_a_sound_journal(journal.swap_all, swaps)
    assert journal.records() == [before]
    db.execute("PRAGMA max_page_count = 1000")
    assert all(journal.swap_all(swaps))


def lower_limit(_, which, most):
    resource.setrlimit(which, (most, resource.getrlimit(which)[1]))


@pytest.mark.parametrize(
    ("limit", "remedy"),
    [(resource.RLIMIT_FSIZE, "free space, quotas"), (resource.RLIMIT_NOFILE, "ulimit -n")],
)
def test_a_limit_of_the_system_is_named(place, journal, start_worker, limit, remedy):
    before = claim(journal)
    worker = start_worker(place)
    worker.do(lower_limit, limit, 0)
    assert remedy in refusal_of_a_sound_journal(worker.do, claim)
    assert journal.records() == before


def give_up_root(_):
    if os.getuid() == 0:
        os.setuid(65534)


def test_a_read_only_journal_is_named(place, journal, start_worker):
    claim(journal)
    for path in place.parent.iterdir():
        path.chmod(0o400)
    worker = start_worker(place)
    worker.do(give_up_root)
    assert "may not write" in refusal_of_a_sound_journal(worker.do, claim)


def test_a_batch_is_one_transaction_and_only_a_claim_is_synced(journal):
    def settings_after(state):
        add_all(journal, [record(state=state) for _ in range(256)])
        return [db.execute(f"PRAGMA {name}").fetchone()[0] for name in ("synchronous", "fullfsync")]

    with journal._database() as db:
        normal, full, on = 1, 2, 1
    assert settings_after("closed") == [normal, on]
    assert settings_after("sending") == [full, on]

    statements = []
    db.set_trace_callback(statements.append)
    add_all(journal, [record() for _ in range(256)])
    purges = [statement for statement in statements if statement.startswith("DELETE")]
    assert len(statements) - len(purges) == 1
    assert not db.in_transaction


@pytest.mark.parametrize("history", ["", "forked", "forked and wrote again"])
def test_deleting_the_owners_file_robs_no_living_process(place, journal, start_worker, history):
    living, doomed = start_worker(place), start_worker(place)
    kept, left_open = living.do(claim), doomed.do(claim)
    if history:
        living.fork()
    if history == "forked and wrote again":
        kept += living.do(claim)
    living.send_signal(signal.SIGSTOP)

    Path(f"{place}-owners").unlink()

    assert take_over(journal) == []
    doomed.kill()
    assert take_over(journal) == [left_open[0].id]
    living.kill()
    assert take_over(journal) == [each.id for each in kept]


def begin_a_probe(_, place, owner):
    descriptor = os.open(f"{place}-owners", os.O_RDWR | os.O_CREAT)
    fcntl.lockf(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, int(owner, 16))


def test_one_prober_does_not_take_another_for_the_owner(place, journal, start_worker):
    start_worker(place).do(begin_a_probe, place, STRANGER)
    assert not sees_alive(journal, STRANGER)


_own_files = {}


def name_in_a_file_of_its_own(_, path):
    return _own_files.setdefault(path, LocalOwners(path)).me()


def test_any_file_can_show_who_is_alive(tmp_path, start_worker):
    here, worker = LocalOwners(tmp_path / "lock"), start_worker("memory")
    parent = worker.do(name_in_a_file_of_its_own, tmp_path / "lock")
    child = worker.fork().do(name_in_a_file_of_its_own, tmp_path / "lock")
    everyone = {here.me(), parent, child}
    assert len(everyone) == 3
    assert here.living({*everyone, STRANGER, "no name"}) == everyone
    worker.kill()
    assert here.living(everyone) == {here.me(), child}


def test_the_files_are_private(tmp_path):
    folder = tmp_path / "state"
    claim(open_journal(folder / "j"))
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())}
    assert modes == {"state": 0o700, "j": 0o600, "j-wal": 0o600, "j-shm": 0o600, "j-owners": 0o600}


def test_an_empty_file_becomes_a_private_journal(place, journal):
    place.touch(0o644)
    assert claim(journal) == journal.records()
    assert stat.S_IMODE(place.stat().st_mode) == 0o600


def test_a_second_name_for_the_file_does_not_drop_our_lock(place, journal, start_worker, tmp_path):
    claim(journal)
    (tmp_path / "alias").symlink_to(place)
    claim(open_journal(tmp_path / "alias"))
    assert start_worker(place).do(take_over) == []


def test_no_key_is_written_to_a_deleted_file(place, journal, start_worker):
    claim(journal)
    place.unlink()
    assert claim(journal) == start_worker(place).do(methodcaller("records"))


def test_a_deleted_journal_is_followed_to_its_replacement(place, journal, start_worker):
    claim(journal)
    for path in place.parent.iterdir():
        path.unlink()
    newcomer = start_worker(place)
    written = newcomer.do(claim) + claim(journal)
    assert set(journal.records()) == set(written)
    assert newcomer.do(take_over) == []
    newcomer.kill()
    assert take_over(journal) == [written[0].id]


def test_the_file_does_not_grow_without_bound(place, journal):
    def most_bytes_during(seconds):
        sizes = []
        for now in seconds:
            add(journal, state="accepted", created=now, updated=now, expires=now + 100)
            sizes.append(sum(path.stat().st_size for path in place.parent.iterdir()))
        return max(sizes)

    assert most_bytes_during(range(1000)) * 1.2 > most_bytes_during(range(1000, 3000))
    assert 100 <= len(journal.records()) <= 100 + TIDY_WRITES


def write_and_exit(journal):
    written = claim(journal, 3)
    close_all()
    return written


@pytest.mark.parametrize("has_company", [False, True])
def test_after_a_clean_exit_the_file_alone_holds_everything(
    place, start_worker, tmp_path, has_company
):
    others = start_worker(place).do(claim) if has_company else []
    written = start_worker(place).do(write_and_exit)
    copy = shutil.copy(place, tmp_path / "copy")
    assert set(open_journal(copy).records()) == {*others, *written}


def test_a_process_keeps_its_keys_and_its_journal_until_it_is_gone(place, journal, start_worker):
    exiting = start_worker(place)
    before = exiting.do(write_and_exit)
    assert take_over(journal) == []
    assert exiting.do(claim)[0].owner == before[0].owner


def test_an_exit_does_not_bring_back_a_deleted_journal(place, journal):
    claim(journal)
    place.unlink()
    close_all()
    assert not place.exists()


def test_no_one_can_write_during_a_checkpoint(place, journal):
    def try_to_write(statement):
        if "wal_checkpoint" in statement:
            with closing(sqlite3.connect(place, timeout=0)) as rival:
                try:
                    rival.execute("BEGIN IMMEDIATE")
                    outcomes.append("let in")
                except sqlite3.OperationalError as error:
                    outcomes.append(str(error))

    outcomes = []
    with journal._database() as db:
        db.set_trace_callback(try_to_write)
    assert db.execute("PRAGMA wal_autocheckpoint").fetchall() == [(0,)]
    while not outcomes:
        add_all(journal, [record(state="closed") for _ in range(256)])
    assert outcomes == ["database is locked"]


def test_a_checkpoint_does_not_drop_our_lock(place, journal, start_worker):
    claim(journal)
    journal._checkpoint()
    Path(f"{place}-owners").unlink()
    assert start_worker(place).do(take_over) == []


def test_a_first_submit_and_each_listing_take_no_more_steps_in_a_full_journal(
    place, journal, monkeypatch
):
    def counting(*arguments):
        db = connect(*arguments)
        db.set_progress_handler(lambda: steps.append(1), 1)
        return db

    def steps_after_adding(finished):
        add_all(journal, [record(state="closed", label=None, name="b") for _ in range(finished)])
        journal.close()
        steps.clear()
        with monkeypatch.context() as patch:
            patch.setattr(_sqlite, "_connect", counting)
            fresh = _sqlite.SQLiteJournal(place)
            add(fresh, state="closed", owner=fresh.owner())
            assert fresh.unfinished() == fresh.named("a") == [wanted]
            fresh.close()
        return len(steps)

    connect, steps, wanted = _sqlite._connect, [], add(journal, name="a")
    assert steps_after_adding(10) * 1.2 > steps_after_adding(3000)


@pytest.mark.parametrize("holder", ["living", "dead"])
def test_a_claim_takes_as_many_steps_among_30_000_records_as_among_1_000(journal, holder):
    def steps_among(count):
        with journal._database() as db:
            db.execute(
                "WITH RECURSIVE ids (n) AS (VALUES (1) UNION ALL SELECT n + 1 FROM ids LIMIT ?)"
                " REPLACE INTO sume_journal"
                " SELECT n, '', ?, ?, n, NULL, TRUE, n, n, 1e12, replace(?, '#', n) FROM ids",
                (count, LABEL, owner, template.to_json()),
            )
        steps = []
        db.set_progress_handler(lambda: steps.append(1), 1)
        assert len(orphans(journal, limit=2)) == (0 if holder == "living" else 2)
        assert claim(journal)
        assert find(journal, "500")
        db.set_progress_handler(None, 1)
        return len(steps)

    claim(journal)  # a process's first write also tidies
    owner = journal.owner() if holder == "living" else STRANGER
    template = record(id="#", job_id="#", revision="", owner=owner)
    assert steps_among(1_000) * 1.2 > steps_among(30_000)
