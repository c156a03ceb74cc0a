"""What we decide. Each flow is a generator of steps, and does no I/O of its own."""
