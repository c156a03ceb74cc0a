"""A program as people write one: for each photo, an upload, an image, a video and downloads.

Usage: pipeline.py FOLDER HOW VIDEO_PROMPT. It has its own poll loop, and one line of ours.
"""

import asyncio
import importlib
import multiprocessing
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import cache
from pathlib import Path

import sume_transport

httpx = importlib.import_module(os.environ.get("SUME_TEST_LIBRARY", "httpx"))

FOLDER, HOW, PROMPT = Path(sys.argv[1]), sys.argv[2], sys.argv[3]
OPTIONS = {
    "base_url": os.environ["SUME_API_BASE_URL"],
    "headers": {"authorization": f"Bearer {os.environ['SUME_API_KEY']}"},
    "verify": False,
}


def product(photo):
    """Yields each request, or None to sleep, so that it serves a sync and an async client."""
    content = photo.read_bytes()
    facts = {"content_type": "image/png", "size_bytes": len(content), "filename": photo.name}
    reply = yield "POST", "/v1/files/generate-upload-url", {"json": facts}
    ticket = reply.json()["data"]
    yield "PUT", ticket["upload_url"], {"content": content, "headers": ticket["upload_headers"]}
    image = yield from job("image", {"prompt": "on a beach", "image_url": ticket["public_url"]})
    prompt = PROMPT.format(product=photo.stem)
    video = yield from job("video", {"prompt": prompt, "image_url": image})
    for suffix, link in {".still": image, ".mp4": video}.items():
        reply = yield "GET", link, {}
        photo.with_suffix(suffix).write_bytes(reply.content)


def job(kind, body):
    reply = yield "POST", f"/v1/{kind}-router/generate", {"json": body}
    urls = reply.json()["data"]
    while not (yield "GET", urls["status_url"], {}).json()["data"]["terminal"]:
        yield None
    reply = yield "GET", urls["result_url"], {}
    return reply.json()["data"]["result"]["artifacts"][0]["url"]


@cache
def client():
    return sume_transport.enable(httpx.Client(**OPTIONS))


def make(photo):
    steps, reply = product(photo), None
    while (step := advance(steps, reply)) != "done":
        reply = client().request(*step[:2], **step[2]) if step else time.sleep(0.01)


async def make_all_async(photos):
    async def make_async(photo):
        steps, reply = product(photo), None
        while (step := advance(steps, reply)) != "done":
            reply = await (api.request(*step[:2], **step[2]) if step else asyncio.sleep(0.01))

    async with sume_transport.enable(httpx.AsyncClient(**OPTIONS)) as api:
        await asyncio.gather(*map(make_async, photos))


def advance(steps, reply):
    try:
        return steps.send(reply and reply.raise_for_status())
    except StopIteration:
        return "done"


def main():
    photos = sorted(FOLDER.glob("*.png"))
    if HOW == "asyncio":
        asyncio.run(make_all_async(photos))
    elif HOW == "threads":
        list(ThreadPoolExecutor(4).map(make, photos))
    elif HOW in ("fork", "spawn", "forkserver"):
        with multiprocessing.get_context(HOW).Pool(2) as pool:
            pool.map(make, photos, chunksize=1)
    else:
        for photo in photos:
            make(photo)


if __name__ == "__main__":
    with nullcontext() if HOW == "enable" else sume_transport.replay("catalogue"):
        main()
