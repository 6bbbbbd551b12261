"""Runs two commands in turns, and judges the differences between their steps."""
