import gc
import os
import shutil
import signal
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import anyio.from_thread
import certifi
import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import sume_transport
from sume_transport import _process as process
from sume_transport._redaction.hooks import stop_redacting
from sume_transport.journals import _open
from sume_transport.testing import Readings, Sandbox, isolated

from .meter import Meter
from .postgres_server import empty_postgres, lasting_postgres, postgres_server  # noqa: F401
from .redis_server import empty_redis, lasting_redis, redis_server  # noqa: F401
from .support import AUTH, ROOT, Caller, Scripts, http

pytest_plugins = ["pytester"]

# A shell's background job ignores Ctrl-C, and nohup a hangup. So would the processes of the tests.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)

# Many images switch bytecode off. Every run would then compile the tests anew, and every process
# of a test the library.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """One more than there are cores, since many tests wait for a process or a timeout."""
    return os.cpu_count() + 1


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Modules and tests last for the whole run, so the garbage collector need never visit them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(10_000)
        gc.enable()


@pytest.fixture(scope="session", autouse=True)
def one_certificate(scratch):
    """No test reaches a public host, and a client takes 25 ms to load all the usual ones."""
    first, end, _ = Path(certifi.where()).read_text().partition("-----END CERTIFICATE-----\n")
    file = scratch / "certificate.pem"
    file.write_text(first + end)
    os.environ["SSL_CERT_FILE"] = str(file)


@pytest.fixture(scope="session")
def scratch():
    """A folder in memory where there is one, since each new journal syncs its disk several times.

    A container's is often tiny, or refuses to run the programs that some tests write.
    """
    is_roomy = os.access("/dev/shm", os.W_OK) and shutil.disk_usage("/dev/shm").free > 4 * 2**30
    is_usable = is_roomy and not os.statvfs("/dev/shm").f_flag & os.ST_NOEXEC
    parent = "/dev/shm" if is_usable else None
    with TemporaryDirectory(prefix="pytest-", dir=parent, ignore_cleanup_errors=True) as folder:
        yield Path(folder).resolve()


@pytest.fixture
def tmp_path(scratch):
    """In place of pytest's own, which lists every earlier test's folder to name the next."""
    with TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as folder:
        yield Path(folder)


@pytest.fixture(autouse=True)
def clean_slate(monkeypatch, tmp_path):
    """No test sees the machine's settings, its journal, or what another test left."""
    for name in os.environ:
        if name.lower().endswith("_proxy") or name.startswith(("SUME_API", "OTEL_", "KUBERNETES_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("SUME_TRANSPORT_JOURNAL", str(tmp_path / "journal.sqlite3"))
    monkeypatch.setattr(process, "_current", process.Process())
    journals = {}
    monkeypatch.setattr(_open, "_journals", journals)
    yield
    sume_transport.uninstall()
    stop_redacting("transport")
    for journal in list(journals.values()):
        journal.close()


@pytest.fixture(autouse=True)
def quick_start(request, monkeypatch):
    """Hastens each Python that a test starts. Those of the slow tests stay as they come."""
    if not any(map(request.node.get_closest_marker, ["plain_python", "slow"])):
        monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests" / "quick_start"), prepend=os.pathsep)


@pytest.fixture
def journal_path(tmp_path):
    return tmp_path / "journal.sqlite3"


@pytest.fixture(params=["sqlite", "redis", "postgres"])
def place(request, journal_path):
    """The `journal` setting for an empty one of each kind that processes can share."""
    if request.param == "sqlite":
        return journal_path
    return request.getfixturevalue(f"empty_{request.param}").url


@pytest.fixture
def skipping(journal_path):
    """Waits take no time, and the journal is a real file."""
    with isolated(journal_path):
        yield


@pytest.fixture
def sandbox(request):
    return Sandbox(readings=Readings(**getattr(request, "param", {})))


@pytest.fixture
def url(sandbox):
    with sandbox.serve() as address:
        yield address


@pytest.fixture(params=["sync", "asyncio", "trio"])
def portal(request):
    if request.param == "sync":
        yield None
    else:
        with anyio.from_thread.start_blocking_portal(request.param) as running:
            yield running


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture
def connect_in_real_time(url, portal):
    """Makes enabled clients that reach the sandbox over a socket. `options` are httpx's."""
    with ExitStack() as callers:

        def connect(options=(), **settings):
            kind = http.AsyncClient if portal else http.Client
            # verify=False spares each client from loading certificates that loopback never uses.
            client = kind(**{"base_url": url, "headers": AUTH, "verify": False, **dict(options)})
            caller = Caller(sume_transport.enable(client, base_url=url, **settings), portal)
            callers.callback(caller.close)
            return caller

        yield connect


@pytest.fixture
def connect(skipping, connect_in_real_time):
    return connect_in_real_time


@pytest.fixture
def caller(connect):
    return connect()


@pytest.fixture
def scripts(url, journal_path):
    return Scripts(url, journal_path)


@pytest.fixture
def spans():
    """An exporter, whose `provider` feeds it."""
    exporter = InMemorySpanExporter()
    exporter.provider = TracerProvider(shutdown_on_exit=False)
    exporter.provider.add_span_processor(SimpleSpanProcessor(exporter))
    return exporter


@pytest.fixture
def meter():
    return Meter()


@pytest.fixture
def providers(spans, meter):
    return {"tracer_provider": spans.provider, "meter_provider": meter.provider}


@pytest.fixture
def deliver(sandbox, portal, providers):
    """Finishes a job, and reads its webhook."""

    def deliver(job, **settings):
        sandbox.finish(job)
        read = sume_transport.read_webhook_async if portal else sume_transport.read_webhook
        options = {"secret": sandbox.webhook_secret, **providers, **settings}
        call = partial(read, *sandbox.webhook(job), **options)
        return portal.call(call) if portal else call()

    return deliver
