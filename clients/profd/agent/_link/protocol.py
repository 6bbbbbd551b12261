"""Numbers that the agent and the daemon must agree on."""

PROTOCOL = 1

MAX_LINE = 1 << 20
"""The longest message, in bytes."""

STATUS_AT, NO_STATUS_YET = MAX_LINE, b"????"
"""Where an exit note's file has the exit status, as a C int, and what is there during the exit."""

MAX_VALUES = 20_000
"""The most JSON values in one message from an agent. The daemon parses them in Python."""

RECONNECT_S = 0.2
"""How often an agent with no connection looks for a daemon."""
