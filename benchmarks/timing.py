"""Timing in pairs, so that a machine that speeds up or slows down treats both sides alike."""

import time
from statistics import median


def timer(call, times=1):
    """A side to compare: it makes the call so many times, and gives the seconds that one took."""

    def side():
        began = time.perf_counter()
        for _ in range(times):
            call()
        return (time.perf_counter() - began) / times

    return side


def interleave(*sides, rounds):
    """Each side's seconds in each round. Every other round runs them in reverse."""

    def one_round(step):
        return [side() for side in sides[::step]][::step]

    one_round(1)  # to warm up
    return [one_round(-1 if number % 2 else 1) for number in range(rounds)]


def compare(first, second, *, rounds):
    """The median of the paired ratios, then each side's median."""
    pairs = interleave(first, second, rounds=rounds)
    return median(a / b for a, b in pairs), *map(median, zip(*pairs, strict=True))
