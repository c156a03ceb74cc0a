"""What is particular to httpx: other transports under us, and cancellation."""

import gc
import ssl
import tracemalloc

import anyio
import h2.exceptions
import httpx
import pytest
from httpx_aiohttp import HttpxAiohttpClient
from opentelemetry.trace import StatusCode

import sume_transport
from sume_transport import SumeTransport, enable
from sume_transport._clients import httpx as our_httpx
from sume_transport.testing import faults

from ..support import API, AUTH, FOX, MUSIC, VIDEO, http, readings


@readings(dedupes_all_routes=[False])
@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_aiohttp_calls_a_lost_reply_a_connect_error(sandbox, url, skipping):
    sandbox.play(faults.drop_reply())
    async with enable(HttpxAiohttpClient(base_url=url, headers=AUTH), base_url=url) as client:
        with pytest.raises(httpx.ConnectError, match="may exist"):
            await client.post(MUSIC, json=FOX)
        assert (await sume_transport.run_async(client, MUSIC, json=FOX)).id == sandbox.ledger[0].id
    assert sandbox.charges == 1


@readings(dedupes_all_routes=[False])
def test_an_unknown_transport_is_not_believed_inside_a_known_one(sandbox, skipping):
    class Misreporting(http.BaseTransport):
        def handle_request(self, request):
            sandbox.transport(http).handle_request(request)
            raise http.ConnectError("lost")

    client = enable(http.Client(transport=SumeTransport(Misreporting()), headers=AUTH))
    with pytest.raises(http.ConnectError):
        client.post(API + MUSIC, json=FOX)
    assert sandbox.charges == 1


def failing_once_with(error, sandbox):
    errors = [error]

    def answer(request):
        if errors:
            raise errors.pop()
        return sandbox.transport(http).handle_request(request)

    return enable(http.Client(transport=http.MockTransport(answer), base_url=API, headers=AUTH))


@pytest.mark.parametrize(
    "error",
    [
        http.ProxyError("502 Bad Gateway"),
        http.CloseError(""),
        http.DecodingError(""),
        http.LocalProtocolError("Invalid input SEND_HEADERS in state ConnectionState.CLOSED"),
        ssl.SSLEOFError(),
        BrokenPipeError(),
        anyio.EndOfStream(),
        anyio.BrokenResourceError(),
        anyio.ClosedResourceError(),
        h2.exceptions.StreamClosedError(1),
    ],
    ids=lambda error: type(error).__name__,
)
def test_a_fault_of_the_connection_is_retried_whatever_its_class(sandbox, skipping, error):
    response = failing_once_with(error, sandbox).post(VIDEO, json=FOX)
    assert response.extensions["sume"].attempts == 2


@pytest.mark.parametrize(
    "error",
    [
        http.UnsupportedProtocol(""),
        http.LocalProtocolError(""),
        TimeoutError(),
        FileNotFoundError(),
    ],
    ids=repr,
)
def test_any_other_error_is_raised_at_once(sandbox, skipping, error):
    with pytest.raises(type(error)):
        failing_once_with(error, sandbox).post(VIDEO, json=FOX)
    assert sandbox.requests == []


@pytest.mark.anyio
async def test_a_cancelled_attempt_is_no_error(sandbox, url, spans):
    sandbox.play(faults.hang())
    async with http.AsyncClient(base_url=url, headers=AUTH, verify=False) as client:
        enable(client, base_url=url, tracer_provider=spans.provider)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(client.post, VIDEO)
            while not sandbox.ledger:
                await anyio.sleep(0.005)
            tasks.cancel_scope.cancel()
    statuses = {span.name: span.status.status_code for span in spans.get_finished_spans()}
    assert statuses == {"POST": StatusCode.UNSET, "sume.submit": StatusCode.UNSET}


@pytest.mark.slow
@pytest.mark.parametrize("traced", [False, True])
def test_short_lived_clients_leave_nothing_behind(sandbox, spans, traced):
    def come_and_go(clients):
        for _ in range(clients):
            client = http.Client(transport=sandbox.transport(http))
            enable(client, tracer_provider=spans.provider if traced else None).close()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    come_and_go(1)
    tracemalloc.start()
    try:
        before = come_and_go(100)
        assert come_and_go(500) - before < 500 * 50
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["_SENDS", "_TRANSPORT", "_SOURCE"])
def test_each_private_name_is_checked_at_enable(sandbox, monkeypatch, name):
    our_httpx._check_streams.cache_clear()
    monkeypatch.setattr(our_httpx, name, "_renamed")
    with pytest.raises(RuntimeError, match="has no _renamed"):
        enable(http.Client(transport=sandbox.transport(http)))
