"""A free rerun of a shop: for each product a photo, an image, a video and a download.

Each run is a process of its own. The sandbox is on loopback, and counts what it is sent.
"""

import time
from random import Random
from unittest.mock import patch

import sume_transport
from sume_transport.testing import Sandbox, _media

from .contenders import IMAGE, VIDEO, Ours, PlainHttpx, data
from .processes import in_fresh_process
from .report import Row

PRODUCTS = 200
SIZE = 5_000_000  # bytes of each photo and each video
MOST_REQUESTS = 250
PNG = b"\x89PNG\r\n\x1a\n"


def measure(folder):
    for number in range(PRODUCTS):
        with (folder / f"{number}.png").open("wb") as photo:  # sparse, so it takes no room
            photo.write(PNG + Random(number).randbytes(32))
            photo.truncate(SIZE)
    sandbox = Sandbox(media_bytes=SIZE, poll_after=0)
    # By default the sandbox keeps only 128 MB of uploads, and older links stop serving.
    with patch.object(_media, "_MOST_KEPT_IN_ALL", PRODUCTS * SIZE), sandbox.serve() as url:
        in_fresh_process(shop, url, folder)
        ours = traffic(sandbox, shop, url, folder)
        least = traffic(sandbox, list_the_jobs, url)
    assert sandbox.charges == 2 * PRODUCTS, "A count means something only if the rerun was free."

    def row(name, which, most=None):
        results = {Ours.name: ours[which], "Only listing the jobs": least[which]}
        results = {column: f"{figure:,g}" for column, figure in results.items()}
        if most is None:
            return Row(name, results)
        return Row(name, results, f"at most {most}", ours[which] <= most)

    name = f"A free rerun of {PRODUCTS} products, each a 5 MB photo, two jobs and a 5 MB video"
    yield row(f"{name}: requests", "requests", MOST_REQUESTS)
    yield row("The same: of those, checks of a link's first byte", "checks")
    yield row("The same: files sent or fetched", "files", 0)
    yield row("The same: seconds of processor time", "seconds")


def traffic(sandbox, program, *arguments):
    sandbox.requests.clear()
    seconds = in_fresh_process(program, *arguments)
    transfers = [each for each in sandbox.requests if each.kind in ("upload", "download")]
    checks = sum(each.headers.get("range") == "bytes=0-0" for each in transfers)
    return {
        "requests": len(sandbox.requests),
        "checks": checks,
        "files": len(transfers) - checks,
        "seconds": round(seconds, 2),
    }


def shop(url, folder):
    client, began = Ours(url, folder / "journal").client, time.process_time()
    with sume_transport.replay("shop", progress=False):
        for number in range(PRODUCTS):
            link = sume_transport.upload(client, folder / f"{number}.png")
            image = sume_transport.run(client, IMAGE, json={"prompt": "a beach", "image_url": link})
            still = image.artifacts[0]["url"]
            video = sume_transport.run(client, VIDEO, json={"prompt": "pan", "image_url": still})
            sume_transport.download(client, video, folder / f"{number}.mp4")
    return time.process_time() - began


def list_the_jobs(url):
    """The least that any program could do, if it trusted its files and links unchecked."""
    client, began = PlainHttpx(url, None).client, time.process_time()
    page = data(client.get("/v1/jobs", params={"limit": 100}))
    while cursor := page.get("next_cursor"):
        page = data(client.get("/v1/jobs", params={"limit": 100, "starting_after": cursor}))
    return time.process_time() - began
