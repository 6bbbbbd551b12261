"""Knows when a CUDA device waits for the host, all the time, and without CUPTI."""
