"""Measurements against the sandbox. docs/benchmarks.md has the method and the figures."""
