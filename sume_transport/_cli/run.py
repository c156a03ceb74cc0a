"""`sume-transport run`."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run() -> None:
    raise NotImplementedError
