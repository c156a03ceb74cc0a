"""Every client library behind one face, so that a story is told once for all of them."""

import asyncio
import json as json_module
import urllib.error
import urllib.request
from contextlib import contextmanager
from functools import partial
from http.client import HTTPException
from typing import Any, NamedTuple

import requests

import sume_transport

from ..support import AUTH, FOX, VIDEO, http

PNG = {"content-type": "image/png"}


class Answer(NamedTuple):
    status: int
    content: bytes
    response: Any  # the library's own

    @property
    def info(self):
        return self.response.extensions["sume"]

    @property
    def data(self):
        return json_module.loads(self.content)["data"]


class Client:
    """`send` gives an `Answer` of any status. With `check`, it raises as the library does."""

    def __init__(self, url):
        self.url = url

    def get(self, path, **options):
        return self.send("GET", path, **options)

    def submit(self, path=VIDEO, json=FOX, **options):
        return self.send("POST", path, json=json, **options)

    def ticket(self, size):
        """For an upload."""
        file = {"content_type": "image/png", "size_bytes": size}
        return self.submit("/v1/files/generate-upload-url", file).data

    def send(self, method, path, *, json=None, body=None, headers=(), check=False, **options):
        """`options` are `timeout`, and `settings` for this request alone."""
        headers = dict(headers)
        if json is not None:
            body, headers["content-type"] = json_module.dumps(json).encode(), "application/json"
        url = path if "://" in path else self.url + path
        return self._send(method, url, body, headers, check, **options)

    def wait(self, job, **options):
        return sume_transport.wait(self.own, job, **options)

    def run(self, path=VIDEO, json=FOX, **options):
        return sume_transport.run(self.own, path, json=json, **options)

    def set_header(self, name, value):
        self.own.headers[name] = value

    def close(self):
        self.own.close()


class Httpx(Client):
    kind = http.Client
    network_errors, status_error = (http.RequestError,), http.HTTPStatusError

    def __init__(self, url, settings, proxy=None, connections=100):
        super().__init__(url)
        limits = http.Limits(max_connections=connections)
        options = {"verify": False, "follow_redirects": True, "proxy": proxy, "limits": limits}
        self.own = self.kind(base_url=url, headers=AUTH, **options)
        if settings is not None:
            sume_transport.enable(self.own, base_url=url, **settings)

    def _send(self, method, url, body, headers, check, settings=None, timeout=5):
        options = {"headers": headers, "extensions": {"sume": settings}, "timeout": timeout}
        response = self._request(method, url, body, **options)
        if check:
            response.raise_for_status()
        return Answer(response.status_code, response.content, response)

    def _request(self, method, url, body, **options):
        return self.own.request(method, url, content=body, **options)

    @contextmanager
    def reading(self, path):
        """Gives a function that takes the next piece of the reply, undecoded."""
        with self.own.stream("GET", path) as response:
            yield partial(next, response.iter_raw())


class AsyncHttpx(Httpx):
    kind = http.AsyncClient

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self._runner = asyncio.Runner()

    def _request(self, method, url, body, **options):
        async def one_by_one():
            for chunk in body:
                yield chunk

        content = body if isinstance(body, bytes | None) else one_by_one()
        return self._runner.run(self.own.request(method, url, content=content, **options))

    def wait(self, job, **options):
        return self._runner.run(sume_transport.wait_async(self.own, job, **options))

    def run(self, path=VIDEO, json=FOX, **options):
        return self._runner.run(sume_transport.run_async(self.own, path, json=json, **options))

    @contextmanager
    def reading(self, path):
        async def piece():
            return await anext(pieces)

        response = self._runner.run(self.own.send(self.own.build_request("GET", path), stream=True))
        pieces = response.aiter_raw()
        yield lambda: self._runner.run(piece())
        self._runner.run(response.aclose())

    def close(self):
        self._runner.run(self.own.aclose())
        self._runner.close()


class Requests(Client):
    network_errors, status_error = (requests.RequestException,), requests.HTTPError

    def __init__(self, url, settings, proxy=None, connections=100):
        super().__init__(url)
        self.own = requests.Session()
        self.own.headers.update(AUTH)
        self.own.proxies = {"all": proxy} if proxy else {}
        adapter = requests.adapters.HTTPAdapter(pool_maxsize=connections, pool_block=True)
        self.own.mount("http://", adapter)
        if settings is not None:
            sume_transport.enable(self.own, base_url=url, **settings)

    def _send(self, method, url, body, headers, check, settings=None, timeout=5):
        extras = {"extensions": {"sume": settings}} if settings else {}
        response = self.own.request(
            method, url, data=body, headers=headers, timeout=timeout, **extras
        )
        if check:
            response.raise_for_status()
        return Answer(response.status_code, response.content, response)

    @contextmanager
    def reading(self, path):
        with self.own.get(self.url + path, stream=True) as response:
            yield partial(response.raw.read1, 1000)


class Urllib(Client):
    network_errors, status_error = (OSError, HTTPException), urllib.error.HTTPError

    def __init__(self, url, settings, proxy=None, connections=None):
        super().__init__(url)
        proxies = {"http": proxy, "https": proxy} if proxy else {}
        self.own = urllib.request.build_opener(urllib.request.ProxyHandler(proxies))
        self._headers = dict(AUTH)
        if settings is not None:
            sume_transport.install(base_url=url, **settings)

    def set_header(self, name, value):
        self._headers[name] = value
        self.own.addheaders = list(self._headers.items())
        self._headers = {}

    def _send(self, method, url, body, headers, check, settings=None, timeout=5):
        request = urllib.request.Request(url, body, {**self._headers, **headers}, method=method)
        request.extensions = {"sume": settings}
        try:
            with self.own.open(request, timeout=timeout) as response:
                return Answer(response.status, response.read(), response)
        except urllib.error.HTTPError as error:
            if check:
                raise
            return Answer(error.code, error.read(), error)

    @contextmanager
    def reading(self, path):
        with self.own.open(urllib.request.Request(self.url + path, headers=AUTH)) as response:
            yield partial(response.read1, 1000)


CLIENTS = {"httpx": Httpx, "async httpx": AsyncHttpx, "requests": Requests, "urllib": Urllib}
CAN_WAIT = ["httpx", "async httpx", "requests"]
