"""Finds who waits for whom in a hung job, and names the ranks at the root.

It works on plain values, so that the daemon can use it for an incident, and a client for live
ranks, post-mortems and dump files. docs/dev/failures.md explains the rules.
"""
