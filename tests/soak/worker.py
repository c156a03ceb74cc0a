"""The program that is killed. It writes each step to a pipe, which shows where a kill landed.

Protected by  A rerun                               It wants
resume        skips the takes that it has saved     two clips
operation     makes every submit again              two clips
replay        makes every submit again              two images, and a clip of each
"""

import logging
import os
import tempfile
import time
from contextlib import nullcontext
from functools import partial

import httpx

import sume_transport
from sume_transport import _process as process

from ..support import AUTH, VIDEO

IMAGE = "/v1/image-router/generate"
TAKES = 2
OWN_WORK = 0.02  # seconds between a submit and its wait
LONGEST_PAUSE = 0.05  # seconds; a job that is taken over would be left alone for 2


def work(task, url, journal, pipe):
    logging.disable(logging.WARNING)  # every takeover is one
    tempfile.tempdir = str(task.folder)  # for what a killed replay leaves
    process.current().clock.real_wait = partial(min, LONGEST_PAUSE)
    wire = TalkingTransport(pipe, waiting=task.style == "run")
    resume = task.protection == "resume"
    transport = sume_transport.SumeTransport(wire, base_url=url, journal=journal, resume=resume)
    client = httpx.Client(base_url=url, headers=AUTH, transport=transport)

    def make(path, link):
        body = {"prompt": task.name, "image_url": link}
        wire.has_job = False
        if task.style == "run":
            return sume_transport.run(client, path, json=body)
        response = client.post(path, json=body)
        time.sleep(OWN_WORK)
        return sume_transport.wait(client, response)

    wire.say("starting")
    with sume_transport.replay(task.name) if task.protection == "replay" else nullcontext():
        for take in range(TAKES):
            saved = task.folder / f"{take}.jobs"
            if resume and saved.exists():
                continue
            link, jobs = _upload(client, task.name.encode()), []
            if task.protection == "replay":
                jobs.append(make(IMAGE, link))
                link = jobs[0].artifacts[0]["url"]
            named = task.protection == "operation"
            with sume_transport.operation(f"{task.name}/{take}") if named else nullcontext():
                jobs.append(make(VIDEO, link))
            draft = saved.with_suffix(".part")
            draft.write_text(" ".join(job.id for job in jobs))
            draft.replace(saved)
            wire.say("saved")


def _upload(client, photo):
    facts = {"content_type": "image/png", "size_bytes": len(photo)}
    ticket = client.post("/v1/files/generate-upload-url", json=facts).json()["data"]
    stored = client.put(ticket["upload_url"], content=photo, headers=ticket["upload_headers"])
    stored.raise_for_status()
    return ticket["public_url"]


class TalkingTransport(httpx.HTTPTransport):
    def __init__(self, pipe, waiting):
        super().__init__(verify=False)
        self.has_job = False
        self._pipe = pipe
        self._waiting = waiting

    def say(self, word, job_id=""):
        os.write(self._pipe, f"{word} {job_id}\n".encode())

    def handle_request(self, request):
        if "upload" in request.url.path:
            self.say("uploading")
            return super().handle_request(request)
        self._waiting |= request.url.path.endswith("/status")
        self.say("polling" if self.has_job else "sending")
        response = super().handle_request(request)
        content = response.read()
        job = response.json().get("data", {}).get("job")
        if job:
            self.has_job = True
            unfinished = "polling" if self._waiting else "answered"
            self.say("completed" if job["status"] == "completed" else unfinished, job["id"])
        return httpx.Response(response.status_code, headers=response.headers, content=content)
