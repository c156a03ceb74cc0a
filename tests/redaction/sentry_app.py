"""Runs its arguments as set-up, uploads and fails, and prints all that Sentry would have sent."""

import inspect
import json
import logging
import sys

import httpx

import sume_transport

from .planted import KEY, MEDIA_URL, OPAQUE, SECRET, SIGNED_URL

UNKNOWN_STORE = f"https://cdn.example/in.png?zz={SECRET}"
REQUEST = {
    "url": MEDIA_URL,
    "query_string": f"page=2&token={SECRET}",
    "headers": {"X-Sume-Webhook-Signature": OPAQUE},
    "data": {"job": "job_42", "key": KEY},
}
sent = []


def init(**options):
    import sentry_sdk
    from sentry_sdk.integrations.httpx import HttpxIntegration
    from sentry_sdk.integrations.logging import LoggingIntegration

    class InMemory(sentry_sdk.Transport):
        def capture_envelope(self, envelope):
            sent.append({"type": "headers", "payload": envelope.headers})
            for item in envelope.items:
                sent.append({"type": item.type, "payload": json.loads(item.get_bytes())})

    # Each version has its own switch for sending log records as Sentry's logs.
    has_own_switch = "capture_sentry_logs" in inspect.signature(LoggingIntegration).parameters
    logs = {"capture_sentry_logs": True} if has_own_switch else {}
    if sentry_sdk.VERSION.startswith("2.") and not has_own_switch:
        options["enable_logs"] = True

    sentry_sdk.init(
        dsn="http://public@127.0.0.1/1",
        transport=InMemory,
        integrations=[LoggingIntegration(event_level=logging.ERROR, **logs), HttpxIntegration()],
        auto_enabling_integrations=False,
        spotlight=False,
        traces_sample_rate=1.0,
        **options,
    )


def enable(**settings):
    sume_transport.enable(httpx.Client(), journal="memory", **settings)


def upload(url):
    raise ValueError(f"{MEDIA_URL} is gone")


def main():
    exec("\n".join(sys.argv[1:]))
    import sentry_sdk
    from sentry_sdk.scope import add_global_event_processor

    client = httpx.Client(transport=httpx.MockTransport(lambda _: httpx.Response(200)))
    start = getattr(sentry_sdk, "start_transaction", sentry_sdk.start_span)
    with start(name=f"render {MEDIA_URL}"):
        for url in (SIGNED_URL, UNKNOWN_STORE, MEDIA_URL, "https://shop.example/?q=cats"):
            client.get(url)

    extra = {"link": httpx.URL(MEDIA_URL), "x-api-key": OPAQUE}
    logging.getLogger("app").error("refused %s", KEY, extra=extra)
    sentry_sdk.add_breadcrumb(message=f"sending {KEY}", data={"url": SIGNED_URL})
    add_global_event_processor(lambda event, _: {**event, "request": REQUEST})
    try:
        upload(SIGNED_URL)
    except ValueError:
        logging.getLogger("app").exception("failed")
        sentry_sdk.capture_exception()  # which Sentry drops as a repeat
    sentry_sdk.flush()
    print(json.dumps(sent))


if __name__ == "__main__":
    main()
