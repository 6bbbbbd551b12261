"""Sees each process with an agent end, and stores a post-mortem if that was abnormal."""
