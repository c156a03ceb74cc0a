"""`download`, on every kind of client."""

import gzip
import hashlib
import logging
import random
import stat
import traceback
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

import sume_transport
from sume_transport import Job, SumeError
from sume_transport._io import Clock
from sume_transport.testing import Sandbox, faults

from ..support import AUTH, FOX, VIDEO, http, until

SIZE = 1_000_000
OLD, NEW = random.Random(1).randbytes(SIZE), random.Random(2).randbytes(SIZE)
PART = 512 * 1024  # a whole number of any client's chunks, so that all of it is kept


def whole(content, **headers):
    return 200, {"content-length": len(content), **headers}, content


def cut(content, **headers):
    return 200, {"content-length": len(content), **headers}, content[:PART]


def rest(content, first=PART, **headers):
    span = f"bytes {first}-{len(content) - 1}/{len(content)}"
    return 206, whole(content[first:], **{"content-range": span}, **headers)[1], content[first:]


def downloads(sandbox):
    return [request for request in sandbox.requests if request.kind == "download"]


def is_intact(path, job):
    return hashlib.sha256(path.read_bytes()).hexdigest() == job.artifacts[0]["checksum_sha256"]


@pytest.fixture
def job(sandbox, url, skipping):
    sandbox.media_bytes = SIZE
    with http.Client(base_url=url, headers=AUTH, verify=False) as client:
        return sume_transport.run(sume_transport.enable(client, base_url=url), VIDEO, json=FOX)


@pytest.fixture
def clip(folder):
    return folder / "clip.mp4"


def test_a_job_gives_its_main_artifact_and_a_link_its_own(mover, job, folder):
    video = mover.download(job, str(folder / "new" / "folders" / "clip.mp4"))
    poster = mover.download(job.artifacts[1]["url"] + "\n", folder / "poster.jpg")

    assert video == folder / "new" / "folders" / "clip.mp4"
    assert is_intact(video, job)
    assert hashlib.sha256(poster.read_bytes()).hexdigest() == job.artifacts[1]["checksum_sha256"]
    assert not list(folder.rglob(".*"))


def test_it_resumes_for_as_long_as_it_gets_further(sandbox, make_mover, job, clip):
    sandbox.media_bytes = 16 * SIZE
    sandbox.play(*[faults.cut_reply()] * 4, faults.reply(503), on="download")
    mover, link = make_mover(max_attempts=2), job.artifacts[0]["url"]

    mover.download(link, clip)

    assert [each.status for each in downloads(sandbox)] == [200, 206, 206, 206, 503, 206]
    assert clip.read_bytes() == http.get(link, verify=False).content


@pytest.mark.parametrize("sandbox", [{"serves_ranges": False}], indirect=True)
def test_it_starts_again_where_ranges_are_not_served(sandbox, mover, job, clip):
    sandbox.play(faults.cut_reply(), on="download")
    assert is_intact(mover.download(job, clip), job)
    assert [each.status for each in downloads(sandbox)] == [200, 200]


PAGE = b"<!DOCTYPE html><title>Blocked</title>This site is not allowed on this network."
AS_PAGE = {"content-type": "text/html; charset=utf-8"}
FIRST_TEN = {"content-range": f"bytes 0-9/{SIZE}"}
TEN_MORE = {"content-range": f"bytes {PART}-{PART + 9}/{SIZE}", "etag": '"1"'}
ZIPPED = {"content-encoding": "gzip", "etag": '"1"'}
NOT_TO_BE_JOINED = {
    "a new version": ([cut(OLD, etag='"1"'), whole(NEW, etag='"2"')], 1),
    "If-Range ignored": ([cut(OLD, etag='"1"'), rest(NEW, etag='"2"'), whole(NEW)], 1),
    "another range": ([cut(NEW, etag='"1"'), rest(NEW, 7, etag='"1"'), whole(NEW)], 1),
    "a range refused": ([cut(OLD, etag='"1"'), (416, {}, b""), whole(NEW)], 1),
    "an encoded range": ([cut(NEW, etag='"1"'), rest(gzip.compress(NEW), **ZIPPED), whole(NEW)], 1),
    "a range of another type": (
        [cut(OLD, etag='"1"'), rest(NEW, etag='"1"', **AS_PAGE), whole(NEW)],
        1,
    ),
    "a length that is not the range's": (
        [cut(NEW, etag='"1"'), (206, {**TEN_MORE, "content-length": len(PAGE)}, PAGE), whole(NEW)],
        1,
    ),
    "more than the range": ([cut(NEW, etag='"1"'), (206, TEN_MORE, PAGE), whole(NEW)], 1),
    "a page for the rest": ([cut(NEW, etag='"1"'), whole(PAGE, **AS_PAGE), whole(NEW)], 1),
    "a part sent as a 200": ([whole(OLD[:10], **FIRST_TEN), whole(NEW)], 0),
    "no ETag": ([cut(OLD), whole(NEW)], 0),
    "a weak ETag": ([cut(OLD, etag='W/"1"'), whole(NEW)], 0),
    "gzip": ([cut(gzip.compress(NEW), **ZIPPED), whole(gzip.compress(NEW), **ZIPPED)], 0),
    "damaged gzip": ([whole(b"not gzip", **ZIPPED), whole(NEW)], 0),
}


@pytest.mark.parametrize("story", NOT_TO_BE_JOINED)
def test_parts_that_may_not_fit_are_never_joined(mover, host, clip, story):
    script, ranges = NOT_TO_BE_JOINED[story]
    host.script += script

    assert mover.download(host.link, clip).read_bytes() == NEW
    assert sum("range" in seen for seen in host.seen) == ranges
    assert host.script == []


def test_a_server_that_gives_less_than_the_rest_is_asked_again(mover, host, clip):
    ten_bytes = (206, TEN_MORE, NEW[PART : PART + 10])
    host.script += [cut(NEW, etag='"1"'), ten_bytes, rest(NEW, PART + 10, etag='"1"')]

    assert mover.download(host.link, clip).read_bytes() == NEW
    assert host.seen[-1]["if-range"] == '"1"'


def job_with(*artifacts):
    return Job("job_1", "completed", {"result": {"artifacts": list(artifacts)}})


STAND_INS = {
    "a page": (whole(PAGE, **AS_PAGE), "a web page"),
    "a page with no type": (whole(b"\xef\xbb\xbf\r\n" + PAGE), "a web page"),
    "a page with the file's type": (whole(PAGE, **{"content-type": "video/mp4"}), "a web page"),
    "a page with no tags": (whole(b"Blocked", **AS_PAGE), "a web page"),
    "a compressed page": (whole(gzip.compress(PAGE), **ZIPPED), "a web page"),
    "JSON": (whole(b'{"blocked": true}', **{"content-type": "application/json"}), "a text"),
    "a pixel": (whole(b"GIF89a\1\0\1\0", **{"content-type": "image/gif"}), "a picture"),
    "nothing": (whole(b""), "an empty reply"),
    "the end alone": ((200, *rest(NEW)[1:]), "a part of its file"),
}


@pytest.mark.parametrize("make_mover", ["sync", "requests"], indirect=True)
@pytest.mark.parametrize("story", STAND_INS)
def test_what_a_filter_sends_in_place_of_the_file_is_never_saved(make_mover, host, clip, story):
    reply, words = STAND_INS[story]
    mover = make_mover(max_attempts=1)
    nameless = host.link.removesuffix(".mp4")
    for source, path in [
        (host.link, clip.with_suffix("")),
        (nameless, clip),
        (job_with({"url": nameless, "content_type": "video/mp4"}), clip.with_suffix("")),
    ]:
        host.script.append(reply)
        with pytest.raises(SumeError, match=f"{words}.*Next step, retry_later"):
            mover.download(source, path)
    assert list(clip.parent.iterdir()) == []


@pytest.mark.parametrize(
    ("name", "content", "content_type"),
    [
        ("clip.mp4", NEW, "text/html"),
        ("clip.mp4", NEW, "text/plain"),
        ("clip.mp4", NEW, "binary/octet-stream"),
        ("clip.mp4", b"a mock's video", "video/mp4"),
        ("voice.m4a", NEW, "video/mp4"),
        ("logo.svg", b"<svg/>", "text/xml"),
        ("captions.vtt", b"WEBVTT", "text/plain"),
        ("words.json", b"{}", "application/json"),
        ("report.html", PAGE, "text/html"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("make_mover", ["sync"], indirect=True)
def test_text_that_is_wanted_and_mislabelled_media_are_saved(
    mover, host, folder, name, content, content_type
):
    host.script.append(whole(content, **{"content-type": content_type}))
    assert (
        mover.download(host.link.replace("clip.mp4", name), folder / name).read_bytes() == content
    )


def test_a_file_must_have_the_size_that_its_job_gives(make_mover, host, clip):
    job = job_with({"url": host.link, "size_bytes": SIZE, "checksum_sha256": None})
    ends_early = (200, {}, NEW[:PART])  # with no length, a cut looks like the end
    host.script += [ends_early, whole(NEW + b"more"), ends_early, whole(NEW)]
    mover = make_mover(max_attempts=2)

    with pytest.raises(SumeError, match=f"has {SIZE + 4} bytes, and its job says {SIZE}"):
        mover.download(job, clip)
    assert not clip.exists()
    assert mover.download(job, clip).read_bytes() == NEW


@pytest.mark.parametrize(
    ("other", "main"),
    [
        ({"type": "image", "stage": "poster"}, {"type": "video"}),
        ({"type": "image"}, {"type": "video"}),
        ({"content_type": "image/jpeg"}, {"content_type": "video/mp4"}),
        ({"type": "video", "stage": "preview"}, {"type": "image", "stage": None}),
        ({"type": "image"}, {"type": "audio"}),
        ({"type": ["odd"]}, {"type": "image"}),
    ],
)
@pytest.mark.parametrize("make_mover", ["sync"], indirect=True)
def test_the_main_artifact_is_saved_wherever_it_is_listed(mover, host, clip, other, main):
    other, main = {**other, "url": host.link + "?other"}, {**main, "url": host.link + "?main"}
    second_take = {**main, "url": host.link + "?second"}
    job = job_with(other, main, second_take)
    host.script.append(whole(NEW))

    mover.download(job, clip)

    assert host.paths == ["/hush-hush/clip.mp4?main"]
    assert job.artifacts == [main, other, second_take]


def test_other_bytes_in_place_of_the_artifact_fail_the_checksum(sandbox, make_mover, job, clip):
    other = faults.reply(200, OLD)
    sandbox.play(other, other, other, on="download")
    mover = make_mover(max_attempts=2)

    with pytest.raises(SumeError, match=f"checksum.*{job.id}.*Next step, retry_later"):
        mover.download(job, clip)
    assert not clip.exists()
    assert is_intact(mover.download(job, clip), job)


FAILURES = {
    "always cut": [cut(NEW)] * 3,
    "missing": [(404, {}, b"")],
    "an outage": [(503, {}, b"")] * 3,
    "no content": [(204, {}, b"")],
    "a loop": [(302, {"location": "/hush-hush/again"}, b"")] * 11,
    "a redirect to nowhere": [(302, {"location": "ftp://127.0.0.1/hush-hush"}, b"")],
}


@pytest.mark.parametrize("story", FAILURES)
def test_a_failure_keeps_the_earlier_file_and_shows_no_link(make_mover, host, clip, spans, story):
    mover = make_mover(max_attempts=3, tracer_provider=spans.provider)
    host.script += FAILURES[story]
    clip.write_bytes(b"earlier")

    with pytest.raises((mover.errors, SumeError)) as raised:
        mover.download(host.link, clip)

    shown = "".join(traceback.format_exception(raised.value))
    exported = "".join(span.to_json() for span in spans.get_finished_spans())
    assert "Next step" in shown and "Next step" in exported
    assert "hush-hush" not in shown + exported
    assert host.script == []
    assert {file: file.read_bytes() for file in clip.parent.iterdir()} == {clip: b"earlier"}


def test_a_log_at_debug_has_no_media_link(sandbox, mover, job, clip, caplog):
    caplog.set_level(logging.DEBUG)
    sandbox.play(faults.cut_reply(), on="download")
    mover.download(job, clip)
    assert "/artifacts/" in caplog.text
    assert sandbox.ledger[0].artifact_id not in caplog.text


def sign(request):
    request.headers["x-gateway-token"] = "private"
    return request


def test_another_origin_gets_nothing_that_is_meant_for_the_api(
    sandbox, make_mover, job, host, clip
):
    headers = {"x-api-key": Sandbox.API_KEY, "cookie": "private"}
    mover = make_mover(headers=headers, auth=sign, params={"tenant": "private"})
    sandbox.play(faults.reply(302, headers={"location": host.link}), on="download")
    host.script += [whole(OLD), whole(NEW)]

    assert mover.download(host.link, clip).read_bytes() == OLD
    assert mover.download(job.artifacts[0]["url"], clip).read_bytes() == NEW

    assert downloads(sandbox)[0].headers["x-gateway-token"] == "private"
    assert Sandbox.API_KEY not in str(host.seen)
    assert "private" not in f"{host.seen} {host.paths}"


def test_a_hook_that_raises_for_every_status_changes_nothing(connect, portal, host, clip):
    async def raise_for_status(response):
        response.raise_for_status()

    hook = raise_for_status if portal else lambda response: response.raise_for_status()
    client = connect({"event_hooks": {"response": [hook]}}, raise_on="any").client
    moved = (302, {"location": "/moved"}, b"")
    host.script += [moved, cut(OLD, etag='"1"'), (416, {}, b""), whole(NEW)]

    if portal:
        portal.call(sume_transport.download_async, client, host.link, clip)
    else:
        sume_transport.download(client, host.link, clip)

    assert clip.read_bytes() == NEW


def test_what_cannot_be_saved_is_named_before_anything_is_sent(sandbox, mover, job, clip, folder):
    (folder / "file").touch()
    failed = Job("job_1", "failed", {"error": {"category": "validation"}})
    for source, path, kind, words in [
        (job, folder, IsADirectoryError, "not a folder"),
        (job, f"{folder}/videos/", ValueError, "ends as a folder's does"),
        (job, folder / "file" / "clip.mp4", NotADirectoryError, "clip.mp4"),
        (job, None, TypeError, "the path of a file"),
        (job.id, clip, ValueError, r"wait\(\) gives the Job"),
        (job.raw, clip, TypeError, "a Job or a link, not dict"),
        (Job("job_1", "completed"), clip, ValueError, "job_1 has no artifact"),
        (failed, clip, sume_transport.JobFailed, "fix_input"),
    ]:
        with pytest.raises(kind, match=words):
            mover.download(source, path)
    assert downloads(sandbox) == []
    assert list(folder.iterdir()) == [folder / "file"]


def test_a_file_keeps_its_mode_and_a_symbolic_link_stays_one(mover, job, clip, folder):
    private = folder / ("x" * 255)
    private.touch(0o600)
    clip.symlink_to(private)

    mover.download(job, clip)

    assert clip.is_symlink() and is_intact(private, job)
    assert stat.S_IMODE(private.stat().st_mode) == 0o600


def test_downloads_to_one_path_at_once_never_mix(sandbox, mover, job, clip):
    links = [artifact["url"] for artifact in job.artifacts] * 8
    with ThreadPoolExecutor(8) as pool:
        seen = set(pool.map(lambda link: mover.download(link, clip).read_bytes(), links))

    checksums = {artifact["checksum_sha256"] for artifact in job.artifacts}
    assert {hashlib.sha256(content).hexdigest() for content in seen} <= checksums
    assert list(clip.parent.iterdir()) == [clip]


def test_the_next_download_removes_what_a_killed_one_left(sandbox, scripts, job, clip):
    script = "sume_transport.download(client, *sys.argv[1:])"
    sandbox.clock = Clock()  # the test's own would skip the hang
    sandbox.play(faults.hang(1e9), on="download")
    with scripts.started(script, job.artifacts[0]["url"], clip):
        until(lambda: downloads(sandbox))
    assert [file.suffix for file in clip.parent.iterdir()] == [".part"]

    scripts.run(script, job.artifacts[0]["url"], clip)

    assert list(clip.parent.iterdir()) == [clip] and is_intact(clip, job)


def test_a_full_disk_raises_and_leaves_nothing(scripts, job, clip):
    script = """
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (600_000, 600_000))
        sume_transport.download(client, *sys.argv[1:])
        """
    done = scripts.run(script, job.artifacts[0]["url"], clip, exit_code=1)
    assert "File too large" in done.stderr
    assert list(clip.parent.iterdir()) == []


@pytest.mark.anyio
async def test_a_cancelled_download_leaves_no_file_and_frees_its_connection(
    sandbox, url, job, clip
):
    sandbox.media_bytes = 1000 * SIZE
    link, limits = job.artifacts[0]["url"], http.Limits(max_connections=1)
    async with http.AsyncClient(limits=limits, verify=False) as client:
        sume_transport.enable(client, base_url=url, max_attempts=1)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(sume_transport.download_async, client, link, clip)
            while not any(file.stat().st_size for file in clip.parent.iterdir()):
                await anyio.sleep(0.001)
            tasks.cancel_scope.cancel()
        assert list(clip.parent.iterdir()) == []

        sandbox.media_bytes = SIZE
        assert is_intact(await sume_transport.download_async(client, job, clip), job)
