"""Whether text that is made to slow the redactor down can do so."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import sume_transport
from tests.redaction.hostile import HOSTILE

from .processes import in_fresh_process
from .report import Row, duration

MB = 1_000_000
MOST_AGAINST_ORDINARY_TEXT = 10
MOST_FOR_TEN_TIMES_THE_TEXT = 20  # linear time gives 10, and quadratic 100


def measure():
    with ThreadPoolExecutor(2) as pool:
        timings = pool.map(partial(in_fresh_process, seconds_for), HOSTILE)
        ordinary, small, large, cut = zip(*timings, strict=True)

    ratios = [hostile / usual for hostile, usual in zip(large, ordinary, strict=True)]
    ratio, name, hostile, usual = max(zip(ratios, HOSTILE, large, ordinary, strict=True))
    yield Row(
        f"10 MB of the worst of {len(HOSTILE)} hostile texts, against a log with secrets in it",
        {"Result": f"{ratio:.1f} times ({duration(hostile)} against {duration(usual)}; {name})"},
        f"at most {MOST_AGAINST_ORDINARY_TEXT} times",
        ratio <= MOST_AGAINST_ORDINARY_TEXT,
    )
    growths = [ten / one for ten, one in zip(large, small, strict=True)]
    growth, name = max(zip(growths, HOSTILE, strict=True))
    yield Row(
        "10 MB against 1 MB, the worst of them",
        {"Result": f"{growth:.1f} times ({name})"},
        f"at most {MOST_FOR_TEN_TIMES_THE_TEXT} times",
        growth <= MOST_FOR_TEN_TIMES_THE_TEXT,
    )
    yield Row("Those of them that are cut at 10 MB", {"Result": str(sum(cut))})


def seconds_for(name):
    """For 10 MB of ordinary text, 1 MB of the hostile one and 10 MB; and whether that was cut."""
    make = HOSTILE[name]
    redact(ordinary_text(10_000) + make(1000))  # to warm up
    usual, masked = redact(ordinary_text(10 * MB))
    assert masked.count("\n") == ordinary_text(10 * MB).count("\n"), "ordinary text was cut"
    before, _ = redact(make(MB))
    large, masked = redact(make(10 * MB))
    after, _ = redact(make(MB))
    return usual, (before + after) / 2, large, "characters cut" in masked


def redact(text):
    began = time.process_time()
    masked = sume_transport.redact(text)
    return time.process_time() - began, masked


def ordinary_text(size):
    """A log of jobs, in which one line in four has a secret."""
    job = "job_3f2b8c1e-7a54-4d09-b6e1-92c0d5a7f318"
    link = "https://media.sume.com/artifacts/artf_Zk3vQ8mW1xT5bN7cR2dY9hL4pS6uA0eJ/video.mp4"
    upload = "https://r2.example/in.png?X-Amz-Expires=900&X-Amz-Signature=" + "5167ab" * 10
    poll = f'HTTP Request: GET https://api.sume.com/v1/jobs/{job}/status "HTTP/1.1 200 OK"'
    messages = [
        f'HTTP Request: PUT {upload} "HTTP/1.1 200 OK"',
        'HTTP Request: POST https://api.sume.com/v1/video-router/generate "HTTP/1.1 202 Accepted"',
        *[poll] * 5,
        json.dumps({"job": job, "status": "completed", "url": link}),
    ]
    lines = "".join(f"2026-01-05 09:30:00,123 INFO app: {message}\n" for message in messages)
    return lines * (size // len(lines))
