"""A product catalogue: a photo, then an image, then a video. Usage: PHOTOS VIDEOS"""

import os
import sys
import time
import uuid
from pathlib import Path

import requests

API = os.environ["SUME_API_BASE_URL"]
AUTH = {"Authorization": f"Bearer {os.environ['SUME_API_KEY']}"}


def call(method, path, body=None, headers=()):
    response = requests.request(method, API + path, json=body, headers={**AUTH, **dict(headers)})
    response.raise_for_status()
    return response.json()["data"]


def upload(photo):
    description = {"content_type": "image/png", "size_bytes": photo.stat().st_size}
    ticket = call("POST", "/v1/files/generate-upload-url", description)
    with photo.open("rb") as file:
        response = requests.put(ticket["upload_url"], data=file, headers=ticket["upload_headers"])
    response.raise_for_status()
    return ticket["public_url"]


def generate(kind, prompt, image_url):
    body, key = {"prompt": prompt, "image_url": image_url}, {"Idempotency-Key": str(uuid.uuid4())}
    job_id = call("POST", f"/v1/{kind}-router/generate", body, key)["job"]["id"]
    while not call("GET", f"/v1/jobs/{job_id}/status")["terminal"]:
        time.sleep(0.01)
    return call("GET", f"/v1/jobs/{job_id}/result")["result"]["artifacts"][0]["url"]


photos, videos = map(Path, sys.argv[1:])
for photo in sorted(photos.iterdir()):
    image = generate("image", "On a white table", upload(photo))
    video = generate("video", "The camera circles it", image)
    (videos / f"{photo.stem}.mp4").write_bytes(requests.get(video).content)
