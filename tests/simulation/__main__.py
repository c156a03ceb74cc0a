"""python -m tests.simulation COUNT, or --seed N for the story of one schedule."""

import argparse
import logging
import multiprocessing
import sys
import time
import traceback
from collections import Counter, defaultdict
from functools import partial
from typing import NamedTuple

from ..support import positive
from .callers import Film, Pipeline, Service
from .oracle import Oracle, Violation
from .processes import simulated
from .schedule import MIXED, Schedule

PROGRAMS = {"service": Service, "pipeline": Pipeline, "film": Film}
SETTINGS = {  # by the program, and its `resume`
    ("service", False): "default",
    ("service", True): "resume",
    ("service", MIXED): "mixed",
    ("pipeline", False): "replay",
    ("pipeline", True): "+resume",
    ("film", False): "steps",
    ("film", True): "+resume",
}


class Verdict(NamedTuple):
    seed: int
    setting: tuple  # its column in the counts
    broken: str | None  # the rule
    excuses: Counter
    story: str


def play(seed, likeliest=False, **fixed):
    schedule = Schedule(seed, likeliest, fixed)
    broken, excuses = None, Counter()
    oracle = Oracle(schedule)
    logging.disable(logging.WARNING)  # every takeover is one
    try:
        with simulated():
            PROGRAMS[schedule.program](schedule, oracle).start()
            schedule.loop.run()
        excuses = oracle.audit()
    except Violation as violation:
        broken, detail = violation.args
        schedule.story.append(f"BROKEN: {broken}: {detail}")
    except Exception:
        broken = "crash"
        schedule.story.append(traceback.format_exc())
    finally:
        logging.disable(logging.NOTSET)
    setting = schedule.program, schedule.resume
    return Verdict(seed, setting, broken, excuses, "\n".join(schedule.story))


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation")
    parser.add_argument("count", type=positive, nargs="?", default=1000)
    parser.add_argument("--seed", type=int, help="replay one schedule")
    parser.add_argument("--likeliest", action="store_true", help="take Sume's likeliest readings")
    parser.add_argument("--processes", type=positive, help="one for each core, unless given")
    parser.add_argument("--program", choices=PROGRAMS, help="play only this one")
    arguments = parser.parse_args()
    fixed = {"program": arguments.program} if arguments.program else {}
    play_one = partial(play, likeliest=arguments.likeliest, **fixed)
    if arguments.seed is not None:
        verdict = play_one(arguments.seed)
        print(verdict.story, *(f"excused: {excuse}" for excuse in verdict.excuses), sep="\n")
        print("Broken." if verdict.broken else "No rule was broken.")
        return bool(verdict.broken)

    began, failures, excused = time.monotonic(), defaultdict(list), 0
    played, excuses = Counter(), defaultdict(Counter)  # each by setting
    with multiprocessing.Pool(arguments.processes) as pool:
        for verdict in pool.imap(play_one, range(arguments.count), chunksize=200):
            played[verdict.setting] += 1
            excused += bool(verdict.excuses)
            for excuse, count in verdict.excuses.items():
                excuses[excuse][verdict.setting] += count
            if verdict.broken:
                failures[verdict.broken].append(verdict)
    for rule, verdicts in failures.items():
        verdicts.sort(key=lambda verdict: len(verdict.story))
        seeds = [verdict.seed for verdict in verdicts[:10]]
        print(f"{verdicts[0].story}\n{len(verdicts)} broke {rule!r}; the shortest: {seeds}\n")
    print(*(f"{setting:>7}" for setting in SETTINGS.values()))
    for name, counts in [("schedules", played), *sorted(excuses.items())]:
        print(*(f"{counts[setting]:7}" for setting in SETTINGS), "", name)
    broken = sum(map(len, failures.values()))
    seconds = time.monotonic() - began
    print(f"{arguments.count} schedules, {excused} excused, {broken} broken, {seconds:.0f} s")
    return bool(broken)


if __name__ == "__main__":
    sys.exit(main())
