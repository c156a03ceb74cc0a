"""`upload`, on every kind of client."""

import hashlib
import json
import logging
import os
import threading
import traceback

import pytest

import sume_transport
from sume_transport._transfers.upload import Source
from sume_transport.testing import Sandbox, faults

from ..support import AUTH, VIDEO, http, skip

PNG = b"\x89PNG\r\n\x1a\n" + bytes(range(256)) * 3000
JPEG = b"\xff\xd8\xff\xe0\x00\x10JFIF"
MP4 = b"\x00\x00\x00\x18ftypisom"


@pytest.fixture
def photo(folder):
    (folder / "photo.png").write_bytes(PNG)
    return folder / "photo.png"


@pytest.fixture
def client(sandbox, skipping):
    with sume_transport.enable(sandbox.client()) as enabled:
        yield enabled


def puts(sandbox):
    return [request for request in sandbox.requests if request.method == "PUT"]


def test_a_path_or_bytes_arrives_whole_and_gives_its_link(sandbox, mover, photo):
    links = [mover.upload(file) for file in (photo, str(photo), PNG, bytearray(PNG))]

    assert links == [upload.url for upload in sandbox.uploads]
    arrived = {(each.content_type, each.size, each.sha256) for each in sandbox.uploads}
    assert arrived == {("image/png", len(PNG), hashlib.sha256(PNG).hexdigest())}


def test_a_replay_knows_an_upload_by_its_content(sandbox, url, mover, photo):
    for file in (photo, PNG, PNG + b"retouched"):
        with sume_transport.replay("catalogue"):
            mover.run(url + VIDEO, json={"image_url": mover.upload(file)})

    assert len({upload.url for upload in sandbox.uploads}) == 3
    assert sandbox.charges == 2


def test_faults_at_each_step_are_retried_with_the_same_bytes(sandbox, mover, photo):
    sandbox.play(faults.drop_reply(), faults.reply(503), on="other")
    sandbox.play(faults.drop_request(), faults.reply(500), on="upload")

    link = mover.upload(photo)

    [upload] = sandbox.uploads
    assert (upload.url, upload.sha256) == (link, hashlib.sha256(PNG).hexdigest())
    assert len(puts(sandbox)) == 3


def test_a_ticket_that_expires_is_replaced(sandbox, mover, photo, monkeypatch):
    seek, delays = Source.seek, [1000]

    def slow_start(*arguments):
        skip(delays.pop() if delays else 0)
        return seek(*arguments)

    monkeypatch.setattr(Source, "seek", slow_start)

    assert mover.upload(photo) == sandbox.uploads[0].url
    assert [put.status for put in puts(sandbox)] == [403, 200]


def sign(request):
    request.headers["x-api-key"] = Sandbox.API_KEY
    request.headers["x-gateway-token"] = "private"
    return request


@pytest.mark.parametrize(
    "options",
    [
        {"headers": {**AUTH, "x-gateway-token": "private", "cookie": "private"}},
        {"headers": {"x-api-key": Sandbox.API_KEY}, "params": {"tenant": "private"}},
        {"headers": {}, "auth": sign},
    ],
    ids=["headers", "params", "auth"],
)
def test_the_store_gets_nothing_that_is_meant_for_the_api(sandbox, make_mover, options):
    make_mover(**options).upload(PNG)

    ticket, put = sandbox.requests
    assert Sandbox.API_KEY in str(ticket.headers)
    assert Sandbox.API_KEY not in str(put.headers)
    assert "private" not in f"{put.headers} {put.query}"


@pytest.mark.parametrize("fault", [faults.reply(403), faults.reply(307), faults.drop_request()])
def test_a_failure_shows_no_link_in_its_error_log_or_span(
    sandbox, make_mover, spans, caplog, fault
):
    caplog.set_level(logging.DEBUG)
    mover = make_mover(tracer_provider=spans.provider, max_attempts=2)
    sandbox.play(fault, fault, on="upload")

    with pytest.raises((mover.errors, sume_transport.SumeError)) as raised:
        mover.upload(PNG)

    exported = {span.name: span.to_json() for span in spans.get_finished_spans()}
    shown = "".join([*traceback.format_exception(raised.value), caplog.text, *exported.values()])
    assert '"ERROR"' in exported["sume.upload_file"]
    for put in puts(sandbox):
        assert put.path.split("/")[2] not in shown
        assert put.query["X-Amz-Signature"] not in shown
    assert puts(sandbox)


def test_a_refused_ticket_raises_with_its_next_step(sandbox, mover):
    sandbox.play(faults.error("unauthorized"), on="other")
    with pytest.raises(mover.errors, match=r"req_.*Next step, fix_auth"):
        mover.upload(PNG)
    assert not puts(sandbox)


@pytest.mark.parametrize("body", ["<html>", {"data": {"public_url": "x", "upload_url": "ftp://x"}}])
def test_an_answer_with_no_ticket_in_it_is_an_error(sandbox, client, body):
    sandbox.play(faults.reply(200, body), on="other")
    with pytest.raises(sume_transport.SumeError, match="did not say where to upload"):
        sume_transport.upload(client, PNG)


@pytest.mark.parametrize("size", [10, len(PNG) + 10])
def test_a_file_that_changes_on_its_way_is_not_uploaded(sandbox, make_mover, photo, size):
    def sign_and_change_the_file(request):
        os.truncate(photo, size)
        return sign(request)

    with pytest.raises(sume_transport.SumeError, match=r"photo\.png' changed while"):
        make_mover(headers={}, auth=sign_and_change_the_file).upload(photo)
    assert not sandbox.uploads


@pytest.mark.parametrize("make_mover", ["asyncio", "trio"], indirect=True)
def test_an_event_loop_never_reads_the_file(mover, photo, monkeypatch):
    read, readers = Source.read, set()

    def watched(*arguments):
        readers.add(threading.current_thread())
        return read(*arguments)

    monkeypatch.setattr(Source, "read", watched)
    mover.upload(photo)

    assert readers and mover.portal.call(threading.current_thread) not in readers


def test_what_cannot_be_uploaded_is_named_before_anything_is_sent(sandbox, mover, folder):
    (folder / "empty.png").touch()
    (folder / "huge.mp4").touch()
    os.truncate(folder / "huge.mp4", 2 * 1024**3 + 1)
    os.mkfifo(folder / "pipe")
    for file, kind, words in [
        (folder / "missing.png", FileNotFoundError, "missing.png"),
        (folder, IsADirectoryError, "not a folder"),
        (folder / "pipe", OSError, "not a pipe"),
        (folder / "empty.png", ValueError, "empty.png' is empty"),
        (b"", ValueError, "is empty"),
        (folder / "huge.mp4", ValueError, "2,147,483,649 bytes.*2 GiB"),
        ("https://example.com/a.png", ValueError, "A link can go in a submit as it is"),
        (None, TypeError, "a path or bytes, not NoneType"),
    ]:
        with pytest.raises(kind, match=words):
            mover.upload(file)
    assert sandbox.requests == []


@pytest.mark.parametrize(
    ("name", "content", "content_type"),
    [
        ("saved from a browser.png", JPEG, "image/jpeg"),
        ("IMG_0001.JPG", JPEG, "image/jpeg"),
        ("猫 #1?%20.webp", b"RIFF\n\0\0\0WEBPVP8 ", "image/webp"),
        ("IMG_0001.HEIC", b"\0\0\0\x18ftypheic", "image/heic"),
        ("clip", MP4, "video/mp4"),
        ("clip.bin", MP4, "video/mp4"),
        ("clip.MOV", MP4, "video/quicktime"),
        ("voice.wav", b"RIFF\0\0\0\0WAVEfmt ", "audio/wav"),
        ("song", b"ID3\x04", "audio/mpeg"),
        ("logo.svg", b"<svg/>", "image/svg+xml"),
        ("logo.svg.gz", b"\x1f\x8b", "application/octet-stream"),
        (os.fsdecode(b"caf\xe9"), b"?", "application/octet-stream"),
    ],
)
def test_the_content_type_is_worked_out(sandbox, client, folder, name, content, content_type):
    (folder / name).write_bytes(content)
    sume_transport.upload(client, folder / name)
    assert sandbox.uploads[0].content_type == content_type


def branded(major, *compatible):
    box = b"ftyp" + major + bytes(4) + b"".join(compatible)
    return (len(box) + 4).to_bytes(4) + box + b"\0\0\0\x0cfreeavif"  # the next box is no brand


@pytest.mark.parametrize(
    ("content", "content_type", "extension"),
    [
        (branded(b"mif1", b"mif1", b"heic"), "image/heic", ".heic"),
        (branded(b"mif1", b"mif1", b"miaf", b"avif"), "image/avif", ".avif"),
        (branded(b"heis", b"mif1"), "image/heic", ".heic"),
        (branded(b"mif1", b"mif1"), "image/heif", ".heif"),
        (branded(b"msf1", b"msf1", b"hevc"), "image/heic-sequence", ".heics"),
        (branded(b"msf1", b"iso8"), "image/heif-sequence", ".heifs"),
        (branded(b"crx ", b"isom"), "image/x-canon-cr3", ".cr3"),
        (branded(b"M4B ", b"isom"), "audio/mp4", ".m4a"),
        (branded(b"mp42", b"M4A ", b"isom"), "audio/mp4", ".m4a"),
        (branded(b"M4V ", b"M4V ", b"M4A ", b"mp42"), "video/mp4", ".mp4"),
        (branded(b"iso5", b"iso6"), "video/mp4", ".mp4"),
        (branded(b"3gp4", b"isom"), "video/3gpp", ".3gp"),
        (b"\x1a\x45\xdf\xa3\xa3\x42\x82\x88matroska", "video/x-matroska", ".mkv"),
        (b"\x1a\x45\xdf\xa3\x9f\x42\x82\x84webm", "video/webm", ".webm"),
        (b"OggS" + bytes(24) + b"\x80theora", "video/ogg", ".ogv"),
        (b"RIFF\0\0\0\0AVI LIST", "video/x-msvideo", ".avi"),
        (b"RIFF\0\0\0\0WAVEfmt ", "audio/wav", ".wav"),
        (b"RF64\xff\xff\xff\xffWAVEds64", "audio/wav", ".wav"),
        (b"\xff\xf1\x50\x80", "audio/aac", ".aac"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bytes_alone_give_the_type_and_the_extension(
    sandbox, client, folder, monkeypatch, content, content_type, extension
):
    monkeypatch.chdir(folder)
    (folder / "nameless").write_bytes(content)

    sume_transport.upload(client, content)
    sume_transport.upload(client, "nameless")

    assert [upload.content_type for upload in sandbox.uploads] == [content_type] * 2
    assert json.loads(sandbox.requests[-2].body)["filename"].endswith(extension)


def test_a_type_that_nobody_has_registered_still_gets_an_extension(
    sandbox, client, photo, monkeypatch
):
    monkeypatch.chdir(photo.parent)
    sume_transport.upload(client, photo.name, content_type="image/x-our-own")
    assert json.loads(sandbox.requests[0].body)["filename"].endswith(".png")


def test_a_content_type_that_is_given_wins_and_a_tilde_is_home(sandbox, client, photo, monkeypatch):
    monkeypatch.setenv("HOME", str(photo.parent))
    sume_transport.upload(client, "~/photo.png", content_type="image/apng")
    assert sandbox.uploads[0].content_type == "image/apng"


def test_the_wrong_client_is_named(sandbox):
    with pytest.raises(TypeError, match="through enable"):
        sume_transport.upload(sandbox.client(), PNG)
    with pytest.raises(TypeError, match=r"use upload_async\(\)"):
        sume_transport.upload(sandbox.async_client(), PNG)
    elsewhere = sume_transport.enable(http.Client(base_url="http://127.0.0.1:9", verify=False))
    with pytest.raises(ValueError, match="not known as Sume"):
        sume_transport.upload(elsewhere, PNG)
