"""Peak memory while a file passes through an enabled client, over a real socket."""

import resource
import sys

from sume_transport.testing import Sandbox

from .contenders import FOX, Ours, data
from .processes import in_fresh_process
from .report import Row

MB = 1_000_000
MOST_GROWTH_MB = 10


def measure(folder):
    for transfer in (download, upload):
        large, small = (peak_mb(transfer, size, folder) for size in (1000 * MB, MB))
        yield Row(
            f"Peak memory in a 1 GB {transfer.__name__}, against 1 MB",
            {"Result": f"{large - small:+.1f} MB ({large:.1f} MB against {small:.1f} MB)"},
            f"at most {MOST_GROWTH_MB} MB more",
            large - small <= MOST_GROWTH_MB,
        )


def peak_mb(transfer, size, folder):
    with Sandbox(media_bytes=size).serve() as url:
        return in_fresh_process(peak_mb_here, transfer, url, size, folder)


def peak_mb_here(transfer, url, size, folder):
    response = transfer(Ours(url, "memory"), size, folder).raise_for_status()
    assert "sume" in response.extensions, "The transfer went past the library."
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / MB


def download(ours, size, _folder):
    result = data(ours.client.get(f"/v1/jobs/{ours.submit(FOX)}/result"))["result"]
    with ours.client.stream("GET", result["artifacts"][0]["url"]) as response:
        received = sum(map(len, response.iter_bytes()))
    assert received == size
    return response


def upload(ours, size, folder):
    video = {"content_type": "video/mp4", "size_bytes": size}
    ticket = data(ours.client.post("/v1/files/generate-upload-url", json=video))
    with (folder / "upload").open("w+b") as file:
        file.truncate(size)  # sparse, so it takes no room
        return ours.client.put(ticket["upload_url"], content=file, headers=ticket["upload_headers"])
