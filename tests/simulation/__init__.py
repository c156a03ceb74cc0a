"""Seeded schedules of faults, played on the library and judged by the sandbox's ledger.

schedule   what a seed decides: what is wanted, how Sume behaves, what goes wrong
callers    programs that try until they have what they want: a service, a pipeline and a film
client     the library's flows, run step by step
wire       a request's trip to the sandbox
processes  processes that can die, their writers, and a journal that can be away
loop       virtual time
oracle     the promises
repeats    the excuses for a key that Sume runs twice
sabotages  ways to break one rule of the library, which the simulation must notice
custody    who may be given a job that has no name, and the excuses when that goes wrong
"""
