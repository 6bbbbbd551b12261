"""The daemon: one for each node and user, between agents and clients."""
