"""Letting a rerun's `upload` return the link that the same file got before.

The journal holds no link, but Sume's record of a job echoes its input. So the way back is:

    a file's name and bytes -> the record of its link -> a job that was given the link -> the link

The job is read with the upload's own credential, so a link never crosses to another account. A link
belongs to one name, because copies of a photo are told apart by the names on their links.

Nobody knows how long a link lasts, so three rules guard the jobs that are bought with an old one:

1. Links are reused only inside `replay`. Any other program may be keeping its link for later.
2. The link must serve the file when `upload` returns it, and again just before any submit that
   names it is sent. The first check is for the clients that we do not see.
3. Every job that was given the link must have completed. If one failed, the link may be why.
"""

from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass

from .._errors import explain
from .._errors.kinds import JournalError
from .._keys import links
from .._keys.identity import Files, digest, job_record_id
from .._keys.names import DAY, REPLAY_LIFETIME
from .._keys.runs import Run
from .._keys.writer import Query, Transaction
from .._sume.replies import Reply
from ..journals._records import AliasRecord, JobRecord, UploadRecord
from . import listing
from .call import Call, job_in

MOST_JOBS = 100  # that a link's record lists. One that has had more is not reused
CHECK_PAUSES = (0.25, 1.0, 4.0)  # seconds between a submit's tries at a link that does not answer


@dataclass(slots=True)
class Offer:
    """What `upload` is about to send. It goes down with the request for a ticket."""

    run: Run
    sha256: str
    served: str  # what its link would serve, as `served_as` writes it
    link: str | None = None  # set if the bytes need not be sent


offered: ContextVar[Offer | None] = ContextVar("sume_transport.offer", default=None)


# An upload


async def instead_of_ticket(call: Call, file_digest: str) -> Reply | None:
    """Returns the answer to give `upload` if Sume already has its file."""
    offer = offered.get()
    if offer is None:
        return None
    with suppress(JournalError):  # an upload can do without the journal
        offer.link = await _earlier_link(call, offer, file_digest)
    if offer.link is None:
        return None
    return Reply(call.target.route, 200, {}, {"data": {"public_url": offer.link}})


async def _earlier_link(call: Call, offer: Offer, file_digest: str) -> str | None:
    alias_id = _alias_id(call, file_digest, offer.sha256)
    upload = await call.ledger.ask(lambda tx: _proven(tx, alias_id, offer), Query([alias_id]))
    if upload is None:
        return None
    job = job_in(await listing.read_job(call, offer.run, upload.jobs[-1], attempts=1))
    echoed = links.inputs(job.raw.get("input") if job else None)
    link = next((each for each in echoed if links.find(each.encode()).get(upload.id) == each), None)
    if link is None or await _ask_link(call, link) != offer.served:
        return None

    def mark(tx: Transaction) -> bool:
        current = tx.get(upload.id, UploadRecord)
        if current and current.reused_as != offer.served:
            tx.put(current.replace(reused_as=offer.served))
        _lead_to(tx, alias_id, upload.id)
        return current is not None

    return link if await call.ledger.ask(mark, Query([upload.id, alias_id])) else None


def _proven(tx: Transaction, alias_id: str, offer: Offer) -> UploadRecord | None:
    """The record of the file's last link, if it has had jobs and all of them have completed."""
    alias = tx.get(alias_id, AliasRecord)
    upload = tx.get(alias.target, UploadRecord) if alias else None
    if upload is None or not 0 < len(upload.jobs) <= MOST_JOBS:
        return None
    ids = [job_record_id(job_id) for job_id in upload.jobs]
    tx.read(Query([*ids, str(upload.content_id)]))
    content = tx.get(str(upload.content_id), UploadRecord)
    jobs = [tx.get(each, JobRecord) for each in ids]
    all_completed = all(job and job.status == "completed" for job in jobs)
    return upload if all_completed and content and content.sha256 == offer.sha256 else None


# A submit


async def check_links(call: Call, files: Files) -> None:
    """Call this just before a submit is sent. Raises unless each reused link serves its file."""
    for link, expected in files.reused:
        for pause in (*CHECK_PAUSES, None):
            served = await _ask_link(call, link)
            if served is not None or pause is None or pause > call.deadline.left:
                break
            await call.pause(pause, "input_etag")
        if served != expected:
            raise explain.stale_upload(answered=served is not None)


def note_job(call: Call, files: Files, job_id: str) -> None:
    """Note that this job was given the links of these uploads."""
    hashes = {links.link_id(link): sha256 for link, sha256 in files.hashes.items()}

    def apply(tx: Transaction) -> None:
        for upload in filter(None, (tx.get(each, UploadRecord) for each in hashes)):
            if job_id not in upload.jobs and len(upload.jobs) <= MOST_JOBS:
                tx.put(upload.replace(jobs=(*upload.jobs, job_id)))
                _lead_to(tx, _alias_id(call, upload.file_digest, hashes[upload.id]), upload.id)

    if hashes:
        call.ledger.tell(apply, Query(list(hashes)))


async def _ask_link(call: Call, link: str) -> str | None:
    with call.trace.hiding_urls():
        return await call.connection.served_by(link)


def _alias_id(call: Call, file_digest: str, sha256: str) -> str:
    return "file-" + digest(call.target.root, file_digest, sha256)


def _lead_to(tx: Transaction, alias_id: str, target: str) -> None:
    """Make the alias, or renew it."""
    alias, now = tx.get(alias_id, AliasRecord), tx.now
    if not (alias and alias.target == target and alias.updated > now - DAY):
        expires = now + REPLAY_LIFETIME
        tx.put(AliasRecord(id=alias_id, target=target, created=now, updated=now, expires=expires))
