"""Runs its argument as set-up, buys a job, and prints where the library has put code of its own.

It knows nothing of how the library patches. It looks through every module, class and logger.
"""

import importlib
import json
import logging
import os
import sys
from collections import defaultdict
from functools import partial
from pathlib import Path
from types import FunctionType, ModuleType

import httpx
import wrapt

import sume_transport

LIBRARIES = """logging.handlers threading traceback warnings subprocess urllib.request requests
    httpx2 hpack structlog loguru django.utils.log sentry_sdk""".split()
PACKAGE = str(Path(sume_transport.__file__).parent)


def is_ours(value):
    kind = type(value)
    if kind is FunctionType:
        return value.__code__.co_filename.startswith(PACKAGE + os.sep)
    if issubclass(kind, wrapt.FunctionWrapper):
        return is_ours(value._self_wrapper)
    inner = {classmethod: "__func__", staticmethod: "__func__", property: "fget", partial: "func"}
    if kind in inner:
        return is_ours(getattr(value, inner[kind]))
    return is_our_name(kind.__module__)


def is_our_name(module):
    return str(module).partition(".")[0] == "sume_transport"


def namespaces():
    for name, module in list(sys.modules.items()):
        if name == "__main__" or not issubclass(type(module), ModuleType):
            continue
        if str(vars(module).get("__file__")).startswith(PACKAGE + os.sep):
            continue
        yield name, vars(module)
        for attribute, value in list(vars(module).items()):
            if issubclass(type(value), type) and not is_our_name(value.__module__):
                yield f"{value.__module__}.{value.__qualname__}", vars(value)
            elif type(value) is logging.Logger:
                yield f"{name}.{attribute}", vars(value)


def patches():
    """Each patch, as the list of its names: `from x import y` can give it a second one."""
    found = defaultdict(set)
    for owner, namespace in namespaces():
        for name, value in list(namespace.items()):
            if is_ours(value):
                found[id(value)].add(f"{owner}.{name}")
    yield from map(sorted, found.values())

    if any(
        is_ours(each) or isinstance(each, wrapt.importer.ImportHookFinder) for each in sys.meta_path
    ):
        yield ["sys.meta_path"]
    for name in ("", "sume_transport"):
        logger = logging.getLogger(name)
        if logger.filters or any(type(each) is not logging.NullHandler for each in logger.handlers):
            yield [f'logging.getLogger("{name}").handlers']


def main():
    for name in LIBRARIES:
        importlib.import_module(name)
    key = {"Authorization": f"Bearer {os.environ['SUME_API_KEY']}"}
    client = httpx.Client(base_url=os.environ["SUME_API_BASE_URL"], headers=key)
    exec(sys.argv[1])
    client.post("/v1/video-router/generate", json={"prompt": "a fox"}).raise_for_status()
    print(json.dumps(list(patches())))


if __name__ == "__main__":
    main()
