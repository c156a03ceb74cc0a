"""What the tests share. SUME_TEST_LIBRARY=httpx2 runs them on httpx2."""

import importlib
import os
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager
from functools import partial
from itertools import product
from pathlib import Path

import pytest

import sume_transport
from sume_transport import _process as process
from sume_transport.testing import Sandbox, faults

http = importlib.import_module(os.environ.get("SUME_TEST_LIBRARY", "httpx"))

ROOT = Path(__file__).parent.parent
API = "https://api.sume.com"
AUTH = {"authorization": f"Bearer {Sandbox.API_KEY}"}
VIDEO = "/v1/video-router/generate"
MUSIC = "/v1/music-router/generate"  # not known to honour the key
FOX = {"prompt": "a fox", "duration": 5}
BOTH = (False, True)
PATIENCE = 30  # seconds before a test gives up on something that should happen at once


class Caller:
    """An enabled client, sync or async, behind one blocking face."""

    def __init__(self, client, portal=None):
        self.client = client
        self._portal = portal

    def request(self, method, url, **options):
        return self._call(self.client.request, method, url, **options)

    def get(self, url, **options):
        return self.request("GET", url, **options)

    def post(self, url, **options):
        return self.request("POST", url, **options)

    def submit(self, path=VIDEO, json=FOX, headers=None, **overrides):
        return self.post(path, json=json, headers=headers, extensions={"sume": overrides})

    def wait(self, job, **options):
        wait = sume_transport.wait_async if self._portal else sume_transport.wait
        return self._call(wait, self.client, job, **options)

    def run(self, path=VIDEO, json=FOX, **options):
        run = sume_transport.run_async if self._portal else sume_transport.run
        return self._call(run, self.client, path, json=json, **options)

    def stream(self, *chunks):
        """A body that can be read only once."""

        async def one_by_one():
            for chunk in chunks:
                yield chunk

        return one_by_one() if self._portal else iter(chunks)

    def close(self):
        self._call(self.client.aclose if self._portal else self.client.close)

    def _call(self, function, *args, **options):
        call = partial(function, *args, **options)
        return self._portal.call(call) if self._portal else call()


def job_id(response):
    return response.extensions["sume"].job_id


def keys_sent(sandbox):
    return [request.key for request in sandbox.submits]


def lose_a_submit(sandbox, caller, path=VIDEO, *, fault=faults.drop_reply, **options):
    sandbox.play(fault())
    with pytest.raises(http.TransportError):
        caller.submit(path, max_attempts=1, **options)


def states():
    return [key.state for key in sume_transport.pending()]


def skip(seconds):
    """Let time pass on the isolated clock."""
    process.current().clock.real_wait(seconds)


def now():
    return process.current().clock.monotonic()


def until(condition):
    give_up = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < give_up, "it never happened"
        time.sleep(0.005)


def positive(text):
    """A count on a command line. A run of none would pass, and prove nothing."""
    if int(text) < 1:
        raise ValueError
    return int(text)


_PRELUDE = f"""
import asyncio, os, sys, time
import {http.__name__} as httpx
import sume_transport
VIDEO, FOX = {VIDEO!r}, {FOX!r}
OPTIONS = dict(base_url=os.environ["SUME_API_BASE_URL"], headers={AUTH!r}, verify=False)
client = sume_transport.enable(httpx.Client(**OPTIONS))
"""


class Scripts:
    """Real Python processes, each with an enabled `client` for one sandbox and one journal."""

    def __init__(self, url, journal):
        self.environment = {
            **os.environ,
            "SUME_API_BASE_URL": url,
            "SUME_API_KEY": Sandbox.API_KEY,
            "SUME_TRANSPORT_JOURNAL": str(journal),
        }

    @contextmanager
    def started(self, code, *arguments):
        """The process gets `kill -9` when the block ends."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        command = self._command(code, arguments)
        with subprocess.Popen(command, env=self.environment, text=True, **pipes) as script:
            try:
                yield script
            finally:
                script.kill()

    def run(self, code, *arguments, exit_code=0):
        return self.python(*self._command(code, arguments)[1:], exit_code=exit_code)

    def run_plain(self, code):
        """With nothing imported or enabled first."""
        return self.python("-c", textwrap.dedent(code))

    def python(self, *arguments, exit_code=0):
        done = subprocess.run(
            [sys.executable, *map(str, arguments)],
            env=self.environment,
            text=True,
            capture_output=True,
            timeout=PATIENCE * 2,
        )
        assert done.returncode == exit_code, done.stderr
        return done

    def _command(self, code, arguments):
        return [sys.executable, "-c", _PRELUDE + textwrap.dedent(code), *map(str, arguments)]


def readings(**unknowns):
    """Runs a test under every combination of these readings of what Sume does not document."""
    combinations = [
        dict(zip(unknowns, values, strict=True)) for values in product(*unknowns.values())
    ]
    return pytest.mark.parametrize(
        "sandbox",
        combinations,
        indirect=True,
        ids=lambda chosen: "-".join(map(str, chosen.values())),
    )


def slow(*values, **options):
    """One case of a parametrized test that `make test` leaves to `make slow`."""
    return pytest.param(*values, marks=pytest.mark.slow, **options)


# For a decision that is written once, where an event loop would add nothing to the test.
sync_only = pytest.mark.parametrize("portal", ["sync"], indirect=True)
