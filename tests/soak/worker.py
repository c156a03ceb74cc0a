"""The program that is killed. It tells a pipe what it is doing, which shows where a kill landed.

Protected by  A rerun                               It wants
resume        skips the takes that it has saved     two clips
operation     makes every submit again              two clips
replay        makes every submit again              two images, and a clip of each
step          may be reworded                       two images, and a clip of the first
replay+step   the same; its first run has no step   the same

A step is entered four times at once: on two threads of the worker, and two of its child.
"""

import logging
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import httpx

import sume_transport
from sume_transport import _process

from ..support import AUTH, VIDEO

IMAGE = "/v1/image-router/generate"
TAKES = 2
OWN_WORK = 0.02  # seconds between a submit and its wait
LONGEST_PAUSE = 0.05  # seconds; a job that is taken over would be left alone for 2


def work(task, url, journal, pipe):
    os.setpgrp()  # so that a kill can take its child too
    logging.disable(logging.WARNING)  # every takeover is one
    tempfile.tempdir = str(task.folder)  # for what a killed replay leaves
    _process.current().clock.real_wait = partial(min, LONGEST_PAUSE)
    maker, silent_maker = Maker(task, url, journal, pipe), partial(Maker, task, url, journal, None)
    maker.wire.say("starting")
    with sume_transport.replay(task.name) if "replay" in task.protection else nullcontext():
        if "step" not in task.protection:
            maker.make_takes()
        elif not task.has_step:
            maker.make_scene()
        else:
            child = multiprocessing.get_context("fork").Process(
                target=lambda: _on_threads(silent_maker(), silent_maker())
            )
            child.start()
            _on_threads(maker, silent_maker())
            child.join()


def _on_threads(*makers):
    with ThreadPoolExecutor() as pool:
        for maker in makers:
            pool.submit(maker.make_scene)


class Maker:
    def __init__(self, task, url, journal, pipe):
        self.wire = TalkingTransport(pipe, waiting=task.style == "run")
        self._task = task
        settings = {"base_url": url, "journal": journal, "resume": task.protection == "resume"}
        transport = sume_transport.SumeTransport(self.wire, **settings)
        self._client = httpx.Client(base_url=url, headers=AUTH, transport=transport)

    def make_takes(self):
        task = self._task
        for take in range(TAKES):
            saved = task.folder / f"{take}.jobs"
            if task.protection == "resume" and saved.exists():
                continue
            link, jobs = self._upload(), []
            if task.protection == "replay":
                jobs.append(self._make(IMAGE, link))
                link = jobs[0].artifacts[0]["url"]
            named = task.protection == "operation"
            with sume_transport.operation(f"{task.name}/{take}") if named else nullcontext():
                jobs.append(self._make(VIDEO, link))
            draft = saved.with_suffix(".part")
            draft.write_text(" ".join(job.id for job in jobs))
            draft.replace(saved)
            self.wire.say("saved")

    def make_scene(self):
        """Logs every job that it is given, and any error, since a child may outlive its parent."""
        task, images = self._task, []
        try:
            with sume_transport.step(f"{task.name}/scene") if task.has_step else nullcontext():
                for take in range(TAKES):
                    images.append(self._make(IMAGE, self._upload()))
                    self._log(f"image {take} of {task.prompt}", images[-1].id)
                option = {"step": "clip"} if task.has_step else {}
                clip = self._make(VIDEO, images[0].artifacts[0]["url"], **option)
                self._log(f"the clip of {task.prompt}", clip.id)
        except Exception as error:
            self._log("error", repr(error))

    def _log(self, subject, news):
        with (self._task.folder / "scene.log").open("a") as log:
            log.write(f"{subject}\t{news}\n")
        self.wire.say("saved")

    def _make(self, path, link, **options):
        body = {"prompt": self._task.prompt, "image_url": link}
        self.wire.has_job = False
        if self._task.style == "run":
            return sume_transport.run(self._client, path, json=body, **options)
        response = self._client.post(path, json=body, extensions={"sume": options})
        time.sleep(OWN_WORK)
        return sume_transport.wait(self._client, response)

    def _upload(self):
        client, photo = self._client, self._task.name.encode()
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
        if self._pipe:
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
