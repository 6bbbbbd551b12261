"""Reads torch's pickles in a child process with limits, and runs no code of theirs."""
