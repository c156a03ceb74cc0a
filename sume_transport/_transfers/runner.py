"""Running a transfer's flow on the caller's client, under one span."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar, cast
from urllib.parse import urlsplit

from .._attach import is_session
from .._calls import origins, process
from .._flow.drivers import drive, drive_async
from .._flow.steps import Flow
from .._httpx.errors import library_of
from .steps import Context, Open, Transfer, origin_of

if TYPE_CHECKING:
    from .httpx_client import AsyncHttpxClient, HttpxClient
    from .requests_client import RequestsClient

T = TypeVar("T")


def run(name: str, client: Any, start: Callable[[Context], Transfer[T]]) -> T:
    adapter = _blocking_adapter(name, client)

    def perform(step: object) -> object:
        with _marked_as_transfer(step):
            return adapter.perform(step)

    try:
        with _traced(name, adapter) as context:
            return drive(cast(Flow[T], start(context)), process.current().clock, perform)
    finally:
        adapter.close()


async def run_async(name: str, client: Any, start: Callable[[Context], Transfer[T]]) -> T:
    adapter = _async_adapter(name, client)

    async def perform(step: object) -> object:
        with _marked_as_transfer(step):
            return await adapter.perform(step)

    try:
        with _traced(name, adapter) as context:
            flow = cast(Flow[T], start(context))
            return await drive_async(flow, process.current().clock, perform)
    finally:
        await adapter.close()


def _blocking_adapter(name: str, client: Any) -> "HttpxClient | RequestsClient":
    library = library_of(client)
    if library and isinstance(client, library.Client):
        from .httpx_client import HttpxClient

        return HttpxClient(client)
    if is_session(client):
        from .requests_client import RequestsClient

        return RequestsClient(client)
    raise TypeError(
        f"{name}() takes an httpx Client or a requests Session, not {type(client).__name__}. With"
        f" an AsyncClient, use {name}_async()."
    )


def _async_adapter(name: str, client: Any) -> "AsyncHttpxClient":
    library = library_of(client)
    if library and isinstance(client, library.AsyncClient):
        from .httpx_client import AsyncHttpxClient

        return AsyncHttpxClient(client)
    raise TypeError(
        f"{name}_async() takes an httpx AsyncClient, not {type(client).__name__}. With a Client or"
        f" a Session, use {name}()."
    )


@contextmanager
def _traced(
    name: str, adapter: "HttpxClient | AsyncHttpxClient | RequestsClient"
) -> Iterator[Context]:
    guard = adapter.guard
    if guard is None:
        raise TypeError(f"{name}() needs a client that has been through enable(client)")
    origin = origin_of(adapter.base_url)
    path = urlsplit(adapter.base_url).path
    root = guard.origins.root_of(origin, path) if origin else guard.origins.default_root
    if root is None and name == "upload":
        raise ValueError(
            f"{origin} is not known as Sume. If it is, name it in base_url= or SUME_API_BASE_URL."
        )
    monotonic = process.current().clock.monotonic
    with guard.telemetry.start(f"{name}_file", monotonic) as trace, trace.as_parent():
        yield Context(root or "", guard.settings, trace)


@contextmanager
def _marked_as_transfer(step: object) -> Iterator[None]:
    """Whatever the host, the transport is to retry the request and keep its link out of sight."""
    token = origins.transferring_to.set(origin_of(step.url) if isinstance(step, Open) else None)
    try:
        yield
    finally:
        origins.transferring_to.reset(token)
