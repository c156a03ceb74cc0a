"""Peak memory in `upload` and `download`, on each kind of client, over a real socket."""

import asyncio
import resource
import sys

import requests

import sume_transport
from sume_transport.testing import Sandbox

from .contenders import AUTHORIZATION, FOX, Ours
from .processes import in_fresh_process
from .report import Row

MB = 1_000_000
MOST_GROWTH_MB = 10
CLIENTS = ("httpx", "async httpx", "requests")


def measure(folder):
    for transfer in (download, upload):
        for client in CLIENTS:
            large, small = (peak_mb(transfer, client, size, folder) for size in (1000 * MB, MB))
            yield Row(
                f"Peak memory in a 1 GB `{transfer.__name__}` with {client}, against 1 MB",
                {"Result": f"{large - small:+.1f} MB ({large:.1f} MB against {small:.1f} MB)"},
                f"at most {MOST_GROWTH_MB} MB more",
                large - small <= MOST_GROWTH_MB,
            )


def peak_mb(transfer, client, size, folder):
    file = folder / "transfer.mp4"
    try:
        with Sandbox(media_bytes=size).serve() as url:
            return in_fresh_process(peak_mb_here, transfer, client, url, size, file)
    finally:
        file.unlink(missing_ok=True)


def peak_mb_here(transfer, client, url, size, file):
    transfer(Ours(url, "memory"), client, size, file)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / MB


def download(ours, client, size, file):
    call("download", ours, client, ours.link_of(ours.submit(FOX)), file)
    assert file.stat().st_size == size


def upload(ours, client, size, file):
    with file.open("wb") as sparse:  # so it takes no room
        sparse.truncate(size)
    call("upload", ours, client, file)  # the sandbox refuses any other size than the ticket's


def call(name, ours, client, *arguments):
    if client == "async httpx":
        asyncio.run(getattr(sume_transport, f"{name}_async")(ours.async_client, *arguments))
    elif client == "httpx":
        getattr(sume_transport, name)(ours.client, *arguments)
    else:
        session = sume_transport.enable(requests.Session(), base_url=ours.url, journal=ours.journal)
        session.headers.update(AUTHORIZATION)
        getattr(sume_transport, name)(session, *arguments)
