"""The health of the jobs' GPUs, which the daemon reads from outside."""
