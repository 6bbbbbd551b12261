"""Follows a command from its start to its end, for `profctl profile`."""
