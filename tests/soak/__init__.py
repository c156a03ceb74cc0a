"""`kill -9` real workers, rerun them from the top, and judge by the sandbox's ledger.

worker  the program: two takes of one request, each with a new upload, with or without a step
kills   the parent, which kills and reruns it, and tells it nothing of earlier runs
"""
