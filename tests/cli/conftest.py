import pytest

import sume_transport
from sume_transport import _process
from sume_transport._cli import main
from sume_transport.testing import Sandbox
from sume_transport.testing._sandbox import SkippingClock

from ..support import AUTH, http


@pytest.fixture
def skipping_clock(monkeypatch):
    """Not `isolated`, which would put one journal in place of a command's own."""
    monkeypatch.setattr(_process, "_current", _process.Process(SkippingClock()))


@pytest.fixture
def client(url, skipping_clock):
    with http.Client(base_url=url, headers=AUTH, verify=False) as client:
        yield sume_transport.enable(client, base_url=url)


@pytest.fixture
def command(capsys, monkeypatch, url):
    """Runs `sume-transport` in this process, and returns all that it printed."""
    monkeypatch.setenv("SUME_API_BASE_URL", url)
    monkeypatch.setenv("SUME_API_KEY", f"{Sandbox.API_KEY}\n")

    def run(*arguments, exit_code=0):
        capsys.readouterr()
        assert main([*map(str, arguments)]) == exit_code
        out, error = capsys.readouterr()
        assert error.count("\n") == bool(exit_code)
        return out + error

    return run
