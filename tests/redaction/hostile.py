"""Texts made to slow a redactor down. Each maker gives about as many characters as it is asked."""

from collections.abc import Callable

_SIGNED = "https://h/p?sig=0a1b2c3d4e "

_REPEATED = {
    "key prefixes": "sume_live_",
    "short keys": "sume_live_0 ",
    "keys": "sume_live_0123456789abcdef ",
    "resumes": "resume_live_",
    "oauth prefixes": "mcp_at_",
    "webhook secret prefixes": "whsec_",
    "artifact prefixes": "artf_",
    "asset prefixes": "asset_",
    "media hosts": "media.sume.com/",
    "users with no password": "://a:",
    "passwords": "://a:b@",
    "at signs": "@",
    "question marks": "?",
    "signed queries": "?sig=",
    "signatures": "signature",
    "tokens": "token=",
    "credentials": "x-amz-credential=",
    "password parameters": "&password=",
    "header names": "authorization",
    "headers": "authorization:",
    "headers with a scheme": "authorization: bearer ",
    "quoted headers": '"x-api-key":"',
    "webhook signatures": "x-sume-webhook-signature:v1=",
    "bearers": "bearer ",
    "quotes": "\"'",
    "masks": "token=[redacted]",
    "percent signs": "%",
    "encoded percent signs": "%25",
    "deeply encoded percent signs": "%25252525",
    "backslashes": "\\",
    "unicode escapes": "\\u005c",
    "escapes of escapes": "%5C\\u0025",
    "encoded keys": "sume%25255Flive_0123456789abcdef ",
    "secrets among escapes": _SIGNED + "%252525" + "\\" * 8,
    "letters that grow": "\u0130" + _SIGNED,
    "short queries": "?a=b&sig=1 ",
    "long values": "a.png?k=" + "abcdefghij" * 2 + " ",
    "names from source": "token=settings.db.db.db.db.db.db.db.db.db0a ",
    "phrases": "'authorization': '" + "a " * 13 + "1",
    "sparse escapes of every cue": "sume_ mcp_ whsec_ artf_ asset_ media.sume ://@ signature=1 "
    + "authorization bearer x-api-key %252541 \\\\\\\\n "
    + "s" * 400,
    "ids that unmask each other": "asset_0123456789abcdefsig=0a1b2c3d4e ",
}

# A start, one piece many times, and an end.
_STRETCHED = {
    "an endless key": ("sume_live_", "a", ""),
    "an endless user": ("@://", "a", ""),
    "an endless password": ("@://a:", "b", ""),
    "endless colons": ("@://", ":", ""),
    "users and one at sign": ("", "://a:", "@"),
    "an endless query": ("sig= ?", "a=b&", ""),
    "a query signed at its end": ("?", "a=b&", "sig=0"),
    "question marks and one signature": ("", "?", " sig="),
    "questions and one signature": ("", "?a&", "sig=0"),
    "endless long values": ("?e=1", "&k=" + "abcdefghij" * 2, ""),
    "endless near expiries": ("?", "&e-e-e-e-e-e-e-e-e-e", "&sig=1"),
    "endless dots": ("mcp_at_", ".", ""),
    "endless spaces": ("authorization: bearer", " ", ""),
    "an unclosed quote": ('"authorization": "', "a ", ""),
    "one escape under endless layers": ("%", "25", "41"),
}


def _maker(start: str, piece: str, end: str) -> Callable[[int], str]:
    return lambda size: start + piece * (size // len(piece)) + end


HOSTILE: dict[str, Callable[[int], str]] = {
    **{name: _maker("", piece, "") for name, piece in _REPEATED.items()},
    **{name: _maker(*parts) for name, parts in _STRETCHED.items()},
}
