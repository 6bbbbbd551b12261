"""Limits, defaults and names that the agent and the daemon must agree on."""

PROTOCOL = 1

MAX_LINE = 1 << 20
"""The longest message, in bytes."""

STATUS_AT, NO_STATUS_YET = MAX_LINE, b"????"
"""Where an exit note's file has the exit status, as a C int, and what is there during the exit."""

MAX_VALUES = 20_000
"""The most JSON values in one message from an agent. The daemon parses them in Python."""

RECONNECT_S = 0.2
"""How often an agent with no connection looks for a daemon."""

PROFILE_VARIABLE = "PROFD_PROFILE"
"""The variable by which the daemon knows the processes of a command under `profctl profile`."""

RECORDERS = ("auto", "ring", "kineto")

DEFAULT_DURATION_S = 2.0
"""The length of a window for which the user gave none."""

MAX_EXTRA_S = 20.0
"""How much longer than it was asked to an agent may watch the memory of a job with slow steps."""

MEMORY, WORKERS, SHARED = "memory_bytes", "workers_bytes", "shared_bytes"
"""The gauges that the daemon reads or sets."""

DEVICE_STEP, DEVICE_IDLE = "device_step_seconds", "device_idle_ratio"
"""The gauges that profctl gives a heading of their own."""

DEVICE_OOM = ("CUDA out of memory", "CUDA error: out of memory")
"""The exceptions whose exit note has the curve of memory."""

THREAD, TASK, FEEDER = "thread", "task", "feeder"
"""The values of `Thread.failed_as`."""

TURNS = "PROFD_TURNS"
"""The variable in which `profctl compare` names the socket that grants a command its turns."""

TURN_SAMPLE_S = 0.0025
"""Between such a command's samples. A small change needs many, and captured steps are not timed."""
