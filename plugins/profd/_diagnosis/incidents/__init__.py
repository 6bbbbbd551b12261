"""Explains what an agent has caught, from the stack samples that come with it."""
