"""Reading a submit: what it asks for, under which name, and whose key it goes with."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from .._errors import explain
from .._keys import identity, links, names
from .._keys.entries import Lookup
from .._keys.identity import Body, Fingerprint, Submission
from .._sume.routes import SDK_USER_AGENT
from . import uploads
from .call import Call

T = TypeVar("T")

QUICK_BODY = 64 * 1024  # bytes; a larger body is worked on off the event loop


async def read_submission(call: Call, *, replaying: bool) -> Submission:
    target, settings = call.target, call.settings
    name = None if settings.fresh else names.current(settings.operation)
    body = await call.connection.read_body()
    content, names_webhook, found = await _work_on(call, body, partial(_inspect, body))
    hashes, source = await uploads.recognise(call, found)
    hashed = await _work_on(call, body, lambda: identity.digest(links.with_hashes(content, hashes)))
    request = identity.digest(target.root, target.path, target.query, hashed)
    fingerprint = Fingerprint(target.credential, request)

    key, named = target.callers_key, bool(name or (replaying and not settings.fresh))
    may_resume = settings.resume and not settings.fresh
    kept_key = replaced_key = None
    if key and (await _gives_way(call, key, fingerprint, named)):
        replaced_key = key
    elif key:
        kept_key = key
        may_resume &= identity.is_random_uuid(key) and not settings.caller_keys
    if kept_key and name and not (identity.is_random_uuid(kept_key) and not settings.caller_keys):
        call.process.warn_once(explain.KEY_IN_OPERATION)
    return Submission(
        fingerprint,
        None if kept_key else name,
        callers_key=kept_key,
        replaced_key=None if name or settings.fresh else replaced_key,
        may_resume=may_resume,
        whole=body.whole,
        names_webhook=names_webhook,
        uploads=tuple(hashes),
        source=source,
    )


async def _gives_way(call: Call, key: str, fingerprint: Fingerprint, named: bool) -> bool:
    """Whether a caller's key is replaced with one of ours."""
    choice = call.settings.caller_keys
    if choice:
        return choice == "replace"
    if call.target.user_agent.startswith(SDK_USER_AGENT):
        return True
    if not identity.is_random_uuid(key):
        # "video-<uuid>" may be new each time, and "order-<uuid>" may not.
        if (named or call.settings.resume) and identity.RANDOM_UUID.search(key.lower()):
            call.process.warn_once(explain.UUID_IN_KEY)
        return False
    if not named:
        return False
    own = Lookup([identity.callers_record_id(key, fingerprint)])
    await call.patience.ask(call.writer, own)
    return all(record.state in ("unused", "refused") for record in own.notes.values())


async def _work_on(call: Call, body: Body, task: Callable[[], T]) -> T:
    return task() if len(body.content) <= QUICK_BODY else await call.connection.io.in_thread(task)


def _inspect(body: Body) -> tuple[bytes, bool, dict[str, str]]:
    """Its canonical form, whether it names a webhook, and its links."""
    content, names_webhook = identity.canonical(body)
    return content, names_webhook, links.find(content)
