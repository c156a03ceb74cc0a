"""Which Idempotency-Key a submit gets. Start with `lifecycle`."""
