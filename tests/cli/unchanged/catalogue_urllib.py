"""A product catalogue: a photo, then an image, then a video. Usage: PHOTOS VIDEOS"""

import json
import os
import sys
import time
import uuid
from pathlib import Path
from urllib.request import Request, urlopen, urlretrieve

API = os.environ["SUME_API_BASE_URL"]
HEADERS = {"x-api-key": os.environ["SUME_API_KEY"], "Content-Type": "application/json"}


def call(path, body=None, headers=()):
    data = json.dumps(body).encode() if body else None
    with urlopen(Request(API + path, data, {**HEADERS, **dict(headers)})) as response:
        return json.load(response)["data"]


def upload(photo):
    content = photo.read_bytes()
    description = {"content_type": "image/png", "size_bytes": len(content)}
    ticket = call("/v1/files/generate-upload-url", description)
    urlopen(Request(ticket["upload_url"], content, ticket["upload_headers"], method="PUT")).close()
    return ticket["public_url"]


def generate(kind, prompt, image_url):
    body, key = {"prompt": prompt, "image_url": image_url}, {"Idempotency-Key": str(uuid.uuid4())}
    job_id = call(f"/v1/{kind}-router/generate", body, key)["job"]["id"]
    while not call(f"/v1/jobs/{job_id}/status")["terminal"]:
        time.sleep(0.01)
    return call(f"/v1/jobs/{job_id}/result")["result"]["artifacts"][0]["url"]


photos, videos = map(Path, sys.argv[1:])
for photo in sorted(photos.iterdir()):
    image = generate("image", "On a white table", upload(photo))
    urlretrieve(generate("video", "The camera circles it", image), videos / f"{photo.stem}.mp4")
