"""A transfer's steps, on a `requests.Session`."""

from collections.abc import Iterator
from contextlib import ExitStack

import requests

from .._calls.guard import Guard
from .._flow.steps import Lost
from .._requests.attach import guard_of
from .bodies import CHUNK_BYTES, Body
from .steps import CONNECT_TIMEOUT, STALL_TIMEOUT, Answer, Open, Post, Read

_TIMEOUT = (CONNECT_TIMEOUT, STALL_TIMEOUT)
# urllib3 sends a request's body under the timeout for connecting.
_UPLOAD_TIMEOUT = (STALL_TIMEOUT, STALL_TIMEOUT)


class RequestsClient:
    base_url = ""
    _chunks: Iterator[bytes]

    def __init__(self, session: requests.Session) -> None:
        self._session = session
        self._open_response = ExitStack()
        self.guard: Guard | None = guard_of(session)

    def perform(self, step: object) -> object:
        if isinstance(step, Read):
            try:
                return next(self._chunks, None)
            except requests.RequestException as error:
                return Lost(error, sent=True)
        self.close()
        if isinstance(step, Post):
            response = self._session.post(step.url, json=step.json, timeout=_TIMEOUT)
            response.raise_for_status()
            return response.content
        return self._open(step) if isinstance(step, Open) else None

    def close(self) -> None:
        self._open_response.close()

    def _open(self, step: Open) -> Answer:
        try:
            response = self._send_as_caller(step) if step.as_caller else self._send_bare(step)
        except requests.HTTPError as error:  # from a hook, or raise_on="any"
            if error.response is None:
                raise
            response = error.response
        self._open_response.callback(response.close)
        self._chunks = response.iter_content(CHUNK_BYTES)
        return Answer(response.status_code, response.headers, response.raise_for_status)

    def _send_as_caller(self, step: Open) -> requests.Response:
        return self._session.request(
            step.method,
            step.url,
            headers=step.headers,
            stream=True,
            timeout=_TIMEOUT,
            allow_redirects=False,
        )

    def _send_bare(self, step: Open) -> requests.Response:
        session = self._session
        request = requests.Request(
            step.method,
            step.url,
            headers={"user-agent": session.headers.get("user-agent") or "", **step.headers},
            data=Body(step.body) if step.body else None,
            hooks=session.hooks,
        )
        # Proxies and certificates, as session.request() would find them.
        options = session.merge_environment_settings(step.url, {}, True, None, None)
        timeout = _UPLOAD_TIMEOUT if step.body else _TIMEOUT
        return session.send(request.prepare(), timeout=timeout, allow_redirects=False, **options)
