"""Finds what holds the job's memory, and what is gaining more. See docs/dev/failures.md."""
