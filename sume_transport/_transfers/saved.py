"""Whether a file already is a job's result, so that `download` can leave it alone.

Only the file's hash can tell, since an edit may keep its size and its time. Sume does not always
give a checksum to compare it with, so the job's record in the journal keeps one of what we saved.
"""

import hashlib
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from .. import _process
from .._clients.client import Client
from .._deadline import Deadline
from .._errors.kinds import JournalError
from .._keys import links
from .._keys.identity import digest, job_record_id
from .._keys.ledger import Ledger
from .._keys.writer import Query, Transaction, writer_for
from .._telemetry import Trace
from ..journals._records import JobRecord

JOURNAL_SECONDS = 5.0  # a download can do without the journal, so it waits little


class Wanted(NamedTuple):
    """A link, and whatever its job says of it."""

    link: str
    sha256: str | None = None
    job_id: str | None = None
    size: int | None = None
    content_type: str = ""


async def is_saved(client: Client, trace: Trace, wanted: Wanted, file: Path) -> bool:
    """False for a bare link, which may serve another file each time."""
    if not (wanted.sha256 or wanted.job_id):
        return False
    sha256 = await client.io.in_thread(partial(_hash_of, file, wanted.size))
    if sha256 is None or wanted.sha256:
        return sha256 is not None and sha256 == wanted.sha256
    with suppress(JournalError):
        job = await _ledger(client, trace).look_up(job_record_id(str(wanted.job_id)), JobRecord)
        return job is not None and job.saved == _receipt(wanted, sha256)
    return False


async def note_saved(client: Client, trace: Trace, wanted: Wanted, sha256: str) -> None:
    if wanted.sha256 or not wanted.job_id:
        return
    record_id, ledger = job_record_id(wanted.job_id), _ledger(client, trace)

    def apply(tx: Transaction) -> None:
        if job := tx.get(record_id, JobRecord):
            tx.put(job.replace(saved=_receipt(wanted, sha256)))

    ledger.tell(apply, Query([record_id]))
    await ledger.flush()


def _receipt(wanted: Wanted, sha256: str) -> str:
    return digest(links.unsigned(wanted.link), sha256)


def _hash_of(file: Path, size: int | None) -> str | None:
    """None unless it is a plain file that can be read, and has the size if one is given."""
    with suppress(OSError):
        if file.is_file() and size in (None, file.stat().st_size):
            with file.open("rb") as content:
                return hashlib.file_digest(content, "sha256").hexdigest()
    return None


def _ledger(client: Client, trace: Trace) -> Ledger:
    here = _process.current()
    writer = writer_for(client.guard(client.base_url).journal, here)
    return Ledger(writer, here, Deadline(JOURNAL_SECONDS, here, client.io), trace)
