"""gevent and eventlet, which may patch the standard library long after we are imported."""

import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from urllib.request import urlopen

import pytest

from ..support import PATIENCE, VIDEO

ORDERS = 12
PATCHES = {
    "gevent": "import gevent.monkey; gevent.monkey.patch_all()",
    "eventlet": "import eventlet; eventlet.monkey_patch()",
}

# A wait that stalls the process uses up max_wait or the timeout, and so fails its order.
SHOP = f"""
import os, threading
import requests
import sume_transport

session = sume_transport.enable(requests.Session(), max_wait=4)
session.headers["authorization"] = "Bearer " + os.environ["SUME_API_KEY"]

def order(name):
    url = os.environ["SUME_API_BASE_URL"] + {VIDEO!r}
    return sume_transport.run(session, url, json={{"prompt": name}}, timeout=15).status

def app(environ, start_response):
    status = order(environ["PATH_INFO"])
    start_response("200 OK", [])
    return [status.encode()]

def crowd():
    for n in range({ORDERS}):
        thread = threading.Thread(target=lambda n=n: print(order(str(n))))
        thread.start()
        yield thread
"""
CROWD = "for thread in list(crowd()): thread.join()"


@pytest.mark.slow
@pytest.mark.parametrize("library", PATCHES)
def test_a_patch_after_enable_leaves_every_order_running(scripts, sandbox, library):
    done = scripts.run_plain("\n".join([SHOP, PATCHES[library], CROWD]))

    assert done.stdout.split() == ["completed"] * ORDERS, done.stderr
    assert sandbox.charges == ORDERS


@pytest.mark.slow
def test_a_patch_after_the_first_order_does_too(scripts, sandbox):
    done = scripts.run_plain(
        "\n".join([SHOP, "order('early'); session.close()", PATCHES["gevent"], CROWD])
    )

    assert done.stdout.split() == ["completed"] * ORDERS, done.stderr
    assert sandbox.charges == ORDERS + 1


@pytest.mark.slow
@pytest.mark.parametrize("under_the_command", [False, True])
def test_gunicorn_with_a_preloaded_app(scripts, sandbox, tmp_path, under_the_command):
    (tmp_path / "shop.py").write_text(SHOP)
    command = [sys.executable, "-m", "sume_transport", "run", "--"] if under_the_command else []

    with (
        gunicorn(command, tmp_path, scripts.environment) as url,
        ThreadPoolExecutor(ORDERS) as pool,
    ):
        replies = pool.map(lambda n: urlopen(f"{url}/{n}", timeout=PATIENCE).read(), range(ORDERS))

        assert list(replies) == [b"completed"] * ORDERS
    assert sandbox.charges == ORDERS


@contextmanager
def gunicorn(command, folder, environment):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        words = f"-m gunicorn --preload -k gevent --no-control-socket -b fd://{listener.fileno()}"
        with subprocess.Popen(
            [*command, sys.executable, *words.split(), "shop:app"],
            cwd=folder,
            env=environment,
            pass_fds=[listener.fileno()],
        ) as server:
            try:
                yield f"http://127.0.0.1:{port}"
            finally:
                server.terminate()
