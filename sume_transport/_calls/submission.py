"""Reading a submit: what it asks for, under which name, and whose key it goes with."""

import re
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from .._errors import explain
from .._flow.steps import Flow, ReadBody, Work
from .._keys import identity, links, names
from .._keys.identity import Body, Fingerprint, Submission
from .._sume.routes import SDK_USER_AGENT
from . import uploads
from .call import Call

T = TypeVar("T")

QUICK_BODY = 64 * 1024  # bytes; a larger body is worked on off the event loop
_RANDOM_UUID = re.compile(r"[\da-f]{8}-?[\da-f]{4}-?4[\da-f]{3}-?[89ab][\da-f]{3}-?[\da-f]{12}")


def read_submission(call: Call, *, replaying: bool) -> Flow[Submission]:
    target, settings = call.target, call.settings
    name = None if settings.fresh else names.current(settings.operation)
    kept_key = replaced_key = None
    if target.callers_key and _replaces(call, target.callers_key, replaying):
        replaced_key = target.callers_key
    else:
        kept_key = target.callers_key
    if kept_key and name:
        call.process.warn_once(explain.KEY_IN_OPERATION)
        name = None

    body: Body = yield ReadBody()
    content, names_webhook, found = yield from _work_on(body, partial(_inspect, body))
    hashes, source = yield from uploads.recognise(call, found)
    hashed = yield from _work_on(body, lambda: identity.digest(links.with_hashes(content, hashes)))
    request = identity.digest(target.root, target.path, target.query, hashed)
    return Submission(
        Fingerprint(target.credential, request),
        name,
        callers_key=kept_key,
        replaced_key=None if name or settings.fresh else replaced_key,
        whole=body.whole,
        names_webhook=names_webhook,
        uploads=tuple(hashes),
        source=source,
    )


def _replaces(call: Call, key: str, replaying: bool) -> bool:
    """Unless told, we replace a caller's key only where a rerun plainly could not repeat it."""
    choice = call.settings.caller_keys
    if choice:
        return choice == "replace"
    if call.target.user_agent.startswith(SDK_USER_AGENT):
        return True
    if not (replaying or call.settings.unchanged_script):
        return False
    uuid = _RANDOM_UUID.search(key.lower())
    is_uuid = uuid is not None and uuid[0] == key.lower()
    if uuid and not is_uuid:  # "video-<uuid>" may be new each time, and "order-<uuid>" may not
        call.process.warn_once(explain.UUID_IN_KEY)
    return is_uuid


def _work_on(body: Body, task: Callable[[], T]) -> Flow[T]:
    return task() if len(body.content) <= QUICK_BODY else (yield Work(task))


def _inspect(body: Body) -> tuple[bytes, bool, dict[str, str]]:
    """Its canonical form, whether it names a webhook, and its links."""
    content, names_webhook = identity.canonical(body)
    return content, names_webhook, links.find(content)
