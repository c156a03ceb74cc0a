"""Whether a request is sent again, and when any request may leave."""
