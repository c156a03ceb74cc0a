"""What redaction costs a log that has no secret in it, and text that is made to slow it down."""

import json
import logging
import logging.handlers
import os
import queue
import time
from functools import partial
from urllib.parse import quote
from uuid import NAMESPACE_URL, uuid5

import sume_transport

from . import hostile_text
from .processes import in_fresh_process
from .report import ratio_row
from .timing import compare

LAYOUT = "%(asctime)s %(levelname)s %(name)s: %(message)s"
URL = "https://api.sume.com/v1/jobs/job_3f2b8c1e-7a54-4d09-b6e1-92c0d5a7f318/status"
LINE = 'HTTP Request: %s %s "%s %d %s"', "GET", URL, "HTTP/1.1", 200, "OK"

LONG_LINE = 140_000  # characters, as when a program logs a whole response
SHOP = "https://shop.example"

# The nth piece of each long line. None holds a secret, but the later ones look more as if they do.
PIECES = {
    "URLs with queries": lambda n: f"{SHOP}/items/{n}?page={n % 9}&sort=price",
    "JSON with ids and URLs": lambda n: json.dumps(
        {"id": f"job_{uuid(n)}", "prompt": 'a "red" fox\nzoom in', "url": f"{SHOP}/{n}?size=2"}
    ),
    "URLs with escaped spaces": lambda n: f"{SHOP}/search?q={quote('red fox at dusk')}&page={n}",
    "URLs with a UUID in the query": lambda n: f"{SHOP}/items?order_id={uuid(n)}&page={n}",
    "URLs with a `page_token`": lambda n: f"{SHOP}/items?limit=50&page_token={uuid(n).hex}",
    "URLs escaped inside URLs": lambda n: f"{SHOP}/login?next={quote(f'{SHOP}/{n}?page=2', '')}",
    "Images with a version hash": lambda n: f"{SHOP}/static/{n}.png?v={uuid(n).hex}",
}
TARGETS = {"URLs with queries": 5}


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
        (
            "The same, with the `extra` of 10,000 rows",
            None,
            {"own": True, "rows": 10_000, "times": 1},
        ),
    ]:
        yield ratio_row(name, in_fresh_process(partial(log_line, **case)), most)
    for kind in PIECES:
        comparison = in_fresh_process(partial(log_line, line=("got %s", long_line(kind)), times=3))
        yield ratio_row(f"A clean line of 140 kB: {kind}", comparison, TARGETS.get(kind))
    yield from hostile_text.measure()


def uuid(n):
    return uuid5(NAMESPACE_URL, str(n))


def long_line(kind):
    piece = PIECES[kind]
    line = " ".join(map(piece, range(LONG_LINE // len(piece(1000)))))
    assert sume_transport.redact(line) is line, f"{kind} are not clean"
    return line


def log_line(line=LINE, times=1000, handler_level=logging.INFO, rows=0, own=False, queued=False):
    handler = RecordReader() if own else logging.FileHandler(os.devnull)
    handler.setLevel(handler_level)
    records = queue.Queue()
    if queued:
        logging.handlers.QueueListener(records, handler).start()
        handler = logging.handlers.QueueHandler(records)
    logging.basicConfig(handlers=[handler], level=logging.INFO, format=LAYOUT)
    orders = [{"id": n, "customer": f"customer {n}", "total": n / 4} for n in range(rows)]
    log = partial(
        logging.getLogger("httpx").info, *line, extra={"orders": orders} if rows else None
    )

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
