"""What we report: errors, spans and logs, all of them free of secrets."""
