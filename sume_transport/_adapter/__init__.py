"""What the adapters of all client libraries share. Nothing here imports a client library.

An adapter shows each request to `admission`. If it is Sume's, the adapter makes a `Wire` of it,
drives `wire.serve(guard)`, and turns the `Outcome` into its library's response or exception.
"""
