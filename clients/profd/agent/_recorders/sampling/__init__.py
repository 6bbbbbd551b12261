"""Samples the stacks of the job's threads: all the time, and more often during a capture."""
