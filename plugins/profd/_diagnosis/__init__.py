"""Explanations that need no trace and no numpy, so that the daemon can give them too."""
