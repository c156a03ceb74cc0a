"""A body with a `data:` URI is read by a quicker way, which must give the very same digest."""

import base64
import json
from random import Random
from unittest.mock import patch

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from sume_transport import replay
from sume_transport._keys import identity
from sume_transport._keys.identity import Body

LONG = "iVBORw0KGgo+/A=="
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=250)

LINK = "https://a.io/b"
ODD = ["NaN", "Infinity", '"', "\\", "\x7f", "\1", "é", "慢" * 9, "https%3A%2F%2Fa.io%2Fb"]
words = st.sampled_from([LONG, "data:", LINK, " ", *ODD])
texts = st.sampled_from(["a", "b", LONG, LONG * 2]) | st.lists(words, max_size=3).map("".join)
values = st.recursive(
    texts | st.integers() | st.floats() | st.none(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(texts, inner, max_size=4),
    max_leaves=8,
)
documents = st.builds(
    lambda value, ascii_only, indent, encoding: json.dumps(
        value, ensure_ascii=ascii_only, indent=indent
    ).encode(encoding),
    st.fixed_dictionaries({"z": st.just(LONG), "y": values}) | values,
    st.booleans(),
    st.sampled_from([None, None, 20]),
    st.sampled_from(["utf-8", "utf-8", "utf-8-sig", "utf-16"]),
)


def plainly(content):
    """As every release has done it."""
    try:
        parsed = json.loads(content)
    except ValueError:
        parsed = None
    if parsed is None:
        return content, {}
    return json.dumps(parsed, sort_keys=True).encode(), parsed if isinstance(parsed, dict) else {}


def assert_as_ever(content):
    with patch.object(identity, "LONG_STRING", 12):
        text, fields, files = identity.canonical(Body(content))
    plain_text, plain_fields = plainly(content)
    assert repr(fields) == repr(plain_fields)
    assert identity.links_in(text) == identity.links_in(plain_text)
    for hashes in ({}, {LINK: "0" * 64}):
        quickly = identity.body_digest(identity.with_hashes(text, hashes), files)
        assert quickly == identity.digest(identity.with_hashes(plain_text, hashes))


@seeded
@given(documents)
@example(b'{"b": "%s", "a": "%s!", "b": 1}' % (LONG.encode(), LONG.encode()))
@example(b'{"a": "\\u004eaN", "b": "%s"}' % LONG.encode())
@example(b'["a", 1, 2, 3, 4, 5, 6, 7, 8, "b", NaN]')
@example(b'["a", 1, 2, 3, 4, 5, 6, 7, 8, "b", -Infinity]')
@example(b'[1e999, "%s"]' % LONG.encode())
def test_any_document_comes_out_as_json_dumps_writes_it(content):
    assert_as_ever(content)


@seeded
@given(documents, st.integers(0, 200), st.sampled_from([b"", b'"', b"\\", b"\n", b"\xff", b"NaN"]))
def test_so_does_a_damaged_one(content, place, damage):
    place %= len(content)
    assert_as_ever(content[:place] + damage + content[place + 1 :])


@pytest.mark.parametrize("separators", [(",", ":"), (", ", ": ")])
def test_photos_of_a_real_size_never_reach_the_parser(separators):
    first, last = (base64.b64encode(Random(seed).randbytes(200_000)).decode() for seed in (1, 2))
    frames = [{"url": f"data:image/png;base64,{photo}"} for photo in (first, last)]
    content = json.dumps({"prompt": 'a "fox"', "frames": frames}, separators=separators).encode()
    text, fields, files = identity.canonical(Body(content))
    assert (len(text) < 100, len(files)) == (True, 2)
    plain_text, plain_fields = plainly(content)
    assert identity.body_digest(text, files) == identity.digest(plain_text)
    assert fields == plain_fields


def test_a_job_that_was_bought_the_plain_way_comes_back(sandbox, shop):
    photo = "data:image/png;base64," + base64.b64encode(Random(0).randbytes(100_000)).decode()
    for long in (10**9, identity.LONG_STRING):
        with patch.object(identity, "LONG_STRING", long), replay("shop"):
            shop.image(photo)
    assert sandbox.charges == 1
