"""Measurements against the sandbox. docs/maintainers/benchmarks.md has the method and the figures."""
