"""Keeping keys, signed URLs and media links out of text and logs.

Each module imports only those above it:

    rules      what counts as a secret
    text       masking text, however it is escaped, and nested data
    records    masking log records, exceptions and telemetry without running the application's code
    hooks      the wrappers that we put into `logging` and other libraries, and their switch
"""
