"""The sandbox's uploads and downloads."""

import tracemalloc
from hashlib import sha256

import httpx
import pytest

from sume_transport.testing import Readings, _media, faults

from .plain import data, new_job, refusal, submit

PNG = {"content-type": "image/png"}


@pytest.fixture
def api(either_door):
    return either_door


@pytest.fixture
def keyless(sandbox, api):
    """A client with no credential, at the same door."""
    transport = sandbox.transport() if api.base_url.scheme == "https" else None
    with httpx.Client(transport=transport, verify=False) as client:
        yield client


def announce(api, size, path="/v1/files/generate-upload-url"):
    response = api.post(path, json={"content_type": "image/png", "size_bytes": size})
    assert response.status_code == 201
    return data(response)


def by_ticket(api, keyless, content):
    ticket = announce(api, len(content))
    method, url, headers = (ticket[f"upload_{part}"] for part in ("method", "url", "headers"))
    keyless.request(method, url, content=content, headers=headers).raise_for_status()
    return ticket["public_url"]


def as_asset(api, keyless, content):
    started = announce(api, len(content), "/v1/assets/upload-url")
    put, complete = started["upload"], f"/v1/assets/{started['asset']['id']}/complete"
    size = {"size_bytes": len(content)}
    assert started["asset"]["url"] is None
    assert api.post(complete, json=size).status_code == 409
    keyless.request(put["method"], put["url"], content=content, headers=put["headers"])
    assert refusal(api.post(complete, json={"size_bytes": 1})) == (400, "invalid_request")
    return data(api.post(complete, json=size))["asset"]["url"]


def directly(api, _keyless, content):
    return data(api.post("/v1/files/upload", content=content, headers=PNG))["public_url"]


def artifacts(api):
    return data(api.get(f"{new_job(api)}/result"))["result"]["artifacts"]


@pytest.mark.parametrize("upload", [by_ticket, as_asset, directly])
def test_each_upload_has_a_new_link_that_serves_its_bytes(sandbox, api, keyless, upload):
    first, second = (upload(api, keyless, b"pixels") for _ in range(2))

    served = keyless.get(first)

    assert first != second
    assert (served.content, served.headers["content-type"]) == (b"pixels", "image/png")
    recorded = [(each.url, each.size, each.sha256) for each in sandbox.uploads]
    assert recorded == [(link, 6, sha256(b"pixels").hexdigest()) for link in (first, second)]
    assert sandbox.ledger == []


def test_the_store_takes_only_what_was_signed(sandbox, api, keyless, clock):
    ticket = announce(api, 3)
    signed = ticket["upload_url"]

    def put(url=signed, content=b"abc", **headers):
        return keyless.put(url, content=content, headers=PNG | headers).status_code

    assert httpx.URL(signed).netloc != api.base_url.netloc
    assert put(authorization="Bearer key") == put(**{"x-api-key": "key"}) == 400
    assert put(signed.partition("?")[0]) == put(f"{signed}0") == 403
    assert put(content=b"abcd") == put(**{"content-type": "image/gif"}) == 403
    assert put(content=iter([b"abc"])) == 411
    assert (sandbox.uploads, keyless.get(ticket["public_url"]).status_code) == ([], 404)
    clock.elapsed = 900
    assert put() == put(content=b"xyz") == 200
    clock.elapsed = 901
    assert put() == 403
    assert keyless.get(ticket["public_url"]).content == b"xyz"


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(("size_bytes", size) for size in (None, 0, "3", True, (2 << 30) + 1)),
        *(("content_type", kind) for kind in (None, "png", "image/png\r\nx: y")),
    ],
)
def test_a_ticket_needs_a_size_and_a_content_type(client, field, value):
    file = {"content_type": "image/png", "size_bytes": 3, field: value}
    error = client.post("/v1/files/generate-upload-url", json=file).json()["error"]
    assert error["details"]["errors"][0]["path"] == field


@pytest.mark.anyio
async def test_an_async_upload_is_hashed_as_it_streams(sandbox):
    async def chunks():
        yield b"pix"
        yield b"els"

    await sandbox.async_client().post("/v1/files/upload", content=chunks(), headers=PNG)
    assert sandbox.uploads[0].sha256 == sha256(b"pixels").hexdigest()


def test_the_oldest_uploads_make_room(client, monkeypatch):
    monkeypatch.setattr(_media, "_MOST_KEPT_IN_ALL", 8)
    links = [directly(client, None, b"four") for _ in range(3)]
    assert [client.get(link).status_code for link in links] == [410, 200, 200]


def test_large_transfers_take_constant_memory(sandbox, api, keyless):
    sandbox.media_bytes = size = 32 << 20
    video, ticket = artifacts(api)[0], announce(api, size)
    headers = PNG | {"content-length": str(size)}
    tracemalloc.start()
    try:
        with keyless.stream("GET", video["url"]) as download:
            keyless.put(ticket["upload_url"], content=download.iter_bytes(), headers=headers)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < size / 8
    assert (sandbox.uploads[0].size, video["checksum_sha256"]) == (size, None)
    assert keyless.get(ticket["public_url"]).status_code == 410


def test_a_submit_may_name_any_link(client):
    assert submit(client, image_url="https://example.com/fox.png").status_code == 202


def test_every_artifact_is_a_different_file_that_matches_its_checksum(sandbox, api):
    sandbox.media_bytes = 150_000
    made = artifacts(api) + artifacts(api)
    digests = [sha256(api.get(artifact["url"]).content).hexdigest() for artifact in made]
    assert digests == [artifact["checksum_sha256"] for artifact in made]
    assert len(set(digests)) == 4
    assert [artifact["content_type"] for artifact in made] == ["video/mp4", "image/jpeg"] * 2


@pytest.mark.parametrize(
    ("asked", "status", "content_range", "part"),
    [
        ("bytes=65000-140000", 206, "bytes 65000-140000/150000", slice(65_000, 140_001)),
        ("bytes=70000-", 206, "bytes 70000-149999/150000", slice(70_000, None)),
        ("bytes=-10", 206, "bytes 149990-149999/150000", slice(-10, None)),
        ("bytes=0-999999", 206, "bytes 0-149999/150000", slice(None)),
        ("bytes=150000-", 416, "bytes */150000", slice(0)),
        *((ignored, 200, None, slice(None)) for ignored in ("bytes=5-1", "bytes=0-1,4-5", "all")),
    ],
)
def test_a_download_honours_a_range(sandbox, client, asked, status, content_range, part):
    sandbox.media_bytes = 150_000
    link = artifacts(client)[0]["url"]
    response = client.get(link, headers={"range": asked})
    assert (response.status_code, response.headers.get("content-range")) == (status, content_range)
    assert response.content == client.get(link).content[part]


def test_a_cut_download_resumes_only_while_the_file_is_the_same(sandbox, api):
    link, received = artifacts(api)[0]["url"], []
    sandbox.play(faults.cut_reply(), on="download")
    with api.stream("GET", link) as cut, pytest.raises(httpx.RemoteProtocolError):
        received.extend(cut.iter_bytes())
    start = b"".join(received)
    rest = {"range": f"bytes={len(start)}-", "if-range": cut.headers["etag"]}

    assert start + api.get(link, headers=rest).content == api.get(link).content

    sandbox.readings = Readings(serves_ranges=False)
    assert api.get(link, headers=rest).status_code == 200
    sandbox.readings, sandbox.media_bytes = Readings(), 2000
    assert api.get(link, headers=rest).status_code == 200
