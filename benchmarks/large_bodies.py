"""What a photo in a submit's body costs, on each client, over a real socket.

The figures are processor time, of all the client's threads. The server is in another process.
Sume's reply echoes a job's input. Whether it echoes a whole photo is not known, so both are timed.
"""

import base64
import json
import threading
import time
import urllib.request
from contextlib import contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from random import Random
from statistics import median

import httpx
import requests

import sume_transport
from sume_transport.testing import Sandbox

from . import canned
from .contenders import AUTHORIZATION, FOX, VIDEO
from .processes import in_fresh_process
from .report import Row, duration
from .timing import interleave

MOST_EXTRA = 0.010  # seconds
ROUNDS = 20


def measure(folder):
    for client in (with_httpx, with_requests, with_urllib):
        name = client.__name__.removeprefix("with_")
        with canned_server() as url:
            extra, results = in_fresh_process(submits, client, url, folder / name)
        row = f"A submit with a 5 MB `data:` URI and a SQLite journal, against bare {name}"
        yield Row(row, results, f"at most {duration(MOST_EXTRA)} more", extra <= MOST_EXTRA)
        with Sandbox().serve() as url:
            _, results = in_fresh_process(submits, client, url, folder / name)
        yield Row("The same, if the reply echoes the photo", results)


@contextmanager
def canned_server():
    replies = canned.transport()

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            reply = replies.handle_request(httpx.Request("POST", "http://sume.invalid"))
            self.send_response_only(reply.status_code)
            for header in reply.headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(reply.read())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def submits(client, url, journal):
    photo = base64.b64encode(Random(0).randbytes(3_750_000)).decode()
    body = json.dumps({**FOX, "image_url": f"data:image/png;base64,{photo}"}).encode()
    post = client(url + VIDEO, {**AUTHORIZATION, "content-type": "application/json"})

    def side(installed):
        if installed:
            sume_transport.install(base_url=url, journal=journal)
        else:
            sume_transport.uninstall()
        post(json.dumps(FOX).encode())  # the first request after a change sets things up
        began = time.process_time()
        assert post(body) == 202
        return time.process_time() - began

    pairs = interleave(partial(side, True), partial(side, False), rounds=ROUNDS)
    extra = median(ours - bare for ours, bare in pairs)
    ours, bare = (duration(median(side)) for side in zip(*pairs, strict=True))
    return extra, {"Result": f"{duration(extra)} more ({ours} against {bare})"}


def with_httpx(url, headers):
    client = httpx.Client(headers=headers, timeout=90)
    return lambda body: client.post(url, content=body).status_code


def with_requests(url, headers):
    session = requests.Session()
    return lambda body: session.post(url, body, headers=headers).status_code


def with_urllib(url, headers):
    def post(body):
        with urllib.request.urlopen(urllib.request.Request(url, body, headers)) as response:
            response.read()
            return response.status

    return post
