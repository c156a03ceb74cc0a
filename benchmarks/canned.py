"""The sandbox's replies from a mock transport, which adds next to nothing to a timing."""

import itertools
import math
import uuid

import httpx

from sume_transport.testing import Sandbox

from .contenders import AUTHORIZATION, FOX, VIDEO


def transport(status="queued"):
    """Each POST makes a new job. Each GET shows the first of them, with this status."""
    sandbox = Sandbox(job_seconds=math.inf)
    with sandbox.client() as sume:
        accepted = sume.post(VIDEO, json=FOX)
        if status == "completed":
            sandbox.finish()
        read = sume.get(accepted.json()["data"]["status_url"])
    first = accepted.json()["data"]["request_id"]
    # Not a generator, which threads cannot share.
    job_ids = itertools.chain([first], iter(lambda: f"job_{uuid.uuid4()}", None))

    def answer(request):
        reply, content = read, read.content
        if request.method == "POST":
            reply = accepted
            content = accepted.content.replace(first.encode(), next(job_ids).encode())
        stream = httpx.ByteStream(content)  # still to be read, as a network's would be
        return httpx.Response(reply.status_code, headers=reply.headers, stream=stream)

    return httpx.MockTransport(answer)


def client(over=None):
    return httpx.Client(
        transport=over or transport(), base_url="https://api.sume.com", headers=AUTHORIZATION
    )
