"""The package as a whole: its names, its layers and its import."""

import ast
from importlib.util import resolve_name

import sume_transport
import sume_transport.journals
import sume_transport.testing

from .support import ROOT

# From the rules out to the edge. Each may import only those before it.
LAYERS = """_recent _log _redaction _sume _errors _job _telemetry journals _settings
    _io _retries _keys _calls _clients _transfers _api
    _webhooks _pending _bootstrap testing _cli""".split()


def test_the_exported_names():
    assert sume_transport.__all__ == [
        *("APIError", "AsyncSumeTransport", "CallInfo", "IdempotencyConflict"),
        *("InsufficientCredits", "InvalidWebhook", "Job", "JobCanceled", "JobFailed"),
        *("JournalError", "OpenKey", "ProviderCapacityExceeded", "QueueFull", "RateLimited"),
        *("SumeError", "SumeTransport", "WaitTimeout", "download", "download_async", "enable"),
        *("install", "next_step", "operation", "pending", "read_webhook", "read_webhook_async"),
        *("redact", "replay", "run", "run_async", "uninstall", "upload", "upload_async"),
        *("wait", "wait_async"),
    ]
    public = {name for name in dir(sume_transport) if not name.startswith("_")}
    assert public == {*sume_transport.__all__, "journals", "testing"}
    assert all(getattr(sume_transport, name).__name__ == name for name in sume_transport.__all__)
    assert sume_transport.journals.__all__ == [
        *("BatchJournal", "CorruptRecord", "Found", "Journal", "Orphans", "Record", "State", "Swap")
    ]
    assert sume_transport.testing.__all__ == ["Readings", "Sandbox", "faults", "isolated"]


def test_imports_point_one_way():
    backwards = []
    for layer in LAYERS:
        place = ROOT / "sume_transport" / layer
        for file in list(place.glob("*.py")) or [place.with_suffix(".py")]:
            package = ".".join(file.parent.relative_to(ROOT).parts)
            for node in ast.walk(ast.parse(file.read_text())):
                if isinstance(node, ast.ImportFrom) and node.level:
                    module = resolve_name("." * node.level + (node.module or ""), package)
                    if set(module.split(".")[1:2]) & set(LAYERS[LAYERS.index(layer) + 1 :]):
                        backwards.append((file.name, module))
    assert backwards == []


def test_import_does_no_io_and_patches_nothing(scripts):
    script = """
        import logging, sys, threading, httpx, wrapt, opentelemetry.trace

        def state():
            kinds = (logging.Filterer, httpx.Client, httpx.AsyncClient)
            return [dict(vars(kind)) for kind in kinds]

        def audit(event, arguments):
            opens_data = event == "open" and ".py" not in str(arguments[0])
            if opens_data or event.startswith(("socket.", "sqlite3.", "subprocess.")):
                print(event, arguments)

        before, sys.dont_write_bytecode = state(), True
        sys.addaudithook(audit)
        import sume_transport
        assert state() == before and threading.active_count() == 1
        lazy = {"sqlite3", "redis", "httpx2", "trio", "sume_transport.testing", "opentelemetry.sdk"}
        assert not lazy & set(sys.modules)
        """
    assert scripts.run_plain(script).stdout == ""


def test_a_program_on_requests_or_urllib_never_imports_httpx(scripts):
    script = """
        import sys, urllib.request, requests, sume_transport

        sume_transport.install(journal="memory")
        sume_transport.enable(requests.Session(), journal="memory")
        print("httpx" in sys.modules)
        """
    assert scripts.run_plain(script).stdout == "False\n"
