"""Turn a folder of images into videos, and pay for each video once.

    export SUME_API_KEY=...
    python examples/batch.py photos videos --prompt "The camera slowly pushes in"

Stop it in any way and run it again: it starts from the top, and gets back the jobs that it has
already bought. It needs tqdm.
"""

import argparse
import asyncio
import hashlib
import json
import os
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path

import httpx
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

import sume_transport

CONTENT_TYPES = {
    ".jpeg": "image/jpeg",
    ".jpg": "image/jpeg",
    ".png": "image/png",
    ".webp": "image/webp",
}


@dataclass
class Animator:
    api: httpx.AsyncClient
    storage: httpx.AsyncClient  # has no API key, so the upload and media hosts never see it
    settings: dict[str, object]
    take: int

    async def animate(self, image: Path, video: Path) -> None:
        content = image.read_bytes()
        # Each run uploads to a new link, so the body differs and only the name can find the job.
        with sume_transport.operation(self.name_for(content), any_body=True):
            image_url = await self.upload(content, CONTENT_TYPES[image.suffix.lower()])
            body = {**self.settings, "image_url": image_url}
            job = await sume_transport.run_async(self.api, "/v1/video-router/generate", json=body)
        await self.download(job.artifacts[0]["url"], video)

    def name_for(self, content: bytes) -> str:
        """All that decides the video. A file's name does not: every camera has an IMG_0001."""
        inputs = [hashlib.sha256(content).hexdigest(), self.settings, self.take]
        return "animate-" + hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()

    async def upload(self, content: bytes, content_type: str) -> str:
        file = {"content_type": content_type, "size_bytes": len(content)}
        response = await self.api.post("/v1/files/generate-upload-url", json=file)
        link = response.raise_for_status().json()["data"]
        headers = link.get("upload_headers") or {"Content-Type": content_type}
        response = await self.storage.put(link["upload_url"], content=content, headers=headers)
        response.raise_for_status()
        return link["public_url"]

    async def download(self, url: str, video: Path) -> None:
        unfinished = video.with_suffix(".tmp")  # so that half a video never passes for a whole one
        async with self.storage.stream("GET", url, follow_redirects=True) as response:
            response.raise_for_status()
            with unfinished.open("wb") as file:
                async for chunk in response.aiter_bytes():
                    file.write(chunk)
        unfinished.replace(video)


def connect(api_key: str, options: argparse.Namespace) -> Animator:
    storage = sume_transport.enable(httpx.AsyncClient(timeout=60))
    base_url = os.environ.get("SUME_API_BASE_URL") or "https://api.sume.com"
    api = httpx.AsyncClient(
        base_url=base_url.rstrip("/").removesuffix("/v1"),
        headers={"Authorization": f"Bearer {api_key}"},
        timeout=60,
    )
    settings = {"model": options.model, "prompt": options.prompt, "duration": options.duration}
    return Animator(sume_transport.enable(api), storage, settings, options.take)


async def animate_all(animator: Animator, images: list[Path], videos: Path, at_once: int) -> int:
    """Returns how many images failed."""
    places = asyncio.Semaphore(at_once)

    async def succeeds(image: Path, progress: tqdm) -> bool:
        async with places:
            try:
                # The whole name, so that cat.jpg and cat.png do not share a video.
                await animator.animate(image, videos / f"{image.name}.mp4")
                succeeded = True
            except Exception as error:  # one image must not stop the rest
                reason = "".join(traceback.format_exception_only(error))  # str() omits the notes
                progress.write(f"{image.name}: {reason.strip()}", file=sys.stderr)
                succeeded = False
        progress.update()
        return succeeded

    async with animator.api, animator.storage:
        with tqdm(total=len(images), unit="video") as progress, logging_redirect_tqdm():
            outcomes = await asyncio.gather(*(succeeds(image, progress) for image in images))
    return outcomes.count(False)


def images_in(folder: Path) -> list[Path]:
    # macOS leaves a hidden ._cat.jpg, which is no image, beside each cat.jpg that it copies.
    visible = (path for path in folder.iterdir() if not path.name.startswith("."))
    return sorted(path for path in visible if path.suffix.lower() in CONTENT_TYPES)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, not {text}")
    return int(text)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("images", type=Path, help="a folder of JPEG, PNG or WebP files")
    add("videos", type=Path, help="the folder to write to")
    add("--prompt", required=True, help="what happens in each video")
    add("--model", default="seedance-2.5", help="default: %(default)s")
    add("--duration", type=positive, default=5, help="seconds (default: %(default)s)")
    add("--jobs", type=positive, default=8, help="how many at a time (default: %(default)s)")
    add("--take", type=positive, default=1, help="another number buys new videos of the same input")
    return parser.parse_args()


def main() -> int:
    options = parse_options()
    if not (api_key := os.environ.get("SUME_API_KEY", "").strip()):
        sys.exit("Set SUME_API_KEY to your Sume API key.")
    try:
        animator = connect(api_key, options)
    except ValueError as error:
        sys.exit(str(error))
    try:
        if not (images := images_in(options.images)):
            sys.exit(f"There is no JPEG, PNG or WebP file in {options.images}.")
        options.videos.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        sys.exit(f"Cannot use the folder {error.filename}: {error.strerror}.")
    try:
        failed = asyncio.run(animate_all(animator, images, options.videos, options.jobs))
    except KeyboardInterrupt:
        print("Stopped. Jobs already sent still run: rerun to collect them.", file=sys.stderr)
        return 130
    print(f"Saved {len(images) - failed} of {len(images)} videos.")
    if failed:
        print("A rerun goes through them all, and pays for no video twice.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
