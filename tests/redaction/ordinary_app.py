"""An application with no secret to log. Prints what each handler wrote, and each side effect.

Its argument says whether to switch redaction on.
"""

import dataclasses
import datetime
import decimal
import enum
import io
import json
import logging.handlers
import queue
import re
import sys
import threading
import uuid
from collections import Counter, OrderedDict, defaultdict, namedtuple
from collections.abc import Mapping
from pathlib import PurePosixPath
from types import SimpleNamespace

import django
import httpx
import loguru
import structlog
from django.conf import settings
from django.db import connection
from django.utils.functional import SimpleLazyObject, lazystr
from pythonjsonlogger.json import JsonFormatter

import sume_transport

effects = Counter()
outputs = defaultdict(io.StringIO)
log = logging.getLogger("shop")

TEXTS = [
    "GET /search?q=cats&page=2&token=3 200",
    "/calc?x=3.14159&sig=3",
    "pre-authorization=125.00",
    "https://host:8443?email=a@b.c",
    "asset_2024010112000000",
    "Authorization: denied for ann@example.com",
    "/static/app.png?v=9f2c41d87be05a3617c9e4f0b8d2a653 /items?page_token=Q2dJSUFSQUJHZ0k3",
    "50% of C:\\new\\table, caf\u00e9 \u0130 \U0001f98a \x1b[31mred\x1b[0m\nsecond line",
    "bad signature: expected f(a, b); signature=None, token=<Token 'if'>",
    "x" * 200_000 + "%41",
]


class Counted:
    def __str__(self):
        effects["str"] += 1
        return "counted"

    def __repr__(self):
        effects["repr"] += 1
        return "Counted()"


class ReadOnce:
    def __init__(self):
        self.stream = io.StringIO("the whole body")

    def __str__(self):
        return self.stream.read()


class LogsItself:
    def __repr__(self):
        logging.getLogger("shop.model").debug("printing", extra={"model": self})
        return "LogsItself()"


class Computed(Mapping):
    def __getitem__(self, key):
        effects["item"] += 1
        return key

    def __iter__(self):
        effects["iter"] += 1
        return iter("ab")

    def __len__(self):
        return 2


class WatchedList(list):
    def __iter__(self):
        effects["list"] += 1
        return super().__iter__()


class CountedError(Exception):
    def __str__(self):
        effects["error"] += 1
        return "counted"


@dataclasses.dataclass
class Order:
    id: int
    note: object

    def __getattribute__(self, name):
        effects["attribute"] += 1
        return object.__getattribute__(self, name)


class Reader(logging.Handler):
    """Never formats: it keeps each record, as an exporter does."""

    def __init__(self):
        super().__init__()
        self.records = []

    def emit(self, record):
        self.records.append(record)


def stream_handler(name, formatter):
    handler = logging.StreamHandler(outputs[name])
    handler.setFormatter(formatter)
    return handler


def values():
    cycle = []
    cycle.append(cycle)
    yield from TEXTS
    yield from (None, True, 7, 2.5, b"\xff%41", {1}, (), ("a", "b"), [1, [2]], {"a": {"b": 1}})
    yield from (["authorization", "content-type"], {"authorization": "declined"}, cycle)
    yield from (OrderedDict(a=1), namedtuple("Point", "x y")(1, 2), enum.Enum("Size", "S").S)
    yield from (datetime.date(2024, 1, 1), decimal.Decimal("1.10"), uuid.UUID(int=7))
    yield from (PurePosixPath("/srv/a b"), httpx.URL("https://h/?q=a%20b"), lazystr("later"))
    yield from (Counted(), ReadOnce(), Computed(), WatchedList([1]), Order(1, Counted()))
    yield from (CountedError(Counted()), (n for n in range(3)))
    yield SimpleLazyObject(lambda: effects.update(["woken"]) or "user")


def log_values():
    for value in values():
        log.info("%s and %r", value, value)
    for value in values():
        log.info(value)
    for value in values():
        log.info("with extra", extra={"value": value, "payment_authorization": "declined"})
    log.info("%(a)s is 100%%", {"a": 1, "unused": Counted()})


def log_failures(reader):
    def connect(password):
        raise CountedError from FileNotFoundError(2, "No such file", "db.sock")

    config = SimpleNamespace(DB_PASSWORD="")
    try:
        connect(password=config.DB_PASSWORD)
    except CountedError as error:
        log.exception("no database", stack_info=True)
        effects["the real exception"] += reader.records[-1].exc_info[1] is error
        log.error("several", exc_info=ExceptionGroup("batch", [error, KeyError(Counted())]))
        loguru.logger.exception("no database")
        structlog.get_logger().exception("no database")
    log.error("no exception", exc_info=True)
    thread = threading.Thread(target=connect, args=[""], name="worker")
    thread.start()
    thread.join()


def log_what_is_never_printed():
    settings.configure(
        DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}},
        INSTALLED_APPS=["django.contrib.contenttypes"],
        LOGGING_CONFIG=None,
    )
    django.setup()
    from django.contrib.contenttypes.models import ContentType

    with connection.schema_editor() as schema:
        schema.create_model(ContentType)
    quiet = logging.getLogger("shop.model")
    quiet.propagate = False
    quiet.handlers = [stream_handler("quiet", logging.Formatter()), Reader()]
    with connection.execute_wrapper(lambda run, *query: effects.update(["SQL"]) or run(*query)):
        quiet.info("listing", extra={"orders": ContentType.objects.all()})
    quiet.info("%r", LogsItself())


def log_elsewhere():
    for value in values():
        loguru.logger.bind(value=value).info("{}", value)
    for value in values():
        structlog.get_logger().info("event", value=value)


def main():
    if sys.argv[1] == "on":
        sume_transport.enable(httpx.Client(), journal="memory")

    reader, records = Reader(), queue.SimpleQueue()
    log.setLevel(logging.DEBUG)
    log.handlers = [
        stream_handler("plain", logging.Formatter("%(levelname)s %(funcName)s %(message)s")),
        stream_handler("braces", logging.Formatter("{threadName} {message:.60}", style="{")),
        stream_handler("json", JsonFormatter(json_default=repr)),
        logging.handlers.MemoryHandler(5, target=stream_handler("memory", None)),
        logging.handlers.QueueHandler(records),
        reader,
    ]
    loguru.logger.configure(
        handlers=[{"sink": outputs["loguru"], "format": "{function} {message} {extra}"}]
    )
    structlog.configure(
        [structlog.processors.format_exc_info, structlog.processors.KeyValueRenderer()],
        logger_factory=structlog.PrintLoggerFactory(outputs["structlog"]),
    )

    log_values()
    log_failures(reader)
    log_what_is_never_printed()
    log_elsewhere()

    while not records.empty():
        print(records.get().msg, file=outputs["queue"])
    for record in reader.records:
        shape = {name: type(value).__name__ for name, value in vars(record).items()}
        print(shape, record.msg, record.args, getattr(record, "value", ""), file=outputs["reader"])
    address = re.compile(r"0x[0-9a-f]{6,}")
    written = {name: address.sub("0x", output.getvalue()) for name, output in outputs.items()}
    print(json.dumps({"written": written, "effects": effects}))


if __name__ == "__main__":
    main()
