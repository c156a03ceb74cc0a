"""`sume-transport sandbox`."""

import os
import signal
import threading
from contextlib import ExitStack, suppress
from typing import Any

from ..testing import Sandbox, faults
from .console import Failure

BREAKS = {
    "ok": faults.ok,
    "drop_request": faults.drop_request,
    "drop_reply": faults.drop_reply,
    "cut_reply": faults.cut_reply,
    "hang": faults.hang,
}


def serve(port: int, script: str, failures: str, **settings: Any) -> None:
    """Serve a stand-in for Sume on 127.0.0.1, until Ctrl-C.

    It signs webhooks with SUME_WEBHOOK_SECRET, or else with a pretend secret that it prints.
    """
    for name, value in {"port": port, **settings}.items():
        if value is not None and not value >= 0:
            raise Failure(f"--{name.replace('_', '-')} must be zero or more, not {value}", 2)
    sandbox = Sandbox(**settings)
    secret = os.environ.get("SUME_WEBHOOK_SECRET", "").strip()
    if secret:
        sandbox.webhook_secret = _words(secret)
    sandbox.play(*map(_fault, _words(script)))
    for category in _words(failures):
        sandbox.fail_next(category)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with ExitStack() as stack, suppress(KeyboardInterrupt):
        try:
            url = stack.enter_context(sandbox.serve(port))
        except (OSError, OverflowError) as error:
            raise Failure(f"Cannot listen on port {port} ({error}). Try --port 0.", 2) from None
        print("A stand-in for Sume is running. Any API key works, and nothing costs money.")
        print(f"  export SUME_API_BASE_URL={url}")
        if not secret:
            print(f"  export SUME_WEBHOOK_SECRET={sandbox.webhook_secret}")
        print(f"  curl {url}/sandbox/ledger", flush=True)
        threading.Event().wait()
    print(f"Jobs made: {len(sandbox.ledger)}. Charged: {sandbox.charges}.")


def _fault(word: str) -> faults.Fault:
    try:
        return BREAKS[word]() if word in BREAKS else faults.error(word)
    except ValueError:
        raise Failure(f"--faults has no {word!r}. See sandbox --help.", 2) from None


def _words(text: str) -> list[str]:
    return text.replace(",", " ").split()
