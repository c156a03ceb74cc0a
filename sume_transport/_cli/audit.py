"""`sume-transport audit`."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def audit() -> None:
    raise NotImplementedError
