"""The adapter for urllib."""
