"""Knowing an upload by its content.

Sume gives each upload a new link, so a rerun's request never looks the same. We hash the bytes as
they go by, and note the hash in the journal, where any process can find it by the link.
"""

from contextlib import suppress
from typing import NamedTuple
from urllib.parse import parse_qsl

from .._errors import explain
from .._keys import links, names
from .._keys.entries import Lookup, Note
from .._keys.links import Upload
from .._keys.writer import Writer
from .._sume import origins
from .._sume.replies import Reply
from .._sume.routes import DIRECT_UPLOAD, UPLOAD_TICKETS
from .._sume.values import as_object, as_text, parse_json
from ..journals import Record
from . import replay
from .call import Call

UPLOAD_URL_LIFETIME = 3600.0  # seconds; Sume's last 15 minutes
RENEW_AFTER = 24 * 3600.0  # seconds, after which using a note renews it
MOST_FETCHED = 256 * 1024 * 1024  # bytes of a link that `replay` fetches in order to hash it


class Known(NamedTuple):
    """The links of a body whose bytes we know."""

    hashes: dict[str, str]  # the SHA-256 of each
    source: str


async def source_of(call: Call) -> str:
    """Which copy of a file the request begins to upload, if any. Ask before it is sent."""
    if call.target.path == DIRECT_UPLOAD:
        fields = dict(parse_qsl(call.target.query.decode("latin-1")))
    elif call.target.path in UPLOAD_TICKETS:
        body = await call.connection.read_body()
        fields = as_object(parse_json(body.content))
    else:
        return ""
    return links.source(as_text(fields.get("filename")) or "")


async def take_note(call: Call, reply: Reply, source: str) -> None:
    """Learn from a step of any of Sume's three ways to upload."""
    target, link = call.target, reply.uploaded_link
    if target.route.name == "upload":
        # The journal that holds the link's note is the one that must hear of its content.
        writer = call.process.upload_urls.get(target.upload_url) or call.writer
        if reply.sent_sha256:
            await _write(call, writer, {links.content_note(target.upload_url): reply.sent_sha256})
    elif reply.upload_url:
        await _note_ticket(call, reply, reply.upload_url, source)
    elif link and reply.sent_sha256:
        upload = Upload(links.content_note(link), source)
        notes = {upload.content_note: reply.sent_sha256, links.link_note(link): str(upload)}
        await _write(call, call.writer, notes)
    elif link and reply.asset_id:
        copy = Note(
            links.link_note(link), "", names.LIFETIME, copies=links.asset_note(reply.asset_id)
        )
        await call.patience.tell(call.writer, copy)


async def _note_ticket(call: Call, reply: Reply, upload_url: str, source: str) -> None:
    with suppress(ValueError):
        upload_url = "".join(origins.split(upload_url))
    call.process.upload_urls.put(upload_url, call.writer, UPLOAD_URL_LIFETIME)
    upload = Upload(links.content_note(upload_url), source)
    notes = {}
    if reply.uploaded_link:
        notes[links.link_note(reply.uploaded_link)] = str(upload)
    if reply.asset_id:
        notes[links.asset_note(reply.asset_id)] = str(upload)
    await _write(call, call.writer, notes)


async def _write(call: Call, writer: Writer, notes: dict[str, str]) -> None:
    entries = [writer.enqueue(Note(name, value, names.LIFETIME)) for name, value in notes.items()]
    await call.patience.see_through((writer, entry) for entry in entries)


async def recognise(call: Call, found: dict[str, str]) -> Known:
    """`found` is from `links.find`."""
    issued = await _look_up(call, list(found))
    uploads = {note: Upload.parse(note.key) for note in issued.values()}
    contents = await _look_up(call, [upload.content_note for upload in uploads.values()])
    hashes, run = {}, replay.current_run()
    for note, upload in uploads.items():
        link, content = found[note.id], contents.get(upload.content_note)
        if content:
            hashes[link] = content.key
            _renew(call, note, content)
        elif run and note.created >= run.began:
            hashes |= await _fetch(call, link, upload.content_note)
    return Known(hashes, "".join(sorted(upload.source for upload in uploads.values())))


async def _look_up(call: Call, note_ids: list[str]) -> dict[str, Record]:
    if not note_ids:
        return {}
    lookup = await call.patience.ask(call.writer, Lookup(note_ids))
    return lookup.notes


def _renew(call: Call, *notes: Record) -> None:
    for note in notes:
        if note.updated < call.clock.now() - RENEW_AFTER:
            call.writer.enqueue(Note(note.id, note.key, names.LIFETIME))


async def _fetch(call: Call, link: str, content_note: str) -> dict[str, str]:
    """For an upload that went through a client that we do not see. It is tried once."""
    if call.process.unfetchable.get(link):
        return {}
    with call.trace.hiding_urls():
        sha256 = await call.connection.hash_link(link, MOST_FETCHED)
    if sha256 is None:
        call.process.unfetchable.put(link, True, names.LIFETIME)
        call.process.warn_once(explain.UNSEEN_UPLOAD)
        return {}
    await _write(call, call.writer, {content_note: sha256})
    return {link: sha256}
