"""Follows from outside what each process can run out of, other than memory."""
