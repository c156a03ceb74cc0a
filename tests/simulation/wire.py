"""A request's trip to the sandbox: the least that an adapter must do."""

import hashlib
import json
from typing import NamedTuple

from sume_transport._sume.replies import Lost, Reply, parse_json

API = "https://api.sume.com"
MEDIA = "https://media.sume.com"
READ_TIMEOUT = 5  # seconds, as is the next
SUBMIT_TIMEOUT = 60


class Request(NamedTuple):
    method: str
    url: str
    headers: dict
    content: bytes = b""

    @classmethod
    def to_api(cls, path, credential, body=None):
        headers = {"x-api-key": credential}
        if body is None:
            return cls("GET", API + path, headers)
        headers["content-type"] = "application/json"
        return cls("POST", API + path, headers, json.dumps(body).encode())


def carry_out(sandbox, request, send):
    """Gives the sandbox's record of the request, the result, and the seconds that it takes."""
    if send.internal_read:
        request = Request.to_api(send.internal_read, request.headers["x-api-key"])
    elif send.key:
        request = request._replace(headers={**request.headers, "idempotency-key": send.key})
    exchange = sandbox.begin(*request)
    timeout = SUBMIT_TIMEOUT if send.route.paid else READ_TIMEOUT
    timeout = min(timeout, send.time_limit or timeout)
    if exchange.breaks or exchange.delay > timeout:
        exchange.request.status = None
        lost = Lost(ConnectionError(), sent=exchange.breaks != "connect")
        return exchange.request, lost, min(exchange.delay, timeout)
    reply = Reply(send.route, exchange.status, exchange.headers, parse_json(exchange.body))
    if exchange.request.kind == "upload":
        reply.sent_sha256 = hashlib.sha256(request.content).hexdigest()
    return exchange.request, reply, exchange.delay


def hash_link(sandbox, link):
    return hashlib.sha256(sandbox.begin("GET", link, {}).body).hexdigest()
