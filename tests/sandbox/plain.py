"""Plain calls, with nothing of the library between a test and the sandbox."""

from sume_transport._io import Clock
from sume_transport.testing import Sandbox

GENERATE = "/v1/video-router/generate"
AUTH = {"x-api-key": Sandbox.API_KEY}


class SkippingClock(Clock):
    elapsed = 0.0

    def now(self):
        return 1_800_000_000 + self.elapsed

    def monotonic(self):
        return self.elapsed

    def real_wait(self, seconds):
        self.elapsed += seconds
        return 0


def submit(client, key=None, path=GENERATE, **body):
    return client.post(path, json=body, headers={"Idempotency-Key": key} if key else {})


def data(response):
    return response.raise_for_status().json()["data"]


def refusal(response):
    return response.status_code, response.json()["error"]["code"]


def new_job(client):
    return f"/v1/jobs/{data(submit(client))['job']['id']}"
