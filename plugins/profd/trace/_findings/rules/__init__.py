"""The engine runs every `Rule` that a module here defines."""
