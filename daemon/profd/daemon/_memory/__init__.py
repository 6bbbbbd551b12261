"""Follows loader workers' memory from outside, and explains a job's growth."""
