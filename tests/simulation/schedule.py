"""What a seed decides: what is wanted, how Sume behaves, and what goes wrong."""

import math
from dataclasses import dataclass
from random import Random
from typing import NamedTuple
from uuid import UUID

from sume_transport.testing import Readings, Sandbox, faults

from .loop import Loop

VIDEO = "/v1/video-router/generate"  # of these three, the only one known to honour the key
MUSIC = "/v1/music-router/generate"
IMAGES = "/v1/images"  # may answer with the result, and no job

MIXED = "mixed"  # callers with and without `resume=True` share a journal

READINGS = {
    "failed_key_reruns": (False, True),
    "remembers_402": (False, True),
    "compares_bytes": (False, True),
    "dedupes_all_routes": (False, True),
    "overlap": ("replay", "conflict", "duplicate"),
    "key_lifetime": (math.inf, math.inf, 5400, 300),
    "key_scope": ("account", "credential", "route"),
    "status_has_job": (False, True),
    "replay_status": (200, 202),
    "refunds": (True, True, False),
    "usage_has_cents": (False, True),
    "list_has_usage": (False, True),
    "list_lag": (0, 0, 2, 60),
}
SANDBOXES = {
    "job_seconds": (0, 3, 10, 45, 200),
    "latency": (0, 0.3, 7),
    "queue_places": (None, None, 1, 2),
    "rate_limit": (None, None, 1, 3),
    "limit_headers": (False, True),
    "inline_images": (False, True),
    "balance_usd": (None, None, None, 0, 1),
}
FAULTS = {
    "no connection": faults.refuse_connection(),
    "request dropped": faults.drop_request(),
    "reply dropped": faults.drop_reply(),
    "reply cut": faults.cut_reply(),
    "reply slow": faults.hang(20),
    "reply never comes": faults.hang(1000),
    "gateway error": faults.reply(502, "<html>"),
    "gateway finds nothing": faults.reply(404, "<html>"),
    "gateway error, though carried out": faults.reply(504, "<html>", after_accepting=True),
    "gateway timeout, though carried out": faults.reply(408, "<html>", after_accepting=True),
    "gateway page, though carried out": faults.reply(200, "<html>", after_accepting=True),
    **{code: faults.error(code) for code in ("internal_error", "provider_submission_failed")},
    **{code: faults.error(code) for code in ("unauthorized", "invalid_request")},
    **{
        code: faults.error(code, retry_after=9)
        for code in ("rate_limited", "provider_capacity_exceeded", "database_busy")
    },
}
FULL_QUEUE = {
    code: faults.error(code, retry_after=9) for code in ("queue_full", "concurrency_limit_reached")
}
PASSING_FAILURES = ("queue", "runtime_unavailable", "generation_timeout", "worker_timeout")
FINAL_FAILURES = ("validation", "generation_rejected", "quota", "internal")
PHOTOS = (b"first photo", b"other photo")  # of one size
LEGEND = "  seconds  take@process, and what happened. Keys and job ids are cut short."
CHANCES = {
    "fault": (0, 0.15, 0.5),  # at each send
    "failure": (0, 0, 0.4),  # at each submit
    "death": (0, 0.01, 0.06),  # at each step, as is the next
    "cancel": (0, 0.01, 0.06),
    "crash": (0, 0, 0.2),  # at each pause in a program's own code
    "outage": (0, 0, 0.04),  # at each use of the journal, as is the next
    "stall": (0, 0, 0, 0.04),
}


class Order(NamedTuple):
    """A request. Each take of an unnamed one wants a job; all the takes of a name want one."""

    path: str
    prompt: str
    mode: str
    photo: bytes | None = None  # uploaded at each try, for a new link
    name: str | None = None
    account: str | None = None  # the credential of a second account, if that is who wants it

    def __str__(self):
        return " ".join(map(str, filter(None, self)))


class Slot(NamedTuple):
    """The nth identical request in a step. It wants one job, in every entry of that step."""

    step: str
    order: Order
    number: int

    def __str__(self):
        return f"{self.step}#{self.number + 1}"


@dataclass(eq=False)
class Take:
    label: str
    order: Order
    style: str
    resume: bool
    run: object = None  # of the replay that it is in
    key_kind: str | None = None  # "uuid" or "other", if it sends a key of its own
    key: str | None = None  # which it has stored
    slot: Slot | None = None
    step_option: str | None = None  # `step=` on its request, in place of a block
    is_served: bool = False  # it has its job, or has heard of a failure that is final

    @property
    def unnamed(self):
        return not (self.order.name or self.run or self.slot)

    @property
    def may_trade(self):
        """Whether the rules ever let it have a key that an identical submit has sent."""
        return self.key_kind is None or (self.key_kind == "uuid" and self.resume)


class Schedule:
    def __init__(self, seed, likeliest, fixed):
        """`fixed` overrides any entry of the tables above, "faults", or a choice made by name."""
        self.random, self._fixed = Random(seed), fixed
        self.loop = Loop()
        readings, sume = {} if likeliest else self._draw(READINGS), self._draw(SANDBOXES)
        self.sandbox = Sandbox(readings=Readings(**readings), clock=self.loop, **sume)
        self.sandbox.poll_after = max(2, sume["job_seconds"] // 3)
        self.program = self.choose("program", *["service"] * 4, "pipeline", "film")
        is_service = self.program == "service"
        self.resume = self.choose("resume", False, False, True, True, *[MIXED] * is_service)
        self.hosts = self.pick(1, 2, 3)
        self.shared_journal = not is_service or self.random.random() < 0.85
        self._chances = self._draw(CHANCES)
        self._troubles_left = self.pick(2, 4, 12)  # so that every take can be served in the end
        setting = f"Seed {seed}, a {self.program}, shared journal: {self.shared_journal}"
        self.story = [f"{setting}, resume: {self.resume}", str(readings), str(sume), LEGEND]

    def pick(self, *choices):
        return self.random.choice(choices)

    def choose(self, name, *choices):
        """A pick that `fixed` can override."""
        return self._fixed.get(name, self.pick(*choices))

    def new_key(self, kind):
        bits = self.random.getrandbits(128)
        return {None: None, "uuid": str(UUID(int=bits, version=4)), "other": f"job-{bits:x}"}[kind]

    def pick_path(self):
        return self.pick(VIDEO, VIDEO, VIDEO, VIDEO, MUSIC, MUSIC, IMAGES)

    def strikes(self, trouble):
        struck = self._troubles_left > 0 and self.random.random() < self._chances[trouble]
        self._troubles_left -= struck
        return struck

    def prepare_sume(self, is_submit):
        """Decide how the next request goes. Gives the name of its fault, if it has one."""
        if is_submit and self.strikes("failure"):
            category = self.pick(*PASSING_FAILURES * 2, *FINAL_FAILURES)
            recovery = self.pick(None, 5, 100) if category.endswith("timeout") else None
            at_once = self.pick(False, False, True)
            self.sandbox.fail_next(category, at_once=at_once, recovers_after=recovery)
        if not self.strikes("fault"):
            return None
        possible = FAULTS | FULL_QUEUE if is_submit else FAULTS
        name = self.pick(*self._fixed.get("faults", possible))
        self.sandbox.play(possible[name], on="any")
        return name

    def tell(self, who, what):
        self.story.append(f"{self.loop.time:9.2f}  {who:8}{what}")

    def _draw(self, table):
        return {name: self._fixed.get(name, self.pick(*choices)) for name, choices in table.items()}
