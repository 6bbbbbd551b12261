"""Tells whether a job's memory grows, and what holds it."""
