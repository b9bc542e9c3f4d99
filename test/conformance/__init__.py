"""One suite that every backend must pass. A backend joins it with a line in backends.py.

A check is a plain function that every member of a live group calls, so `suite.conform` runs
wherever a group can be made: on threads, on forked processes, or under mpirun. Each member
derives everyone's inputs from a seed, and computes what it should receive without communicating.
"""
