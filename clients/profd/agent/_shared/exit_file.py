"""The part of an exit note's file that is written as the job runs, and so outlasts any signal.

It lies between the note and the status. The first slot has the training thread's last call of a
collective, and each of the others may have a crash. crash_stacks.cpp has the same layout.
"""

from struct import Struct

SLOTS_AT, SLOT_BYTES, SLOTS = 3 << 18, 16384, 16

CALL = Struct("=B?6xd")
"""Its state, whether it is outside the training loop, and when it got that state. JSON follows."""
NO_CALL, IN_CALL, AFTER_CALL = range(3)

CRASH = Struct("=IIIiQ")
"""The signal, the pid, whether that is a forked child's, the length of the stack that follows in
faulthandler's words, and the Unix time in nanoseconds."""
