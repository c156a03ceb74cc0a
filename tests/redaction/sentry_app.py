"""Runs its arguments as set-up, fails twice, and prints the events that Sentry would have sent."""

import json
import logging
import sys

import sentry_sdk
from sentry_sdk.integrations.logging import LoggingIntegration

import sume_transport
from sume_transport._redaction.logs import start_redacting

from .planted import KEY, MEDIA_URL, OPAQUE, SECRET, SIGNED_URL

REQUEST = {
    "url": MEDIA_URL,
    "query_string": f"page=2&token={SECRET}",
    "headers": {"X-Sume-Webhook-Signature": OPAQUE},
    "data": {"job": "job_42", "key": KEY},
}


class InMemory(sentry_sdk.Transport):
    def __init__(self):
        super().__init__()
        self.events = []

    def capture_envelope(self, envelope):
        if event := envelope.get_event():
            self.events.append(event)


def upload(url):
    raise ValueError(f"{MEDIA_URL} is gone")


def main():
    transport = InMemory()
    options = {
        "transport": transport,
        "integrations": [LoggingIntegration(event_level=logging.ERROR)],
        "auto_enabling_integrations": False,
        "spotlight": False,
    }
    names = {"sentry_sdk": sentry_sdk, "sume_transport": sume_transport, "options": options}
    exec("\n".join(sys.argv[1:]), {**names, "start_redacting": start_redacting})

    logging.getLogger("app").error("refused %s", KEY)
    sentry_sdk.add_breadcrumb(message=f"sending {KEY}", data={"url": SIGNED_URL})
    sentry_sdk.get_current_scope().add_event_processor(lambda e, _: {**e, "request": REQUEST})
    try:
        upload(SIGNED_URL)
    except ValueError:
        sentry_sdk.capture_exception()
    print(json.dumps(transport.events))


if __name__ == "__main__":
    main()
