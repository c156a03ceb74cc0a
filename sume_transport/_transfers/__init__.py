"""What `upload` and `download` share.

Their requests go through the caller's own client, so its guard retries them, traces them and hashes
what is uploaded.
"""

from collections.abc import Mapping
from typing import Any

from .._calls import process
from .._clients.client import Client
from .._sume import origins
from .._telemetry import Trace


def start_trace(client: Client) -> Trace:
    """Returns the one span that a whole transfer goes under."""
    telemetry = client.guard(client.base_url).telemetry
    return telemetry.start(f"{client.function}_file", process.current().clock.monotonic)


async def open_link(
    client: Client,
    method: str,
    link: str,
    headers: Mapping[str, str],
    body: Any = None,
    *,
    as_caller: bool = False,
) -> Any:
    """Close the client's open response, and return the one to this request, with its body unread.

    A link may be any store's or CDN's. So the guard is told that its host is part of a transfer,
    and that it must retry the request and keep the link out of sight.
    """
    await client.close()
    token = origins.transferring_to.set(origin_of(link))
    try:
        return await client.open(method, link, headers, body, as_caller=as_caller)
    finally:
        origins.transferring_to.reset(token)


def origin_of(link: str) -> str | None:
    """None unless it is an HTTP URL."""
    try:
        return origins.split(link)[0] if link.isprintable() else None
    except ValueError:
        return None
