import subprocess
import sys
import traceback
from pathlib import Path
from types import SimpleNamespace

import pytest

from sume_transport.journals import _open
from sume_transport.journals._open import default_location, disk_will_not_last, open_journal
from sume_transport.journals._sqlite import MemoryJournal

from .own_store import OwnStore

PLATFORMS = {
    "KUBERNETES_SERVICE_HOST": "Kubernetes",
    "AWS_LAMBDA_FUNCTION_NAME": "AWS Lambda",
    "K_SERVICE": "Cloud Run",
    "CLOUD_RUN_JOB": "Cloud Run",
    "ECS_CONTAINER_METADATA_URI_V4": "Amazon ECS",
    "ECS_CONTAINER_METADATA_URI": "Amazon ECS",
}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    for variable in ("SUME_TRANSPORT_JOURNAL", "XDG_STATE_HOME", *PLATFORMS):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    marks = {f"{tmp_path}{mark}": name for mark, name in _open._CONTAINER_MARKS.items()}
    monkeypatch.setattr(_open, "_CONTAINER_MARKS", marks)
    return tmp_path


@pytest.mark.parametrize("nothing", [None, "", " \n"])
def test_the_default_is_a_file_in_the_users_state_folder_made_on_first_use(home, nothing):
    path = default_location()
    assert path.is_relative_to(home)
    assert path.parts[-2:] == ("sume-transport", "journal.sqlite3")
    journal = open_journal(nothing)
    assert list(home.iterdir()) == []
    journal.owner()
    assert path.is_file()


def test_the_variable_replaces_the_default_but_not_a_setting(home, monkeypatch):
    monkeypatch.setenv("SUME_TRANSPORT_JOURNAL", " ~/keys\n")
    assert default_location() == home / "keys"
    assert open_journal(None) is open_journal(home / "keys") is not open_journal("other")
    monkeypatch.setenv("SUME_TRANSPORT_JOURNAL", "memory")
    assert default_location() == "memory"
    assert open_journal(None) is open_journal("memory")


@pytest.mark.parametrize("spelling", ["keys", "./keys", " keys\n", "~/keys", Path("~/keys")])
def test_a_file_has_one_journal_however_it_is_spelled(home, spelling):
    assert open_journal(spelling) is open_journal(home / "keys")


def test_memory_is_shared_and_a_path_of_that_name_is_a_file():
    assert isinstance(open_journal("memory"), MemoryJournal)
    assert open_journal("memory") is open_journal(" Memory ") is not open_journal(Path("memory"))


@pytest.mark.parametrize(
    "text",
    [
        *("127.0.0.1:6379", "localhost:6379/0", "redis//:pw@db/0", "redis//db", "user:pw@db"),
        *("${REDIS_URL}", "$REDIS_URL", "/data/${POD}/keys", '"/data/keys"', "Redis", "None"),
        "postgres",
    ],
)
def test_a_near_miss_does_not_become_a_file(text):
    with pytest.raises(ValueError, match="mistyped") as raised:
        open_journal(text)
    assert "pw" not in str(raised.value)


@pytest.mark.parametrize(
    "text", ["./redis", "./run 12:30/keys", "~/it's/keys", "redis.sqlite3", "./a=b", "take#2"]
)
def test_a_path_may_have_odd_names_in_it(text):
    assert open_journal(text) is open_journal(Path(text))


@pytest.mark.parametrize("text", ["/data/keys # shared", "keys\t#shared", "memory # tests", "# no"])
def test_a_comment_does_not_become_part_of_a_files_name(text):
    with pytest.raises(ValueError, match="has a comment in it"):
        open_journal(text)


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("postgresql://me:pw@db:5432/shop", "db:5432 (database shop)"),
        ("POSTGRES://me:pw@db/shop?schema=My%20keys\n", "db (database shop, schema My keys)"),
        ("postgresql+asyncpg://db?schema=a&sslmode=require", "db (schema a)"),
        (
            "postgresql:///shop?host=/run/postgresql&schema=a",
            "/run/postgresql (database shop, schema a)",
        ),
        ("postgresql://", "the default host"),
        ("host=db password=x", "db"),
        ("password='a schema=b #c' schema = 'd e' host=db", "db (schema d e)"),
    ],
)
def test_postgres_is_named_by_a_url_or_by_keywords(home, text, address):
    assert open_journal(text) is open_journal(text)
    assert repr(open_journal(text)) == f"<PostgresJournal {address}>"
    assert list(home.iterdir()) == []


def test_without_psycopg_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    with pytest.raises(ValueError, match=r"sume-transport\[postgres\]"):
        open_journal("postgresql://127.0.0.1:1")


def test_docker_is_known_by_its_file(home):
    assert disk_will_not_last() is None
    (home / ".dockerenv").touch()
    assert disk_will_not_last() == "Docker"


def test_a_store_of_either_kind_is_taken_as_it_is():
    calls = ("owner", "living", "look_up", "swap_all", "records")
    batching = SimpleNamespace(**{name: getattr(MemoryJournal(), name) for name in calls})
    assert open_journal(batching) is batching
    store = OwnStore()
    assert open_journal(store) is store


@pytest.mark.parametrize(
    ("url", "same", "address"),
    [
        ("redis://:pw@127.0.0.1:1/2", "valkey://:pw@127.0.0.1:1/2", "127.0.0.1:1 (database 2)"),
        ("rediss://127.0.0.1:1", "VALKEYS://127.0.0.1:1\n", "127.0.0.1:1 (database 0)"),
        ("unix://:pw@/no/socket?db=1", " unix://:pw@/no/socket?db=1", "/no/socket (database 1)"),
        (
            "rediss+sentinel://me:pw@127.0.0.1:1,[::1]:2/keys/3?sentinel_password=pw",
            "REDISS+SENTINEL://me:pw@127.0.0.1:1,[::1]:2/keys/3?sentinel_password=pw",
            "keys of the Sentinels 127.0.0.1:1,[::1]:2 (database 3)",
        ),
    ],
)
def test_a_redis_url_has_one_journal(url, same, address):
    assert open_journal(url) is open_journal(same)
    assert repr(open_journal(url)) == f"<RedisJournal {address}>"


@pytest.mark.parametrize(
    "wrong",
    [
        "mysql://user:hunter2@127.0.0.1/db",
        "jdbc:postgresql://127.0.0.1/db?password=hunter2",
        "postgresql:/user:hunter2@127.0.0.1/db",
        "postgresql://user:hunter2",
        "postgresql://user:x@hunter2@127.0.0.1/db",
        "postgresql://user:hunter2/x@127.0.0.1/db",
        "postgresql://user:12/hunter2@127.0.0.1/db",
        "postgresql://user:%hunter2@127.0.0.1/db",
        "postgresql://user:%ffhunter2@127.0.0.1/db",
        "postgresql://user:hunter2@127.0.0.1/db?shema=keys",
        "postgresql://user:hunter2@127.0.0.1/db # shared",
        "host=127.0.0.1 password=two hunter2",
        "host=127.0.0.1 pasword=hunter2",
        "host= password=hunter2",
        "Host=127.0.0.1;Password=hunter2",
        "host=127.0.0.1;password=hunter2",
        "sqlite:///keys",
        ":memory:",
        "redis+cluster://:hunter2@127.0.0.1",
        "redis+sentinel://:hunter2@127.0.0.1",
        "redis+sentinel://:hunter2/x@127.0.0.1/service",
        "redis+sentinel://user:12/hunter2@127.0.0.1",
        "redis+sentinel://:hunter2@127.0.0.1,/service",
        "redis+sentinel://:hunter2@127.0.0.1:port/service",
        "redis+sentinel://:hunter2@127.0.0.1/service/zero",
        "redis+sentinel://127.0.0.1/service?sentinel_pasword=hunter2",
        '"redis://:hunter2@127.0.0.1"',
        "redis:/:hunter2@127.0.0.1",
        Path("redis://:hunter2@127.0.0.1"),
        "redis://",
        "unix://",
        "unix://:hunter2/x@/socket",
        "redis://:hunter2",
        "redis://:hunter2/x@127.0.0.1",
        "redis://user:12/hunter2@127.0.0.1",
        "redis://user:12#hunter2@127.0.0.1",
        "redis://user:12?hunter2@127.0.0.1",
        "redis://user:12?hunter2=x@127.0.0.1",
        "redis://:[hunter2]@[127.0.0.1",
        "redis://:hunter2@127.0.0.1:99999",
        "redis://:hunter2@127.0.0.1/zero",
        "redis://:hunter2@127.0.0.1?socket_timeout=soon",
        "nul\0byte",
    ],
)
def test_a_wrong_value_names_the_setting_and_shows_no_password(wrong):
    with pytest.raises(ValueError, match=r"^journal ") as refusal:
        open_journal(wrong)
    assert refusal.value.__context__ is None
    assert "hunter2" not in "".join(traceback.format_exception(refusal.value))


@pytest.mark.parametrize("wrong", [False, 0, b"keys", {}, object(), MemoryJournal])
def test_a_wrong_type_names_the_setting(wrong):
    with pytest.raises(TypeError, match=r"^journal must be"):
        open_journal(wrong)


def test_without_redis_py_the_error_names_the_extra(monkeypatch):
    for module in ("_redis", "_redis_link"):
        monkeypatch.delitem(sys.modules, f"sume_transport.journals.{module}", raising=False)
    monkeypatch.setitem(sys.modules, "redis", None)
    with pytest.raises(ValueError, match=r"sume-transport\[redis\]"):
        open_journal("redis://127.0.0.1:1")


@pytest.mark.parametrize(("variable", "platform"), PLATFORMS.items())
def test_a_passing_disk_is_named_unless_a_journal_is_configured(monkeypatch, variable, platform):
    assert disk_will_not_last() is None
    monkeypatch.setenv(variable, "set")
    assert disk_will_not_last() == platform
    monkeypatch.setenv("SUME_TRANSPORT_JOURNAL", "/volume/keys")
    assert disk_will_not_last() is None


def test_no_store_is_imported_before_it_is_needed(pytestconfig):
    script = "import sys, sume_transport.journals._open; print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", script], cwd=pytestconfig.rootpath)
    assert not {b"platformdirs", b"psycopg", b"redis", b"sqlite3"} & set(output.split())
