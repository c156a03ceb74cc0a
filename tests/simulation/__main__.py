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
from unittest.mock import patch

from sume_transport._calls import process, replay

from ..support import positive
from .callers import Pipeline, Service
from .oracle import Oracle, Violation
from .processes import current_run
from .schedule import Schedule


class Verdict(NamedTuple):
    seed: int
    replays: bool
    broken: str | None  # the rule
    excuses: Counter
    story: str


def play(seed, likeliest=False, **fixed):
    schedule, outer = Schedule(seed, likeliest, fixed), process.current()
    broken, excuses = None, Counter()
    oracle = Oracle(schedule)
    logging.disable(logging.WARNING)  # every takeover is one
    try:
        with patch.object(replay, "current_run", current_run):
            (Pipeline if schedule.replays else Service)(schedule, oracle).start()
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
        process.replace_current(outer)
    return Verdict(seed, schedule.replays, broken, excuses, "\n".join(schedule.story))


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation")
    parser.add_argument("count", type=positive, nargs="?", default=1000)
    parser.add_argument("--seed", type=int, help="replay one schedule")
    parser.add_argument("--likeliest", action="store_true", help="take Sume's likeliest readings")
    parser.add_argument("--processes", type=positive, help="one for each core, unless given")
    arguments = parser.parse_args()
    play_one = partial(play, likeliest=arguments.likeliest)
    if arguments.seed is not None:
        verdict = play_one(arguments.seed)
        print(verdict.story, *(f"excused: {excuse}" for excuse in verdict.excuses), sep="\n")
        print("Broken." if verdict.broken else "No rule was broken.")
        return bool(verdict.broken)

    began, excuses, failures = time.monotonic(), Counter(), defaultdict(list)
    excused, replays, in_replays = 0, 0, Counter()
    with multiprocessing.Pool(arguments.processes) as pool:
        for verdict in pool.imap(play_one, range(arguments.count), chunksize=200):
            excuses += verdict.excuses
            excused += bool(verdict.excuses)
            if verdict.replays:
                replays += 1
                in_replays += verdict.excuses
            if verdict.broken:
                failures[verdict.broken].append(verdict)
    for rule, verdicts in failures.items():
        verdicts.sort(key=lambda verdict: len(verdict.story))
        seeds = [verdict.seed for verdict in verdicts[:10]]
        print(f"{verdicts[0].story}\n{len(verdicts)} broke {rule!r}; the shortest: {seeds}\n")
    for excuse, count in excuses.most_common():
        print(f"{count:7} excused, {in_replays[excuse]:5} of them in a replay: {excuse}")
    broken = sum(map(len, failures.values()))
    seconds = time.monotonic() - began
    played = f"{arguments.count} schedules ({replays} replays)"
    print(f"{played}, {excused} excused, {broken} broken, {seconds:.0f} s")
    return bool(broken)


if __name__ == "__main__":
    sys.exit(main())
