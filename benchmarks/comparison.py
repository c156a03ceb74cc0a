"""Every fault story on every contender: what the ledger says, and what the program saw."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from tempfile import mkdtemp

from sume_transport.testing import Sandbox

from .contenders import (
    REFUSALS,
    BodyHash,
    Ours,
    OursWithReplay,
    OursWithResume,
    PlainHttpx,
    RandomKey,
    SumeClient,
)
from .processes import in_fresh_process, kill_when
from .report import Row
from .stories import STORIES

SET_UPS = {Ours: "by default", OursWithResume: "with `resume=True`", OursWithReplay: "in `replay`"}
CONTENDERS = (*SET_UPS, PlainHttpx, RandomKey, BodyHash, SumeClient)


class Stage:
    """One contender's sandbox and journal. Each program is a process of its own."""

    def __init__(self, sandbox, contender):
        self.sandbox = sandbox
        self._contender = contender

    def run(self, program):
        return in_fresh_process(outcome_of, program, self._contender)

    def kill_when(self, condition, program):
        kill_when(condition, outcome_of, program, self._contender)


def measure(folder):
    with ThreadPoolExecutor(len(CONTENDERS)) as pool:
        for story in STORIES:
            endings = pool.map(partial(play, story, folder), CONTENDERS)
            yield row(story, dict(zip(CONTENDERS, endings, strict=True)))


def play(story, folder, kind):
    sandbox = Sandbox()
    with sandbox.serve() as url:
        contender = partial(kind, url, f"{mkdtemp(dir=folder)}/journal")
        outcome = story.play(Stage(sandbox, contender))
    return sandbox.charges, outcome


def outcome_of(program, contender):
    sume = contender()
    try:
        with sume.one_run():
            statuses = program(sume)
    except REFUSALS as error:
        return f"raised {type(error).__name__}"
    return "done" if set(statuses) == {"completed"} else "failed, not raised"


def row(story, endings):
    def as_wanted(charges, outcome):
        return charges == story.jobs and outcome.startswith(story.outcome)

    def cell(charges, outcome):
        text = f"{charges}, {outcome}"
        return text if as_wanted(charges, outcome) else f"**{text}**"

    results = {kind.name: cell(*ending) for kind, ending in endings.items()}
    holds = all(as_wanted(*endings[kind]) for kind in story.promised_by)
    target = f"{story.jobs}, {story.outcome}"
    if len(story.promised_by) < len(SET_UPS):
        target += ", " + " or ".join(SET_UPS[kind] for kind in story.promised_by)
    return Row(story.name, {"Jobs wanted": str(story.jobs), **results}, target, holds)
