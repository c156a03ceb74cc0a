"""Measurements. docs/maintainers/benchmarks.md has the methods and the figures."""
