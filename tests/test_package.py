"""The package as a whole: its names and its import. `make lint` checks its layers."""

import pytest

import sume_transport
import sume_transport.journals
import sume_transport.testing

NAMES = """APIError AsyncSumeTransport BudgetExceeded CallInfo IdempotencyConflict
    InsufficientCredits InvalidWebhook Job JobCanceled JobEntry JobFailed JournalError OpenKey
    ProviderCapacityExceeded QueueFull RateLimited SumeError SumeTransport WaitTimeout cancel
    cancel_async download download_async enable install jobs next_step operation pending
    read_webhook read_webhook_async redact redo replay run run_async step uninstall upload
    upload_async wait wait_async""".split()


def test_the_exported_names():
    assert sume_transport.__all__ == NAMES
    public = {name for name in dir(sume_transport) if not name.startswith("_")}
    assert public == {*sume_transport.__all__, "journals", "testing"}
    assert all(getattr(sume_transport, name).__name__ == name for name in sume_transport.__all__)
    assert sume_transport.journals.__all__ == [
        *("BatchJournal", "CorruptRecord", "Found", "Journal", "Orphans", "Record", "State", "Swap")
    ]
    assert sume_transport.testing.__all__ == ["Readings", "Sandbox", "faults", "isolated"]


@pytest.mark.plain_python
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


@pytest.mark.plain_python
def test_a_program_on_requests_or_urllib_never_imports_httpx(scripts):
    script = """
        import sys, urllib.request, requests, sume_transport

        sume_transport.install(journal="memory")
        sume_transport.enable(requests.Session(), journal="memory")
        print("httpx" in sys.modules)
        """
    assert scripts.run_plain(script).stdout == "False\n"
