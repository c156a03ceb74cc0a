"""Calls from where Python runs no thread of ours: at exit, and in a subinterpreter."""

import os
import shutil
import subprocess
import sys

import pytest

from ..support import PATIENCE, ROOT

pytestmark = pytest.mark.plain_python


@pytest.mark.parametrize("earlier_orders", [0, 1])
def test_a_submit_from_a_finalizer_at_exit_fails_at_once(scripts, sandbox, earlier_orders):
    done = scripts.run(f"""
        client.get("/v1/jobs")
        for _ in range({earlier_orders}):
            client.post(VIDEO, json=FOX)

        class Order:
            def __del__(self, post=client.post, path=VIDEO, write=os.write):
                try:
                    post(path, json={{"prompt": "late"}})
                except Exception as error:
                    write(1, repr(error).encode())

        order = Order()
    """)

    assert "JournalError" in done.stdout
    assert "Python is shutting down" in done.stdout
    assert sandbox.charges == earlier_orders


def test_a_submit_from_atexit_works(scripts, sandbox):
    scripts.run("import atexit; atexit.register(client.post, VIDEO, json=FOX)")

    assert sandbox.charges == 1


def test_a_submit_from_a_subinterpreter_fails_at_once(scripts, sandbox):
    python = sys.executable if sys.version_info >= (3, 14) else shutil.which("python3.14")
    if not python:
        pytest.skip("needs Python 3.14, or python3.14 on PATH")
    order = """if True:
        import os, httpx, sume_transport
        client = sume_transport.enable(httpx.Client(base_url=os.environ["SUME_API_BASE_URL"]))
        client.headers["authorization"] = "Bearer " + os.environ["SUME_API_KEY"]
        try:
            client.post("/v1/video-router/generate", json={"prompt": "a fox"})
        except sume_transport.JournalError as error:
            print(error, flush=True)
    """
    program = f"from concurrent import interpreters; interpreters.create().exec({order!r})"
    # Our dependencies all run without their compiled parts, so another Python can borrow them.
    path = os.pathsep.join([str(ROOT), *(each for each in sys.path if "site-packages" in each)])

    done = subprocess.run(
        [python, "-B", "-c", program],
        env={**scripts.environment, "PYTHONPATH": path},
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )

    assert "cannot be used from a subinterpreter" in done.stdout, done.stderr
    assert sandbox.charges == 0
