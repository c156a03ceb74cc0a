"""Finding out what a request's links hold.

Sume gives each upload a new link, so a rerun's request never looks the same. We hash the bytes as
they go by, and note the hash in the journal, where any process can find it by the link.

An input that lives elsewhere is the opposite case: its address stays the same when the photo
changes. Inside `replay` it is asked for its ETag. Anywhere else we fetch nothing, since the address
may be a customer's.
"""

from collections.abc import Awaitable, Callable, Collection, Iterable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

from .. import _errors
from .._keys import identity
from .._keys.claims import point_alias
from .._keys.identity import Files, Submission, digest, job_record_id
from .._keys.ledger import Ledger
from .._keys.names import REPLAY_LIFETIME
from .._keys.runs import Run
from .._keys.writer import Query, Transaction
from .._process import LAST_CHANCE
from .._sume import routes
from .._sume.replies import PLACEHOLDER_ORIGIN, JobView, Reply, as_object, as_text, parse_json
from .._sume.routes import DIRECT_UPLOAD, UPLOAD_TICKETS, origin_of
from ..journals._store import AliasRecord, JobRecord, UploadRecord
from . import listing
from .call import Call, job_in

UPLOAD_URL_LIFETIME = 3600.0  # seconds; Sume's last 15 minutes
MOST_FETCHED = 256 * 1024 * 1024  # bytes of a link that is fetched in order to hash it
LINK_SECONDS = 10.0  # for one look at a link's first byte
ETAG_PAUSES = (0.25, 1.0)  # seconds between the tries at an input that does not answer
UNFETCHABLE_SECONDS = 24 * 3600.0
_NOT_INPUT = ("model", "mode", "webhook_url", "communication")  # which a job's `input` may lack

# The path that `upload` is sending. Sume is told only a digest of it.
uploading: ContextVar[str | None] = ContextVar("sume_transport.file", default=None)


class File(NamedTuple):
    """Which copy of a photo is being uploaded."""

    name: str | None
    digest: str


# Uploads as they go by


async def file_of(call: Call) -> File | None:
    """The file that this request begins to upload, if any. Ask before it is sent."""
    if call.target.path == DIRECT_UPLOAD:
        fields: dict[str, Any] = dict(parse_qsl(call.target.query.decode("latin-1")))
    elif call.target.path in UPLOAD_TICKETS:
        fields = as_object(parse_json((await call.connection.read_body()).content))
    else:
        return None
    filename = as_text(fields.get("filename"))
    return File(uploading.get() or filename, digest(filename or ""))


async def note_upload(call: Call, reply: Reply, file: File | None) -> None:
    """Learn from a request of any of Sume's three ways to upload."""
    target, link, ledger = call.target, reply.uploaded_link, call.ledger
    named = {"file": file.name, "file_digest": file.digest} if file else {}
    if target.route.name == "upload":
        # The journal that knows the link is the one that must hear of its content.
        if journal := call.process.upload_urls.get(target.upload_url):
            ledger = Ledger(journal, call.deadline, call.trace)
        if reply.sent_sha256:
            ledger.note_upload(identity.content_id(target.upload_url), sha256=reply.sent_sha256)
    elif upload_url := reply.upload_url:
        with suppress(ValueError):
            upload_url = "".join(routes.split_url(upload_url))
        call.process.upload_urls.put(upload_url, ledger.writer.journal, UPLOAD_URL_LIFETIME)
        ids = (
            link and identity.link_id(link),
            reply.asset_id and identity.asset_record_id(reply.asset_id),
        )
        for record_id in filter(None, ids):
            ledger.note_upload(record_id, content_id=identity.content_id(upload_url), **named)
    elif link and reply.sent_sha256:
        ledger.note_upload(identity.content_id(link), sha256=reply.sent_sha256)
        ledger.note_upload(identity.link_id(link), content_id=identity.content_id(link), **named)
    elif link and reply.asset_id:
        ledger.copy_upload(identity.asset_record_id(reply.asset_id), identity.link_id(link))
    await ledger.flush()


# The links of a submit


async def uploaded_files(call: Call, found: dict[str, str], run: Run | None) -> Files:
    """Which of a body's links are uploads, and of what. `found` is from `links.find`."""
    uploads = await call.ledger.uploads(list(found))
    hashes = {}
    for upload, sha256 in uploads:
        link = found[upload.id]
        if sha256 is None and run and upload.created >= run.terms.began:
            sha256 = await _hash_unseen_upload(call, link, str(upload.content_id))
        if sha256:
            hashes[link] = sha256
    names = sorted(upload.file for upload, _ in uploads if upload.file)
    names_digest = "".join(sorted(each.file_digest for each, _ in uploads))
    reused = tuple((found[each.id], each.reused_as) for each, _ in uploads if each.reused_as)
    return Files(hashes, tuple(names), names_digest, reused)


async def _hash_unseen_upload(call: Call, link: str, content_id: str) -> str | None:
    """For an upload that went through a client that we do not see. It is tried once."""
    if link in call.process.unfetchable_links:
        return None
    sha256 = await _hash(call, link)
    if sha256 is None:
        call.process.unfetchable_links.put(link, True, UNFETCHABLE_SECONDS)
        call.process.warn_once(_errors.UNSEEN_UPLOAD)
        return None
    call.ledger.note_upload(content_id, sha256=sha256)
    await call.ledger.flush()
    return sha256


async def _hash(call: Call, link: str) -> str | None:
    with call.trace.hiding_urls():
        return await call.connection.hash_link(link, MOST_FETCHED)


async def versions(call: Call, inputs: Collection[str], run: Run) -> dict[str, str]:
    """Returns what stands for each input that has an ETag: that, and its address unsigned."""
    stand_ins = {}
    for link in sorted(inputs):
        origin = origin_of(link)
        if origin is None or origin == PLACEHOLDER_ORIGIN or call.origins.knows(origin):
            continue
        ask = partial(_ask_for_etag, call, link)
        if etag := await call.ledger.ask_once(run.scratch, digest(link), "input_etag", ask):
            stand_ins[link] = f"{identity.unsigned(link)} {etag}"
    return stand_ins


async def _ask_for_etag(call: Call, link: str) -> str:
    """Returns its digest, or "" for none. That looks like another request, so it is tried again."""
    had_time = bool(call.deadline.left)
    etag = await _ask_link(call, call.connection.etag_of, link, ETAG_PAUSES)
    if etag is None and had_time and not call.deadline.left:
        raise _errors.slow_input(str(origin_of(link)))
    if etag is None:
        call.process.warn_once(_errors.unreachable_input(str(origin_of(link))))
    return digest(etag) if etag else ""


async def _ask_link(
    call: Call,
    ask: Callable[[str, float], Awaitable[str | None]],
    link: str,
    pauses: Iterable[float] = (),
) -> str | None:
    """Try again after each of the pauses, for as long as the link's server gives no answer."""
    for pause in (*pauses, None):
        with call.trace.hiding_urls():
            answer = await ask(link, min(max(call.deadline.left, LAST_CHANCE), LINK_SECONDS))
        if answer is not None or pause is None or pause > call.deadline.left:
            break
        await call.pause(pause, "input_etag")
    return answer


# The links of a job that Sume already has


async def made_by(call: Call, job: JobView, submission: Submission) -> bool:
    """Whether Sume's own record shows that the job was made by this request.

    The record echoes the job's input, with the links that it was given then. Each field must match,
    but a link may be another to the same bytes, or the same one signed at another time.
    """
    fields = submission.fields
    if "model" in fields and job.raw.get("model") != fields["model"]:
        return False
    theirs = as_object(job.raw.get("input"))
    ours = as_object(fields.get("input")) if "input" not in theirs and "input" in fields else fields
    ours, theirs = ({name: it[name] for name in it.keys() - _NOT_INPUT} for it in (ours, theirs))
    pending: list[tuple[Any, Any]] = [(ours, theirs)]
    different_links = []
    while pending:
        our, their = pending.pop()
        if isinstance(our, dict) and isinstance(their, dict) and our.keys() == their.keys():
            pending += ((our[name], their[name]) for name in our)
        elif isinstance(our, list) and isinstance(their, list) and len(our) == len(their):
            pending += zip(our, their, strict=True)
        elif our != their and identity.is_link(our) and identity.is_link(their):
            different_links.append((our, their))
        elif our != their:
            return False
    for our, their in different_links:
        if not await _is_same_input(call, our, their, submission.files):
            return False
    return bool(theirs) and submission.whole


async def _is_same_input(call: Call, ours: str, theirs: str, files: Files) -> bool:
    if ours not in files.hashes:
        return identity.unsigned(ours) == identity.unsigned(theirs)
    # Only Sume's own media is fetched.
    return origin_of(theirs) == origin_of(ours) and await _hash(call, theirs) == files.hashes[ours]


# Letting a rerun's `upload` return the link that the same file got before
#
# The journal holds no link, but Sume's record of a job echoes its input. So the way back is:
#
#     a file's name and bytes -> the record of its link -> a job that was given the link -> the link
#
# The job is read with the upload's own credential, so a link never crosses to another account. A
# link belongs to one name, because copies of a photo are told apart by the names on their links.
#
# Nobody knows how long a link lasts, so three rules guard the jobs that are bought with an old one:
#
# 1. Links are reused only inside `replay`. Any other program may be keeping its link for later.
# 2. The link must serve the file when `upload` returns it, and again just before any submit that
#    names it is sent. The first check is for the clients that we do not see.
# 3. Every job that was given the link must have completed. If one failed, the link may be why.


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


async def instead_of_ticket(call: Call, file_digest: str) -> Reply | None:
    """Returns the answer to give `upload` if Sume already has its file."""
    offer = offered.get()
    if offer is None:
        return None
    offer.link = await _earlier_link(call, offer, file_digest)
    if offer.link is None:
        return None
    return Reply(call.target.route, 200, {}, {"data": {"public_url": offer.link}})


async def _earlier_link(call: Call, offer: Offer, file_digest: str) -> str | None:
    alias_id = _alias_id(call, file_digest, offer.sha256)
    upload = await call.ledger.peek(lambda tx: _proven(tx, alias_id, offer), Query([alias_id]))
    if upload is None:
        return None
    job = job_in(await listing.read_job(call, offer.run, upload.jobs[-1], attempts=1))
    echoed = identity.input_links(job.raw.get("input") if job else None)
    link = next(
        (each for each in echoed if identity.links_in(each.encode()).get(upload.id) == each), None
    )
    if link is None or await _ask_link(call, call.connection.served_by, link) != offer.served:
        return None

    def mark(tx: Transaction) -> bool:
        current = tx.get(upload.id, UploadRecord)
        if current and current.reused_as != offer.served:
            tx.put(current.replace(reused_as=offer.served))
        point_alias(tx, alias_id, upload.id, REPLAY_LIFETIME)
        return current is not None

    return link if await call.ledger.peek(mark, Query([upload.id, alias_id])) else None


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


async def check_links(call: Call, files: Files) -> None:
    """Call this just before a submit is sent. Raises unless each reused link serves its file."""
    for link, expected in files.reused:
        served = await _ask_link(call, call.connection.served_by, link, CHECK_PAUSES)
        if served != expected:
            raise _errors.stale_upload(answered=served is not None)


def note_links_given(call: Call, files: Files, job_id: str) -> None:
    """Note that this job was given the links of these uploads."""
    hashes = {identity.link_id(link): sha256 for link, sha256 in files.hashes.items()}

    def apply(tx: Transaction) -> None:
        for upload in filter(None, (tx.get(each, UploadRecord) for each in hashes)):
            if job_id not in upload.jobs and len(upload.jobs) <= MOST_JOBS:
                tx.put(upload.replace(jobs=(*upload.jobs, job_id)))
                alias_id = _alias_id(call, upload.file_digest, hashes[upload.id])
                point_alias(tx, alias_id, upload.id, REPLAY_LIFETIME)

    if hashes:
        call.ledger.tell(apply, Query(list(hashes)))


def _alias_id(call: Call, file_digest: str, sha256: str) -> str:
    return "file-" + digest(call.target.root, file_digest, sha256)
