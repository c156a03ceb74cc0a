"""Transfers as the manual writes them, and beside the libraries that applications have."""

import re

import httpx
import pytest
import requests
from authlib.integrations import httpx_client, requests_client
from opentelemetry.instrumentation.httpx import HTTPXClientInstrumentor
from opentelemetry.instrumentation.requests import RequestsInstrumentor
from opentelemetry.instrumentation.urllib3 import URLLib3Instrumentor

import sume_transport
from sume_transport.testing import Sandbox, faults

from ..support import AUTH, ROOT


def test_the_manuals_example_runs_in_process(sandbox, skipping, folder, monkeypatch):
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/jobs.md").read_text(), re.S)
    monkeypatch.chdir(folder)
    (folder / "photo.png").write_bytes(b"a photo")

    with sume_transport.enable(sandbox.client()) as client:
        exec(example, {"sume_transport": sume_transport, "client": client})

    assert sandbox.ledger[0].body["image_url"] == sandbox.uploads[0].url
    assert (folder / "videos" / "clip.mp4").stat().st_size == sandbox.media_bytes


@pytest.mark.parametrize("kind", [httpx_client.OAuth2Client, requests_client.OAuth2Session])
def test_an_oauth_token_goes_to_the_api_alone(sandbox, url, skipping, folder, kind):
    sume_transport.install(base_url=url)
    with kind(token={"access_token": Sandbox.API_KEY, "token_type": "Bearer"}) as client:
        link = sume_transport.upload(client, b"a photo")
        assert sume_transport.download(client, link, folder / "copy").read_bytes() == b"a photo"

    assert ["authorization" in each.headers for each in sandbox.requests] == [True, False, True]


@pytest.mark.parametrize("kind", [httpx.Client, requests.Session])
def test_other_tracers_export_no_link(sandbox, url, skipping, spans, host, folder, request, kind):
    for tracer in (HTTPXClientInstrumentor(), RequestsInstrumentor(), URLLib3Instrumentor()):
        tracer.instrument(tracer_provider=spans.provider)
        request.addfinalizer(tracer.uninstrument)
    sandbox.play(faults.reply(302, headers={"location": host.link}), on="download")
    host.script.append((200, {}, b"a photo"))

    with sume_transport.enable(kind(), base_url=url, tracer_provider=spans.provider) as client:
        client.headers.update(AUTH)
        link = sume_transport.upload(client, b"a photo")
        sume_transport.download(client, link, folder / "copy")

    finished = spans.get_finished_spans()
    assert [span.name for span in finished if span.kind.name == "CLIENT"] == [
        *("POST", "PUT", "GET", "GET")
    ]
    assert not re.search("asset_|hush-hush", "".join(span.to_json() for span in finished))
