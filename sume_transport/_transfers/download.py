"""A download: fetch a link into a draft, and carry on after each cut.

The transport retries a request until its response begins. From there on the body is ours to mend.
We ask for the rest of it only where that is sure to fit what we have: the file has a strong ETag,
which is still the same, and was not encoded on its way. In any other case we start again.

A 200 does not prove that the body is the file: a filter or a captive portal answers so with its own
page. A job's checksum settles it. Without one, the draft has to agree with all that the job and the
reply say of its size and type.
"""

import hashlib
import itertools
import os
import re
import shutil
import sys
import threading
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, NamedTuple
from urllib.parse import urljoin, urlsplit

from .. import _errors, _process
from .._clients.bodies import strong_etag
from .._clients.client import Client
from .._clients.wire import NO_CACHE
from .._errors import SumeError
from .._job import Job
from .._keys import identity, runs
from .._keys.identity import digest, job_record_id
from .._keys.ledger import Ledger
from .._keys.writer import Query, Transaction
from .._process import Deadline
from .._retries.rules import delay
from .._sume.replies import Lost, as_amount, as_text
from .._sume.routes import origin_of
from .._telemetry import Trace
from ..journals._store import JobRecord
from . import (
    HEAD_BYTES,
    HTML,
    is_link,
    open_link,
    require_plain_file,
    stand_in,
    start_trace,
    type_by_suffix,
)

MOST_REDIRECTS = 10
WRITE_BYTES = 512 * 1024  # gathered for each write, which an event loop hands to a thread

_REDIRECTS = (301, 302, 303, 307, 308)
_CONTENT_RANGE = re.compile(r"bytes ([0-9]{1,18})-([0-9]{1,18})/([0-9]{1,18})")
_LENGTH = re.compile(r"[0-9]{1,18}")
_SHA256 = re.compile(r"[0-9a-f]{64}")
_TRY_AGAIN = "Nothing was saved. Next step, retry_later: download it again, which costs nothing."


class Wanted(NamedTuple):
    """A link, and whatever its job says of it."""

    link: str
    sha256: str | None = None
    job_id: str | None = None
    size: int | None = None
    content_type: str = ""


async def save_file(client: Client, source: object, path: object) -> Path:
    try:
        with start_trace(client) as trace, trace.as_parent():
            return await _save(client, trace, source, path)
    finally:
        await client.close()


async def _save(client: Client, trace: Trace, source: object, path: object) -> Path:
    wanted = _wanted(source)
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"download() takes the path of a file, not {type(path).__name__}.")
    if os.fspath(path).endswith(("/", os.sep)):
        raise ValueError("download() takes a file's path, and this one ends as a folder's does.")
    operation = _process.current().ids_of(wanted.job_id).get("operation")
    trace.describe(job_id=wanted.job_id, operation=operation)
    destination = Path(path).expanduser()
    run = runs.current()
    if run and run.terms.dry:
        run.skip_download(wanted.link, destination)
        return destination
    return await fetch_to(client, trace, wanted, destination)


async def fetch_to(client: Client, trace: Trace, wanted: Wanted, destination: Path) -> Path:
    if await _is_saved(client, trace, wanted, destination):
        await client.io.in_thread(partial(_remove_abandoned_draft, destination))
        return destination
    wanted = wanted._replace(content_type=_expected_type(wanted, destination))
    draft = Draft(destination)
    try:
        await client.io.in_thread(draft.create)
        await _Download(client, trace, wanted, draft).fetch()
        await client.io.in_thread(draft.publish)
    except Exception:
        await client.io.in_thread(draft.discard)
        raise
    finally:
        draft.discard()  # a cancelled task cannot wait for a thread
    await _note_saved(client, trace, wanted, draft.sha256)
    return destination


def _wanted(source: object) -> Wanted:
    if isinstance(source, Job):
        return _main_artifact(source.raise_for_status())
    if not (isinstance(source, str) or hasattr(source, "netloc")):  # an httpx.URL will do
        raise TypeError(
            f"download() takes a Job or a link, not {type(source).__name__}. wait() gives a Job."
        )
    link = str(source).strip()
    if not is_link(link):
        raise ValueError(
            "download() takes a Job, or a link that starts with https://. For a job's id, wait()"
            " gives the Job."
        )
    return Wanted(link)


def _main_artifact(job: Job) -> Wanted:
    artifact = job.artifacts[0] if job.artifacts else {}
    link = as_text(artifact.get("url")) or ""
    if not is_link(link):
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
    def __init__(self, client: Client, trace: Trace, wanted: Wanted, draft: "Draft") -> None:
        self._client = client
        self._guard = client.guard(client.base_url)
        self._trace = trace
        self._wanted = wanted
        self._draft = draft
        self._etag: str | None = None  # of the bytes in the draft, if they can be continued
        self._size: int | None = None  # of the whole file, if the server has said
        self._content_type = ""  # of the bytes in the draft, as the server gave it
        self._range_end: int | None = None  # the draft's size once the open 206 has been read

    async def fetch(self) -> None:
        """Fill the draft. An attempt that resumes and gets further renews the caller's limits."""
        settings, trace = self._guard.settings, self._trace
        failures, waited, furthest = 0, 0.0, 0
        while True:
            resumed = await self._open()
            problem = await self._receive()
            if problem is None:
                return
            await self._client.close()
            if resumed and self._draft.size > furthest:
                failures, waited = 0, 0.0
            furthest = max(furthest, self._draft.size)
            chance = _process.current().random.random()
            wait = delay(failures, None, settings.max_wait - waited, chance)
            failures += 1
            if wait is None or failures >= settings.max_attempts:
                raise problem
            with trace.waiting("download_cut"):
                await self._client.io.sleep(_process.current().clock.real_wait(wait))
            trace.retried("download_cut")
            waited += wait

    async def _open(self) -> bool:
        """Open a response whose body belongs at the end of the draft. True if it resumes."""
        response = None
        if self._etag and self._draft.size:
            rest = {"range": f"bytes={self._draft.size}-", "if-range": self._etag}
            response = await self._get(rest)
            if self._continues_draft(response):
                return True
        if response is None or response.status_code in (206, 412, 416):
            response = await self._get({})
        if response.status_code != 200:
            self._raise_for_status(response)
            raise self._error(f"The link answered {response.status_code}, and not with its file")
        await self._client.io.in_thread(self._draft.clear)
        self._etag, self._size, self._range_end = None, None, None
        self._content_type = response.headers.get("content-type", "")
        part = _part(response)
        if part and part.first != 0:
            raise self._error("The link answered with a part of its file")
        if not _is_encoded(response):
            self._etag = strong_etag(response.headers)
            self._size = (
                part.total if part else _length(response)
            )  # a cache may give a part as a 200
        return False

    def _raise_for_status(self, response: Any) -> None:
        """A name gets its job back on every run, even once that job's file is gone."""
        job_id = self._wanted.job_id
        try:
            response.raise_for_status()
        except self._client.errors.status as error:
            name = _process.current().ids_of(job_id).get("operation")
            if job_id and name and response.status_code in (404, 410):
                error.add_note(_errors.file_is_gone(name, job_id))
            raise

    def _continues_draft(self, response: Any) -> bool:
        part = _part(response)
        if response.status_code != 206 or part is None or _is_encoded(response):
            return False
        # Some servers honour Range and ignore If-Range.
        same_file = (
            response.headers.get("etag") == self._etag
            and self._size in (None, part.total)
            and response.headers.get("content-type", self._content_type) == self._content_type
        )
        fits = part.first == self._draft.size and _length(response) in (None, part.end - part.first)
        self._size, self._range_end = part.total, part.end
        return same_file and fits

    async def _get(self, headers: dict[str, str]) -> Any:
        """Redirects are followed here, so that each hop gets only what its origin may see."""
        link, api = self._wanted.link, self._api_origin()
        headers = {"accept-encoding": "identity", **NO_CACHE, **headers}
        at_home = True
        for _ in range(1 + MOST_REDIRECTS):
            at_home = at_home and origin_of(link) == api
            response = await open_link(self._client, "GET", link, headers, as_caller=at_home)
            if response.status_code not in _REDIRECTS or "location" not in response.headers:
                return response
            link = urljoin(link, response.headers["location"])
            if not is_link(link):
                raise self._error("The link redirects to something that is not a link")
        raise self._error(f"The link redirects more than {MOST_REDIRECTS} times")

    def _api_origin(self) -> str | None:
        """Returns the one origin that may see the client's credential, if it has one of Sume's."""
        known = self._guard.origins
        origin = origin_of(self._client.base_url) or origin_of(known.default_root)
        return origin if origin and known.root_of(origin) else None

    async def _receive(self) -> Exception | None:
        """Add the open response's body to the draft. Returns what is wrong, if anything is."""
        gathered = bytearray()
        while True:
            chunk = await self._client.read()
            if not isinstance(chunk, bytes):
                break
            gathered += chunk
            if len(gathered) >= WRITE_BYTES:
                await self._client.io.in_thread(partial(self._draft.append, gathered))
                gathered = bytearray()
        await self._client.io.in_thread(partial(self._draft.append, gathered))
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


def _part(response: Any) -> _Part | None:
    span = _CONTENT_RANGE.fullmatch(response.headers.get("content-range", ""))
    return _Part(int(span[1]), int(span[2]) + 1, int(span[3])) if span else None


def _length(response: Any) -> int | None:
    length = _LENGTH.fullmatch(response.headers.get("content-length", ""))
    return int(length[0]) if length else None


def _is_encoded(response: Any) -> bool:
    coding: str = response.headers.get("content-encoding", "identity")
    return coding.lower() != "identity"


# Whether a file already is a job's result, so that `download` can leave it alone
#
# Only the file's hash can tell, since an edit may keep its size and its time. Sume does not always
# give a checksum to compare it with, so the job's record in the journal keeps one of what we saved.


JOURNAL_SECONDS = 5.0  # a download can do without the journal, so it waits little


async def _is_saved(client: Client, trace: Trace, wanted: Wanted, file: Path) -> bool:
    """False for a bare link, which may serve another file each time."""
    if not (wanted.sha256 or wanted.job_id):
        return False
    sha256 = await client.io.in_thread(partial(_hash_of, file, wanted.size))
    if sha256 is None or wanted.sha256:
        return sha256 is not None and sha256 == wanted.sha256
    record_id = job_record_id(str(wanted.job_id))
    job = await _ledger(client, trace).peek(lambda tx: tx.get(record_id, JobRecord))
    return job is not None and job.saved == _receipt(wanted, sha256)


async def _note_saved(client: Client, trace: Trace, wanted: Wanted, sha256: str) -> None:
    if wanted.sha256 or not wanted.job_id:
        return
    record_id, ledger = job_record_id(wanted.job_id), _ledger(client, trace)

    def apply(tx: Transaction) -> None:
        if job := tx.get(record_id, JobRecord):
            tx.put(job.replace(saved=_receipt(wanted, sha256)))

    ledger.tell(apply, Query([record_id]))
    await ledger.flush()


def _receipt(wanted: Wanted, sha256: str) -> str:
    return digest(identity.unsigned(wanted.link), sha256)


def _hash_of(file: Path, size: int | None) -> str | None:
    """None unless it is a plain file that can be read, and has the size if one is given."""
    with suppress(OSError):
        if file.is_file() and size in (None, file.stat().st_size):
            with file.open("rb") as content:
                return hashlib.file_digest(content, "sha256").hexdigest()
    return None


def _ledger(client: Client, trace: Trace) -> Ledger:
    deadline = Deadline(JOURNAL_SECONDS, _process.current(), client.io)
    return Ledger(client.guard(client.base_url).journal, deadline, trace)


# The draft
#
# A download is written whole or not at all. Its bytes go to a hidden draft beside the file, which
# is renamed once it is complete. A process that is killed leaves its draft behind. So a draft's
# name comes from its file's and its writer holds a lock on it: the next download of that file finds
# the draft unlocked, and removes it.


class Draft:
    """The unfinished file of a download.

    Its methods block. Any thread may `discard` it while another is in one of them.
    """

    _file: BinaryIO

    def __init__(self, destination: Path) -> None:
        self.size = 0
        self.head = b""  # its first bytes, which tell what kind of file it is
        self._destination = destination
        self._hash = hashlib.sha256()
        self._path: Path | None = None
        self._discarded = False
        self._naming = threading.Lock()  # held while the draft gets or loses its name

    @property
    def sha256(self) -> str:
        return self._hash.hexdigest()

    def create(self) -> None:
        with suppress(FileNotFoundError):
            require_plain_file(self._destination)
        self._destination = self._destination.resolve()  # so that a symbolic link stays one
        self._destination.parent.mkdir(parents=True, exist_ok=True)
        with self._naming:
            if self._discarded:
                return
            self._path, self._file = _create_beside(self._destination)
            with suppress(OSError):  # there is no earlier file, or this disk has no modes
                shutil.copymode(self._destination, self._path)

    def append(self, content: bytes | bytearray) -> None:
        self._file.write(content)
        self._hash.update(content)
        self.size += len(content)
        self.head += content[: HEAD_BYTES - len(self.head)]

    def clear(self) -> None:
        self._file.seek(0)
        self._file.truncate()
        self._hash = hashlib.sha256()
        self.size = 0
        self.head = b""

    def publish(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())
        with self._naming:
            if self._path:
                self._close_on_windows()
                self._path.replace(self._destination)
                self._path = None
                self._file.close()

    def discard(self) -> None:
        with self._naming:
            self._discarded = True
            path, self._path = self._path, None
            if path:
                with suppress(OSError), self._file:  # a full disk must not hide the first error
                    self._close_on_windows()
                    path.unlink()

    def _close_on_windows(self) -> None:
        """Windows will not move an open file. Elsewhere, the lock must outlast the name."""
        if sys.platform == "win32":
            self._file.close()


def _remove_abandoned_draft(destination: Path) -> None:
    """For a download that needs no draft of its own."""
    with suppress(OSError):
        _remove_if_abandoned(_draft_path(destination.resolve(), 0))


def _draft_path(destination: Path, number: int) -> Path:
    stem = digest(destination.name)[:16]  # the name itself may leave no room for more
    return destination.with_name(f".{stem}-{number}.part")


def _create_beside(destination: Path) -> tuple[Path, BinaryIO]:
    numbers = itertools.count()
    while True:
        path = _draft_path(destination, next(numbers))
        with suppress(OSError):
            _remove_if_abandoned(path)
        try:
            file = path.open("xb")
        except FileExistsError:
            continue
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(destination)) from None
        try:
            _lock(file, path)
        except (BlockingIOError, FileNotFoundError):  # another writer took it for abandoned
            file.close()
            continue
        except OSError:  # this disk has no locks, so no other writer will get one either
            pass
        return path, file


def _remove_if_abandoned(path: Path) -> None:
    if sys.platform == "win32":
        path.unlink()  # which fails while its writer has it open
        return
    with path.open("r+b") as file:
        _lock(file, path)
        path.unlink()


def _lock(file: BinaryIO, path: Path) -> None:
    """Raises BlockingIOError if another has the lock, or FileNotFoundError if the file has gone."""
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    if not os.path.samestat(os.fstat(file.fileno()), path.stat()):
        raise FileNotFoundError(path)
