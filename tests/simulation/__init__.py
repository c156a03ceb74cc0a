"""Seeded schedules of faults, played on the library and judged by the sandbox's ledger.

schedule   what a seed decides: what is wanted, how Sume behaves, what goes wrong
callers    the application, which tries until it has what it wants
client     the library's flows, run step by step
processes  processes that can die, and a journal that can be away
loop       virtual time
oracle     the promises
excuses    the cases in which they are not kept
"""
