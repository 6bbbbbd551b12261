"""Finds what holds the job's memory, and what is gaining more. docs/memory.md has the method."""
