"""Follows loader workers' memory from outside, and asks a job what holds its memory."""
