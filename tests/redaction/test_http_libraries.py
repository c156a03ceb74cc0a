"""What the real HTTP stack logs when the root logger is at DEBUG."""

import importlib
import logging

import h2.config
import h2.connection
import h2.events
import hpack
import pytest

from .planted import KEY, MEDIA_URL, OPAQUE, SECRET, SIGNED_URL

pytestmark = pytest.mark.usefixtures("redacting")

HEADERS = [
    (":method", "GET"),
    (":scheme", "https"),
    (":authority", "media.sume.com"),
    (":path", f"/artifacts/artf_{SECRET}/video.mp4"),
    ("authorization", f"Bearer {OPAQUE}"),
    ("x-api-key", OPAQUE),
    ("referer", SIGNED_URL),
]


@pytest.fixture(autouse=True)
def _debug(caplog):
    caplog.set_level(logging.DEBUG)


def everything(caplog):
    return caplog.text + "".join(str(vars(record)) for record in caplog.records)


def test_http2_headers_leave_nothing_readable_or_decodable(caplog):
    client = h2.connection.H2Connection()
    server = h2.connection.H2Connection(h2.config.H2Configuration(client_side=False))
    client.initiate_connection()
    for stream in (1, 3):  # the second time, headers are sent as indexes into a table
        client.send_headers(stream, HEADERS, end_stream=True)
    events = server.receive_data(client.data_to_send())
    client.encoder.header_table_size = 1  # too small for any header, so each is evicted

    received = [event.headers for event in events if isinstance(event, h2.events.RequestReceived)]
    assert received == 2 * [[(name.encode(), value.encode()) for name, value in HEADERS]]
    steps = {message.split()[0] for message in caplog.messages}
    assert steps >= {"Adding", "Encoded", "Decoding", "Decoded", "Evicting"}
    assert SECRET not in everything(caplog)
    # Huffman-coded bytes are the only ones that would print with escapes.
    assert "\\x" not in everything(caplog)
    assert not any(isinstance(a, memoryview) for record in caplog.records for a in record.args)


def test_a_header_block_that_is_not_huffman_coded(caplog):
    block = hpack.Encoder().encode(HEADERS, huffman=False)
    assert hpack.Decoder().decode(block) == HEADERS
    assert SECRET not in everything(caplog)


@pytest.mark.parametrize("suffix", ["", "2"])
def test_a_redirect_to_a_signed_url(caplog, suffix):
    httpx = importlib.import_module(f"httpx{suffix}")
    httpcore = importlib.import_module(f"httpcore{suffix}")
    reply = f"HTTP/1.1 302 Found\r\nLocation: {SIGNED_URL}\r\nContent-Length: 0\r\n\r\n"
    transport = httpx.HTTPTransport(verify=False)
    transport._pool = httpcore.ConnectionPool(
        network_backend=httpcore.MockBackend([reply.encode()])
    )

    with httpx.Client(transport=transport) as client:
        response = client.get(MEDIA_URL.replace("https", "http"), headers={"x-api-key": KEY})

    assert response.headers["location"] == SIGNED_URL
    assert {record.name for record in caplog.records} >= {
        f"httpx{suffix}",
        f"httpcore{suffix}.http11",
    }
    assert "r2.example/in.png" in caplog.text
    assert SECRET not in everything(caplog)
