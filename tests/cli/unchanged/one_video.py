"""Make one video, and print its job's id and how it ended."""

import json
import os
import time
import uuid
from urllib.request import Request, urlopen

API = os.environ["SUME_API_BASE_URL"]
HEADERS = {"x-api-key": os.environ["SUME_API_KEY"], "Content-Type": "application/json"}


def job_from(request):
    with urlopen(request) as response:
        return json.load(response)["data"]["job"]


headers = {**HEADERS, "Idempotency-Key": str(uuid.uuid4())}
job = job_from(Request(f"{API}/v1/video-router/generate", b'{"prompt": "a fox"}', headers))
while job["status"] in ("queued", "processing"):
    time.sleep(0.01)
    job = job_from(Request(f"{API}/v1/jobs/{job['id']}", headers=HEADERS))
print(job["id"], job["status"])
