"""What redaction costs a log that has no secret in it, and text that is made to slow it down."""

import logging
import logging.handlers
import os
import queue
import time
from functools import partial

import sume_transport

from . import hostile_text
from .processes import in_fresh_process
from .report import ratio_row
from .timing import compare

LAYOUT = "%(asctime)s %(levelname)s %(name)s: %(message)s"
URL = "https://api.sume.com/v1/jobs/job_3f2b8c1e-7a54-4d09-b6e1-92c0d5a7f318/status"
LINE = 'HTTP Request: %s %s "%s %d %s"', "GET", URL, "HTTP/1.1", 200, "OK"


class RecordReader(logging.Handler):
    """A handler that we know nothing of, so it might pass any part of a record on."""

    def emit(self, record):
        self.format(record)


def measure(_folder):
    for name, most, case in [
        ("A clean log line, against no redaction", 1.2, {}),
        ("A record that no handler prints", 1.05, {"handler_level": logging.ERROR}),
        ("A line with an unprinted `extra` of 10,000 rows", 1.3, {"rows": 10_000}),
        ("The same, through a `QueueHandler`", 1.5, {"rows": 10_000, "queued": True}),
        ("A clean line, to a handler of the application's own", None, {"own": True}),
        ("The same, with the `extra` of 10,000 rows", None, {"own": True, "rows": 10_000}),
    ]:
        yield ratio_row(name, in_fresh_process(partial(log_line, **case)), most)
    yield from hostile_text.measure()


def log_line(handler_level=logging.INFO, rows=0, own=False, queued=False):
    handler = RecordReader() if own else logging.FileHandler(os.devnull)
    handler.setLevel(handler_level)
    records = queue.Queue()
    if queued:
        logging.handlers.QueueListener(records, handler).start()
        handler = logging.handlers.QueueHandler(records)
    logging.basicConfig(handlers=[handler], level=logging.INFO, format=LAYOUT)
    orders = [{"id": n, "customer": f"customer {n}", "total": n / 4} for n in range(rows)]
    log = partial(
        logging.getLogger("httpx").info, *LINE, extra={"orders": orders} if rows else None
    )
    times = 1 if own and rows else 1000

    def plain():
        log()
        records.join()
        began = time.process_time()
        for _ in range(times):
            log()
        records.join()
        return (time.process_time() - began) / times

    def redacted():
        sume_transport.install(journal="memory")
        seconds = plain()
        sume_transport.uninstall()
        return seconds

    return compare(redacted, plain, rounds=100)
