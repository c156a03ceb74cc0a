"""Turn a folder of photos into videos, eight at a time, and pay for each video once.

    export SUME_API_KEY=...
    python examples/batch.py photos videos --prompt "The camera slowly pushes in"

Stop it in any way and run it again. It starts from the top, and gets back the jobs that it has
already bought. Each photo is a step with its file's name, so only a photo that is new, changed or
renamed is paid for, or else a new prompt or --take.
"""

import argparse
import asyncio
import os
import sys
from pathlib import Path

import httpx

import sume_transport


async def animate(client, photo, prompt, video):
    link = await sume_transport.upload_async(client, photo)
    body = {"model": "seedance-2.5", "prompt": prompt, "image_url": link}
    with sume_transport.step(photo.name):
        job = await sume_transport.run_async(client, "/v1/video-router/generate", json=body)
    await sume_transport.download_async(client, job, video)


async def animate_all(client, photos, prompt, videos):
    places = asyncio.Semaphore(8)

    async def succeeds(photo):
        async with places:
            try:
                await animate(client, photo, prompt, videos / f"{photo.name}.mp4")
            except Exception as error:  # one photo must not stop the rest
                print(f"{photo.name}: {type(error).__name__}: {error}", file=sys.stderr)
                return False
        print(f"{photo.name}: saved")
        return True

    async with client:
        return all(await asyncio.gather(*map(succeeds, photos)))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photos", type=Path, help="a folder of JPEG, PNG or WebP files")
    parser.add_argument("videos", type=Path, help="the folder to write to")
    parser.add_argument("--prompt", required=True, help="what happens in each video")
    parser.add_argument("--take", default="1", help="another value buys new videos")
    options = parser.parse_args()

    files = sorted(options.photos.glob("[!.]*"))  # not the ._cat.jpg that macOS leaves
    photos = [file for file in files if file.suffix.lower() in (".jpeg", ".jpg", ".png", ".webp")]
    if not photos:
        sys.exit(f"There is no JPEG, PNG or WebP file in {options.photos}.")
    api_key = os.environ.get("SUME_API_KEY", "").strip() or sys.exit("Set SUME_API_KEY.")
    api = os.environ.get("SUME_API_BASE_URL") or "https://api.sume.com"
    client = httpx.AsyncClient(
        base_url=api.rstrip("/").removesuffix("/v1"), headers={"x-api-key": api_key}
    )
    sume_transport.enable(client)

    with sume_transport.replay(f"batch-take-{options.take}"):
        all_saved = asyncio.run(animate_all(client, photos, options.prompt, options.videos))
    return 0 if all_saved else 1


if __name__ == "__main__":
    sys.exit(main())
