"""Only in a command that `profctl compare` has started: it runs in turns, and reports on each."""
