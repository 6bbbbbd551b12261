"""Keeps every run's history, and reports its changes."""
