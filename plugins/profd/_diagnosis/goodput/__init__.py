"""Divides a run's wall time among activities. docs/dev/findings.md gives the rules."""
