"""What Sume says: its routes, its replies and its advice. No decisions, no I/O."""
