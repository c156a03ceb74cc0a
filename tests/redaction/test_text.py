import json
from urllib.parse import quote, quote_plus

import pytest

from sume_transport._redaction.rules import MAX_CREDENTIALS
from sume_transport._redaction.text import (
    MASK,
    NEVER_CUT,
    learn_credential,
    printable,
    redact_text,
)

from .hostile import HOSTILE
from .planted import KEY, MEDIA_URL, OPAQUE, SECRET, SIGNED_URL

HEX = "0123456789abcdef"


@pytest.mark.parametrize(
    ("written", "logged"),
    [
        (f"key={KEY}, job_42", "key=sume_live_#, job_42"),
        (f"Refreshed mcp_rt_{SECRET}.", "Refreshed mcp_rt_#."),
        (f"{MEDIA_URL}: gone", "https://media.sume.com/#: gone"),
        (f"Saved {MEDIA_URL}.", "Saved https://media.sume.com/#."),
        (f"[video]({MEDIA_URL}), job_42", "[video](https://media.sume.com/#), job_42"),
        (f'PUT {SIGNED_URL} "200 OK"', 'PUT https://r2.example/in.png?# "200 OK"'),
        (f"(see {SIGNED_URL}), job_42", "(see https://r2.example/in.png?#), job_42"),
        ("https://me@corp.example:p@ss@proxy:3128", "https://me@corp.example:#@proxy:3128"),
        ("[(b'X-API-Key', b'abc'), (b'A', b'b')]", "[(b'X-API-Key', b'#'), (b'A', b'b')]"),
        ("{'HTTP_X_API_KEY': 'abc'}", "{'HTTP_X_API_KEY': '#'}"),
        ("authorization='Bearer abc'", "authorization='Bearer #'"),
        ("AUTHORIZATION: BEARER abcdef", "AUTHORIZATION: BEARER #"),
        (f"x-sume-webhook-signature: t=1,v1={HEX}", "x-sume-webhook-signature: #"),
        (quote(SIGNED_URL, safe=""), "https%3A%2F%2Fr2.example%2Fin.png%3F#"),
        (quote_plus(f"Authorization: Bearer {SECRET}"), "Authorization%3A+Bearer+#"),
        (r'"{\"x-api-key\": \"abc\"}"', r'"{\"x-api-key\": \"#\"}"'),
        (r'"https://h/?a=1\u0026sig=abc123\njob_42"', r'"https://h/?#\njob_42"'),
        # Undoing both kinds of escape at once would end this password at its slash.
        (r"https:\/\/app:a%2Fb@db", r"https:\/\/app:#@db"),
        (f"https://maps.example/?q=a&api_key={SECRET}", "https://maps.example/?#"),
        (f"\x1b[36mx-api-key\x1b[0m=\x1b[35m{OPAQUE}", "\x1b[36mx-api-key\x1b[0m=\x1b[35m#"),
        ("authorization\x1b[0m=\x1b[35m'Basic abc'", "authorization\x1b[0m=\x1b[35m'Basic #'"),
        # One secret's lead inside another secret.
        (f"x-api-key: x-api-key: {SECRET}", "x-api-key: # #"),
        (f"asset_{HEX}asset_{HEX}", "asset_#sset_#"),
        ("://a://app:pw@db", "://a://app:#@db"),
        # Not the word "resume", though it has the letters.
        (f"signature{KEY}", "signaturesume_live_#"),
        # The first mask uncovers the second secret's lead.
        (f"asset_{HEX}sig={SECRET}", "asset_#sig=#"),
        (f"\u0130\u0130 {KEY}", "\u0130\u0130 sume_live_#"),
    ],
)
def test_only_the_secret_is_masked(written, logged):
    assert redact_text(written) == logged.replace("#", MASK)


@pytest.mark.parametrize(
    "text",
    [
        "",
        f"job_{SECRET} req_{SECRET} op-{HEX * 2} 0b0e7c1e-6f0a-4c55-9d53-3f1d8f6a2b7c",
        "{'Idempotency-Key': '0b0e7c1e-6f0a-4c55-9d53-3f1d8f6a2b7c'}",
        "resume_live_stream_after_a_disconnect auto_consume_live_events_from_the_queue",
        "%2Bresume_live_stream_after_a_disconnect%252Bresume_live_stream_after_a_disconnect",
        "Set SUME_LIVE_KEY_FOR_THE_STAGING_SITE",
        f"https://api.sume.com/v1/jobs?limit=5&page_token={SECRET}",
        "https://example.com:8443/people/ann@example.com?q=a%20b",
        "Authorization: denied. Use bearer authentication.",
        "connect(password=password, token=self.token)",
        "asset_id, asset_type",
        "/search?q=cats&page=2&token=3",
        "/calc?x=3.14159&sig=3 /calc?sig=0.0000001 /swap?token=ethereum /form?signature=required",
        "pre-authorization=125.00 authorization=125.00 pre-authorization: 4PB71293KD",
        "{'payment_authorization': 'declined', 'authorization': 'not given'}",
        "Authorization: token expired. Authorization: FAILED",
        "https://host:8443?email=a@b.c http://[::1]:80?to=a@b.c ['http://host:80','a@b.c']",
        "asset_2024010112000000",
        "/form?signature=John+Smith Authorization: 2024-01-01 /sync?token=2024-01-01T09:30:00Z",
        "Client(api_key=settings.API_KEY, api_key=api_key)",
        "connect(password=settings.DB_PASSWORD, token=get_token(), sig=self._sig2)",
        "call(authorization=auth_header, x_api_key=os.environ['KEY'], token=getTokenFor(user))",
        'f"postgres://{user}:{password}@db" "redis://%s:%s@cache" postgres://app:***@db',
        '{"Authorization": "Bearer %s"} [("authorization", "content-type"), ("x-api-key", "x-id")]',
        f"/static/logo.png?v={HEX * 2} /photo.jpg?request_id={HEX * 2} /diff?sha={HEX * 2}",
        "/clip.mp4?title=our-summer-holiday-in-2024&expires=60&job=0b0e7c1e-6f0a-4c55-9d53-3f1d8f6a2b7c",
        r"100% of C:\new\table",
    ],
)
def test_clean_text_comes_back_as_it_is(text):
    assert redact_text(text) is text


@pytest.mark.parametrize(
    "url",
    [
        "/in.png?X-Tos-Algorithm=TOS4&X-Tos-Signature=#",
        "/in.png?x-oss-expires=60&x-oss-signature=#",
        "/file?X-Tomorrows-Store-Signature=#",
        "/file?q-sign-algorithm=sha1&q-signature=#",
        "/file?temp_url_sig=#",
        "/file?hdnts=exp=1700000000~acl=/*~hmac=#",
        "/file?a=1&amp;sign=#",
        # Names that no rule knows: a long random value beside an expiry, or after a media file.
        "/file?md5=#&expires=1700000000",
        "/file?ex=65f0a1b2&is=65de2cb2&hm=#",
        "/in.png?auth_key=1700000000-0-0-#",
        "/clip.MP4?w=640&zz=#",
    ],
)
@pytest.mark.parametrize("signature", ["9f2c41d87be05a3617c9e4f0b8d2a653", f"{SECRET}-_q"])
def test_a_signed_query_is_known_whichever_store_signed_it(url, signature):
    written = f"403 for url 'https://cdn.example{url.replace('#', signature)}'"
    assert redact_text(written) == f"403 for url 'https://cdn.example{url.split('?')[0]}?{MASK}'"


def test_a_terminals_colours_survive():
    assert redact_text(f"\x1b[35m{SIGNED_URL}\x1b[0m").endswith(f"?{MASK}\x1b[0m")


@pytest.mark.slow
def test_a_long_text_is_cut_only_if_it_is_too_costly_to_check():
    line = f"2026-01-05 09:30:00 INFO saved 100% of job_42 from {SIGNED_URL}\n"
    assert redact_text(line * 10_000) == redact_text(line) * 10_000

    hostile = f"{KEY} " + HOSTILE["secrets among escapes"](1_000_000)
    kept, _, note = redact_text(hostile).rpartition(" [")
    cut = int(note.split()[0].replace(",", ""))
    assert note.endswith(" characters cut: too costly to check for secrets]")
    assert NEVER_CUT - 100 < len(hostile) - cut <= NEVER_CUT
    assert kept == redact_text(hostile[:-cut])


def test_a_credential_of_any_shape_is_hidden_once_learned():
    text = f"sent {OPAQUE}/+ and {quote(OPAQUE + '/+', safe='')}"
    assert redact_text(text) == text
    learn_credential(OPAQUE + "/+")
    assert redact_text(text) == f"sent {MASK} and {MASK}"


def test_a_credential_is_hidden_when_only_its_spaces_and_quotes_are_escaped():
    credential = f'gateway "{SECRET}" one'
    learn_credential(credential)
    assert redact_text(quote(credential)) == MASK
    assert redact_text(json.dumps(credential)) == f'"{MASK}"'


def test_a_short_credential_is_not_learned():
    learn_credential("test")
    assert redact_text("a test") == "a test"


def test_the_oldest_credential_is_forgotten_until_it_is_sent_again():
    learn_credential(OPAQUE)
    for number in range(MAX_CREDENTIALS):
        learn_credential(f"credential-{number:08}")
    assert redact_text(f"{OPAQUE} credential-00000000") == f"{OPAQUE} {MASK}"
    learn_credential(OPAQUE)
    assert redact_text(OPAQUE) == MASK


def test_sume_keys_do_not_crowd_out_other_credentials():
    learn_credential(OPAQUE)
    for number in range(MAX_CREDENTIALS):
        learn_credential(f"{KEY}{number}")
    assert redact_text(OPAQUE) == MASK


def test_json_is_still_json():
    body = json.dumps({"job": "job_42", "inner": json.dumps({"url": SIGNED_URL, "n": 1})})
    inner = json.loads(json.loads(redact_text(body))["inner"])
    assert inner == {"url": f"https://r2.example/in.png?{MASK}", "n": 1}


def test_printable_text_is_one_short_line_and_is_masked_before_it_is_cut():
    assert printable("a\nb\x1b[0m") == "a b [0m"
    assert printable(f"{KEY} and more", limit=20) == f"sume_live_{MASK}..."


@pytest.mark.parametrize("name", HOSTILE)
def test_hostile_text_hides_no_secret_and_costs_no_id(name):
    hostile = HOSTILE[name](5_000)
    clean = redact_text(f"req_42 {KEY}\n{hostile}\n{SIGNED_URL} job_42")
    assert len(hostile) == pytest.approx(5_000, rel=0.1)
    assert clean.startswith(f"req_42 sume_live_{MASK}\n")
    assert clean.endswith(f"\nhttps://r2.example/in.png?{MASK} job_42")
    assert redact_text(clean) is clean
