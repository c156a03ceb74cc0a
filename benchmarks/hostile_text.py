"""Whether the redactor stays linear on text that is made to slow it down."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import sume_transport
from tests.redaction.hostile import HOSTILE

from .processes import in_fresh_process
from .report import Row, duration

MB = 1_000_000
MOST_FOR_TEN_TIMES_THE_TEXT = 20  # linear time gives 10, and quadratic 100


def measure():
    with ThreadPoolExecutor(2) as pool:
        timings = pool.map(partial(in_fresh_process, ratio_and_seconds), HOSTILE)
        ratios, seconds = zip(*timings, strict=True)
    ratio, steepest = max(zip(ratios, HOSTILE, strict=True))
    longest, slowest = max(zip(seconds, HOSTILE, strict=True))
    yield Row(
        f"Redacting 10 MB against 1 MB, the worst of {len(HOSTILE)} hostile texts",
        {"Result": f"{ratio:.1f} times ({steepest})"},
        f"at most {MOST_FOR_TEN_TIMES_THE_TEXT} times",
        ratio <= MOST_FOR_TEN_TIMES_THE_TEXT,
    )
    yield Row("The slowest of them at 10 MB", {"Result": f"{duration(longest)} ({slowest})"})


def ratio_and_seconds(name):
    def seconds(size):
        text = HOSTILE[name](size)
        began = time.process_time()
        sume_transport.redact(text)
        return time.process_time() - began

    _warm_up, before, large, after = map(seconds, (1000, MB, 10 * MB, MB))
    return large / ((before + after) / 2), large
