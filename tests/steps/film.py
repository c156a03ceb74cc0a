"""A film as a studio would script it. Each scene has three keyframes, a pick, a video and captions.

    python film.py scenes.json [--how threads] [--no-steps] [--out FOLDER]

It prints each scene's jobs as JSON. A test may also import it, and call `make` inside its own
`replay`. With steps, a scene's jobs are named s03/keyframes, s03/video and s03/captions.
"""

import argparse
import asyncio
import importlib
import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import nullcontext
from functools import cache, partial
from pathlib import Path

import sume_transport

httpx = importlib.import_module(os.environ.get("SUME_TEST_LIBRARY", "httpx"))

IMAGE = "/v1/image-router/generate"
VIDEO = "/v1/video-router/generate"
CAPTIONS = "/v1/video-captions"
CANDIDATES = 3
JOBS_IN_A_SCENE = CANDIDATES + 2
WAYS = ("in turn", "threads", "asyncio", "fork", "spawn", "forkserver")


def screenplay(length=12):
    """The film keeps coming back to its four places, so scenes share their keyframes' request."""
    places = ("a harbour at dawn", "a night market", "an empty station", "a lighthouse")
    return [
        {"id": f"s{n + 1:02}", "place": places[n % 4], "action": f"shot {n + 1}", "pick": n % 3}
        for n in range(length)
    ]


def keyframe_request(scene):
    return {"model": "stills", "prompt": scene["place"]}


def video_request(scene, keyframes):
    picked = keyframes[scene["pick"]]
    return {"model": "motion", "prompt": scene["action"], "image_url": picked.artifacts[0]["url"]}


def captions_request(video):
    return {"video_url": video.artifacts[0]["url"]}


def make_scene(scene, *, steps=True, client=None, out=None):
    client = client or shared_client()
    run = partial(sume_transport.run, client)
    with step(scene["id"], steps):
        with step("keyframes", steps):
            keyframes = [run(IMAGE, json=keyframe_request(scene)) for _ in range(CANDIDATES)]
        video = run(VIDEO, json=video_request(scene, keyframes), **named("video", steps))
        captions = run(CAPTIONS, json=captions_request(video), **named("captions", steps))
    if out:
        sume_transport.download(client, video, Path(out, f"{scene['id']}.mp4"))
    return ids_of(keyframes, video, captions)


async def make_scene_async(scene, *, steps=True, client, out=None):
    run = partial(sume_transport.run_async, client)
    with step(scene["id"], steps):
        with step("keyframes", steps):
            candidates = [run(IMAGE, json=keyframe_request(scene)) for _ in range(CANDIDATES)]
            keyframes = await asyncio.gather(*candidates)
        video = await run(VIDEO, json=video_request(scene, keyframes), **named("video", steps))
        captions = await run(CAPTIONS, json=captions_request(video), **named("captions", steps))
    if out:
        await sume_transport.download_async(client, video, Path(out, f"{scene['id']}.mp4"))
    return ids_of(keyframes, video, captions)


def make(scenes, how="in turn", *, steps=True, client=None, out=None):
    """Returns the ids of each scene's jobs, by the scene's id.

    `client` is an enabled blocking client, for "in turn" and "threads". Any other comes from
    SUME_API_BASE_URL and SUME_API_KEY.
    """
    one = partial(make_scene, steps=steps, client=client, out=out)
    if how == "in turn":
        jobs = list(map(one, scenes))
    elif how == "asyncio":
        jobs = asyncio.run(gather_scenes(scenes, steps=steps, out=out))
    elif how == "threads":
        with ThreadPoolExecutor(4) as pool:
            jobs = list(pool.map(one, scenes))
    else:
        with ProcessPoolExecutor(2, multiprocessing.get_context(how)) as pool:
            jobs = list(pool.map(one, scenes))
    return {scene["id"]: its for scene, its in zip(scenes, jobs, strict=True)}


async def gather_scenes(scenes, **options):
    async with connect(httpx.AsyncClient) as client:
        each = [make_scene_async(scene, client=client, **options) for scene in scenes]
        return await asyncio.gather(*each)


def step(name, steps):
    return sume_transport.step(name) if steps else nullcontext()


def named(name, steps):
    return {"step": name} if steps else {}


def ids_of(keyframes, video, captions):
    return {"keyframes": [job.id for job in keyframes], "video": video.id, "captions": captions.id}


def connect(kind, url=None):
    headers = {"authorization": f"Bearer {os.environ['SUME_API_KEY']}"}
    url = url or os.environ["SUME_API_BASE_URL"]
    # verify=False spares it from loading certificates that loopback never uses.
    return sume_transport.enable(kind(base_url=url, headers=headers, verify=False))


def shared_client():
    return _client_for(os.getpid(), os.environ["SUME_API_BASE_URL"])


@cache
def _client_for(_pid, url):
    return connect(httpx.Client, url)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scenes", type=Path, help="a JSON file, such as `screenplay` returns")
    parser.add_argument("--how", choices=WAYS, default="in turn")
    parser.add_argument("--no-steps", dest="steps", action="store_false")
    parser.add_argument("--out", help="a folder to save the videos in")
    options = parser.parse_args()

    scenes = json.loads(options.scenes.read_text())
    with sume_transport.replay("film"):
        jobs = make(scenes, options.how, steps=options.steps, out=options.out)
    print(json.dumps(jobs))


if __name__ == "__main__":
    main()
