"""A transfer's steps, on an httpx or httpx2 client."""

from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, ExitStack
from typing import Any

from .._calls.guard import Guard
from .._flow.steps import Lost
from .._httpx.attach import guard_of
from .._httpx.errors import library_of
from .bodies import AsyncBody, Body
from .steps import CONNECT_TIMEOUT, STALL_TIMEOUT, Answer, Open, Post, Read


class _Httpx:
    def __init__(self, client: Any) -> None:
        self._client = client
        self._library = library_of(client)
        self.base_url = str(client.base_url)
        self.guard: Guard | None = guard_of(client, client.base_url)
        self._timeout = client.timeout
        if client.timeout == self._library.Timeout(5.0):  # httpx's default, too short for a store
            self._timeout = self._library.Timeout(STALL_TIMEOUT, connect=CONNECT_TIMEOUT)

    def _stream_as_caller(self, step: Open) -> Any:
        options = {"headers": step.headers, "timeout": self._timeout, "follow_redirects": False}
        return self._client.stream(step.method, step.url, **options)

    def _send_bare(self, step: Open, body: object) -> Any:
        headers = {"user-agent": self._client.headers.get("user-agent", ""), **step.headers}
        extensions = {"timeout": self._timeout.as_dict()}
        request = self._library.Request(
            step.method, step.url, headers=headers, content=body, extensions=extensions
        )
        return self._client.send(request, stream=True, auth=None, follow_redirects=False)


class HttpxClient(_Httpx):
    _chunks: Iterator[bytes]

    def __init__(self, client: Any) -> None:
        super().__init__(client)
        self._open_response = ExitStack()

    def perform(self, step: object) -> object:
        if isinstance(step, Read):
            try:
                return next(self._chunks, None)
            except self._library.RequestError as error:
                return Lost(error, sent=True)
        self.close()
        if isinstance(step, Post):
            return _content(self._client.post(step.url, json=step.json))
        return self._open(step) if isinstance(step, Open) else None

    def close(self) -> None:
        self._open_response.close()

    def _open(self, step: Open) -> Answer:
        try:
            if step.as_caller:
                response = self._open_response.enter_context(self._stream_as_caller(step))
            else:
                response = self._send_bare(step, Body(step.body) if step.body else None)
                self._open_response.callback(response.close)
        except self._library.HTTPStatusError as error:  # from a hook, or raise_on="any"
            return _answer(error.response)
        self._chunks = response.iter_bytes()
        return _answer(response)


class AsyncHttpxClient(_Httpx):
    _chunks: AsyncIterator[bytes]

    def __init__(self, client: Any) -> None:
        super().__init__(client)
        self._open_response = AsyncExitStack()

    async def perform(self, step: object) -> object:
        if isinstance(step, Read):
            try:
                return await anext(self._chunks, None)
            except self._library.RequestError as error:
                return Lost(error, sent=True)
        await self.close()
        if isinstance(step, Post):
            return _content(await self._client.post(step.url, json=step.json))
        return await self._open(step) if isinstance(step, Open) else None

    async def close(self) -> None:
        await self._open_response.aclose()

    async def _open(self, step: Open) -> Answer:
        stack = self._open_response
        try:
            if step.as_caller:
                response = await stack.enter_async_context(self._stream_as_caller(step))
            else:
                response = await self._send_bare(step, AsyncBody(step.body) if step.body else None)
                stack.push_async_callback(response.aclose)
        except self._library.HTTPStatusError as error:  # from a hook, or raise_on="any"
            return _answer(error.response)
        chunks = self._chunks = response.aiter_bytes()
        stack.push_async_callback(chunks.aclose)
        return _answer(response)


def _content(response: Any) -> bytes:
    response.raise_for_status()
    return bytes(response.content)


def _answer(response: Any) -> Answer:
    return Answer(response.status_code, response.headers, response.raise_for_status)
