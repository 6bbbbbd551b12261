"""The values of `reason_code`: why a target is not complete, or why a request was refused.

Code decides by these, and never by the sentence that goes with one. They are sent and stored as
text, so a reader passes on a code that only a later version knows. Never change a value.
"""

Reason = tuple[str, str]
"""A code, and the sentence that goes with it."""

# The agent ended the window early.
STOPPED = "stopped"
CANCELLED = "cancelled"
TIMEOUT = "timeout"
NO_STEPS = "no_steps"
MEMORY_BUDGET = "memory_budget"
USER_PROFILER = "user_profiler"
PROCESS_EXITED = "process_exited"
THREAD_ENDED = "thread_ended"
AGENT_ERROR = "agent_error"
TOO_LONG = "too_long"

# The agent could not take the request, or could not deliver all that it recorded.
CAPTURE_RUNNING = "capture_running"
CHECKING = "checking"
UNSUPPORTED = "unsupported"
COLLECTIVE_PENDING = "collective_pending"
SCOPE_OPEN = "scope_open"
SAVE_FAILED = "save_failed"
DEVICE_BUFFERS_FULL = "device_buffers_full"

# The daemon or the client found the problem.
STALLED = "stalled"
NOT_ANSWERING = "not_answering"
MISSING = "missing"
HOST_FAILED = "host_failed"
STORE_FAILED = "store_failed"
UNREADABLE = "unreadable"
NO_EVENTS = "no_events"
NO_KERNELS = "no_kernels"
TRACE_INCOMPLETE = "trace_incomplete"
LATE_START = "late_start"
NOT_HELD = "not_held"

UNKNOWN = "unknown"
"""The agent gave no usable code."""
