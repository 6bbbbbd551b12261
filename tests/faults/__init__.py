"""Seeded hangs and deaths, and how often profd names the rank at fault. `make faults`."""
