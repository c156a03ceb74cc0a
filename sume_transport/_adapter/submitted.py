"""How a submit was made, so that `wait` can make its polls the same way."""

import weakref
from collections.abc import Mapping
from typing import Any

SUBMITTED = "sume.submitted"  # a response's extension


class Submitted:
    def __init__(self, client: Any, request: Any, options: Mapping[str, Any]) -> None:
        """`options` are the arguments of the call that its request does not show."""
        self.client = weakref.ref(client)
        self.options = options
        # The headers that came from the client, which may have changed them by the next poll.
        sent = request.headers
        self.inherited = {
            name.lower() for name, own in client.headers.items() if sent.get(name) == own
        }
        if client.cookies:
            self.inherited.add("cookie")
