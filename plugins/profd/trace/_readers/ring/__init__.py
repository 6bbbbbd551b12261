"""Reads ring artifacts: the flight recorder's records. docs/dev/formats.md has the format."""
