"""The two public transports."""

import threading
from typing import Any, Self, Unpack

import httpx

from .._settings import Options, Settings
from . import httpx_of
from .admission import Guard
from .httpx import Guarded


class _Transport(Guarded):
    _sends_with: str

    def __init__(self, inner: Any = None, **settings: Unpack[Options]) -> None:
        if inner is not None and not hasattr(inner, self._sends_with):
            raise TypeError(
                f"inner must be a transport with {self._sends_with}(), not {type(inner).__name__}."
                " For a client, use enable(client)."
            )
        super().__init__(inner, Guard(Settings(), settings, "transport"))
        self._default_client: Any = None
        self._making_client = threading.Lock()

    def _default_inner(self, request: Any, client_class: str) -> Any:
        if self.inner is not None:  # and only falsy, as an empty recorder may be
            return self.inner
        # A client that is given a transport ignores HTTPS_PROXY and NO_PROXY. This one reads them.
        with self._making_client:
            self._default_client = (
                self._default_client or getattr(httpx_of(request), client_class)()
            )
        return self._default_client._transport_for_url(request.url)


class SumeTransport(_Transport, httpx.BaseTransport):
    """Makes a client's Sume calls safe: `httpx.Client(transport=SumeTransport(inner))`.

    It takes the settings of `enable`, which is simpler where you have the client.
    """

    _sends_with = "handle_request"

    def __enter__(self) -> Self:
        if self.inner is not None:
            self.inner.__enter__()
        return self

    def close(self) -> None:
        if owned := self.inner or self._default_client:
            owned.close()


class AsyncSumeTransport(_Transport, httpx.AsyncBaseTransport):
    """`SumeTransport` for an `AsyncClient`, on asyncio or trio."""

    _sends_with = "handle_async_request"

    async def __aenter__(self) -> Self:
        if self.inner is not None:
            await self.inner.__aenter__()
        return self

    async def aclose(self) -> None:
        if owned := self.inner or self._default_client:
            await owned.aclose()
