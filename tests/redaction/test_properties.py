"""Set SUME_TEST_EXAMPLES to search for longer."""

import json
import os
import re
import string
from functools import reduce
from unittest.mock import patch
from urllib.parse import quote, quote_plus

from hypothesis import given, settings
from hypothesis import strategies as st

from sume_transport import redact
from sume_transport._redaction import rules
from sume_transport._redaction import text as masking
from sume_transport._redaction.text import MASK, MAX_ESCAPING, learn_credential, redact_text

from .hostile import HOSTILE

quickly = settings(
    max_examples=int(os.environ.get("SUME_TEST_EXAMPLES", 100)),
    derandomize=True,
    deadline=None,
    database=None,
)

# No encoding but the thorough ones changes these, so finding none proves that nothing is left.
HEAD, TAIL = "7a1f09c3", "e58b2d64"
TOKEN = string.ascii_letters + string.digits + "_-"

# Each place where a secret stands, and the characters that it may have there.
PLACES = [
    ("sume_live_{}", TOKEN),
    *((f"mcp_{kind}_{{}}", TOKEN + ".") for kind in ("at", "rt", "ac", "dc")),
    ("whsec_{}", TOKEN + "+/="),
    ("artf_{}", TOKEN),
    ("asset_{}", "0123456789abcdef"),
    ("https://media.sume.com/files/{}/video.mp4", TOKEN),
    ("Authorization: Bearer {}", TOKEN + ".~+/="),
    ("Proxy-Authorization: Basic {}", TOKEN + "+/="),
    ("x-api-key: {}", TOKEN),
    ("x-sume-webhook-signature: t=1,v1={}", TOKEN),
    ('{{"Authorization": "{}"}}', TOKEN + " ,;="),
    ("(b'x-api-key', b'{}')", TOKEN + " ,;="),
    ("postgres://app:{}@db/main", TOKEN + "%:@!$&'()*+,;="),
    ("https://r2.example/a?X-Amz-Credential={0}&X-Amz-Signature={0}", TOKEN + "%"),
    ("https://s3.example/a?AWSAccessKeyId={0}&Signature={0}&Expires=1", TOKEN + "%"),
    ("https://gcs.example/a?X-Goog-Expires=60&X-Goog-Signature={}", TOKEN),
    ("https://azure.example/a?sv=2024&skoid={0}&sig={0}", TOKEN + "%"),
    ("https://cdn.example/a?Policy={0}&Signature={0}&Key-Pair-Id=K", TOKEN + "~"),
    ("https://tos.example/a?X-Tos-Expires=60&X-Tos-Signature={}", TOKEN),
    ("https://files.example/a?token={}", TOKEN + ".%"),
]

ENCODINGS = [
    lambda text: json.dumps(text)[1:-1],
    lambda text: json.dumps(text)[1:-1].replace("/", "\\/"),  # PHP
    lambda text: json.dumps(text)[1:-1].replace("&", "\\u0026").replace("=", "\\u003d"),  # Gson
    lambda text: repr(text.encode())[2:-1],
    lambda text: quote(text, safe=""),
    quote,
    quote_plus,
]
THOROUGH_ENCODINGS = [
    lambda text: "".join(f"%{byte:02x}" for byte in text.encode()),
    lambda text: "".join(f"\\u{byte:04X}" for byte in text.encode()),
]

FRAGMENTS = [MASK, "\n", " ", *sorted({make(40) for make in HOSTILE.values()})]
fragments = st.sampled_from(FRAGMENTS).flatmap(lambda f: st.slices(len(f)).map(f.__getitem__))
noise = st.lists(st.text(max_size=5) | st.sampled_from(FRAGMENTS) | fragments, max_size=4).map(
    "".join
)
layers = st.lists(st.sampled_from(ENCODINGS), max_size=MAX_ESCAPING)


def secrets(alphabet):
    return st.text(alphabet, max_size=16).map(lambda middle: HEAD + middle + TAIL)


planted = st.sampled_from(PLACES).flatmap(lambda place: secrets(place[1]).map(place[0].format))


def encoded(text, encodings):
    return reduce(lambda text, encode: encode(text), encodings, text)


def shows_secret(text):
    return HEAD in text or TAIL in text


@quickly
@given(noise, planted, noise, layers, noise, noise)
def test_no_secret_survives(before, secret, after, encodings, outside_before, outside_after):
    if re.search(r"(?<![a-z])(re|as|con)\Z", before.lower()):
        before += " "  # or it would spell a word such as "resume_live_"
    text = f"{outside_before} {encoded(before + secret + after, encodings)}{outside_after}"
    assert not shows_secret(redact_text(text))


@quickly
@given(planted, st.lists(st.sampled_from(THOROUGH_ENCODINGS), min_size=1, max_size=2))
def test_no_secret_survives_with_every_character_escaped(secret, encodings):
    clean = redact_text(encoded(secret, encodings))
    assert encoded(HEAD, encodings) not in clean
    assert encoded(TAIL, encodings) not in clean


@quickly
@given(noise, secrets(TOKEN + string.punctuation), noise, layers)
def test_no_learned_credential_survives(before, credential, after, encodings):
    with patch.object(rules, "_credentials", {}):
        learn_credential(credential)
        assert not shows_secret(redact_text(encoded(before + credential + after, encodings)))


@quickly
@given(st.lists(noise | planted, max_size=4).map("".join), layers)
def test_a_second_pass_changes_nothing(text, encodings):
    once = redact_text(encoded(text, encodings))
    assert redact_text(once) is once


@quickly
@given(noise | planted)
def test_the_quick_check_misses_nothing_that_a_rule_finds(text):
    assert rules.has_cue(text) or not list(rules.find_secrets(text, spend=lambda steps: None))


@quickly
@given(st.lists(noise | planted, max_size=3).map("".join), st.data())
def test_skipping_escapes_that_hide_no_cue_changes_nothing(text, data):
    """Single characters are escaped, since most encodings leave a cue in plain sight."""
    for _ in range(data.draw(st.integers(1, 6))):
        at = data.draw(st.integers(0, len(text)))
        encode = data.draw(st.sampled_from(ENCODINGS + THOROUGH_ENCODINGS))
        text = text[:at] + encode(text[at : at + 1]) + text[at + 1 :]
    with patch.object(masking, "_may_hide_cue", lambda _: True):
        thorough = redact_text(text)
    assert redact_text(text) == thorough


def test_an_escape_is_skipped_only_if_no_cue_and_no_other_escape_has_its_character():
    assert all(re.fullmatch(f"{rules.CUE_CHARACTER}+", cue) for cue in rules._CUES)
    for code in range(256):
        matters = bool(re.match(rf"{rules.CUE_CHARACTER}|[%\\]", chr(code), re.ASCII))
        for form in ("%{:02x}", "%{:02X}", "\\x{:02x}", "\\u{:04x}", "\\u{:04X}"):
            assert masking._may_hide_cue(form.format(code)) is matters, form.format(code)


harmless = st.one_of(
    st.text(st.characters(codec="utf-8", exclude_characters="_=:@"), max_size=12),
    st.text(TOKEN[:-2], min_size=1).flatmap(lambda id: st.sampled_from([f"job_{id}", f"req_{id}"])),
    st.uuids().map(str),
    st.uuids().map(lambda key: f"op-{key.hex}"),
    st.sampled_from(["resume_live_0123456789abcdef", "https://api.sume.com/v1/jobs?limit=5"]),
)


@quickly
@given(st.lists(harmless).map(" ".join), layers)
def test_clean_text_is_left_alone(text, encodings):
    text = encoded(text, encodings)
    assert redact_text(text) is text


data = st.recursive(
    st.none() | st.integers() | harmless | planted | planted.map(str.encode),
    lambda parts: (
        st.lists(parts, max_size=3)
        | st.tuples(parts, parts)
        | st.dictionaries(harmless | planted | st.just("x-api-key"), parts, max_size=3)
    ),
    max_leaves=8,
)


@quickly
@given(data)
def test_data_is_cleared_in_one_pass_and_the_original_is_unchanged(value):
    before = repr(value)
    once = redact(value)
    assert not shows_secret(repr(once))
    assert redact(once) is once
    assert repr(value) == before
