"""Upgrading the records that versions 0.1 and 0.2 wrote, which are in format 1.

Format 1 had one kind of record, for keys. Any other fact was a *note*: a record with no route,
whose id says what it is about, and whose `key` field holds its value.

    Note                            Its value                       Becomes
    hold-<job>                      "price name"                    a job
    counted-<job>                   a copy of the hold              part of that job
    delivered-<status>-<job>        JSON with the job's error       part of that job
    take-<series>-<number>          "files digest,former digest"    part of the take's key
    link-<digest>, asset-<digest>   "content id file digest"        an upload
    content-<digest>                a SHA-256                       an upload
    replaced-<digest>               the id of a key's record        an alias
    key-<digest>                    the digest of a request         an alias
    waiting-<owner>, tally-<job>                                    nothing

A record keeps its id and its revision, so the upgraded record can stand for the stored one in a
swap. This file describes what is on users' disks, so it shares no constant with today's rules.
"""

import hashlib
import json
import re
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ._store import (
    AliasRecord,
    Format1Record,
    JobRecord,
    KeyRecord,
    KeySource,
    Record,
    State,
    UploadRecord,
)

Get = Callable[[str], Record | None]  # returns a stored record, in either format

A_YEAR = 365 * 24 * 3600.0  # seconds for which takes and uploads now last; it was 30 days

_ENDINGS = ("completed", "failed", "canceled")
_TAKE_NAME = re.compile(r"(?P<replay>.*)/take (?P<position>\d{1,9})")
_UUID_4 = re.compile(r"[\da-f]{8}-?[\da-f]{4}-?4[\da-f]{3}-?[89ab][\da-f]{3}-?[\da-f]{12}")


def upgrade(record: Format1Record, get: Get, find: Get) -> Record | None:
    """Returns the record in format 2, or None for a note that has no record of its own there.

    `get` reads another record by its id, and `find` reads a key by its job's id.
    """
    if record.route:
        return _key(record, get)
    prefix, _, subject = record.id.partition("-")
    match prefix:
        case "hold":
            return _held_job(record, subject, get, find)
        case "link" | "asset":
            content_id, _, file_digest = record.key.partition(" ")
            upload = UploadRecord(**_basics(record), content_id=content_id, file_digest=file_digest)
            return upload.replace(expires=_extended(record))
        case "content":
            upload = UploadRecord(**_basics(record), sha256=record.key)
            return upload.replace(expires=_extended(record))
        case "replaced" | "key":
            return AliasRecord(**_basics(record), target=record.key)
    return None


def upgrade_all(records: Iterable[Record]) -> Iterator[Record]:
    """Yields a whole journal in format 2. Records that are in format 2 already stay as they are."""
    by_id = {record.id: record for record in records}
    by_job = {record.job_id: record for record in by_id.values() if record.job_id}
    jobs_without_hold = set()
    for record in by_id.values():
        if not isinstance(record, Format1Record):
            yield record
        elif upgraded := upgrade(record, by_id.get, by_job.get):
            yield upgraded
        elif record.id.startswith("delivered-"):
            job_id = record.id.split("-", 2)[-1]
            if f"hold-{job_id}" not in by_id and job_id not in jobs_without_hold:
                jobs_without_hold.add(job_id)
                job = JobRecord(**_basics(record), job=job_id).replace(id=f"hold-{job_id}")
                yield _with_deliveries(job, by_id.get)


def former_labels(label: str) -> tuple[str, ...]:
    """The other labels that a key with this one may have had in format 1."""
    fingerprint, _, suffix = label.rpartition(".")
    if suffix not in ("left", "keyed"):
        return ()
    return fingerprint, f"{fingerprint}.held", f"{fingerprint}.failed"


# Keys


def _key(old: Format1Record, get: Get) -> KeyRecord:
    source, state = _source(old), _state(old)
    key = KeyRecord(
        **_basics(old),
        name=old.operation,
        state=state,
        label=_label(old.fingerprint, source, state),
        owner=None if state in ("abandoned", "closed") else old.owner,
        job_id=old.job_id,
        key=old.key,
        source=source,
        fingerprint=old.fingerprint,
        origin=old.origin,
        route=old.route,
        machine=old.machine,
        request_id=old.request_id,
        trace=old.trace,
        generation=old.generation,
    )
    return _as_take(key, get) if source == "take" else key


def _source(old: Format1Record) -> KeySource:
    if old.id.startswith("op-"):
        return "operation"
    if old.id.startswith("rp-"):
        return "take"
    if old.key.startswith(old.id):
        return "random"
    return "callers_uuid" if _UUID_4.fullmatch(old.key.lower()) else "callers_key"


def _state(old: Format1Record) -> State:
    match old.state:
        case "sending" if old.job_id:
            return "resuming"
        case "accepted":
            return "accepted" if old.owner else "handed_off"
        case "waiting":
            return "accepted" if old.owner else "abandoned"
    return old.state


def _label(fingerprint: str, source: KeySource, state: State) -> str | None:
    if source in ("operation", "take") or state in ("closed", "refused", "unused", "handed_off"):
        return None
    if source == "callers_key":
        return f"{fingerprint}.keyed"
    if source == "random" and state in ("sending", "unanswered"):
        return fingerprint
    if source == "random" and state == "failed":
        return f"{fingerprint}.failed"
    return f"{fingerprint}.left"


def _as_take(key: KeyRecord, get: Get) -> KeyRecord:
    key = key.replace(expires=_extended(key))
    name = _TAKE_NAME.fullmatch(key.name or "")
    if not name:  # it was cut short, being over 300 characters. Its id still finds it
        return key
    number = int(name["position"]) - 1
    request = key.fingerprint.partition(".")[2]
    note = _note(get, f"take-{_digest(name['replay'], request)}-{number}")
    files, _, former_files = (note.key if note else "").partition(",")
    return key.replace(take=number, files_digest=files, former_files_digest=former_files)


# Jobs


def _held_job(hold: Format1Record, job_id: str, get: Get, find: Get) -> JobRecord:
    price, _, name = hold.key.partition(" ")
    job = JobRecord(
        **_basics(hold), name=name or None, job=job_id, key="", hold=None if price == "0" else price
    )
    key = find(job_id)
    if isinstance(key, Format1Record):
        key = _key(key, get)
    if isinstance(key, KeyRecord):
        job = job.replace(key=key.key, expires=max(job.expires, key.expires))
    job = _with_deliveries(job, get)
    if _note(get, f"counted-{job_id}"):
        endings = tuple(dict.fromkeys((*job.endings, "completed")))
        job = job.replace(counted=True, status="completed", endings=endings)
    return job


def _with_deliveries(job: JobRecord, get: Get) -> JobRecord:
    notes = {
        status: note for status in _ENDINGS if (note := _note(get, f"delivered-{status}-{job.job}"))
    }
    if not notes:
        return job
    statuses = tuple(sorted(notes, key=lambda status: notes[status].created))
    latest = notes[statuses[-1]]
    return job.replace(
        status=statuses[-1],
        endings=statuses,
        deliveries=statuses,
        error=_error_in(latest),
        expires=max(job.expires, latest.expires),
    )


def _error_in(delivery: Format1Record) -> dict[str, Any] | None:
    try:
        return dict(json.loads(delivery.key)["error"]) or None
    except (ValueError, TypeError, KeyError):  # one damaged note must not stop a migration
        return None


# Every kind


def _basics(old: Record) -> dict[str, Any]:
    return {
        name: getattr(old, name) for name in ("id", "revision", "created", "updated", "expires")
    }


def _extended(record: Record) -> float:
    """Returns its new time of expiry. What has expired does not come back."""
    if record.expires <= time.time():
        return record.expires
    return max(record.expires, record.updated + A_YEAR)


def _note(get: Get, note_id: str) -> Format1Record | None:
    note = get(note_id)
    return note if isinstance(note, Format1Record) else None


def _digest(*parts: str) -> str:
    hashed = hashlib.sha256()
    for part in parts:
        data = part.encode(errors="surrogatepass")
        hashed.update(len(data).to_bytes(8) + data)
    return hashed.hexdigest()[:32]
