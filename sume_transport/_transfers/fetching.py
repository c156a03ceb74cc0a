"""A download: fetch a link into a draft, and carry on after each cut.

The transport retries a request until its response begins. From there on the body is ours to mend.
We ask for the rest of it only where that is sure to fit what we have: the file has a strong ETag,
which is still the same, and was not encoded on its way. In any other case we start again.

A 200 does not prove that the body is the file: a filter or a captive portal answers so with its own
page. A job's checksum settles it. Without one, the draft has to agree with all that the job and the
reply say of its size and type.
"""

import os
import re
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import urljoin, urlsplit

from .._calls import process
from .._errors.kinds import SumeError
from .._flow.steps import Lost, Pause, Work
from .._job import Job
from .._retries.rules import delay
from .._sume.values import as_amount, as_text
from .content_types import HTML, stand_in, type_by_suffix
from .draft import Draft
from .steps import Answer, Close, Context, Open, Read, Transfer, origin_of

MOST_REDIRECTS = 10
WRITE_BYTES = 512 * 1024  # gathered for each write, which an event loop hands to a thread

_REDIRECTS = (301, 302, 303, 307, 308)
_CONTENT_RANGE = re.compile(r"bytes ([0-9]{1,18})-([0-9]{1,18})/([0-9]{1,18})")
_LENGTH = re.compile(r"[0-9]{1,18}")
_SHA256 = re.compile(r"[0-9a-f]{64}")
_STRONG_ETAG = re.compile(r'"[!#-~]*"')
_TRY_AGAIN = "Nothing was saved. Next step, retry_later: download it again, which costs nothing."


class Wanted(NamedTuple):
    link: str
    sha256: str | None = None
    job_id: str | None = None
    size: int | None = None
    content_type: str = ""


def download(context: Context, source: object, path: object) -> Transfer[Path]:
    wanted = _wanted(source)
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"download() takes the path of a file, not {type(path).__name__}.")
    if os.fspath(path).endswith(("/", os.sep)):
        raise ValueError("download() takes a file's path, and this one ends as a folder's does.")
    context.trace.describe(job_id=wanted.job_id)
    destination = Path(path).expanduser()
    wanted = wanted._replace(content_type=_expected_type(wanted, destination))
    draft = Draft(destination)
    try:
        yield Work(draft.create)
        yield from _Download(context, wanted, draft).fetch()
        yield Work(draft.publish)
    except Exception:
        yield Work(draft.discard)
        raise
    finally:
        draft.discard()  # a cancelled task cannot wait for Work
    return destination


def _wanted(source: object) -> Wanted:
    if isinstance(source, Job):
        return _main_artifact(source.raise_for_status())
    if not (isinstance(source, str) or hasattr(source, "netloc")):  # an httpx.URL will do
        raise TypeError(
            f"download() takes a Job or a link, not {type(source).__name__}. wait() gives a Job."
        )
    link = str(source).strip()
    if not origin_of(link):
        raise ValueError(
            "download() takes a Job, or a link that starts with https://. For a job's id, wait()"
            " gives the Job."
        )
    return Wanted(link)


def _main_artifact(job: Job) -> Wanted:
    artifact = job.artifacts[0] if job.artifacts else {}
    link = as_text(artifact.get("url")) or ""
    if not origin_of(link):
        raise ValueError(f"Job {job.id} has no artifact with a link. Its result is in job.raw.")
    checksum = (as_text(artifact.get("checksum_sha256")) or "").lower()
    size = as_amount(artifact.get("size_bytes"))
    return Wanted(
        link,
        sha256=checksum if _SHA256.fullmatch(checksum) else None,
        job_id=job.id,
        size=int(size) if size else None,
        content_type=as_text(artifact.get("content_type")) or "",
    )


def _expected_type(wanted: Wanted, destination: Path) -> str:
    """The type that the job gives, or else the one that the link's name or the file's implies."""
    by_link = type_by_suffix(PurePosixPath(urlsplit(wanted.link).path).suffix)
    by_destination = type_by_suffix(destination.suffix)
    if by_destination == HTML:  # the caller means to save a page, whatever its address
        by_link = None
    return wanted.content_type or by_link or by_destination or ""


class _Download:
    def __init__(self, context: Context, wanted: Wanted, draft: Draft) -> None:
        self._context = context
        self._wanted = wanted
        self._draft = draft
        self._etag: str | None = None  # of the bytes in the draft, if they can be continued
        self._size: int | None = None  # of the whole file, if the server has said
        self._content_type = ""  # of the bytes in the draft, as the server gave it
        self._range_end: int | None = None  # the draft's size once the open 206 has been read

    def fetch(self) -> Transfer[None]:
        """Fill the draft. An attempt that resumes and gets further renews the caller's limits."""
        settings, trace = self._context.settings, self._context.trace
        failures, waited, furthest = 0, 0.0, 0
        while True:
            resumed = yield from self._open()
            problem = yield from self._receive()
            if problem is None:
                return
            yield Close()
            if resumed and self._draft.size > furthest:
                failures, waited = 0, 0.0
            furthest = max(furthest, self._draft.size)
            chance = process.current().random.random()
            wait = delay(failures, None, settings.max_wait - waited, chance)
            failures += 1
            if wait is None or failures >= settings.max_attempts:
                raise problem
            with trace.waiting("download_cut"):
                yield Pause(wait)
            trace.retried("download_cut")
            waited += wait

    def _open(self) -> Transfer[bool]:
        """Open a response whose body belongs at the end of the draft. Gives whether it resumes."""
        answer = None
        if self._etag and self._draft.size:
            rest = {"range": f"bytes={self._draft.size}-", "if-range": self._etag}
            answer = yield from self._get(rest)
            if self._continues_draft(answer):
                return True
        if answer is None or answer.status in (206, 412, 416):
            answer = yield from self._get({})
        if answer.status != 200:
            answer.raise_for_status()
            raise self._error(f"The link answered {answer.status}, and not with its file")
        yield Work(self._draft.clear)
        self._etag, self._size, self._range_end = None, None, None
        self._content_type = answer.headers.get("content-type", "")
        part = _part(answer)
        if part and part.first != 0:
            raise self._error("The link answered with a part of its file")
        if not _is_encoded(answer):
            etag = _STRONG_ETAG.fullmatch(answer.headers.get("etag", ""))
            self._etag = etag[0] if etag else None
            self._size = part.total if part else _length(answer)  # a cache may give a part as a 200
        return False

    def _continues_draft(self, answer: Answer) -> bool:
        part = _part(answer)
        if answer.status != 206 or part is None or _is_encoded(answer):
            return False
        # Some servers honour Range and ignore If-Range.
        same_file = (
            answer.headers.get("etag") == self._etag
            and self._size in (None, part.total)
            and answer.headers.get("content-type", self._content_type) == self._content_type
        )
        fits = part.first == self._draft.size and _length(answer) in (None, part.end - part.first)
        self._size, self._range_end = part.total, part.end
        return same_file and fits

    def _get(self, headers: dict[str, str]) -> Transfer[Answer]:
        """Redirects are followed here, so that each hop gets only what its origin may see."""
        link, api = self._wanted.link, origin_of(self._context.root)
        headers = {"accept-encoding": "identity", **headers}
        at_home = True
        for _ in range(1 + MOST_REDIRECTS):
            at_home = at_home and origin_of(link) == api
            answer: Answer = yield Open("GET", link, headers, as_caller=at_home)
            if answer.status not in _REDIRECTS or "location" not in answer.headers:
                return answer
            link = urljoin(link, answer.headers["location"])
            if not origin_of(link):
                raise self._error("The link redirects to something that is not a link")
        raise self._error(f"The link redirects more than {MOST_REDIRECTS} times")

    def _receive(self) -> Transfer[Exception | None]:
        """Add the open response's body to the draft. Gives what is wrong, if anything is."""
        gathered = bytearray()
        while True:
            chunk: bytes | Lost | None = yield Read()
            if not isinstance(chunk, bytes):
                break
            gathered += chunk
            if len(gathered) >= WRITE_BYTES:
                yield Work(partial(self._draft.append, gathered))
                gathered = bytearray()
        yield Work(partial(self._draft.append, gathered))
        if isinstance(chunk, Lost):
            of_job = f" of job {self._wanted.job_id}" if self._wanted.job_id else ""
            chunk.error.add_note(f"The download{of_job} kept being cut. {_TRY_AGAIN}")
            return chunk.error
        return self._check()

    def _check(self) -> SumeError | None:
        """Judge a body that ended with no error. Only a draft that is merely short is continued."""
        draft, wanted = self._draft, self._wanted
        if wanted.sha256 == draft.sha256:
            return None
        if other := stand_in(wanted.content_type, self._content_type, draft.head):
            problem = f"The link gave {other} in place of its file, as a proxy or a filter may"
        elif self._range_end not in (None, draft.size):
            problem = "The link gave other bytes than the range that it named"
        elif self._size not in (None, draft.size):
            return self._error(f"The download gave {draft.size} of {self._size} bytes")
        elif wanted.size not in (None, draft.size):
            problem = f"The download has {draft.size} bytes, and its job says {wanted.size}"
        elif wanted.sha256:
            problem = "The download does not have the checksum that its job gives"
        else:
            return None
        self._etag = None  # so that the next attempt starts again
        return self._error(problem)

    def _error(self, what: str) -> SumeError:
        job_id = self._wanted.job_id
        text = f"{what}{f' (job {job_id})' if job_id else ''}. {_TRY_AGAIN}"
        return SumeError(text, job_id=job_id, action="retry_later")


class _Part(NamedTuple):
    """What a Content-Range header says. `end` is one past the last byte."""

    first: int
    end: int
    total: int


def _part(answer: Answer) -> _Part | None:
    span = _CONTENT_RANGE.fullmatch(answer.headers.get("content-range", ""))
    return _Part(int(span[1]), int(span[2]) + 1, int(span[3])) if span else None


def _length(answer: Answer) -> int | None:
    length = _LENGTH.fullmatch(answer.headers.get("content-length", ""))
    return int(length[0]) if length else None


def _is_encoded(answer: Answer) -> bool:
    return answer.headers.get("content-encoding", "identity").lower() != "identity"
