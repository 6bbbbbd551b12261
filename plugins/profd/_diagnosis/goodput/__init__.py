"""Divides a run's wall time among activities. docs/stalls.md gives the rules."""
