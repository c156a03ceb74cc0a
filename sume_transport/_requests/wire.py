"""A `Wire` over one of a session's adapters."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import requests
import urllib3
from requests.adapters import HTTPAdapter

from .._adapter.admission import Changes
from .._adapter.deadlines import shorter
from .._adapter.faults import failed_to_connect
from .._adapter.files import CHUNK, PROTOCOLS, FileWire, as_file, changed
from .._adapter.wire import NO_CACHE, Incoming
from .._calls.call import Target
from .._flow.steps import Send
from .errors import ERRORS, passing

LINK_TIMEOUT = 60.0  # seconds of silence from a link that we fetch; requests has no default


class Wire(FileWire):
    errors = ERRORS

    def __init__(
        self,
        adapter: Any,
        request: Any,
        options: dict[str, Any],
        target: Target,
        changes: Changes,
        extensions: Mapping[str, Any],
    ) -> None:
        """`options` are the arguments of the adapter's `send`."""
        super().__init__(request, request.body, target, changes, extensions)
        self._adapter = _without_retries(adapter)
        self._options = {**options, "stream": True}

    def _replace_body(self, content: bytes, rest: Any) -> bool:
        again = super()._replace_body(content, rest)
        body = self.request.body
        if again and isinstance(body, Iterator) and not hasattr(body, "tell"):
            _set_body(self.request, content)  # for a redirect or a hook; requests rewinds a file
        return again

    def _copy(self, step: Send, url: str | None, changes: Changes) -> Any:
        copy = with_changes(self.request, changes)
        if url:
            copy.method, copy.url, copy.body = "GET", url, None
            copy.headers.update(NO_CACHE)
        else:
            _set_body(copy, self._content_to_send())
        return copy, _timeout(self._options.get("timeout"), step.time_limit)

    def _bare_get(self, link: str) -> Any:
        timeout = self._options.get("timeout") or LINK_TIMEOUT
        return requests.Request("GET", link, NO_CACHE).prepare(), timeout

    def _send(self, request: Any) -> Incoming:
        prepared, timeout = request
        adapter = self._adapter
        if prepared.headers.get("cache-control") == NO_CACHE["cache-control"]:
            adapter = _without_hishel(adapter)
        response = adapter.send(prepared, **{**self._options, "timeout": timeout})
        raw, decoded = response.raw, response._content is not False
        headers = {name.lower(): value for name, value in response.headers.items()}
        protocol = PROTOCOLS.get(getattr(raw, "version", 0))
        chunks = iter([response.content or b""]) if decoded else _chunks(raw)
        close = partial(_close, raw)
        return Incoming(response, response.status_code, headers, protocol, chunks, close, decoded)

    def _hand_on(self, incoming: Incoming, content: bytes, rest: Any) -> Any:
        response = incoming.response
        if not incoming.decoded and (content or rest is None):
            file = as_file(content, rest, incoming.close)
            response.raw = raw_response(response, file, response.raw)
        return response

    def _is_on_network(self) -> bool:
        return isinstance(self._adapter, HTTPAdapter)

    def _passing(self, error: Exception) -> Exception | None:
        if isinstance(error, requests.RequestException):
            error.request = self.request  # and not our copy, with its key
        return passing(error)

    def _never_left(self, error: Exception) -> bool:
        # A `send` of the application's own may have tried more than once.
        return type(self._adapter).send is HTTPAdapter.send and failed_to_connect(error)


def with_changes(request: Any, changes: Changes) -> Any:
    copy = request.copy()
    copy.headers = requests.structures.CaseInsensitiveDict(changed(copy.headers.items(), changes))
    return copy


def raw_response(response: Any, file: Any, earlier: Any = None) -> urllib3.HTTPResponse:
    """What a response reads its body from."""
    return urllib3.HTTPResponse(
        file,
        getattr(earlier, "headers", response.headers),
        response.status_code,
        version=getattr(earlier, "version", 11),
        reason=response.reason,
        preload_content=False,
        decode_content=False,
        enforce_content_length=False,
        original_response=getattr(earlier, "_original_response", None),  # has the cookies
    )


def _set_body(request: Any, body: Any) -> None:
    request.body = body
    # Older versions of requests cannot send bytes in chunks.
    if isinstance(body, bytes) and request.headers.pop("transfer-encoding", None):
        request.headers["Content-Length"] = str(len(body))


def _without_retries(adapter: Any) -> Any:
    """The adapter, or a twin on the same pools. Its retries know neither keys nor routes."""
    retries = getattr(adapter, "max_retries", None)
    if not isinstance(retries, urllib3.Retry):
        return adapter
    if retries.total == 0 and not retries.status_forcelist:
        return adapter
    twin = object.__new__(type(adapter))
    vars(twin).update(vars(adapter), max_retries=urllib3.Retry(0, read=False))
    return twin


def _without_hishel(adapter: Any) -> Any:
    """The adapter, or a plain twin on the same pools. hishel ignores Cache-Control by default."""
    if not getattr(adapter.send, "__module__", "").startswith("hishel."):
        return adapter
    twin = object.__new__(HTTPAdapter)
    vars(twin).update(vars(adapter))
    return twin


def _chunks(raw: Any) -> Iterator[bytes]:
    """Each as soon as it comes, where this version of urllib3 can do that."""
    if not isinstance(raw, urllib3.HTTPResponse):  # a mock's
        return iter(partial(raw.read, CHUNK), b"") if raw else iter(())
    if hasattr(raw, "read1"):
        return iter(lambda: raw.read1(CHUNK, decode_content=False) or b"", b"")
    raw.enforce_content_length = True
    return raw.stream(CHUNK, decode_content=False)


def _close(raw: Any) -> None:
    """A connection whose reply was read to its end is back in the pool already."""
    if raw is not None:
        raw.close()
    if hasattr(raw, "release_conn"):
        raw.release_conn()


def _timeout(timeout: Any, limit: float | None) -> Any:
    if limit is None:
        return timeout
    if isinstance(timeout, tuple):
        return tuple(shorter(phase, limit) for phase in timeout)
    return shorter(timeout, limit)
