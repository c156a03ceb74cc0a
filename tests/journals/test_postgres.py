"""What is particular to Postgres, on real servers."""

import secrets
import signal
import socket
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import chain

import psycopg
import pytest

from sume_transport import JournalError
from sume_transport._cli import main
from sume_transport.journals import _postgres
from sume_transport.journals._open import open_journal

from ..postgres_server import PASSWORD, PgBouncer, PostgresServer
from ..service import free_port
from .actions import (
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
from .workers import at_once


@pytest.fixture
def place(empty_postgres):
    return empty_postgres.url


@pytest.fixture
def server(empty_postgres):
    return empty_postgres.server


def refusal(place, use=claim):
    with pytest.raises(JournalError) as raised:
        use(open_journal(place))
    assert PASSWORD not in "".join(traceback.format_exception(raised.value))
    assert raised.value.__context__ is None
    return str(raised.value)


def new_role(server, options=""):
    role = f"role_{secrets.token_hex(4)}"
    server.sql(f"CREATE ROLE {role} LOGIN PASSWORD '{PASSWORD}' {options}")
    return role


# Its tables


def test_many_processes_make_one_new_table_at_once(place, journal, start_worker):
    written = set(chain(*at_once([start_worker(place) for _ in range(6)], claim)))
    assert len(written) == 6
    assert set(journal.records()) == written


def test_a_table_that_is_dropped_under_a_process_is_not_made_again(server):
    place = f"host=127.0.0.1 port={server.port} user=postgres password={PASSWORD} schema=dropped"
    claim(open_journal(place))
    server.sql("DROP SCHEMA dropped CASCADE")
    assert "Restore it" in refusal(place)
    assert "restore it" in refusal(place)


def test_a_command_does_not_take_a_mistyped_schema_for_an_empty_journal(server, capsys):
    place = f"host=127.0.0.1 port={server.port} user=postgres password={PASSWORD} schema=typo"
    assert main(["pending", "--journal", place]) == 2
    assert "Check the database and the schema" in capsys.readouterr().err


def test_the_programs_own_adapters_and_cursors_do_not_reach_the_journal(place, monkeypatch):
    adapters = psycopg.adapt.AdaptersMap(psycopg.adapters)
    adapters.register_loader("json", psycopg.types.string.TextLoader)
    monkeypatch.setattr(psycopg.postgres, "adapters", adapters)
    traced, execute = [], psycopg.Connection.execute

    def trace(db, statement, *arguments, **options):
        traced.append(statement)
        return execute(db, statement, *arguments, **options)

    journal = _postgres.PostgresJournal(place)
    journal.owner(), list(journal.records())
    monkeypatch.setattr(psycopg.Connection, "execute", trace)
    assert claim(journal) == list(journal.records())
    journal.close()
    assert traced == []


def test_a_password_that_has_spilled_into_another_option_is_not_shown():
    with pytest.raises(ValueError, match="not a valid Postgres URL") as raised:
        open_journal(f"host=127.0.0.1 sslmode=disable;password={PASSWORD}")
    assert PASSWORD not in str(raised.value)


@pytest.mark.parametrize(
    "place", ["postgresql://me:{}@127.0.0.1/shop?shema=x", "host=127.0.0.1 password={} database=x"]
)
def test_an_unknown_option_is_given_as_the_cause(place):
    with pytest.raises(ValueError, match="an option that Postgres does not know") as raised:
        open_journal(place.format("hunter2"))
    assert "hunter2" not in str(raised.value)
    assert raised.value.__context__ is None


def test_an_old_psycopg_is_refused(monkeypatch):
    monkeypatch.setattr(psycopg, "__version__", "3.2.9")
    with pytest.raises(ValueError, match=r"needs psycopg 3\.3 or later"):
        open_journal("host=127.0.0.1 dbname=old")


def test_each_schema_is_a_journal_of_its_own_whatever_its_name(server):
    keywords = f"host=127.0.0.1 port={server.port} user=postgres password={PASSWORD}"
    plain, odd = open_journal(keywords), open_journal(f"""{keywords} schema='A"; b:c %s'""")
    assert (claim(plain), claim(odd)) == (plain.records(), odd.records())
    schemas = server.sql("SELECT schemaname FROM pg_tables WHERE tablename = 'sume_journal'")
    assert {("public",), ('A"; b:c %s',)} <= set(schemas)


def test_a_role_needs_no_more_than_the_manual_says(empty_postgres, server, journal):
    claim(journal)
    role, schema = new_role(server), empty_postgres.name
    place = f"{server.url_for(role)}?schema={schema}"
    assert "Grant this role" in refusal(place)
    server.sql(f"GRANT USAGE ON SCHEMA {schema} TO {role}")
    assert "Grant this role" in refusal(place)
    server.sql(f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {schema} TO {role}")
    theirs = open_journal(place)
    assert claim(theirs)
    assert sees_alive(theirs, journal.owner())


def test_a_role_that_may_make_no_schema_makes_its_tables_in_one_that_exists(empty_postgres, server):
    role, schema = new_role(server), empty_postgres.name
    server.sql(f"CREATE SCHEMA {schema} AUTHORIZATION {role}")
    assert claim(open_journal(f"{server.url_for(role)}?schema={schema}"))


def test_a_roles_own_defaults_do_not_weaken_a_write(empty_postgres, server):
    role = new_role(server, "SUPERUSER")
    server.sql(f"ALTER ROLE {role} SET synchronous_commit = off")
    server.sql(f"ALTER ROLE {role} SET default_transaction_isolation = serializable")
    journal = open_journal(f"{server.url_for(role)}?schema={empty_postgres.name}")
    settings = (
        "SELECT current_setting('synchronous_commit'), current_setting('transaction_isolation')"
    )
    assert journal._query(settings) == ["on", "read committed"]


def test_a_newer_format_is_refused(empty_postgres, server, place, journal):
    claim(journal)
    journal.close()
    server.sql(f"COMMENT ON TABLE {empty_postgres.table} IS 'sume_transport journal, format 3'")
    for _ in range(2):
        assert "Upgrade sume_transport" in refusal(place)


def test_someone_elses_table_is_refused_untouched(empty_postgres, server, place):
    server.sql(f"CREATE SCHEMA {empty_postgres.name}; CREATE TABLE {empty_postgres.table} (x int)")
    assert "another program's" in refusal(place)
    assert server.sql(f"SELECT * FROM {empty_postgres.table}") == []


def rewrite_in_order(journal, ids):
    """Ten times, try to count each record up by one. Returns how many swaps were won."""
    won = 0
    for _ in range(10):
        found = journal.look_up(ids, [], []).by_id
        old = [found.get(each) for each in ids]
        new = [
            revised(stored, generation=stored.generation + 1)
            if stored
            else record(id=each, generation=1)
            for each, stored in zip(ids, old, strict=True)
        ]
        won += sum(journal.swap_all(list(zip(old, new, strict=True))))
    return won


def test_batches_in_opposite_orders_neither_deadlock_nor_lose_a_write(place, journal, start_worker):
    ids = [str(number) for number in range(200)]
    workers = [start_worker(place) for _ in range(4)]
    at_once(workers, name)
    for worker, order in zip(workers, [ids, ids[::-1]] * 2, strict=True):
        worker.begin(rewrite_in_order, order)
    won = sum(worker.result() for worker in workers)
    assert won == sum(each.generation for each in journal.records()) >= 10 * 200


def test_a_claim_reads_as_few_rows_in_a_table_that_has_grown_since_its_plans_were_made(journal):
    def rows_read():
        with db.transaction():  # within which the counts are not reset
            [before] = db.run(count_rows)
            assert orphans(journal) == []
            [new] = claim(journal)
            assert swap(journal, new, revised(new, job_id=new.id, state="closed"))
            assert find(journal, new.id)
            assert journal.named("a") == journal.unfinished() == [wanted]
            return db.run(count_rows)[0] - before

    count_rows = """
        SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class
        WHERE relnamespace = to_regnamespace(current_schema())
    """
    wanted, db = add(journal, name="a", owner=journal.owner()), journal._server._db
    db.run("ANALYZE sume_journal")
    few = max(rows_read() for _ in range(8))
    many = [
        record(state="closed", name="b", owner=journal.owner(), job_id=f"{n}") for n in range(3000)
    ]
    add_all(journal, many)
    assert 0 < rows_read() <= 2 * few


# Cut connections, restarts and failovers


def test_a_cut_connection_fails_no_call_and_robs_nobody(server, place, journal, start_worker):
    living = start_worker(place)
    kept = living.do(claim) + claim(journal)
    server.cut_connections()
    assert take_over(journal) == []
    assert living.do(take_over) == []
    assert {*kept, *living.do(claim)} == set(journal.records())


@contextmanager
def losing_a_reply(server):
    """A proxy's port, and an event that has it cut a connection in place of the next reply."""

    def relay(source, sink, may_cut):
        with suppress(OSError), source:
            while (data := source.recv(65536)) and not (may_cut and armed.is_set()):
                sink.sendall(data)
            armed.clear()
            sink.shutdown(socket.SHUT_RDWR)

    def accept():
        with suppress(OSError):
            while True:
                client, _ = listener.accept()
                upstream = socket.create_connection(("127.0.0.1", server.port))
                for ends in ((client, upstream, False), (upstream, client, True)):
                    threading.Thread(target=relay, args=ends, daemon=True).start()

    armed = threading.Event()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield listener.getsockname()[1], armed
        listener.shutdown(socket.SHUT_RDWR)


def test_a_write_whose_reply_is_lost_is_still_known_to_have_won(server, place):
    with losing_a_reply(server) as (port, lose_the_next):
        journal = open_journal(place.replace(f":{server.port}/", f":{port}/"))
        old, taken = add(journal), add(journal)
        changed, new = revised(old), record()
        lose_the_next.set()
        won = journal.swap_all([(old, changed), (None, new), (None, revised(taken))])
        assert not lose_the_next.is_set()
        assert won == [True, True, False]
        assert set(journal.records()) == {changed, new, taken}
        journal.close()


@pytest.mark.slow
def test_a_server_that_hangs_is_given_up_on_and_used_again(server, place, journal, monkeypatch):
    before = add(journal)
    journal._server._db.reply_seconds = 0.1
    with server.frozen():
        assert "Check that Postgres is up" in refusal(place, add)
    assert get(journal, before.id) == before


@pytest.mark.slow
def test_a_crash_loses_no_key_and_gives_the_living_time_to_come_back(
    postgres_server, start_worker, monkeypatch
):
    monkeypatch.setattr(_postgres, "NEW_SERVER_SECONDS", 2.0)
    place = postgres_server.url
    journal, slow, doomed = open_journal(place), start_worker(place), start_worker(place)
    kept, left_open = slow.do(claim) + claim(journal), doomed.do(claim)

    postgres_server.kill()
    doomed.kill()
    slow.send_signal(signal.SIGSTOP)
    assert "Check that Postgres is up" in refusal(place)
    postgres_server.start()

    threading.Timer(0.7, slow.send_signal, [signal.SIGCONT]).start()  # after an ordinary grace
    assert take_over(journal) == [left_open[0].id]
    assert set(kept) < set(journal.records())
    assert slow.do(sees_alive, journal.owner())


@pytest.mark.slow
def test_a_replica_is_refused_until_it_is_promoted_and_then_followed(postgres_server, start_worker):
    primary = postgres_server
    with PostgresServer(replica_of=primary) as replica:
        assert "primary" in refusal(replica.url)
        place = replica.url.replace(
            f":{replica.port}/", f":{replica.port},127.0.0.1:{primary.port}/"
        )
        journal, living = open_journal(place), start_worker(place)
        kept = living.do(claim)
        add(journal, id="left open", owner=STRANGER)

        primary.stop()  # which first sends the replica everything
        replica.sql("SELECT pg_promote()")

        assert take_over(journal) == ["left open"]
        assert {*kept, *living.do(claim)} < set(journal.records())


# Poolers


@pytest.mark.parametrize(
    "setting", ["default_pool_size = 1", "server_round_robin = 0", "server_round_robin = 1"]
)
def test_a_pooler_in_transaction_mode_is_refused_and_left_as_it_was(server, setting):
    with PgBouncer(server, "transaction", setting) as pooler:
        with ThreadPoolExecutor(3) as pool:  # so that it has several connections to choose from
            list(pool.map(pooler.sql, ["SELECT pg_sleep(0.05)"] * 3))
        for _ in range(2):
            assert "a pool in session mode" in refusal(pooler.url)
        assert pooler.sql("SHOW enable_seqscan") == [("on",)]


def test_a_pooler_in_session_mode_shows_life_and_death(empty_postgres, server, start_worker):
    with PgBouncer(server, "session") as pooler:
        place = f"{pooler.url}?schema={empty_postgres.name}"
        journal, worker = open_journal(place), start_worker(place)
        [left_open] = worker.do(claim)
        assert take_over(journal) == []
        worker.kill()
        assert eventually(lambda: take_over(journal) == [left_open.id])


def test_a_poolers_restart_gives_the_living_time_to_come_back(empty_postgres, server, start_worker):
    with PgBouncer(server, "session") as pooler:
        place = f"{pooler.url}?schema={empty_postgres.name}"
        journal, slow = open_journal(place), start_worker(place)
        slow.do(claim), claim(journal)

        slow.send_signal(signal.SIGSTOP)
        pooler.kill()
        assert eventually(lambda: "refused" in journal._presence._keeper.problem)
        pooler.start()

        threading.Timer(0.7, slow.send_signal, [signal.SIGCONT]).start()  # after an ordinary grace
        assert take_over(journal) == []


# Remedies


def test_each_failure_to_connect_has_its_remedy(server):
    nobody_there = server.url.replace(str(server.port), str(free_port()))
    assert "Check that Postgres is up" in refusal(nobody_there)
    assert "Check the user and the password" in refusal(server.url_for(password=f"{PASSWORD}x"))
    assert "Check the user and the password" in refusal(server.url_for(PASSWORD))
    assert "Create that database" in refusal(server.url_for(database="missing"))
    assert "Correct that option" in refusal(f"{server.url}?sslmode=off")
    assert "Check sslmode" in refusal(f"{server.url}?sslmode=require")
    assert "Grant this role" in refusal(f"{server.url_for(new_role(server))}?schema=forbidden")


@pytest.mark.slow
@pytest.mark.parametrize("limit", [0, 1])
def test_too_few_connections_are_named(empty_postgres, server, limit):
    role = new_role(server, f"CONNECTION LIMIT {limit}")
    server.sql(f"CREATE SCHEMA {empty_postgres.name} AUTHORIZATION {role}")
    assert "two connections" in refusal(f"{server.url_for(role)}?schema={empty_postgres.name}")


def test_a_lock_on_the_table_is_named_and_the_write_is_not_made_later(
    empty_postgres, server, place, journal, monkeypatch
):
    monkeypatch.setitem(_postgres._SESSION, "statement_timeout", "500ms")
    before = claim(journal)
    with psycopg.connect(server.url) as migration:
        migration.execute(f"LOCK TABLE {empty_postgres.table}")
        assert "holding a lock" in refusal(place)
    assert journal.records() == before


@pytest.mark.parametrize(
    ("condition", "remedy"),
    [
        ("disk_full", "Free some space"),
        ("out_of_memory", "short of memory"),
        ("data_corrupted", "damage"),
    ],
)
def test_a_fault_of_the_server_is_named(empty_postgres, server, place, journal, condition, remedy):
    before = claim(journal)
    server.sql(f"""
        CREATE FUNCTION {empty_postgres.name}.fail() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN RAISE {condition}; END';
        CREATE TRIGGER fail BEFORE INSERT ON {empty_postgres.table}
            EXECUTE FUNCTION {empty_postgres.name}.fail()
    """)
    assert remedy in refusal(place)
    assert journal.records() == before
