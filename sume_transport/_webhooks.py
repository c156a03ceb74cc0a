"""`read_webhook`."""

read_webhook = read_webhook_async = NotImplemented
