"""An upload: ask Sume for a ticket, and send the bytes where the ticket says."""

from contextlib import closing
from functools import partial
from typing import NamedTuple

from .._errors.kinds import SumeError
from .._flow.steps import Work
from .._keys.identity import digest
from .._sume.routes import FILE_TICKET
from .._sume.values import as_object, as_text, parse_json
from .content_types import extension_of
from .files import Source, open_source
from .steps import Answer, Context, Open, Post, Transfer, origin_of


class Ticket(NamedTuple):
    link: str
    request: Open


def upload(context: Context, file: object, content_type: str | None) -> Transfer[str]:
    source: Source = yield Work(partial(open_source, file))
    with closing(source):
        source.content_type = content_type or source.content_type
        ticket = yield from _ask_for_ticket(context, source)
        answer: Answer = yield ticket.request
        if answer.status == 403:  # a ticket lasts 15 minutes, which a slow attempt can use up
            source.seek(0)
            ticket = yield from _ask_for_ticket(context, source)
            answer = yield ticket.request
    if not 200 <= answer.status < 300:
        answer.raise_for_status()
        raise _no_link(f"Sume's storage answered the upload with {answer.status}")
    return ticket.link


def _ask_for_ticket(context: Context, source: Source) -> Transfer[Ticket]:
    description = {"content_type": source.content_type, "size_bytes": source.size}
    if source.lasting_path:
        # It tells `replay` which copy of a file this is, and tells Sume nothing of the path.
        suffix = extension_of(source.content_type) or extension_of(source.detected_type) or ""
        description["filename"] = digest(source.lasting_path) + suffix
    reply: bytes = yield Post(context.root + FILE_TICKET, description)
    data = as_object(as_object(parse_json(reply)).get("data"))
    link, url = as_text(data.get("public_url")), as_text(data.get("upload_url")) or ""
    if not (link and origin_of(url)):
        raise _no_link("Sume's answer did not say where to upload the file")
    signed = as_object(data.get("upload_headers")) or {"content-type": source.content_type}
    headers = {name.lower(): str(value) for name, value in signed.items()}
    headers["content-length"] = str(source.size)
    return Ticket(link, Open(as_text(data.get("upload_method")) or "PUT", url, headers, source))


def _no_link(what: str) -> SumeError:
    advice = "upload it again, which costs nothing"
    return SumeError(f"{what}. Next step, retry_later: {advice}.", action="retry_later")
