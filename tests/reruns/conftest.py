"""A shop that makes an image and a video of each product's photo, on a sandbox in process."""

from collections import Counter

import pytest

import sume_transport

from ..support import API, AUTH, VIDEO, http

IMAGE = "/v1/image-router/generate"
PNG = b"\x89PNG\r\n\x1a\n"


class Shop:
    def __init__(self, sandbox, folder):
        self.sandbox, self.folder = sandbox, folder
        self.client = self.connect()

    def connect(self, headers=AUTH, kind=http.Client):
        client = kind(transport=self.sandbox.transport(http), base_url=API, headers=headers)
        return sume_transport.enable(client)

    def photo(self, name, content=None):
        path = self.folder / f"{name}.png"
        path.write_bytes(PNG + (content or name).encode())
        return path

    def upload(self, photo, **options):
        return sume_transport.upload(self.client, photo, **options)

    def image(self, link, prompt="on a beach"):
        return sume_transport.run(self.client, IMAGE, json={"prompt": prompt, "image_url": link})

    def product(self, photo):
        still = self.image(self.upload(photo)).artifacts[0]["url"]
        video = sume_transport.run(self.client, VIDEO, json={"prompt": "pan", "image_url": still})
        sume_transport.download(self.client, video, photo.with_suffix(".mp4"))
        return video

    def run(self, *photos):
        """One run of the replay. Afterwards the sandbox's requests are those of this run."""
        self.sandbox.requests.clear()
        with sume_transport.replay("shop"):
            return [self.product(photo) for photo in photos]

    @property
    def traffic(self):
        """The requests by kind. A "check" asks a link for its first byte."""
        return Counter(
            "check" if each.headers.get("range") == "bytes=0-0" else each.kind
            for each in self.sandbox.requests
        )


@pytest.fixture
def shop(sandbox, skipping, tmp_path):
    return Shop(sandbox, tmp_path)
