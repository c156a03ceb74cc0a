import threading
from contextlib import ExitStack
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anyio.from_thread
import pytest
import requests

import sume_transport

from ..support import AUTH, http


class Mover:
    """An enabled client of any kind, behind one blocking face."""

    def __init__(self, client, portal):
        self.client = client
        self.portal = portal
        self.errors = requests.RequestException if self.is_session else http.HTTPError

    @property
    def is_session(self):
        return isinstance(self.client, requests.Session)

    def __getattr__(self, name):
        if not self.portal:
            return partial(getattr(sume_transport, name), self.client)
        function = getattr(sume_transport, f"{name}_async")
        return lambda *args, **named: self.portal.call(
            partial(function, self.client, *args, **named)
        )


@pytest.fixture(params=["sync", "asyncio", "trio", "requests"])
def make_mover(request, skipping, url):
    with ExitStack() as stack:

        def make(headers=AUTH, auth=None, params=None, **settings):
            portal = None
            options = {"base_url": url, "headers": headers, "auth": auth, "verify": False}
            if request.param == "requests":
                client = stack.enter_context(requests.Session())
                client.headers.update(headers)
                client.auth, client.params = auth, params or {}
            elif request.param == "sync":
                client = stack.enter_context(http.Client(params=params, **options))
            else:
                portal = stack.enter_context(anyio.from_thread.start_blocking_portal(request.param))
                client = http.AsyncClient(params=params, **options)
                stack.callback(portal.call, client.aclose)
            return Mover(sume_transport.enable(client, base_url=url, **settings), portal)

        yield make


@pytest.fixture
def mover(make_mover):
    return make_mover()


class _Scripted(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append({name.lower(): value for name, value in self.headers.items()})
        self.server.paths.append(self.path)
        status, headers, body = self.server.script.pop(0)
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def host():
    """A file host that is not Sume's. It plays its `script` of (status, headers, body) as it is."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Scripted) as server:
        server.script, server.seen, server.paths = [], [], []
        server.link = f"http://127.0.0.1:{server.server_port}/hush-hush/clip.mp4"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "files").mkdir()
    return tmp_path / "files"
