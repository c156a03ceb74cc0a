"""This library and its peers behind one interface, each set up as well as it can be."""

import hashlib
import logging
import time
import uuid
from contextlib import nullcontext, suppress

import httpx
import sume_client
from httpx_retries import Retry, RetryTransport
from sume_client.http.retry import DEFAULT_RETRYABLE_STATUS_CODES, ExponentialBackoffRetry
from sume_client.http.transport import AsyncHttpTransport, HttpTransport

import sume_transport
from sume_transport.testing import Sandbox

AUTHORIZATION = {"authorization": f"Bearer {Sandbox.API_KEY}"}
VIDEO = "/v1/video-router/generate"
IMAGE = "/v1/image-router/generate"
FOX = {"model": "seedance-2.5", "prompt": "A red fox crosses a frozen lake at dawn"}
TRIES = 6  # this library's default
POLL_SECONDS = 0.1


class PlainHttpx:
    name = "httpx"

    def __init__(self, url, journal, transport=None, tries=TRIES):
        """`journal` is for this library alone, and `tries` for its peers alone."""
        self.url, self.journal, self.tries = url, journal, tries
        self.client = self.make(httpx.Client, transport)
        self.async_client = self.make(httpx.AsyncClient, transport)

    def make(self, kind, transport):
        return kind(transport=transport, base_url=self.url, headers=AUTHORIZATION, timeout=90)

    def headers_for(self, body):
        return {}

    def one_run(self):
        """What goes round the whole program."""
        return nullcontext()

    def submit(self, body, path=VIDEO):
        return data(self.client.post(path, json=body, headers=self.headers_for(body)))["request_id"]

    async def submit_async(self, body):
        response = await self.async_client.post(VIDEO, json=body, headers=self.headers_for(body))
        return data(response)["request_id"]

    def status(self, job_id):
        return data(self.client.get(f"/v1/jobs/{job_id}/status"))["sume_status"]

    async def status_async(self, job_id):
        return data(await self.async_client.get(f"/v1/jobs/{job_id}/status"))["sume_status"]

    def wait(self, job_id):
        while (status := self.status(job_id)) in ("queued", "processing"):
            time.sleep(POLL_SECONDS)
        return status

    def upload(self, photo):
        description = {"content_type": "image/png", "size_bytes": len(photo)}
        ticket = data(self.client.post("/v1/files/generate-upload-url", json=description))
        # Not client.put(), which would send the API key to the store.
        put = httpx.Request(
            "PUT", ticket["upload_url"], content=photo, headers=ticket["upload_headers"]
        )
        self.client.send(put).raise_for_status()
        return ticket["public_url"]

    def link_of(self, job_id):
        return data(self.client.get(f"/v1/jobs/{job_id}/result"))["result"]["artifacts"][0]["url"]

    def download(self, link):
        return self.client.get(link).raise_for_status().content


class Ours(PlainHttpx):
    name = "sume_transport"
    resume = False

    def make(self, kind, transport):
        logging.getLogger("sume_transport").setLevel(logging.ERROR)  # each takeover would warn
        client = super().make(kind, transport)
        settings = {"base_url": self.url, "journal": self.journal, "resume": self.resume}
        return sume_transport.enable(client, **settings)


class OursWithResume(Ours):
    name = "sume_transport, `resume=True`"
    resume = True


class OursWithReplay(Ours):
    name = "sume_transport, in `replay`"

    def one_run(self):
        return sume_transport.replay("comparison")


class RandomKey(PlainHttpx):
    name = "httpx-retries, random key"

    def make(self, kind, transport):
        retry = Retry(
            total=self.tries - 1,
            allowed_methods=["GET", "POST"],
            status_forcelist=[408],  # the rest are left to the validator
            backoff_factor=0.1,
            validate_response=validate if kind is httpx.Client else validate_async,
        )
        return super().make(kind, RetryTransport(transport, retry))

    def headers_for(self, body):
        return {"idempotency-key": str(uuid.uuid4())}


class BodyHash(RandomKey):
    name = "httpx-retries, body hash"

    def headers_for(self, body):
        return {"idempotency-key": hashlib.sha256(repr(sorted(body.items())).encode()).hexdigest()}


class SumeClient(PlainHttpx):
    name = "sume-client"

    def __init__(self, url, journal, transport=None, tries=TRIES):
        super().__init__(url, journal, transport, tries)
        self.sdk = sume_client.SyncClient(base_url=url, api_key=Sandbox.API_KEY)
        self.async_sdk = sume_client.AsyncClient(base_url=url, api_key=Sandbox.API_KEY)
        # It has no setting for these. As shipped it makes three tries, and never retries a 400.
        statuses = {400, *DEFAULT_RETRYABLE_STATUS_CODES}
        retry = ExponentialBackoffRetry(tries, max_delay=1, retryable_status_codes=statuses)
        self.sdk._transport = HttpTransport(self.client, retry)
        self.async_sdk._transport = AsyncHttpTransport(self.async_client, retry)

    def submit(self, body, path=VIDEO):
        return self.sdk.submit(body["model"], body).request_id

    async def submit_async(self, body):
        return (await self.async_sdk.submit(body["model"], body)).request_id

    def status(self, job_id):
        return status_name(self.sdk.status(job_id))

    async def status_async(self, job_id):
        return status_name(await self.async_sdk.status(job_id))


REFUSALS = (httpx.HTTPError, sume_client.SumeClientError, sume_transport.SumeError)


def prompts(count):
    return [{**FOX, "prompt": f"{FOX['prompt']}, scene {number}"} for number in range(count)]


def data(response):
    return response.raise_for_status().json()["data"]


def status_name(status):
    return (
        "processing"
        if isinstance(status, sume_client.InProgress)
        else type(status).__name__.lower()
    )


def validate(response):
    """Has httpx-retries retry a reply that is cut short, and go by Sume's own `retryable`."""
    response.read()
    retryable = response.is_server_error
    if response.is_error:
        with suppress(ValueError, KeyError):
            retryable = response.json()["error"]["retryable"]
    if retryable:
        raise httpx.NetworkError("Worth a retry")


async def validate_async(response):
    await response.aread()
    validate(response)
