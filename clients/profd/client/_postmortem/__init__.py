"""Explains a job that has ended: from its stored post-mortem, or from torch's dump files."""
