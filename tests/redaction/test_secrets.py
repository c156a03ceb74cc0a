"""Planted secrets, followed through whole calls with every logger at DEBUG."""

import logging
import pickle
import socket
import threading
import traceback
from contextlib import contextmanager, suppress
from urllib.parse import parse_qs

import h2.config
import h2.connection
import h2.events
import pytest

import sume_transport
from sume_transport.testing import Sandbox, faults

from ..support import API, FOX, VIDEO, Caller, http

ODD_KEY = "a-key-of-no-known-shape-0123456789"
MEDIA_ID = "artf_" + "Planted_" * 4
MEDIA = f"https://media.sume.com/artifacts/{MEDIA_ID}/video.mp4"
SIGNATURE = "5167" * 16
SIGNED = f"https://x.r2.cloudflarestorage.com/in.png?X-Amz-Signature={SIGNATURE}"


@contextmanager
def serve_http2(sandbox):
    """One connection of cleartext HTTP/2."""

    def converse(listener):
        peer, _ = listener.accept()
        config = h2.config.H2Configuration(client_side=False, header_encoding="utf-8")
        connection, requests = h2.connection.H2Connection(config), {}
        connection.initiate_connection()
        with peer, suppress(ConnectionError):
            while data := peer.recv(65536):
                for event in connection.receive_data(data):
                    if isinstance(event, h2.events.RequestReceived):
                        requests[event.stream_id] = dict(event.headers), bytearray()
                    elif isinstance(event, h2.events.DataReceived):
                        requests[event.stream_id][1].extend(event.data)
                    elif isinstance(event, h2.events.StreamEnded):
                        answer(connection, event.stream_id, *requests[event.stream_id])
                peer.sendall(connection.data_to_send())

    def answer(connection, stream, headers, body):
        target = url + headers[":path"]
        reply = sandbox.begin(headers[":method"], target, headers, bytes(body), hosts_media=True)
        connection.send_headers(stream, [(":status", str(reply.status)), *reply.headers.items()])
        connection.send_data(stream, reply.body, end_stream=True)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        threading.Thread(target=converse, args=[listener], daemon=True).start()
        yield url


@pytest.mark.parametrize("version", ["HTTP/1.1", "HTTP/2"])
@pytest.mark.parametrize(
    "headers", [{"authorization": f"Bearer {Sandbox.API_KEY}"}, {"x-api-key": ODD_KEY}], ids=str
)
def test_no_secret_reaches_a_log_span_error_pickle_or_journal(
    sandbox, skipping, portal, spans, caplog, tmp_path, headers, version
):
    caplog.set_level(logging.DEBUG)
    secret = next(iter(headers.values())).removeprefix("Bearer ")
    echo = f"cannot fetch {MEDIA} or {SIGNED} with {secret}"
    errors = []

    def fails(call):
        with pytest.raises(sume_transport.SumeError) as raised:
            call()
        errors.append(raised.value)

    two = version == "HTTP/2"
    with serve_http2(sandbox) if two else sandbox.serve() as url:
        kind = http.AsyncClient if portal else http.Client
        client = kind(base_url=url, headers=headers, http1=not two, http2=two, verify=False)
        caller = Caller(
            sume_transport.enable(client, base_url=url, tracer_provider=spans.provider), portal
        )
        body = {**FOX, "image_url": MEDIA, "mask_url": SIGNED}

        link = caller.run(json=body).artifacts[0]["url"]
        assert caller.get(link).http_version == version
        file = {"content_type": "image/png", "size_bytes": 6}
        signed = caller.post("/v1/files/generate-upload-url", json=file).json()["data"][
            "upload_url"
        ]
        sandbox.play(faults.reply(302, headers={"location": SIGNED}), on="download")
        fails(lambda: caller.get(link).raise_for_status())
        sandbox.play(faults.reply(403, echo), on="upload")
        fails(lambda: caller.request("PUT", signed, content=b"pixels").raise_for_status())
        sandbox.play(faults.error("invalid_request", message=echo))
        fails(lambda: caller.submit(json=body).raise_for_status())
        sandbox.fail_next("queue", public_reason=echo, message=echo)
        with sume_transport.operation(MEDIA):
            fails(lambda: caller.run(f"{VIDEO}?token={SIGNATURE}", json=body, resubmits=0))
        caller.close()

    places = {
        "log": caplog.text + "".join(repr(vars(record)) for record in caplog.records),
        "span": "".join(span.to_json() for span in spans.get_finished_spans()),
        "error": "".join(f"{traceback.format_exception(e)} {e!r} {e.report()}" for e in errors),
        "pickle": str(pickle.dumps(errors)),
        "journal": "".join(str(file.read_bytes()) for file in tmp_path.glob("journal*")),
    }
    planted = [secret, MEDIA_ID, SIGNATURE, link.split("/")[-2], signed.rpartition("=")[2]]
    assert all(sandbox.ledger[-1].id in text for text in places.values())
    assert [(place, s) for place, text in places.items() for s in planted if s in text] == []
    assert "a fox" not in places["journal"] + places["span"]
    assert ("hpack" in caplog.text) == two


@pytest.mark.parametrize(
    "headers",
    [
        {"authorization": f"Bearer {ODD_KEY}\n"},
        {"x-api-key": f"{ODD_KEY}\r\n"},
        {"x-api-key": f" {ODD_KEY}"},
        {"x-api-key": f"\ufeff{ODD_KEY}".encode()},
        {"authorization": "Bearer "},
    ],
)
def test_a_key_read_from_a_file_newline_and_all(sandbox, connect, spans, headers):
    with pytest.raises(http.LocalProtocolError, match=r"strip\(\)") as raised:
        connect({"headers": headers}, tracer_provider=spans.provider).submit()
    shown = f"{traceback.format_exception(raised.value)} {pickle.dumps(raised.value)}"
    assert ODD_KEY not in shown
    assert (sandbox.requests, sume_transport.pending()) == ([], [])


def test_the_causes_of_a_network_error_are_clean(skipping):
    def fail(request):
        try:
            raise OSError(f"cannot send {request.headers['x-api-key']}")
        except OSError as cause:
            raise http.ProxyError(f"to {MEDIA}") from cause

    client = sume_transport.enable(http.Client(transport=http.MockTransport(fail)))
    with pytest.raises(http.ProxyError) as raised:
        client.post(API + VIDEO, headers={"x-api-key": ODD_KEY})
    shown = "".join(traceback.format_exception(raised.value))
    assert "cannot send" in shown and ODD_KEY not in shown and MEDIA_ID not in shown


def test_a_signed_query_is_hidden_once_it_has_been_parsed(caplog):
    sume_transport.SumeTransport()
    query = http.URL(SIGNED).params
    logging.getLogger("app").warning("%s %s", dict(query), parse_qs(str(query)))
    assert "X-Amz-Signature" in caplog.text and SIGNATURE not in caplog.text


@pytest.mark.parametrize("redact_logs", [False, True])
def test_logs_are_redacted_from_the_moment_a_transport_exists(caplog, redact_logs):
    sume_transport.SumeTransport(redact_logs=redact_logs)
    logging.getLogger("app").warning(MEDIA)
    assert (MEDIA_ID in caplog.text) is not redact_logs
